"""The settings under which NumPy gives the same results on every run."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from neurun.system import MIB, require_room

BLAS_BUFFER_BYTES = 36 * MIB  # BLAS takes one for each call in progress, and keeps it.


@cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    require_room(BLAS_BUFFER_BYTES)
    np.linalg.inv(np.eye(2))
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(library: Any, count: int) -> None:
    """threadpoolctl ignores every thread but the first that asked, until it is told to forget that one."""
    from threadpoolctl import OpenBLASController

    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()


class _BlasPin:
    """Each user sets the count, which some libraries keep for each thread. The last one restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._counts: dict[Any, int] = {}

    def __enter__(self) -> None:
        with self._lock:
            for library in _blas_libraries():
                if (count := library.get_num_threads()) != 1:
                    self._counts.setdefault(library, count)
                    _set_threads(library, 1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._counts and not self._users:
                _set_threads(*self._counts.popitem())

    def renew_lock(self) -> None:
        self._lock = threading.Lock()


_one_blas_thread = _BlasPin()
os.register_at_fork(after_in_child=_one_blas_thread.renew_lock)


@contextmanager
def numpy_settings() -> Iterator[None]:
    """One BLAS thread, since sums change with their number; and no warnings about NaN or overflow."""
    with _one_blas_thread, np.errstate(all="ignore"):
        yield
