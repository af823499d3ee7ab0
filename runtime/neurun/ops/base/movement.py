"""What the operators that move elements, and those that index them, have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neurun.ir.expr import Expr, checked, load, lookup, maximum, minimum, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import BOOL, I32, I64, STRING, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import integers, require_same_type
from neurun.ops.base.operator import OperandError, Operator, require

Bounds = tuple[Any, Any] | None
"""What `input_range` gives: integers, or arrays that broadcast to the input."""

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
"""The ways in which a scatter combines an update with what is there."""


class Rearrangement(Operator, copies=(0,)):
    """Its one output holds elements of its main operand, at places that depend only on shapes."""

    def output_shape(self, node: Node) -> Iterable[int]:
        raise NotImplementedError

    def source(self, node: Node) -> View:
        """The operand's elements, in the output's row-major order."""
        raise NotImplementedError

    def infer(self, node: Node) -> list[Shape]:
        require_same_type(node.inputs[self.main], node.output)
        return [tuple(self.output_shape(node))]

    def lower(self, node: Node) -> Iterable[Primitive]:
        source = self.source(node)
        yield assign(View.of(node.output, source.shape), source)


def require_integers(*tensors: Tensor) -> None:
    for tensor in tensors:
        require(tensor.dtype.kind in "iu", f"{tensor} must hold integers")


def require_single(*tensors: Tensor) -> None:
    for tensor in tensors:
        require(tensor.size == 1, f"{tensor} must be one value")


def counted(tensor: Tensor, count: int) -> list[int]:
    """The values of an operand that must hold this many integers."""
    require(tensor.size == count, f"{tensor} must have {count} element{'' if count == 1 else 's'}")
    return integers(tensor)


def sizes(tensor: Tensor) -> Shape:
    """The shape that an operand spells out."""
    require(tensor.rank <= 1, f"{tensor} must be a list of sizes")
    values = integers(tensor)
    require(min(values, default=0) >= 0, f"the sizes {values} must not be negative")
    return tuple(values)


def require_inside(indices: np.ndarray, limit: int | Sequence[int]) -> None:
    """NumPy would wrap a negative index; LiteRT refuses it. Several limits apply along the last axis."""
    limits = np.broadcast_to(np.asarray(limit, I64), indices.shape)
    outside = (indices < 0) | (indices >= limits)
    if outside.any():
        raise OperandError(f"index {indices[outside].flat[0]} is outside 0 to {limits[outside].flat[0] - 1}")


def index_from(view: View, limit: int, node: Node) -> Expr:
    """An int32 in [0, limit). Indices from data are checked by the kernel, and constant ones here."""
    if view.tensor.data is not None:
        known = view.array()
        if known.size and known.min() >= 0 and known.max() < limit:
            return load(view).cast(I32)
    wide = I32 if np.can_cast(view.dtype, I32) else I64
    return checked(load(view).cast(wide), limit, node.index).cast(I32)


def combined_into(target: View, distance: Expr, combine: str, update: Expr) -> Expr:
    """What a scatter stores. As in NumPy, NaN wins in a maximum or a minimum, and bools add by OR."""
    if combine == "replace":
        return update
    old = lookup(target, distance)
    if combine in ("and", "or") or update.dtype == BOOL:
        return old & update if combine in ("and", "mul", "min") else old | update
    if combine in ("add", "mul"):
        return old + update if combine == "add" else old * update
    extreme = maximum(old, update) if combine == "max" else minimum(old, update)
    return select(update.equals(update), extreme, update) if update.dtype.kind == "f" else extreme


def element(tensor: Tensor, position: int = 0) -> View:
    return View(tensor, (), (), position)


def blank(tensor: Tensor) -> Any:
    """What stands for zero in a tensor."""
    if tensor.dtype == STRING:
        return b""
    zero = tensor.quantization.zero_point if tensor.quantization else 0
    return np.array(zero).astype(tensor.dtype)[()]


def exactly(values: ArrayLike, operand: Tensor) -> Bounds:
    """The range that holds an input to these values."""
    array = np.asarray(values, I64)
    return (array.reshape(operand.shape),) * 2 if array.size == operand.size else (1, 1)


def stored_sizes(node: Node, position: int) -> Bounds:
    """For an input that spells the output's shape: the shape in the file, which later operators expect."""
    return exactly(node.output.shape, node.inputs[position])


def stored_like(node: Node) -> Shape:
    """The output's shape in the file if it has the main operand's rank, or else the operand's own."""
    operand = node.inputs[node.op.main]
    return node.output.shape if node.output.rank == operand.rank else operand.shape
