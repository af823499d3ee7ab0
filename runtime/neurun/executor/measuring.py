"""PROFILING_MODE: times a whole graph on each backend, and records each operator's share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from time import perf_counter_ns

import numpy as np

from neurun.compiler.graph.linked import Nesting, all_nodes
from neurun.compiler.graph.ranges import input_ranges
from neurun.compiler.planner import Planner, work_of
from neurun.executor.executable import TRANSFER, Environment, Executable, Values
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import STRING
from neurun.placement.choice import Choice
from neurun.placement.exec_times import PERMUTE, Key, key_of
from neurun.placement.placer import Placer
from neurun.plan.backend import Control
from neurun.records import KernelTiming

_RUNS = 20
_BUDGET_NS = 300_000_000  # For each backend; one run is timed however long it takes.


def measure(graph: Graph, choice: Choice, control: Control) -> None:
    """Takes a specialised graph. What a backend lacks is timed where it falls back to."""
    requests, times = choice.requests, choice.times
    arguments = [
        np.full(tensor.shape, b"" if tensor.dtype == STRING else limits[0] if limits else 0, tensor.dtype)
        for tensor, limits in zip(graph.inputs, input_ranges(graph), strict=True)
    ]
    nodes = {node.index: node for node in all_nodes(graph) if not isinstance(node.op, Nesting)}
    edge_bytes = sum(tensor.nbytes for tensor in graph.inputs + graph.outputs)
    for name in requests.preferences or ("reference",):
        alone = requests._replace(all_operators=name, keyed=(), mapped={}, strict=False)
        planner = Planner(Placer(alone, choice.backends))
        executable = Executable(planner.plan(graph), Environment(control, planner.plan_deferred))
        wall, timeline = _fastest(executable, arguments)
        shares = _shares(timeline, nodes)
        # Timing each kernel slows it, so the shares are scaled to fit a plain run.
        scale = min(1, wall / max(sum(shares.values()), 1))
        samples: dict[tuple[str, Key], list[float]] = defaultdict(list)
        for member in executable.family():
            for index, decision in member.plan.decisions.items():
                if index >= 0:
                    samples[decision.backend, key_of(nodes[index])].append(shares[index] * scale / 1000)
        for (backend, key), microseconds in samples.items():
            times.record(backend, key, fmean(microseconds))
        times.record(name, (PERMUTE, "0", edge_bytes), (wall - sum(shares.values()) * scale) / 1000)
    times.save()


def _fastest(executable: Executable, arguments: Values) -> tuple[int, list[KernelTiming]]:
    """The shortest plain run in nanoseconds, and the kernels of the shortest timed one."""

    def timed(timeline: list[KernelTiming] | None) -> tuple[int, list[KernelTiming]]:
        executable.environment.timeline = timeline
        start = perf_counter_ns()
        executable.run(arguments)
        return perf_counter_ns() - start, timeline or []

    timed(None)
    deadline = perf_counter_ns() + _BUDGET_NS
    walls, detailed = [timed(None)[0]], [timed([])]
    while len(walls) < _RUNS and perf_counter_ns() < deadline:
        walls.append(timed(None)[0])
        detailed.append(timed([]))
    return min(walls), min(detailed, key=lambda run: run[0])[1]


def _shares(timeline: list[KernelTiming], nodes: Mapping[int, Node]) -> dict[int, int]:
    """A fused kernel's time goes to its heaviest operator, and a layout change's to the kernel after it."""
    work = {index: work_of(node) for index, node in nodes.items()}
    shares: dict[int, int] = defaultdict(int)
    unclaimed = 0
    for kernel in timeline:
        if kernel.name != TRANSFER:
            unclaimed += kernel.end_ns - kernel.start_ns
            if kernel.operators:
                shares[max(kernel.operators, key=work.__getitem__)] += unclaimed
                unclaimed = 0
    return shares
