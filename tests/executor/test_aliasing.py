"""The arrays of `out=` may lie over the inputs, but not over each other."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import neurun
from neurun import Session
from neurun.ir.graph import Model
from neurun.ir.tensor import BOOL, F32, I32
from neurun.plan.backend import LARGE_ARRAY
from tests.support.models import assert_same, tensor
from tests.support.networks import Net, accumulator, chain, loop

CONTROLS = [np.int32([-1]), np.array(True), np.array(0, I32)]


def model_with(way, size):
    """Gives its first input unchanged, by way of `way`, between two negations of it."""
    net, graphs = Net(), []
    source, shape, flag, count = (
        net.input((size,)),
        net.input((1,), I32),
        net.input((), BOOL),
        net.input((), I32),
    )
    same = source
    if way == "kernel":
        same = net("MUL", source, np.float32(1))
    if way in ("eager", "deferred"):
        same = net("RESHAPE", source, shape, output=tensor((size,)))
    if way == "deferred":
        same = net("RESHAPE", same, shape, output=tensor((size,)))
    if way == "branch":
        (same,) = net.call("IF", flag, source, like=[source], then_subgraph_index=1, else_subgraph_index=1)
        inner = Net()
        graphs = [inner.graph(*inner.like(source))]
    if way == "loop":
        (same,), graphs = loop(net, [source], count, lambda step, _, value: [step("NEG", value)])
    return Model([net.graph(net("NEG", source), same, net("SUB", np.float32(0), source)), *graphs])


@pytest.mark.parametrize(("backend", "size"), [("cpu", 6), ("cpu", LARGE_ARRAY), ("reference", 6)])
@pytest.mark.parametrize("way", ["itself", "kernel", "eager", "deferred", "branch", "loop"])
def test_any_output_may_lie_over_an_input(way, backend, size):
    session = Session(model_with(way, size), backend=backend)
    values = np.arange(1, size + 1, dtype=F32)
    for position in range(3):
        for cover in (lambda x, _: x, lambda x, _: x[::-1], lambda _, memory: memory[1:]):
            memory = np.append(values, F32.type(0))
            source, out = memory[:-1], [np.empty(size, F32) for _ in range(3)]
            out[position] = cover(source, memory)
            session.run([source, *CONTROLS], out=out)
            assert_same(out, [-values, values, -values])


def test_inputs_may_be_swapped_in_place():
    net = Net()
    session = Session(net.model(*[net.input((2,)), net.input((2,))][::-1]))
    pair = np.float32([[1, 2], [3, 4]])
    session.run([*pair], out=[*pair])
    assert pair.tolist() == [[3, 4], [1, 2]]


def test_state_does_not_follow_an_array_that_is_both_input_and_output():
    session, array = Session(accumulator()), np.float32([1, 2])
    for expected in ([11, 22], [22, 44], [44, 88]):
        assert session.run([array], out=[array])[0].tolist() == expected


@pytest.mark.parametrize("count", [2, 20])
@pytest.mark.parametrize("warm", [False, True])
def test_outputs_that_share_memory_are_refused_and_interleaved_ones_are_not(count, warm):
    net = Net()
    source = net.input((4,))
    session = Session(net.model(*(net("ADD", source, np.float32(n)) for n in range(count))))
    inputs, grid = [np.zeros(4, F32)], np.full((4, count), -1, F32)
    if warm:
        session.run(inputs)
    own = [np.empty(4, F32) for _ in range(count - 1)]
    for out in ([*own, own[0]], [*own, own[0][::-1]], [*grid.T[:-1], grid[::-1, 0]]):
        with pytest.raises(neurun.InputError, match=rf"out\[0\] and out\[{count - 1}\] share memory"):
            session.run(inputs, out=out)
    assert (grid == -1).all()
    session.run(inputs, out=[*grid.T])
    assert (grid == np.arange(count)).all()


def test_an_output_whose_elements_share_memory_is_refused():
    session, memory = Session(chain(1, (3, 2))), np.zeros(16, F32)
    inputs = [np.arange(6, dtype=F32).reshape(3, 2)]
    for strides in ((0, 4), (4, 4), (16, 2)):
        with pytest.raises(neurun.InputError, match=r"elements of out\[0\] share memory"):
            session.run(inputs, out=[as_strided(memory, (3, 2), strides)])
    assert_same(session.run(inputs, out=[as_strided(memory, (3, 2), (8, 12))]), [inputs[0] + 1])
