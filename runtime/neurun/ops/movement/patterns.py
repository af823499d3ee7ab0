"""Operators whose result at each position depends on the position: fills, ranges, one-hots and diagonals."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from neurun.ir.expr import Expr, load, position, scalar, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import F32, F64, I32, I64, Shape
from neurun.ir.view import View
from neurun.ops.base.common import normalize_axis, require_same_type
from neurun.ops.base.movement import (
    Bounds,
    blank,
    counted,
    element,
    require_integers,
    require_single,
    sizes,
    stored_sizes,
)
from neurun.ops.base.operator import Operator, option, require


class Fill(Operator, name="FILL", code=94, tag=68, inputs=2, main=1):
    shape_input = 0

    def infer(self, node: Node) -> list[Shape]:
        require_same_type(node.inputs[1], node.output)
        require_single(node.inputs[1])
        return [sizes(node.inputs[0])]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.full(node.output.shape, arrays[1].reshape(()), node.output.dtype)

    def lower(self, node: Node) -> Iterable[Primitive]:
        yield assign(node.output, element(node.inputs[1]))

    def input_range(self, node: Node, position: int) -> Bounds:
        return None if position else stored_sizes(node, 0)


class ZerosLike(Operator, name="ZEROS_LIKE", code=93, tag=67, family="ElementwiseUnary"):
    def infer(self, node: Node) -> list[Shape]:
        require_same_type(node.inputs[0], node.output)
        return [node.inputs[0].shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.full(node.output.shape, blank(node.output), node.output.dtype)

    def lower(self, node: Node) -> Iterable[Primitive]:
        yield assign(node.output, scalar(blank(node.output), node.output.dtype))


class Range(Operator, name="RANGE", code=96, tag=73, inputs=3, types=(F32, F64, I32, I64)):
    shape_input = 1

    def infer(self, node: Node) -> list[Shape]:
        require_same_type(*node.inputs, node.output)
        require_single(*node.inputs)
        start, limit, delta = (operand.value.flat[0] for operand in node.inputs)
        require(
            (delta > 0 and start <= limit) or (delta < 0 and start >= limit),
            f"steps of {delta} do not lead from {start} to {limit}",
        )
        if node.output.dtype.kind == "i":
            return [(-((int(start) - int(limit)) // int(delta)),)]
        with np.errstate(all="ignore"):
            steps = (limit - start) / delta
        require(np.isfinite(steps), f"steps of {delta} from {start} to {limit} never end")
        return [(math.ceil(steps),)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        # A running sum, as in LiteRT: start + i * delta would round differently.
        steps = np.full(node.output.shape, arrays[2].flat[0])
        steps[:1] = arrays[0].flat[0]
        return np.cumsum(steps, dtype=steps.dtype)

    def input_range(self, node: Node, position: int) -> Bounds:
        start, limit, delta = (None if each.data is None else each.data.item(0) for each in node.inputs)
        if delta is None:
            delta = -1 if start is not None and limit is not None and start > limit else 1
        length = node.output.size if node.output.size > 1 else 8
        if start is None:
            start = 0 if limit is None else limit - length * delta
        return ([start, start + length * delta, delta][position],) * 2


class OneHot(Operator, name="ONE_HOT", code=85, tag=61, inputs=4, main=2):
    axis: int = option(0, "int32", default=0)

    def _axis(self, node: Node) -> int:
        return normalize_axis(self.axis, node.inputs[0].rank + 1)

    def infer(self, node: Node) -> list[Shape]:
        indices, depth, on, off = node.inputs
        require_integers(indices)
        require_same_type(on, off, node.output)
        require_single(on, off)
        axis, (count,) = self._axis(node), counted(depth, 1)
        require(count >= 0, f"its depth, {count}, is negative")
        return [(*indices.shape[:axis], count, *indices.shape[axis:])]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        indices, depth, on, off = arrays
        hot = np.moveaxis(indices[..., None] == np.arange(depth.item()), -1, self._axis(node))
        return np.where(hot, on.reshape(()), off.reshape(()))

    def lower(self, node: Node) -> Iterable[Primitive]:
        indices, _, on, off = node.inputs
        axis, wide = self._axis(node), I32 if np.can_cast(indices.dtype, I32) else I64
        index = load(View.of(indices).insert_axis(axis)).cast(wide)
        hot = index.equals(position(node.output.shape, axis).cast(wide))
        yield assign(node.output, select(hot, load(element(on)), load(element(off))))

    def input_range(self, node: Node, position: int) -> Bounds:
        depth, axis = node.inputs[1], self._axis(node)
        count = (
            max(sum(node.output.shape[axis : axis + 1]), 1) if depth.data is None else counted(depth, 1)[0]
        )
        return [(0, max(count - 1, 0)), (count, count), None, None][position]


def _above_diagonal(shape: Shape) -> Expr:
    """The column less the row."""
    return position(shape, -1) - position(shape, -2)


def _with_diagonal(matrices: np.ndarray, diagonals: np.ndarray) -> np.ndarray:
    along = np.arange(diagonals.shape[-1])
    matrices[..., along, along] = diagonals
    return matrices


class MatrixDiag(Operator, name="MATRIX_DIAG", code=113, tag=88):
    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require_same_type(source, node.output)
        require(source.rank, f"{source} must not be a scalar")
        return [source.shape + source.shape[-1:]]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return _with_diagonal(np.zeros(node.output.shape, node.output.dtype), arrays[0])

    def lower(self, node: Node) -> Iterable[Primitive]:
        source = node.inputs[0]
        diagonal = load(View.of(source).insert_axis(source.rank - 1))
        yield assign(node.output, select(_above_diagonal(node.output.shape).equals(0), diagonal, 0))


class MatrixSetDiag(Operator, name="MATRIX_SET_DIAG", code=115, tag=90, inputs=2):
    def infer(self, node: Node) -> list[Shape]:
        source, diagonals = node.inputs
        require_same_type(source, diagonals, node.output)
        require(
            source.rank >= 2 and diagonals.shape == (*source.shape[:-2], min(source.shape[-2:])),
            f"{diagonals} is not the diagonal of {source}",
        )
        return [source.shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return _with_diagonal(arrays[0].copy(), arrays[1])

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, diagonals = node.inputs
        rows, columns = source.shape[-2:]
        diagonal = load(View.of(diagonals).insert_axis(source.rank - (1 if rows <= columns else 2)))
        yield assign(node.output, select(_above_diagonal(source.shape).equals(0), diagonal, load(source)))


class MatrixBandPart(Operator, name="MatrixBandPart", inputs=3):
    """Keeps this many diagonals below and above the main one; a negative count keeps that whole side."""

    def infer(self, node: Node) -> list[Shape]:
        source, below, above = node.inputs
        require_same_type(source, node.output)
        require_integers(below, above)
        require_single(below, above)
        require(source.rank >= 2, f"{source} must hold matrices")
        return [source.shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        source, below, above = arrays[0], arrays[1].item(), arrays[2].item()
        rows, columns = np.indices(source.shape[-2:], sparse=True)
        kept = ((below < 0) | (rows - columns <= below)) & ((above < 0) | (columns - rows <= above))
        return np.where(kept, source, np.zeros((), source.dtype))

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, *counts = node.inputs
        below, above = (load(element(each)).cast(I64) for each in counts)
        distance = _above_diagonal(source.shape).cast(I64)
        kept = ((below < 0) | (-distance <= below)) & ((above < 0) | (distance <= above))
        yield assign(node.output, select(kept, load(source), scalar(0, source.dtype)))

    def input_range(self, node: Node, position: int) -> Bounds:
        return (-1, node.inputs[0].shape[position - 3]) if position else None
