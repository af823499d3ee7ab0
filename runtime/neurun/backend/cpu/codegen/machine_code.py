"""Gathers the code of a segment's kernels."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.llvm.assembler import assemble, module_text
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.linker import LinkedCode
from neurun.backend.cpu.runtime.records import PAGE
from neurun.backend.cpu.target import Target
from neurun.compiling import check_cancelled
from neurun.plan.backend import Progress

FUNCTIONS_AT_ONCE = 12


class MachineCode:
    """Compiles each distinct kernel once. LLVM works on another thread, beside whatever Python does next."""

    def __init__(self, target: Target) -> None:
        self._target, self._worker = target, ThreadPoolExecutor(1)
        self._names: dict[Hashable, str] = {}
        self._waiting: list[Function] = []
        self._parts: list[Future[LinkedCode]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown(cancel_futures=True)

    def add(self, kernel: CpuKernel) -> None:
        check_cancelled()
        if kernel.key not in self._names:
            self._names[kernel.key] = name = f"kernel{len(self._names)}"
            self._waiting.append(kernel.function(name))
        if len(self._waiting) == FUNCTIONS_AT_ONCE:
            self.submit()

    def submit(self) -> None:
        """Starts on the kernels that have been added."""
        if self._waiting:
            self._parts.append(
                self._worker.submit(assemble, module_text(self._waiting, self._target), self._target)
            )
            self._waiting = []

    def finish(self, progress: Progress | None) -> tuple[bytes, dict[Hashable, int]]:
        """The code, and where each kind of kernel starts in it."""
        code, entries = bytearray(), dict[str, int]()
        for part in (future.result() for future in self._parts):
            code += bytes(-len(code) % PAGE)
            entries |= {name: len(code) + offset for name, offset in part.entries.items()}
            code += part.image
            if progress:
                progress(len(entries), len(self._names))
        return bytes(code), {key: entries[name] for key, name in self._names.items()}
