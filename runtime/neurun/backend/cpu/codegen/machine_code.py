"""Gathers the code of a segment's kernels."""

from __future__ import annotations

from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.llvm.assembler import assemble, module_text
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.linker import LinkedCode, combined
from neurun.backend.cpu.runtime.driver import driver_code
from neurun.backend.cpu.target import Target
from neurun.compiling import check_cancelled
from neurun.plan.backend import Progress

FUNCTIONS_AT_ONCE = 12
KERNEL = "kernel"  # What their functions' names start with.


class MachineCode:
    """Compiles each distinct kernel once. LLVM works on another thread, beside whatever Python does next."""

    def __init__(self, target: Target) -> None:
        self._target, self._worker = target, ThreadPoolExecutor(1)
        self._names: dict[Hashable, str] = {}
        self._waiting: list[Function] = []
        self._parts: list[Future[LinkedCode]] = []
        self.driver = self._worker.submit(driver_code, target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown(cancel_futures=True)

    def add(self, kernel: CpuKernel) -> None:
        check_cancelled()
        if kernel.key not in self._names:
            self._names[kernel.key] = name = f"{KERNEL}{len(self._names)}"
            self._waiting.append(kernel.function(name))
        if len(self._waiting) == FUNCTIONS_AT_ONCE:
            self.submit()

    def submit(self) -> None:
        """Starts on the kernels that have been added."""
        if self._waiting:
            self._parts.append(
                self._worker.submit(assemble, module_text(self._waiting, self._target), self._target)
            )
            while self._waiting:
                self._waiting.pop().discard()

    def finish(self, progress: Progress | None) -> tuple[bytes, dict[Hashable, int]]:
        """The code, and where each kind of kernel starts in it."""
        done = 0
        for future in self._parts:
            done += sum(name.startswith(KERNEL) for name in future.result().entries)
            if progress:
                progress(done, len(self._names))
        code, entries, _ = combined(future.result() for future in self._parts)
        return code, {key: entries[name] for key, name in self._names.items()}
