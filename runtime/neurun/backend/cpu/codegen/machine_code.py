"""Gathers the code of a segment's kernels."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.llvm.assembler import assemble, module_text
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.linker import LinkedCode, combined
from neurun.backend.cpu.llvm.templates import Instance, form_and_numbers, instantiated
from neurun.backend.cpu.runtime.driver import driver_code
from neurun.backend.cpu.target import Target
from neurun.compiling import check_cancelled
from neurun.plan.backend import Progress
from neurun.system import usable_cores

LINES_AT_ONCE = 3000  # LLVM takes about 40 ms for them, and 1 ms to start on a module.
MAX_WORKERS = 4  # They compile as fast as Python writes.


class MachineCode:
    """Compiles each distinct kernel once, on the other cores, beside whatever Python does next.

    The modules follow from the kernels alone, so the code is the same whichever thread compiles each.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._workers = ThreadPoolExecutor(min(max(usable_cores() - 1, 1), MAX_WORKERS))
        self._names: dict[Hashable, str] = {}
        self._templates: dict[Hashable, list[Instance]] = {}  # By form. The first of each is compiled.
        self._waiting: list[Function] = []
        self._waiting_lines = 0
        self._queue: deque[tuple[int, str]] = deque()
        self._jobs: list[Future[None]] = []  # One for each module, though it may find the queue empty.
        self._parts: dict[int, LinkedCode] = {}
        self.driver = self._workers.submit(driver_code, target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)

    def add(self, kernel: CpuKernel) -> None:
        check_cancelled()
        if kernel.key in self._names:
            return
        self._names[kernel.key] = name = f"kernel{len(self._names)}"
        function = kernel.function(name)
        form, numbers = form_and_numbers(str(function))
        if instances := self._templates.get(form):
            instances.append(Instance(name, instances[0].name, numbers))
            return function.discard()
        self._templates[form] = [Instance(name, name, numbers)]
        self._waiting.append(function)
        self._waiting_lines += function.line_count
        if self._waiting_lines >= LINES_AT_ONCE:
            self.submit()

    def submit(self) -> None:
        """Starts on the kernels that have been added."""
        if self._waiting:
            self._queue.append((len(self._jobs), module_text(self._waiting, self._target)))
            self._jobs.append(self._workers.submit(self._compile_next))
            self._waiting_lines = 0
            while self._waiting:
                self._waiting.pop().discard()

    def _compile_next(self) -> None:
        try:
            number, text = self._queue.popleft()
        except IndexError:
            return
        self._parts[number] = assemble(text, self._target)

    def finish(self, progress: Progress | None) -> tuple[bytes, dict[Hashable, int]]:
        """The code, and where each kind of kernel starts in it. This thread helps with what is left."""
        while self._queue:
            self._compile_next()
            self._report(progress)
        for job in self._jobs:
            job.result()
        self._report(progress)
        instances = {each[0].name: each for each in self._templates.values()}
        code = combined(
            instantiated(part, (each for name in part.entries for each in instances[name]))
            for _, part in sorted(self._parts.items())
        )
        return code.image, {key: code.entries[name] for key, name in self._names.items()}

    def _report(self, progress: Progress | None) -> None:
        if progress:
            progress(sum(len(part.entries) for part in list(self._parts.values())), len(self._templates))
