"""FlatBuffers tables: reading them from a file that is not trusted, and writing them from dicts.

The library's own reader checks no offset, and is several times slower.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from neurun.errors import ModelError

if TYPE_CHECKING:
    import flatbuffers

_SCALARS = {
    name: struct.Struct("<" + code)
    for name, code in zip(
        ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32"),
        "?bBhHiIqQf",
        strict=True,
    )
}
_U16, _I32, _U32 = (_SCALARS[name].unpack_from for name in ("uint16", "int32", "uint32"))
_MAX_SLOTS = 16
_DATA_ALIGNMENT = 16


class File:
    """The bytes of a model. Reading past their end raises `struct.error` or `ModelError`."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data).toreadonly()
        self.layouts: dict[int, tuple[int, ...]] = {}
        # Tables may share vectors, so a small file could otherwise describe an enormous model.
        self.allowance = 8 * len(data) + 2**16

    def root(self) -> Table:
        return Table(self, _U32(self.data, 0)[0])

    def span(self, start: int, size: int) -> memoryview:
        if start + size > len(self.data):
            raise ModelError(
                f"the file ends at byte {len(self.data):,}, inside data that ends at {start + size:,}",
                "it is truncated or damaged, so copy or convert it again",
            )
        return self.data[start : start + size]

    def spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise ModelError("the file's tables repeat the same data far more often than a model's do")

    def layout(self, position: int) -> tuple[int, ...]:
        """Where each field lies in the tables that share this vtable; 0 for an absent one."""
        if position < 0:
            raise struct.error("a vtable lies before the start of the file")
        count = min(max(_U16(self.data, position)[0] // 2 - 2, 0), _MAX_SLOTS)
        fields = struct.unpack_from(f"<{count}H", self.data, position + 4) + (0,) * (_MAX_SLOTS - count)
        self.layouts[position] = fields
        return fields


class Table:
    __slots__ = ("fields", "file", "position")

    def __init__(self, file: File, position: int) -> None:
        self.file = file
        self.position = position
        vtable = position - _I32(file.data, position)[0]
        self.fields = file.layouts.get(vtable) or file.layout(vtable)

    def has(self, slot: int) -> bool:
        return self.fields[slot] != 0

    def scalar(self, slot: int, kind: str, default: Any = 0) -> Any:
        field = self.fields[slot]
        return _SCALARS[kind].unpack_from(self.file.data, self.position + field)[0] if field else default

    def _target(self, slot: int) -> int:
        at = self.position + self.fields[slot]
        return at + _U32(self.file.data, at)[0]

    def table(self, slot: int) -> Table | None:
        return Table(self.file, self._target(slot)) if self.fields[slot] else None

    def count(self, slot: int) -> int:
        return _U32(self.file.data, self._target(slot))[0] if self.fields[slot] else 0

    def raw(self, slot: int, itemsize: int = 1) -> memoryview:
        """A vector's bytes, without a copy."""
        if not self.fields[slot]:
            return memoryview(b"")
        start = self._target(slot)
        return self.file.span(start + 4, _U32(self.file.data, start)[0] * itemsize)

    def _spent(self, slot: int, itemsize: int) -> memoryview:
        raw = self.raw(slot, itemsize)
        self.file.spend(len(raw))
        return raw

    def array(self, slot: int, kind: str) -> np.ndarray:
        return np.frombuffer(self._spent(slot, _SCALARS[kind].size), kind).copy()

    def ints(self, slot: int) -> tuple[int, ...]:
        return tuple(self._spent(slot, 4).cast("i")) if self.fields[slot] else ()

    def text(self, slot: int) -> str:
        return str(self._spent(slot, 1), "utf-8", "replace")

    def tables(self, slot: int) -> list[Table]:
        if not self.fields[slot]:
            return []
        first = self._target(slot) + 4
        offsets = self._spent(slot, 4).cast("I")
        return [Table(self.file, first + 4 * index + offset) for index, offset in enumerate(offsets)]


Fields = Mapping[int, Any]
"""A table to write, by slot: NumPy scalars and vectors, text, tables, lists of tables, or None for absent."""


def build_table(builder: flatbuffers.Builder, fields: Fields) -> int:
    scalars = {slot: value for slot, value in fields.items() if isinstance(value, np.generic)}
    offsets = {
        slot: _build_object(builder, value)
        for slot, value in fields.items()
        if slot not in scalars and value is not None
    }
    builder.StartObject(max(fields, default=-1) + 1)
    for slot, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for slot, value in scalars.items():
        getattr(builder, f"Prepend{value.dtype.name.capitalize()}Slot")(slot, value.item(), None)
    return builder.EndObject()


def _build_object(builder: flatbuffers.Builder, value: Any) -> int:
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        if value.dtype == np.uint8:
            builder.Prep(_DATA_ALIGNMENT, value.size)
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        tables = [build_table(builder, each) for each in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    return build_table(builder, value)
