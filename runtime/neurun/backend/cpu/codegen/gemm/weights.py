"""Turns a GEMM's constant weights, their zero points and their scales into what its microkernel reads."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from neurun.backend.cpu.codegen.dots import DOTS, flipped_zero
from neurun.backend.cpu.codegen.gemm.microkernel import Blocking
from neurun.backend.cpu.codegen.gemm.packing import pack, pieces, to_nibbles
from neurun.backend.cpu.primitives import Gemm
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import F16, I8, I32, Tensor
from neurun.ir.view import View, ceil_div
from neurun.ops.base.weight_sums import weight_sums
from neurun.plan.packer import Derived


def needs_offsets(gemm: Gemm) -> bool:
    """Whether its weights had a zero point, and so may not fit the signed bytes that they meet."""
    return DOTS[gemm.dot].weights == I8 != gemm.weights.dtype and gemm.weights.tensor.data is not None


def byte_offsets(matrix: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """What to take from the weights along these axes so that they fit a signed byte."""
    low, high = (extreme(axes, keepdims=True).astype(I32) for extreme in (matrix.min, matrix.max))
    return np.maximum(high - 127, 0) + np.minimum(low + 128, 0)


def column_offsets(gemm: Gemm) -> np.ndarray | None:
    if not needs_offsets(gemm):
        return None
    offsets = byte_offsets(gemm.matrix(), tuple(range(-len(gemm.k_shape), 0)))
    return offsets if offsets.any() else None


def zero_point_correction(gemm: Gemm, blocking: Blocking) -> np.ndarray:
    """What each column's sums must start from, as the source's zero point is left in."""
    dtype, shape = gemm.source.dtype, gemm.distinct_weights.shape[: len(gemm.shape) - 1]
    if dtype.kind == "f" or not (zero := flipped_zero(blocking.dot, dtype, gemm.source_zero)):
        return np.zeros(shape[-1], np.int64)
    sums = weight_sums(gemm.distinct_weights, len(gemm.k_shape), gemm.scales)
    return -zero * sums.reshape(*shape[:-1], 1, shape[-1])


def packed_scales(scales: View, blocking: Blocking, panel: int, target: Target) -> View:
    values = scales.array().T[None, :, :, None]
    if target.has_fma and blocking.split_k == 1:
        with np.errstate(over="ignore"):
            values = halves if np.array_equal(halves := values.astype(F16), values) else values
    return View.of(Tensor.constant(pack(values, panel, blocking.across, 1, values.dtype)))


def packed_weights(
    gemm: Gemm, blocking: Blocking, panel: int, nibbles: bool, offsets: np.ndarray | None
) -> View:
    view, across, unit = gemm.distinct_weights, blocking.across, blocking.k_per_iteration
    *batch, columns = view.shape[: len(gemm.shape) - 1]
    count, dtype = math.prod(batch), blocking.dot.weights or view.dtype
    elements = ceil_div(columns, across) * across * blocking.k_iterations * unit // (1 + nibbles)

    def parts() -> Iterator[np.ndarray]:
        matrices = view.array().reshape(count, columns, *gemm.k_shape)
        for at in pieces(matrices, panel):
            matrix = matrices[at].reshape(*matrices[at].shape[:2], -1, gemm.k_shape[-1])
            if offsets is not None:
                matrix = matrix - offsets.reshape(count, columns, 1, 1)[at].astype(matrix.dtype)
            yield pack(to_nibbles(matrix, unit) if nibbles else matrix, panel, across, unit, dtype)

    recipe = gemm.recipe("packed", panel, across, unit, dtype, nibbles, offsets)
    return View.of(Derived((count, elements), dtype, recipe, parts), (*batch, elements))
