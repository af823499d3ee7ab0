"""Writes an exported model as an ELF executable, shared library or archive, for 32 or 64 bits."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from neurun.backend.cpu.llvm.linker import LinkedCode, resolved
from neurun.backend.cpu.runtime.records import PAGE
from neurun.backend.cpu.target import Target
from neurun.export.module import CONSTANTS, DATA, WEIGHTS

Chunk = bytes | memoryview  # A file is a list of these, so that its weights need not be copied.

_OBJECT, _EXECUTABLE, _SHARED = 1, 2, 3
_PROGRAM, _SYMBOLS, _STRINGS, _RELA, _HASH, _DYNAMIC, _REL, _DYNAMIC_SYMBOLS = 1, 2, 3, 4, 5, 6, 9, 11
_WRITE, _ALLOCATE, _EXECUTE, _INFO_LINK = 1, 2, 4, 0x40
_LOAD_SEGMENT, _DYNAMIC_SEGMENT, _STACK_SEGMENT = 1, 2, 0x6474E551
_PERMISSIONS = {
    _ALLOCATE: 4,
    _ALLOCATE | _EXECUTE: 5,
    _ALLOCATE | _WRITE: 6,
}  # A segment's, by its sections'.
_LOCAL, _GLOBAL_FUNCTION = 0x00, 0x12
_NEEDED, _HASH_TAG, _STRTAB, _SYMTAB, _STRSZ, _SYMENT, _SONAME = 1, 4, 5, 6, 10, 11, 14
_RELA_TAGS, _REL_TAGS = (7, 8, 9), (17, 18, 19)  # The table, its size and the size of an entry.
_LARGEST_PAGE = 1 << 16
_EXECUTABLE_BASE = 0x400000
# Each architecture's number, its flags, and its relocation that stores a symbol's address.
_MACHINES = {"x86_64": (62, 0, 1), "aarch64": (183, 0, 257), "armv7": (40, 0x5000400, 2)}


class FileContents(NamedTuple):
    code: LinkedCode
    constants: bytes
    weights: Sequence[Chunk]
    imports: Sequence[str]


@dataclass(eq=False)
class _FileSection:
    name: str
    kind: int
    flags: int = 0
    chunks: list[Chunk] = field(default_factory=list)
    alignment: int = 8
    link: _FileSection | None = None
    info: int = 0
    entry_size: int = 0
    offset: int = 0
    address: int = 0

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks))

    def add_string(self, text: str) -> int:
        self.chunks.append(text.encode() + b"\0")
        return self.size - len(self.chunks[-1])


class _ElfFile:
    def __init__(self, target: Target, contents: FileContents) -> None:
        self.width, self.contents = target.pointer_bytes, contents
        self.is_wide = self.width == 8
        self.machine, self.machine_flags, self.absolute = _MACHINES[target.architecture]
        constants = contents.constants + bytes(-len(contents.constants) % PAGE)
        self.text = _FileSection(".text", _PROGRAM, _ALLOCATE | _EXECUTE, [contents.code.image], PAGE)
        self.data = _FileSection(
            ".data", _PROGRAM, _ALLOCATE | _WRITE, [bytes(self.width * max(len(contents.imports), 1))]
        )
        self.rodata = _FileSection(".rodata", _PROGRAM, _ALLOCATE, [constants, *contents.weights], PAGE)
        self.homes = {
            DATA: (self.data, 0),
            CONSTANTS: (self.rodata, 0),
            WEIGHTS: (self.rodata, len(constants)),
        }
        # The code reaches only the start of the weights, so they may be of any size if they come last.
        self.sections = [self.text, self.data, self.rodata]

    def pack(self, layout: str, *values: int) -> bytes:
        """In the layout, W is as wide as a pointer."""
        return struct.pack("<" + layout.replace("W", "Q" if self.is_wide else "I"), *values)

    def number(self, section: _FileSection | None) -> int:
        return self.sections.index(section) + 1 if section else 0

    def symbol_table(self, name: str, kind: int, flags: int, strings: _FileSection) -> _FileSection:
        empty = self.symbol(0, _LOCAL, None, 0)
        return _FileSection(name, kind, flags, [empty], link=strings, info=1, entry_size=len(empty))

    def symbol(self, name: int, info: int, home: _FileSection | None, offset: int) -> bytes:
        value, number = offset + (home.address if home else 0), self.number(home)
        if self.is_wide:
            return self.pack("IBxHQ8x", name, info, number, value)
        return self.pack("II4xBxH", name, value, info, number)

    def add_symbol(
        self, table: _FileSection, name: str, info: int, home: _FileSection | None = None, offset: int = 0
    ) -> int:
        assert table.link
        table.chunks.append(self.symbol(table.link.add_string(name), info, home, offset))
        return len(table.chunks) - 1

    def relocation_table(
        self, subject: str, flags: int, symbols: _FileSection, info: int = 0
    ) -> _FileSection:
        name, kind = (".rela", _RELA) if self.is_wide else (".rel", _REL)
        return _FileSection(name + subject, kind, flags, [], 8, symbols, info, len(self.relocation(0, 0, 0)))

    def relocation(self, place: int, kind: int, symbol: int, addend: int = 0) -> bytes:
        if self.is_wide:
            return self.pack("QIIq", place, kind, symbol, addend)
        return self.pack("II", place, symbol << 8 | kind)

    def add_interface(
        self, symbols: _FileSection, relocations: _FileSection, exports: Mapping[str, str]
    ) -> None:
        for slot, name in enumerate(self.contents.imports):
            symbol = self.add_symbol(symbols, name, _GLOBAL_FUNCTION)
            relocations.chunks.append(
                self.relocation(self.data.address + slot * self.width, self.absolute, symbol)
            )
        for name, function in exports.items():
            self.add_symbol(symbols, name, _GLOBAL_FUNCTION, self.text, self.contents.code.entries[function])

    def place(self, base: int | None) -> None:
        """Where the permissions change, so does the page, whatever its size. An object has no addresses."""
        offset, flags = PAGE // 8, _ALLOCATE  # Room for the headers, which the first segment maps.
        for section in self.sections:
            section.offset = offset + -offset % section.alignment
            if base is not None and section.flags & _ALLOCATE:
                base += _LARGEST_PAGE * (section.flags != flags)
                section.address, flags = base + section.offset, section.flags
            offset = section.offset + section.size

    def resolve(self) -> None:
        distances = {name: home.address + at - self.text.address for name, (home, at) in self.homes.items()}
        code = resolved(self.contents.code, distances)
        if code.unresolved:
            raise RuntimeError(f"generated code calls {code.unresolved[0].symbol}, which nothing defines")
        self.text.chunks = [code.image]

    def segments(self, base: int) -> list[bytes]:
        spans = [[_ALLOCATE, 0, base, PAGE // 8]]
        for section in (each for each in self.sections if each.flags & _ALLOCATE and each.size):
            if section.flags != spans[-1][0]:
                spans.append([section.flags, section.offset, section.address, 0])
            spans[-1][3] = section.offset + section.size - spans[-1][1]
        rows = [(_LOAD_SEGMENT, _PERMISSIONS[flags], *span, _LARGEST_PAGE) for flags, *span in spans]
        rows += [
            (_DYNAMIC_SEGMENT, 6, s.offset, s.address, s.size, 8) for s in self.sections if s.kind == _DYNAMIC
        ]
        rows.append((_STACK_SEGMENT, 6, 0, 0, 0, 16))
        return [
            self.pack("II6Q", kind, flags, offset, address, address, size, size, alignment)
            if self.is_wide
            else self.pack("8I", kind, offset, address, address, size, size, flags, alignment)
            for kind, flags, offset, address, size, alignment in rows
        ]

    def file(self, kind: int, base: int | None, entry: int = 0) -> list[Chunk]:
        names = _FileSection(".shstrtab", _STRINGS, 0, [b"\0"])
        self.sections.append(names)
        starts = [names.add_string(section.name) for section in self.sections]
        self.place(base)
        headers = [
            self.pack(
                "IIWWWWIIWW",
                start,
                s.kind,
                s.flags,
                s.address,
                s.offset,
                s.size,
                self.number(s.link),
                s.info,
                s.alignment,
                s.entry_size,
            )
            for start, s in zip(starts, self.sections, strict=True)
        ]
        headers.insert(0, bytes(len(headers[0])))
        segments = [] if base is None else self.segments(base)
        table = names.offset + names.size + -names.size % 8
        size = 64 if self.is_wide else 52
        head = b"\x7fELF" + self.pack("BBB9xHHI", self.width // 4, 1, 1, kind, self.machine, 1)
        head += self.pack("WWWIH", entry, size if segments else 0, table, self.machine_flags, size)
        head += self.pack(
            "5H",
            len(segments[0]) if segments else 0,
            len(segments),
            len(headers[0]),
            len(headers),
            self.number(names),
        )
        chunks: list[Chunk] = [head, *segments]
        offset = sum(map(len, chunks))
        for section in self.sections:
            chunks += [bytes(section.offset - offset), *section.chunks]
            offset = section.offset + section.size
        return [*chunks, bytes(table - offset), *headers]


def executable(target: Target, contents: FileContents) -> list[Chunk]:
    elf = _ElfFile(target, contents)
    elf.place(_EXECUTABLE_BASE)
    elf.resolve()
    return elf.file(_EXECUTABLE, _EXECUTABLE_BASE, elf.text.address + contents.code.entries["_start"])


def shared_library(
    target: Target, contents: FileContents, exports: Mapping[str, str], soname: str
) -> list[Chunk]:
    elf = _ElfFile(target, contents)
    strings = _FileSection(".dynstr", _STRINGS, _ALLOCATE)
    symbols = elf.symbol_table(".dynsym", _DYNAMIC_SYMBOLS, _ALLOCATE, strings)
    hashes = _FileSection(".hash", _HASH, _ALLOCATE, link=symbols, entry_size=4)
    relocations = elf.relocation_table(".dyn", _ALLOCATE, symbols)
    dynamic = _FileSection(".dynamic", _DYNAMIC, _ALLOCATE | _WRITE, link=strings, entry_size=2 * elf.width)
    elf.sections = [
        hashes,
        symbols,
        strings,
        relocations,
        elf.text,
        dynamic,
        elf.data,
        elf.rodata,
    ]
    for _ in range(2):  # Once for the sizes, and then with the addresses.
        strings.chunks, relocations.chunks, symbols.chunks[1:] = [b"\0"], [], []
        elf.add_interface(symbols, relocations, exports)
        count = len(symbols.chunks)
        # One bucket, whose chain runs from the last symbol to the first.
        hashes.chunks = [elf.pack(f"{count + 3}I", 1, count, count - 1, 0, *range(count - 1))]
        tags = {_NEEDED: strings.add_string("libc.so.6"), _SONAME: strings.add_string(soname)}
        tags |= {_HASH_TAG: hashes.address, _STRTAB: strings.address, _STRSZ: strings.size}
        tags |= {_SYMTAB: symbols.address, _SYMENT: symbols.entry_size}
        facts = relocations.address, relocations.size, relocations.entry_size
        tags.update(zip(_RELA_TAGS if elf.is_wide else _REL_TAGS, facts, strict=True))
        dynamic.chunks = [elf.pack("WW", *pair) for pair in (*tags.items(), (0, 0))]
        elf.place(0)
    elf.resolve()
    return elf.file(_SHARED, 0)


def _object(target: Target, contents: FileContents, exports: Mapping[str, str]) -> list[Chunk]:
    elf = _ElfFile(target, contents)
    elf.data.name = ".data.rel.ro"
    strings = _FileSection(".strtab", _STRINGS, 0, [b"\0"])
    symbols = elf.symbol_table(".symtab", _SYMBOLS, 0, strings)
    in_text, in_data = (
        elf.relocation_table(each.name, _INFO_LINK, symbols, elf.number(each))
        for each in (elf.text, elf.data)
    )
    elf.sections += [in_text, in_data, symbols, strings, _FileSection(".note.GNU-stack", _PROGRAM)]
    local = {name: elf.add_symbol(symbols, name, _LOCAL, *home) for name, home in elf.homes.items()}
    symbols.info = len(symbols.chunks)
    in_text.chunks = [
        elf.relocation(at, kind, local[name], addend) for at, kind, name, addend in contents.code.unresolved
    ]
    elf.add_interface(symbols, in_data, exports)
    return elf.file(_OBJECT, None)


def static_library(target: Target, contents: FileContents, exports: Mapping[str, str]) -> list[Chunk]:
    """An archive of an index and one object, with no dates or owners."""

    def member(name: str, chunks: list[Chunk]) -> list[Chunk]:
        size = sum(map(len, chunks))
        return [f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n".encode(), *chunks, b"\n" * (size % 2)]

    def index(offset: int) -> list[Chunk]:
        offsets = struct.pack(f">{len(exports) + 1}I", len(exports), *[offset] * len(exports))
        return [b"!<arch>\n", *member("/", [offsets, *(name.encode() + b"\0" for name in exports)])]

    return [*index(sum(map(len, index(0)))), *member("model.o/", _object(target, contents, exports))]
