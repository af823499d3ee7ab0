"""Chooses the tiles of a Winograd convolution, by their cost and by how much they amplify rounding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from neurun.backend.cpu.codegen.dots import DOTS, byte_dot, widening_byte_dot, word_dot
from neurun.backend.cpu.codegen.gemm.tiles import GemmProblem, choose_tile
from neurun.backend.cpu.passes.operands import vector_axis
from neurun.backend.cpu.passes.pairing import paired_words_cycles
from neurun.backend.cpu.passes.scaling import best_cycles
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
TYPICAL_SIDE_BY_DEPTH, MIN_TYPICAL_SIDE = 56 * 64, 7
MAX_PRODUCTS = 64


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


def _lanes(conv: Contraction, target: Target) -> int:
    return target.lanes * (2 if conv.dtype == F32 and target.computes_halves else 1)


def _gemm_cycles(
    conv: Contraction, shape: Shape, plans: Sequence[AxisPlan], target: Target, planar: bool
) -> tuple[float, int]:
    """The arithmetic between the transforms, and the bytes of its weights."""
    products, groups = math.prod(p.form.size for p in plans), math.prod(p.groups for p in plans)
    tiles = list(map(AxisPlan.tiles, plans, shape[conv.batch_rank : -1]))
    count, channels = math.prod([*shape[: conv.batch_rank], *tiles]), shape[-1]
    rows = count if groups == 1 and not (planar and conv.dtype == F32) else tiles[-1]
    lanes = _lanes(conv, target)
    problem = GemmProblem(products * count // rows, rows, channels, groups, conv.k_per_tap, lanes, 1, True)
    problem = problem._replace(by_lane=target.multiplies_by_lane)
    weights, size = products * problem.k * channels, 2 if target.reduced else 4
    if conv.dtype != F32:
        dot = DOTS[(products == 1 and (byte_dot(target) or widening_byte_dot(target))) or word_dot(target)]
        problem = problem._replace(group=dot.group, mixes_lanes=dot.mixes_lanes)
        plain = choose_tile(problem._replace(suits_matrix_unit=True), target).cycles
        paired = paired_words_cycles(problem, target) if products > 1 else math.inf
        return min(plain, paired), weights * (1 if problem.group == 4 else 2)
    if planar:
        swapped = GemmProblem(problem.batch, channels, rows, 1, problem.k, lanes, 1, by_lane=problem.by_lane)
        return choose_tile(swapped, target).cycles, weights * size
    return best_cycles(problem, target), weights * size


def _transformed_vectors(
    conv: Contraction, shape: Shape, plans: Sequence[AxisPlan], lanes: int, planar: bool
) -> float:
    """How many the two transforms make and take, for each of a tile's products."""
    batch, spatial, channels = math.prod(shape[: conv.batch_rank]), shape[conv.batch_rank : -1], shape[-1]
    inputs = conv.k_per_tap / lanes if planar or plans[-1].form.size == 1 else ceil_div(conv.k_per_tap, lanes)
    outputs = channels / lanes if planar else ceil_div(channels, lanes)
    sources, tiles = (
        math.prod(map(count, plans, spatial)) for count in (AxisPlan.source_tiles, AxisPlan.tiles)
    )
    return batch * sources * inputs + batch * tiles * outputs


def _cycles(
    conv: Contraction, shape: Shape, plans: Sequence[AxisPlan], target: Target, planar: bool
) -> float:
    """Weights that outgrow the cache come from memory, and then the tiles do not stay in it either."""
    gemm, weight_bytes = _gemm_cycles(conv, shape, plans, target, planar)
    cached, transfers = target.caches.l2_winograd_bytes, target.transfers
    fetch = max(0, weight_bytes - cached) / transfers.memory_bytes_per_cycle
    cycles = max(gemm, fetch) + transfers.winograd_fetch_drag * min(gemm, fetch)
    if not (sizes := [plan.form.size for plan in plans if plan.form.size > 1]):
        return cycles * target.core.winograd_worth
    vectors = math.prod(sizes) * _transformed_vectors(conv, shape, plans, _lanes(conv, target), planar)
    spilled = max(0, vectors * target.vector_bytes - cached) if fetch else 0
    cycles += spilled * transfers.scattered_spill_cycles_per_byte
    return cycles + vectors * target.core.transform_cycles[len(sizes)]


def _planned_shape(conv: Contraction, target: Target) -> Shape:
    """Weights that serve any shape are transformed for the image that a usual network has at this depth."""
    if not target.any_shape:
        return conv.shape
    pixels = max(TYPICAL_SIDE_BY_DEPTH / max(conv.k_per_tap, 32), MIN_TYPICAL_SIDE) ** 2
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
    outputs, whole = shape[conv.batch_rank : -1], conv.dtype != F32
    transformable = [last - 1 <= axis != vectors for axis in range(last + 1)]
    plain, *choices = product(*map(partial(_plans, whole=whole), conv.geometries, outputs, transformable))

    def multiplications(plans: Sequence[AxisPlan]) -> float:
        return math.prod(p.form.size * p.groups * p.tiles(n) for p, n in zip(plans, outputs, strict=True))

    # The model is too slow to ask about all: the plain form, and the two leanest of each size.
    by_size: dict[int, list[Sequence[AxisPlan]]] = {}
    for plans in sorted(choices, key=multiplications):
        products = math.prod(plan.form.size for plan in plans)
        is_mild = whole or math.prod(p.form.amplification for p in plans) <= MAX_AMPLIFICATION[target.reduced]
        if products <= MAX_PRODUCTS and is_mild and is_accurate(plans):
            by_size.setdefault(products // 6, []).append(plans)
    shortlist = [plain, *(plans for group in by_size.values() for plans in group[:2])]
    return min(
        ((_cycles(conv, shape, plans, target, vectors == last), plans) for plans in shortlist),
        key=itemgetter(0),
    )
