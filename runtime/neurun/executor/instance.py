"""A model loaded for one choice of input shapes, and what can be told about it."""

from __future__ import annotations

from contextlib import suppress
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np

from neurun.errors import RangeFault
from neurun.executor.executable import Context, Executable, Values
from neurun.executor.shortcut import Shortcut, find_shortcut
from neurun.ir.tensor import Shape
from neurun.limits import check_bytes
from neurun.placement.backends import BACKENDS
from neurun.placement.decision import Decision
from neurun.plan.compiled import HOST, Description, Prepared
from neurun.records import Placed, SegmentInfo, Transfer

# Watching for signals costs a thread, so it is done only for runs that may be long enough to wait on.
_LONG_SECONDS = 0.2
_LONG_FLOPS = 10**9


class Instance:
    def __init__(self, prepared: Prepared, description: Description, context: Context, executor: str) -> None:
        check_bytes("running the model", prepared.peak_bytes)
        self.prepared = prepared
        self._context = context
        kind = Executable
        if executor != "Linear":
            from neurun.executor import dataflow

            kind = dataflow.Dataflow if executor == "Dataflow" else dataflow.Parallel
        self.executable = kind(prepared.plan, context)
        self.defers_placement = any(
            step.kind == "deferred" for member in self.executable.family() for step in member.plan.steps
        )
        self._is_new = True
        self._dtypes = [info.dtype for info in description.inputs]
        self._members: list[Executable] = []
        counts = map(len, (description.inputs, description.outputs, description.state))
        self._shortcut = find_shortcut(self.executable, *counts)
        self._is_long = (
            sum(each.flops for segment in self.segments() for each in segment.kernels) > _LONG_FLOPS
        )

    def warm_up(self, shapes: list[Shape], state: Values) -> Shortcut | None:
        """Makes the first run about as quick as later ones. Gives the shortcut if it proved to be short."""
        if not self._is_new:  # Its runners may hold the state.
            return None
        self._is_new = False
        runners = [runner for member in self.executable.family() for runner in member.runners]
        are_short = [runner.warm_up() for runner in runners]
        if self._is_long:
            import_module("neurun.executor.signals")
        # The allocator maps the first large block of a size afresh, and keeps the pages of the second.
        for _ in range(2):
            [each.copy() for runner in self.executable.runners[-1:] for each in runner.outputs]
        if not self.shortcut or not all(are_short):
            return None
        zeros = [np.zeros(shape, dtype) for shape, dtype in zip(shapes, self._dtypes, strict=True)]
        with suppress(RangeFault):
            self.shortcut(zeros, list(state), None)
        return self.shortcut

    def try_shortcut(self, inputs: Values, state: Values, out: Any) -> Values | None:
        """Also learns whether runs are long."""
        self._is_new, start = False, perf_counter()
        outputs = self.shortcut(inputs, state, out) if self.shortcut else None
        if outputs is not None:
            self._is_long = perf_counter() - start > _LONG_SECONDS
        return outputs

    def run(self, arguments: Values) -> Values:
        self._is_new = False
        start = perf_counter()
        if self._is_long:
            from neurun.executor.signals import cancel_on_signals

            with cancel_on_signals(self._context.control):
                results = self.executable.run(arguments)
        else:
            results = self.executable.run(arguments)
        self._is_long = perf_counter() - start > _LONG_SECONDS
        return results

    @property
    def shortcut(self) -> Shortcut | None:
        """A long run takes the general way, which watches for signals."""
        return None if self._is_long else self._shortcut

    def has_new_plans(self) -> bool:
        """Whether the placement may have changed since this was last asked."""
        before, self._members = self._members, list(self.executable.family())
        return before != self._members

    def decisions(self) -> dict[int, Decision]:
        """By operator, in order."""
        plans = [member.plan for member in self.executable.family()]
        made = {index: decision for plan in plans for index, decision in plan.decisions.items()}
        return {index: made[index] for index in sorted(made) if index >= 0}

    def placement(self) -> list[Placed]:
        placement = list(self.prepared.placement)
        for index, each in self.decisions().items():
            placement[index] = placement[index]._replace(backend=each.backend, reason=each.reason, ran=True)
        return placement

    def segments(self) -> list[SegmentInfo]:
        found = []
        for member in self.executable.family():
            for step in member.plan.steps:
                if step.kind == "segment":
                    kernels = [
                        each._replace(operators=tuple(index for index in each.operators if index >= 0))
                        if -1 in each.operators
                        else each
                        for each in step.work.kernels
                    ]
                    found.append(SegmentInfo(step.backend, step.operators, kernels))
        return found

    def transfers(self) -> list[Transfer]:
        """The caller's own arrays count only when they go to or from a device."""

        def counts(*ends: str) -> bool:
            return HOST not in ends or any(BACKENDS[end].has_own_memory for end in ends if end != HOST)

        everything = (each for member in self.executable.family() for each in member.plan.transfers)
        return [each for each in everything if counts(each.source, each.target)]

    def device_bytes(self) -> int:
        return sum(runner.device_bytes for member in self.executable.family() for runner in member.runners)
