"""Products prefetch what their thread needs later, and are cut for that without losing any work."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend, compiler
from neurun.backend.cpu.schedule import prefetching as lookahead
from neurun.config import Tuning
from neurun.ir.tensor import F32, Tensor
from tests.support.models import random_array
from tests.support.primitives import convolution, graph_of


def calls_of(steps):
    return [call for step in steps for task in step.tasks for call in task.calls]


def units_of(steps):
    return Counter(
        (call.kernel, *unit)
        for call in calls_of(steps)
        for unit in product(range(*call.rows), range(*call.columns))
    )


def fetched_spans(monkeypatch, primitives, threads):
    spans = []

    def plan_fetching(steps, threads):
        before = units_of(steps)
        lookahead.plan_fetching(steps, threads)
        assert units_of(steps) == before
        spans.extend(call.ahead for call in calls_of(steps) if call.ahead)

    monkeypatch.setattr(compiler, "plan_fetching", plan_fetching)
    CpuBackend(Tuning(threads=threads)).compile(graph_of(primitives))
    assert all(0 <= start < start + size <= tensor.nbytes for tensor, start, size in spans)
    return spans


@pytest.mark.parametrize("threads", [1, 2])
def test_a_chain_fetches_most_of_its_input_and_output(monkeypatch, threads):
    weights = random_array(np.random.default_rng(0), (3, 3, 32, 32), F32)
    conv = convolution(Tensor((1, 150, 150, 32), F32), weights)
    spans = fetched_spans(monkeypatch, [conv], threads)
    for tensor in (conv.source.tensor, conv.stores[0].view.tensor):
        assert 0.6 < sum(each.size for each in spans if each.tensor is tensor) / tensor.nbytes <= 1
