"""Compiling takes work in proportion to the model, and can be cancelled at any stage."""

import cProfile
import gc
import itertools
import pstats
import sys

import numpy as np
import pytest

import neurun
from neurun import Session, compiling
from neurun.backend.cpu.codegen.gemm.kernel import GemmKernel
from neurun.ir.tensor import F32, I8, I32
from tests.support.long_models import LONG_MODELS
from tests.support.models import assert_same, random_inputs, run_reference
from tests.support.networks import SAME, Net, normal

SHORT, FACTOR = 16, 4


def calls(model):
    """Counts, unlike times, show a quadratic term long before it dominates."""
    with cProfile.Profile() as profile:
        Session(model, threads=2).prepare()
    return {where: each[1] for where, each in pstats.Stats(profile).stats.items() if "neurun" in where[0]}


@pytest.mark.parametrize("name", LONG_MODELS)
def test_no_function_is_called_more_than_in_proportion(name):
    short, long = (calls(LONG_MODELS[name](length)) for length in (SHORT, FACTOR * SHORT))
    quadratic = (FACTOR * SHORT) ** 2 / 4
    assert not [where for where, n in long.items() if n > max(2 * FACTOR * short.get(where, 0), quadratic)]


def blocks(count):
    net = Net()
    value = net.input((1, 64, 64, 32))
    for seed in range(count):
        value = net("CONV_2D", value, normal(32, 1, 1, 32, seed=seed), normal(32), **SAME)
    return net.model(value)


def test_each_node_is_lowered_once():
    assert [n for (*_, name), n in calls(blocks(5)).items() if name == "_checked_primitives"] == [5]


def test_chains_that_repeat_are_priced_once():
    short, long = (
        next(n for (*_, name), n in calls(blocks(count)).items() if name == "_tiled_cycles")
        for count in (40, 80)
    )
    assert long < 1.2 * short


def test_a_compile_frees_its_kernels_without_the_collector():
    session, before = Session(blocks(3), threads=2), {id(each) for each in gc.get_objects()}
    gc.disable()
    try:
        session.prepare()
        assert not [each for each in gc.get_objects() if type(each) is GemmKernel and id(each) not in before]
    finally:
        gc.enable()


def test_a_compile_leaves_the_interpreter_as_it_found_it():
    before = gc.get_threshold(), sys.getswitchinterval()
    Session(blocks(1)).prepare()
    assert (gc.get_threshold(), sys.getswitchinterval()) == before


@pytest.mark.parametrize(("dtype", "scale"), [(F32, None), (I32, None), (I8, 0.5)])
def test_a_wide_sum_keeps_its_order(dtype, scale):
    net = Net()
    model = net.model(net("ADD_N", *(net.input((5,), dtype, scale) for _ in range(70))))
    inputs = random_inputs(model, np.random.default_rng(0))
    assert_same(Session(model, backend="cpu", strict=True).run(inputs), run_reference(model, inputs))


class Countdown:
    """A cancel flag that is raised once it has been looked at so often."""

    def __init__(self, looks):
        self.left = looks

    @property
    def value(self):
        self.left -= 1
        return self.left < 0


def prepare_under(flag, session):
    with compiling.compiling(flag):
        session._loader.prepared(((1, SHORT, 8), (1, 8), (1, 8)), False)


def test_a_compile_stops_wherever_it_is_cancelled_and_can_start_again():
    model = LONG_MODELS["lstm"](SHORT)
    session = Session(model)
    prepare_under(never := Countdown(10**9), session)
    looks = 10**9 - never.left
    assert looks > 20 * SHORT
    for after in itertools.chain(range(0, looks, looks // 8), [looks - 1]):
        with pytest.raises(neurun.CancelledError):
            prepare_under(Countdown(after), session)
    inputs = random_inputs(model, np.random.default_rng(0))
    assert_same(session.run(inputs), run_reference(model, inputs), 1e-5)


def test_cancel_is_heard_before_any_kernel_is_compiled(monkeypatch):
    progress = []
    session = Session(LONG_MODELS["lstm"](SHORT), progress=lambda *counts: progress.append(counts))
    monkeypatch.setattr("neurun.compiler.primitives.pipeline.PASSES", [lambda _: session.cancel()])
    with pytest.raises(neurun.CancelledError):
        session.prepare()
    assert not progress
