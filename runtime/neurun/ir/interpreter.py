"""The meaning of the primitives, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial, reduce

import numpy as np

from neurun.ir.evaluate import Disturb, addresses, evaluate, reduction_identity
from neurun.ir.primitives import Contraction, Primitive, Reduction, Scatter, Sliding, Window, WindowGeometry
from neurun.ir.tensor import F64, I64, Tensor
from neurun.ir.view import View

Values = dict[Tensor, np.ndarray]
SLAB_ELEMENTS = 1 << 17


def interpret(primitives: Iterable[Primitive], values: Values) -> Values:
    """Adds every tensor that the primitives write to `values`. Float sums are formed in float64."""
    constant = lru_cache(8)(_constant)  # A sequence multiplies by the same few weights at every step.
    for each in primitives:
        sums = accumulate(each, *terms_of(each, values, F64, constant)) if isinstance(each, Sliding) else None
        perform(each, values, sums)
    return values


def perform(
    primitive: Primitive,
    values: Values,
    accumulated: np.ndarray | None = None,
    disturb: Disturb | None = None,
) -> None:
    """One primitive's stores, given its accumulator."""
    for view in primitive.writes():
        if view.tensor not in values:
            values[view.tensor] = np.zeros(view.tensor.shape, view.dtype)
    if isinstance(primitive, Scatter):
        _scatter(primitive, values)
        return
    axes = primitive.axes if isinstance(primitive, Reduction) else ()
    if any(not extent and axis not in axes for axis, extent in enumerate(primitive.shape)):
        return
    _store(primitive, axes, values, accumulated, disturb)


def _store(
    primitive: Primitive,
    axes: tuple[int, ...],
    values: Values,
    accumulated: np.ndarray | None,
    disturb: Disturb | None,
) -> None:
    """A large one goes in slabs, whose temporaries stay in the cache."""
    size = math.prod(primitive.shape)
    divisible = [axis for axis, extent in enumerate(primitive.shape) if extent > 1 and axis not in axes]
    if size > 2 * SLAB_ELEMENTS and divisible:
        axis, extent = divisible[0], primitive.shape[divisible[0]]
        step = max(extent * SLAB_ELEMENTS // size, 1)
        for part in (slice(start, start + step) for start in range(0, extent, step)):
            sums = None if accumulated is None else accumulated[(slice(None),) * axis + (part,)]
            _store(
                primitive.reindexed(partial(View.along, axis=axis, part=part)), axes, values, sums, disturb
            )
        return
    stores = [each for each in primitive.stores if each.view.tensor.size]
    results = [evaluate(value, values, axes, accumulated, disturb) for _, value in stores]
    if len(results) > 1:  # One store may overwrite what another has loaded.
        results = [result.copy() for result in results]
    for (view, _), result in zip(stores, results, strict=True):
        target = view.compact()  # A row's one result is stored once, even if the row is empty.
        once = tuple(map(slice, target.shape[len(view.shape) - result.ndim :]))
        target.array(values[view.tensor])[...] = result[once]


def _scatter(primitive: Scatter, values: Values) -> None:
    def at(turn: tuple[int, ...], view: View) -> View:
        return reduce(lambda part, index: part.at(0, index), turn, view)

    for turn in np.ndindex(primitive.shape[: primitive.ordered]):
        ((view, placed),) = primitive.reindexed(partial(at, turn), ordered=0).stores
        value, distance, wanted = (evaluate(each, values) for each in placed.args)
        if wanted.all():
            values[view.tensor].reshape(-1)[addresses(view) + distance] = value


def _constant(view: View, dtype: np.dtype) -> np.ndarray:
    return view.array().astype(dtype, copy=False)


def terms_of(
    primitive: Sliding, values: Values, floats: np.dtype, constant: Callable[..., np.ndarray] = _constant
) -> tuple[np.ndarray, np.ndarray | None]:
    """The source and the weights as the numbers that are combined. Float sums are formed in `floats`."""
    # Sums of products of 16-bit integers are exact in float64, where BLAS can form them.
    narrow = isinstance(primitive, Contraction) and primitive.source.dtype.itemsize <= 2
    working = floats if primitive.dtype.kind == "f" else F64 if narrow else I64

    def read(view: View) -> np.ndarray:
        known = values.get(view.tensor)
        return constant(view, working) if known is None else view.array(known).astype(working, copy=False)

    source = read(primitive.source) - primitive.source_zero
    if not (view := primitive.operands.get("weights")):
        return source, None
    rank = primitive.batch_rank if isinstance(primitive, Contraction) else 0
    weights = read(view.compact(rank))  # Those that a batch shares are read once.
    if isinstance(primitive, Contraction) and primitive.scales:
        weights = weights * read(primitive.scales).repeat(primitive.k_per_tap // primitive.scales.shape[0], 0)
    return source, weights


def accumulate(primitive: Sliding, source: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    combine = primitive.combine if isinstance(primitive, Window) else "add"
    total = np.zeros(primitive.shape, source.dtype)  # It takes no memory until it is written.
    if combine != "add":
        total.fill(reduction_identity(combine, primitive.dtype))
    rank = primitive.batch_rank
    batch = (slice(None),) * rank
    for tap in np.ndindex(primitive.taps):
        spans = map(_overlap, primitive.geometries, tap, total.shape[rank:], source.shape[rank:])
        written, read = zip(*spans, strict=True)
        part, terms = total[batch + written], source[batch + read]
        if not part.size or not terms.size:
            continue
        if weights is not None and isinstance(primitive, Contraction):
            rows = terms.reshape(*terms.shape[:rank], -1, primitive.k_per_tap)
            terms = (rows @ np.ascontiguousarray(weights[batch + tap].mT).mT).reshape(part.shape)
            if math.prod(primitive.taps) == 1 and part.size == total.size:
                total = terms
                continue
        elif weights is not None:
            terms = terms * weights[tap]
        (np.fmax if combine == "max" else np.add)(part, terms, out=part)
    return (total if primitive.dtype.kind == "f" else total.astype(I64)).astype(primitive.dtype, copy=False)


def _overlap(geometry: WindowGeometry, tap: int, outputs: int, extent: int) -> tuple[slice, slice]:
    """The outputs for which this tap lies inside the source, and the positions that they read."""
    shift = tap * geometry.dilation - geometry.leading_pad
    first = max(-(shift // geometry.stride), 0)
    end = max(min(-((shift - extent) // geometry.stride), outputs), first)
    return slice(first, end), slice(
        first * geometry.stride + shift, end * geometry.stride + shift, geometry.stride
    )
