"""Executable memory, and the process's one pool of native threads."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from typing import Any

import numpy as np

from neurun.backend.cpu.runtime.records import LINE, MAX_THREADS, Pool
from neurun.system import make_executable

_LIBC = ctypes.CDLL(None, use_errno=True)
_FUNCTIONS = {
    Pool.CREATE: "pthread_create",
    Pool.LOCK: "pthread_mutex_lock",
    Pool.UNLOCK: "pthread_mutex_unlock",
    Pool.WAIT: "pthread_cond_wait",
    Pool.BROADCAST: "pthread_cond_broadcast",
    Pool.YIELD: "sched_yield",
    Pool.CLOCK_GETTIME: "clock_gettime",
}
HUGE_PAGE = 2 << 20


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def pages(size: int) -> np.ndarray:
    """Zeroed bytes that start a page, and huge pages if there are enough of them."""
    slack = HUGE_PAGE if size >= HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE") else 0
    mapping = mmap.mmap(-1, max(size, 1) + 2 * slack, flags=mmap.MAP_PRIVATE)
    block = np.frombuffer(mapping, np.uint8)
    if slack:
        _LIBC.madvise(ctypes.c_void_p(block.ctypes.data), ctypes.c_size_t(block.size), mmap.MADV_HUGEPAGE)
    start = -block.ctypes.data % slack if slack else 0
    return block[start : start + size]


def executable(code: bytes) -> np.ndarray:
    block = pages(len(code))
    block[:] = np.frombuffer(code, np.uint8)
    make_executable(block.ctypes.data, block.size)
    return block


class ThreadPool:
    """Workers start when a job first wants them, and live as long as the process."""

    def __init__(self, code: bytes, run: int, worker: int, repeat: int) -> None:
        self._code = executable(code)
        self._fields = pages(8 * (Pool.VISITS + LINE * MAX_THREADS)).view(np.int64)
        self.address = self._fields.ctypes.data
        self.run = ctypes.CFUNCTYPE(None)(self._code.ctypes.data + run)
        self.repeat = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._code.ctypes.data + repeat)
        for field, name in _FUNCTIONS.items():
            self._fields[field] = address_of(_LIBC[name])
        self._fields[Pool.WORKER] = self._code.ctypes.data + worker
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        # Workers may still be polling while the interpreter shuts down, so this memory is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        self._fields[Pool.MUTEX :] = 0
        self._process = os.getpid()
        _LIBC.pthread_mutex_init(ctypes.c_void_p(self.address + 8 * Pool.MUTEX), None)
        _LIBC.pthread_cond_init(ctypes.c_void_p(self.address + 8 * Pool.CONDITION), None)

    def release(self, job: np.ndarray, *tables: object) -> None:
        """Keeps a finished job and its tables alive until no late worker is reading them."""
        # A child has no workers, and may collect garbage before `_reset` has run.
        while self._process == os.getpid() and (self._fields[Pool.VISITS :: LINE] == job.ctypes.data).any():
            time.sleep(0)


_POOLS: list[ThreadPool] = []


def thread_pool(code: bytes, *entries: int) -> ThreadPool:
    """Every segment carries the driver, so that a cached one runs without LLVM. The first one's is used."""
    if not _POOLS:
        _POOLS.append(ThreadPool(code, *entries))
    return _POOLS[0]
