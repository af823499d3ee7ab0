"""Gets a session its plans: from the cache, or else from the compiler, which is slow even to import."""

from __future__ import annotations

import mmap
import os
import pickle
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from xxhash import xxh3_128_digest

from neurun.compiling import checkpoint, tuned_interpreter
from neurun.config import Settings
from neurun.errors import ConfigError, ModelError
from neurun.frontend.package import Package, open_package
from neurun.frontend.stored import Buffer, Contents, Held, OverwrittenError
from neurun.ir.tensor import Shape
from neurun.placement.choice import Choice
from neurun.plan.backend import Control, Progress
from neurun.plan.cache import Cache
from neurun.plan.capacity import Capacity, Fit
from neurun.plan.compiled import CompiledModel, Description, Plan
from neurun.plan.weights import WeightStore
from neurun.system import release_free_memory

if TYPE_CHECKING:
    from neurun.compiler.driver import Driver
    from neurun.compiler.graph.carry import Carry
    from neurun.compiler.planner import Planner
    from neurun.ir.graph import Graph, Model

T = TypeVar("T")


class Source:
    """What a session was opened on. Files are parsed only when something needs their graphs."""

    def __init__(self, model: Any, lenient: bool = False) -> None:
        self._lenient = lenient  # Whether to read operators that cannot be run.
        self.package: Package | None = None
        self.scratch_folder = ""  # For the copies of large files; by default, the temporary folder.
        self.meanwhile: Callable[[], None] | None = None  # Work to do while such a copy is made.
        self._files: Sequence[tuple[str, Contents]] = ()
        self._unpacked: dict[bytes, Buffer] = {}  # By a name that follows from the file's contents.
        if isinstance(model, str | os.PathLike):
            self.package = open_package(model)
            self._files = self.package.models
        elif isinstance(model, bytes | bytearray | memoryview | mmap.mmap):
            self._files = [("", Held(bytes(model)))]  # The caller may change or close the others.
        else:
            self.models = [_built(model)]

    @cached_property
    def models(self) -> list[Model]:
        from neurun.frontend.circle.reader import format_of

        models = []
        for name, contents in self._files:
            try:
                format_of(contents.head)  # Before a large file of another kind is read.
                models.append(self._read(contents))
            except OverwrittenError:
                raise
            except ModelError as error:
                raise type(error)(
                    f"{name}: {error.message}" if name else error.message, error.hint
                ) from error
        return models

    def _read(self, contents: Contents) -> Model:
        from neurun.frontend.circle.reader import read_model
        from neurun.frontend.circle.unpacked import Unpacked

        if self.meanwhile:
            contents.copy_beside(self.meanwhile, self.scratch_folder)
        data = contents.read(self.scratch_folder)
        with Unpacked(self.scratch_folder) as spool:
            model = read_model(
                memoryview(data), self._lenient, spool if isinstance(data, mmap.mmap) else None
            )
        if spool.contents:
            name = b"%s unpacked %d" % (contents.digest(), len(self._unpacked))
            self._unpacked[name] = spool.contents
        return model

    @property
    def head(self) -> bytes:
        """The first bytes of the first file, which tell its format."""
        return bytes(self._files[0][1].head) if self._files else b""

    def contents(self) -> list[tuple[bytes, Buffer]]:
        """The digest and the bytes of each file."""
        return [(each.digest(), each.read(self.scratch_folder)) for _, each in self._files]

    def buffers(self) -> list[tuple[bytes, Buffer]]:
        """What the constants of `models` lie in: the files, and what has been unpacked from them."""
        return [*self.contents(), *self._unpacked.items()]

    def identity(self) -> object:
        """Equal for equal contents; None for a model that was built in memory."""
        package = self.package
        wiring = package and package.outputs and (package.inputs, package.outputs, package.edges)
        return ([each.digest() for _, each in self._files], wiring or None) if self._files else None


def _built(model: Any) -> Model:
    from neurun.frontend.validation import validate
    from neurun.ir.graph import Model

    built = model.to_ir() if hasattr(model, "to_ir") else model
    if not isinstance(built, Model):
        raise ModelError(
            f"a {type(model).__name__} is not a model", "give a path, bytes or a finished NNAPI model"
        )
    validate(built)
    return built


def _import_compilers(choice: Choice) -> None:
    import_module("neurun.compiler.driver")
    for backend in choice.backends.values():
        backend.import_compiler()


def _report(progress: Progress | None, done: int, total: int) -> None:
    checkpoint()
    if progress:
        progress(done, total)


class Loader:
    def __init__(
        self,
        source: Source,
        settings: Settings,
        choice: Choice,
        control: Control,
        signature: str | None,
        force_float: bool,
        progress: Progress | None,
        carry: Carry = False,
    ) -> None:
        self._source, self._carry = source, carry
        self._choice = choice
        self._control = control
        self._signature = signature
        self._force_float = force_float
        self._progress = partial(_report, progress)
        self._overlap = settings.executor == "Parallel"
        self._cache = Cache(settings)
        source.scratch_folder = self._cache.folder
        source.meanwhile = partial(_import_compilers, choice)
        self._identity = source.identity()
        self._model = (self._identity, {name: backend.identity for name, backend in choice.backends.items()})
        compiling = (choice.requests, settings.tuning, self._overlap, choice.recorded_times)
        self._key = (self._model, signature, force_float, carry, compiling)
        self._keeps_plans = bool(self._identity) and not choice.measuring

    def _cached(
        self, part: object, make: Callable[[], T], afresh: bool = False, shapes: Sequence[Shape] = ()
    ) -> T:
        if not afresh and (value := self._found(part)):
            return value
        with tuned_interpreter():
            value = self._made(part, make, shapes)
        release_free_memory()
        return value

    def _made(self, part: object, make: Callable[[], T], shapes: Sequence[Shape]) -> T:
        driver = self.driver
        with self._weight_store(any_shape=bool(shapes) and not driver.is_only_shape(shapes)) as store:
            value = make()
            return self._kept(part, value, store) if driver.cacheable else value

    def _found(self, part: object) -> Any:
        entry = self._cache.load((self._key, part)) if self._keeps_plans else None
        return entry and WeightStore(self._cache, self._model).attach(entry)

    def _kept(self, part: object, value: T, store: WeightStore) -> T:
        from neurun.plan.packer import detach

        if not self._keeps_plans:
            return value
        entry = detach(store, value)
        if store.are_cached(entry.packs):
            self._cache.store((self._key, part), entry)
        # As a warm start has it: its constants are those that other plans share.
        return store.attach(entry) if entry.packs else value

    def _weight_store(self, files: bool = True, any_shape: bool = False) -> WeightStore:
        cache = self._cache if self._identity else Cache(None)
        return WeightStore(cache, self._model, self._source.buffers() if files else (), any_shape)

    @property
    def models(self) -> list[Model]:
        return self._source.models

    @cached_property
    def driver(self) -> Driver:
        source, models = self._source, self._source.models  # Reading them may overlap the import.
        from neurun.compiler.driver import Driver

        if self._signature is not None and len(models) > 1:
            raise ConfigError(
                "a package of several models has no signatures", "its MANIFEST names its inputs"
            )
        return Driver(models, source.package, self._signature, self._force_float, self._carry)

    @cached_property
    def _planner(self) -> Planner:
        from neurun.compiler.planner import Planner

        return Planner(self._choice.placer, self._overlap, self._progress)

    def description(self) -> Description:
        return self._cached("description", lambda: self.driver.describe(self._planner.placer))

    def prepared(self, shapes: tuple[Shape, ...], expose: bool, afresh: bool = False) -> CompiledModel:
        def make() -> CompiledModel:
            graph = self.driver.specialized(shapes, expose)
            if self._choice.measuring and not expose:
                from neurun.executor.measuring import measure

                measure(graph, self._choice, self._control)
            return self.driver.prepare(graph, self._planner)

        return self._cached((shapes, expose), make, afresh, shapes)

    def fit(self, capacity: Capacity, may_loop: bool) -> Fit:
        return self._cached(("fit", capacity), lambda: self.driver.fit(capacity, may_loop))

    def padded(self, capacity: Capacity, afresh: bool = False) -> CompiledModel:
        return self._cached(
            capacity, lambda: self.driver.prepare_padded(capacity, self._planner), afresh, capacity.shapes
        )

    def pad_deferred(self, graph: Graph, capacity: Capacity) -> Plan | None:
        """None if each size needs its own plan. It reads no file, and the graph is its own key."""
        from neurun.compiler.graph.linked import all_nodes

        if not all(node.op.builtin for node in all_nodes(graph)):
            return None
        part = (xxh3_128_digest(pickle.dumps(graph)), capacity)
        if not (found := self._found(part)):
            from neurun.compiler.lengths.fit import padded_plan

            with self._weight_store(files=False, any_shape=True) as store:
                found = self._kept(part, padded_plan(graph, capacity, self._planner) or Fit.EXACT, store)
        return found if isinstance(found, Plan) else None

    def plan_deferred(self, graph: Graph, shapes: list[Any], in_loop: bool) -> Plan:
        with self._weight_store(files=False, any_shape=True):
            return self._planner.plan_deferred(graph, shapes, in_loop)
