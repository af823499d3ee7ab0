"""The public entry point: one model, its settings, its plans and its state."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from neurun.compiling import compiling, note_abandoned_imports
from neurun.config import Settings, given_settings
from neurun.errors import CancelledError, InputError, ModelError, NeurunError, RunError
from neurun.executor import arrays
from neurun.executor.diagnostics import Diagnostics
from neurun.executor.executable import Context, Recent, Values
from neurun.executor.faults import explained
from neurun.executor.instance import Instance
from neurun.executor.shortcut import Shortcut
from neurun.ir.tensor import Shape
from neurun.loader import Loader, Source
from neurun.placement.choice import Choice
from neurun.plan.backend import Control, Progress, StaleSegmentError
from neurun.records import Intermediate, KernelTiming, Placed, Range, SegmentInfo, TensorInfo, Transfer

if TYPE_CHECKING:
    from neurun.frontend.package import Package
    from neurun.ir.graph import Graph, Model, Node

PLANS = 8  # How many choices of input shapes stay loaded.

Inputs = Sequence[Any] | Mapping[Any, Any]


class Session:
    """A loaded model. Threads may share one; their calls then take turns.

    `model` is a path to a package or a model file, a model file's bytes, or a finished NNAPI model.
    docs/api.md describes the other arguments.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | Any,
        *,
        backend: str | None = None,
        op_backends: Mapping[Any, str] | None = None,
        threads: int | None = None,
        strict: bool = False,
        signature: str | None = None,
        force_float: bool = False,
        settings: Mapping[str, object] | None = None,
        progress: Progress | None = None,
        inherit_placement: bool = True,
    ) -> None:
        self._lock = threading.RLock()
        self._control = Control()
        self._cancel = self._control.cancel
        self._closed = False
        self._instances: Recent[Instance] = Recent(PLANS)
        self._current: Instance | None = None
        self._shortcut: Shortcut | None = None
        self._keys: list[Any] = []  # Of the last dict of inputs, in the model's order.
        self._options: dict[str, Any] = {"strict": strict, "force_float": force_float, "progress": progress}
        self._state_is_torn = False
        with self._entered(ModelError), compiling(self._cancel):
            self._source = source = model if isinstance(model, Source) else Source(model)
            self.package: Package | None = source.package
            given = given_settings(settings, backend, op_backends, threads)
            self._options |= {"settings": given, "inherit_placement": inherit_placement}
            self.settings = Settings(given, self.package.config if self.package else {}, inherit_placement)
            self.threads = self._control.threads = self.settings.threads
            self._executor = self.settings.executor
            self._choice = Choice(self.settings, strict)
            self._diagnostics = Diagnostics(self.settings)
            self._loader = Loader(
                source, self.settings, self._choice, self._control, signature, force_float, progress
            )
            self._context = Context(self._control, self._loader.plan_deferred)
            self._description = description = self._loader.description()
        self.signatures = description.signatures
        self.notices = [
            *(self.package.notices if self.package else ()),
            *self.settings.notices,
            *self._choice.notices,
            *description.notices,
        ]
        self._explains_placement = self._choice.requests.chosen or self._choice.scheduling
        self._summary = ""
        self._shapes = [info.shape for info in description.inputs]
        self._state: Values = list(description.state.values())  # Shared, so only ever changed in place.
        _SESSIONS.add(self)

    def with_signature(self, signature: str) -> Session:
        """A session on another entry point of this model. The two share their state, and take turns."""
        with self._entered(ModelError):
            other = Session(self._source, signature=signature, **self._options)
            other._state, other._lock = self._state, self._lock
            return other

    @property
    def inputs(self) -> list[TensorInfo]:
        pairs = zip(self._description.inputs, self._shapes, strict=True)
        return [info._replace(shape=shape) for info, shape in pairs]

    @property
    def outputs(self) -> list[TensorInfo]:
        """Shapes are the stored ones until the session is prepared, and all -1 where they depend on data."""
        declared, current = self._description.outputs, self._current
        if current is None:
            return list(declared)
        return [
            info._replace(shape=(-1,) * len(info.shape) if shape is None else shape)
            for info, shape in zip(declared, current.prepared.output_shapes, strict=False)
        ]

    def prepare(self, shapes: Sequence[Any] | Mapping[Any, Any] | None = None) -> None:
        """Compiles for these input shapes, so that `run` need not. An input left out keeps its shape."""
        declared = self._description.inputs
        with self._entered(ModelError):
            given = arrays.in_order(
                {} if shapes is None else shapes, declared, self._description.input_positions
            )
            instance = self._select(
                [
                    current if shape is None else arrays.checked_shape(shape, info)
                    for shape, current, info in zip(given, self._shapes, declared, strict=True)
                ]
            )
            shortcut = instance.warm_up(self._shapes, self._state)
            if shortcut and not self._diagnostics.watches_runs:
                self._shortcut = shortcut

    def run(self, inputs: Inputs = (), out: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
        """Takes a list of arrays, or a dict by name. The results are new arrays, or those of `out`."""
        with self._lock:
            try:
                if shortcut := self._shortcut:
                    listed = inputs
                    if type(inputs) is dict and len(inputs) == len(self._keys):
                        listed = [*map(inputs.get, self._keys)]
                    if (outputs := shortcut(listed, self._state, out)) is not None:
                        return outputs
                return self._run(inputs, out)
            except BaseException as error:
                self._raise(error, RunError)
                raise

    def _run(self, inputs: Inputs, out: Sequence[np.ndarray] | None) -> list[np.ndarray]:
        given = self._arguments(inputs)
        diagnostics = self._diagnostics
        if diagnostics.records_ranges:
            diagnostics.record_ranges(given, self.intermediates(given))
        instance = self._select([array.shape for array in given])
        outputs = None if diagnostics.watches_runs else instance.try_shortcut(given, self._state, out)
        if outputs is None:
            outputs = self._run_steps(instance, given, out)
        if type(inputs) is dict and len(inputs) == len(given):
            positions = self._description.input_positions
            self._keys = sorted(inputs, key=lambda key: positions.get(key, key))
        if not diagnostics.watches_runs:
            self._shortcut = instance.shortcut
        if instance.defers_placement:
            self._summarize(instance)
        return outputs

    def _run_steps(self, instance: Instance, given: Values, out: Sequence[np.ndarray] | None) -> Values:
        diagnostics, arguments = self._diagnostics, given + self._state
        results = (
            diagnostics.run(instance, arguments) if diagnostics.watches_runs else instance.run(arguments)
        )
        count = len(self._description.outputs)
        state = instance.executable.kept(results, self._state, count) if self._state else []
        outputs = results[:count]
        if out is None:
            outputs = [each.copy() for each in outputs]
        else:
            for at in instance.executable.passed_on:
                if at < count:  # It may lie in an input, which `out` may cover.
                    outputs[at] = arrays.detached(outputs[at], given)
            outputs = arrays.deliver(outputs, out)
        self._state[:] = state
        return outputs

    def _arguments(self, inputs: Inputs) -> Values:
        self._check_usable()
        declared = self._description.inputs
        given = arrays.in_order(inputs, declared, self._description.input_positions)
        return [arrays.convert_input(value, info) for value, info in zip(given, declared, strict=True)]

    def _select(self, shapes: list[Shape]) -> Instance:
        """Makes the instance for these input shapes the current one."""
        instance = self._instance(shapes, expose=False)
        if instance is not self._current:
            self._current, self._shapes, self._shortcut = instance, shapes, None
            if not instance.defers_placement:
                self._summarize(instance)
        return instance

    def _instance(self, shapes: list[Shape], expose: bool) -> Instance:
        everything = (*shapes, *[array.shape for array in self._state])

        def load() -> Instance:
            with compiling(self._cancel):
                return self._load(shapes, everything, expose)

        return self._instances.get((everything, expose), load)

    def _load(self, shapes: list[Shape], everything: tuple[Shape, ...], expose: bool) -> Instance:
        declared = self._description.inputs
        try:
            prepared = self._loader.prepared(everything, expose)
        except ModelError as error:
            if type(error) is not ModelError or shapes == [info.shape for info in declared]:
                raise
            raise arrays.shape_error(shapes, declared, error.message) from error
        try:
            instance = Instance(prepared, self._description, self._context, self._executor)
        except StaleSegmentError:
            prepared = self._loader.prepared(everything, expose, afresh=True)
            instance = Instance(prepared, self._description, self._context, self._executor)
        if not expose:
            for shape, info in zip(shapes, declared, strict=True):
                if not arrays.is_declared(shape, info):
                    self._notify(
                        f"input {info.name!r} is declared as {list(info.signature)}; running at {list(shape)}"
                    )
            self._diagnostics.prepared(instance, lambda: self.models)
        return instance

    def _summarize(self, instance: Instance) -> None:
        """Says what runs where if the user had a part in choosing, and again only if that changes."""
        if self._explains_placement and instance.has_new_plans():
            summary = self._choice.summary(instance.placement(), instance.decisions().values())
            if summary != self._summary:
                self._summary = summary
                self._notify(summary)

    def _notify(self, notice: str) -> None:
        if len(self.notices) < 100 and notice not in self.notices:  # A program may never read them.
            self.notices.append(notice)

    def _check_usable(self) -> None:
        if self._closed:
            raise RunError("the session is closed")
        self._check_state()
        if self._cancel.value:
            raise CancelledError("the run was cancelled")

    def _check_state(self) -> None:
        if self._state_is_torn:
            raise RunError(
                "this process was forked while another thread was changing the session's state",
                "open a new session, or fork between runs",
            )

    @contextmanager
    def _entered(self, kind: type[NeurunError]) -> Iterator[None]:
        with self._lock:
            try:
                self._check_usable()
                yield
            except BaseException as error:
                self._raise(error, kind)
                raise

    def _raise(self, error: BaseException, kind: type[NeurunError]) -> None:
        """Raises the `NeurunError` that a foreign error stands for; any other is left to the caller."""
        self._cancel.value = 0
        if isinstance(error, Exception) and not isinstance(error, NeurunError):
            raise explained(error, kind, self._current.prepared.placement if self._current else []) from error

    def _prepared(self) -> Instance:
        with self._entered(ModelError):
            return self._current or self._select(self._shapes)

    @property
    def placement(self) -> list[Placed]:
        """Where each operator runs, and why. Like the other views of the plan, it prepares if need be."""
        return self._prepared().placement()

    @property
    def segments(self) -> list[SegmentInfo]:
        return self._prepared().segments()

    @property
    def transfers(self) -> list[Transfer]:
        return self._prepared().transfers()

    @property
    def devices(self) -> dict[str, str]:
        return {name: backend.device for name, backend in self._choice.backends.items()}

    @property
    def device_bytes(self) -> int:
        """Another thread may read this during a run."""
        return sum(instance.device_bytes() for instance in list(self._instances.items.values()))

    @property
    def models(self) -> list[Model]:
        with self._entered(ModelError), compiling(self._cancel):
            return self._source.models

    def specialized(self) -> Graph:
        """The graph that the current plan was made from. State follows its own inputs and outputs."""
        with self._entered(ModelError), compiling(self._cancel):
            return self._loader.driver.specialized([*self._shapes, *(array.shape for array in self._state)])

    def stored_operators(self) -> list[Node]:
        """Those of the entry point and of the subgraphs that it reaches, as the file has them."""
        with self._entered(ModelError), compiling(self._cancel):
            return self._loader.driver.operators

    def input_ranges(self) -> list[Range | None]:
        """For each input that indexes, sizes or divides, the least and greatest values that are valid."""
        return self._prepared().prepared.input_ranges[: len(self._shapes)]

    def profile(self, inputs: Inputs = ()) -> list[KernelTiming]:
        """Times each kernel of one run, in nanoseconds from the run's start. State stays as it was."""
        with self._entered(RunError):
            given = self._arguments(inputs)
            instance = self._select([array.shape for array in given])
            # State is put back afterwards: moving it aside first would time copies that no run makes.
            saved = [(array, array.copy()) for array in self._state if array.flags.writeable]
            began = perf_counter_ns()
            try:
                with self._context.timing() as timeline:
                    instance.run(given + self._state)
            finally:
                for array, values in saved:
                    array[...] = values
        return [
            each._replace(start_ns=each.start_ns - began, end_ns=each.end_ns - began) for each in timeline
        ]

    def intermediates(self, inputs: Inputs = ()) -> list[Intermediate]:
        """Every output of every operator, which rules out most fusion. State stays as it was."""
        with self._entered(RunError):
            given = self._arguments(inputs)
            instance = self._instance([array.shape for array in given], expose=True)
            exposed = instance.prepared.exposed
            results = self._look(instance, given)
            return [
                Intermediate(operator, position, info.name, info.quantization, value.copy())
                for (operator, position, info), value in zip(
                    exposed, results[len(results) - len(exposed) :], strict=True
                )
            ]

    def _look(self, instance: Instance, given: Values) -> Values:
        # Out of the runners, which update it in place.
        self._state[:] = [array.copy() for array in self._state]
        return instance.run(given + self._state)

    def reset(self) -> None:
        """Returns variables and tables to their initial values."""
        self.restore_state(self._description.state)

    def save_state(self) -> dict[str, np.ndarray]:
        with self._lock:
            self._check_state()
            return {
                key: array.copy() for key, array in zip(self._description.state, self._state, strict=True)
            }

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes what `save_state` gave, in this session or in another on the same model."""
        initial = self._description.state
        with self._entered(InputError):
            if state.keys() != initial.keys():
                raise InputError("this state is not of this model", f"it has {sorted(initial) or 'none'}")
            self._state[:] = [
                np.asarray(state[key]).astype(array.dtype, order="C", casting="equiv")
                for key, array in initial.items()
            ]

    def cancel(self) -> None:
        """From any thread: the call in progress, or else the next one, raises `CancelledError`."""
        self._cancel.value = 1

    def close(self) -> None:
        """Frees the model and its plans, and writes any trace files."""
        with self._lock:
            if self._closed:
                return
            self._closed, self.package = True, None
            del self._source, self._loader, self._context
            self._instances.items.clear()
            self._current = self._shortcut = None
            self._diagnostics.finish()

    def _unload(self) -> None:
        self._instances = Recent(PLANS)
        self._current = self._shortcut = None

    def _abandon_call(self, lock: threading.RLock) -> None:
        """In a forked child, where the thread that was in a call does not exist. Its plans load afresh."""
        self._lock = lock
        self._unload()
        self._state_is_torn = bool(self._state)
        self._cancel.value = 0
        if hasattr(self, "_context"):
            self._context.timeline = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    renewed: dict[threading.RLock, threading.RLock] = {}  # Signatures of one model share their lock.
    for session in _SESSIONS:
        if session._lock.acquire(blocking=False):
            session._lock.release()
            if session.device_bytes:  # A run would write its inputs to pinned memory that the parent shares.
                session._unload()
        else:
            session._abandon_call(renewed.setdefault(session._lock, threading.RLock()))
    if renewed:
        note_abandoned_imports()


os.register_at_fork(after_in_child=_after_fork)
