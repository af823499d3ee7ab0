import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from neurun.backend.opencl.assembly import Assembly
from neurun.backend.opencl.codegen import launches
from neurun.backend.opencl.codegen.kernel import TileTask
from neurun.backend.opencl.codegen.launches import chains_of
from neurun.backend.opencl.passes import schedule
from neurun.backend.opencl.passes.schedule import independent_groups
from neurun.errors import ConfigError, LimitError, RangeFault
from neurun.ir.expr import accumulator, checked, load, lookup
from neurun.ir.primitives import Contraction, Reduction, WindowGeometry, assign, store
from neurun.ir.tensor import F32, I32, I64, Tensor
from neurun.ir.view import View
from neurun.plan.backend import Control
from tests.support.opencl import check, edges, loaded, opencl_backend

EVERY_WAY = pytest.mark.parametrize(
    "way",
    [{"chained": False}, {"chained": True, "reaches_host": False}, {"chained": True, "reaches_host": True}],
)


@pytest.fixture(autouse=True)
def a_kernel_for_each_primitive(chains_without_ptx, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_JOINED", 1)


def counting(steps):
    tensors = [Tensor((700,), F32) for _ in range(steps + 1)]
    return [assign(after, load(before) + 1) for before, after in pairwise(tensors)]


def test_a_chain_runs_dependent_stages_in_one_launch(rng):
    backend = opencl_backend(chained=True, slots=5)
    x, joined, mixed, total = (View.of(Tensor(s, F32)) for s in [(90, 8), (90, 16), (90, 8), (1, 8)])
    weights = View.of(Tensor.constant(rng.standard_normal((1, 16, 8), F32)))
    primitives = [
        assign(joined.along(1, slice(8)), load(x) * 2),
        assign(joined.along(1, slice(8, 16)), load(x) + 1),
        Contraction((90, 8), store(mixed, accumulator(F32)), joined, (WindowGeometry(),), F32, weights),
        Reduction((90, 8), store(total, load(mixed).reduce("max")), (0,)),
    ]
    assembly = Assembly(edges(primitives), primitives, backend.target)
    assert [len(stage) for stage in assembly.stages] == [2, 1, 1]
    assert [len(batch) for batch in assembly.batches] == [1]
    check(backend, primitives, rng)


@pytest.mark.parametrize(
    ("kinds", "microseconds", "lengths"),
    [
        (range(14), 1, [14]),  # Too quick for a second launch.
        (range(14), 20, [8, 6]),
        (range(20), 1, [10, 10]),
        ([*range(14)] * 4, 20, [56]),  # Cutting it would only compile its tasks again.
    ],
)
def test_chains_are_cut_where_that_saves_compiling_and_costs_little(kinds, microseconds, lengths):
    stages = [[TileTask(None, str(kind).ljust(20_000), [], 1, 1, 0, microseconds)] for kind in kinds]
    chains = chains_of(stages)
    assert [len(chain) for chain in chains] == lengths
    assert [stage for chain in chains for stage in chain] == stages


def test_overlapping_writes_and_overwritten_reads_keep_their_order():
    whole, other = View.of(Tensor((4, 6), F32)), View.of(Tensor((4, 6), F32))
    even, odd = (assign(whole.along(1, slice(first, None, 2)), load(Tensor((), F32))) for first in (0, 1))
    row, reader = assign(whole.at(0, 1), load(Tensor((), F32))), assign(other, whole)
    assert independent_groups([even, odd, row, reader, even]) == [[even, odd], [row], [reader], [even]]


@EVERY_WAY
def test_equal_kernels_are_compiled_once(rng, way):
    backend, primitives = opencl_backend(**way), counting(300)
    source = "".join(Assembly(edges(primitives), primitives, backend.target).sources)
    assert source.count("AWAIT;") <= (7 if way.get("reaches_host") else 1)  # Transfers make three programs.
    assert len(check(backend, primitives, rng)) == 300


@EVERY_WAY
def test_timed_runs_give_the_same_result_and_a_span_for_each_kernel(rng, way):
    _, runner = loaded(opencl_backend(**way), counting(3), {}, rng)
    expected = runner.inputs[0] + 1 + 1 + 1
    moments = [moment for span in runner.run_timed() for moment in span]
    assert len(moments) == 6 and moments == sorted(moments) and 0 <= moments[0] < moments[-1]
    np.testing.assert_array_equal(runner.outputs[-1], expected)
    assert runner.device_bytes >= 4 * 2800


@EVERY_WAY
def test_cancelling_stops_between_batches(rng, way, monkeypatch):
    monkeypatch.setattr(launches, "BATCH_MICROSECONDS", 0)
    control = Control()
    segment, runner = loaded(opencl_backend(**way), counting(3), {}, rng, control)
    assert len(segment.batches) == (5 if way.get("reaches_host") else 3)
    control.cancel.value = 1
    runner.run()
    assert not runner.outputs[-1].any()
    control.cancel.value = 0
    runner.run()
    np.testing.assert_array_equal(runner.outputs[-1], runner.inputs[0] + 1 + 1 + 1)


@EVERY_WAY
def test_a_bad_index_names_the_first_operator_and_spares_the_next_run(rng, way):
    table, indices = View(Tensor.constant(np.arange(5, dtype=F32)), (), ()), Tensor((3,), I64)
    gathers = [
        assign(Tensor((3,), F32), lookup(table, checked(load(indices), 5, n).cast(I32))) for n in (4, 9)
    ]
    _, runner = loaded(opencl_backend(**way), gathers, {indices: np.int64([1, 2**32, 0])}, rng)
    with pytest.raises(RangeFault) as fault:
        runner.run()
    assert fault.value.operator == 4
    runner.inputs[0][:] = [4, 0, 2]
    runner.run()
    assert runner.outputs[1].tolist() == [4, 0, 2]


def test_a_variable_carries_from_run_to_run(rng):
    state = replace(Tensor((4,), F32), variable=True)
    _, runner = loaded(opencl_backend(), [assign(state, load(state) + 1)], {state: np.zeros(4, F32)}, rng)
    for _ in range(3):
        runner.run()
    assert runner.outputs[0].tolist() == [3] * 4


def test_tensors_past_the_largest_buffer_are_refused(rng):
    with pytest.raises(LimitError, match="one OpenCL buffer"):
        check(opencl_backend(buffer_bytes=4096), counting(2), rng)


def test_a_wrong_choice_of_device_lists_the_devices(monkeypatch):
    backend = opencl_backend()
    monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
    with pytest.raises(ConfigError, match="choose from 0:0"):
        type(backend)(backend.tuning)


def test_without_a_device_the_error_says_what_to_install(tmp_path):
    script = (
        "import sys; from neurun.backend.opencl import backend; from neurun.config import Tuning;"
        "from neurun.backend.opencl.runtime import runner;"
        "assert 'pyopencl' not in sys.modules; backend.OpenclBackend(Tuning())"
    )
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OCL_ICD")}
    environment["OCL_ICD_VENDORS"] = str(tmp_path)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "no OpenCL device was found; install" in result.stderr
