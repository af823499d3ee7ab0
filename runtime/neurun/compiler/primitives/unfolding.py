"""Writes a sliding primitive's padding out, and its taps as axes of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from neurun.ir.expr import Expr, load, scalar, select
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Map, Primitive, Reduction, Sliding, Window, assign
from neurun.ir.tensor import Shape
from neurun.ir.view import View

S = TypeVar("S", bound=Sliding)


def padded(
    primitive: S, fill: float | np.generic, reaches: Sequence[int] | None = None
) -> tuple[list[Primitive], S]:
    """Writes the source's padding out, so that every tap exists. `write_in_place` then spares the copy."""
    source, first = primitive.source, primitive.batch_rank
    spatial = range(first, first + len(primitive.geometries))
    reaches = reaches or [
        geometry.reach(primitive.shape[axis])
        for axis, geometry in zip(spatial, primitive.geometries, strict=True)
    ]
    margins = [
        (s.leading_pad, max(0, n - s.leading_pad - source.shape[axis]))
        for axis, s, n in zip(spatial, primitive.geometries, reaches, strict=True)
    ]
    if not any(before or after for before, after in margins):
        return [], primitive
    shape = list(source.shape)
    for axis, margin in zip(spatial, margins, strict=True):
        shape[axis] += sum(margin)
    whole = inner = View.laid_out(shape, source.dtype, source.memory_order())
    copies: list[Primitive] = []
    for axis, (before, after) in zip(spatial, margins, strict=True):
        borders = (inner.along(axis, slice(before)), inner.along(axis, slice(shape[axis] - after, None)))
        copies += [assign(border, scalar(fill, source.dtype)) for border in borders if border.size]
        inner = inner.along(axis, slice(before, shape[axis] - after))
    geometries = tuple(geometry._replace(leading_pad=0) for geometry in primitive.geometries)
    return [*copies, assign(inner, source)], replace(primitive, source=whole, geometries=geometries)


def unfolded(primitive: Sliding) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """How a source with no padding moves along the output's axes, channels aside, and along the taps."""
    first, strides = primitive.batch_rank, primitive.source.strides
    pairs = list(zip(primitive.geometries, strides[first:-1], strict=True))
    moves = [*strides[:first], *(geometry.stride * step for geometry, step in pairs)]
    return list(zip(primitive.shape, moves, strict=False)), [
        (geometry.taps, geometry.dilation * step) for geometry, step in pairs
    ]


def reduced_into(primitive: Sliding, total: Expr, extents: Shape) -> Reduction:
    """The stores, with `total` for their accumulator. It reduces new axes, which lie before the channels."""

    def widened(view: View) -> View:
        return view.with_axes([*view.axes[:-1], *((extent, 0) for extent in extents), view.axes[-1]])

    rows = Map(primitive.shape, primitive.stores).reindexed(widened)
    stores = rows.with_values(lambda expr: total if expr.op is Op.ACCUMULATOR else expr).stores
    first = len(primitive.shape) - 1
    return Reduction(
        rows.shape, stores, tuple(range(first, first + len(extents))), operators=primitive.operators
    )


def as_reduction(primitive: Sliding, inside: Expr | None = None) -> Reduction:
    """A primitive with no padding, as a reduction over its taps and any source channels.

    `inside` is false for the taps whose weights take no part.
    """
    outer, summed = unfolded(primitive)
    channels, weights = primitive.source.axes[-1], primitive.operands.get("weights")
    if isinstance(primitive, Contraction):
        summed, channels, weights = [*summed, channels], (1, 0), primitive.weights
        for _ in primitive.geometries:
            weights = weights.insert_axis(primitive.batch_rank)
    source = primitive.source.with_axes([*outer, *summed, channels])
    term = load(source).cast(primitive.dtype) - primitive.source_zero
    if weights:
        factor = load(weights).cast(primitive.dtype)
        term = term * (factor if inside is None else select(inside, factor, 0))
    total = term.reduce(primitive.combine if isinstance(primitive, Window) else "add")
    return reduced_into(primitive, total, tuple(extent for extent, _ in summed))
