"""The aarch64 kernels, driver and thread pool, on emulated cores. `make arm` runs far more on them."""

import os
from subprocess import PIPE

import numpy as np
import pytest

from benchmarks.arm import machine
from benchmarks.arm.emulation import emulated
from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.named_targets import TARGETS
from neurun.config import Tuning
from neurun.formulas.fixed_point import Multiplier, requantize, requantize_once, tabulated
from neurun.ir.expr import accumulator, load, maximum
from neurun.ir.primitives import Contraction, WindowGeometry, assign, store
from neurun.ir.tensor import F32, I8, I32, U8, Tensor
from neurun.ir.view import View
from neurun.plan.backend import Control
from tests.backend.cpu.chains import random_chain
from tests.support.commands import needs_arm_machine
from tests.support.interpreter import interpret
from tests.support.primitives import (
    GENERATORS,
    check,
    constant,
    convolution,
    graph_of,
    random_attention,
    random_byte_product,
    random_contraction,
    random_matrix_product,
    random_window,
    run_runner,
)

pytestmark = needs_arm_machine


@pytest.fixture(scope="module", params=machine.CORES)
def core(request):
    return request.param


@pytest.fixture(scope="module")
def emulator(core):
    with emulated(core) as running:
        yield running


@pytest.fixture
def backend(emulator):
    return CpuBackend(Tuning(threads=2))


def test_a_core_is_found_to_be_its_named_target(core, backend):
    assert backend.target == TARGETS[core]


@pytest.mark.parametrize(
    "generate", [*GENERATORS, random_matrix_product, random_byte_product, random_chain, random_attention]
)
def test_random_primitives(core, backend, generate):
    for seed in range({random_chain: 1, random_attention: 4, random_byte_product: 4}.get(generate, 12)):
        rng = np.random.default_rng(seed + 100 * list(machine.CORES).index(core))
        assert check(backend, generate(rng), rng), f"seed {seed}"


@pytest.mark.parametrize(("limit", "scaled"), [(127, False), (127, True), (7, True)])
def test_one_row_reads_weights_that_are_packed_for_any_shape(backend, limit, scaled, monkeypatch):
    monkeypatch.setattr("neurun.backend.cpu.serves_any_shape", lambda: True)
    rng, sums = np.random.default_rng(0), F32 if scaled else I32
    weights = View.of(Tensor.constant(rng.integers(-limit, limit, (1, 384, 48)).astype(I8)))
    stores, source = store(Tensor((1, 48), sums), accumulator(sums)), View.of(Tensor((1, 384), I8))
    scales = constant(rng, (12, 48)) if scaled else None
    product = Contraction((1, 48), stores, source, (WindowGeometry(),), sums, weights, scales)
    assert ("4-bit product" in check(backend, [product], rng)) == (limit == 7)


@pytest.fixture
def half_backend(emulator, core):
    if "fullfp16" not in TARGETS[core].features:
        pytest.skip("it has no float16 arithmetic")
    return CpuBackend(Tuning(threads=2, reduced_precision=True))


@pytest.mark.parametrize("generate", [random_window, random_contraction, random_matrix_product])
def test_random_primitives_in_float16(core, half_backend, generate):
    for seed in range(8):
        rng = np.random.default_rng(seed + 100 * list(machine.CORES).index(core))
        assert check(half_backend, generate(rng), rng, tolerance=5e-3), f"seed {seed}"


@pytest.mark.parametrize(("size", "least", "most"), [(1, 1e-4, 1e-2), (1e-6, 0, 2e-5), (1e6, 0, 2e-5)])
def test_a_chain_computes_in_float16_if_its_weights_fit(half_backend, size, least, most):
    rng, chain, source = np.random.default_rng(0), [], Tensor((1, 18, 18, 32), F32)
    for shape in [(3, 3, 32, 48), (3, 3, 48), (1, 1, 48, 400), (1, 1, 400, 20)]:
        weights = (rng.standard_normal(shape) * size * np.prod(shape[:-1]) ** -0.5).astype(F32)
        chain.append(convolution(source, weights, 1, len(shape) == 3, lambda total: maximum(total + 0.25, 0)))
        source = chain[-1].stores[0].view.tensor
    graph = graph_of(chain)
    image, segment = rng.standard_normal(graph.inputs[0].shape, F32), half_backend.compile(graph)
    (result,) = run_runner(segment.load(Control(2)), [image])
    expected = interpret(chain, {graph.inputs[0]: image})[source]
    assert "winograd input" in [kernel.name for kernel in segment.kernels]
    assert least <= np.abs(result - expected).max() / expected.max() < most


def test_a_worker_thread_takes_part(emulator, backend):
    rng = np.random.default_rng(0)
    layer = convolution(Tensor((1, 32, 32, 64), F32), rng.standard_normal((1, 1, 64, 128), F32), 1)
    check(backend, [layer], rng)
    assert len(emulator.call(os.listdir, "/proc/self/task")) > 2  # One is qemu's own.


@pytest.mark.parametrize(("dtype", "zero", "bounds"), [(I8, 3, (-128, 127)), (U8, 9, (9, 200))])
@pytest.mark.parametrize("rounds_once", [False, True])
@pytest.mark.parametrize("steepest", [0.25, 3])
def test_requantising_is_exact_beside_every_step(backend, dtype, zero, bounds, rounds_once, steepest):
    rng = np.random.default_rng(0)
    slopes = np.array([steepest, 2.0**-9, 3 * 2.0**-7, *2.0 ** rng.uniform(-16, -2, 18)])
    halves = np.rint((np.arange(-260, 260)[:, None] + 0.5) / slopes)
    extremes = np.tile([[-(2**28)], [2**28]], len(slopes))
    sums = np.concatenate([*(halves + step for step in range(-2, 3)), extremes]).astype(I32)
    source = Tensor(sums.shape, I32)
    formula, factor = (requantize_once, slopes) if rounds_once else (requantize, Multiplier.of(slopes))
    value = formula(load(source), factor, zero, bounds, dtype)
    assert check(backend, [assign(Tensor(sums.shape, dtype), value)], rng, inputs=[sums], tolerance=0)


@pytest.mark.parametrize("dtype", [I8, U8])
def test_every_entry_of_a_table_is_found(backend, dtype):
    rng, source = np.random.default_rng(0), Tensor((259,), dtype)
    value = tabulated(load(source), rng.permutation(256).astype(dtype))
    assert check(backend, [assign(Tensor((259,), dtype), value)], rng, inputs=[np.arange(259).astype(dtype)])


def test_relu_keeps_the_sign_of_zero_and_nan(backend):
    source = Tensor((8,), F32)
    segment = backend.compile(graph_of([assign(Tensor((8,), F32), maximum(load(source), 0.0))]))
    (result,) = run_runner(segment.load(Control()), [np.float32([-0.0, 0, -1, np.nan] * 2)])
    assert result.tobytes() == np.float32([-0.0, 0, 0, np.nan] * 2).tobytes()


def test_the_whole_command_compiles_and_runs_there():
    case = machine.CHECKOUT / "samples/eight_ops/metadata/tc"
    arguments = [case.parent.parent, "--load", case / "input.h5", "--expect", case / "expected.h5"]
    with machine.python("cortex-a76", "-m", "nnpackage_run", *arguments, stdout=PIPE, text=True) as command:
        assert "EXECUTE" in command.stdout.read()
    assert command.returncode == 0
