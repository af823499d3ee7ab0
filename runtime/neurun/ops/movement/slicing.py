"""Operators that read or replace a box of a tensor, or reverse part of an axis."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from neurun.formulas.floating import clamp
from neurun.ir.expr import load, lookup, position, scalar, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign, scatter
from neurun.ir.tensor import I32, I64, Shape
from neurun.ir.view import View
from neurun.ops.base.common import integers, normalize_axis, require_rank, require_same_type
from neurun.ops.base.movement import (
    Bounds,
    Rearrangement,
    counted,
    element,
    exactly,
    index_from,
    require_inside,
    require_integers,
    stored_like,
)
from neurun.ops.base.operator import Operator, option, require


def _box(starts: Iterable[int], shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))


def _indexed(view: View, index: Iterable[int | slice | None]) -> View:
    """NumPy's basic indexing, on a view."""
    axis = 0
    for item in index:
        if isinstance(item, int):
            view = view.at(axis, item)
        else:
            view = view.insert_axis(axis) if item is None else view.along(axis, item)
            axis += 1
    return view


class Slice(Rearrangement, name="SLICE", code=65, tag=48, inputs=3, scale_rule="kept"):
    shape_input = 2

    def output_shape(self, node: Node) -> Iterable[int]:
        source, begin, size = node.inputs
        require_integers(begin)
        require(begin.size == source.rank, f"{begin} must have a start for each axis of {source}")
        counts = counted(size, source.rank)
        # The shape needs the starts only for a size of -1, so a moving window stays a static kernel.
        starts = integers(begin) if begin.data is not None or -1 in counts else [0] * source.rank
        shape = []
        for start, count, extent in zip(starts, counts, source.shape, strict=True):
            shape.append(extent - start if count == -1 else count)
            require(0 <= start <= start + shape[-1] <= extent, f"{counts} from {starts} is outside {source}")
        return shape

    def _room(self, node: Node) -> list[int]:
        """How many starts each axis allows."""
        return [old - new + 1 for old, new in zip(node.inputs[0].shape, node.output.shape, strict=True)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        source, starts = arrays[0], arrays[1].reshape(-1)
        require_inside(starts, self._room(node))
        return source[(*_box(starts.tolist(), node.output.shape), ...)]

    def lower(self, node: Node) -> Iterable[Primitive]:
        whole, begin = View.of(node.inputs[0]), node.inputs[1]
        starts = [0] * begin.size if begin.data is None else integers(begin)
        window = _indexed(whole, _box(starts, node.output.shape))
        if begin.data is not None:
            return [assign(node.output, window)]
        distance = scalar(0, I32)
        for axis, room in enumerate(self._room(node)):
            distance = index_from(element(begin, axis), room, node) * whole.strides[axis] + distance
        return [assign(node.output, lookup(window, distance))]

    def input_range(self, node: Node, position: int) -> Bounds:
        source, begin, size = node.inputs
        if position == 2:
            room = np.subtract(source.shape, 0 if begin.data is None else integers(begin))
            return exactly(np.minimum(stored_like(node), room), size)
        if position == 1 and size.data is not None and -1 not in (counts := integers(size)):
            return 0, np.subtract(source.shape, counts).reshape(begin.shape)
        return (0, 0) if position else None


class StridedSlice(Rearrangement, name="STRIDED_SLICE", code=45, tag=32, inputs=4, scale_rule="kept"):
    shape_input = 2
    begin_mask: int = option(0, "int32", default=0)
    end_mask: int = option(1, "int32", default=0)
    ellipsis_mask: int = option(2, "int32", default=0)
    new_axis_mask: int = option(3, "int32", default=0)
    shrink_axis_mask: int = option(4, "int32", default=0)
    offset: bool = option(5, "bool", default=False)  # The ends count from the starts.

    def _index(self, node: Node) -> list[int | slice | None]:
        source, count = node.inputs[0], node.inputs[1].size
        require(count <= 32, f"{node.inputs[1]} has more entries than its masks have bits")
        entries = zip(*(counted(operand, count) for operand in node.inputs[1:]), strict=True)
        ellipses, unbound = (
            (mask & (1 << count) - 1).bit_count()
            for mask in (self.ellipsis_mask, self.ellipsis_mask | self.new_axis_mask)
        )
        spare = source.rank - (count - unbound)
        require(spare >= 0 and ellipses <= 1, f"its {count} entries and masks do not fit {source}")
        extents = list(source.shape)
        index: list[int | slice | None] = []
        for bit, entry in enumerate(entries):
            if self.ellipsis_mask >> bit & 1:
                index += [slice(None)] * spare
                del extents[:spare]
            else:
                index.append(
                    None if self.new_axis_mask >> bit & 1 else self._item(bit, extents.pop(0), *entry)
                )
        return index

    def _item(self, bit: int, extent: int, begin: int, end: int, stride: int) -> int | slice:
        require(stride != 0, "a stride is 0")
        first = None if self.begin_mask >> bit & 1 else begin
        if self.shrink_axis_mask >> bit & 1:
            at = -(stride < 0) if first is None else first
            require(-extent <= at < extent, f"index {at} is outside an axis of {extent}")
            return at % extent
        if self.offset:
            end += slice(first, None, stride).indices(extent)[0]
        return slice(first, None if self.end_mask >> bit & 1 else end, stride)

    def source(self, node: Node) -> View:
        return _indexed(View.of(node.inputs[0]), self._index(node))

    def output_shape(self, node: Node) -> Iterable[int]:
        return self.source(node).shape

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return arrays[0][(*self._index(node), ...)]

    def input_range(self, node: Node, position: int) -> Bounds:
        ends = node.inputs[2]
        return [None, (0, 0), exactly(stored_like(node)[: ends.size], ends), (1, 1)][position]


class DynamicUpdateSlice(Operator, name="DYNAMIC_UPDATE_SLICE", code=151, tag=117, inputs=3):
    """Starts are clamped, so that the update lies inside the operand."""

    def infer(self, node: Node) -> list[Shape]:
        source, update, starts = node.inputs
        require_same_type(source, update, node.output)
        require_integers(starts)
        require(
            source.rank == update.rank == starts.size and all(map(operator.le, update.shape, source.shape)),
            f"{update} at {starts} does not fit in {source}",
        )
        return [source.shape]

    def _region(self, node: Node, starts: np.ndarray) -> tuple[slice, ...]:
        source, update, _ = node.inputs
        lasts = map(operator.sub, source.shape, update.shape)
        return _box(
            (min(max(int(at), 0), last) for at, last in zip(starts.flat, lasts, strict=True)), update.shape
        )

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        source, update, starts = arrays
        result = source.copy()
        result[(*self._region(node, starts), ...)] = update
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, update, starts = node.inputs
        if update.shape == source.shape or not update.size:
            return [assign(node.output, View.of(update if update.size else source))]
        whole, distance = View.of(node.output), scalar(0, I32)
        for axis, (size, (extent, stride)) in enumerate(zip(update.shape, whole.axes, strict=True)):
            if size != extent:
                start = load(element(starts, axis)).cast(I32 if np.can_cast(starts.dtype, I32) else I64)
                distance = clamp(start, 0, extent - size).cast(I32) * stride + distance
        box = whole.with_axes(list(zip(update.shape, whole.strides, strict=True)))
        return [assign(whole, View.of(source)), scatter(box, distance, load(update))]

    def input_range(self, node: Node, position: int) -> Bounds:
        source, update, starts = node.inputs
        return (0, np.subtract(source.shape, update.shape).reshape(starts.shape)) if position == 2 else None


class ReverseSequence(Operator, name="REVERSE_SEQUENCE", code=112, tag=87, inputs=2):
    seq_dim: int = option(0, "int32", default=0)
    batch_dim: int = option(1, "int32", default=0)

    def _axes(self, node: Node) -> tuple[int, int]:
        rank = node.inputs[0].rank
        return normalize_axis(self.batch_dim, rank), normalize_axis(self.seq_dim, rank)

    def infer(self, node: Node) -> list[Shape]:
        source, lengths = node.inputs
        require_same_type(source, node.output)
        require_integers(lengths)
        require_rank(lengths, 1)
        batch, sequence = self._axes(node)
        require(batch != sequence, "its batch and sequence axes are the same")
        require(lengths.size == source.shape[batch], f"{lengths} must have a length for each sequence")
        return [source.shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        result, lengths = arrays[0].copy(), arrays[1]
        sequences = np.moveaxis(result, self._axes(node), (0, 1))
        require_inside(lengths, sequences.shape[1] + 1)
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence[:length] = sequence[:length][::-1]
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, lengths = View.of(node.inputs[0]), node.inputs[1]
        batch, axis = self._axes(node)
        spread = View.of(lengths, (lengths.size,) + (1,) * (len(source.shape) - batch - 1))
        length, step = index_from(spread, source.shape[axis] + 1, node), position(source.shape, axis)
        distance = select(step < length, length - 1 - step, step) * source.strides[axis]
        yield assign(node.output, lookup(source.along(axis, slice(1)), distance))

    def input_range(self, node: Node, position: int) -> Bounds:
        return (0, node.inputs[0].shape[self.seq_dim]) if position else None
