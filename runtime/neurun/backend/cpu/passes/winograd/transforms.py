"""A convolution as an input transform, a batch of smaller GEMMs, and an output transform."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce

import numpy as np

from neurun.backend.cpu.passes.operands import distinct_weights
from neurun.backend.cpu.passes.winograd.overhang import is_output
from neurun.backend.cpu.passes.winograd.plans import AxisPlan
from neurun.backend.cpu.passes.winograd.toom_cook import WholeFiltering
from neurun.backend.cpu.primitives import WinogradGemms, WinogradInput, WinogradOutput, predicated
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.compiler.primitives.unfolding import padded
from neurun.ir.expr import Expr, accumulator, load, rewrite, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive, Store, store
from neurun.ir.tensor import F32, I16, I32, Shape, Tensor
from neurun.ir.view import View
from neurun.plan.packer import Derived, fingerprint

Transform = Callable[[Sequence[Expr]], list[Expr]]


@lru_cache(256)
def _traced(
    shape: Shape, dtype: np.dtype, *transforms: Transform
) -> tuple[list[Expr], list[Expr], np.ndarray]:
    """The transforms of stand-ins for a tile's values: those, the nodes that follow, and the results."""
    stand_ins = [accumulator(dtype) for _ in range(math.prod(shape))]
    values = np.array(stand_ins, object).reshape(shape)
    for axis, transform in enumerate(transforms):
        lines = np.moveaxis(values, axis, -1)
        done = np.array([transform(list(line)) for line in lines.reshape(-1, lines.shape[-1])], object)
        values = np.moveaxis(done.reshape(*lines.shape[:-1], -1), -1, axis)
    return stand_ins, walk(values.flat, set(stand_ins)), values


def _along_each_axis(values: list[Expr], shape: Shape, transforms: Sequence[Transform]) -> np.ndarray:
    """Layers share their forms, and copying a formula is much quicker than deriving it."""
    stand_ins, nodes, results = _traced(shape, values[0].dtype, *transforms)
    new = dict(zip(stand_ins, values, strict=True))
    renewed = new.__getitem__
    for expr in nodes:
        new[expr] = (
            Expr(expr.op, expr.dtype, tuple(map(renewed, expr.args)), expr.value) if expr.args else expr
        )
    return np.fromiter(map(renewed, results.flat), object).reshape(results.shape)


def _tiled(view: View, first: int, spacings: Sequence[int], counts: Sequence[int], corner: Shape) -> View:
    """One position of every tile."""
    axes, offset = view.axes, 0
    for axis, (spacing, count, index) in enumerate(zip(spacings, counts, corner, strict=True), first):
        axes[axis] = (count, view.strides[axis] * spacing)
        offset += index * view.strides[axis]
    return view.with_axes(axes, offset)


def _domain(
    like: View, first: int, plans: Sequence[AxisPlan], counts: Sequence[int], dtype: np.dtype
) -> View:
    """(products, *batch, *tiles, channels). A tile's products lie together, for depth-first tiling."""
    shape = (math.prod(plan.form.size for plan in plans), *like.shape[:first], *counts, like.shape[-1])
    last = max(axis for axis, plan in enumerate(plans, first + 1) if plan.form.size > 1)
    inner = [axis + 1 for axis in like.memory_order() if axis + 1 > last]
    strides, size = [0] * len(shape), 1
    for axis in [*range(1, last + 1), 0, *inner][::-1]:
        strides[axis], size = size, size * shape[axis]
        # Rows a multiple of a page apart would evict each other from the first-level cache.
        size += CACHE_LINE // dtype.itemsize if axis == 0 and size * dtype.itemsize % 1024 == 0 else 0
    return View(Tensor((size,), dtype), (), ()).with_axes(list(zip(shape, strides, strict=True)))


def recipe_of(conv: Contraction, *how: object) -> bytes:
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
    stored = View.of(Derived(shape, dtype, recipe_of(conv, "transformed", whole, whole.shape), transform))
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

        inside = is_output(conv, shape, sums.shape, corner)
        for view, value in zip(
            conv.writes(), rewrite((each.value for each in conv.stores), rule), strict=True
        ):
            value = value if inside is None else predicated(value, inside, total)
            stores.append(Store(_tiled(view, first, sums.shape, tiles, corner), value))
    return stores


def _divided(value: Expr, gain: int) -> Expr:
    """Exactly, modulo 2 ** 32: by the inverse of the gain's odd part, and a shift."""
    twos = (gain & -gain).bit_length() - 1
    return value * np.uint32(pow(gain >> twos, -1, 2**32)).view(I32) >> twos if gain > 1 else value


def _input_transform(conv: Contraction, plans: Sequence[AxisPlan]) -> tuple[list[Primitive], View]:
    first, sizes = conv.batch_rank, tuple(plan.form.size for plan in plans)
    spacings = [plan.form.outputs * plan.form.stride for plan in plans]
    counts = list(map(AxisPlan.source_tiles, plans, conv.shape[first:-1]))
    reaches = [(n - 1) * spacing + size for n, spacing, size in zip(counts, spacings, sizes, strict=True)]
    padding, conv = padded(conv, conv.source_zero, reaches)
    spread = _domain(conv.source, first, plans, counts, F32 if conv.dtype == F32 else I16)
    pixels = (load(_tiled(conv.source, first, spacings, counts, corner)) for corner in np.ndindex(sizes))
    data = [pixel.cast(spread.dtype) - conv.source_zero for pixel in pixels]
    values = _along_each_axis(data, sizes, [plan.form.transform for plan in plans])
    stores = tuple(Store(spread.at(0, n), value) for n, value in enumerate(values.flat))
    return [*padding, WinogradInput(spread.shape[1:], stores)], spread


def _output_transform(conv: Contraction, plans: Sequence[AxisPlan], products: View) -> Primitive:
    sizes, tiles = [plan.form.size for plan in plans], products.shape[1 + conv.batch_rank : -1]
    loaded = [load(products.at(0, n)) for n in range(products.shape[0])]
    sums = _along_each_axis(loaded, tuple(sizes), [plan.form.restore for plan in plans])
    return WinogradOutput(products.shape[1:], tuple(_finishing_stores(conv, plans, tiles, sums)))


def transformed(conv: Contraction, plans: Sequence[AxisPlan]) -> list[Primitive]:
    before, spread = _input_transform(conv, plans)
    tiles = list(map(AxisPlan.tiles, plans, conv.shape[conv.batch_rank : -1]))
    products = _domain(conv.stores[0].view, conv.batch_rank, plans, tiles, conv.dtype)
    weights, geometries = _transformed_weights(conv, plans), tuple(plan.geometry for plan in plans)
    stores, limit = (
        store(products, accumulator(conv.dtype)),
        None if conv.dtype == F32 else WholeFiltering.BYTE_LIMIT,
    )
    gemms = WinogradGemms(products.shape, stores, spread, geometries, conv.dtype, weights, source_limit=limit)
    return [*before, gemms, _output_transform(conv, plans, products)]
