"""What a session's contexts share: the compiled models, the means to make more, and the notices."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

from neurun.compiling import compiling
from neurun.errors import ModelError
from neurun.executor import arrays
from neurun.executor.diagnostics import Diagnostics
from neurun.executor.executable import Environment
from neurun.executor.instance import Instance
from neurun.executor.state import State
from neurun.ir.tensor import Shape
from neurun.placement.backends import BACKENDS
from neurun.plan.backend import Control, StaleSegmentError
from neurun.plan.capacity import Capacity, Fit, capacities, one_item
from neurun.plan.compiled import CompiledModel, Plan

if TYPE_CHECKING:
    from neurun.config import Settings
    from neurun.ir.graph import Graph
    from neurun.loader import Loader
    from neurun.placement.choice import Choice


class ExactShapes(NamedTuple):
    shapes: tuple[Shape, ...]  # Of the inputs, and then of the state.
    expose: bool


class EachItem(NamedTuple):
    item: Serving
    batched: tuple[int, ...]  # The inputs that have the batch.


Serving = ExactShapes | Capacity | EachItem


class ModelStore:
    def __init__(self, loader: Loader, settings: Settings, choice: Choice) -> None:
        self._loader, self._choice, self._executor = loader, choice, settings.executor
        self._lock = threading.RLock()
        self._models: WeakValueDictionary[Any, CompiledModel] = (
            WeakValueDictionary()
        )  # Contexts keep them alive.
        self._summary = ""
        self.diagnostics = Diagnostics(settings)
        self.description = loader.description()
        self._fits: dict[Capacity, Fit] = {}
        varies = any(-1 in info.signature for info in self.description.inputs)
        self._pads = varies and choice.pads and not self.description.initial
        self._loops = not any(BACKENDS[name].has_own_memory for name in choice.backends)
        self.notices = [*settings.notices, *choice.notices, *self.description.notices]

    @contextmanager
    def compiling(self, control: Control) -> Iterator[None]:
        """One context at a time uses the compiler. The others run on."""
        with compiling(control.cancel), self._lock:
            yield

    def plan_deferred(self, graph: Graph, shapes: list[Any], in_loop: bool) -> Plan:
        with self._lock:
            return self._loader.plan_deferred(graph, shapes, in_loop)

    def pad_deferred(self, graph: Graph, capacity: Capacity) -> Plan | None:
        with self._lock:
            return self._loader.pad_deferred(graph, capacity)

    def serving(self, shapes: list[Shape], state: State, expose: bool, control: Control) -> Serving:
        """Which compiled model runs at these input shapes. No earlier call sways the answer."""
        if self._pads and not expose:
            unknown = list(map(arrays.unknown_axes, shapes, self.description.inputs))
            is_declared = all(map(arrays.is_declared, shapes, self.description.inputs))
            for capacity in capacities(shapes, unknown) if is_declared else ():
                if capacity not in self._fits:
                    with self.compiling(control):
                        self._fits[capacity] = self._loader.fit(capacity, self._loops)
                if self._fits[capacity] is Fit.PADDED:
                    return capacity
                if self._fits[capacity] is Fit.ITEMWISE:
                    item = self.serving(one_item(shapes, capacity.batched), state, expose, control)
                    return EachItem(item, capacity.batched)
        return ExactShapes((*shapes, *(array.shape for array in state)), expose)

    def _compiled(self, key: Serving, afresh: bool = False) -> CompiledModel:
        if not afresh and (model := self._models.get(key)):
            return model
        match key:
            case Capacity():
                model = self._loader.padded(key, afresh)
            case EachItem(item, batched):
                model = self._compiled(item, afresh)
                model = replace(
                    model, plan=model.plan.inside("itemwise", batched, len(self.description.inputs))
                )
            case ExactShapes(shapes, expose):
                model = self._loader.prepared(shapes, expose, afresh)
        self._models[key] = model
        return model

    def instantiate(self, key: Serving, shapes: list[Shape], state: State, control: Control) -> Instance:
        """Gives a context memory for what serves these shapes. Compiles only if no other context has it."""
        declared = self.description.inputs

        def load(prepared: CompiledModel) -> Instance:
            environment = Environment(
                control, self.plan_deferred, self.pad_deferred if self._choice.pads else None
            )
            return Instance(prepared, self.description, shapes, environment, state, self._executor)

        with self.compiling(control):
            is_new = key not in self._models
            try:
                prepared = self._compiled(key)
            except ModelError as error:
                if type(error) is not ModelError or shapes == [info.shape for info in declared]:
                    raise
                raise arrays.shape_error(shapes, declared, error.message) from error
            try:
                instance = load(prepared)
            except StaleSegmentError:
                instance = load(self._compiled(key, afresh=True))
            if is_new and not (isinstance(key, ExactShapes) and key.expose):
                for shape, info in zip(shapes, declared, strict=True):
                    if not arrays.is_declared(shape, info):
                        name, signature = info.name, list(info.signature)
                        self._notify(f"input {name!r} is declared as {signature}; running at {list(shape)}")
                self.diagnostics.prepared(instance, lambda: self._loader.models)
            return instance

    def summarize(self, instance: Instance) -> None:
        """Says what runs where if the user had a part in choosing, and again only if that changes."""
        if (self._choice.requests.chosen or self._choice.scheduling) and instance.has_new_plans():
            summary = self._choice.summary(instance.placement(), instance.decisions().values())
            if summary != self._summary:
                self._summary = summary
                self._notify(summary)

    def _notify(self, notice: str) -> None:
        if len(self.notices) < 100 and notice not in self.notices:  # A program may never read them.
            self.notices.append(notice)
