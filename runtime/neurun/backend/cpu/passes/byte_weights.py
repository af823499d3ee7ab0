"""Products of two 8-bit tensors that are both made during the run, as in a quantised attention.

The weights are packed four to a word. Sums of rows and of columns then stand in for the zero points.
"""

from __future__ import annotations

from functools import reduce
from operator import or_

from neurun.backend.cpu.codegen.dots import DOTS, flipped_zero
from neurun.backend.cpu.codegen.gemm.packing import last_iteration_start
from neurun.backend.cpu.passes.operands import materialized
from neurun.backend.cpu.primitives import Gemm, RowTerms
from neurun.backend.cpu.target import Target
from neurun.ir.expr import Expr, load
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive, Reduction, assign, store
from neurun.ir.tensor import I8, I32, U8, Tensor
from neurun.ir.view import View, ceil_div

GROUP = 4


def has_byte_operands(product: Contraction) -> bool:
    fits = product.weights.dtype == I8 or product.weights_offset is not None
    is_plain = max(product.taps) == 1 and product.k_per_tap >= GROUP
    return fits and is_plain and product.source.dtype in (I8, U8) and product.weights.tensor.data is None


def _words(weights: View, offset: int, first: int = 0) -> Expr:
    """Of (*batch, words, bytes, columns). The bytes take their places from the `first` on."""
    parts = ((load(weights.at(-2, n)).cast(I32) + offset) & 0xFF for n in range(weights.shape[-2]))
    return reduce(or_, (part << 8 * place for place, part in enumerate(parts, first)))


def _packed(weights: View, offset: int, target: Target) -> tuple[list[Primitive], View]:
    """(*batch, K, columns) becomes (*batch, words, columns), in rows of whole vectors."""
    *batch, k, columns = weights.shape
    whole, pitch = k // GROUP, columns + -columns % target.lanes
    packed = View.of(Tensor((*batch, ceil_div(k, GROUP), pitch), I32)).along(-1, slice(columns))
    grouped = weights.along(-2, slice(whole * GROUP)).split(-2, (whole, GROUP))
    primitives, words = list[Primitive](), _words(grouped, offset)
    if weights.strides[-2] == 1:  # Words are quicker to transpose than bytes.
        primitives, along_k = materialized(grouped.at(-2, 0), words, grouped.at(-2, 0).memory_order())
        words = load(along_k)
    primitives.append(assign(packed.along(-2, slice(whole)), words))
    if k % GROUP:
        rest = weights.along(-2, slice(whole * GROUP, k)).insert_axis(len(batch))
        repeated = whole * GROUP - last_iteration_start(k, GROUP)
        primitives.append(assign(packed.along(-2, slice(whole, None)), _words(rest, offset, repeated)))
    return primitives, packed


def on_packed_bytes(gemm: Gemm, offset: int, target: Target) -> list[Primitive]:
    """Packed weights are too large by the offset."""
    rank, (k,) = len(gemm.shape), gemm.k_shape
    dot, dtype = DOTS[gemm.dot], gemm.source.dtype
    by_column = gemm.distinct_weights
    primitives, packed = _packed(by_column.transpose([*range(rank - 2), rank - 1, rank - 2]), offset, target)
    words = packed.transpose([*range(rank - 2), rank - 1, rank - 2]).insert_axis(rank - 2)
    bias = None
    if zero := flipped_zero(dot, dtype, gemm.source_zero):
        sums = View.of(Tensor((*by_column.shape[:-1], 1), I32))
        total = load(by_column).cast(I32).reduce("add") * -zero
        primitives.append(Reduction(by_column.shape, store(sums, total), (rank - 1,)))
        bias = sums.at(-1, 0).insert_axis(rank - 2).broadcast_to(gemm.shape)
    if offset:
        rows = gemm.source_rows
        terms = View.of(Tensor((*rows.shape[:-1], 1), I32))
        total = (load(rows).cast(I32).reduce("add") + k * flipped_zero(dot, dtype, 0)) * offset
        primitives.append(RowTerms(rows.shape, store(terms, total), (rank - 1,)))
        gemm = gemm.with_values(lambda expr: expr - load(terms) if expr.op is Op.ACCUMULATOR else expr)
    weights = words.broadcast_to((*gemm.shape, words.shape[-1]))
    return [*primitives, gemm.replaced(weights=weights, bias=bias, source_zero=0)]
