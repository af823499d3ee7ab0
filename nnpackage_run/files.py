"""Writes result files whole or not at all, and never over anything that the command reads."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from nnpackage_run.errors import FileError, UsageError

_unfinished: set[str] = set()
_creating = threading.Lock()


def require(*paths: str | None) -> None:
    for path in paths:
        if path is not None and not os.path.exists(path):
            raise UsageError(f"Cannot find: {path}" if path else "a path is empty")


def check_destinations(destinations: Iterable[str | None], sources: Iterable[str | None] = ()) -> None:
    """Finds, before any work is done, what would stop these files being written."""
    read = {_identity(path): path for path in sources if path}
    written = set()
    for path in destinations:
        if path is None or _is_stream(path):
            continue
        identity = _identity(path)
        if identity in read:
            raise UsageError(f"writing {path} would overwrite {read[identity]}", "choose another path")
        if identity in written:
            raise UsageError(f"two results would be written to {path}", "give each its own path")
        written.add(identity)
        if not os.path.basename(path) or os.path.isdir(path):
            raise UsageError(f"cannot write {path!r}: it names a folder", "name a file")
        if os.path.exists(path) and not os.access(path, os.W_OK):
            raise UsageError(f"cannot write {path}: Permission denied", "choose another path")
        try:
            _discard(_create_beside(path))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}", "choose another path") from error


def write_file(path: str, *contents: bytes | memoryview, executable: bool = False) -> None:
    with new_file(path, executable) as file:
        file.writelines(contents)


@contextlib.contextmanager
def new_file(path: str, executable: bool = False) -> Iterator[BinaryIO]:
    """It can be read and sought in, and reaches the path only if the block ends well."""
    try:
        if _is_stream(path):
            yield (buffer := io.BytesIO())
            sys.stdout.flush()
            with open(path, "ab") as stream:
                stream.write(buffer.getbuffer())
            return
        temporary = _create_beside(path)
        try:
            with open(temporary, "r+b") as file:
                yield file
            with contextlib.suppress(FileNotFoundError):
                os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
            if executable:  # For whoever may read it.
                mode = stat.S_IMODE(os.stat(temporary).st_mode)
                os.chmod(temporary, mode | (mode & 0o444) >> 2)
            os.replace(temporary, os.path.realpath(path))
        finally:
            _discard(temporary)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}", "any earlier file is unchanged") from error


class ErrorHoldingFile(contextlib.AbstractContextManager):
    """For a library that must not see a call fail. `check` and the block's end raise the first error."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: Exception | None = None

    def __getattr__(self, name: str) -> Callable[..., object]:
        method = getattr(self._file, name)

        def call(*arguments: object) -> object:
            try:
                return method(*arguments)
            except (OSError, MemoryError) as error:
                self._error = self._error or error
                return 0

        return call

    def check(self) -> None:
        if self._error:
            raise self._error

    def __exit__(self, *_: object) -> None:
        self.check()


def abandon_unfinished() -> None:
    """For a thread that is about to end the process: no file can be started after this."""
    _creating.acquire()
    for temporary in list(_unfinished):
        _discard(temporary)


def _identity(path: str) -> object:
    """Equal for two paths to one file, through symbolic and hard links too."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _is_stream(path: str) -> bool:
    """Devices and pipes are written in place: renaming over /dev/null would replace it."""
    if path in ("/dev/stdout", "/dev/stderr"):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _create_beside(path: str) -> str:
    temporary = os.path.join(os.path.dirname(os.path.realpath(path)), f".{os.urandom(8).hex()}.partial")
    with _creating, open(temporary, "xb"):
        _unfinished.add(temporary)
    return temporary


def _discard(temporary: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(temporary)
    _unfinished.discard(temporary)
