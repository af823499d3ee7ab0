"""The StableHLO operators that pad, gather and scatter, which exports from JAX and PyTorch may keep."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from neurun.formulas.floating import clamp
from neurun.ir.expr import load, lookup, position, scalar
from neurun.ir.graph import Graph, Node
from neurun.ir.primitives import Primitive, assign, scatter
from neurun.ir.tensor import BOOL, I32, I64, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import require_same_type
from neurun.ops.base.movement import (
    UFUNCS,
    Bounds,
    combined_into,
    counted,
    element,
    require_integers,
    require_single,
)
from neurun.ops.base.operator import Operator, option, require


def combiner_of(graphs: list[Graph], index: int) -> str:
    """What the body of a scatter or a windowed reduction does with its two values."""
    require(0 <= index < len(graphs), f"it names subgraph {index}, and the model has {len(graphs)}")
    combiners = [node.op.combines_as for node in graphs[index].nodes] or ["replace"]
    require(
        len(combiners) == 1 and combiners[0],
        "its body must be empty or one of ADD, MUL, MAXIMUM, MINIMUM, AND, OR",
    )
    return combiners[0]


class Spreading(Operator):
    """Places the operand's elements at regular steps in a field of the last input's value."""

    def spacing(self, node: Node) -> Iterable[tuple[int, int, int]]:
        """For each axis, the margins before and after (negative ones crop) and the step."""
        raise NotImplementedError

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require_same_type(source, node.inputs[-1], node.output)
        require_single(node.inputs[-1])
        shape = []
        for size, (before, after, step) in zip(source.shape, self.spacing(node), strict=True):
            require(step > 0, "the distance between elements must be positive")
            shape.append(max(before + max((size - 1) * step + 1, 0) + after, 0))
        return [tuple(shape)]

    def _placed(self, node: Node) -> list[tuple[slice, slice]]:
        """For each axis, the elements that are kept and where they go."""
        pairs = []
        extents = zip(node.inputs[0].shape, node.output.shape, self.spacing(node), strict=True)
        for size, extent, (before, _, step) in extents:
            first = max(-(before // step), 0)
            count = max(min(size, -((before - extent) // step)) - first, 0)
            start = before + first * step
            pairs.append((slice(first, first + count), slice(start, start + count * step, step)))
        return pairs

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        result = np.full(node.output.shape, arrays[-1].reshape(()), node.output.dtype)
        placed = self._placed(node)
        result[tuple(places for _, places in placed)] = arrays[0][tuple(kept for kept, _ in placed)]
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, target = View.of(node.inputs[0]), View.of(node.output)
        border = load(element(node.inputs[-1]))
        for axis, (kept, places) in enumerate(self._placed(node)):
            start, stop, step = places.indices(target.shape[axis])
            last = start + (kept.stop - kept.start - 1) * step
            if stop <= start:
                yield assign(target, border)
                return
            yield assign(target.along(axis, slice(start)), border)
            yield assign(target.along(axis, slice(last + 1, None)), border)
            gaps = target.along(axis, slice(start, last)).split(axis, ((last - start) // step, step))
            yield assign(gaps.along(axis + 1, slice(1, None)), border)
            source, target = source.along(axis, kept), target.along(axis, places)
        yield assign(target, source)


class Dilate(Spreading, name="DILATE", code=203, tag2=18, inputs=3):
    def spacing(self, node: Node) -> Iterable[tuple[int, int, int]]:
        return [(0, 0, step) for step in counted(node.inputs[1], node.inputs[0].rank)]

    def input_range(self, node: Node, position: int) -> Bounds:
        return (1, 2) if position == 1 else None


class StablehloPad(Spreading, name="STABLEHLO_PAD", code=195, tag2=10, inputs=2):
    edge_padding_low: tuple[int, ...] = option(0, "int64[]", default=())
    edge_padding_high: tuple[int, ...] = option(1, "int64[]", default=())
    interior_padding: tuple[int, ...] = option(2, "int64[]", default=())

    def spacing(self, node: Node) -> Iterable[tuple[int, int, int]]:
        lists = self.edge_padding_low, self.edge_padding_high, [gap + 1 for gap in self.interior_padding]
        require(set(map(len, lists)) == {node.inputs[0].rank}, "it needs a padding for each axis")
        return zip(*lists, strict=True)


class Windowing(Operator):
    """Pairs each element of a tensor of windows with an element of the operand.

    Its axes are those of a window and, in the remaining places, those that list the windows' starts.
    """

    index_vector_dim: int

    def axes(self) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """Which axes of the windows are a window's; which of the operand it omits; which starts move."""
        raise NotImplementedError

    def windows_shape(self, node: Node, extents: Sequence[int]) -> Shape:
        """Checks the axes. `extents` is the window's size on each axis that it keeps."""
        operand, indices = node.inputs[:2]
        require_integers(indices)
        require_same_type(operand, node.output)
        window, omitted, moved = self.axes()
        require(0 <= self.index_vector_dim <= indices.rank, f"{indices} has no axis {self.index_vector_dim}")
        shape = list(indices.shape)
        depth = shape.pop(self.index_vector_dim) if self.index_vector_dim < indices.rank else 1
        require(
            all(len(set(each) & set(range(operand.rank))) == len(each) for each in (omitted, moved))
            and list(window) == sorted(set(window) & set(range(len(shape) + len(window))))
            and len(window) == len(extents) == operand.rank - len(omitted)
            and len(moved) == depth,
            f"its lists of axes do not fit {operand} and {indices}",
        )
        for axis, extent in zip(window, extents, strict=True):
            shape.insert(axis, extent)
        return tuple(shape)

    def starts(self, indices: Tensor, place: int, shape: Shape) -> View:
        """One coordinate of each window's start, over the windows' shape."""
        starts = View.of(indices)
        if self.index_vector_dim < indices.rank:
            starts = starts.at(self.index_vector_dim, place)
        for axis in self.axes()[0]:
            starts = starts.insert_axis(axis, shape[axis])
        return starts

    def starts_and_offsets(self, rank: int, indices: np.ndarray, shape: Shape) -> list[list[Any]]:
        """For each axis of the operand, arrays that broadcast against the windows."""
        window, omitted, moved = self.axes()
        vectors = (
            indices[None]
            if self.index_vector_dim == indices.ndim
            else np.moveaxis(indices, self.index_vector_dim, 0)
        )
        starts = {
            axis: np.expand_dims(each, tuple(window)).astype(I64)
            for axis, each in zip(moved, vectors, strict=True)
        }
        grid = np.indices(shape, sparse=True)
        kept = (axis for axis in range(rank) if axis not in omitted)
        offsets = {axis: grid[place] for axis, place in zip(kept, window, strict=True)}
        return [[starts.get(axis, 0), offsets.get(axis, 0)] for axis in range(rank)]

    def input_range(self, node: Node, position: int) -> Bounds:
        extents = [node.inputs[0].shape[axis] for axis in self.axes()[2]]
        return (0, min(extents, default=1) - 1) if position == 1 else None


def _flat_positions(operand: Tensor, coordinates: list[Any], shape: Shape) -> np.ndarray:
    steps = View.of(operand).strides
    return np.broadcast_to(sum(each * step for each, step in zip(coordinates, steps, strict=True)), shape)


class StablehloGather(Windowing, name="STABLEHLO_GATHER", code=201, tag2=16, inputs=2):
    """Starts are clamped, so that each window lies inside the operand."""

    offset_dims: tuple[int, ...] = option(0, "int64[]", default=())
    collapsed_slice_dims: tuple[int, ...] = option(1, "int64[]", default=())
    start_index_map: tuple[int, ...] = option(2, "int64[]", default=())
    index_vector_dim: int = option(3, "int64", default=0)
    slice_sizes: tuple[int, ...] = option(4, "int64[]", default=())

    def axes(self) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        return self.offset_dims, self.collapsed_slice_dims, self.start_index_map

    def infer(self, node: Node) -> list[Shape]:
        operand, omitted = node.inputs[0], self.collapsed_slice_dims
        require(
            len(self.slice_sizes) == operand.rank
            and all(
                (axis in omitted) <= size <= operand.shape[axis] for axis, size in enumerate(self.slice_sizes)
            ),
            f"windows of {list(self.slice_sizes)} do not fit {operand}",
        )
        return [
            self.windows_shape(
                node, [size for axis, size in enumerate(self.slice_sizes) if axis not in omitted]
            )
        ]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        operand, shape = node.inputs[0], node.output.shape
        parts = self.starts_and_offsets(operand.rank, arrays[1], shape)
        coordinates = [
            np.clip(start, 0, extent - size) + offset
            for (start, offset), extent, size in zip(parts, operand.shape, self.slice_sizes, strict=True)
        ]
        return np.take(arrays[0], _flat_positions(operand, coordinates, shape))

    def lower(self, node: Node) -> Iterable[Primitive]:
        (operand, indices), shape = node.inputs, node.output.shape
        strides, distance = View.of(operand).strides, scalar(0, I32)
        for place, axis in enumerate(self.start_index_map):
            starts = self.starts(indices, place, shape)
            start = clamp(load(starts).cast(I64), 0, operand.shape[axis] - self.slice_sizes[axis])
            distance = start.cast(I32) * strides[axis] + distance
        kept = (stride for axis, stride in enumerate(strides) if axis not in self.collapsed_slice_dims)
        steps = dict(zip(self.offset_dims, kept, strict=True))
        window = View.of(operand).with_axes([(extent, steps.get(at, 0)) for at, extent in enumerate(shape)])
        return [assign(node.output, lookup(window, distance))]


class StablehloScatter(Windowing, name="STABLEHLO_SCATTER", code=190, tag2=7, inputs=3):
    """Updates that fall outside the operand are dropped."""

    update_window_dims: tuple[int, ...] = option(1, "int64[]", default=())
    inserted_window_dims: tuple[int, ...] = option(2, "int64[]", default=())
    scatter_dims_to_operand_dims: tuple[int, ...] = option(3, "int64[]", default=())
    index_vector_dim: int = option(4, "int64", default=0)
    update_computation_subgraph_index: int = option(6, "int32", default=0)
    combiner = "replace"

    def link(self, graphs: list[Graph]) -> None:
        self.combiner = combiner_of(graphs, self.update_computation_subgraph_index)

    def axes(self) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        return self.update_window_dims, self.inserted_window_dims, self.scatter_dims_to_operand_dims

    def infer(self, node: Node) -> list[Shape]:
        operand, indices, updates = node.inputs
        require_same_type(operand, updates)
        extents = [size for axis, size in enumerate(updates.shape) if axis in self.update_window_dims]
        require(self.windows_shape(node, extents) == updates.shape, f"{updates} does not fit {indices}")
        return [operand.shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        operand, indices, updates = arrays
        coordinates = list(map(sum, self.starts_and_offsets(operand.ndim, indices, updates.shape)))
        inside = np.ones(updates.shape, bool)
        for each, extent in zip(coordinates, operand.shape, strict=True):
            inside &= (each >= 0) & (each < extent)
        result, positions = (
            operand.flatten(),
            _flat_positions(node.inputs[0], coordinates, updates.shape)[inside],
        )
        if self.combiner == "replace":
            result[positions] = updates[inside]
        else:
            UFUNCS[self.combiner].at(result, positions, updates[inside])
        return result.reshape(operand.shape)

    def lower(self, node: Node) -> Iterable[Primitive]:
        (operand, indices, updates), window = node.inputs, self.update_window_dims
        moved, whole = self.scatter_dims_to_operand_dims, View.of(node.output)
        kept = (axis for axis in range(operand.rank) if axis not in self.inserted_window_dims)
        places = dict(zip(kept, window, strict=True))
        # Windows can meet, or leave the operand, only along the axes on which they move or are too long.
        free = {
            at: whole.strides[axis]
            for axis, at in places.items()
            if axis not in moved and updates.shape[at] <= operand.shape[axis]
        }
        distance, inside = scalar(0, I32), scalar(True, BOOL)
        for axis, (extent, stride) in enumerate(whole.axes):
            if places.get(axis) not in free:
                coordinate = (
                    position(updates.shape, places[axis]).cast(I64) if axis in places else scalar(0, I64)
                )
                if axis in moved:
                    coordinate += load(self.starts(indices, moved.index(axis), updates.shape)).cast(I64)
                inside &= (coordinate >= 0) & (coordinate < extent)
                distance = clamp(coordinate, 0, extent - 1).cast(I32) * stride + distance
        target = whole.with_axes([(extent, free.get(at, 0)) for at, extent in enumerate(updates.shape)])
        value = combined_into(target, distance, self.combiner, load(updates))
        order = sorted(range(updates.rank), key=free.__contains__)
        placing = scatter(target, distance, value, updates.rank - len(free), inside)
        return [assign(whole, View.of(operand)), placing.reindexed(lambda view: view.transpose(order))]
