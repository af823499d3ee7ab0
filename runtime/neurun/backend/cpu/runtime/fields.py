"""Reads and writes the fields of a struct by name, in generated code."""

from __future__ import annotations

from typing import Any

from neurun.backend.cpu.llvm.values import Index, Pointer
from neurun.backend.cpu.runtime.structs import Apart, Array, Struct, To, dtype_of
from neurun.ir.tensor import U8


class Fields:
    """Points to a struct. An attribute loads a field: a `Value`, a `Pointer`, or more `Fields`."""

    def __init__(self, struct: Struct, pointer: Pointer) -> None:
        self._struct = struct
        self._width = pointer.function.index.itemsize
        self.pointer = pointer.of(U8)

    def __getattr__(self, name: str) -> Any:
        kind = self._struct.fields[name]
        match kind.kind if isinstance(kind, Apart) else kind:
            case To(inner):
                return self._typed(self.place(name).load_pointer(), inner)
            case Array(inner, _):
                return self._typed(self.place(name), inner)
        return self.place(name).load()

    def _typed(self, pointer: Pointer, kind: Any) -> Pointer | Fields:
        return Fields(kind, pointer) if isinstance(kind, Struct) else pointer.of(dtype_of(kind, self._width))

    def place(self, name: str) -> Pointer:
        fields: Any = self._struct.dtype(self._width).fields
        dtype, offset = fields[name]
        return self.pointer.at(offset).of(dtype)

    def at(self, distance: Index) -> Fields:
        return Fields(self._struct, self.pointer.at(distance * self._struct.dtype(self._width).itemsize))

    def set(self, **values: Index | Pointer) -> None:
        for name, value in values.items():
            place = self.place(name)
            if isinstance(value, Pointer):
                place.store_pointer(value)
            else:
                place.store(place.function.constant(value, place.dtype) if isinstance(value, int) else value)
