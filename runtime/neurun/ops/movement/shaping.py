"""Operators that read a shape, or give the same elements another shape, order or multiplicity."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from neurun.ir.expr import load
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import I32, I64, Shape
from neurun.ir.view import View
from neurun.ops.base.common import (
    NUMBERS,
    broadcast_shape,
    integers,
    normalize_axis,
    require_rank,
    require_same_type,
)
from neurun.ops.base.movement import (
    Bounds,
    Rearrangement,
    counted,
    exactly,
    require_integers,
    sizes,
    stored_like,
    stored_sizes,
)
from neurun.ops.base.operator import NoLoweringError, Operator, option, require


class Reshaping(Rearrangement, keeps_order=True):
    def source(self, node: Node) -> View:
        return View.of(node.inputs[0], node.output.shape)

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return arrays[0].reshape(node.output.shape)


class Reshape(Reshaping, name="RESHAPE", code=22, tag=17, inputs=(1, 2), optional=(1,), scale_rule="kept"):
    shape_input = 1
    new_shape: tuple[int, ...] | None = option(0, "int32[]", default=None)

    def requested(self, node: Node) -> list[int]:
        operand = node.optional(1)
        if operand and operand.rank == 1 and operand.dtype == I32:
            return integers(operand)
        if self.new_shape is not None:
            # Old converters spell a scalar's shape as [0].
            return [] if self.new_shape == (0,) and node.inputs[0].size else list(self.new_shape)
        return integers(operand) if operand and operand.dtype.kind == "i" else list(node.output.shape)

    def output_shape(self, node: Node) -> Iterable[int]:
        source, requested = node.inputs[0], self.requested(node)
        shape = list(requested)
        if -1 in shape:
            known = [size for size in shape if size != -1]
            # Beside another empty axis, the free one is found from the axes that are not empty.
            total = math.prod(filter(None, source.shape)) if 0 in known else source.size
            shape[shape.index(-1)] = total // math.prod(filter(None, known))
        require(
            min(shape, default=0) >= 0 and math.prod(shape) == source.size,
            f"{source} cannot take the shape {requested}",
        )
        return shape

    def input_range(self, node: Node, position: int) -> Bounds:
        if position == 0:
            return None
        source, operand = node.inputs
        if (node.output.rank, node.output.size) == (operand.size, source.size):
            return stored_sizes(node, 1)
        return exactly([source.size] + [1] * (operand.size - 1), operand)


class Squeeze(Reshaping, name="SQUEEZE", code=43, tag=30, scale_rule="kept"):
    squeeze_dims: tuple[int, ...] = option(0, "int32[]", default=())

    def output_shape(self, node: Node) -> Iterable[int]:
        shape = node.inputs[0].shape
        axes = {normalize_axis(axis, len(shape)) for axis in self.squeeze_dims}
        require(all(shape[axis] == 1 for axis in axes), f"axes {sorted(axes)} of {list(shape)} are not all 1")
        return [size for axis, size in enumerate(shape) if size != 1 or (axes and axis not in axes)]


class ExpandDims(Reshaping, name="EXPAND_DIMS", code=70, tag=52, inputs=2, scale_rule="kept"):
    def output_shape(self, node: Node) -> Iterable[int]:
        shape = node.inputs[0].shape
        axis = normalize_axis(counted(node.inputs[1], 1)[0], len(shape) + 1)
        return (*shape[:axis], 1, *shape[axis:])

    def input_range(self, node: Node, position: int) -> Bounds:
        shape = node.inputs[0].shape
        fitting = (a for a in range(len(shape) + 1) if (*shape[:a], 1, *shape[a:]) == node.output.shape)
        return (next(fitting, 0),) * 2 if position else None


class Densify(Reshaping, name="DENSIFY", code=124, tag=99):
    """A copy: the reader has made the constant dense already."""

    def output_shape(self, node: Node) -> Iterable[int]:
        return node.inputs[0].shape


class Transpose(Rearrangement, name="TRANSPOSE", code=39, tag=26, inputs=2, scale_rule="kept"):
    def order(self, node: Node) -> list[int]:
        source, operand = node.inputs
        if not operand.size:
            return list(reversed(range(source.rank)))
        order = [normalize_axis(axis, source.rank) for axis in counted(operand, source.rank)]
        require(len(set(order)) == source.rank, f"{order} is not an order of the axes")
        return order

    def output_shape(self, node: Node) -> Iterable[int]:
        return [node.inputs[0].shape[axis] for axis in self.order(node)]

    def source(self, node: Node) -> View:
        return View.of(node.inputs[0]).transpose(self.order(node))

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return arrays[0].transpose(self.order(node))

    def input_range(self, node: Node, position: int) -> Bounds:
        by_size = np.argsort(node.inputs[0].shape, kind="stable")
        ranks = np.argsort(np.argsort(stored_like(node), kind="stable"))
        return exactly(by_size[ranks], node.inputs[1]) if position else None


class Reverse(Rearrangement, name="REVERSE_V2", code=105, tag=81, inputs=2, scale_rule="kept"):
    def _axes(self, node: Node) -> tuple[int, ...]:
        axes = tuple(normalize_axis(axis, node.inputs[0].rank) for axis in integers(node.inputs[1]))
        require(len(set(axes)) == len(axes), f"the axes {list(axes)} repeat")
        return axes

    def output_shape(self, node: Node) -> Iterable[int]:
        require_integers(node.inputs[1])
        if node.inputs[1].data is not None:
            self._axes(node)
        return node.inputs[0].shape

    def source(self, node: Node) -> View:
        view = View.of(node.inputs[0])
        for axis in self._axes(node):
            view = view.along(axis, slice(None, None, -1))
        return view

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        source, axes = arrays
        return np.flip(source, tuple({normalize_axis(axis, source.ndim) for axis in axes.flat}))

    def input_range(self, node: Node, position: int) -> Bounds:
        return exactly(range(node.inputs[1].size), node.inputs[1]) if position else None


class Broadcasting(Rearrangement, inputs=2):
    shape_input = 1

    def output_shape(self, node: Node) -> Iterable[int]:
        source, shape = node.inputs[0], sizes(node.inputs[1])
        require(
            broadcast_shape(source.shape, shape) == shape, f"{source} does not broadcast to {list(shape)}"
        )
        return shape

    def source(self, node: Node) -> View:
        return View.of(node.inputs[0]).broadcast_to(node.output.shape)

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.broadcast_to(arrays[0], node.output.shape)

    def input_range(self, node: Node, position: int) -> Bounds:
        source, operand = node.inputs
        if position == 0:
            return None
        stored = node.output.shape if node.output.rank == operand.size else (1,) * operand.size
        padded = (1,) * (operand.size - source.rank) + source.shape
        return exactly(
            [own if own != 1 else size for own, size in zip(padded, stored, strict=False)], operand
        )


class BroadcastTo(Broadcasting, name="BROADCAST_TO", code=130, tag=104, scale_rule="kept"):
    version = 2  # LiteRT has no version 1.


class CustomBroadcastTo(Broadcasting, name="BroadcastTo", keys=("BROADCAST_TO",)):
    pass


class Tile(Rearrangement, name="TILE", code=69, tag=51, inputs=2, scale_rule="kept"):
    shape_input = 1

    def output_shape(self, node: Node) -> Iterable[int]:
        source, operand = node.inputs
        counted(operand, source.rank)
        return [size * times for size, times in zip(source.shape, sizes(operand), strict=True)]

    def source(self, node: Node) -> View:
        view = View.of(node.inputs[0])
        for axis, times in reversed(list(enumerate(integers(node.inputs[1])))):
            view = view.insert_axis(axis, times) if times != 1 else view
        return view

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.tile(*arrays)

    def input_range(self, node: Node, position: int) -> Bounds:
        pairs = zip(stored_like(node), node.inputs[0].shape, strict=True)
        return (
            exactly([max(new // max(old, 1), 1) for new, old in pairs], node.inputs[1]) if position else None
        )


class Bitcast(Operator, name="BITCAST", code=159, tag=124, types=NUMBERS):
    def infer(self, node: Node) -> list[Shape]:
        source, target = node.inputs[0], node.output.dtype
        require(target in NUMBERS, f"it cannot make {target}")
        if source.dtype.itemsize >= target.itemsize:
            parts = source.dtype.itemsize // target.itemsize
            return [(*source.shape, parts) if parts > 1 else source.shape]
        parts = target.itemsize // source.dtype.itemsize
        require(source.shape[-1:] == (parts,), f"the last axis of {source} must be {parts} to make {target}")
        return [source.shape[:-1]]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.ravel(arrays[0]).view(node.output.dtype).reshape(node.output.shape)

    def lower(self, node: Node) -> Iterable[Primitive]:
        if node.inputs[0].dtype.itemsize != node.output.dtype.itemsize:
            raise NoLoweringError("it changes the width of the elements")
        yield assign(node.output, load(node.inputs[0]).bitcast(node.output.dtype))


class ShapeOf(Operator, name="SHAPE", code=77, tag=55, keys=("Shape",), shapes_only=True, scale_rule="kept"):
    out_type: int = option(0, "int8", default=0)

    def infer(self, node: Node) -> list[Shape]:
        require(node.output.dtype in (I32, I64), "its output must be int32 or int64")
        return [(node.inputs[0].rank,)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.array(arrays[0].shape, node.output.dtype)


class Rank(Operator, name="RANK", code=110, tag=86, shapes_only=True):
    def infer(self, node: Node) -> list[Shape]:
        require(node.output.dtype in (I32, I64), "its output must be int32 or int64")
        return [()]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.array(arrays[0].ndim, node.output.dtype)


class BroadcastArgs(Operator, name="BROADCAST_ARGS", code=145, inputs=2, types=(I32, I64)):
    def infer(self, node: Node) -> list[Shape]:
        require_same_type(*node.inputs, node.output)
        for operand in node.inputs:
            require_rank(operand, 1)
        return [max(operand.shape for operand in node.inputs)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.array(broadcast_shape(*(tuple(each.tolist()) for each in arrays)), node.output.dtype)

    def input_range(self, node: Node, position: int) -> Bounds:
        return 1, 1
