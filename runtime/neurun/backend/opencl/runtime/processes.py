"""Runs a compiler's script on several sources at once, each in a short-lived process."""

from __future__ import annotations

import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Self

from neurun.compiling import checkpoint

_POLL_SECONDS = 0.01


class _Compilation:
    """It uses nameless files. A pipe would never end if another thread forked while it was open."""

    def __init__(self, command: list[str], source: str) -> None:
        self._resources = resources = ExitStack()
        self._process: subprocess.Popen | None = None
        with suppress(OSError), open(os.memfd_create("source"), "w+b") as given:
            given.write(source.encode())
            given.seek(0)
            self._output = resources.enter_context(open(os.memfd_create("binary"), "rb"))  # noqa: SIM115
            self._process = subprocess.Popen(
                command, stdin=given, stdout=self._output, stderr=subprocess.DEVNULL
            )
            resources.callback(self._process.wait)
            resources.callback(self._process.kill)

    def result(self) -> bytes:
        while self._process and self._process.returncode is None:
            checkpoint()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_SECONDS)
        if not self._process or self._process.returncode:
            return b""
        self._output.seek(0)
        return self._output.read()

    def close(self) -> None:
        self._resources.close()


class Compilations:
    """They start on entering, and any that still run on leaving are ended."""

    def __init__(self, script: str, arguments: list[str], sources: list[str], at_once: int) -> None:
        self._command = [sys.executable, "-I", "-S", script, *arguments]
        self._waiting, self._running, self._at_once = deque(sources), deque[_Compilation](), at_once

    @staticmethod
    def possible() -> bool:
        """Where Python is embedded or frozen, `sys.executable` is the application itself, or nothing."""
        return hasattr(os, "memfd_create") and os.path.basename(sys.executable or "").startswith("python")

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < self._at_once:
            self._running.append(_Compilation(self._command, self._waiting.popleft()))

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.push(self)
            self._start_more()
            undo.pop_all()
        return self

    def __iter__(self) -> Iterator[bytes]:
        """Each source's binary, in order. It is empty if its process failed or could not start."""
        while self._running:
            binary = self._running[0].result()
            self._running.popleft().close()
            self._start_more()
            yield binary

    def __exit__(self, *_: object) -> None:
        for each in self._running:
            each.close()
