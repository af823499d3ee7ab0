"""Executable memory, and the process's one pool of native threads."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import numpy as np

from neurun.backend.cpu.runtime.abi import POOL, SYSTEM, TEAM
from neurun.system import libc, make_executable, map_pages, usable_cores


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def pages(size: int) -> np.ndarray:
    """Zeroed bytes that start a page, and huge pages if there are enough of them."""
    mapping, start = map_pages(size)
    return np.frombuffer(mapping, np.uint8)[start : start + size]


def executable(code: bytes) -> np.ndarray:
    block = pages(len(code))
    block[:] = np.frombuffer(code, np.uint8)
    make_executable(block.ctypes.data, block.size)
    return block


class NativeRuntime:
    """The driver's functions, and the pool. Workers start when a run first wants them, and never end."""

    def __init__(self, code: bytes, entries: dict[str, int]) -> None:
        self._code = executable(code)
        self.entries = {name: self._code.ctypes.data + offset for name, offset in entries.items()}
        self.system = SYSTEM.new(**{name: address_of(getattr(libc(), name, None)) for name in SYSTEM.fields})
        count = max(2, cores := usable_cores())
        self._teams = pages(count * TEAM.dtype().itemsize).view(TEAM.dtype())
        self.pool = POOL.new(worker=self.entries["worker"], cores=cores, team_count=count, teams=self._teams)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        # Workers may still be polling while the interpreter shuts down, so this memory is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def function(self, name: str, *parameters: type) -> Any:
        """It runs without the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(self.entries[name])

    def _reset(self) -> None:
        self._process, teams = os.getpid(), self._teams
        for number, team in enumerate(teams):
            if team["created"] or team["busy"]:
                teams[number : number + 1].view(np.uint8)[:] = 0
            team["system"] = self.system.ctypes.data
            libc().pthread_mutex_init(ctypes.c_void_p(teams["mutex"][number:].ctypes.data), None)
            libc().pthread_cond_init(ctypes.c_void_p(teams["condition"][number:].ctypes.data), None)

    def release(self, context: np.ndarray, *_kept_alive: object) -> None:
        """Returns when no late worker is reading the context or its model."""
        # A child has no workers, and may collect garbage before `_reset` has run.
        if self._process == os.getpid():
            self.function("release", ctypes.c_void_p)(context.ctypes.data)


_RUNTIMES: list[NativeRuntime] = []


def native_runtime(code: bytes, entries: dict[str, int]) -> NativeRuntime:
    """Every segment carries the driver, so that a cached one runs without LLVM. The first one's is used."""
    if not _RUNTIMES:
        _RUNTIMES.append(NativeRuntime(code, entries))
    return _RUNTIMES[0]
