"""How many queries and keys attention takes at once, and which of them its vectors run along."""

from __future__ import annotations

from neurun.backend.cpu.primitives import FusedAttention
from neurun.backend.cpu.target import Target
from neurun.ir.expr import walk
from neurun.ir.tensor import F32
from neurun.ir.view import View

QUERY_TILES = (64, 48, 32, 16)  # Whole vectors on any target.
KEY_BLOCK, STAGGERED_BLOCK = 64, 32
MAX_TILE_BYTES = 64 << 10  # Of stack, for a tile's queries and results.


def has_few_queries(attention: FusedAttention, target: Target) -> bool:
    """If so, vectors run as the keys and values lie. Otherwise along the queries, which suits any layout."""
    return attention.shape[-3] <= max(target.lanes // 2, target.transfers.few_rows)


def _is_staggered(attention: FusedAttention) -> bool:
    """Under a mask that differs among the queries, as a causal one does, smaller tiles leave more out."""
    return any(expr.value.strides[-3] for expr in walk([attention.score]) if isinstance(expr.value, View))


def query_tile(attention: FusedAttention) -> int:
    """Of two good sizes, one that leaves no remainder halves the code."""
    count = attention.shape[-3]
    most = MAX_TILE_BYTES // F32.itemsize // (attention.queries.shape[-1] + attention.shape[-1])
    if attention.visible and _is_staggered(attention):
        return min(count, STAGGERED_BLOCK if most >= STAGGERED_BLOCK else QUERY_TILES[-1])
    sizes = [size for size in QUERY_TILES if size <= most][:2]
    return min(count, sizes[0] if count % sizes[0] == 0 or count < sizes[0] else sizes[-1])


def key_block(attention: FusedAttention, target: Target) -> int:
    is_small = _is_staggered(attention) and not has_few_queries(attention, target)
    return min(attention.shape[-2], STAGGERED_BLOCK if is_small else KEY_BLOCK)
