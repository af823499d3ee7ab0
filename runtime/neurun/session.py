"""The public entry point."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from neurun.compiling import compiling
from neurun.config import Settings, given_settings
from neurun.context import Context, Inputs
from neurun.errors import InputError, ModelError, RunError
from neurun.executor.faults import raise_explained
from neurun.loader import Loader, Source
from neurun.placement.backends import BACKENDS
from neurun.placement.choice import Choice
from neurun.plan.backend import Control, Progress
from neurun.records import Intermediate, KernelTiming, Placed, Range, SegmentInfo, TensorInfo, Transfer
from neurun.store import ModelStore

if TYPE_CHECKING:
    from neurun.frontend.package import Package
    from neurun.ir.graph import Graph, Model, Node
    from neurun.ir.tensor import Shape


class Session:
    """A loaded model. Threads may share one, and their runs overlap if it has no state.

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
        carry: bool | Mapping[str, str] = False,
        settings: Mapping[str, object] | None = None,
        progress: Progress | None = None,
        inherit_placement: bool = True,
    ) -> None:
        control = Control()
        self._options: dict[str, Any] = {"strict": strict, "force_float": force_float, "progress": progress}
        self._options["carry"] = carry = dict(carry) if isinstance(carry, Mapping) else bool(carry)
        try:
            with compiling(control.cancel):
                self._source = source = model if isinstance(model, Source) else Source(model)
                self.package: Package | None = source.package
                given = given_settings(settings, backend, op_backends, threads)
                self._options |= {"settings": given, "inherit_placement": inherit_placement}
                self.settings = Settings(
                    given, self.package.config if self.package else {}, inherit_placement
                )
                self.threads = control.threads = self.settings.threads
                self._choice = choice = Choice(self.settings, strict)
                self._loader = Loader(
                    source, self.settings, choice, control, signature, force_float, progress, carry
                )
                self._store = store = ModelStore(self._loader, self.settings, choice)
        except Exception as error:
            raise_explained(error, ModelError)
            raise
        self._description = store.description
        self.signatures = store.description.signatures
        self.notices = store.notices
        self.notices[:0] = self.package.notices if self.package else ()
        self._context = Context(store, control)  # For every call but a run that overlaps another.
        self._contexts = [self._context]
        self._takes_turns = bool(
            store.description.initial
            or store.diagnostics.watches_runs
            or choice.measuring
            or any(BACKENDS[name].has_own_memory for name in choice.backends)
        )

    def with_signature(self, signature: str) -> Session:
        """A session on another entry point of this model. The two share their state."""
        with self._context.entered(ModelError) as context:
            other = Session(self._source, signature=signature, **self._options)
            if context.state:
                other._context.state, other._context.lock = context.state, context.lock
            return other

    @property
    def inputs(self) -> list[TensorInfo]:
        pairs = zip(self._description.inputs, self._context.shapes, strict=True)
        return [info._replace(shape=shape) for info, shape in pairs]

    @property
    def outputs(self) -> list[TensorInfo]:
        """Shapes are the stored ones until the session is prepared, and all -1 where they depend on data."""
        declared, current = self._description.outputs, self._context.current
        if current is None:
            return list(declared)
        shapes = current.prepared.plan.output_shapes(current.prepared.output_shapes, self._context.shapes)
        return [
            info._replace(shape=(-1,) * len(info.shape) if shape is None else shape)
            for info, shape in zip(declared, shapes, strict=False)
        ]

    def prepare(self, shapes: Sequence[Any] | Mapping[Any, Any] | None = None) -> None:
        """Compiles for these input shapes, so that `run` need not. An input left out keeps its shape."""
        with self._context.entered(ModelError) as context:
            context.prepare({} if shapes is None else shapes)

    def run(self, inputs: Inputs = (), out: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
        """Takes a list of arrays, or a dict by name. The results are new arrays, or those of `out`."""
        context = self._context
        if context.busy:
            context = self._idle_context()
        # `Context.entered`, written out: a tiny model runs in less time than a generator takes.
        with context.lock:
            try:
                context.busy = True
                listed = inputs
                if type(inputs) is dict and len(inputs) == len(context.keys):
                    listed = [*map(inputs.get, context.keys)]
                outputs = context.entry(listed, out)
                return context.convert_and_run(inputs, out) if outputs is None else outputs
            except BaseException as error:
                context.fail(error, RunError)
                raise
            finally:
                context.busy = False

    def _idle_context(self) -> Context:
        """Should two threads be given the same one, its lock has them take turns."""
        if self._takes_turns or (store := self._context.store) is None:
            return self._context
        for context in self._contexts:
            if not context.busy:
                return context
        self._contexts.append(context := Context(store, Control(self.threads)))
        return context

    @property
    def placement(self) -> list[Placed]:
        """Where each operator runs, and why. Like the other views of the plan, it prepares if need be."""
        return self._context.prepared().placement()

    @property
    def segments(self) -> list[SegmentInfo]:
        return self._context.prepared().segments()

    @property
    def transfers(self) -> list[Transfer]:
        return self._context.prepared().transfers()

    @property
    def devices(self) -> dict[str, str]:
        return {name: backend.device for name, backend in self._choice.backends.items()}

    @property
    def device_bytes(self) -> int:
        """Another thread may read this during a run."""
        return self._context.device_bytes()

    @property
    def models(self) -> list[Model]:
        with self._context.entered(ModelError) as context, self._store.compiling(context.control):
            return self._source.models

    def specialized(self, shapes: Sequence[Shape] | None = None) -> Graph:
        """The graph for these input shapes, or the current ones. State follows its own inputs and outputs."""
        with self._context.entered(ModelError) as context, self._store.compiling(context.control):
            given = context.shapes if shapes is None else shapes
            return self._loader.driver.specialized([*given, *(each.shape for each in context.state)])

    def stored_operators(self) -> list[Node]:
        """Those of the entry point and of the subgraphs that it reaches, as the file has them."""
        with self._context.entered(ModelError) as context, self._store.compiling(context.control):
            return self._loader.driver.operators

    def input_ranges(self) -> list[Range | None]:
        """For each input that indexes, sizes or divides, the least and greatest values that are valid."""
        return self._context.prepared().prepared.input_ranges[: len(self._description.inputs)]

    def profile(self, inputs: Inputs = ()) -> list[KernelTiming]:
        """Times each kernel of one run, in nanoseconds from the run's start. State stays as it was."""
        with self._context.entered(RunError) as context:
            return context.profile(inputs)

    def intermediates(self, inputs: Inputs = (), copy: bool = True) -> list[Intermediate]:
        """Every output of every operator, which rules out most fusion. State stays as it was.

        Without `copy`, the values must not be written, and last until the next call.
        """
        with self._context.entered(RunError) as context:
            return context.intermediates(inputs, copy)

    def reset(self) -> None:
        """Returns variables, tables and carried inputs to their initial values."""
        with self._context.entered(InputError) as context:
            context.state.restore(list(self._description.state.values()), are_initial=True)

    def save_state(self) -> dict[str, np.ndarray]:
        with (context := self._context).lock:
            context.check_state()
            context.state.fetch()
            return {
                key: each.copy() for key, each in zip(self._description.initial, context.state, strict=True)
            }

    def restore_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes what `save_state` gave, in this session or in another on the same model."""
        initial = self._description.state
        with self._context.entered(InputError) as context:
            if state.keys() != initial.keys():
                raise InputError("this state is not of this model", f"it has {sorted(initial) or 'none'}")
            context.state.restore(
                [
                    np.asarray(state[key]).astype(array.dtype, casting="equiv", copy=False)
                    for key, array in initial.items()
                ]
            )

    def cancel(self) -> None:
        """From any thread: the calls in progress, or else the next one, raise `CancelledError`."""
        for context in [each for each in self._contexts if each.busy] or [self._context]:
            context.control.cancel.value = 1

    def close(self) -> None:
        """Waits for the calls in progress, frees the model and its plans, and writes any trace files."""
        with self._context.lock:
            if (store := self._context.store) is None:
                return
            for context in self._contexts:
                context.close()
            self.package = None
            del self._source, self._loader, self._store
            store.diagnostics.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
