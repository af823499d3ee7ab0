"""How many queries and keys attention takes at once, and in which form."""

from __future__ import annotations

from neurun.backend.cpu.codegen.loops import even_step
from neurun.backend.cpu.primitives import FusedAttention
from neurun.backend.cpu.target import Target
from neurun.ir.expr import walk
from neurun.ir.tensor import F32
from neurun.ir.view import View, ceil_div

QUERY_TILES = (64, 48, 32, 16)  # Whole vectors on any target.
PAIRED_TILES = (48, 32)  # Pairs leave no registers for more.
MASKED_BLOCK, STAGGERED_BLOCK = 64, 32
MAX_TILE_BYTES = 64 << 10  # Of stack, for a tile's queries and results.
MAX_PAIRED_DEPTH = 128  # The guard refuses too many deeper vectors.
COPYING_QUERIES = 256  # With fewer, a copy of the keys or values is not read often enough.


def are_few(queries: int, target: Target) -> bool:
    """If so, vectors run as the keys and values lie. Otherwise along the queries, which suits any layout."""
    return queries <= max(target.lanes // 2, target.transfers.few_rows)


def has_few_queries(attention: FusedAttention, target: Target) -> bool:
    return are_few(attention.shape[-3], target)


def _masks(attention: FusedAttention) -> list[View]:
    return [expr.value for expr in walk([attention.score]) if isinstance(expr.value, View)]


def _is_staggered(attention: FusedAttention) -> bool:
    """Under a mask that differs among the queries, as a causal one does, smaller tiles leave more out."""
    return any(view.strides[-3] for view in _masks(attention))


def _readers(attention: FusedAttention) -> float:
    """How many queries are expected to read a key. A mask may hide most of a cache from all of them."""
    *_, queries, keys, _ = attention.shape
    return queries * min(1, queries / keys) / 2 if _masks(attention) else queries


def is_worth_pairing(attention: FusedAttention, target: Target) -> bool:
    core, (depth, stride) = target.core, attention.keys.axes[-1]
    if not (core.spare_adders and target.registers >= 32 and stride == 1):
        return False
    saved = depth * (1 / core.multiply_adds_per_cycle - 1 / core.paired_multiply_adds_per_cycle)
    # Both a key and a query are prepared, each in three passes.
    preparing = 2 * (target.overheads.scaled_row + 2 * core.scaling_cycles * depth / target.lanes)
    suits = depth % 2 == 0 and depth <= MAX_PAIRED_DEPTH
    return suits and saved * _readers(attention) / target.lanes > preparing


def is_worth_copying(attention: FusedAttention, operand: View, target: Target) -> bool:
    """A head that lies among the others fits only some of the cache's sets, and is not prefetched."""
    (keys, pitch), (length, stride) = operand.axes[-2:]
    is_large = keys * length * F32.itemsize > target.caches.l2_window_bytes
    return stride == 1 and pitch > length and is_large and _readers(attention) >= COPYING_QUERIES


def query_tile(attention: FusedAttention, target: Target) -> int:
    count = attention.shape[-3]
    most = MAX_TILE_BYTES // F32.itemsize // (attention.queries.shape[-1] + attention.shape[-1])
    if attention.visible and _is_staggered(attention):
        return min(count, STAGGERED_BLOCK if most >= STAGGERED_BLOCK else QUERY_TILES[-1])

    def waste(size: int) -> int:
        """A remainder doubles the code, and is slow unless it takes few queries or several vectors."""
        rest = count % size if count > size else 0
        return 0 if not rest else 1 if are_few(rest, target) else 2 if rest > target.lanes else 3

    sizes = PAIRED_TILES if is_worth_pairing(attention, target) else QUERY_TILES
    return min(count, min([size for size in sizes if size <= most][:2] or QUERY_TILES[-1:], key=waste))


def key_block(attention: FusedAttention, target: Target) -> int:
    keys = attention.shape[-2]
    if has_few_queries(attention, target):
        return min(keys, MASKED_BLOCK)
    if _masks(attention):
        return min(keys, STAGGERED_BLOCK if _is_staggered(attention) else MASKED_BLOCK)
    # The scores may fill the cache. A block that leaves no remainder halves the code.
    room = target.caches.l1_bytes * 9 // 8 // (query_tile(attention, target) * F32.itemsize)
    fewest = ceil_div(keys, room)
    exact = (keys // count for count in range(fewest, 2 * fewest + 1) if keys % count == 0)
    return next(exact, even_step(keys, room))
