"""The files of a package, in a folder or a zip. Nothing outside the package can be read through these."""

from __future__ import annotations

import os
import posixpath
import struct
from abc import ABC, abstractmethod

from neurun.errors import LimitError, ModelError, UnsupportedError
from neurun.frontend.stored import Contents, Held, OnDisk

MANIFEST = "metadata/MANIFEST"
MAX_ZIP_RATIO = 100  # Trained weights shrink by a few times at most.
FREE_ZIP_BYTES = 256 << 20  # Below this, any ratio is allowed: test models are often all zeros.


class Archive(ABC):
    def __init__(self, path: str) -> None:
        self.path = path
        self.opened: list[str] = []

    def read(self, name: str, limit: int | None = None) -> Contents | None:
        """A file's contents by its path from the package's root; None if there is no such file."""
        inside = posixpath.normpath(name.replace("\\", "/"))
        if "\0" in inside or inside.startswith("/") or inside.split("/")[0] == "..":
            raise self._escape(name)
        return self._read(inside, limit)

    @abstractmethod
    def _read(self, name: str, limit: int | None) -> Contents | None: ...

    def _escape(self, name: str) -> ModelError:
        return ModelError(
            f"{self.path}: {name!r} leads outside the package", "copy the file into the package"
        )

    def _check_size(self, name: str, size: int, limit: int | None) -> None:
        if limit is not None and size > limit:
            raise LimitError(f"{self.path}: {name} has {size:,} bytes", f"the limit is {limit:,}")


class Folder(Archive):
    def _read(self, name: str, limit: int | None) -> Contents | None:
        root = os.path.realpath(self.path)
        try:
            target = os.path.realpath(os.path.join(root, name))
        except UnicodeEncodeError:  # JSON can spell half a surrogate pair, which no file name holds.
            return None
        if os.path.commonpath([root, target]) != root:
            raise self._escape(name)
        if not os.path.exists(target):
            return None
        contents = OnDisk(target)
        self.opened.append(target)
        self._check_size(name, contents.size, limit)
        return contents


class Zip(Archive):
    """Members are read into memory and never extracted, so their names cannot reach the file system."""

    def __init__(self, path: str) -> None:
        import zipfile
        import zlib

        super().__init__(path)
        self._damage = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError)
        try:
            self._zip = zipfile.ZipFile(path)
        except self._damage as error:
            raise ModelError(f"{path} is a damaged zip file: {error}") from error
        self._members = {_member_name(info.filename, info.flag_bits): info for info in self._zip.infolist()}
        self._root = self._find_root()
        self._allowance = max(FREE_ZIP_BYTES, MAX_ZIP_RATIO * os.path.getsize(path))

    def holds(self, name: str) -> bool:
        return name in self._members

    def part(self, name: str, file: OnDisk) -> Contents:
        """A member of the zip that `file` is. One that is not compressed is left where it lies."""
        info = self._members[name]
        if info.compress_type and (unpacked := self.read(name)):
            return unpacked
        header = file.part(info.header_offset, _LOCAL_HEADER.size).read()
        return file.part(info.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header)), info.file_size)

    def _find_root(self) -> str:
        if MANIFEST in self._members:
            return ""
        roots = [name.removesuffix(MANIFEST) for name in self._members if name.endswith(f"/{MANIFEST}")]
        if len(roots) > 1:
            raise ModelError(f"{self.path} holds {len(roots)} packages", "unzip it and name one of them")
        return roots[0] if roots else ""

    def _read(self, name: str, limit: int | None) -> Contents | None:
        import zipfile

        info = self._members.get(self._root + _member_name(name))
        if info is None:
            return None
        self._check_size(name, info.file_size, limit)
        self._allowance -= info.file_size
        if self._allowance < 0:
            raise LimitError(
                f"{self.path}: {name} expands the zip to more than {MAX_ZIP_RATIO} times its size",
                "unzip it first if you trust it",
            )
        # The other decompressors cannot be told when to stop, so a false size would get past the limit.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(f"{self.path}: {name} is neither stored nor deflated", "unzip it first")
        try:
            with self._zip.open(info) as member:
                return Held(member.read(info.file_size))
        except MemoryError as error:
            raise LimitError(f"{self.path}: {name} does not fit in memory", "unzip it first") from error
        except self._damage as error:
            raise ModelError(f"{self.path}: cannot unpack {name}: {error}") from error


_UTF8_FLAG = 0x800
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the sizes of the two fields that precede the data.


def _member_name(name: str, flags: int = _UTF8_FLAG) -> str:
    """Windows writes backslashes; macOS writes decomposed UTF-8, and does not flag it."""
    import unicodedata

    if not flags & _UTF8_FLAG:
        name = name.encode("cp437").decode(errors="replace")
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))
