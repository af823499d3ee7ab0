"""Decides which convolutions take Winograd's form, and puts the guard around those of floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from neurun.backend.cpu.passes.half_precision import suits_halves, with_half_sums
from neurun.backend.cpu.passes.winograd.guard import Filters, WinogradTiling, check_tiles, fallback
from neurun.backend.cpu.passes.winograd.phases import by_phases, space_to_depth
from neurun.backend.cpu.passes.winograd.plans import AxisPlan, choose_plans, planned_pixels
from neurun.backend.cpu.passes.winograd.transforms import recipe_of, transformed
from neurun.backend.cpu.primitives import gated
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.unfolding import padded
from neurun.ir.expr import load
from neurun.ir.primitives import Contraction, Primitive
from neurun.ir.tensor import F32, I32
from neurun.ir.view import ceil_div
from neurun.plan.packer import remembered


def _is_exact(conv: Contraction) -> bool:
    """Whether integer transforms fit int16, and their results int32 once the gain's factors of two are in."""
    if conv.dtype != I32 or conv.source.dtype.itemsize > 1:
        return False
    sizes = np.abs(conv.weights.compact().array(), dtype=I32)
    largest_sum = int(sizes.sum(tuple(range(conv.batch_rank, sizes.ndim - 1))).max())
    return int(sizes.max()) * 12**2 < 2**15 and largest_sum * 255 < 2**25


def _tiling(conv: Contraction, plans: Sequence[AxisPlan], in_blocks: bool) -> WinogradTiling:
    """`in_blocks`: the plans are for the convolution after `space_to_depth`."""
    periods = [geometry.stride if in_blocks else 1 for geometry in conv.geometries]
    return WinogradTiling(
        tuple(plan.form.outputs for plan in plans),
        tuple(plan.form.taps * plan.groups * period for plan, period in zip(plans, periods, strict=True)),
        math.prod(plan.form.amplification for plan in plans),
        conv.k_per_tap * math.prod(periods) * math.prod(plan.groups for plan in plans),
    )


def _rewritten(
    conv: Contraction, plans: Sequence[AxisPlan], in_blocks: bool, filters: Filters | None
) -> list[Primitive]:
    """The float form, with the plain sum for the tiles that need it.

    Without `filters` it is in float16 and has no guard, as reduced precision answers only to the largest sum.
    """
    tiling = _tiling(conv, plans, in_blocks)
    padding, conv = padded(conv, 0, tiling.reaches(conv))
    copies, deeper = space_to_depth(conv) if in_blocks else ([], conv)
    *stages, gemms, output = transformed(deeper, plans)
    if filters is None:
        assert isinstance(gemms, Contraction)
        return [*padding, *copies, *stages, with_half_sums(gemms), output]
    checks, verdicts = check_tiles(conv, filters, tiling)
    trusted = load(verdicts.insert_axis(len(verdicts.shape)).broadcast_to(output.shape))
    output = output.replaced(stores=gated(output.stores, trusted))
    return [*padding, *checks, *copies, *stages, gemms, output, fallback(conv, tiling, verdicts)]


def _is_plain(plans: Sequence[AxisPlan]) -> bool:
    return all(plan.form.size == 1 for plan in plans)


def _in_floats(conv: Contraction, target: Target) -> list[Primitive]:
    if (filters := remembered(recipe_of(conv, "filters"), partial(Filters.of, conv))) is None:
        return [conv]

    halves = suits_halves(conv, target)
    target = target if halves or not target.computes_halves else target._replace(reduced=False)
    # A corner's window has the fewest terms.
    taps = math.prod(
        max(1, geometry.taps - ceil_div(geometry.leading_pad, geometry.dilation))
        for geometry in conv.geometries
    )

    def is_accurate(plans: Sequence[AxisPlan], in_blocks: bool = False) -> bool:
        least_terms = _tiling(conv, plans, in_blocks).least_terms * math.sqrt(math.prod(conv.taps) / taps)
        return halves or filters.conditioning.suits(taps * conv.k_per_tap, least_terms)

    (cycles, plans), in_blocks = choose_plans(conv, target, is_accurate), False
    if conv.k_per_tap < target.lanes and all(s.dilation == 1 < s.stride < s.taps for s in conv.geometries):
        deeper = space_to_depth(conv)[1]
        deeper_cycles, deeper_plans = choose_plans(deeper, target, partial(is_accurate, in_blocks=True))
        pixels = conv.source.size / conv.k_per_tap * planned_pixels(conv, target) / math.prod(conv.shape[:-1])
        if deeper_cycles + pixels * target.core.transform_cycles[0] < cycles:
            plans, in_blocks = deeper_plans, True
    if _is_plain(plans):
        return [conv]
    return _rewritten(conv, plans, in_blocks, None if halves else filters)


def winograd(conv: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(conv, Contraction) or conv.weights.tensor.data is None or max(conv.taps) == 1:
        return [conv]
    flops = conv.flops * planned_pixels(conv, target) / math.prod(conv.shape[:-1])
    if flops < target.overheads.rewrite * 4 * target.lanes or not (
        conv.source.dtype == F32 or _is_exact(conv)
    ):
        return [conv]
    spatial = list(zip(conv.geometries, conv.shape[conv.batch_rank : -1], strict=True))
    if any(s.dilation > 1 for s, _ in spatial) and all(
        s.stride == 1 and n % s.dilation == 0 for s, n in spatial
    ):
        padding, plain = by_phases(conv)
        parts = winograd(plain, target)
        return [conv] if parts == [plain] else padding + parts
    if conv.dtype == F32:
        return _in_floats(conv, target)
    plans = choose_plans(conv, target, lambda plans: True)[1]
    return [conv] if _is_plain(plans) else transformed(conv, plans)
