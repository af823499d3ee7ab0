"""Weights that had a zero point, as in uint8 models, fit a signed byte only after an offset is taken off.

Each sum then lacks the offset times the sum of its row. A narrow GEMM forms that sum in its own loop.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.epilogue import peel_bias
from neurun.backend.cpu.codegen.gemm.weights import byte_offsets, needs_offsets
from neurun.backend.cpu.primitives import Gemm, RowTerms
from neurun.backend.cpu.target import Target
from neurun.ir.expr import load
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import I8, I32, Tensor
from neurun.ir.view import View

MIN_VECTORS = 4  # Of columns.
MIN_K_EXTENT = 32


def sum_rows_apart(gemm: Primitive, target: Target) -> list[Primitive]:
    """A wide GEMM would form the same sums for each panel, so a kernel before it does."""
    if not isinstance(gemm, Gemm) or not needs_offsets(gemm):
        return [gemm]
    if target.multiplies_by_lane and "i8mm" not in target.features:  # There, one instruction sums a vector.
        return [gemm]
    if gemm.shape[-1] < MIN_VECTORS * target.lanes or gemm.k_shape[-1] < MIN_K_EXTENT:
        return [gemm]
    matrix, rank = gemm.matrix(), len(gemm.shape) - 1
    offset = byte_offsets(matrix, tuple(range(matrix.ndim))).item()
    if not offset or np.ptp(matrix.astype(I32)) > 255:
        return [gemm]
    source = gemm.source_rows
    terms = View.of(Tensor((*source.shape[:rank], 1), I32))
    total = (load(source).cast(I32).reduce("add") - gemm.source_zero * math.prod(gemm.k_shape)) * offset
    rows = RowTerms(source.shape, gemm.store_per_row(terms, total), tuple(range(rank, len(source.shape))))
    weights = View.of(Tensor.constant(np.expand_dims((matrix - offset).astype(I8), rank - 1)))
    gemm = peel_bias(gemm, np.zeros(1, I32))
    gemm = gemm.with_values(lambda expr: expr + load(terms) if expr.op is Op.ACCUMULATOR else expr)
    return [rows, replace(gemm, weights=weights.broadcast_to(gemm.source.shape))]
