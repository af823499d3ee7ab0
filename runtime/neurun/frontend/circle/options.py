"""An operator's options, read and written through the slots that it declares."""

from __future__ import annotations

from typing import Any

import numpy as np

from neurun.frontend.circle.flat import Fields, Table
from neurun.ops.base.operator import OperandError, Operator, Option

_FLEXBUFFER_ACCESSORS = {"b": "AsBool", "i": "AsInt", "u": "AsInt", "f": "AsFloat", "U": "AsString"}


def _member(name: str, option: Option, value: int) -> Any:
    assert not isinstance(option.kind, str)
    try:
        return option.kind(value)
    except ValueError:
        raise OperandError(f"its option {name} has the unknown value {value}") from None


def read_builtin(kind: type[Operator], table: Table | None) -> Operator:
    values: dict[str, Any] = {}
    for name, option in kind.options.items():
        if table is None or option.slot is None or not table.has(option.slot):
            continue
        if not isinstance(option.kind, str):
            values[name] = _member(name, option, table.scalar(option.slot, "int8"))
        elif option.kind == "str":
            values[name] = table.text(option.slot)
        elif option.kind.endswith("[]"):
            values[name] = tuple(table.array(option.slot, option.kind[:-2]).tolist())
        else:
            values[name] = table.scalar(option.slot, option.kind)
    return kind(**values)


def builtin_fields(op: Operator) -> Fields:
    fields: dict[int, Any] = {}
    for name, (slot, kind, _) in op.options.items():
        if slot is None or (value := getattr(op, name)) is None:
            continue
        if not isinstance(kind, str):
            fields[slot] = np.int8(value)
        elif kind.endswith("[]"):
            fields[slot] = np.array(value, kind[:-2])
        else:
            fields[slot] = value if kind == "str" else np.dtype(kind).type(value)
    return fields


def read_custom(kind: type[Operator], raw: bytes) -> Operator:
    """Options are a FlexBuffers map, unless the operator takes their bytes in `raw_options`."""
    if hasattr(kind, "raw_options"):
        op: Any = kind()
        op.raw_options = raw
        return op
    if not raw or not kind.options:
        return kind()
    from flatbuffers import flexbuffers

    values = {}
    try:
        entries = flexbuffers.GetRoot(raw).AsMap
        for name, option in kind.options.items():
            try:
                entry = entries[name]
            except KeyError:
                continue
            if isinstance(option.kind, str):
                values[name] = getattr(entry, _FLEXBUFFER_ACCESSORS[np.dtype(option.kind).kind])
            else:
                values[name] = _member(name, option, entry.AsInt)
    except OperandError:
        raise
    except Exception as error:  # The library checks nothing, so damage surfaces as any exception.
        raise OperandError(f"its options are not a FlexBuffers map ({error})") from None
    return kind(**values)


def custom_bytes(op: Operator) -> bytes:
    if hasattr(op, "raw_options"):
        return op.raw_options
    from flatbuffers import flexbuffers

    values = {name: getattr(op, name) for name in op.options}
    return bytes(flexbuffers.Dumps({name: value for name, value in values.items() if value is not None}))
