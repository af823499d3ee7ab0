"""Sums the runtime's kernel timings by kernel and by operator type."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnpackage_run.reports.placement import operator_kinds, operator_list
from nnpackage_run.terminal import Rough, counted, table

if TYPE_CHECKING:
    from neurun import KernelTiming
    from nnpackage_run.sessions import AnySession

LEAST_RUNS, MOST_RUNS = 3, 25
SHOWN_KERNELS = 40
PERCENTILES = (50, 90, 99)


class Cost(NamedTuple):
    """The median, over the profiled runs, of the time that one run spends on a group of kernels."""

    name: str
    backend: str
    operators: tuple[int, ...]
    calls: int
    ms: float
    flops: int
    nbytes: int  # That a transfer copied.


class Profile(NamedTuple):
    kernels: list[Cost]  # Slowest first, as are the types.
    types: list[Cost]
    timeline: list[KernelTiming]  # The run of median length.
    kinds: dict[int, str]
    runs: list[float]  # The timed runs, which carry no timers.

    def percentiles(self) -> dict[str, float]:
        middle = {f"p{rank}": float(np.percentile(self.runs, rank)) for rank in PERCENTILES}
        return {"min": min(self.runs), **middle, "max": max(self.runs)}

    def kernel_table(self) -> tuple[tuple[str, ...], list[tuple[object, ...]]]:
        rows = [
            (*self._figures(cost), cost.name, operator_list(cost.operators, self.kinds))
            for cost in self.kernels[:SHOWN_KERNELS]
        ]
        return ("us", "%", "GFLOP/s", "calls", "backend", "kernel", "operators"), rows

    def type_table(self) -> tuple[tuple[str, ...], list[tuple[object, ...]]]:
        rows = [(*self._figures(cost), cost.name) for cost in self.types]
        return ("us", "%", "GFLOP/s", "calls", "backend", "operator type"), rows

    def _figures(self, cost: Cost) -> tuple[object, ...]:
        share = Rough(100 * cost.ms / (sum(each.ms for each in self.types) or 1))
        rate = Rough(cost.flops / cost.ms / 1e6) if cost.flops and cost.ms else ""
        return Rough(1000 * cost.ms), share, rate, cost.calls, cost.backend

    def transfer_line(self) -> str:
        transfers = [cost for cost in self.kernels if cost.name == "transfer"]
        moved, milliseconds = sum(cost.nbytes for cost in transfers), sum(cost.ms for cost in transfers)
        return f"Transfers: {moved:,} bytes in {milliseconds:.3f} ms"

    def latency_line(self) -> str:
        figures = ", ".join(f"{name} {value:.3f}" for name, value in self.percentiles().items())
        return f"Latency over {counted(len(self.runs), 'run')}, in ms: {figures}"

    def lines(self) -> Iterator[str]:
        yield "Time by kernel"
        yield from table(*self.kernel_table())
        if rest := self.kernels[SHOWN_KERNELS:]:
            yield f"and {len(rest)} more, {sum(cost.ms for cost in rest):.3f} ms in all; --json lists each"
        yield from ("", "Time by operator type", *table(*self.type_table()), "", self.transfer_line())
        yield self.latency_line()

    def as_json(self) -> dict[str, Any]:
        return {
            "kernels": [cost._asdict() for cost in self.kernels],
            "operator_types": [cost._asdict() for cost in self.types],
            "percentiles_ms": self.percentiles(),
        }


def measure_profile(session: AnySession, inputs: Sequence[np.ndarray], runs: list[float]) -> Profile:
    timelines = [session.profile(inputs) for _ in range(min(max(len(runs), LEAST_RUNS), MOST_RUNS))]
    timelines.sort(key=lambda timeline: max((timing.end_ns for timing in timeline), default=0))
    kinds = operator_kinds(session)

    def type_name(timing: KernelTiming) -> str:
        """A fused kernel's time cannot be split, so its operators count as one type."""
        return "+".join(dict.fromkeys(kinds[index] for index in timing.operators)) or timing.name

    kernels = _costs(timelines, lambda timing: timing.name, lambda timing: timing.operators)
    types = _costs(timelines, type_name, lambda _: ())
    return Profile(kernels, types, timelines[len(timelines) // 2], kinds, runs)


def _costs(
    timelines: Iterable[list[KernelTiming]],
    name: Callable[[KernelTiming], str],
    detail: Callable[[KernelTiming], Hashable],
) -> list[Cost]:
    samples: dict[tuple[str, str, Hashable], list[list[KernelTiming]]] = defaultdict(list)
    for timeline in timelines:
        groups = defaultdict(list)
        for timing in timeline:
            groups[name(timing), timing.backend, detail(timing)].append(timing)
        for key, group in groups.items():
            samples[key].append(group)
    costs = []
    for (label, backend, _), by_run in samples.items():
        calls = by_run[0]
        operators = tuple(sorted({index for timing in calls for index in timing.operators}))
        nanoseconds = median(sum(timing.end_ns - timing.start_ns for timing in run) for run in by_run)
        flops, nbytes = sum(timing.flops for timing in calls), sum(timing.nbytes for timing in calls)
        costs.append(Cost(label, backend, operators, len(calls), nanoseconds / 1e6, flops, nbytes))
    return sorted(costs, key=lambda cost: -cost.ms)
