"""Operators that write or combine values at indices. Those that collide are taken in order."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from neurun.ir.expr import Expr, checked, load, maximum, scalar
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign, scatter
from neurun.ir.tensor import BOOL, I32, I64, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import NUMBERS, require_rank, require_same_type
from neurun.ops.base.movement import (
    UFUNCS,
    Bounds,
    combined_into,
    counted,
    element,
    index_from,
    require_inside,
    require_integers,
    require_single,
    sizes,
    stored_sizes,
)
from neurun.ops.base.operator import Operator, option, require


def _coordinate_range(node: Node, shape_input: int, depth: int) -> Bounds:
    """For indices into the shape that another input spells."""
    spelled = node.inputs[shape_input]
    if spelled.data is None and node.output.rank != spelled.size:
        return 0, 0
    shape = node.output.shape if spelled.data is None else sizes(spelled)
    return 0, np.squeeze(np.array(shape[:depth], int) - 1)


def _distance(node: Node, indices: Tensor, count: int, depth: int) -> Expr:
    """In the output, of each of `count` slices that `depth` coordinates name, over (count, slice)."""
    coordinates, distance = View.of(indices, (count, depth, 1)), scalar(0, I32)
    for axis, (extent, stride) in enumerate(View.of(node.output).axes[:depth]):
        distance = index_from(coordinates.at(1, axis), extent, node) * stride + distance
    return distance


def _combining(
    node: Node,
    start: Any,
    updates: Tensor,
    count: int,
    distance: Expr,
    combine: str,
    wanted: Expr | bool = True,
) -> list[Primitive]:
    """Fills the output, and then combines each of `count` equal slices of the updates into it."""
    fill = assign(node.output, scalar(start, node.output.dtype))
    if not updates.size:
        return [fill]
    slices = View.of(updates, (count, updates.size // count))
    target = View.of(node.output).with_axes([(count, 0), (slices.shape[1], 1)])
    return [
        fill,
        scatter(target, distance, combined_into(target, distance, combine, load(slices)), 1, wanted),
    ]


class ScatterNd(Operator, name="SCATTER_ND", code=122, tag=97, inputs=3, main=1, types=(*NUMBERS, BOOL)):
    def infer(self, node: Node) -> list[Shape]:
        indices, updates, spelled = node.inputs
        require_integers(indices)
        require_same_type(updates, node.output)
        require(indices.rank and indices.shape[-1] <= spelled.size, f"{indices} cannot index {spelled}")
        shape = sizes(spelled)
        require(
            updates.shape == indices.shape[:-1] + shape[indices.shape[-1] :],
            f"{updates} does not fit {indices} and the shape {list(shape)}",
        )
        return [shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        indices, updates, _ = arrays
        require_inside(indices, node.output.shape[: indices.shape[-1]])
        # The leading axis lets indices with no coordinates at all address the whole tensor.
        result = np.zeros((1, *node.output.shape), updates.dtype)
        np.add.at(result, (np.zeros(indices.shape[:-1], int), *np.moveaxis(indices, -1, 0)), updates)
        return result[0, ...]

    def lower(self, node: Node) -> Iterable[Primitive]:
        indices, updates, _ = node.inputs
        count = math.prod(indices.shape[:-1])
        return _combining(node, 0, updates, count, _distance(node, indices, count, indices.shape[-1]), "add")

    def input_range(self, node: Node, position: int) -> Bounds:
        if position == 0:
            return _coordinate_range(node, 2, node.inputs[0].shape[-1])
        return stored_sizes(node, 2) if position == 2 else None


class SparseToDense(Operator, name="SPARSE_TO_DENSE", code=68, tag=50, inputs=4, main=2):
    validate_indices: bool = option(0, "bool", default=False)

    def infer(self, node: Node) -> list[Shape]:
        indices, spelled, values, default = node.inputs
        require_integers(indices)
        require_rank(indices, 0, 1, 2)
        require_same_type(values, default, node.output)
        count, depth = indices.shape if indices.rank == 2 else (indices.size, 1)
        require(depth == spelled.size > 0, f"{indices} must have a coordinate for each entry of {spelled}")
        require(values.shape in ((), (count,)), f"{values} must have one value, or one for each index")
        require_single(default)
        return [sizes(spelled)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        indices, _, values, default = arrays
        coordinates = indices.reshape(-1, node.output.rank)
        require_inside(coordinates, node.output.shape)
        result = np.full(node.output.shape, default.reshape(()), values.dtype)
        result[tuple(coordinates.T)] = values
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        indices, _, values, default = node.inputs
        count = indices.size // node.output.rank
        yield assign(node.output, element(default))
        target = View.of(node.output).with_axes([(count, 0), (1, 0)])
        distance = _distance(node, indices, count, node.output.rank)
        yield scatter(target, distance, load(View.of(values, (values.size, 1))), 1)

    def input_range(self, node: Node, position: int) -> Bounds:
        if position == 0:
            return _coordinate_range(node, 1, node.inputs[1].size)
        return stored_sizes(node, 1) if position == 1 else None


class SegmentSum(Operator, name="SEGMENT_SUM", code=125, tag=100, inputs=2, types=NUMBERS):
    def infer(self, node: Node) -> list[Shape]:
        data, ids = node.inputs
        require_same_type(data, node.output)
        require_integers(ids)
        require(
            ids.rank == 1 and ids.shape == data.shape[:1], f"{ids} must have an id for each row of {data}"
        )
        values = ids.value
        require((values[:1] >= 0).all() and (values[1:] >= values[:-1]).all(), "its ids must rise from 0")
        return [(int(values[-1]) + 1 if ids.size else 0, *data.shape[1:])]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        data, ids = arrays
        result = np.zeros(node.output.shape, data.dtype)
        np.add.at(result, ids, data)
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        data, ids = node.inputs
        return _combining(node, 0, data, ids.size, _distance(node, ids, ids.size, 1), "add")

    def input_range(self, node: Node, position: int) -> Bounds:
        rows = node.inputs[1].size
        segments = min(sum(node.output.shape[:1]), rows)
        return (np.arange(rows) * segments // max(rows, 1),) * 2 if position else None


class UnsortedSegment(Operator, inputs=3, types=NUMBERS):
    """Rows with a negative id are dropped."""

    combine: ClassVar[str]

    def _start(self, dtype: np.dtype) -> Any:
        limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        return {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[self.combine]

    def infer(self, node: Node) -> list[Shape]:
        data, ids, segments = node.inputs
        require_same_type(data, node.output)
        require_integers(ids)
        require(data.shape[: ids.rank] == ids.shape, f"the shape of {ids} must begin that of {data}")
        (count,) = counted(segments, 1)
        require(count >= 0, "the number of segments is negative")
        return [(count, *data.shape[ids.rank :])]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        data, ids, _ = arrays
        kept = ids >= 0
        require_inside(ids[kept], node.output.shape[0])
        result = np.full(node.output.shape, self._start(data.dtype), data.dtype)
        UFUNCS[self.combine].at(result, ids[kept], data[kept])
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        data, ids, _ = node.inputs
        segments, stride = View.of(node.output).axes[0]
        named = load(View.of(ids, (ids.size, 1))).cast(I64)
        distance = checked(maximum(named, 0), segments, node.index).cast(I32) * stride
        return _combining(node, self._start(data.dtype), data, ids.size, distance, self.combine, named >= 0)

    def input_range(self, node: Node, position: int) -> Bounds:
        segments = node.inputs[2]
        count = max(sum(node.output.shape[:1]), 1) if segments.data is None else counted(segments, 1)[0]
        return [None, (0, count - 1), (count, count)][position]


class UnsortedSegmentProd(UnsortedSegment, name="UNSORTED_SEGMENT_PROD", code=153, tag=118):
    combine = "mul"


class UnsortedSegmentMax(UnsortedSegment, name="UNSORTED_SEGMENT_MAX", code=154, tag=119):
    combine = "max"


class UnsortedSegmentSum(UnsortedSegment, name="UNSORTED_SEGMENT_SUM", code=155, tag=121):
    combine = "add"


class UnsortedSegmentMin(UnsortedSegment, name="UNSORTED_SEGMENT_MIN", code=157, tag=120):
    combine = "min"
