"""Runs a loop whose body is one segment many rounds to a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter_ns

import numpy as np

from neurun.plan.backend import Runner

BURST_NANOSECONDS = 5_000_000  # Signals wait for a burst to end.

Arrays = Mapping[int, np.ndarray]
"""A runner's own arrays, by slot. A loop's values have the first slots, and its condition the very first."""


class Bursts:
    def __init__(self, runner: Runner, fed: Arrays, made: Arrays) -> None:
        """`made` is by the value that each replaces. A variable may stay in the runner's own array."""
        kept = {
            at: own if own is fed.get(at) is made.get(at) else np.empty_like(own)
            for at, own in {**fed, **made}.items()
        }
        self._condition = kept.setdefault(0, np.empty((), bool))
        self._entering = [(at, kept[at]) for at in {0, *fed}]
        self._leaving = [(at, kept[at]) for at in made]
        before = [(own, kept[at]) for at, own in fed.items() if own is not kept[at]]
        after = [(kept[at], own) for at, own in made.items() if own is not kept[at]]
        self._repeat, self._rounds = runner.repeater(self._condition, before, after), 1

    def run(self, values: list[np.ndarray], check: Callable[[], None]) -> list[np.ndarray]:
        """For a loop that takes at least one round. The next run overwrites the results."""
        for at, own in self._entering:
            own[...] = values[at]
        while True:
            start = perf_counter_ns()
            self._repeat(self._rounds)
            check()
            if not self._condition.item():
                break
            self._rounds = max(1, self._rounds * BURST_NANOSECONDS // (perf_counter_ns() - start + 1))
        for at, own in self._leaving:
            values[at] = own
        return values


def bursts_of(runner: Runner, fed: Arrays, results: Arrays, outputs: Sequence[int]) -> Bursts | None:
    """None if a value changes places or shape, or becomes a constant."""
    made = {at: results[slot] for at, slot in enumerate(outputs) if slot in results}
    if any(slot != at and at not in made for at, slot in enumerate(outputs)):
        return None
    if any(at in fed and fed[at].shape != own.shape for at, own in made.items()):
        return None
    return Bursts(runner, fed, made) if 0 not in made or made[0].size == 1 else None
