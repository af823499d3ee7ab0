"""A float GEMM of few rows is bound by reading its weights, so they are widened only in registers."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.passes.implicit_gemm import as_gemm, in_blocks
from neurun.backend.cpu.passes.operands import materialized
from neurun.backend.cpu.target import Target
from neurun.ir.expr import load
from neurun.ir.primitives import Contraction, Primitive
from neurun.ir.tensor import F16, F32, Tensor
from neurun.ir.view import View


def _with_headroom(contraction: Contraction) -> tuple[list[Primitive], Contraction]:
    """A sum that is scaled only at its end could overflow before. So the source takes part of the scales.

    That part is a power of two, which changes no digit.
    """
    source, scales = contraction.source, contraction.scales
    if not scales or source.dtype != F32:
        return [], contraction
    table = scales.array()
    growth = contraction.k_per_tap // len(table) * np.iinfo(contraction.weights.dtype).max
    factor = 2.0 ** math.floor(math.log2(np.fmin(np.fmax(np.abs(table).min(), 1 / growth), 1)))
    before, source = materialized(source, load(source.compact()) * factor)
    return before, replace(contraction, source=source, scales=View.of(Tensor.constant(table / factor)))


def with_narrow_weights(contraction: Contraction, target: Target) -> list[Primitive] | None:
    weights, rows = contraction.weights, math.prod(contraction.shape[:-1])
    if contraction.dtype != F32 or weights.tensor.data is None or rows > target.transfers.few_rows:
        return None
    is_large = weights.tensor.size >= target.transfers.narrowed_weights
    if weights.dtype == F32 and is_large and _holds_halves(weights.tensor.value, target.reduced):
        weights = weights._replace(tensor=Tensor.constant(weights.tensor.value.astype(F16)))
    if weights.dtype == F32 or (weights.dtype == F16 and not target.has_fma):
        return None
    before, contraction = _with_headroom(contraction)
    gemm = as_gemm(contraction, "plain", weights)
    if not contraction.scales:
        return [gemm]
    if gemm.k_shape != (contraction.k_per_tap,) or gemm.weights.tensor.data is None:
        return None
    return [*before, in_blocks(gemm, contraction.scales)]


def _holds_halves(values: np.ndarray, roughly: bool) -> bool:
    """Whether float16 holds them, as it does behind a DEQUANTIZE. A sample settles it for most tensors."""
    if roughly:
        return bool(1e-2 < np.abs(values).max() < np.finfo(F16).max)
    with np.errstate(over="ignore"):
        return all(np.array_equal(part.astype(F16), part) for part in (values.reshape(-1)[:256], values))
