"""Streamed chains give the right values, and the same bytes however threads share their bands."""

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.schedule import planner
from neurun.config import Tuning
from neurun.formulas.fixed_point import Multiplier, requantize
from neurun.ir.tensor import F32, I8, Tensor
from neurun.plan.backend import Control
from tests.backend.cpu.chains import random_chain
from tests.support.interpreter import interpret
from tests.support.models import assert_same, random_array
from tests.support.primitives import convolution, graph_of, run_runner


def run_in_every_way(segment, inputs):
    results = [run_runner(segment.load(Control(threads)), inputs) for threads in (1, 5)]
    runner = segment.load(Control(2))
    results.append([np.empty_like(each) for each in runner.outputs])
    assert runner.bind(range(len(inputs + results[-1])))((*inputs, *results[-1])) == 0
    # Each step's tasks backwards, so that no band finds anything that the one before it left.
    steps, tasks = segment.image.tables[:2]
    tasks["resuming_call"] = tasks["first_call"]
    tasks[:] = np.concatenate([part[::-1] for part in np.split(tasks, steps[1:-1])])
    return [*results, run_runner(segment.load(Control(1)), inputs)]


@pytest.mark.parametrize("dtype", [F32, I8])
def test_random_chains(dtype):
    names = set()
    for seed in range(10):
        rng = np.random.default_rng(seed)
        chain = random_chain(rng, dtype)
        graph = graph_of(chain)
        inputs = [random_array(rng, graph.inputs[0].shape, dtype)]
        segments = [CpuBackend(Tuning(threads=count)).compile(graph) for count in (1, 2 + seed % 4)]

        results = [outputs for segment in segments for outputs in run_in_every_way(segment, inputs)]

        assert_same(results[0], [interpret(chain, {graph.inputs[0]: inputs[0]})[graph.outputs[0]]], 2e-5)
        assert len({outputs[0].tobytes() for outputs in results}) == 1, f"seed {seed}"
        names.update(kernel.name for segment in segments for kernel in segment.kernels)
    assert "carry rows" in names


@pytest.mark.parametrize(
    "dtype, side, channels, stride, threads",
    [
        (F32, 7, 600, 1, 16),
        (F32, 14, 329, 2, 12),
        (F32, 6, 1003, 1, 3),
        (I8, 7, 1000, 1, 16),
        (I8, 9, 837, 2, 7),
    ],
)
def test_slices_of_channels(monkeypatch, dtype, side, channels, stride, threads):
    def finish(total):
        return requantize(total, Multiplier.of(1 / 600), -3, (-128, 127), I8) if dtype == I8 else total

    rng, source = np.random.default_rng(channels), Tensor((1, side, side, 72), dtype)
    product = convolution(source, random_array(rng, (1, 1, 72, channels), dtype), finish=finish)
    weights = random_array(rng, (5, 5, channels), dtype)
    chain = [product, convolution(product.stores[0].view.tensor, weights, stride, True, finish)]
    graph, inputs = graph_of(chain), [random_array(rng, source.shape, dtype)]
    monkeypatch.setattr(
        planner.SlicedTiling, "cycles", lambda self, machine: -1e3 * len(self.slices) * self.count
    )
    segments = [CpuBackend(Tuning(threads=count)).compile(graph) for count in (1, threads)]
    tables = segments[1].image.tables
    assert segments[1].image.scratch_bytes and tables.calls["first_column"].any()

    results = [outputs for segment in segments for outputs in run_in_every_way(segment, inputs)]

    assert_same(results[0], [interpret(chain, {source: inputs[0]})[graph.outputs[0]]], 2e-5)
    assert len({outputs[0].tobytes() for outputs in results}) == 1
