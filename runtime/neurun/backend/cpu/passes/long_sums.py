"""Sums long float products in parts. Each addition in a row may lose 6e-8 of the total so far."""

from __future__ import annotations

import math
from dataclasses import replace

from neurun.backend.cpu.codegen.gemm.microkernel import additions_in_a_row
from neurun.backend.cpu.passes.operands import real_weights
from neurun.compiler.primitives.program import with_provenance
from neurun.compiler.primitives.unfolding import as_reduction, padded, reduced_into
from neurun.ir.expr import accumulator, load
from neurun.ir.primitives import LONGEST_SUM, Contraction, Primitive, Window, store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View, ceil_div


def split_long_sums(primitive: Primitive) -> list[Primitive]:
    if isinstance(primitive, Contraction) and _is_long_product(primitive):
        parts = _in_parts(replace(primitive, weights=real_weights(primitive), scales=None))
    elif isinstance(primitive, Window) and _is_long_window(primitive):
        before, window = padded(primitive, 0)
        parts = [*before, as_reduction(window)]  # `split_reduction` sums it in parts.
    else:
        return [primitive]
    return [with_provenance(part, primitive) for part in parts]


def _length(product: Contraction) -> int:
    return math.prod(product.taps) * product.k_per_tap


def _is_long_product(product: Contraction) -> bool:
    """Whether it has too many blocks for the microkernel to add them in a row."""
    extent = product.k_per_tap // (product.scales.shape[0] if product.scales else 1)
    is_float = product.dtype == F32 and product.source.dtype.kind == "f"
    return is_float and additions_in_a_row(_length(product), extent) > LONGEST_SUM


def _is_long_window(window: Window) -> bool:
    return window.dtype == F32 and window.combine == "add" and math.prod(window.taps) > LONGEST_SUM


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
