"""Compiles once the functions that differ only in their numbers, such as strides and the bounds of loops.

An x86 instruction has room for any 32-bit number. So LLVM is given a blank, an absolute symbol, and each
function is a copy of the machine code with its own numbers filled in, as a linker would do it.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterable, Mapping

from neurun.backend.cpu.llvm.linker import LinkedCode

BLANK = "blank"  # What the symbols' names start with.
LARGEST_INDEX = 1 << 30  # For a blank. LLVM may add a constant to it within the same 32 bits.
_MARK = "`"
_FIELD_BYTES = {1: 8, 10: 4, 11: 4}  # Of R_X86_64_64, 32 and 32S.
_ALIGNMENT = 64

Instances = dict[tuple[int, ...], str]
"""The names of a template's functions, by their numbers."""


def blank(number: int, type_name: str) -> str:
    """An operand, for a 32-bit number other than 0: LLVM assumes that no symbol lies there."""
    return f"ptrtoint (ptr {_MARK}{number}{_MARK} to {type_name})"


def form_and_numbers(definition: str) -> tuple[Hashable, tuple[int, ...]]:
    """What functions with the same parameters must have in common to share a template, and the rest."""
    pieces = definition.partition("\n")[2].split(_MARK)
    return _MARK.join(pieces[::2]), tuple(map(int, pieces[1::2]))


def with_symbols(definitions: Iterable[str]) -> list[str]:
    """The definitions as LLVM takes them, and the declarations of their blanks."""
    split = [each.split(_MARK) for each in definitions]
    symbols = [f"@{BLANK}{place}" for place in range(max(map(len, split), default=0) // 2)]
    for pieces in split:
        pieces[1::2] = symbols[: len(pieces) // 2]
    declarations = [f"{symbol} = external hidden global i8, !absolute_symbol !0" for symbol in symbols]
    return [f"!0 = !{{i64 {-1 << 31}, i64 {1 << 31}}}", *declarations, *map("".join, split)]


def instantiated(code: LinkedCode, instances: Mapping[str, Instances]) -> LinkedCode:
    """Fills each template in as its first instance, and appends the others. They share its constants."""
    image, entries = bytearray(code.image), dict(code.entries)
    for template, start in code.entries.items():
        span = range(start, start + code.sizes[template])
        relative = [place for place in code.relative_fields if place in span]
        blanks = [
            (place, _FIELD_BYTES[kind], int(symbol.removeprefix(BLANK)), addend)
            for place, kind, symbol, addend in code.unresolved
            if place in span
        ]
        for numbers, name in instances[template].items():
            if name != template:
                image += bytes((start - len(image)) % _ALIGNMENT)
                entries[name] = len(image)
                image += code.image[start : span.stop]
            moved = entries[name] - start
            for place in relative:
                (distance,) = struct.unpack_from("<i", code.image, place)
                struct.pack_into("<i", image, place + moved, distance - moved)
            for place, size, which, addend in blanks:
                image[place + moved : place + moved + size] = struct.pack("<q", numbers[which] + addend)[
                    :size
                ]
    return LinkedCode(bytes(image), entries)
