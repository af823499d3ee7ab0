"""Lets Ctrl-C and SIGTERM stop generated code, during which Python's own handlers cannot run."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from neurun.plan.backend import Control

_STOP = b"\0"  # No signal has this number.
_replaced: list[int] = []  # The wake-up descriptors that ours stand in for, outermost first.


@contextmanager
def cancel_on_signals(control: Control) -> Iterator[None]:
    """Only the main thread receives signals; in any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    _replaced.append(previous)

    def watch() -> None:
        while numbers := os.read(reader, 64):
            if signal.SIGINT in numbers or signal.SIGTERM in numbers:
                control.cancel.value = 1
            if previous >= 0:  # An event loop, or the caller's own watcher, is listening too.
                with suppress(OSError):
                    os.write(previous, numbers.rstrip(_STOP))
            if numbers.endswith(_STOP):
                return

    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        signal.set_wakeup_fd(previous)
        del _replaced[-1:]
        os.write(writer, _STOP)  # Closing is not enough: a forked child may hold the pipe open.
        if watcher.ident:
            watcher.join()
        os.close(writer)
        os.close(reader)


def _after_fork() -> None:
    """A child's signals must not cancel its parent's run."""
    if _replaced:
        signal.set_wakeup_fd(_replaced[0])
        _replaced.clear()


os.register_at_fork(after_in_child=_after_fork)
