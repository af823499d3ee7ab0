"""A per-user cache of compiled plans. Large arrays are mapped from an entry, never copied.

An entry is a header, a table of (offset, length), a pickle, and the pickle's arrays. The header's checksum
covers the key and everything else. Any failure to read or write costs only time.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_128

from neurun.config import Settings
from neurun.ir.tensor import ABSENT

DEFAULT_MEGABYTES = 4096
MAX_ENTRIES = 4096

_HEADER = struct.Struct("<16sQ")  # The checksum, and the number of parts.
_PART = struct.Struct("<QQ")
_ENTRY, _SOURCE_DIGEST, _UNFINISHED = ".neurun-plan", ".neurun-source", ".neurun-part"
_ABANDONED_AFTER = 600  # Seconds.
_CHUNK = 2 << 20
_ALIGNMENT = 64


def cache_directory(settings: Settings | None = None) -> str:
    settings = settings or Settings({}, {})
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return settings.get("NEURUN_CACHE_DIR") or os.path.join(home, "neurun")


def cache_is_usable() -> bool:
    """Whether the environment lets plans be stored."""
    settings = Settings({}, {})
    if not settings.flag("NEURUN_CACHE", default=True) or not _capacity(settings):
        return False
    with suppress(OSError):
        os.makedirs(cache_directory(), 0o700, exist_ok=True)
    return os.access(os.path.join(cache_directory(), ""), os.W_OK)


def _capacity(settings: Settings) -> int:
    return settings.integer("NEURUN_CACHE_MB", default=DEFAULT_MEGABYTES) << 20


def cache_usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    sizes = [
        status.st_size for path, status in _files(cache_directory()) if not path.endswith(_SOURCE_DIGEST)
    ]
    return len(sizes), sum(sizes)


def clear_cache() -> None:
    for path, _ in _files(cache_directory()):
        with suppress(FileNotFoundError):
            os.unlink(path)


def _files(directory: str) -> Iterator[tuple[str, os.stat_result]]:
    """Only our own files: the directory may hold others."""
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.endswith((_ENTRY, _SOURCE_DIGEST, _UNFINISHED)):
                with suppress(FileNotFoundError):
                    yield entry.path, entry.stat(follow_symlinks=False)


def content_digest(data: bytes | mmap.mmap, skip: int = 0, salt: bytes = b"") -> bytes:
    """Lets go of a large file's pages once they are read: a run may need few, as of an embedding table."""
    digest = xxh3_128(salt)
    with memoryview(data) as view:
        for start in range(0, len(view), _CHUNK):
            digest.update(view[max(start, skip) : start + _CHUNK])
            if isinstance(data, mmap.mmap) and len(view) > _CHUNK:
                with suppress(OSError):  # After `mlockall`, pages cannot be let go.
                    data.madvise(mmap.MADV_DONTNEED, start, _CHUNK)
    return digest.digest()


def _sources(directory: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                yield entry
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _sources(entry.path)


def _source_digest(root: str) -> str:
    """Of the sources' names and text, wherever and whenever they were installed."""
    digest = xxh3_128()
    for path in sorted(entry.path for entry in _sources(root)):
        with open(path, "rb") as file:
            digest.update(os.fsencode(path.removeprefix(root)) + content_digest(file.read()))
    return digest.hexdigest()


def _source_stamps(root: str) -> bytes:
    """Changes with any write to a source: unlike the time of modification, that of change cannot be set."""
    stamps = [
        f"{entry.path} {(status := entry.stat()).st_ctime_ns} {status.st_size}" for entry in _sources(root)
    ]
    return os.fsencode("\0".join(sorted(stamps)))


def _absent() -> object:
    return ABSENT


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, np.dtype) and value.isbuiltin == 1:
            return np.dtype, (value.str,)  # NumPy's own object, which its fast paths know, and not a copy.
        return (_absent, ()) if value is ABSENT else NotImplemented


class Cache:
    """Keys are any values whose `ascii` tells them apart."""

    _code = ""  # The digest of our sources, as this process first found them.

    def __init__(self, settings: Settings) -> None:
        self._directory = cache_directory(settings)
        self._capacity = _capacity(settings)

    def load(self, key: object) -> Any:
        """None if there is no sound entry."""
        return self._read(*self._locate(key))

    def store(self, key: object, value: object) -> None:
        self._write(*self._locate(key), value)

    def _locate(self, key: object) -> tuple[str, bytes]:
        Cache._code = Cache._code or self._remembered_source_digest()
        return self._place(ascii((Cache._code, np.__version__, sys.version, key)).encode(), _ENTRY)

    def _remembered_source_digest(self) -> str:
        """Reading every source would slow each start, so it is done once for each installation."""
        root = os.path.dirname(os.path.dirname(__file__))
        place = self._place(_source_stamps(root), _SOURCE_DIGEST)
        if (digest := self._read(*place)) is None:
            digest = _source_digest(root)
            self._write(*place, digest)
        return digest

    def _place(self, key: bytes, suffix: str) -> tuple[str, bytes]:
        name = xxh3_128(key).hexdigest()
        return os.path.join(self._directory, name + suffix), name.encode()

    def _read(self, path: str, name: bytes) -> Any:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                status = os.fstat(file.fileno())
                # An entry is code, so nobody else may have had a hand in it.
                if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                    return None
                entry = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            checksum, count = _HEADER.unpack_from(entry)
        except (OSError, ValueError, struct.error):
            return None
        if content_digest(entry, len(checksum), name) != checksum:
            return None
        with suppress(OSError):
            os.utime(path)
        view = memoryview(entry)
        table = _PART.iter_unpack(view[_HEADER.size : _HEADER.size + count * _PART.size])
        pickled, *arrays = (view[start : start + length] for start, length in table)
        return pickle.loads(pickled, buffers=arrays)

    def _write(self, path: str, name: bytes, value: object) -> None:
        chunks = _serialized(value)
        if sum(map(len, chunks)) > self._capacity:
            return
        digest = xxh3_128(name)
        for chunk in chunks:
            digest.update(chunk)
        unfinished = f"{path}.{os.urandom(8).hex()}{_UNFINISHED}"
        try:
            os.makedirs(self._directory, 0o700, exist_ok=True)
            with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines([digest.digest(), *chunks])
            os.replace(unfinished, path)
            self._trim()
        except OSError:
            pass
        finally:
            with suppress(OSError):
                os.unlink(unfinished)

    def _trim(self) -> None:
        """Drops the entries that were used longest ago, and what killed writers left behind."""
        total = 0
        newest_first = sorted(_files(self._directory), key=lambda file: -file[1].st_mtime_ns)
        for count, (path, status) in enumerate(newest_first):
            if path.endswith(_UNFINISHED):
                expired = status.st_mtime < time.time() - _ABANDONED_AFTER
            else:
                total += status.st_size
                expired = total > self._capacity or count >= MAX_ENTRIES
            if expired:
                with suppress(FileNotFoundError):
                    os.unlink(path)


def _serialized(value: object) -> list[bytes | memoryview]:
    """All of an entry after its checksum."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(value)
    parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
    offset = _HEADER.size + len(parts) * _PART.size
    table: list[bytes | memoryview] = [struct.pack("<Q", len(parts))]
    body: list[bytes | memoryview] = []
    for part in parts:
        padding = -offset % (mmap.PAGESIZE if len(part) >= mmap.PAGESIZE else _ALIGNMENT)
        table.append(_PART.pack(offset + padding, len(part)))
        body += [bytes(padding), part]
        offset += padding + len(part)
    return table + body
