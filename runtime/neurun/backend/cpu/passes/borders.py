"""Keeps infinite weights away from padding. Kernels read zeros there, and infinity times zero is NaN."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import and_

import numpy as np

from neurun.compiler.primitives.copies import has_finite_weights
from neurun.compiler.primitives.program import with_provenance
from neurun.compiler.primitives.unfolding import as_reduction, padded
from neurun.ir.expr import Expr, load
from neurun.ir.primitives import Contraction, Primitive, Sliding, WindowGeometry
from neurun.ir.tensor import Tensor
from neurun.ir.view import View, ceil_div


def _interior(geometry: WindowGeometry, outputs: int, extent: int) -> range:
    """The positions whose taps all lie inside the source."""
    first = min(ceil_div(geometry.leading_pad, geometry.stride), outputs)
    end = (extent + geometry.leading_pad - geometry.reach(1)) // geometry.stride + 1
    return range(first, min(max(end, first), outputs))


def split_borders(primitive: Primitive) -> list[Primitive]:
    """Where a weight may not be finite, the positions that reach the padding leave those taps out."""
    if not isinstance(primitive, Sliding):
        return [primitive]
    interiors = {
        axis: _interior(geometry, primitive.shape[axis], primitive.source.shape[axis])
        for axis, geometry in enumerate(primitive.geometries, primitive.batch_rank)
    }
    if all(len(each) == primitive.shape[axis] for axis, each in interiors.items()):
        return [primitive]
    if has_finite_weights(primitive):
        return [primitive]
    primitives, rest = padded(primitive, 0)
    box = {axis: range(primitive.shape[axis]) for axis in interiors}
    for axis, interior in interiors.items():
        for border in filter(None, (range(interior.start), range(interior.stop, primitive.shape[axis]))):
            part = box | {axis: border}
            primitives.append(as_reduction(_within(rest, part), reduce(and_, _inside(primitive, part))))
        if not interior:
            break
        box[axis] = interior
    else:
        primitives.append(_within(rest, box))
    return [with_provenance(each, primitive) for each in primitives]


def _within(primitive: Sliding, box: dict[int, range]) -> Sliding:
    """Some of the positions of a primitive with no padding."""
    source = primitive.source
    for geometry, (axis, positions) in zip(primitive.geometries, box.items(), strict=True):
        source = source.along(axis, slice(positions.start * geometry.stride, geometry.reach(positions.stop)))

    def cut(view: View) -> View:
        for axis, positions in box.items():
            view = view.along(axis, slice(positions.start, positions.stop))
        return view

    return primitive.reindexed(cut, source=source)


def _inside(primitive: Sliding, box: dict[int, range]) -> Iterator[Expr]:
    """For each spatial axis, whether a position's tap meets the source, on the axes of `as_reduction`."""
    count = len(primitive.geometries)
    rank = len(primitive.shape) + count + isinstance(primitive, Contraction)
    for geometry, (axis, positions) in zip(primitive.geometries, box.items(), strict=True):
        reached = (
            np.arange(positions.start * geometry.stride, geometry.reach(positions.stop))
            - geometry.leading_pad
        )
        flags = Tensor.constant((reached >= 0) & (reached < primitive.source.shape[axis]))
        axes = [(1, 0)] * rank
        axes[axis], axes[axis + count] = (len(positions), geometry.stride), (geometry.taps, geometry.dilation)
        yield load(View.of(flags).with_axes(axes))
