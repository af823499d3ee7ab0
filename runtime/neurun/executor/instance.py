"""A compiled model with one context's memory: how it runs, and what can be told about it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np

from neurun.errors import RangeFault
from neurun.executor import arrays
from neurun.executor.binding import Entry, bound_entry
from neurun.executor.executable import Environment, Executable, Values
from neurun.executor.state import State
from neurun.executor.views import decisions_of, placement_of, segment_info
from neurun.ir.tensor import Shape
from neurun.limits import check_bytes
from neurun.placement.backends import BACKENDS
from neurun.placement.decision import Decision
from neurun.plan.compiled import HOST, CompiledModel, Description, Plan
from neurun.records import Placed, SegmentInfo, Transfer

# Watching for signals costs a thread, so it is done only for runs that may be long enough to wait on.
_LONG_SECONDS = 0.2
_LONG_FLOPS = 10**9


class Instance:
    def __init__(
        self,
        prepared: CompiledModel,
        description: Description,
        shapes: list[Shape],
        environment: Environment,
        state: State,
        executor: str,
    ) -> None:
        check_bytes("running the model", prepared.peak_bytes)
        self.prepared = prepared
        self._state = state
        kind = Executable
        if executor != "Linear":
            from neurun.executor import dataflow

            kind = dataflow.Dataflow if executor == "Dataflow" else dataflow.Parallel
        self.executable = kind(prepared.plan, environment)
        self.defers_placement = any(
            step.kind == "deferred" for member in self.executable.family() for step in member.plan.steps
        )
        self._is_new = True
        self._types = [(shape, info.dtype) for shape, info in zip(shapes, description.inputs, strict=True)]
        self._has_strings = any(dtype.hasobject for _, dtype in self._types)
        self._types += [(array.shape, array.dtype) for array in state]
        self._has_many_shapes = any(step.kind in ("padded", "itemwise") for step in prepared.plan.steps)
        self._output_count = len(description.outputs)
        on_device = state and any(runner.device_bytes for runner in self.executable.runners)
        self._residency = self.executable.residency(len(shapes), len(state)) if on_device else None
        self._members: list[Executable] = []
        self._bound = bound_entry(self.executable, len(shapes), self._output_count, state)
        self._is_long = (
            sum(each.flops for segment in self.segments() for each in segment.kernels) > _LONG_FLOPS
        )

    def warm_up(self) -> bool:
        """Makes the first run about as quick as later ones. Says whether runs proved to be short."""
        if not self._is_new:  # Its runners may hold the state.
            return False
        self._is_new = False
        runners = [runner for member in self.executable.family() for runner in member.runners]
        are_short = [runner.warm_up() for runner in runners]
        if self._is_long:
            import_module("neurun.executor.signals")
        # The allocator maps the first large block of a size afresh, and keeps the pages of the second.
        for _ in range(2):
            for runner in self.executable.runners[-1:]:
                updated = {*map(id, runner.inputs)}
                [each.copy() for each in runner.outputs if id(each) not in updated]
        if self._bound:
            self._house_state()
        if self._is_long or not self._bound or not all(are_short):
            return False
        if not self._state:
            with suppress(RangeFault):
                self._bound([np.zeros(*each) for each in self._types], None)
        return True

    def _house_state(self) -> None:
        """Copies initial values to where a run can update them, as the first run would."""
        first = len(self._types) - len(self._state)
        for at, own in self.executable.homes(first, len(self._state)).items():
            if not self._state[at].flags.writeable:
                own[...] = self._state[at]
                self._state[at] = own

    @property
    def entry(self) -> Entry:
        """`run`, with no more around it than this plan needs."""
        return self._bound if self._bound and not self._is_long else self._run_if_fit

    def _run_if_fit(self, inputs: Any, out: Any) -> Values | None:
        if type(inputs) is not list or self._has_strings or self._has_many_shapes:
            return None
        if self._types != [
            type(each) is np.ndarray and (each.shape, each.dtype) for each in inputs + self._state
        ]:
            return None
        self.executable.environment.control.check()
        return self.run(inputs, out)

    def run(self, inputs: Values, out: Any) -> Values:
        """Updates the state. The results are new arrays, or those of `out`."""
        return self.watched(self._run, inputs, out)

    def _run(self, inputs: Values, out: Any) -> Values:
        executable, count = self.executable, self._output_count
        if self._bound and executable.environment.timeline is None:
            contiguous = [np.asarray(each, order="C") for each in inputs]
            if (outputs := self._bound(contiguous, out)) is not None:
                return outputs
        if self._residency and executable.environment.timeline is None:
            with self._state.resident(self._residency):
                results = executable.run(inputs + self._state)
        else:
            if self._state.holders:
                self._state.fetch()
            results = executable.run(inputs + self._state)
        state = executable.kept(results, self._state, len(inputs)) if self._state else []
        outputs = results[:count]
        if out is None:
            outputs = [each.copy() for each in outputs]
        else:
            for at in executable.passed_on:
                if at < count:  # It may lie in an input, which `out` may cover.
                    outputs[at] = arrays.detached(outputs[at], inputs)
            outputs = arrays.deliver(outputs, out)
        self._state[:] = state
        return outputs

    def watched(self, run: Callable[..., Values], *arguments: Any) -> Values:
        """Lets signals stop a run that may be long, and learns whether it is."""
        self._is_new, start = False, perf_counter()
        if self._is_long:
            from neurun.executor.signals import cancel_on_signals

            with cancel_on_signals(self.executable.environment.control):
                results = run(*arguments)
        else:
            results = run(*arguments)
        self._is_long = perf_counter() - start > _LONG_SECONDS
        return results

    def has_new_plans(self) -> bool:
        """Whether the placement may have changed since this was last asked."""
        before, self._members = self._members, list(self.executable.family())
        return before != self._members

    def _plans(self) -> list[Plan]:
        return [member.plan for member in self.executable.family()]

    def decisions(self) -> dict[int, Decision]:
        return decisions_of(self._plans())

    def placement(self) -> list[Placed]:
        return placement_of(self.prepared, self._plans())

    def segments(self) -> list[SegmentInfo]:
        return [segment_info(step) for plan in self._plans() for step in plan.steps if step.kind == "segment"]

    def transfers(self) -> list[Transfer]:
        """The caller's own arrays count only when they go to or from a device."""

        def counts(*ends: str) -> bool:
            return HOST not in ends or any(BACKENDS[end].has_own_memory for end in ends if end != HOST)

        everything = (each for member in self.executable.family() for each in member.plan.transfers)
        return [each for each in everything if counts(each.source, each.target)]

    def device_bytes(self) -> int:
        return sum(runner.device_bytes for member in self.executable.family() for runner in member.runners)
