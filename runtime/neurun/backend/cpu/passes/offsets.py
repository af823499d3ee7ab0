"""Weights that had a zero point, as in uint8 models, fit a signed byte only after an offset is taken off.

Each sum then lacks the offset times the sum of its row. A narrow product forms that sum in its own loop.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.epilogue import peel_bias
from neurun.backend.cpu.codegen.gemm.kernel import byte_offsets, needs_offsets
from neurun.backend.cpu.primitives import Gemm, RowTerms
from neurun.backend.cpu.target import Target
from neurun.ir.expr import load
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import I8, I32, Tensor
from neurun.ir.view import View

MIN_VECTORS = 4  # Of columns.
MIN_RUN = 32


def sum_rows_apart(product: Primitive, target: Target) -> list[Primitive]:
    """A wide product would form the same sums for each panel, so a kernel before it does."""
    if not isinstance(product, Gemm) or not needs_offsets(product):
        return [product]
    if product.shape[-1] < MIN_VECTORS * target.lanes or product.k_shape[-1] < MIN_RUN:
        return [product]
    matrix, rank = product.matrix(), len(product.shape) - 1
    offset = byte_offsets(matrix, tuple(range(matrix.ndim))).item()
    if not offset or np.ptp(matrix.astype(I32)) > 255:
        return [product]
    source = product.source.at(rank, 0)
    terms = View.of(Tensor((*source.shape[:rank], 1), I32))
    total = (load(source).cast(I32).reduce("add") - product.source_zero * math.prod(product.k_shape)) * offset
    rows = RowTerms(source.shape, product.store_per_row(terms, total), tuple(range(rank, len(source.shape))))
    weights = View.of(Tensor.constant(np.expand_dims((matrix - offset).astype(I8), rank - 1)))
    product = peel_bias(product, np.zeros(1, I32))
    product = product.with_values(lambda expr: expr + load(terms) if expr.op is Op.ACCUMULATOR else expr)
    return [rows, replace(product, weights=weights.broadcast_to(product.source.shape))]
