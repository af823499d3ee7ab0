"""Finds the tiles whose rounding Winograd's algorithm would spread too far, and sums those plainly.

Every output of a tile shares the error of its largest pixels. That is too much for a window that is much
fainter than its tile, as beside a black region or a sentinel, and for any tile that is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.passes.conditioning import Conditioning, balance, has_whole_column, norms
from neurun.backend.cpu.passes.operands import distinct_weights, vector_axis
from neurun.backend.cpu.passes.winograd.overhang import is_output
from neurun.backend.cpu.primitives import TOLERANCE, PixelNorms, TileCheck, WindowNorms, gated, predicated
from neurun.formulas.floating import total
from neurun.ir.expr import Expr, accumulator, constant, load, select
from neurun.ir.primitives import Contraction, Primitive, Store, store
from neurun.ir.tensor import BOOL, F32, Shape, Tensor
from neurun.ir.view import View, ceil_div

ERROR_SPREAD = 3.3  # The largest rounding error met, over amplification * sqrt(K) * the tile's size.
TRANSFORM_TERMS = 8  # The transforms round as much as so many more terms of K.
RANDOM_LEAN = 6  # What the sum of a tap's weights can reach by chance, over sqrt(depth).
ONE_SIGNED = 0.9  # A filter's mean over its root mean square. Such nearly equal terms all round one way.
MIN_DRIFTING_K = 64
MAX_INLINE_TAPS = 9  # A larger window is summed along its last axis first.
_LEAST_SCALE = 1e-15  # An input with no weight still adds energy, if it could overflow a transform.


class Filters(NamedTuple):
    conditioning: Conditioning
    depth_scales: np.ndarray  # (*batch, depth)

    @staticmethod
    def of(conv: Contraction) -> Filters | None:
        """None if they must be summed plainly."""
        weights, batch = distinct_weights(conv), conv.batch_rank
        weights = np.moveaxis(weights, -1, batch)
        weights = weights.reshape(*weights.shape[: batch + 1], -1, conv.k_per_tap)
        rows = weights.reshape(-1, math.prod(conv.taps) * conv.k_per_tap)
        if (balanced := balance(weights)) is None or has_whole_column(rows):
            return None
        # Where weights lean to one sign, partial sums, and so their errors, grow with K.
        sums, k = np.einsum("...k->...", balanced.weights), rows.shape[-1]
        if k >= MIN_DRIFTING_K and np.abs(sums.sum(-1)).max() > ONE_SIGNED * k:
            return None
        conditioning, lean = Conditioning.of(balanced), float(np.abs(sums).max()) / math.sqrt(conv.k_per_tap)
        typical = conditioning.typical / max(1, lean / RANDOM_LEAN)
        return Filters(conditioning._replace(typical=typical), balanced.depth_scales)


class WinogradTiling(NamedTuple):
    """Along each spatial axis of a convolution, and for all of them together."""

    outputs: Shape  # Of a tile.
    taps: Shape  # That a tile reads for each output: the filter's own, and any zeros that it was given.
    amplification: float
    k: int  # Of the GEMMs between the transforms.

    @property
    def least_terms(self) -> float:
        """What a window needs in a tile whose windows have unit energy."""
        return ERROR_SPREAD * self.amplification * math.sqrt(self.k + TRANSFORM_TERMS) / TOLERANCE

    def counts(self, conv: Contraction) -> Shape:
        return tuple(map(ceil_div, conv.shape[conv.batch_rank : -1], self.outputs))

    def reaches(self, conv: Contraction) -> list[int]:
        """How much of the padded source the tiles read."""
        axes = zip(conv.geometries, self.taps, self.counts(conv), self.outputs, strict=True)
        return [geometry._replace(taps=taps).reach(count * size) for geometry, taps, count, size in axes]


def _in_tiles(view: View, first: int, counts: Shape, spacings: Sequence[int], extents: Sequence[int]) -> View:
    """(*batch, *spatial, ...) as (*batch, *tiles, *places in a tile, ...)."""
    axes, end = view.axes, first + len(counts)
    strides = view.strides[first:end]
    tiles = [(count, gap * stride) for count, gap, stride in zip(counts, spacings, strides, strict=True)]
    return view.with_axes([*axes[:first], *tiles, *zip(extents, strides, strict=True), *axes[end:]])


def _pixel_norms(conv: Contraction, filters: Filters) -> tuple[Primitive, View]:
    """The view is (*batch, *spatial, 2): each pixel's magnitude and energy, weighted as the filters are."""
    *outer, width, _ = conv.source.shape
    rank = len(outer)
    planes = View.laid_out((*outer, width, 2), F32, [*range(rank), rank + 1, rank])
    scales = filters.depth_scales.reshape(*filters.depth_scales.shape[:-1], *[1] * len(conv.geometries), -1)
    pixels = load(conv.source)
    both = norms([pixels * constant(scales)])
    if scales.min() < _LEAST_SCALE:
        both = both[0], norms([pixels * constant(np.maximum(scales, _LEAST_SCALE))])[1]
    stores = tuple(Store(planes.along(-1, slice(n, n + 1)), value) for n, value in enumerate(both))
    return PixelNorms(conv.source.shape, stores, (rank + 1,)), planes


def _at_each_tap(planes: View, first: int, taps: Shape, conv: Contraction, axes: range) -> list[View]:
    """The view moved to each tap along some axes."""
    moves = [range(0, taps[n] * conv.geometries[n].dilation, conv.geometries[n].dilation) for n in axes]
    strides = [planes.strides[first + n] for n in axes]
    return [planes._replace(offset=planes.offset + int(np.dot(move, strides))) for move in product(*moves)]


def _strided(view: View, axis: int, extent: int, stride: int) -> View:
    axes = view.axes
    axes[axis] = (extent, view.strides[axis] * stride)
    return view.with_axes(axes)


def _summed_across(conv: Contraction, tiling: WinogradTiling, planes: View) -> tuple[Primitive, View]:
    """The norms, summed over the taps along the last spatial axis."""
    first, axes = conv.batch_rank, range(len(conv.geometries))[-1:]
    last, width = first + axes[0], tiling.counts(conv)[-1] * tiling.outputs[-1]
    rows = View.laid_out((*planes.shape[:last], width, 2), F32, [*range(last), last + 1, last])
    stores = []
    for n, taps in enumerate((conv.taps, tiling.taps)):
        moved = _at_each_tap(planes.at(-1, n), first, taps, conv, axes)
        terms = [load(_strided(each, last, width, conv.geometries[-1].stride)) for each in moved]
        stores.append(Store(rows.at(-1, n), total(terms)))
    return WindowNorms(rows.shape[:-1], tuple(stores)), rows


def _window_norms(
    conv: Contraction, filters: Filters, tiling: WinogradTiling
) -> tuple[list[Primitive], Expr, Expr]:
    """Each window's magnitude and energy over (*batch, *tiles, *places in a tile), after these kernels."""
    first, counts, outputs = conv.batch_rank, tiling.counts(conv), tiling.outputs
    measure, planes = _pixel_norms(conv, filters)
    measures, axes, strides = [measure], range(len(counts)), [each.stride for each in conv.geometries]
    if math.prod(conv.taps) > max(MAX_INLINE_TAPS, *conv.taps):
        measure, planes = _summed_across(conv, tiling, planes)
        measures, axes, strides[-1] = [*measures, measure], axes[:-1], 1

    def summed(plane: View, taps: Shape) -> Expr:
        views = _at_each_tap(plane, first, taps, conv, axes)
        for axis, stride in enumerate(strides):
            views = [_strided(view, first + axis, counts[axis] * outputs[axis], stride) for view in views]
        return total([load(_in_tiles(view, first, counts, outputs, outputs)) for view in views])

    return measures, summed(planes.at(-1, 0), conv.taps), summed(planes.at(-1, 1), tiling.taps)


def check_tiles(conv: Contraction, filters: Filters, tiling: WinogradTiling) -> tuple[list[Primitive], View]:
    """Kernels that decide for each tile whether it is trusted, and their verdicts as (*batch, *tiles).

    The source must be padded to the tiling's `reaches`.
    """
    measures, magnitude, energy = _window_norms(conv, filters, tiling)
    verdicts = Tensor((*conv.shape[: conv.batch_rank], *tiling.counts(conv)), BOOL)
    shape, rank = (*verdicts.shape, *tiling.outputs), len(verdicts.shape)
    sure = filters.conditioning.sure_magnitude(magnitude, energy)
    if (inside := is_output(conv, shape, tiling.outputs)) is not None:
        sure = select(inside, sure, np.inf)
    # The mean also brings any NaN along.
    tile_energy = energy.reduce("max") + energy.reduce("add") * (1 / math.prod(tiling.outputs))
    trusted = filters.conditioning.is_enough(sure.reduce("min"), tile_energy, tiling.least_terms)
    by_tile = View.of(verdicts, (*verdicts.shape, *[1] * len(tiling.outputs)))
    check = TileCheck(shape, store(by_tile, trusted), tuple(range(rank, len(shape))))
    if (axis := vector_axis(conv.stores[0].view)) == rank:
        return [*measures, check], View.of(verdicts)
    # Vectors run along this axis, so all its tiles go the same way.
    lines = View.of(Tensor((*verdicts.shape[:axis], 1, *verdicts.shape[axis + 1 :]), BOOL))
    agree = TileCheck(verdicts.shape, store(lines, load(verdicts).reduce("min")), (axis,))
    return [*measures, check, agree], lines.broadcast_to(verdicts.shape)


def fallback(conv: Contraction, tiling: WinogradTiling, verdicts: View) -> Contraction:
    """The plain convolution of the tiles that are not trusted."""
    first, counts, outputs = conv.batch_rank, list(tiling.counts(conv)), list(tiling.outputs)
    for n, (extent, stride) in enumerate(verdicts.axes[first:]):
        if not stride and outputs[n] == 1:
            counts[n], outputs[n] = 1, extent
    spacings = [size * geometry.stride for size, geometry in zip(outputs, conv.geometries, strict=True)]
    reaches = [geometry.reach(size) for size, geometry in zip(outputs, conv.geometries, strict=True)]
    axes = conv.weights.axes
    tiled = conv.reindexed(
        lambda view: _in_tiles(view, first, tuple(counts), outputs, outputs),
        source=_in_tiles(conv.source, first, tuple(counts), spacings, reaches),
        weights=conv.weights.with_axes([*axes[:first], *((n, 0) for n in counts), *axes[first:]]),
    )
    stores = tiled.stores
    if (inside := is_output(conv, tiled.shape, tuple(outputs))) is not None:
        stores = tuple(Store(view, predicated(value, inside, accumulator(F32))) for view, value in stores)
    tiles = [*verdicts.axes[:first], *zip(counts, verdicts.strides[first:], strict=True)]
    trusted = load(verdicts.with_axes([*tiles, *[(1, 0)] * (len(outputs) + 1)]))
    return replace(tiled, stores=gated(stores, ~trusted))
