"""A fork while another thread is in a session: the child works, or gets one clear error."""

import os
import signal
import threading
import time
import traceback
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.executor.signals import cancel_on_signals
from neurun.plan.backend import Control
from tests.support.networks import accumulator, chain, endless_loop

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def in_child(check):
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            check()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@contextmanager
def held_in(call):
    """Another thread makes the call, and stays in the function that it is given."""
    inside, leave = threading.Event(), threading.Event()

    def stay(*_):
        inside.set()
        leave.wait()

    thread = threading.Thread(target=call, args=(stay,))
    thread.start()
    try:
        assert inside.wait(60)
        yield
    finally:
        leave.set()
        thread.join()


def assert_adds(session, amount):
    assert session.run([np.zeros(4, np.float32)])[0].tolist() == [amount] * 4


def test_a_child_uses_a_session_that_was_running_and_compiles_others():
    session = Session(endless_loop(), threads=2)
    session.run([np.array(False)])

    def serve():
        with suppress(neurun.CancelledError):
            session.run([np.array(True)])

    def check():
        assert not session.run([np.array(False)])[0]
        assert_adds(Session(chain(2)), 2)
        session.close()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        while session._context.lock.acquire(blocking=False):
            session._context.lock.release()
            time.sleep(0.001)
        in_child(check)
    finally:
        session.cancel()
        thread.join()


def test_state_that_another_thread_was_changing_is_not_used():
    session, step = Session(accumulator()), [np.float32([1, 2])]

    def run(stay):
        class Slow:
            def __array__(self, *_, **__):
                stay()
                return step[0]

        session.run([Slow()])

    def check():
        for call in (lambda: session.run(step), session.save_state):
            with pytest.raises(neurun.RunError, match=r"forked.*open a new session"):
                call()
        assert Session(accumulator()).run(step)[0].tolist() == [11, 22]

    def check_idle():
        assert session.run(step)[0].tolist() == [12, 24]

    with held_in(run):
        in_child(check)
    in_child(check_idle)


def test_a_fork_during_a_compile_leaves_loaded_plans_and_refuses_new_ones():
    loaded = Session(chain(1))
    loaded.prepare()

    def check():
        assert_adds(loaded, 1)
        for call in (lambda: Session(chain(2)), lambda: loaded.prepare([(5,)])):
            with pytest.raises(neurun.RunError, match=r"forked while another thread was .*compiling.*spawn"):
                call()

    with held_in(lambda stay: Session(chain(3), progress=stay).prepare()):
        in_child(check)
    in_child(lambda: assert_adds(Session(chain(2)), 2))


def test_a_signal_to_the_child_does_not_cancel_the_parent():
    def check():
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.raise_signal(signal.SIGTERM)

    control = Control()
    with cancel_on_signals(control):
        in_child(check)
    assert not control.cancel.value
