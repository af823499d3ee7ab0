"""Chooses the tiles of a Winograd convolution, by their cost and by how much they amplify rounding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from neurun.backend.cpu.codegen.dots import byte_dot
from neurun.backend.cpu.codegen.gemm.tiles import GemmProblem, choose_tile
from neurun.backend.cpu.passes.scaling import best_cycles, paired_words_cycles
from neurun.backend.cpu.passes.sliding import vector_axis
from neurun.backend.cpu.passes.winograd.toom_cook import (
    MAX_POINTS,
    Filtering,
    filtering,
    strided_filtering,
    whole_filtering,
)
from neurun.backend.cpu.target import Target
from neurun.ir.primitives import Contraction, WindowGeometry
from neurun.ir.tensor import F32, Shape
from neurun.ir.view import ceil_div

MAX_AMPLIFICATION = (36, 9)  # More would often trip the guard; or, if reduced, err by 5e-3 of the largest.
TYPICAL_SIDE_BY_DEPTH, MIN_TYPICAL_SIDE = 56 * 64, 12
MAX_PRODUCTS = 64
WORTH = 0.9  # Of the plain product's time.


class AxisPlan(NamedTuple):
    """How one axis is done. A long filter is `groups` filters, each as long as a tile, a tile apart."""

    form: Filtering
    groups: int
    stride: int = 1
    dilation: int = 1

    def tiles(self, outputs: int) -> int:
        return ceil_div(outputs, self.form.outputs)

    @property
    def geometry(self) -> WindowGeometry:
        return WindowGeometry(self.groups, self.stride, self.dilation)

    def source_tiles(self, outputs: int) -> int:
        return self.geometry.reach(self.tiles(outputs))


def _plans(geometry: WindowGeometry, outputs: int, transformable: bool, whole: bool) -> list[AxisPlan]:
    plans = [AxisPlan(filtering(1, 1), geometry.taps, geometry.stride, geometry.dilation)]
    if transformable and geometry.taps > 1 and geometry.stride == geometry.dilation == 1:
        if whole:
            return plans + [AxisPlan(whole_filtering(size), 1) for size in (2, 4) if geometry.taps == 3]
        sizes = range(2, min(outputs, MAX_POINTS + 1 - geometry.taps) + 1)
        plans += [AxisPlan(filtering(size, geometry.taps), 1) for size in sizes]
        plans += [
            AxisPlan(filtering(size, size), ceil_div(geometry.taps, size))
            for size in range(3, min(6, geometry.taps - 1))
        ]
    elif transformable and not whole and geometry.dilation == 1 < geometry.stride < geometry.taps:
        sizes = range(2, min(outputs, MAX_POINTS + 1 - ceil_div(geometry.taps, geometry.stride)) + 1)
        plans += [AxisPlan(strided_filtering(size, geometry.taps, geometry.stride), 1) for size in sizes]
    return plans


def _cycles(
    conv: Contraction, shape: Shape, plans: Sequence[AxisPlan], target: Target, planar: bool
) -> float:
    batch, spatial, channels = (
        math.prod(shape[: conv.batch_rank]),
        shape[conv.batch_rank : -1],
        shape[-1],
    )
    products, groups = math.prod(p.form.size for p in plans), math.prod(p.groups for p in plans)
    tiles = [plan.tiles(n) for plan, n in zip(plans, spatial, strict=True)]
    count, depth = batch * math.prod(tiles), groups * conv.depth
    rows = count if groups == 1 else tiles[-1]
    size = 2 if target.reduced else 4  # Of a weight.
    if conv.dtype != F32:
        group = 4 if products == 1 and byte_dot(target) else 2 if target.is_x86 else 1
        size = 1 if group == 4 else 2
        problem = GemmProblem(
            products * count // rows, rows, channels, groups, conv.depth, target.lanes, group, True
        )
        gemm = choose_tile(problem._replace(suits_matrix_unit=True), target).cycles
        gemm = min(gemm, paired_words_cycles(problem, target)) if products > 1 else gemm
    elif planar:
        gemm = choose_tile(
            GemmProblem(products * count // tiles[-1], channels, tiles[-1], 1, depth, target.lanes, 1), target
        ).cycles
    else:
        gemm = best_cycles(
            GemmProblem(products * count // rows, rows, channels, groups, conv.depth, target.lanes, 1, True),
            target,
        )
    cached = target.caches.l2_winograd_bytes
    fetch = max(0, products * depth * channels * size - cached) / target.transfers.memory_bytes_per_cycle
    cycles = max(gemm, fetch) + 0.3 * min(gemm, fetch)
    if products == 1:
        return cycles * WORTH
    sources = batch * math.prod(plan.source_tiles(n) for plan, n in zip(plans, spatial, strict=True))
    flat = planar or plans[-1].form.size == 1
    vectors = sources * (conv.depth / target.lanes if flat else ceil_div(conv.depth, target.lanes))
    vectors += count * (channels / target.lanes if planar else ceil_div(channels, target.lanes))
    if products * depth * channels * size > cached:
        cycles += (
            max(0, products * vectors * target.vector_bytes - cached)
            * target.transfers.scattered_spill_cycles_per_byte
        )
    return (
        cycles
        + products * vectors * target.core.transform_cycles[min(2, sum(plan.form.size > 1 for plan in plans))]
    )


def _planned_shape(conv: Contraction, target: Target) -> Shape:
    """Weights that serve any shape are transformed for the image that a usual network has at this depth."""
    if not target.any_shape:
        return conv.shape
    pixels = max(TYPICAL_SIDE_BY_DEPTH / max(conv.depth, 32), MIN_TYPICAL_SIDE) ** 2
    side = round(pixels ** (1 / max(1, sum(taps > 1 for taps in conv.taps))))
    return *[1] * conv.batch_rank, *(side if taps > 1 else 1 for taps in conv.taps), conv.shape[-1]


def planned_pixels(conv: Contraction, target: Target) -> int:
    return math.prod(_planned_shape(conv, target)[:-1])


def choose_plans(
    conv: Contraction, target: Target, is_accurate: Callable[[Sequence[AxisPlan]], bool]
) -> tuple[float, Sequence[AxisPlan]]:
    """The cycles, and a plan for each axis."""
    # Vectors must not run along a transformed axis.
    vectors = vector_axis(conv.stores[0].view) - conv.batch_rank
    shape, last = _planned_shape(conv, target), len(conv.geometries) - 1
    planar = vectors == last
    spatial = enumerate(zip(conv.geometries, shape[conv.batch_rank : -1], strict=True))
    plain, *choices = product(
        *(
            _plans(geometry, n, last - 1 <= axis != vectors, conv.dtype != F32)
            for axis, (geometry, n) in spatial
        )
    )
    allowed = [
        plans
        for plans in choices
        if math.prod(plan.form.size for plan in plans) <= MAX_PRODUCTS
        and (
            conv.dtype != F32
            or math.prod(plan.form.amplification for plan in plans) <= MAX_AMPLIFICATION[target.reduced]
        )
        and is_accurate(plans)
    ]

    def multiplications(plans: Sequence[AxisPlan]) -> float:
        sizes = shape[conv.batch_rank : -1]
        return math.prod(
            plan.form.size * plan.groups * plan.tiles(n) for plan, n in zip(plans, sizes, strict=True)
        )

    # The model is too slow to ask about all: the plain form, and the two leanest of each size.
    by_size: dict[int, list[Sequence[AxisPlan]]] = {}
    for plans in sorted(allowed, key=multiplications):
        by_size.setdefault(math.prod(plan.form.size for plan in plans) // 6, []).append(plans)
    shortlist = [plain, *(plans for group in by_size.values() for plans in group[:2])]
    return min(
        ((_cycles(conv, shape, plans, target, planar), plans) for plans in shortlist), key=itemgetter(0)
    )
