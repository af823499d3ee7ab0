"""Sums long float products in parts. Each addition in a row may lose 6e-8 of the total so far."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

import numpy as np

from neurun.backend.cpu.passes.operands import real_weights
from neurun.compiler.primitives.program import with_provenance
from neurun.compiler.primitives.unfolding import as_reduction, padded, reduced_into
from neurun.ir.expr import accumulator, load
from neurun.ir.primitives import LONGEST_SUM, Contraction, Primitive, Window, store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View, ceil_div

# Losses add up only while the terms have one sign, so other sums may be longer.
LONGEST_UNKNOWN_SUM = 2048
LONGEST_MIXED_SUM = 1 << 15


def split_long_sums(primitives: list[Primitive]) -> list[Primitive]:
    like_signed = cache(_like_signed_terms)  # The steps of a recurrent layer share their weights.

    def is_long(product: Contraction) -> bool:
        length, weights = _length(product), product.weights
        if length <= LONGEST_SUM or product.source.dtype.kind != "f":
            return False
        if weights.tensor.data is None:
            return length > LONGEST_UNKNOWN_SUM
        if length > LONGEST_MIXED_SUM:
            return True
        # Trained filters lean to one sign too: by up to a quarter of the length, in a ResNet-50.
        return like_signed(weights, product.batch_rank) > max(LONGEST_SUM, length / 3)

    def split(primitive: Primitive) -> list[Primitive]:
        if isinstance(primitive, Contraction) and primitive.dtype == F32 and is_long(primitive):
            parts = _in_parts(replace(primitive, weights=real_weights(primitive), scales=None))
        elif isinstance(primitive, Window) and _is_long_window(primitive):
            before, window = padded(primitive, 0)
            parts = [*before, as_reduction(window)]  # `split_reduction` sums it in parts.
        else:
            return [primitive]
        return [with_provenance(part, primitive) for part in parts]

    return [part for primitive in primitives for part in split(primitive)]


def _length(product: Contraction) -> int:
    return math.prod(product.taps) * product.k_per_tap


def _is_long_window(window: Window) -> bool:
    return window.dtype == F32 and window.combine == "add" and math.prod(window.taps) > LONGEST_SUM


def _like_signed_terms(weights: View, batch_rank: int) -> float:
    """sum(w)^2 / sum(w^2) of the worst channel: the length if weights are equal, about 1 if they cancel."""
    values = weights.compact(batch_rank).array()
    axes, kept = list(range(values.ndim)), [*range(batch_rank), values.ndim - 1]
    with np.errstate(all="ignore"):
        sums = np.einsum(values, axes, kept, dtype=F32)
        squares = np.einsum(values, axes, values, axes, kept, dtype=F32)
        return float(np.fmax.reduce(sums * sums / squares, None, initial=0))


def _in_parts(product: Contraction) -> list[Primitive]:
    """Cuts the longest of the summed axes into a batch of shorter products, and adds their results."""
    if _length(product) <= LONGEST_SUM:
        return [product]
    before, product = padded(product, 0)
    first, extents = product.batch_rank, (*product.taps, product.k_per_tap)
    extent = max(extents)
    axis = first + extents.index(extent)
    count = ceil_div(extent, max(LONGEST_SUM * extent // _length(product), 1))
    # Equal parts need one kernel, and unequal ones two.
    count = next((each for each in range(count, 2 * count) if extent % each == 0), count)
    size = ceil_div(extent, count)
    whole, rest = divmod(extent, size)
    partials = View.of(Tensor((*product.shape[:first], whole + bool(rest), *product.shape[first:]), F32))
    for start, number, length in [(0, whole, size), *([(whole, 1, rest)] if rest else [])]:
        result = partials.along(first, slice(start, start + number))
        before += _in_parts(_partial_sums(product, axis, start * size, length, result))
    last = len(product.shape)
    total = load(partials.transpose([*range(first), *range(first + 1, last), first, last])).reduce("add")
    return [*before, reduced_into(product, total, (partials.shape[first],))]


def _partial_sums(product: Contraction, axis: int, start: int, length: int, result: View) -> Contraction:
    """Successive parts of one summed axis, each of this length, along a new last batch axis."""
    first, count = product.batch_rank, result.shape[product.batch_rank]
    geometries, spacing, reach = list(product.geometries), 1, length
    if axis - first < len(geometries):
        geometry = geometries[axis - first] = geometries[axis - first]._replace(taps=length)
        spacing, reach = geometry.dilation, geometry.reach(product.shape[axis])

    def batched(view: View, spacing: int, extent: int) -> View:
        axes, stride = view.axes, view.strides[axis]
        axes[axis] = (extent, stride)
        axes.insert(first, (count, length * spacing * stride))
        return view.with_axes(axes, start * spacing * stride)

    source, weights = batched(product.source, spacing, reach), batched(product.weights, 1, length)
    return Contraction(result.shape, store(result, accumulator(F32)), source, tuple(geometries), F32, weights)
