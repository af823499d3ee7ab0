"""Operators that read a table at indices."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np

from neurun.ir.expr import Expr, load, lookup, scalar
from neurun.ir.graph import Node
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import F16, F32, I8, I32, STRING, U8, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import (
    FLOATS,
    check_quantization,
    is_quantized,
    normalize_axis,
    quantization_of,
    require_rank,
    require_same_type,
)
from neurun.ops.base.movement import Bounds, index_from, require_inside, require_integers, sizes
from neurun.ops.base.operator import NoLoweringError, Operator, option, require


def _dequantization(table: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The scales and zero points, with the table's rank. A scale for a block is not yet repeated."""
    quantization = quantization_of(table)
    if quantization.block:
        return quantization.scales, quantization.zero_points
    return quantization.spread(table.rank)


class Gathering(Operator, inputs=2):
    """Takes slices of the main operand. A float result of a quantised or float16 table is converted."""

    def axes(self, node: Node) -> tuple[int, int]:
        """The table's indexed axis, and how many leading axes it shares with the indices."""
        return 0, 0

    def _operands(self, node: Node) -> tuple[Tensor, Tensor]:
        return node.inputs[self.main], node.inputs[1 - self.main]

    def infer(self, node: Node) -> list[Shape]:
        table, indices = self._operands(node)
        require_integers(indices)
        require(table.rank, f"{table} must not be a scalar")
        if node.output.dtype not in FLOATS or not (is_quantized(table) or table.dtype == F16):
            require_same_type(table, node.output)
        check_quantization(table)
        axis, shared = self.axes(node)
        require(
            shared <= axis and table.shape[:shared] == indices.shape[:shared] and shared <= indices.rank,
            f"{table} and {indices} do not share {shared} axes before axis {axis}",
        )
        return [table.shape[:axis] + indices.shape[shared:] + table.shape[axis + 1 :]]

    def _is_signed_in_disguise(self, table: Tensor) -> bool:
        """Old converters label symmetric int8 weights as uint8."""
        return table.dtype == U8 and not table.storage and not quantization_of(table).zero_points.any()

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        table, indices = node.inputs[self.main], arrays[1 - self.main]
        axis, shared = self.axes(node)
        require_inside(indices, table.shape[axis])

        def taken(values: np.ndarray) -> np.ndarray:
            batches = np.indices(indices.shape, sparse=True)[:shared]
            picked = np.moveaxis(values, axis, shared)[(*batches, indices, ...)]
            between = range(indices.ndim, indices.ndim + axis - shared)
            return np.moveaxis(picked, between, range(shared, axis))

        values = taken(arrays[self.main])
        if node.output.dtype == table.dtype or not is_quantized(table):
            return values.astype(node.output.dtype, copy=False)
        block = quantization_of(table).block or 1

        def taken_parameter(each: np.ndarray) -> np.ndarray:
            if axis == table.rank - 1:
                return taken(np.broadcast_to(each.repeat(block, -1), table.shape))
            return taken(np.broadcast_to(each, (*table.shape[:-1], each.shape[-1]))).repeat(block, -1)

        scales, zero_points = map(taken_parameter, _dequantization(table))
        values = values.view(I8) if self._is_signed_in_disguise(table) else values
        return ((values - zero_points).astype(F32) * scales).astype(node.output.dtype)

    def lower(self, node: Node) -> Iterable[Primitive]:
        table, indices = self._operands(node)
        axis, shared = self.axes(node)
        source, target = View.of(table), View.of(node.output)
        dequantizes = node.output.dtype != table.dtype and is_quantized(table)
        block = quantization_of(table).block if dequantizes else 0
        if block:
            if axis == table.rank - 1:
                raise NoLoweringError("it indexes inside quantisation blocks")
            source, target = (view.split(-1, (view.shape[-1] // block, block)) for view in (source, target))
        spread = indices.shape[:shared] + (1,) * (axis - shared) + indices.shape[shared:]
        spread += (1,) * (len(target.shape) - len(spread))
        index = index_from(View.of(indices, spread), table.shape[axis], node)

        def taken(view: View) -> Expr:
            axes = view.broadcast_to(source.shape).axes
            stride = axes[axis][1]
            axes[axis : axis + 1] = [(extent, 0) for extent in indices.shape[shared:]]
            if index.op is Op.CONST:
                return load(view.with_axes(axes, int(index.value) * stride))
            return lookup(view.with_axes(axes), index * stride)

        def taken_parameter(values: np.ndarray, dtype: np.dtype) -> Expr:
            if values.min() == values.max():
                return scalar(values.flat[0], dtype)
            return taken(View.of(Tensor.constant(np.asarray(values[..., None] if block else values, dtype))))

        value = taken(source)
        if dequantizes:
            scales, zero_points = _dequantization(table)
            value = value.cast(I8) if self._is_signed_in_disguise(table) else value
            value = (value.cast(I32) - taken_parameter(zero_points, I32)).cast(F32) * taken_parameter(
                scales, F32
            )
        yield assign(target, value.cast(node.output.dtype))

    def input_range(self, node: Node, position: int) -> Bounds:
        return None if position == self.main else (0, node.inputs[self.main].shape[self.axes(node)[0]] - 1)


class Gather(Gathering, name="GATHER", code=36, tag=23, copies=(0,), scale_rule="kept"):
    axis: int = option(0, "int32", default=0)
    batch_dims: int = option(1, "int32", default=0)

    def axes(self, node: Node) -> tuple[int, int]:
        table, indices = node.inputs
        shared = self.batch_dims if self.batch_dims >= 0 else normalize_axis(self.batch_dims, indices.rank)
        return normalize_axis(self.axis, table.rank), shared


class EmbeddingLookup(Gathering, name="EMBEDDING_LOOKUP", code=7, main=1):
    pass


class GatherNd(Operator, name="GATHER_ND", code=107, tag=83, inputs=2, copies=(0,), scale_rule="kept"):
    def infer(self, node: Node) -> list[Shape]:
        table, indices = node.inputs
        require_same_type(table, node.output)
        require_integers(indices)
        require(indices.rank and indices.shape[-1] <= table.rank, f"{indices} cannot index {table}")
        return [indices.shape[:-1] + table.shape[indices.shape[-1] :]]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        table, indices = arrays
        require_inside(indices, table.shape[: indices.shape[-1]])
        return np.broadcast_to(table[(*np.moveaxis(indices, -1, 0), ...)], node.output.shape)

    def lower(self, node: Node) -> Iterable[Primitive]:
        table, indices = node.inputs
        whole, depth = View.of(table), indices.shape[-1]
        coordinates = View.of(indices, indices.shape + (1,) * (table.rank - depth))
        distance = scalar(0, I32)
        for axis, (extent, stride) in enumerate(whole.axes[:depth]):
            distance = index_from(coordinates.at(indices.rank - 1, axis), extent, node) * stride + distance
        yield assign(node.output, lookup(whole.with_axes(whole.axes[depth:]), distance))

    def input_range(self, node: Node, position: int) -> Bounds:
        table, indices = node.inputs
        return (0, np.array(table.shape[: indices.shape[-1]], int) - 1) if position else None


class HashtableLookup(Operator, name="HASHTABLE_LOOKUP", code=10, inputs=3, outputs=2, main=2):
    """Gives the row of each key that is found, zeros for the rest, and which were found."""

    def infer(self, node: Node) -> list[Shape]:
        wanted, keys, rows = node.inputs
        require_integers(wanted, keys, node.outputs[1])
        require_rank(wanted, 1)
        require_same_type(rows, node.output)
        require(keys.rank == 1 and rows.shape[:1] == keys.shape, f"{rows} must have a row for each of {keys}")
        return [wanted.shape + rows.shape[1:], wanted.shape]

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        wanted, keys, rows = arrays
        hits, order = np.isin(wanted, keys), np.argsort(keys, kind="stable")
        result = np.full(node.output.shape, b"" if rows.dtype == STRING else 0, rows.dtype)
        result[hits] = rows[order[np.searchsorted(keys, wanted[hits], sorter=order)]]
        return [result, hits.astype(node.outputs[1].dtype)]


class Combiner(IntEnum):
    SUM = 0
    MEAN = 1
    SQRTN = 2


class EmbeddingLookupSparse(
    Operator, name="EMBEDDING_LOOKUP_SPARSE", code=33, tag=20, inputs=5, main=4, types=(F32,)
):
    """Combines weighted rows of a table along the last axis of a sparse tensor of ids."""

    combiner: Combiner = option(0, Combiner, default=Combiner.SUM)

    def infer(self, node: Node) -> list[Shape]:
        ids, indices, dense_shape, weights, table = node.inputs
        require_integers(ids, indices)
        require_same_type(table, weights, node.output)
        require(
            ids.rank == 1 and weights.shape == ids.shape and indices.shape == (ids.size, dense_shape.size),
            f"{ids}, {indices}, {dense_shape} and {weights} do not describe one sparse tensor",
        )
        require(table.rank > 1 and dense_shape.size, f"{table} or {dense_shape} has too few axes")
        return [sizes(dense_shape)[:-1] + table.shape[1:]]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        ids, indices, dense_shape, weights, table = arrays
        bags = tuple(dense_shape.reshape(-1)[:-1].tolist())
        require_inside(ids, len(table))
        require_inside(indices[:, :-1], bags)
        weights = weights.reshape(-1, *(1,) * (table.ndim - 1))

        def summed(values: np.ndarray) -> np.ndarray:
            total = np.zeros((1, *bags, *values.shape[1:]), F32)
            np.add.at(total, (np.zeros_like(ids), *indices.T[:-1]), values)
            return total[0]

        result = summed(table[ids] * weights)
        if self.combiner == Combiner.SUM:
            return result
        divisor = summed(weights) if self.combiner == Combiner.MEAN else np.sqrt(summed(weights * weights))
        return np.divide(result, divisor, out=result, where=summed(np.ones_like(weights)) > 0)

    def input_range(self, node: Node, position: int) -> Bounds:
        return [(0, node.inputs[4].shape[0] - 1), (0, 0), (1, 4), None, None][position]
