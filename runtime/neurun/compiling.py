"""Marks the stretches in which a thread imports, compiles or loads, for `cancel` and for `fork`."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from ctypes import c_int32

from neurun.errors import CancelledError, RunError
from neurun.system import MIB, has_room, has_ulimit

_OBJECTS_BETWEEN_COLLECTIONS = 2_000_000  # A compile makes few circles, so a collection would find little.
_SWITCH_INTERVAL = 0.0002  # Seconds. LLVM's thread waits this long for the interpreter after each call.
_HEADROOM = 4 * MIB  # NumPy crashes when it cannot have a small buffer.

_cancel: ContextVar[c_int32 | None] = ContextVar("cancel", default=None)
_is_limited: ContextVar[bool] = ContextVar("is_limited", default=False)
_threads: list[int] = []  # Once for each stretch that it is in.
_stranded = False


@contextmanager
def compiling(cancel: c_int32 | None = None) -> Iterator[None]:
    """Inside, `checkpoint` watches this flag, and the memory that `ulimit` leaves."""
    if _stranded:
        raise RunError(
            "this process was forked while another thread was loading or compiling a model",
            "fork before or after that, or start processes with multiprocessing's 'spawn'",
        )
    thread = threading.get_ident()
    _threads.append(thread)
    cancel_token, limit_token = _cancel.set(cancel), _is_limited.set(has_ulimit())
    try:
        yield
    finally:
        _cancel.reset(cancel_token)
        _is_limited.reset(limit_token)
        _threads.remove(thread)


@contextmanager
def tuned_interpreter() -> Iterator[None]:
    """Python's settings for a compile. Of several threads, the one that changes a setting restores it."""
    (young, *older), interval = gc.get_threshold(), sys.getswitchinterval()
    with ExitStack() as restore:
        if 0 < young < _OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *older)
            restore.callback(gc.set_threshold, young, *older)
        if interval > 2 * _SWITCH_INTERVAL:
            sys.setswitchinterval(_SWITCH_INTERVAL)
            restore.callback(sys.setswitchinterval, interval)
        yield


def checkpoint() -> None:
    """Each loop over a model's nodes, primitives or kernels calls this, to stop if it must."""
    if (cancel := _cancel.get()) is not None and cancel.value:
        raise CancelledError("compiling was cancelled")
    if _is_limited.get() and not has_room(_HEADROOM):
        raise MemoryError  # A pass may take a `LimitError` for a fact about the model, and cache that.


def note_abandoned_imports() -> None:
    """For a child that lacks a thread which was running a model: NumPy and operators import on first use."""
    global _stranded
    specs = (getattr(module, "__spec__", None) for module in list(sys.modules.values()))
    _stranded = _stranded or any(getattr(spec, "_initializing", False) for spec in specs)


def _after_fork() -> None:
    """The threads that a child lacks may have held the locks of LLVM and of Python's imports."""
    global _stranded
    _stranded = _stranded or any(thread != threading.get_ident() for thread in _threads)


os.register_at_fork(after_in_child=_after_fork)
