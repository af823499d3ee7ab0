"""Tells when two primitives can share one compiled kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from neurun.ir.primitives import Primitive
from neurun.ir.tensor import Tensor
from neurun.ir.view import POSITIONS, View

Start = Callable[[View], int]
"""Where the pointer that a view is reached through points: by default, at the view's own offset."""


def _own_offset(view: View) -> int:
    return view.offset


def arguments(primitive: Primitive, start: Start = _own_offset) -> list[tuple[Tensor, int]]:
    """The distinct (tensor, offset) at which its views start: the pointers that its kernel takes."""
    return list(dict.fromkeys((view.tensor, start(view)) for view in primitive.reads() + primitive.writes()))


def signature(primitive: Primitive, start: Start = _own_offset) -> Hashable:
    """Equal for primitives that differ only in their `arguments`."""
    slots = {argument: slot for slot, argument in enumerate(arguments(primitive, start))}

    def describe(value: object) -> Hashable:
        if not isinstance(value, View):
            return repr(value)
        if value.tensor is POSITIONS:
            return value.offset, value.shape, value.strides
        slot = slots[value.tensor, start(value)]
        return slot, value.offset - start(value), value.dtype.char, value.shape, value.strides

    numbers = {expr: number for number, expr in enumerate(primitive.expressions())}
    numbered = numbers.__getitem__
    nodes = [
        (expr.op, expr.dtype.char, expr.value is None or describe(expr.value), *map(numbered, expr.args))
        for expr in numbers
    ]
    stores = [(describe(view), numbers[value]) for view, value in primitive.stores]
    fields = [
        describe(value) for name, value in primitive.fields.items() if name not in ("stores", "operators")
    ]
    return type(primitive).__name__, *fields, *nodes, *stores
