"""What a session's contexts share: the compiled models, the means to make more, and the notices."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from neurun.compiling import compiling
from neurun.errors import ModelError
from neurun.executor import arrays
from neurun.executor.diagnostics import Diagnostics
from neurun.executor.executable import Environment
from neurun.executor.instance import Instance
from neurun.executor.state import State
from neurun.ir.tensor import Shape
from neurun.plan.backend import Control, StaleSegmentError
from neurun.plan.compiled import CompiledModel, Plan

if TYPE_CHECKING:
    from neurun.config import Settings
    from neurun.ir.graph import Graph
    from neurun.loader import Loader
    from neurun.placement.choice import Choice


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
        self.notices = [*settings.notices, *choice.notices, *self.description.notices]

    @contextmanager
    def compiling(self, control: Control) -> Iterator[None]:
        """One context at a time uses the compiler. The others run on."""
        with compiling(control.cancel), self._lock:
            yield

    def plan_deferred(self, graph: Graph, shapes: list[Any], in_loop: bool) -> Plan:
        with self._lock:
            return self._loader.plan_deferred(graph, shapes, in_loop)

    def instantiate(self, shapes: list[Shape], state: State, expose: bool, control: Control) -> Instance:
        """Gives a context memory for these input shapes. Compiles only if no other context has them."""
        declared, key = self.description.inputs, ((*shapes, *(array.shape for array in state)), expose)

        def load(prepared: CompiledModel) -> Instance:
            self._models[key] = prepared
            environment = Environment(control, self.plan_deferred)
            return Instance(prepared, self.description, shapes, environment, state, self._executor)

        with self.compiling(control):
            if prepared := self._models.get(key):
                return load(prepared)
            try:
                prepared = self._loader.prepared(*key)
            except ModelError as error:
                if type(error) is not ModelError or shapes == [info.shape for info in declared]:
                    raise
                raise arrays.shape_error(shapes, declared, error.message) from error
            try:
                instance = load(prepared)
            except StaleSegmentError:
                instance = load(self._loader.prepared(*key, afresh=True))
            if not expose:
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
