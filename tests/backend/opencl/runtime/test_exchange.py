"""Runs whose kernels fetch the caller's inputs and deliver its outputs."""

import numpy as np
import pytest

from neurun.backend.opencl.runtime.exchange import Exchange
from neurun.ir.expr import load
from neurun.ir.primitives import assign
from neurun.ir.tensor import F32, Tensor
from neurun.plan.backend import UNFIT_ARRAYS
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


@pytest.mark.parametrize("step", ["send", "receive"])
def test_an_interrupted_run_spares_the_next(runner, rng, monkeypatch, step):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Exchange, step, interrupt)
        check_run(runner, rng)
    check_run(runner, rng)
