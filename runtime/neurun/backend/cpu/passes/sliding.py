"""Brings convolutions and pools to the forms that have kernels: padded, typed and unfolded into strides."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.dots import DOTS, byte_dot, widening_byte_dot, word_dot
from neurun.backend.cpu.codegen.windows import suits_stencil
from neurun.backend.cpu.passes.byte_weights import has_byte_operands, on_packed_bytes
from neurun.backend.cpu.passes.implicit_gemm import as_gemm, in_blocks
from neurun.backend.cpu.passes.narrow_weights import with_narrow_weights
from neurun.backend.cpu.passes.operands import materialized, real_weights
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.unfolding import as_reduction, padded
from neurun.ir.evaluate import reduction_identity
from neurun.ir.expr import load
from neurun.ir.primitives import Contraction, Primitive, Window, WindowGeometry, assign
from neurun.ir.tensor import F16, F32, I8, I16, I32, U8, U16

MIN_WIDENED_K = 64  # With less, adding up each column's lanes costs more than bytes save over words.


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
    before, window = padded(window, blank)
    return [*before, as_reduction(window)]


def _choose_dot(contraction: Contraction, target: Target) -> str:
    source, weights = contraction.source, contraction.weights
    on_bytes, widening, on_words = byte_dot(target), widening_byte_dot(target), word_dot(target)
    if contraction.dtype == F16:
        return "half"
    if contraction.scales and source.dtype.kind != "f" and weights.dtype == I8:
        many = math.prod(contraction.shape[:-1]) > target.transfers.few_rows
        dot = on_bytes or (on_words if many else "plain")
        block = contraction.k_per_tap // contraction.scales.shape[0]
        if not many and widening and block % target.vector_bytes == 0 and _suits_widening(contraction):
            dot = widening
        return dot if max(contraction.taps) == 1 and block % DOTS[dot].group == 0 else "plain"
    if contraction.dtype != I32 or source.dtype.itemsize > 2 or weights.dtype.itemsize > 2:
        return "plain"
    if on_bytes and weights.tensor.data is not None and source.dtype in (I8, U8):
        k_axes = tuple(range(contraction.batch_rank, len(weights.shape) - 1))
        if weights.dtype == I8 or np.ptp(weights.compact().array().astype(I32), k_axes).max() < 256:
            return on_bytes
    if on_bytes and has_byte_operands(contraction):
        return on_bytes
    if widening and _suits_widening(contraction):
        return widening
    fits = source.dtype in (I8, U8) or (source.dtype == I16 and not contraction.source_zero)
    pairs = weights.tensor.data is not None or contraction.k_per_tap % DOTS[on_words].group == 0
    return on_words if fits and pairs and weights.dtype != U16 else "plain"


def _suits_widening(contraction: Contraction) -> bool:
    weights = contraction.weights
    if contraction.source.dtype not in (I8, U8) or weights.dtype != I8 or weights.tensor.data is None:
        return False
    return contraction.k_per_tap >= MIN_WIDENED_K and weights.compact().array().min() > -128


def prepare_contraction(contraction: Primitive, target: Target) -> list[Primitive]:
    """Gives a contraction's source the type that its multiply-add takes, and its padding."""
    if not isinstance(contraction, Contraction):
        return [contraction]
    dot, source, zero = _choose_dot(contraction, target), contraction.source, contraction.source_zero
    value = unchanged = load(source.compact())
    if DOTS[dot].source == I16:
        value, zero = value.cast(I16) - zero, 0
    elif zero and contraction.weights.tensor.data is None and DOTS[dot].source is None:
        value, zero = value.cast(I32) - zero, 0
    elif dot == "plain" and contraction.dtype == F32:
        value = value.cast(F32)
    before: list[Primitive] = []
    is_scattered = DOTS[dot].group > 1 and source.strides[-1] != 1 < contraction.k_per_tap
    if value is not unchanged or source.tensor.data is not None or is_scattered:
        before, source = materialized(source, value)
    padding, contraction = padded(replace(contraction, source=source, source_zero=zero), zero)
    if before and padding:  # One kernel converts and places it.
        before, padding[-1] = [], assign(padding[-1].stores[0].view, value)
    return [*before, *padding, contraction]


def lower_contraction(contraction: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(contraction, Contraction):
        return [contraction]
    dot = _choose_dot(contraction, target)
    if dot == "half" and (source := contraction.source).dtype != F16:
        copies, source = materialized(source, load(source.compact()).cast(F16))
        return [*copies, as_gemm(replace(contraction, source=source), dot, contraction.weights)]
    if contraction.scales and dot != "plain":
        return [in_blocks(as_gemm(contraction, dot, contraction.weights), contraction.scales)]
    if narrow := with_narrow_weights(contraction, target):
        return narrow
    weights = real_weights(contraction)
    if weights.tensor.data is not None:
        return [as_gemm(contraction, dot, weights)]
    # Weights made during the run are read where they lie, if their columns are side by side.
    before: list[Primitive] = []
    if DOTS[dot].group == 1:
        dtype = DOTS[dot].weights or weights.dtype
        if (weights.strides[-1] != 1 and weights.shape[-1] > 1) or weights.dtype != dtype:
            before, weights = materialized(weights, load(weights.compact()).cast(dtype))
        return [*before, as_gemm(contraction, dot, weights)]
    gemm = as_gemm(contraction, dot, weights)
    if DOTS[dot].weights == I8:
        return on_packed_bytes(gemm, contraction.weights_offset or 0, target)
    rank, pairs = len(gemm.shape), gemm.weights.split(-1, (gemm.k_shape[-1] // 2, 2))
    last = len(pairs.shape) - 1
    before, pairs = materialized(
        pairs, load(pairs.compact()).cast(I16), [*range(rank - 1), *range(rank, last), rank - 1, last]
    )
    return [*before, replace(gemm, weights=pairs)]
