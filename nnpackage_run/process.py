"""The life of a command's process: a quick start, signals, one line for each error, and a quick exit."""

from __future__ import annotations

import contextlib
import gc
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn, TypeVar

from neurun import NeurunError, system
from nnpackage_run.errors import FAILURE, USAGE, UsageError
from nnpackage_run.files import abandon_unfinished
from nnpackage_run.terminal import notify

_NUMPY_BYTES = 44 * system.MIB, 48 * system.MIB  # Of data and of code, with its BLAS.
_cleanups: list[Callable[[], None]] = []

Result = TypeVar("Result")


def run_main() -> NoReturn:
    _execute("nnpackage_run.run.command", "nnpackage_run")


def nnpkg_main() -> NoReturn:
    _execute("nnpackage_run.nnpkg.group", "nnpkg")


def _start() -> None:
    """This comes before any other import, NumPy's above all."""
    # The runtime uses BLAS on one thread; the others would spin on the cores that our kernels need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and graphs make many objects and little garbage.
    gc.set_threshold(200_000)
    # Importing h5py would start `uname -p` for this, and not use the answer.
    vars(platform.uname())["processor"] = ""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115  It is None after `>&-`.
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, stream)
    system.check_platform()
    system.prepare_for_ulimit()
    system.require_room(*_NUMPY_BYTES)
    _watch_signals()


def program_name() -> str:
    name = os.path.basename(sys.argv[0])
    return "nnpackage_run" if name == "__main__.py" else name


def stop_after(seconds: float) -> None:
    def give_up() -> None:
        _stop(f"error: stopped after {seconds:g} s; raise --timeout if the model needs longer")
        os._exit(FAILURE)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()


def scratch_folder() -> str:
    """A new folder, which goes when the command ends or is stopped."""
    import tempfile

    folder = tempfile.TemporaryDirectory(prefix="neurun-", ignore_cleanup_errors=True)
    _cleanups.append(folder.cleanup)
    return folder.name


def in_child(work: Callable[[], Result]) -> Result | None:
    """Calls `work` in a copy of this process, which takes its memory with it. None if that fails."""
    import pickle
    import socket

    ours, theirs = socket.socketpair()

    def follow_parent() -> None:
        theirs.recv(1)  # It returns when the parent is gone, however that happened.
        abandon_unfinished()
        os._exit(FAILURE)

    if (child := os.fork()) == 0:
        try:
            ours.close()
            threading.Thread(target=follow_parent, daemon=True).start()
            theirs.sendall(pickle.dumps(work()))
        finally:
            os._exit(0)
    theirs.close()
    with ours, ours.makefile("rb") as stream:
        result = stream.read()
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
        os.waitpid(child, 0)
    return pickle.loads(result) if result else None


def _execute(module: str, command: str) -> NoReturn:
    try:
        status = _explaining_errors(module, command)
        sys.stdout.flush()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    except OSError as error:
        notify(f"error: {error}")
        status = FAILURE
    _clean_up()
    # Every file is closed by now, and unloading NumPy and HDF5 takes longer than most models run.
    os._exit(status)


def _explaining_errors(module: str, command: str) -> int:
    try:
        _start()
        return _invoke(module, command)
    except Exception as error:
        if system.is_out_of_memory(error):
            notify(f"error: {system.out_of_memory()}")
            return FAILURE
        if not isinstance(error, NeurunError):
            raise
        notify(f"error: {error}")
        return USAGE if isinstance(error, UsageError) else FAILURE


def _invoke(module: str, name: str) -> int:
    import click

    command: click.Command = getattr(import_module(module), name)
    try:
        with command.make_context(program_name(), sys.argv[1:]) as context:
            return command.invoke(context) or 0
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.ClickException as error:
        notify(f"error: {error.format_message().rstrip('.')} (see {program_name()} --help)")
        return USAGE


def _watch_signals() -> None:
    """Python runs a handler only between native calls, so a thread of its own waits for the signal."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    # A shell ignores SIGINT for a job in the background, so that Ctrl-C spares it.
    stopping = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) != signal.SIG_IGN]
    for number in stopping:
        signal.signal(number, lambda *_: None)

    def watch() -> None:
        while (number := os.read(reader, 1)[0]) not in stopping:
            pass
        _stop(f"stopped by {signal.Signals(number).name}")
        # A shell leaves its loop only if we die of the signal.
        system.restore_default_action(number)
        signal.raise_signal(number)
        os._exit(128 + number)  # A container's first process cannot die that way.

    threading.Thread(target=watch, daemon=True).start()


def _clean_up() -> None:
    for cleanup in _cleanups:
        cleanup()


def _stop(message: str) -> None:
    abandon_unfinished()
    _clean_up()
    # Not through sys.stderr, whose lock the main thread may hold.
    with contextlib.suppress(OSError):
        os.write(2, f"{message}\n".encode())
