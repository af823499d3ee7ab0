"""A padded convolution is a GEMM over strided views: its taps become K axes, with no copy."""

from __future__ import annotations

from dataclasses import replace

from neurun.backend.cpu.codegen.dots import DOTS
from neurun.backend.cpu.codegen.evaluation import MAX_SHUFFLED_STRIDE
from neurun.backend.cpu.codegen.loops import store_views
from neurun.backend.cpu.passes.operands import materialized, vector_axis
from neurun.backend.cpu.primitives import Gemm, WinogradGemms
from neurun.compiler.primitives.unfolding import unfolded
from neurun.ir.expr import load
from neurun.ir.primitives import Contraction
from neurun.ir.view import View, join_axes, regrouped


def as_gemm(contraction: Contraction, dot: str, weights: View) -> Gemm:
    """The GEMM that a padded contraction is, with as few axes as memory allows."""
    first = contraction.batch_rank
    outer, taps = unfolded(contraction)
    source = contraction.source.with_axes(
        [*outer, (contraction.shape[-1], 0), *taps, contraction.source.axes[-1]]
    )
    spatial = [(extent, 0) for extent in contraction.shape[first:-1]]
    weights = weights.with_axes([*weights.axes[:first], *spatial, weights.axes[-1], *weights.axes[first:-1]])
    gemm = Gemm(
        contraction.shape,
        contraction.stores,
        source,
        weights,
        contraction.dtype,
        dot,
        contraction.source_zero,
    )
    if isinstance(contraction, WinogradGemms):
        gemm = replace(gemm, source_limit=contraction.source_limit, transformed=True)
    return with_joined_axes(_along_pixels(gemm))


def _along_pixels(gemm: Gemm) -> Gemm:
    """Where memory runs along the width, as in NCHW, vectors do too: the two operands change places."""
    width, rank = len(gemm.shape) - 2, len(gemm.shape)
    is_planar = vector_axis(gemm.stores[0].view) == width
    if gemm.dtype.kind != "f" or gemm.weights.tensor.data is None or not is_planar:
        return gemm
    if not 0 < gemm.source.strides[width] <= MAX_SHUFFLED_STRIDE or gemm.shape[width] < 4:
        return gemm

    dtype = DOTS[gemm.dot].source or gemm.weights.dtype

    def swapped(view: View) -> View:
        return view.transpose([*range(width), rank - 1, width, *range(rank, len(view.shape))])

    filters = materialized(gemm.weights, load(gemm.weights.compact()).cast(dtype))[1]
    return gemm.reindexed(swapped, source=swapped(filters), weights=swapped(gemm.source))


def with_joined_axes(gemm: Gemm) -> Gemm:
    source, weights, rank = gemm.source, gemm.weights, len(gemm.shape)
    terms = {name: view for name, view in gemm.operands.items() if name not in ("source", "weights")}
    order = sorted(range(rank - 1), key=lambda axis: not weights.strides[axis])
    groups = join_axes([source, weights, *terms.values(), *store_views(gemm)], order)
    if not groups or weights.strides[groups[-1][-1]]:
        groups.append([])
    groups.append([rank - 1])
    k_axes = range(rank, len(source.shape))
    k_groups, longest = join_axes([source, weights], k_axes), join_axes([source], k_axes)
    if weights.tensor.data is not None and k_groups != longest:  # Constants can take the source's layout.
        weights, k_groups = materialized(weights, load(weights.compact()))[1], longest
    if not k_groups or (DOTS[gemm.dot].group > 1 and source.strides[k_groups[-1][-1]] != 1):
        k_groups.append([])
    whole = groups + k_groups
    operands = {name: regrouped(view, groups) for name, view in terms.items()}
    operands |= {"source": regrouped(source, whole), "weights": regrouped(weights, whole)}
    return gemm.reindexed(lambda view: regrouped(view, groups), **operands)


def in_blocks(gemm: Gemm, scales: View) -> Gemm:
    blocks = (scales.shape[0], gemm.k_shape[0] // scales.shape[0])
    source, weights = gemm.source.split(-1, blocks), gemm.weights.split(-1, blocks)
    return replace(gemm, source=source, weights=weights, scales=scales)
