"""A user's file, as it was when it was opened. A warm start imports this.

It is read, never mapped: a mapping would show whatever is saved over the file later, and touching it past a
new end kills the process. Only our own files, which never change in place, are safe to map. So a compile
streams a large file into one of ours, whose pages it can let go of once their weights are packed. A reflink
would spare the copy, but only on some file systems, and only within one.
"""

from __future__ import annotations

import errno
import io
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import copy as shallow_copy
from functools import partial

import numpy as np
from xxhash import xxh3_128_digest

from neurun.errors import ModelError
from neurun.limits import check_bytes
from neurun.plan.spool import Spool
from neurun.system import drop_pages

HEAD_BYTES = 8  # Enough to tell the format.
_CHUNK = 512 << 10  # It is hashed while it is still in the second-level cache.
_WORTH_A_THREAD = 16 << 20  # Two threads read and hash a file sooner than one hashes a mapping of it.
_WORTH_A_FILE = 8 << 20

Buffer = bytes | memoryview | mmap.mmap


def _digest_of(chunk_digests: Iterable[bytes]) -> bytes:
    return xxh3_128_digest(b"".join(chunk_digests))


@contextmanager
def _beside(work: Callable[[], None]) -> Iterator[None]:
    """Tries work on another thread. The caller does what is left undone, and meets the same error."""

    def attempt() -> None:
        with suppress(Exception):
            work()

    helper = threading.Thread(target=attempt, daemon=True)
    with suppress(RuntimeError):  # The process may have no room for a thread.
        helper.start()
    try:
        yield
    finally:
        if helper.ident:
            helper.join()


def _chunk_digests(data: Buffer) -> Iterator[bytes]:
    """A mapped file's pages are let go of on the way."""
    view = memoryview(data)
    for start in range(0, len(view), _WORTH_A_FILE):
        part = view[start : start + _WORTH_A_FILE]
        yield from (xxh3_128_digest(part[at : at + _CHUNK]) for at in range(0, len(part), _CHUNK))
        drop_pages(data, start, len(part))


class OverwrittenError(ModelError):
    """The contents that were opened are gone."""


class Held:
    """Contents that are in memory already."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size, self.head = len(data), data[:HEAD_BYTES]
        self._digest = b""

    def digest(self) -> bytes:
        self._digest = self._digest or _digest_of(_chunk_digests(self._data))
        return self._digest

    def copy_beside(self, work: Callable[[], None], folder: str) -> None:
        """There is nothing to wait for."""

    def read(self, folder: str = "") -> bytes:
        return self._data


class OnDisk:
    """Keeps the file open, so that deleting it, or renaming another over it, changes nothing."""

    def __init__(self, path: str) -> None:
        self._path = path
        with self._reporting():
            # Opening a named pipe would wait for a writer.
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise ModelError(f"{path} is not a regular file")
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._opened_as = self._stamp()
            self._start, self.size = 0, self._opened_as[0]
            self._is_sparse = os.fstat(self._descriptor).st_blocks * 512 < self.size
            self.head = os.pread(self._descriptor, HEAD_BYTES, 0)
        self._digest: bytes | None = None
        self._copy: Buffer | None = None
        self._whole: OnDisk | None = None

    def part(self, start: int, size: int) -> OnDisk:
        """Some of its bytes, as if they were a file."""
        if not 0 <= start <= start + size <= self.size:
            raise ModelError(f"{self._path} is truncated or damaged", "copy or export it again")
        part = shallow_copy(self)
        part._start, part.size, part._digest, part._copy = self._start + start, size, None, None
        part._whole = self  # Which closes the file when it goes.
        with self._reporting():
            part.head = os.pread(self._descriptor, min(size, HEAD_BYTES), part._start)
        return part

    def digest(self) -> bytes:
        """Needs no memory for the contents, which a warm start never holds."""
        if self._digest is None:
            self._scan(None)
        assert self._digest is not None
        return self._digest

    def copy_beside(self, work: Callable[[], None], folder: str) -> None:
        """Does other work while the kernel makes a large file's copy. `read` makes up for any failure."""

        def send() -> None:
            check_bytes(self._path, self.size)
            with Spool(folder) as spool:
                copy = spool.sent(self._descriptor, self._start, self.size)
                if _digest_of(_chunk_digests(copy)) == self._digest:
                    self._copy = copy

        if self._copy is None and self.size >= _WORTH_A_THREAD and not self._is_sparse:
            with _beside(send):
                work()

    def read(self, folder: str = "") -> Buffer:
        """A private copy, of the very contents that `digest` stands for. A large one lies in `folder`."""
        if self._copy is None:
            check_bytes(f"reading {self._path}", self.size)
            with Spool(folder) if self.size >= _WORTH_A_FILE else io.BytesIO() as copy:
                self._scan(copy.write)
                self._copy = copy.mapped() if isinstance(copy, Spool) else copy.getvalue()
        return self._copy

    def _scan(self, copy: Callable[[memoryview], object] | None) -> None:
        """Hashes the file, and gives it to `copy`. The first scan settles which contents are the file's."""
        starts = range(0, self.size, _CHUNK)
        digests: dict[int, bytes] = {}

        def work(order: Iterable[int]) -> None:
            spare = np.empty(min(self.size, _CHUNK), np.uint8).data
            for start in order:
                if start not in digests:
                    chunk = self._chunk(spare[: self.size - start], self._start + start)
                    digests[start] = xxh3_128_digest(chunk)
                    if copy:
                        copy(chunk)

        waiting, is_shared = iter(starts), self.size >= _WORTH_A_THREAD and not copy
        with self._reporting():
            with _beside(partial(work, waiting)) if is_shared else nullcontext():
                work(waiting)
            work(starts)
            digest = _digest_of(digests[start] for start in starts)
            if self._digest is None and self._stamp() == self._opened_as:
                self._digest = digest
        if digest != self._digest:
            raise self._overwritten()

    def _chunk(self, spare: memoryview, start: int) -> memoryview:
        if self._is_sparse and self._is_hole(start, len(spare)):
            return memoryview(bytes(len(spare)))  # Reading a hole would fill the page cache with zeros.
        self._fill(spare, start)
        return spare

    def _is_hole(self, start: int, size: int) -> bool:
        try:
            return os.lseek(self._descriptor, start, os.SEEK_DATA) >= start + size
        except OSError as error:
            return error.errno == errno.ENXIO  # No data follows.

    def _fill(self, chunk: memoryview, start: int) -> None:
        while chunk:
            count = os.preadv(self._descriptor, [chunk], start)
            if not count:
                raise self._overwritten()
            chunk, start = chunk[count:], start + count

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _overwritten(self) -> OverwrittenError:
        return OverwrittenError(f"{self._path} was overwritten after it was opened", "open a new session")

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelError(f"cannot read {self._path}: {error.strerror}") from error


Contents = Held | OnDisk
