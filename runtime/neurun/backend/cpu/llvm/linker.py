"""Flattens an ELF object into bytes that run at any page boundary, so that loading needs no LLVM."""

from __future__ import annotations

import struct
from typing import NamedTuple

_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_ALLOCATED = 2
_FUNCTION = 2
_X86_RELATIVE = (2, 4)  # R_X86_64_PC32 and PLT32.
_ARM_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # The *_ABS_LO12_NC kinds, and their scale.


class LinkedCode(NamedTuple):
    image: bytes
    entries: dict[str, int]  # Where each function starts.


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


def link(elf: bytes) -> LinkedCode:
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [
        _Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])
    ]

    def contents(section: _Section) -> bytes:
        return elf[section.start : section.start + section.size]

    image, placed = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 64))
            placed[number] = len(image)
            image += contents(section)

    symbols = next(section for section in sections if section.kind == _SYMBOL_TABLE)
    names = contents(sections[symbols.link])
    addresses, entries = [], {}
    for name_start, info, _, home, value, _ in struct.iter_unpack("<IBBHQQ", contents(symbols)):
        name = names[name_start : names.index(0, name_start)].decode()
        if name and not home:
            raise RuntimeError(f"generated code calls {name}, which nothing defines")
        addresses.append(placed.get(home, 0) + value)
        if info & 15 == _FUNCTION:
            entries[name] = addresses[-1]

    for section in sections:
        if section.kind == _RELOCATIONS and section.info in placed:
            for place, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                _relocate(image, placed[section.info] + place, kind, addresses[symbol] + addend)
    return LinkedCode(bytes(image), entries)


def _relocate(image: bytearray, place: int, kind: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _X86_RELATIVE:
        word = (target - place) & 0xFFFFFFFF
    elif kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _ARM_LOW_BITS:
        word |= (target & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
    else:
        raise RuntimeError(f"generated code needs relocation {kind}, which the linker lacks")
    struct.pack_into("<I", image, place, word)
