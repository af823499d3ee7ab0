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
from neurun.backend.cpu.llvm.templates import Instances, form_and_numbers, instantiated
from neurun.backend.cpu.runtime.driver import driver_code
from neurun.backend.cpu.target import Target
from neurun.compiling import checkpoint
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
        self._templates: dict[Hashable, Instances] = {}  # By form. The first of each is compiled.
        self._waiting: list[Function] = []
        self._waiting_lines = 0
        self._parts: list[Future[LinkedCode]] = []
        self._queue: deque[tuple[Future[LinkedCode], str]] = deque()  # Those that no thread has taken.
        self.driver = self._workers.submit(driver_code, target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)

    def add(self, kernel: CpuKernel) -> None:
        checkpoint()
        if kernel.key in self._names:
            return
        name = f"kernel{len(self._names)}"
        function = kernel.function(name)
        form, numbers = form_and_numbers(str(function))
        # Only x86 code can be copied. Elsewhere there are no blanks, so one instance serves a whole form.
        is_new_form = form not in self._templates
        self._names[kernel.key] = self._templates.setdefault(form, {}).setdefault(numbers, name)
        if not is_new_form:
            return function.discard()
        self._waiting.append(function)
        self._waiting_lines += function.line_count
        if self._waiting_lines >= LINES_AT_ONCE:
            self.submit()

    def submit(self) -> None:
        """Starts on the kernels that have been added."""
        if self._waiting:
            self._parts.append(part := Future[LinkedCode]())
            self._queue.append((part, module_text(self._waiting, self._target)))
            self._workers.submit(self._compile_next)
            self._waiting_lines = 0
            while self._waiting:
                self._waiting.pop().discard()

    def _compile_next(self) -> None:
        try:
            part, text = self._queue.popleft()
        except IndexError:
            return
        try:
            part.set_result(assemble(text, self._target))
        except Exception as error:
            part.set_exception(error)

    def finish(self, progress: Progress | None) -> tuple[bytes, dict[Hashable, int]]:
        """The code, and where each kind of kernel starts in it. This thread helps with what is left."""
        instances = {next(iter(each.values())): each for each in self._templates.values()}
        filled, done = [], 0
        total = sum(map(len, instances.values()))
        for part in self._parts:
            while self._queue and not part.done():
                self._compile_next()
            filled.append(instantiated(part.result(), instances))
            done += len(filled[-1].entries)
            if progress:
                progress(done, total)
        code = combined(filled)
        return code.image, {key: code.entries[name] for key, name in self._names.items()}
