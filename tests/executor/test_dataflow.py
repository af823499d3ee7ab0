"""Mixed runs under each executor."""

import threading

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.config import EXECUTORS
from neurun.ir.graph import Model
from neurun.ir.tensor import BOOL, I32, I64
from neurun.ops.table import OPERATORS
from tests.support.models import assert_same
from tests.support.networks import SAME, Net, eight_operators, loop, normal
from tests.support.opencl import opencl_backend

BACKENDS = ("cpu", "opencl", "srcn", "reference")


def looping_network():
    """Convolutions in a loop and beside it, then a shape that depends on data."""

    def body(step, _, image):
        return [
            step("TANH", step("ADD", image, step("CONV_2D", image, normal(3, 3, 3, 3), normal(3), **SAME)))
        ]

    net = Net()
    image = net.input((1, 6, 6, 3))
    beside = net("CONV_2D", image, normal(3, 1, 1, 3), normal(3), **SAME)
    (looped,), graphs = loop(net, [net("RELU", image)], net.input((), I32), body)
    places = net("WHERE", net("GREATER", image, np.float32(1), output=BOOL), output=I64)
    picked = net("GATHER_ND", net("ADD", looped, beside), places, infer=False)
    return Model([net.graph(net("MUL", picked, picked), beside), *graphs])


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("build", [eight_operators, looping_network])
def test_random_placements_give_the_right_answer(executor, build):
    opencl_backend()
    model, rng = build(), np.random.default_rng(EXECUTORS.index(executor))
    runs = [[normal(1, 6, 6, 3, seed=seed), 2 + seed][: len(model.graphs[0].inputs)] for seed in range(2)]
    oracle = Session(model, backend="reference")
    able = {name: Session(model, backend=name) for name in BACKENDS}
    for session in able.values():
        session.run(runs[0])
    choices = [
        [name for name in BACKENDS if able[name].placement[each.index].backend == name]
        for each in oracle.placement
    ]
    used = set()
    for _ in range(3):
        chosen = {index: str(rng.choice(names)) for index, names in enumerate(choices)}
        session = Session(model, op_backends=chosen, settings={"EXECUTOR": executor})
        for inputs in runs:
            assert_same(session.run(inputs), oracle.run(inputs), 1e-4)
        assert all(chosen[index] == each.backend for each in session.segments for index in each.operators)
        used |= {each.backend for each in session.segments}
    assert used == set(BACKENDS)


def test_transfers_stand_only_at_the_edges_of_segments():
    session = Session(eight_operators(), op_backends={3: "reference", 4: "reference"})
    assert [each.operators for each in session.segments] == [(0, 1, 2), (3, 4), (5, 6, 7)]
    assert [each[1:] for each in session.transfers] == [
        (1152, "cpu", "reference"),
        (1152, "reference", "cpu"),
    ]


def two_lanes(function, monkeypatch):
    """A custom operator and a cpu segment that do not depend on each other."""
    monkeypatch.setitem(OPERATORS, "Lane", None)
    del OPERATORS["Lane"]
    neurun.register_operator("Lane", function, lambda shape: shape)
    net = Net()
    stem = net("NEG", net.input((4,)))
    model = net.model(net("ADD", net("Lane", stem), net("EXP", stem)))
    session = Session(model, settings={"EXECUTOR": "Parallel"})
    session.prepare()
    return session


def test_parallel_overlaps_branches_on_different_backends(monkeypatch):
    meeting = threading.Barrier(2, timeout=20)
    session = two_lanes(lambda x: x + 0 * meeting.wait(), monkeypatch)
    (action,) = [each for each in session._context.current.executable.actions if each.step.operators == (2,)]
    run = action.runner.run
    monkeypatch.setattr(action.runner, "run", lambda: (meeting.wait(), run()))
    x = normal(4)
    assert_same(session.run([x]), [np.exp(-x) - x], 1e-6)


def test_a_failure_in_one_lane_is_raised_and_leaves_no_thread(monkeypatch):
    session = two_lanes(lambda x: x * [1][int(-x[0])], monkeypatch)
    threads = threading.active_count()
    with pytest.raises(neurun.RunError, match=r"operator 1 \(Lane\): IndexError"):
        session.run([np.ones(4)])
    assert threading.active_count() == threads
    assert session.run([np.zeros(4)])[0].tolist() == [1] * 4
