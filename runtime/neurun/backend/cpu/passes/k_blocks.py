"""Cuts the K of a deep float product into blocks, whose rows and panels stay in the second-level cache.

Each block is a product of its own, and adds the sums of the one before.
"""

from __future__ import annotations

import math
from dataclasses import replace

from neurun.backend.cpu.codegen.gemm.masking import row_mask
from neurun.backend.cpu.codegen.gemm.tiles import TYPICAL_ROWS
from neurun.backend.cpu.primitives import WinogradGemms, gate_of
from neurun.backend.cpu.target import Target
from neurun.ir.expr import accumulator, load, select
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive, store
from neurun.ir.tensor import F32
from neurun.ir.view import View, ceil_div

PANEL_VECTORS = 3
LEAST_BLOCK = 768  # With less of K, passing the sums on costs more than a small cache does.


def _suits(product: Contraction) -> bool:
    weights, is_float = product.weights, product.dtype == product.source.dtype == product.weights.dtype == F32
    is_shared = weights.tensor.data is not None and not any(weights.strides[: product.batch_rank])
    is_plain = not (product.scales or isinstance(product, WinogradGemms) or gate_of(product) is not None)
    return is_float and is_shared and is_plain and product.source.strides[-1] == 1


def _channels_per_block(product: Contraction, target: Target) -> int:
    """Enough rows to hide the fetching of weights must fit beside the panel in use and the next."""
    rows = TYPICAL_ROWS if target.any_shape else min(math.prod(product.shape[:-1]), TYPICAL_ROWS)
    k, room = math.prod(product.taps) * product.k_per_tap, target.caches.l2_block_bytes
    size = k * (2 if target.reduced else F32.itemsize)
    if rows <= target.transfers.few_rows or size * product.shape[-1] <= room:
        return product.k_per_tap
    count = min(ceil_div(size * (rows + 2 * PANEL_VECTORS * target.lanes), room), max(1, k // LEAST_BLOCK))
    return ceil_div(product.k_per_tap, 2 * target.lanes * count) * 2 * target.lanes


def cut_deep_product(product: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(product, Contraction) or not _suits(product):
        return [product]
    size = _channels_per_block(product, target)
    if size >= product.k_per_tap:
        return [product]
    *earlier, last = (
        replace(product, source=product.source.along(-1, part), weights=product.weights.along(-2, part))
        for part in (slice(start, start + size) for start in range(0, product.k_per_tap, size))
    )
    blocks: list[Primitive] = []
    total, mask = accumulator(F32), row_mask(product)
    for block in earlier:
        sums = View.laid_out(product.shape, F32, product.stores[0].view.memory_order())
        blocks.append(replace(block, stores=store(sums, select(mask.condition, total, 0) if mask else total)))
        total = accumulator(F32) + load(sums)
    return [*blocks, last.with_values(lambda expr: total if expr.op is Op.ACCUMULATOR else expr)]
