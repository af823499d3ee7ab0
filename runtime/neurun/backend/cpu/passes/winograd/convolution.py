"""Convolutions as a map, a batch of smaller products, and another map."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from neurun.backend.cpu.passes.sliding import distinct_weights
from neurun.backend.cpu.passes.winograd.guard import Filters, WinogradTiling, check_tiles, fallback
from neurun.backend.cpu.passes.winograd.phases import by_phases, space_to_depth
from neurun.backend.cpu.passes.winograd.plans import AxisPlan, choose_plans, planned_pixels
from neurun.backend.cpu.passes.winograd.toom_cook import WholeFiltering
from neurun.backend.cpu.primitives import WinogradGemms, WinogradInput, WinogradOutput, gated, predicated
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.unfolding import padded
from neurun.ir.expr import Expr, accumulator, load, position, rewrite
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive, Store, store
from neurun.ir.tensor import F32, I16, I32, Shape, Tensor
from neurun.ir.view import View, ceil_div
from neurun.plan.weights import Derived, fingerprint, remembered

MIN_CYCLES = 20_000


def _along_each_axis(
    values: np.ndarray, steps: Sequence[Callable[[Sequence[Expr]], list[Expr]]]
) -> np.ndarray:
    for axis, step in enumerate(steps):
        lines = np.moveaxis(values, axis, -1)
        done = np.array([step(list(line)) for line in lines.reshape(-1, lines.shape[-1])], object)
        values = np.moveaxis(done.reshape(*lines.shape[:-1], -1), -1, axis)
    return values


def _tiled(view: View, first: int, steps: Sequence[int], counts: Sequence[int], corner: Shape) -> View:
    """One position of every tile."""
    axes, offset = view.axes, 0
    for axis, (step, count, index) in enumerate(zip(steps, counts, corner, strict=True), first):
        axes[axis] = (count, view.strides[axis] * step)
        offset += index * view.strides[axis]
    return view.with_axes(axes, offset)


def _domain(
    like: View, first: int, plans: Sequence[AxisPlan], counts: Sequence[int], dtype: np.dtype
) -> View:
    """(products, *batch, *tiles, channels). A tile's products lie together, so that bands of tiles stream."""
    shape = (math.prod(plan.form.size for plan in plans), *like.shape[:first], *counts, like.shape[-1])
    last = max(axis for axis, plan in enumerate(plans, first + 1) if plan.form.size > 1)
    inner = [axis + 1 for axis in like.memory_order() if axis + 1 > last]
    strides, size = [0] * len(shape), 1
    for axis in [*range(1, last + 1), 0, *inner][::-1]:
        strides[axis], size = size, size * shape[axis]
        # Rows a multiple of a page apart would evict each other from the first-level cache.
        size += CACHE_LINE // dtype.itemsize if axis == 0 and size * dtype.itemsize % 1024 == 0 else 0
    return View(Tensor((size,), dtype), (), ()).with_axes(list(zip(shape, strides, strict=True)))


def _recipe(conv: Contraction, *how: object) -> bytes:
    weights = conv.weights.compact(conv.batch_rank)
    return fingerprint(weights, weights.shape, conv.scales, conv.dtype, *how)


def _transformed_weights(conv: Contraction, plans: Sequence[AxisPlan]) -> View:
    """(products, *batch, *groups, depth, channels)"""
    first, shape = conv.batch_rank, conv.weights.compact(conv.batch_rank).shape
    matrices = []
    for plan, taps in zip(plans, conv.taps, strict=True):
        spread = np.einsum("pt,gh->pght", plan.form.filter_matrix, np.eye(plan.groups))
        matrices.append(spread.reshape(plan.form.size, plan.groups, -1)[..., :taps])
    whole = reduce(np.kron, matrices).astype(F32)
    batch, (depth, channels), dtype = shape[:first], shape[-2:], F32 if conv.dtype == F32 else I16

    def transform() -> list[np.ndarray]:
        flat = np.moveaxis(
            distinct_weights(conv).reshape(math.prod(batch), -1, depth, channels), (1, 3), (0, 2)
        )
        return [(whole.reshape(-1, len(flat)) @ flat.reshape(len(flat), -1)).astype(dtype, copy=False)]

    shape = (len(whole), *(plan.groups for plan in plans), *batch, channels, depth)
    stored = View.of(Derived(shape, dtype, _recipe(conv, "transformed", whole, whole.shape), transform))
    count, rank = len(plans), len(stored.shape)
    arranged = stored.transpose([0, *range(1 + count, rank - 2), *range(1, 1 + count), rank - 1, rank - 2])
    return arranged.broadcast_to((len(whole), *conv.shape[:first], *arranged.shape[1 + first :]))


def _finishing_stores(
    conv: Contraction, plans: Sequence[AxisPlan], tiles: Sequence[int], sums: np.ndarray
) -> list[Store]:
    """The convolution's own stores for each position of a tile, predicated where the last tile overhangs."""
    first, stores, gain = conv.batch_rank, [], math.prod(plan.form.gain for plan in plans)
    shape = (*conv.shape[:first], *tiles, conv.shape[-1])
    for corner in np.ndindex(sums.shape):
        total = _divided(sums.item(corner), gain)

        def rule(expr: Expr, corner: Shape = corner, total: Expr = total) -> Expr:
            if expr.op is Op.ACCUMULATOR:
                return total
            return expr.with_view(lambda seen: _tiled(seen, first, sums.shape, tiles, corner))

        limits = [
            ceil_div(conv.shape[axis] - index, plan.form.outputs)
            for axis, (plan, index) in enumerate(zip(plans, corner, strict=True), first)
        ]
        conditions = [
            position(shape, axis) < limit for axis, limit in enumerate(limits, first) if limit < shape[axis]
        ]
        for view, value in zip(
            conv.writes(), rewrite((each.value for each in conv.stores), rule), strict=True
        ):
            value = predicated(value, reduce(Expr.__and__, conditions), total) if conditions else value
            stores.append(Store(_tiled(view, first, sums.shape, tiles, corner), value))
    return stores


def _is_exact(conv: Contraction) -> bool:
    """Whether integer transforms fit int16, and their results int32 once the gain's factors of two are in."""
    if conv.dtype != I32 or conv.source.dtype.itemsize > 1:
        return False
    sizes = np.abs(conv.weights.compact().array(), dtype=I32)
    largest_sum = int(sizes.sum(tuple(range(conv.batch_rank, sizes.ndim - 1))).max())
    return int(sizes.max()) * 12**2 < 2**15 and largest_sum * 255 < 2**25


def _divided(value: Expr, gain: int) -> Expr:
    """Exactly, modulo 2 ** 32: by the inverse of the gain's odd part, and a shift."""
    twos = (gain & -gain).bit_length() - 1
    return value * np.uint32(pow(gain >> twos, -1, 2**32)).view(I32) >> twos if gain > 1 else value


def _transformed(conv: Contraction, plans: Sequence[AxisPlan]) -> list[Primitive]:
    first, sizes = conv.batch_rank, tuple(plan.form.size for plan in plans)
    spacings = [plan.form.outputs * plan.form.stride for plan in plans]
    tiles = [plan.tiles(n) for plan, n in zip(plans, conv.shape[first:-1], strict=True)]
    counts = [plan.source_tiles(n) for plan, n in zip(plans, conv.shape[first:-1], strict=True)]
    steps, conv = padded(
        conv,
        conv.source_zero,
        [(n - 1) * step + size for n, step, size in zip(counts, spacings, sizes, strict=True)],
    )

    spread = _domain(conv.source, first, plans, counts, F32 if conv.dtype == F32 else I16)
    data = np.array(
        [
            load(_tiled(conv.source, first, spacings, counts, corner)).cast(spread.dtype) - conv.source_zero
            for corner in np.ndindex(sizes)
        ],
        object,
    )
    values = _along_each_axis(data.reshape(sizes), [plan.form.transform for plan in plans])
    steps.append(
        WinogradInput(spread.shape[1:], tuple(Store(spread.at(0, n), v) for n, v in enumerate(values.flat)))
    )

    products = _domain(conv.stores[0].view, first, plans, tiles, conv.dtype)
    weights, geometries = _transformed_weights(conv, plans), tuple(plan.geometry for plan in plans)
    stores = store(products, accumulator(conv.dtype))
    limit = None if conv.dtype == F32 else WholeFiltering.BYTE_LIMIT
    steps.append(
        WinogradGemms(products.shape, stores, spread, geometries, conv.dtype, weights, source_limit=limit)
    )

    loaded = np.array([load(products.at(0, n)) for n in range(products.shape[0])], object)
    sums = _along_each_axis(loaded.reshape(sizes), [plan.form.restore for plan in plans])
    return [*steps, WinogradOutput(products.shape[1:], tuple(_finishing_stores(conv, plans, tiles, sums)))]


def _tiling(conv: Contraction, plans: Sequence[AxisPlan], in_blocks: bool) -> WinogradTiling:
    """`in_blocks`: the plans are for the convolution after `space_to_depth`."""
    periods = [geometry.stride if in_blocks else 1 for geometry in conv.geometries]
    return WinogradTiling(
        tuple(plan.form.outputs for plan in plans),
        tuple(plan.form.taps * plan.groups * period for plan, period in zip(plans, periods, strict=True)),
        math.prod(plan.form.amplification for plan in plans),
        conv.depth * math.prod(periods) * math.prod(plan.groups for plan in plans),
    )


def _guarded(
    conv: Contraction, filters: Filters, plans: Sequence[AxisPlan], in_blocks: bool
) -> list[Primitive]:
    """The float form, with the plain sum for the tiles that need it."""
    tiling = _tiling(conv, plans, in_blocks)
    padding, conv = padded(conv, 0, tiling.reaches(conv))
    checks, verdicts = check_tiles(conv, filters, tiling)
    copies, deeper = space_to_depth(conv) if in_blocks else ([], conv)
    *steps, output = _transformed(deeper, plans)
    trusted = load(verdicts.insert_axis(len(verdicts.shape)))
    output = replace(output, stores=gated(output.stores, trusted))
    return [*padding, *checks, *copies, *steps, output, fallback(conv, tiling, verdicts)]


def _is_plain(plans: Sequence[AxisPlan]) -> bool:
    return all(plan.form.size == 1 for plan in plans)


def _in_floats(conv: Contraction, target: Target) -> list[Primitive]:
    if (filters := remembered(_recipe(conv, "filters"), partial(Filters.of, conv))) is None:
        return [conv]

    # A corner's window has the fewest terms.
    taps = math.prod(
        max(1, geometry.taps - ceil_div(geometry.leading_pad, geometry.dilation))
        for geometry in conv.geometries
    )

    def is_accurate(plans: Sequence[AxisPlan], in_blocks: bool = False) -> bool:
        least_terms = _tiling(conv, plans, in_blocks).least_terms * math.sqrt(math.prod(conv.taps) / taps)
        return filters.conditioning.suits(taps * conv.depth, least_terms)

    (cycles, plans), in_blocks = choose_plans(conv, target, is_accurate), False
    if conv.depth < target.lanes and all(s.dilation == 1 < s.stride < s.taps for s in conv.geometries):
        deeper = space_to_depth(conv)[1]
        deeper_cycles, deeper_plans = choose_plans(deeper, target, partial(is_accurate, in_blocks=True))
        pixels = conv.source.size / conv.depth * planned_pixels(conv, target) / math.prod(conv.shape[:-1])
        if deeper_cycles + pixels * target.core.transform_cycles[0] < cycles:
            plans, in_blocks = deeper_plans, True
    return [conv] if _is_plain(plans) else _guarded(conv, filters, plans, in_blocks)


def winograd(conv: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(conv, Contraction) or conv.weights.tensor.data is None or max(conv.taps) == 1:
        return [conv]
    flops = conv.flops * planned_pixels(conv, target) / math.prod(conv.shape[:-1])
    if flops < MIN_CYCLES * 4 * target.lanes or not (conv.source.dtype == F32 or _is_exact(conv)):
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
    return [conv] if _is_plain(plans) else _transformed(conv, plans)
