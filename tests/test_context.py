"""Threads that share a session have a context each, and share its compiled models."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.context import PLANS
from neurun.frontend.circle import write_model
from neurun.ops.table import OPERATORS
from tests.support.models import assert_same
from tests.support.networks import Net, accumulator, chain, eight_operators, endless_loop, normal


def wait_for_runs(session, count):
    while sum(bool(each.busy and each.current) for each in session._contexts) < count:
        time.sleep(0.001)


def test_runs_overlap_and_compile_once(monkeypatch):
    meeting, compiled = threading.Barrier(3, timeout=20), []
    monkeypatch.setitem(OPERATORS, "Meet", None)
    del OPERATORS["Meet"]
    neurun.register_operator("Meet", lambda x: x + 0 * meeting.wait(), lambda shape: shape)
    net = Net()
    session = Session(
        net.model(net("Meet", net("NEG", net.input((4,))))), progress=lambda *_: compiled.append(1)
    )
    inputs = [normal(4, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert_same([*pool.map(lambda x: session.run([x])[0], inputs)], [-x for x in inputs])
    assert len(compiled) == 1
    assert len({id(each.current.prepared) for each in session._contexts}) == 1


def test_a_run_passes_endless_ones_and_cancel_stops_them_all():
    session = Session(endless_loop())
    session.prepare()
    with ThreadPoolExecutor(2) as pool:
        endless = []
        try:
            for count in (1, 2):
                endless.append(pool.submit(session.run, [np.array(True)]))
                wait_for_runs(session, count)
            assert not session.run([np.array(False)])[0]
        finally:
            session.cancel()
        assert all(isinstance(each.exception(), neurun.CancelledError) for each in endless)
    assert not session.run([np.array(False)])[0]


def test_threads_at_changing_shapes_get_the_bytes_of_one_thread():
    session = Session(write_model(eight_operators()), threads=2)
    images = [normal(1 + seed % 2, 6, 6, 3, seed=seed) for seed in range(4)] * 100
    expected = [session.run([image]) for image in images]
    with ThreadPoolExecutor(4) as pool:
        for outputs, wanted in zip(pool.map(lambda x: session.run([x]), images), expected, strict=True):
            assert [each.tobytes() for each in outputs] == [each.tobytes() for each in wanted]


def test_runs_that_change_state_take_turns():
    session, ones = Session(accumulator()), [np.ones(2, np.float32)]
    with ThreadPoolExecutor(4) as pool:
        totals = sorted(pool.map(lambda _: session.run(ones)[0][0], range(2000)))
    assert totals == [*range(11, 2011)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_evicted_plan_and_a_dropped_session_are_freed_without_the_collector(backend):
    def watched():
        instance = session._context.current
        (runner,) = instance.executable.runners
        return [
            weakref.ref(each) for each in (instance.prepared, instance.prepared.plan.steps[0].work, runner)
        ]

    session = Session(chain(1), backend=backend)
    gc.disable()
    try:
        session.run([normal(4)])
        evicted = watched()
        for size in range(5, 5 + PLANS):
            assert all(each() for each in evicted)
            session.run([normal(size)])
        assert not any(each() for each in evicted)
        dropped = watched()
        session = None
        assert not any(each() for each in dropped)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "unusual",
    [
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.int32),
        lambda x: x.T.copy().T,
        lambda x: np.ma.array(x),
        lambda x: x.tolist(),
        lambda x: x.reshape(3, 2),
        lambda x: x.reshape(2, 3, 1),
    ],
)
def test_arrays_that_do_not_fit_are_not_bound_as_they_lie(unusual):
    session, x = Session(chain(1, (2, 3))), np.arange(6, dtype=np.float32).reshape(2, 3)
    session.run([x])
    assert_same(session.run([unusual(x)]), [np.array(unusual(x), np.float32) + 1])


def test_a_session_that_has_run_still_refuses_wrong_counts_and_outputs():
    session, x = Session(chain(1)), np.zeros(4, np.float32)
    frozen = np.frombuffer(bytes(16), np.float32)
    for inputs, out in [([x, x], []), ([], [x, x]), ([x], [x, x]), ([x], [frozen]), ([x], [x.astype(">f4")])]:
        session.run([x])
        with pytest.raises(neurun.InputError):
            session.run(inputs, out=out)
