"""The thread pool: shared by runners, asleep when idle, and usable after fork."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.runtime.pool import address_of
from neurun.config import Tuning
from neurun.plan.backend import Control
from tests.backend.cpu.chains import random_chain
from tests.support.models import random_array
from tests.support.primitives import graph_of, run_runner


@pytest.fixture(scope="module")
def case():
    rng = np.random.default_rng(3)
    graph = graph_of(random_chain(rng))
    segment, inputs = CpuBackend(Tuning(threads=8)).compile(graph), [random_array(rng, graph.inputs[0].shape)]
    return segment, inputs, run_runner(segment.load(Control(1)), inputs)[0].tobytes()


def thread_count():
    return len(os.listdir("/proc/self/task"))


def test_runners_on_several_threads_do_not_disturb_each_other(case):
    segment, inputs, expected = case

    def work(threads):
        return {run_runner(segment.load(Control(threads)), inputs)[0].tobytes() for _ in range(25)}

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(work, [2, 3, 4, 8])) == {expected}


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_starts_its_own_workers_and_they_sleep_when_idle(case):
    segment, inputs, expected = case
    runner = segment.load(Control(3))
    run_runner(runner, inputs)
    if (child := os.fork()) == 0:
        try:
            before = thread_count()
            right = run_runner(runner, inputs)[0].tobytes() == expected
            time.sleep(0.2)
            start = time.process_time()
            time.sleep(0.2)
            os._exit(
                0 if right and thread_count() == before + 2 and time.process_time() - start < 0.05 else 1
            )
        finally:
            os.abort()
    assert os.waitpid(child, 0)[1] == 0


def test_a_cancelled_run_does_no_work_and_the_next_one_is_whole(case):
    segment, inputs, expected = case
    control = Control(2)
    runner = segment.load(control)
    control.cancel.value = 1
    assert run_runner(runner, inputs)[0].tobytes() != expected
    control.cancel.value = 0
    assert run_runner(runner, inputs)[0].tobytes() == expected


def test_timed_kernels_follow_one_another(case):
    segment, _, _ = case
    spans = segment.load(Control(2)).run_timed()
    moments = [moment for span in spans for moment in span]
    assert len(spans) == len(segment.kernels)
    assert moments == sorted(moments) and moments[-1] > moments[0] > 0


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_run_beside_another_gets_workers_of_its_own(case):
    segment, inputs, expected = case
    runner = segment.load(Control(3))
    if (child := os.fork()) == 0:
        try:
            run_runner(runner, inputs)
            runner._native._teams["busy"][0] = 1  # As while another thread is in a run.
            before = thread_count()
            right = run_runner(runner, inputs)[0].tobytes() == expected
            os._exit(0 if right and thread_count() == before + 2 else 1)
        finally:
            os.abort()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_worker_on_its_leaders_core_asks_for_the_others_and_is_not_pinned(case):
    segment, inputs, expected = case
    runner, masks = segment.load(Control(2)), []
    affinity = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_size_t, ctypes.POINTER(ctypes.c_uint16))
    fakes = {
        "sched_getcpu": ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 9),
        "sched_getaffinity": affinity(lambda _, size, mask: mask.__setitem__(0, 0x0F06) or 0),
        "sched_setaffinity": affinity(lambda _, size, mask: masks.append(mask[0]) or 0),
    }
    if (child := os.fork()) == 0:
        try:
            for name, fake in fakes.items():
                runner._native.system[name] = address_of(fake)
            for _ in range(5000):
                assert run_runner(runner, inputs)[0].tobytes() == expected
                if len(masks) >= 4:
                    break
            os._exit(0 if masks[:4] == [0x0D06, 0x0F06] * 2 else 1)
        finally:
            os.abort()
    assert os.waitpid(child, 0)[1] == 0
