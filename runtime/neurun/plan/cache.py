"""A per-user cache of compiled plans and packed weights. Large arrays are mapped from an entry, never copied.

An entry is any leading bytes, a pickle's arrays, the pickle, a table of their (offset, length), and a footer.
The footer's checksum covers the entry's name and all before it. Any failure to read or write costs only time.
"""

from __future__ import annotations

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
from neurun.plan.spool import CHUNK, UNFINISHED, Mapped, Spool
from neurun.system import drop_pages

DEFAULT_MEGABYTES = 4096
MAX_ENTRIES = 4096

PACK = ".neurun-weights"

_FOOTER = struct.Struct("<Q16s")  # The number of parts, and the checksum.
_PART = struct.Struct("<QQ")
_PLAN, _SOURCE_DIGEST = ".neurun-plan", ".neurun-source"
_ABANDONED_AFTER = 600  # Seconds.
_ALIGNMENT = 64


def cache_directory(settings: Settings | None = None) -> str:
    settings = settings or Settings({}, {})
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return settings.get("NEURUN_CACHE_DIR") or os.path.join(home, "neurun")


def cache_is_usable() -> bool:
    """Whether the environment lets plans be stored."""
    if not Cache(Settings({}, {})).folder:
        return False
    with suppress(OSError):
        os.makedirs(cache_directory(), 0o700, exist_ok=True)
    return os.access(os.path.join(cache_directory(), ""), os.W_OK)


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
            if entry.name.endswith((_PLAN, PACK, _SOURCE_DIGEST, UNFINISHED)):
                with suppress(FileNotFoundError):
                    yield entry.path, entry.stat(follow_symlinks=False)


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
            digest.update(os.fsencode(path.removeprefix(root)) + xxh3_128(file.read()).digest())
    return digest.hexdigest()


def _source_stamps(root: str) -> bytes:
    """Changes with any write to a source: unlike the time of modification, that of change cannot be set."""
    stamps = [
        f"{entry.path} {(status := entry.stat()).st_ctime_ns} {status.st_size}" for entry in _sources(root)
    ]
    return os.fsencode("\0".join(sorted(stamps)))


class EntryWriter(Spool):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.digest = xxh3_128()

    def write(self, data: Any) -> None:
        self.digest.update(data)
        super().write(data)

    def finish(self, name: str, value: object) -> Mapped:
        buffers: list[pickle.PickleBuffer] = []
        pickled, table = pickle.dumps(value, protocol=5, buffer_callback=buffers.append), []
        for part in [*(buffer.raw() for buffer in buffers), pickled]:
            self.write(bytes(-self.size % (mmap.PAGESIZE if len(part) >= mmap.PAGESIZE else _ALIGNMENT)))
            table.append(_PART.pack(self.size, len(part)))
            self.write(part)
        self.write(b"".join(table) + struct.pack("<Q", len(table)))
        self.digest.update(name.encode())
        self.write(self.digest.digest())
        return self.mapped()


def read_value(entry: Mapped) -> Any:
    view, end = entry.view(), len(entry) - _FOOTER.size
    table = _PART.iter_unpack(view[end - _FOOTER.unpack_from(view, end)[0] * _PART.size : end])
    *arrays, pickled = (view[start : start + length] for start, length in table)
    return pickle.loads(pickled, buffers=arrays)


def _is_sound(entry: Mapped, name: str) -> bool:
    """Lets go of a large file's pages once they are read: a run may need few, as of an embedding table."""
    digest = xxh3_128()
    body = entry.view()[: -digest.digest_size]
    for start in range(0, len(body), CHUNK):
        digest.update(body[start : start + CHUNK])
        if len(body) > CHUNK:
            drop_pages(entry, start, CHUNK)
    digest.update(name.encode())
    return digest.digest() == entry[len(body) :]


def _touch(path: str) -> tuple[int, ...]:
    """Marks an entry as used, and gives its stamp."""
    with suppress(OSError):
        os.utime(path)
    return _stamp(os.stat(path))


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Cache:
    """Keys are any values whose `ascii` tells them apart. Without settings, it is off."""

    _code = ""  # The digest of our sources, as this process first found them.

    def __init__(self, settings: Settings | None) -> None:
        self._capacity, self.folder = 0, ""
        if settings:
            self._capacity = settings.integer("NEURUN_CACHE_MB", default=DEFAULT_MEGABYTES) << 20
            if settings.flag("NEURUN_CACHE", default=True) and self._capacity:
                self.folder = cache_directory(settings)

    def load(self, key: object) -> Any:
        """None if there is no sound entry."""
        return self._read(self.name(key) + _PLAN)

    def store(self, key: object, value: object) -> None:
        self._write(self.name(key) + _PLAN, value)

    def name(self, key: object) -> str:
        if self.folder:
            Cache._code = Cache._code or self._remembered_source_digest()
            key = (Cache._code, np.__version__, sys.version, key)
        return xxh3_128(ascii(key).encode()).hexdigest()

    def names(self) -> list[str]:
        with suppress(OSError):
            return os.listdir(self.folder)
        return []

    def _remembered_source_digest(self) -> str:
        """Reading every source would slow each start, so it is done once for each installation."""
        root = os.path.dirname(os.path.dirname(__file__))
        name = xxh3_128(_source_stamps(root)).hexdigest() + _SOURCE_DIGEST
        if (digest := self._read(name)) is None:
            digest = _source_digest(root)
            self._write(name, digest)
        return digest

    def _read(self, name: str) -> Any:
        entry = self.open(name)
        return None if entry is None else read_value(entry)

    def _write(self, name: str, value: object) -> None:
        if self.folder:
            with suppress(OSError), EntryWriter(self.folder) as writer:
                self.finish(writer, name, value)

    def open(self, name: str, earlier: Mapped | None = None) -> Mapped | None:
        """A sound entry. An `earlier` mapping of it is given again, if it is still of that file."""
        if not self.folder:
            return None
        path, known = os.path.join(self.folder, name), earlier and earlier.stamp
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                status = os.fstat(file.fileno())
                # An entry is code, so nobody else may have had a hand in it.
                if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                    return None
                entry = Mapped(file.fileno(), 0, access=mmap.ACCESS_READ)
            if known != _stamp(status) and not _is_sound(entry, name):
                return None
            if earlier and known and known[:2] == _stamp(status)[:2]:
                entry = earlier
            entry.stamp = _touch(path)
        except (OSError, ValueError):
            return None
        return entry

    def finish(self, writer: EntryWriter, name: str, value: object) -> Mapped:
        """The entry is usable even if it cannot be kept, and then has no stamp."""
        entry, path = writer.finish(name, value), os.path.join(self.folder, name)
        if writer.path and writer.size <= self._capacity:
            with suppress(OSError):
                stamp = _touch(writer.path)
                os.replace(writer.path, path)
                self._trim()
                entry.stamp = stamp
        return entry

    def _trim(self) -> None:
        """Drops the entries that were used longest ago, and what killed writers left behind."""
        total = 0
        newest_first = sorted(_files(self.folder), key=lambda file: -file[1].st_mtime_ns)
        for count, (path, status) in enumerate(newest_first):
            if path.endswith(UNFINISHED):
                expired = status.st_mtime < time.time() - _ABANDONED_AFTER
            else:
                total += status.st_size
                expired = total > self._capacity or count >= MAX_ENTRIES
            if expired:
                with suppress(FileNotFoundError):
                    os.unlink(path)
