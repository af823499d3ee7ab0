"""Turns dilated and strided convolutions into plain ones, by dealing their pixels out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import mul

import numpy as np

from neurun.backend.cpu.passes.operands import distinct_weights
from neurun.compiler.primitives.unfolding import padded
from neurun.ir.primitives import Contraction, Primitive, WindowGeometry, assign
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View, ceil_div


def _deinterleaved(view: View, first: int, periods: Sequence[int], phases_first: bool) -> View:
    """Each spatial axis becomes two: a count of whole periods, and the phase within one."""
    for axis, period in reversed(list(enumerate(periods, first))):
        rounds = view.shape[axis] // period
        view = view.along(axis, slice(rounds * period)).split(axis, (rounds, period))
    end = first + 2 * len(periods)
    outer, inner = range(first + phases_first, end, 2), range(first + (not phases_first), end, 2)
    return view.transpose([*range(first), *outer, *inner, *range(end, len(view.shape))])


def by_phases(conv: Contraction) -> tuple[list[Primitive], Contraction]:
    """A dilated convolution is a batch of plain ones, each over every n-th pixel."""
    first, dilations = conv.batch_rank, [geometry.dilation for geometry in conv.geometries]
    primitives, conv = padded(conv, conv.source_zero)
    deinterleaved = partial(_deinterleaved, first=first, periods=dilations, phases_first=True)
    axes = conv.weights.axes
    weights = conv.weights.with_axes([*axes[:first], *((n, 0) for n in dilations), *axes[first:]])
    geometries = tuple(geometry._replace(dilation=1) for geometry in conv.geometries)
    return primitives, conv.reindexed(
        deinterleaved, source=deinterleaved(conv.source), weights=weights, geometries=geometries
    )


def space_to_depth(conv: Contraction) -> tuple[list[Primitive], Contraction]:
    """A strided float convolution is a plain one over blocks of pixels, each taken as one deeper pixel."""
    first, strides = conv.batch_rank, [geometry.stride for geometry in conv.geometries]
    geometries = tuple(
        WindowGeometry(ceil_div(geometry.taps, geometry.stride)) for geometry in conv.geometries
    )
    blocks = [geometry.reach(n) for geometry, n in zip(geometries, conv.shape[first:-1], strict=True)]
    reaches, depth = list(map(mul, blocks, strides)), math.prod(strides) * conv.k_per_tap
    primitives, conv = padded(conv, 0, reaches)
    reached = conv.source
    for axis, reach in enumerate(reaches, first):
        reached = reached.along(axis, slice(reach))
    pixels = _deinterleaved(reached, first, strides, phases_first=False)
    source = Tensor((*conv.shape[:first], *blocks, depth), F32)
    primitives.append(assign(View.of(source, pixels.shape), pixels))

    margins = (
        [(0, 0)] * first
        + [(0, -geometry.taps % geometry.stride) for geometry in conv.geometries]
        + [(0, 0)] * 2
    )
    whole = View.of(Tensor.constant(np.pad(distinct_weights(conv), margins)))
    taps = _deinterleaved(whole, first, strides, phases_first=False).array()
    weights = View.of(Tensor.constant(taps.reshape(*taps.shape[: first + len(geometries)], depth, -1)))
    weights = weights.broadcast_to((*conv.shape[:first], *weights.shape[first:]))
    return primitives, replace(
        conv, source=View.of(source), weights=weights, geometries=geometries, scales=None
    )
