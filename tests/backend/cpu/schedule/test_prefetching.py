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


def test_a_thread_fetches_its_own_panels_of_the_next_product(monkeypatch):
    rng, threads, planned = np.random.default_rng(0), 4, []
    first = convolution(Tensor((1, 5, 6, 512), F32), random_array(rng, (1, 1, 512, 1000), F32))
    second = convolution(first.stores[0].view.tensor, random_array(rng, (1, 1, 1000, 760), F32))

    def plan_fetching(steps, threads):
        lookahead.plan_fetching(steps, threads)
        planned.extend(steps)

    monkeypatch.setattr(compiler, "plan_fetching", plan_fetching)
    CpuBackend(Tuning(threads=threads)).compile(graph_of([first, second]))
    read = set()
    for thread in range(threads):
        tasks = [task for step in planned for task in step.share(thread, threads)]
        calls = [call for task in tasks for call in task.calls if call.kernel.shared_bytes]
        spans = [call.kernel.weights_of(call.columns) for call in calls]
        assert calls[0].next_weights and not calls[-1].next_weights
        for place, call in enumerate(calls):
            assert call.next_weights == next((each for each in spans[place:] if each != spans[place]), None)
        read.update(spans)
    assert sum(span.size for span in read) == sum(tensor.nbytes for tensor in {span.tensor for span in read})
