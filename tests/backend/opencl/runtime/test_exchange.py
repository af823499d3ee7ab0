"""Runs whose kernels fetch the caller's inputs and deliver its outputs."""

import numpy as np
import pytest

from neurun.backend.opencl.passes import schedule, tasks
from neurun.backend.opencl.runtime.exchange import Exchange
from neurun.ir.expr import accumulator, load, select
from neurun.ir.graph import Graph
from neurun.ir.primitives import Contraction, Reduction, Window, WindowGeometry, assign, store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View
from neurun.plan.backend import UNFIT_ARRAYS, Control
from tests.support.interpreter import interpret
from tests.support.opencl import loaded, opencl_backend

SIZES = (20001, 3)  # The first takes several pieces, and shares its last with the second.


@pytest.fixture
def runner(chains_without_ptx, rng):
    primitives = [assign(Tensor((size,), F32), load(Tensor((size,), F32)) * 2) for size in SIZES]
    return loaded(opencl_backend(chained=True, reaches_host=True), primitives, {}, rng)[1]


def check_run(runner, rng, in_place=False):
    inputs = [rng.standard_normal(size, F32) for size in SIZES]
    expected = [each * 2 for each in inputs]
    outputs = inputs if in_place else [np.zeros_like(each) for each in inputs]
    assert runner.bind(range(4))((*inputs, *outputs)) == 0
    assert all(map(np.array_equal, outputs, expected))


@pytest.mark.parametrize("in_place", [False, True])
def test_every_run_takes_its_own_inputs(runner, rng, in_place):
    for _ in range(3):
        check_run(runner, rng, in_place)


def test_arrays_that_do_not_fit_are_left_alone(runner):
    good, output = np.ones(3, F32), np.zeros(3, F32)
    for bad in (good.astype(np.int32), good[:2], np.ones(6, F32)[::2], good.astype(">f4"), good.tolist()):
        assert runner.bind([1, 3])((bad, output)) == UNFIT_ARRAYS
    output.flags.writeable = False
    assert runner.bind([1, 3])((good, output)) == UNFIT_ARRAYS and not output.any()


def test_a_run_that_went_on_without_the_host_is_repeated(runner, rng, monkeypatch):
    send = Exchange.send
    monkeypatch.setattr(Exchange, "send", lambda self, *rest: (runner._queue.finish(), send(self, *rest)))
    check_run(runner, rng, in_place=True)


def reader(kind, source):
    """A primitive whose result shows no NaN that it reads."""
    result, taps = View.of(Tensor(source.shape, F32)), (WindowGeometry(3, leading_pad=1),)
    ones = View.of(Tensor.constant(np.ones((3, 8, 8), F32)))

    def hidden(value):
        return store(result, select(value > 0, value, 0))

    if kind == "map":
        return assign(result, hidden(load(source))[0].value)
    if kind == "reduction":
        return Reduction(source.shape, hidden(load(source) + load(source).reduce("max")), (0,))
    if kind == "window":
        return Window(source.shape, hidden(accumulator(F32)), source, taps, F32, combine="max")
    return Contraction(source.shape, hidden(accumulator(F32)), source, taps, F32, ones)


@pytest.mark.parametrize("kind", ["map", "reduction", "window", "product"])
def test_a_store_that_had_not_arrived_has_the_run_repeated(chains_without_ptx, rng, monkeypatch, kind):
    """Without the fences, the writer here loses its stores."""
    source, middle = (View.of(Tensor((20, 8), F32)) for _ in range(2))
    primitives = [assign(middle, load(source) + 1), reader(kind, middle)]
    map_task = tasks.map_task

    def lossy(primitive, target):
        task = map_task(primitive, target)
        is_writer = primitive.writes() == [middle]
        return task._replace(
            source=task.source.replace("AWAIT;", "AWAIT; if (!all_fenced) break;", is_writer)
        )

    monkeypatch.setattr(tasks, "map_task", lossy)
    monkeypatch.setattr(schedule, "MAX_JOINED", 1)
    monkeypatch.setattr("neurun.backend.opencl.runtime.runner.FENCED_RUNS", 2)
    graph = Graph([source.tensor], [primitives[1].writes()[0].tensor], [])
    backend = opencl_backend(chained=True, reaches_host=True)
    runner = backend.compile_primitives(graph, primitives).load(Control())
    for _ in range(5):  # Some follow a fenced run, whose results must not pass for their own.
        values = {source.tensor: rng.random((20, 8), F32)}
        runner.inputs[0][...] = values[source.tensor]
        runner.run()
        interpret(primitives, values)
        np.testing.assert_allclose(runner.outputs[0], values[graph.outputs[0]], 1e-5)


@pytest.mark.parametrize("step", ["send", "receive"])
def test_an_interrupted_run_spares_the_next(runner, rng, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Exchange, step, interrupt)
        check_run(runner, rng)
    check_run(runner, rng)
