"""Files of our own: written once from start to end, then mapped. Their pages take memory only while used."""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from typing import Any, Self

import numpy as np

from neurun.system import private_memory

UNFINISHED = ".neurun-part"
CHUNK = 2 << 20  # Writes of whole huge pages let the file be mapped with them.


class Mapped(mmap.mmap):
    """The arrays that lie in it keep it alive, with whatever its owner notes on it."""

    stamp: tuple[int, ...] | None = None  # Of its file in the cache, when that was last found sound.
    index: dict[Any, Any] | None = None

    def view(self) -> memoryview:
        return memoryview(self).toreadonly()


class Spool:
    """Lies in `folder`, or else in the temporary folder. If there is no room there, it moves to memory."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptor = -1
        self._pending = bytearray()
        self._in_memory = False
        self.path: str | None = None  # Only in `folder` does it have a name, and only until it is closed.
        self.size = 0

    def write(self, data: Any) -> None:
        rest = np.frombuffer(data, np.uint8).data
        while rest:
            room = CHUNK - self.size % CHUNK
            part, rest = rest[:room], rest[room:]
            self.size += len(part)
            if len(part) == CHUNK and not self._pending:
                self._flush(part)
            else:
                self._pending += part
                if self.size % CHUNK == 0:
                    self._flush(self._pending)

    def mapped(self) -> Mapped:
        """Ends the writing. There must have been some."""
        self._flush(self._pending, last=True)
        return self.copied() if self._in_memory else Mapped(self._descriptor, 0, access=mmap.ACCESS_READ)

    def copied(self) -> Mapped:
        """In place of `mapped`, for less than a chunk: no file is made."""
        block = private_memory(Mapped, self.size)
        block[: self.size] = self._pending
        return block

    def _flush(self, chunk: bytearray | memoryview, last: bool = False) -> None:
        start = self.size - len(chunk)
        if not self._in_memory:
            try:
                self._put(chunk, start, last)
                self._pending = bytearray()
                return
            except OSError:
                self._in_memory = True
                earlier = (os.pread(self._descriptor, CHUNK, at) for at in range(0, start, CHUNK))
                self._pending[:0] = b"".join(each.ljust(CHUNK, b"\0") for each in earlier).ljust(start, b"\0")
                self.close()
        if chunk is not self._pending:
            self._pending += chunk

    def _put(self, chunk: bytearray | memoryview, start: int, last: bool) -> None:
        if self._descriptor < 0:
            self._create()
        if last:
            os.ftruncate(self._descriptor, self.size)
        elif not any(chunk[:64]) and not np.frombuffer(chunk, np.uint64).max():
            return  # Zeros stay a hole, as they may have been in the model's file.
        if os.pwrite(self._descriptor, chunk, start) < len(chunk):
            raise OSError("no room")

    def _create(self) -> None:
        import tempfile

        if self._folder:
            with suppress(OSError):
                os.makedirs(self._folder, 0o700, exist_ok=True)
                self._descriptor, self.path = tempfile.mkstemp(UNFINISHED, dir=self._folder)
                return
        with tempfile.TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())

    def close(self) -> None:
        if self.path:
            with suppress(OSError):
                os.unlink(self.path)
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self.path = -1, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
