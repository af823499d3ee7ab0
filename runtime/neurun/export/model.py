"""A model compiled for a target, and the files that are made of it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from neurun.backend.cpu.host import host_target, required_features
from neurun.backend.cpu.named_targets import HOST, TARGETS
from neurun.backend.cpu.target import Target
from neurun.compiling import compiling
from neurun.config import Settings, given_settings
from neurun.errors import ConfigError, ModelError
from neurun.executor.faults import raise_explained
from neurun.export import elf
from neurun.export.command import command_interface
from neurun.export.header import header
from neurun.export.interface import PUBLIC, Interface
from neurun.export.program import TargetProgram, check_addressable, compile_program
from neurun.loader import Source
from neurun.plan.backend import Progress

BOARD_THREADS = 4
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")
_TAKEN_NAMES = ("nnpkg", "pthread", "pthread_cond", "c")  # The header's own prefix, and libc's.


class TargetInfo(NamedTuple):
    name: str
    architecture: str
    features: list[str]  # What a processor must have, by LLVM's names.


def list_targets() -> list[TargetInfo]:
    found = {HOST: host_target(), **TARGETS}
    return [
        TargetInfo(name, each.architecture, sorted(required_features(each))) for name, each in found.items()
    ]


def _target(name: str, isa: str) -> Target:
    if name == HOST:
        return host_target(isa)
    if name not in TARGETS:
        raise ConfigError(f"there is no target {name!r}", f"choose from {', '.join([HOST, *TARGETS])}")
    return TARGETS[name]


def _default_name(model: Any) -> str:
    stem = (
        os.path.splitext(os.path.basename(os.path.abspath(model)))[0]
        if isinstance(model, str | os.PathLike)
        else ""
    )
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem)[:80].strip("_")
    return name if _NAME.fullmatch(name) and name.lower() not in _TAKEN_NAMES else f"model_{name}".rstrip("_")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with compiling():
            yield
    except Exception as error:
        raise_explained(error, ModelError)
        raise


class ExportedModel:
    """Compiles a model for a target. docs/api.md describes the arguments."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | Any,
        *,
        target: str = HOST,
        name: str | None = None,
        shapes: Sequence[Any] | Mapping[Any, Any] | None = None,
        signatures: Sequence[str | None] = (),
        threads: int | None = None,
        force_float: bool = False,
        carry: bool | Mapping[str, str] = False,
        settings: Mapping[str, object] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.name, self.target = _default_name(model) if name is None else name, target.lower()
        if not _NAME.fullmatch(self.name) or self.name.lower() in _TAKEN_NAMES:
            raise ConfigError(
                f"{self.name!r} cannot start the names of C functions",
                f"give a letter and then letters, digits or '_', but none of {', '.join(_TAKEN_NAMES)}",
            )
        with _explained():
            source = model if isinstance(model, Source) else Source(model)
            self.package = source.package
            chosen = Settings(
                given_settings(settings, None, None, threads), source.package.config if source.package else {}
            )
            tuning = (
                chosen.tuning
                if self.target == HOST or chosen.asked_threads
                else chosen.tuning._replace(threads=BOARD_THREADS)
            )
            processor = _target(self.target, tuning.isa)
            self.program = compile_program(
                source, processor, tuning, signatures, shapes or {}, force_float, carry, progress
            )
        self.inputs, self.outputs = self.program.entries[0].inputs, self.program.entries[0].outputs

    @property
    def file_names(self) -> list[str]:
        return [f"{self.name}.h", f"lib{self.name}.so", f"lib{self.name}.a", f"{self.name}_run"]

    def files(self) -> dict[str, list[elf.Chunk]]:
        """The header, both libraries and the executable, each as the pieces to write in turn."""
        target, exports = (
            self.program.target,
            {f"{self.name}_{public}": own for public, own in PUBLIC.items()},
        )
        with _explained():
            interface = Interface(self.program, has_libc=True)
            contents = self._contents(interface)
            files: list[list[elf.Chunk]] = [
                [header(interface, self.name, self.target).encode()],
                elf.shared_library(target, contents, exports, self.file_names[1]),
                elf.static_library(target, contents, exports),
            ]
        return dict(zip(self.file_names, [*files, self.executable], strict=True))

    @cached_property
    def executable(self) -> list[elf.Chunk]:
        return self.executable_of(lambda program: command_interface(program, self.name))

    def executable_of(self, define: Callable[[TargetProgram], Interface]) -> list[elf.Chunk]:
        """`define` gives an interface that has a `main`."""
        with _explained():
            return elf.executable(self.program.target, self._contents(define(self.program)))

    def _contents(self, interface: Interface) -> elf.FileContents:
        module, memory = interface.module, interface.layout.memory.size
        size = (
            interface.weights.nbytes
            + len(module.constants)
            + memory.fixed
            + memory.per_thread * interface.program.threads
        )
        check_addressable(module.target, size)
        return elf.FileContents(
            interface.linked(),
            bytes(module.constants),
            [part.data for part in interface.weights.parts],
            module.imports,
        )
