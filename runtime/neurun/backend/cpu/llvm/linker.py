"""Flattens ELF objects into bytes that run at any page boundary, so that loading needs no LLVM."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

_PROGRAM, _SYMBOL_TABLE, _RELA, _REL = 1, 2, 4, 9
_ALLOCATED = 2
_FUNCTION = 2
_PAGE = 4096
# The kinds of relocation that LLVM emits have different numbers on the three architectures.
X86_CALL, AARCH64_JUMP, ARM_JUMP = 4, 282, 29
_X86_RELATIVE = (2, X86_CALL)  # R_X86_64_PC32 and PLT32.
_AARCH64_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_AARCH64_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # *_ABS_LO12_NC, and their scale.
_AARCH64_BRANCHES = (AARCH64_JUMP, 283)  # R_AARCH64_JUMP26 and CALL26.
_ARM_RELATIVE = 3  # R_ARM_REL32. On 32-bit Arm, the addend stands in the code.
_ARM_BRANCHES = (28, ARM_JUMP)  # R_ARM_CALL and JUMP24.


class SymbolUse(NamedTuple):
    """A relocation against a symbol that is yet to be defined."""

    place: int
    kind: int
    symbol: str
    addend: int = 0


class LinkedCode(NamedTuple):
    image: bytes
    entries: dict[str, int]  # Where each function starts.
    unresolved: tuple[SymbolUse, ...] = ()
    # What it takes to copy a function of x86 code. Only `link` gives them.
    sizes: Mapping[str, int] = {}
    relative_fields: tuple[int, ...] = ()


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    start: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Object:
    def __init__(self, elf: bytes) -> None:
        self._elf, self._is_wide = elf, elf[4] == 2
        table, count = struct.unpack_from("<40xQ12xH" if self._is_wide else "<32xI12xH", elf)
        header = struct.Struct("<IIQQQQIIQQ" if self._is_wide else "<10I")
        self.sections = list(
            map(_Section._make, header.iter_unpack(elf[table : table + header.size * count]))
        )

    def contents(self, section: _Section) -> bytes:
        return self._elf[section.start : section.start + section.size]

    def symbols(self) -> Iterator[tuple[str, int, int, int, int]]:
        """The name, type, section, value and size of each."""
        table = next(section for section in self.sections if section.kind == _SYMBOL_TABLE)
        names = self.contents(self.sections[table.link])
        for start, *rest in struct.iter_unpack(
            "<IBxHQQ" if self._is_wide else "<IIIBxH", self.contents(table)
        ):
            info, home, value, size = rest if self._is_wide else (*rest[2:], *rest[:2])
            yield names[start : names.index(0, start)].decode(), info & 15, home, value, size

    def relocations(self, section: _Section) -> Iterable[tuple[int, ...]]:
        """The place, kind, symbol and addend of each."""
        if self._is_wide:
            return struct.iter_unpack("<QIIq", self.contents(section))
        return (
            (at, info & 255, info >> 8, 0) for at, info in struct.iter_unpack("<II", self.contents(section))
        )


def link(elf: bytes) -> LinkedCode:
    file, image, placed = _Object(elf), bytearray(), {}
    for number, section in enumerate(file.sections):
        if section.kind == _PROGRAM and section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 64))
            placed[number] = len(image)
            image += file.contents(section)

    symbols, unresolved, relative = list(file.symbols()), [], []
    for section in file.sections:
        if section.kind in (_RELA, _REL) and section.info in placed:
            for offset, kind, symbol, addend in file.relocations(section):
                place, (name, _, home, value, _) = placed[section.info] + offset, symbols[symbol]
                if home:
                    _relocate(image, place, kind, placed[home] + value + addend)
                    relative.append(place)
                else:
                    unresolved.append(SymbolUse(place, kind, name, addend))
    entries, sizes = {}, {}
    for name, kind, home, value, size in symbols:
        if home and kind == _FUNCTION:
            entries[name], sizes[name] = placed[home] + value, size
    return LinkedCode(bytes(image), entries, tuple(unresolved), sizes, tuple(relative))


def combined(parts: Iterable[LinkedCode]) -> LinkedCode:
    """Each starts a page, and may call the others' functions."""
    image, entries, uses = bytearray(), dict[str, int](), list[SymbolUse]()
    for part in parts:
        image += bytes(-len(image) % _PAGE)
        entries |= {name: len(image) + offset for name, offset in part.entries.items()}
        uses += [use._replace(place=len(image) + use.place) for use in part.unresolved]
        image += part.image
    return resolved(LinkedCode(bytes(image), entries, tuple(uses)), entries)


def resolved(code: LinkedCode, symbols: Mapping[str, int]) -> LinkedCode:
    """`symbols` has their distances from the code's start."""
    image = bytearray(code.image)
    for place, kind, symbol, addend in code.unresolved:
        if symbol in symbols:
            _relocate(image, place, kind, symbols[symbol] + addend)
    return LinkedCode(
        bytes(image), code.entries, tuple(u for u in code.unresolved if u.symbol not in symbols)
    )


def _relocate(image: bytearray, place: int, kind: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _X86_RELATIVE:
        word = target - place
    elif kind == _AARCH64_PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _AARCH64_LOW_BITS:
        word |= (target & 0xFFF) >> _AARCH64_LOW_BITS[kind] << 10
    elif kind in _AARCH64_BRANCHES:
        word |= target - place >> 2 & 0x3FFFFFF
    elif kind == _ARM_RELATIVE:
        word += target - place
    elif kind in _ARM_BRANCHES:
        word = word & 0xFF000000 | word + (target - place >> 2) & 0xFFFFFF
    else:
        raise RuntimeError(f"generated code needs relocation {kind}, which the linker lacks")
    struct.pack_into("<I", image, place, word & 0xFFFFFFFF)
