"""What one call at a time has to itself: working memory, state and a cancel flag."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any, Self

from neurun.compiling import note_abandoned_imports
from neurun.errors import ModelError, NeurunError, RunError
from neurun.executor import arrays
from neurun.executor.binding import Entry
from neurun.executor.executable import Recent, Values
from neurun.executor.faults import raise_explained
from neurun.executor.instance import Instance
from neurun.executor.state import State
from neurun.ir.tensor import Shape
from neurun.plan.backend import Control
from neurun.records import Intermediate, KernelTiming
from neurun.store import ModelStore, Serving

PLANS = 8  # How many stay loaded.
SHAPES = 1024  # For so many choices of input shapes, it is remembered which plan serves them.

Inputs = Sequence[Any] | Mapping[Any, Any]


def _no_entry(inputs: Any, out: Any) -> None:
    return None


class Context:
    def __init__(self, store: ModelStore, control: Control) -> None:
        self.store: ModelStore | None = store  # None once it is closed.
        self.control = control
        self.lock = threading.RLock()
        self.busy = False
        self._description = description = store.description
        self.shapes = [info.shape for info in description.inputs]
        self.state = State(description.state.values())  # Shared, so only ever changed in place.
        self.keys: list[Any] = []  # Of the last dict of inputs, in the model's order.
        self._state_is_torn = False
        self._unload()
        _CONTEXTS.add(self)

    def _unload(self) -> None:
        self.instances: Recent[Instance] = Recent(PLANS)
        self._servings: Recent[Serving] = Recent(SHAPES)
        self.current: Instance | None = None
        self.entry: Entry = _no_entry  # The current instance's, once a run has shown how long it takes.

    def close(self) -> None:
        with self.lock:
            self.store = None
            self._unload()

    @contextmanager
    def entered(self, kind: type[NeurunError]) -> Iterator[Self]:
        """`kind` is for an error that has no better explanation."""
        with self.lock:
            was_busy, self.busy = self.busy, True
            try:
                self._usable_store()
                yield self
            except BaseException as error:
                self.fail(error, kind)
                raise
            finally:
                self.busy = was_busy

    def fail(self, error: BaseException, kind: type[NeurunError]) -> None:
        self.control.cancel.value = 0
        raise_explained(error, kind, self.current.prepared.placement if self.current else ())

    def _usable_store(self) -> ModelStore:
        if self.store is None:
            raise RunError("the session is closed")
        self.check_state()
        self.control.check()
        return self.store

    def check_state(self) -> None:
        if self._state_is_torn:
            raise RunError(
                "this process was forked while another thread was changing the session's state",
                "open a new session, or fork between runs",
            )

    def prepare(self, shapes: Inputs) -> None:
        declared = self._description.inputs
        given = arrays.in_order(shapes, declared, self._description.input_positions)
        instance = self._select(
            [
                current if shape is None else arrays.checked_shape(shape, info)
                for shape, current, info in zip(given, self.shapes, declared, strict=True)
            ]
        )
        if instance.warm_up() and not self._usable_store().diagnostics.watches_runs:
            self.entry = instance.entry

    def prepared(self) -> Instance:
        with self.entered(ModelError):
            return self.current or self._select(self.shapes)

    def convert_and_run(self, inputs: Inputs, out: Any) -> Values:
        """For arrays that `entry` does not take as they are."""
        store = self._usable_store()
        given, diagnostics = self._converted(inputs), store.diagnostics
        if diagnostics.records_ranges:
            diagnostics.record_ranges(given, self.intermediates(given, copy=False))
        instance = self._select([array.shape for array in given])
        outputs = (
            diagnostics.run(instance, given, out) if diagnostics.watches_runs else instance.run(given, out)
        )
        if type(inputs) is dict and len(inputs) == len(given):
            positions = self._description.input_positions
            self.keys = sorted(inputs, key=lambda key: positions.get(key, key))
        if instance.defers_placement:
            store.summarize(instance)
        elif not diagnostics.watches_runs:
            self.entry = instance.entry
        return outputs

    def _converted(self, inputs: Inputs) -> Values:
        declared = self._description.inputs
        given = arrays.in_order(inputs, declared, self._description.input_positions)
        return [arrays.convert_input(value, info) for value, info in zip(given, declared, strict=True)]

    def _select(self, shapes: list[Shape]) -> Instance:
        """Makes the instance for these input shapes the current one."""
        instance = self._instance(shapes, expose=False)
        self.shapes = shapes
        if instance is not self.current:
            self.current, self.entry = instance, _no_entry
            if self.store and not instance.defers_placement:
                self.store.summarize(instance)
        return instance

    def _instance(self, shapes: list[Shape], expose: bool) -> Instance:
        store = self._usable_store()
        asked = (*shapes, *[array.shape for array in self.state], expose)
        key = self._servings.get(asked, lambda: store.serving(shapes, self.state, expose, self.control))
        return self.instances.get(key, lambda: store.instantiate(key, shapes, self.state, self.control))

    def profile(self, inputs: Inputs) -> list[KernelTiming]:
        given = self._converted(inputs)
        instance = self._select([array.shape for array in given])
        self.state.fetch()
        # State is put back afterwards: moving it aside first would time copies that no run makes.
        saved = [(array, array.copy()) for array in self.state if array.flags.writeable]
        began = perf_counter_ns()
        try:
            with instance.executable.environment.timing() as timeline:
                instance.watched(instance.executable.run, given + self.state)
        finally:
            for array, values in saved:
                array[...] = values
        return [
            each._replace(start_ns=each.start_ns - began, end_ns=each.end_ns - began) for each in timeline
        ]

    def intermediates(self, inputs: Inputs, copy: bool = True) -> list[Intermediate]:
        given = self._converted(inputs)
        instance = self._instance([array.shape for array in given], expose=True)
        self.state.fetch()
        self.state[:] = [
            array.copy() for array in self.state
        ]  # Out of the runners, which update it in place.
        results, exposed = (
            instance.watched(instance.executable.run, given + self.state),
            instance.prepared.exposed,
        )
        return [
            Intermediate(operator, position, info.name, info.quantization, value.copy() if copy else value)
            for (operator, position, info), value in zip(
                exposed, results[len(results) - len(exposed) :], strict=True
            )
        ]

    def device_bytes(self) -> int:
        return sum(instance.device_bytes() for instance in list(self.instances.items.values()))

    def after_fork(self, renewed: dict[threading.RLock, threading.RLock]) -> None:
        """`renewed` has a new lock for each that a lost thread held. Signatures of one model share theirs."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
            if self.device_bytes():  # A run would write its inputs to pinned memory that the parent shares.
                self._unload()
        else:
            self.lock = renewed.setdefault(self.lock, threading.RLock())
            self._unload()
            self._state_is_torn, self.busy, self.control.cancel.value = bool(self.state), False, 0


_CONTEXTS: weakref.WeakSet[Context] = weakref.WeakSet()


def _after_fork() -> None:
    renewed: dict[threading.RLock, threading.RLock] = {}
    for context in _CONTEXTS:
        context.after_fork(renewed)
    if renewed:
        note_abandoned_imports()


os.register_at_fork(after_in_child=_after_fork)
