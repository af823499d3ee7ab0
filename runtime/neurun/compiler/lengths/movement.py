"""Where the operators that move or index elements take the lengths. Each rule gives its outputs' extents."""

from __future__ import annotations

from functools import singledispatch

import numpy as np

from neurun.compiler.graph.linked import Identity, blank
from neurun.compiler.lengths.extents import (
    UnprovenError,
    common,
    is_one_length,
    lengths_in,
    prove,
    reshaped,
    spelled,
)
from neurun.compiler.lengths.sizes import LARGEST_SIZE
from neurun.compiler.lengths.tracker import Tracker
from neurun.ir.graph import Node
from neurun.ir.tensor import I32, Tensor
from neurun.ops.base.common import integers, normalize_axis
from neurun.ops.base.operator import Operator
from neurun.ops.elementwise.binary import Sub
from neurun.ops.movement.gather import Gather, Gathering, GatherNd
from neurun.ops.movement.joining import Concatenation, Pack, Splitting, Unpack
from neurun.ops.movement.padding import Bordering
from neurun.ops.movement.patterns import Fill, MatrixBandPart, OneHot, Range, ZerosLike
from neurun.ops.movement.shaping import Broadcasting, ExpandDims, Reshape, Squeeze, Tile, Transpose
from neurun.ops.movement.slicing import Slice, StridedSlice
from neurun.plan.capacity import Extents, Factors, Length


@singledispatch
def follow(op: Operator, node: Node, tracker: Tracker) -> list[Extents]:
    """Takes an inferred node, whose operands it may replace by masked ones."""
    raise UnprovenError


def only(node: Node, tracker: Tracker, position: int = 0) -> Extents:
    """The extents of the one operand that may hold lengths."""
    prove(not any(each in tracker.extents for at, each in enumerate(node.inputs) if at != position))
    return tracker.of(node.inputs[position])


def without(extents: Extents, axis: int) -> Extents:
    """Drops an axis that must hold no length."""
    prove(not extents[axis])
    return extents[:axis] + extents[axis + 1 :]


def _shared(node: Node, tracker: Tracker) -> Extents:
    found = set(map(tracker.of, node.inputs))
    prove(len(found) == 1)
    return found.pop()


def _new_axes(tracker: Tracker, operand: Tensor, output: Tensor) -> Extents:
    prove(operand not in tracker.extents)
    return tuple(spelled(*each) for each in zip(output.shape, tracker.spelled(operand), strict=True))


@follow.register
def _same(op: Identity | ZerosLike, node: Node, tracker: Tracker) -> list[Extents]:
    return [only(node, tracker)]


@follow.register
def _ones_changed(op: Squeeze | ExpandDims, node: Node, tracker: Tracker) -> list[Extents]:
    prove(not isinstance(op, Squeeze) or op.squeeze_dims)  # It would drop a length of 1.
    return [reshaped(node.inputs[0].shape, only(node, tracker), node.output.shape)]


@follow.register
def _reshape(op: Reshape, node: Node, tracker: Tracker) -> list[Extents]:
    source, operand, requested = node.inputs[0], node.optional(1), op.requested(node)
    extents = reshaped(source.shape, only(node, tracker), node.output.shape)
    named: list[list[Length]] = [[] for _ in requested]
    if operand and operand in tracker.powers:
        prove(operand.rank == 1 and (op.new_shape is None or operand.dtype == I32))  # Else it is ignored.
        named = tracker.spelled(operand)
    for size, lengths, factors in zip(requested, named, extents, strict=True):
        prove(not lengths if size == -1 else lengths == lengths_in([factors]))
    return [extents]


@follow.register
def _transpose(op: Transpose, node: Node, tracker: Tracker) -> list[Extents]:
    extents = only(node, tracker)
    return [tuple(extents[axis] for axis in op.order(node))]


@follow.register
def _broadcast(op: Broadcasting, node: Node, tracker: Tracker) -> list[Extents]:
    source, extents = node.inputs[0], list(_new_axes(tracker, node.inputs[1], node.output))
    for axis, factors in enumerate(tracker.of(source), -source.rank):
        if source.shape[axis] != 1:
            prove(lengths_in([factors]) == lengths_in([extents[axis]]))
            extents[axis] = factors
    return [tuple(extents)]


@follow.register
def _tile(op: Tile, node: Node, tracker: Tracker) -> list[Extents]:
    (source, counts), extents = node.inputs, []
    for axis, (factors, lengths) in enumerate(zip(only(node, tracker), tracker.spelled(counts), strict=True)):
        prove(not factors or node.output.shape[axis] == source.shape[axis])
        prove(not (factors and lengths))
        extents.append(factors or spelled(node.output.shape[axis], lengths))
    return [tuple(extents)]


@follow.register
def _fill(op: Fill, node: Node, tracker: Tracker) -> list[Extents]:
    return [_new_axes(tracker, node.inputs[0], node.output)]


@follow.register
def _range(op: Range, node: Node, tracker: Tracker) -> list[Extents]:
    start, limit, step = node.inputs
    prove(start.value.item() == 0 and step.value.item() == 1)
    extents = _new_axes(tracker, limit, node.output)
    prove(is_one_length(extents[0]))
    tracker.mix(extents)
    return [extents]


@follow.register
def _band(op: MatrixBandPart, node: Node, tracker: Tracker) -> list[Extents]:
    extents = only(node, tracker)
    prove(all(map(is_one_length, filter(None, extents[-2:]))))
    tracker.mix(extents[-2:])
    return [extents]


@follow.register
def _one_hot(op: OneHot, node: Node, tracker: Tracker) -> list[Extents]:
    extents, axis = only(node, tracker), normalize_axis(op.axis, node.output.rank)
    return [(*extents[:axis], (), *extents[axis:])]


@follow.register
def _concatenation(op: Concatenation, node: Node, tracker: Tracker) -> list[Extents]:
    extents = _shared(node, tracker)
    prove(len(node.inputs) == 1 or not extents[op.axis])
    return [extents]


@follow.register
def _pack(op: Pack, node: Node, tracker: Tracker) -> list[Extents]:
    extents, axis = _shared(node, tracker), normalize_axis(op.axis, node.output.rank)
    return [(*extents[:axis], (), *extents[axis:])]


@follow.register
def _unpack(op: Unpack, node: Node, tracker: Tracker) -> list[Extents]:
    extents = only(node, tracker)
    return [without(extents, normalize_axis(op.axis, len(extents)))] * len(node.outputs)


@follow.register
def _split(op: Splitting, node: Node, tracker: Tracker) -> list[Extents]:
    extents = only(node, tracker, op.main)
    prove(not extents[op.likely_axis(node)])
    return [extents] * len(node.outputs)


@follow.register
def _border(op: Bordering, node: Node, tracker: Tracker) -> list[Extents]:
    extents = only(node, tracker)
    prove(not any(factors and any(margin) for factors, margin in zip(extents, op.margins(node), strict=True)))
    return [extents]


def _prefix(tracker: Tracker, factors: Factors, extent: int, end: int | None, named: list[Length]) -> Factors:
    """The first positions of an axis: all of them, or up to an end that has the `named` lengths."""
    if end is None or end >= LARGEST_SIZE or (end == extent and named == lengths_in([factors])):
        return factors
    result = spelled(end, named)
    tracker.mix([factors, result])
    if named:  # Of a table of positions.
        prove(not factors and is_one_length(result) and end <= extent)
    else:
        prove(end == 1)
    return result


def _last(tracker: Tracker, source: Tensor, axis: int) -> Tensor:
    """The last real position on an axis, which stays with an extent of 1."""
    extents = tracker.of(source)
    prove(is_one_length(extents[axis]))
    tracker.mix([extents[axis]])
    operands = [tracker.product(extents[axis], I32), Tensor.constant(np.ones(1, I32))]
    index = tracker.glue(Sub(), operands, Tensor((), I32))
    result = tracker.glue(Gather(axis=axis), [source, index], blank(source))
    tracker.extents[result] = (*extents[:axis], (), *extents[axis + 1 :])
    return result


@follow.register
def _slice(op: Slice, node: Node, tracker: Tracker) -> list[Extents]:
    (source, begin, size), extents = node.inputs, []
    entries = zip(integers(begin), integers(size), tracker.spelled(size), strict=True)
    for factors, extent, (start, count, named) in zip(
        only(node, tracker), source.shape, entries, strict=True
    ):
        if factors or named:
            prove((start == 0 or not factors) and (count > 0 or not named))
            factors = _prefix(tracker, factors, extent - start, None if count == -1 else count, named)
        extents.append(factors)
    return [tuple(extents)]


@follow.register
def _strided_slice(op: StridedSlice, node: Node, tracker: Tracker) -> list[Extents]:
    source, begin, end, steps = node.inputs
    axes = list(zip(only(node, tracker), source.shape, strict=True))
    entries = list(zip(integers(begin), integers(end), integers(steps), tracker.spelled(end), strict=True))
    unbound = ((op.ellipsis_mask | op.new_axis_mask) & (1 << len(entries)) - 1).bit_count()
    extents: list[Factors] = []
    for bit, (start, stop, step, named) in enumerate(entries):
        if op.ellipsis_mask >> bit & 1:
            extents += [axes.pop(0)[0] for _ in range(source.rank - len(entries) + unbound)]
        elif op.new_axis_mask >> bit & 1:
            extents.append(())
        else:
            (factors, extent), shrinks = axes.pop(0), op.shrink_axis_mask >> bit & 1
            takes_last = start == -1 and not op.begin_mask >> bit & 1 and (shrinks or op.end_mask >> bit & 1)
            if factors and takes_last and step == 1:
                node.inputs[0], factors = _last(tracker, node.inputs[0], source.rank - len(axes) - 1), ()
            elif factors or named:
                prove(step == 1 and (start == 0 or op.begin_mask >> bit & 1))
                last = 1 if shrinks else None if op.end_mask >> bit & 1 else stop
                prove(last is None or last > 0)
                factors = _prefix(tracker, factors, extent, last, [] if shrinks else named)
            if not shrinks:
                extents.append(factors)
    return [(*extents, *(factors for factors, _ in axes))]


@follow.register
def _gather(op: Gathering, node: Node, tracker: Tracker) -> list[Extents]:
    table, indices = node.inputs[op.main], node.inputs[1 - op.main]
    (axis, shared), of_table, of_indices = op.axes(node), tracker.of(table), tracker.of(indices)
    for each in range(shared):
        common([(table.shape[each], of_table[each]), (indices.shape[each], of_indices[each])])
    if of_table[axis]:  # Only the first position is there at every length.
        prove(indices.data is not None and not indices.data.any())
        tracker.mix([of_table[axis]])
    elif indices.data is None or indices.data.min() < 0 or indices.data.max() >= table.shape[axis]:
        node.inputs[1 - op.main] = tracker.masked(indices, 0)
    return [of_table[:axis] + of_indices[shared:] + of_table[axis + 1 :]]


@follow.register
def _gather_points(op: GatherNd, node: Node, tracker: Tracker) -> list[Extents]:
    table, points = node.inputs
    depth, of_table, of_points = points.shape[-1], tracker.of(table), tracker.of(points)
    prove(not of_points[-1] and not any(of_table[:depth]))
    node.inputs[1] = tracker.masked(points, 0)
    return [of_points[:-1] + of_table[depth:]]
