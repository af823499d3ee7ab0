"""Every kernel generator against the interpreter, for every instruction set that this machine runs."""

import math

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.codegen.dots import byte_dot
from neurun.backend.cpu.host import host_target, host_targets
from neurun.config import Tuning
from neurun.errors import ConfigError, RangeFault
from neurun.formulas import floating as formulas
from neurun.ir import expr as e
from neurun.ir.primitives import Window, WindowGeometry, assign, store
from neurun.ir.tensor import F32, I8, I32, I64, Tensor
from neurun.ir.view import View
from neurun.plan.backend import Control
from tests.support.primitives import GENERATORS, check, constant, graph_of, random_byte_product, run_runner

ISAS = [
    target.isa + suffix for target in host_targets() for suffix in ("", "-base")[: 1 + bool(target.features)]
]


@pytest.mark.parametrize("generate", GENERATORS)
@pytest.mark.parametrize("isa", ISAS)
def test_random_primitives(isa, generate):
    backend, first = CpuBackend(Tuning(isa, threads=2)), 100 * ISAS.index(isa)
    for seed in range(first, first + (60 if isa == ISAS[0] else 20)):
        rng = np.random.default_rng(seed)
        assert check(backend, generate(rng), rng), f"seed {seed}"


@pytest.mark.parametrize("isa", [isa for isa in ISAS if byte_dot(host_target(isa))])
def test_two_tensors_of_bytes_meet_in_the_byte_dot_product(isa):
    for seed in range(12):
        rng = np.random.default_rng([ISAS.index(isa), seed])
        primitives = random_byte_product(rng)
        names = check(CpuBackend(Tuning(isa, threads=2)), primitives, rng)
        assert ("row terms" in names) == bool(primitives[-1].weights_offset), f"seed {seed}"


@pytest.mark.parametrize("isa", [ISAS[0], ISAS[-1]])
@pytest.mark.parametrize(("channels", "dtype"), [(2, F32), (3, I8), (4, I8)])
def test_planes_become_the_channels_of_pixels(isa, channels, dtype):
    planes = View.of(Tensor((2, channels, 37), dtype)).transpose([0, 2, 1])
    value = e.load(planes).cast(F32) * e.load(Tensor((2, 1, 1), F32)) + e.load(Tensor(planes.shape, F32))
    assert check(
        CpuBackend(Tuning(isa)), [assign(Tensor(planes.shape, F32), value)], np.random.default_rng(0)
    )


def test_a_constant_for_each_pixel_is_added_to_its_own_depthwise_sum():
    rng, shape = np.random.default_rng(0), (1, 4, 6, 16)
    stores = store(Tensor(shape, F32), e.accumulator(F32) + e.load(constant(rng, shape)))
    source, geometries = View.of(Tensor((1, 6, 8, 16), F32)), (WindowGeometry(3),) * 2
    window = Window(shape, stores, source, geometries, F32, "add", constant(rng, (3, 3, 16)))
    assert check(CpuBackend(Tuning()), [window], rng) == ["depthwise"]


SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    -3.0,
    0.5,
    1e-40,
    1e-20,
    88.5,
    89.0,
    -100.0,
    -200.0,
    np.inf,
    -np.inf,
    np.nan,
]


def apply(formula, *arrays, isa=""):
    inputs = [Tensor(array.shape, array.dtype) for array in arrays]
    value = formula(*map(e.load, inputs))
    graph = graph_of([assign(Tensor(arrays[0].shape, value.dtype), value)])
    by_tensor = dict(zip(inputs, arrays, strict=True))
    runner = CpuBackend(Tuning(isa)).compile(graph).load(Control())
    return run_runner(runner, [by_tensor[tensor] for tensor in graph.inputs])[0]


@pytest.mark.parametrize("isa", [ISAS[0], ISAS[-1]])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sin", "cos"])
def test_elementary_functions(name, isa):
    rng = np.random.default_rng(0)
    x = np.float32([*SPECIAL, *rng.standard_normal(4000) * 10.0 ** rng.uniform(-6, 4, 4000)])
    with np.errstate(all="ignore"):
        expected = getattr(np, name, np.vectorize(math.erf))(x.astype(np.float64)).astype(F32)
    np.testing.assert_allclose(apply(getattr(e, name), x, isa=isa), expected, rtol=6e-7, atol=1e-44)


def logistic(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "logistic": (formulas.logistic, logistic),
    "silu": (lambda x: x * formulas.logistic(x), lambda x: x * logistic(x)),
    "gelu": (formulas.gelu, lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2),
    "gelu by tanh": (
        lambda x: formulas.gelu(x, approximate=True),
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    ),
}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_in_their_short_forms(name, isa):
    formula, exact = ACTIVATIONS[name]
    x = np.float32([*np.linspace(-20, 20, 4001), 1e-30, -1e-30, 100, -100, 1e30, -1e30])
    with np.errstate(over="ignore"):
        expected = exact(x.astype(np.float64))
    actual = apply(formula, x, isa=isa)
    assert (np.abs(actual - expected) <= 5e-7 * (1 if name == "logistic" else np.abs(x))).all()
    assert actual[-1] == 0
    infinite, undefined = apply(formula, np.float32([np.inf, np.nan]), isa=isa)
    assert infinite == (1 if name == "logistic" else np.inf) and np.isnan(undefined)


@pytest.mark.parametrize("isa", ISAS)
def test_floats_round_to_even_bytes_and_saturate(isa):
    def formula(x):
        return e.round_even(e.minimum(e.maximum(-128, x), 127)).cast(I32).cast(I8)

    x = np.float32([*SPECIAL, 3e9, -3e9, *np.arange(-130, 130, 0.25)])
    assert apply(formula, x, isa=isa).tolist() == np.rint(np.fmax(x, -128).clip(max=127)).tolist()


def test_power_follows_c_for_special_values():
    base, exponent = (each.ravel().astype(F32) for each in np.meshgrid(SPECIAL, SPECIAL))
    with np.errstate(all="ignore"):
        expected = np.power(base.astype(np.float64), exponent).astype(F32)
    np.testing.assert_allclose(apply(e.power, base, exponent), expected, rtol=2e-7, atol=1e-44)


@pytest.mark.parametrize("dtype", [I32, I64])
def test_integer_division_never_traps(dtype):
    least = np.iinfo(dtype).min
    quotients = apply(e.Expr.__truediv__, np.array([least, 7, -7], dtype), np.array([-1, 0, 2], dtype))
    assert quotients.tolist() == [least, 0, -3]


def test_a_bad_index_names_its_operator_and_the_next_run_is_clean():
    table, indices = View(Tensor.constant(np.float32([5, 6, 7])), (), ()), Tensor((21,), I32)
    value = e.lookup(table, e.checked(e.load(indices), 3, operator=12))
    runner = CpuBackend(Tuning()).compile(graph_of([assign(Tensor((21,), F32), value)])).load(Control())
    with pytest.raises(RangeFault) as fault:
        run_runner(runner, [[0] * 20 + [-1]])
    assert fault.value.operator == 12
    assert run_runner(runner, [[2] * 21])[0].tolist() == [7] * 21


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    with pytest.raises(ConfigError, match=ISAS[0]):
        CpuBackend(Tuning("altivec"))
