"""Brings convolutions and pools to the forms that have kernels: padded, typed and unfolded into strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.dots import DOTS, byte_dot
from neurun.backend.cpu.codegen.evaluation import MAX_SHUFFLED_STRIDE
from neurun.backend.cpu.codegen.gemm.kernel import FEW_ROWS
from neurun.backend.cpu.codegen.loops import store_views
from neurun.backend.cpu.codegen.windows import suits_stencil
from neurun.backend.cpu.primitives import Gemm, WinogradGemms
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.unfolding import as_reduction, padded, unfolded
from neurun.ir.evaluate import evaluate, reduction_identity
from neurun.ir.expr import Expr, load
from neurun.ir.primitives import Contraction, Primitive, Window, WindowGeometry, assign
from neurun.ir.tensor import F16, F32, I8, I16, I32, U8, U16, Tensor
from neurun.ir.view import View, join_axes, regrouped

MIN_NARROWED_WEIGHTS = 1 << 16


def materialized(view: View, value: Expr, order: Sequence[int] | None = None) -> tuple[list[Primitive], View]:
    """A new tensor to use in place of the view. `value` is an expression over `view.compact()`."""
    shape = view.compact().shape
    order = range(len(shape)) if order is None else order
    copy = View.laid_out(shape, value.dtype, order)
    if view.tensor.data is None:
        return [assign(copy, value)], copy.broadcast_to(view.shape)
    copy.tensor.data = np.ascontiguousarray(np.broadcast_to(evaluate(value), shape).transpose(order))
    return [], copy.broadcast_to(view.shape)


def vector_axis(view: View) -> int:
    """The axis along which its elements lie closest."""
    return view.memory_order()[-1]


def lower_window(window: Primitive, target: Target) -> list[Primitive]:
    """A window that the stencil kernel does not take is a reduction over its taps."""
    if not isinstance(window, Window):
        return [window]
    if len(window.geometries) == 1:
        axis = window.batch_rank
        weights = window.weights and window.weights.insert_axis(0)
        geometries = (WindowGeometry(), *window.geometries)
        window = window.reindexed(
            lambda v: v.insert_axis(axis),
            source=window.source.insert_axis(axis),
            geometries=geometries,
            weights=weights,
        )
    if suits_stencil(window):
        return [window]
    blank = window.source_zero if window.combine == "add" else reduction_identity("max", window.source.dtype)
    steps, window = padded(window, blank)
    return [*steps, as_reduction(window)]


def _choose_dot(contraction: Contraction, target: Target) -> str:
    source, weights = contraction.source, contraction.weights
    dot: str | None
    if contraction.scales and source.dtype.kind != "f" and weights.dtype == I8:
        many = math.prod(contraction.shape[:-1]) > FEW_ROWS
        dot = byte_dot(target) or ("int16" if target.is_x86 and many else "plain")
        block = contraction.depth // contraction.scales.shape[0]
        return dot if max(contraction.taps) == 1 and block % DOTS[dot].group == 0 else "plain"
    if contraction.dtype != I32 or source.dtype.itemsize > 2 or weights.dtype.itemsize > 2:
        return "plain"
    if weights.tensor.data is not None and source.dtype in (I8, U8) and (dot := byte_dot(target)):
        if weights.dtype == I8:
            return dot
        if (
            np.ptp(
                weights.compact().array().astype(I32),
                tuple(range(contraction.batch_rank, len(weights.shape) - 1)),
            ).max()
            < 256
        ):
            return dot
    fits = source.dtype in (I8, U8) or (source.dtype == I16 and not contraction.source_zero)
    pairs = weights.tensor.data is not None or contraction.depth % 2 == 0
    return "int16" if target.is_x86 and fits and pairs and weights.dtype != U16 else "plain"


def prepare_contraction(contraction: Primitive, target: Target) -> list[Primitive]:
    """Gives a contraction's source the type that its multiply-add takes, and its padding."""
    if not isinstance(contraction, Contraction):
        return [contraction]
    dot, source, zero = (
        DOTS[dot_name := _choose_dot(contraction, target)],
        contraction.source,
        contraction.source_zero,
    )
    value = unchanged = load(source.compact())
    if dot_name == "int16":
        value, zero = value.cast(I16) - zero, 0
    elif zero and contraction.weights.tensor.data is None:
        value, zero = value.cast(I32) - zero, 0
    elif dot_name == "plain" and contraction.dtype == F32:
        value = value.cast(F32)
    steps: list[Primitive] = []
    if (
        value is not unchanged
        or source.tensor.data is not None
        or (dot.group > 1 and source.strides[-1] != 1 < contraction.depth)
    ):
        steps, source = materialized(source, value)
    padding, contraction = padded(replace(contraction, source=source, source_zero=zero), zero)
    if steps and padding:  # One kernel converts and places it.
        steps, padding[-1] = [], assign(padding[-1].stores[0].view, value)
    return [*steps, *padding, contraction]


def real_weights(contraction: Contraction) -> View:
    """Float weights, with their scales applied."""
    weights, scales = contraction.weights, contraction.scales
    if contraction.dtype != F32 or (weights.dtype == F32 and not scales):
        return weights
    values = weights.compact().array().astype(F32)
    if scales:
        values *= scales.array().repeat(contraction.depth // scales.shape[0], 0)
    return View.of(Tensor.constant(values)).broadcast_to(weights.shape)


def distinct_weights(contraction: Contraction) -> np.ndarray:
    """`real_weights`, with extent 1 on the batch axes that share them."""
    return real_weights(contraction).compact(contraction.batch_rank).array()


def as_product(contraction: Contraction, dot: str, weights: View) -> Gemm:
    """The product that a padded contraction is, with as few axes as memory allows."""
    first = contraction.batch_rank
    outer, taps = unfolded(contraction)
    source = contraction.source.with_axes(
        [*outer, (contraction.shape[-1], 0), *taps, contraction.source.axes[-1]]
    )
    spatial = [(extent, 0) for extent in contraction.shape[first:-1]]
    weights = weights.with_axes([*weights.axes[:first], *spatial, weights.axes[-1], *weights.axes[first:-1]])
    product = Gemm(
        contraction.shape,
        contraction.stores,
        source,
        weights,
        contraction.dtype,
        dot,
        contraction.source_zero,
    )
    if isinstance(contraction, WinogradGemms):
        product = replace(product, source_limit=contraction.source_limit, transformed=True)
    return with_joined_axes(_along_pixels(product))


def _along_pixels(product: Gemm) -> Gemm:
    """Where memory runs along the width, as in NCHW, vectors do too: the two operands change places."""
    width, rank = len(product.shape) - 2, len(product.shape)
    if (
        product.dtype != F32
        or product.weights.tensor.data is None
        or vector_axis(product.stores[0].view) != width
    ):
        return product
    if not 0 < product.source.strides[width] <= MAX_SHUFFLED_STRIDE or product.shape[width] < 4:
        return product

    def swapped(view: View) -> View:
        return view.transpose([*range(width), rank - 1, width, *range(rank, len(view.shape))])

    filters = materialized(product.weights, load(product.weights.compact()))[1]
    return product.reindexed(swapped, source=swapped(filters), weights=swapped(product.source))


def with_joined_axes(product: Gemm) -> Gemm:
    source, weights, rank = product.source, product.weights, len(product.shape)
    terms = {name: view for name, view in product.operands.items() if name not in ("source", "weights")}
    order = sorted(range(rank - 1), key=lambda axis: not weights.strides[axis])
    groups = join_axes([source, weights, *terms.values(), *store_views(product)], order)
    if not groups or weights.strides[groups[-1][-1]]:
        groups.append([])
    groups.append([rank - 1])
    depth = join_axes([source, weights], range(rank, len(source.shape)))
    # Constant weights can take whatever layout suits the source.
    if weights.tensor.data is not None and depth != (
        longer := join_axes([source], range(rank, len(source.shape)))
    ):
        weights, depth = materialized(weights, load(weights.compact()))[1], longer
    if not depth or (DOTS[product.dot].group > 1 and source.strides[depth[-1][-1]] != 1):
        depth.append([])
    whole = groups + depth
    operands = {name: regrouped(view, groups) for name, view in terms.items()}
    operands |= {"source": regrouped(source, whole), "weights": regrouped(weights, whole)}
    return product.reindexed(lambda view: regrouped(view, groups), **operands)


def _with_headroom(contraction: Contraction) -> tuple[list[Primitive], Contraction]:
    """A sum that is scaled only at its end could overflow before. So the source takes part of the scales.

    That part is a power of two, which changes no digit.
    """
    source, scales = contraction.source, contraction.scales
    if not scales or source.dtype != F32:
        return [], contraction
    table = scales.array()
    growth = contraction.depth // len(table) * np.iinfo(contraction.weights.dtype).max
    factor = 2.0 ** math.floor(math.log2(np.fmin(np.fmax(np.abs(table).min(), 1 / growth), 1)))
    steps, source = materialized(source, load(source.compact()) * factor)
    return steps, replace(contraction, source=source, scales=View.of(Tensor.constant(table / factor)))


def _with_narrow_weights(contraction: Contraction, target: Target) -> list[Primitive] | None:
    """A float product of few rows is bound by reading its weights, so they are widened only in registers."""
    weights = contraction.weights
    if (
        contraction.dtype != F32
        or weights.tensor.data is None
        or math.prod(contraction.shape[:-1]) > FEW_ROWS
    ):
        return None
    if (
        weights.dtype == F32
        and weights.tensor.size >= MIN_NARROWED_WEIGHTS
        and _holds_halves(weights.tensor.value, target.reduced)
    ):
        weights = weights._replace(tensor=Tensor.constant(weights.tensor.value.astype(F16)))
    if weights.dtype == F32 or (weights.dtype == F16 and not target.has_fma):
        return None
    steps, contraction = _with_headroom(contraction)
    product = as_product(contraction, "plain", weights)
    if not contraction.scales:
        return [product]
    if product.k_shape != (contraction.depth,) or product.weights.tensor.data is None:
        return None
    return [*steps, _in_blocks(product, contraction.scales)]


def _in_blocks(product: Gemm, scales: View) -> Gemm:
    blocks = (scales.shape[0], product.k_shape[0] // scales.shape[0])
    return replace(
        product,
        source=product.source.split(-1, blocks),
        weights=product.weights.split(-1, blocks),
        scales=scales,
    )


def _holds_halves(values: np.ndarray, roughly: bool) -> bool:
    """Whether float16 holds them, as it does behind a DEQUANTIZE. A sample settles it for most tensors."""
    if roughly:
        return bool(1e-2 < np.abs(values).max() < np.finfo(F16).max)
    with np.errstate(over="ignore"):
        return all(np.array_equal(part.astype(F16), part) for part in (values.reshape(-1)[:256], values))


def lower_contraction(contraction: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(contraction, Contraction):
        return [contraction]
    dot = _choose_dot(contraction, target)
    if contraction.scales and dot != "plain":
        return [_in_blocks(as_product(contraction, dot, contraction.weights), contraction.scales)]
    if narrow := _with_narrow_weights(contraction, target):
        return narrow
    weights = real_weights(contraction)
    if weights.tensor.data is not None:
        return [as_product(contraction, dot, weights)]
    # Weights made during the run are read where they lie, if their columns are side by side.
    steps: list[Primitive] = []
    if dot != "int16":
        if weights.strides[-1] != 1 and weights.shape[-1] > 1:
            steps, weights = materialized(weights, load(weights.compact()))
        return [*steps, as_product(contraction, dot, weights)]
    product = as_product(contraction, dot, weights)
    rank, pairs = len(product.shape), product.weights.split(-1, (product.k_shape[-1] // 2, 2))
    last = len(pairs.shape) - 1
    steps, pairs = materialized(
        pairs, load(pairs.compact()).cast(I16), [*range(rank - 1), *range(rank, last), rank - 1, last]
    )
    return [*steps, replace(product, weights=pairs)]
