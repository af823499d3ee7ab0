"""Files of our own: written once from start to end, then mapped. Their pages take memory only while used."""

from __future__ import annotations

import mmap
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import numpy as np

from neurun.system import private_memory

UNFINISHED = ".neurun-part"
CHUNK = 2 << 20  # Writes of whole huge pages let the file be mapped with them.
MAX_BUFFERS = 6  # Of a chunk each.


class Mapped(mmap.mmap):
    """The arrays that lie in it keep it alive, with whatever its owner notes on it."""

    stamp: tuple[int, ...] | None = None  # Of its file in the cache, when that was last found sound.
    index: dict[Any, Any] | None = None

    def view(self) -> memoryview:
        return memoryview(self).toreadonly()


class _ChunkWriter:
    """A thread that stores chunks: finding pages for them can take longer than making their contents."""

    def __init__(self, store: Callable[[memoryview, int], None]) -> None:
        from queue import SimpleQueue

        self._full, self._spare = SimpleQueue[tuple[memoryview, int] | None](), SimpleQueue[memoryview]()
        self._buffers = 1
        self.failure: Exception | None = None
        self._thread = threading.Thread(target=self._work, args=[store], daemon=True)
        self._thread.start()

    def _work(self, store: Callable[[memoryview, int], None]) -> None:
        for chunk, start in iter(self._full.get, None):
            try:
                store(chunk, start)
            except Exception as error:
                self.failure = error
            self._spare.put(chunk)

    def exchange(self, chunk: memoryview, start: int) -> memoryview:
        """Gives a buffer for the next chunk."""
        self._full.put((chunk, start))
        if self._spare.empty() and self._buffers < MAX_BUFFERS:
            self._buffers += 1
            return _buffer()
        return self._spare.get()

    def join(self) -> None:
        self._full.put(None)
        self._thread.join()


def _buffer() -> memoryview:
    return np.empty(CHUNK, np.uint8).data


class Spool:
    """Lies in `folder`, or else in the temporary folder. If there is no room there, it moves to memory."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._descriptor = -1
        self._chunk = _buffer()
        self._memory: bytearray | None = None
        self._writer: _ChunkWriter | None = None
        self.path: str | None = None  # Only in `folder` does it have a name, and only until it is closed.
        self.size = 0

    def write(self, data: Any) -> None:
        rest = np.frombuffer(data, np.uint8).data
        while rest:
            at = self.size % CHUNK
            part, rest = rest[: CHUNK - at], rest[CHUNK - at :]
            self._chunk[at : at + len(part)] = part
            self.size += len(part)
            if self.size % CHUNK == 0:
                self._flush()

    def _flush(self) -> None:
        if self.size == CHUNK:
            with suppress(RuntimeError):  # The process may have no room for a thread.
                self._writer = _ChunkWriter(self._store)
        if self._writer:
            self._chunk = self._writer.exchange(self._chunk, self.size - CHUNK)
        else:
            self._store(self._chunk, self.size - CHUNK)

    def mapped(self) -> Mapped:
        """Ends the writing. There must have been some."""
        if failure := self._join():
            raise failure
        rest = self.size % CHUNK
        self._store(self._chunk[:rest], self.size - rest, last=True)
        return Mapped(self._descriptor, 0, access=mmap.ACCESS_READ) if self._memory is None else self.copied()

    def sent(self, descriptor: int, start: int, size: int) -> Mapped:
        """In place of `write` and `mapped`: the kernel copies bytes of a file, or else raises `OSError`."""
        self._create()
        while self.size < size:
            if not (count := os.sendfile(self._descriptor, descriptor, start + self.size, size - self.size)):
                raise OSError("the file is shorter")
            self.size += count
        return Mapped(self._descriptor, 0, access=mmap.ACCESS_READ)

    def copied(self) -> Mapped:
        """In place of `mapped`, for less than a chunk: no file is made."""
        block = private_memory(Mapped, self.size)
        block[: self.size] = self._memory or self._chunk[: self.size]
        return block

    def _join(self) -> Exception | None:
        writer, self._writer = self._writer, None
        if writer:
            writer.join()
        return writer.failure if writer else None

    def _store(self, chunk: memoryview, start: int, last: bool = False) -> None:
        if self._memory is None:
            try:
                return self._put(chunk, start, last)
            except OSError:
                earlier = (os.pread(self._descriptor, CHUNK, at) for at in range(0, start, CHUNK))
                self._memory = bytearray().join(each.ljust(CHUNK, b"\0") for each in earlier)
                self._remove()
        self._memory += chunk

    def _put(self, chunk: memoryview, start: int, last: bool) -> None:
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
        self._join()
        self._remove()

    def _remove(self) -> None:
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
