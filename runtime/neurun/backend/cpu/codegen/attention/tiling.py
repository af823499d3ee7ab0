"""How many queries and keys attention takes at once, and which of them its vectors run along."""

from __future__ import annotations

from neurun.backend.cpu.primitives import FusedAttention
from neurun.backend.cpu.target import Target
from neurun.ir.expr import walk
from neurun.ir.tensor import F32
from neurun.ir.view import View

QUERY_TILES = (64, 48, 32, 16)  # Whole vectors on any target. The second leaves the best GEMM tiles.
KEY_BLOCK = 64
MAX_TILE_BYTES = 64 << 10  # Of stack, for a tile's queries and results.


def has_few_queries(attention: FusedAttention, target: Target) -> bool:
    """If so, vectors run as the keys and values lie. Otherwise along the queries, which suits any layout."""
    return attention.shape[-3] <= max(target.lanes // 2, target.transfers.few_rows)


def query_tile(attention: FusedAttention) -> int:
    """A size that leaves no remainder halves the code."""
    count = attention.shape[-3]
    most = MAX_TILE_BYTES // F32.itemsize // (attention.queries.shape[-1] + attention.shape[-1])
    sizes = [size for size in QUERY_TILES if size <= most]
    even = [size for size in sizes[:2] if count % size == 0 or count < size]
    return min(count, even[0] if even else sizes[:2][-1])


def key_block(attention: FusedAttention, target: Target) -> int:
    """Under a mask that differs among many queries, as a causal one does, smaller blocks leave more out."""
    masks = (expr.value for expr in walk([attention.score]) if isinstance(expr.value, View))
    is_causal = not has_few_queries(attention, target) and any(view.strides[-3] for view in masks)
    return min(attention.shape[-2], KEY_BLOCK // 2 if is_causal else KEY_BLOCK)
