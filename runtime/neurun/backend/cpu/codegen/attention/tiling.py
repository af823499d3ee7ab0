"""How many queries and keys attention takes at once, and in which form."""

from __future__ import annotations

from neurun.backend.cpu.primitives import FusedAttention
from neurun.backend.cpu.target import Target
from neurun.ir.expr import walk
from neurun.ir.tensor import F32
from neurun.ir.view import View, ceil_div

QUERY_TILES = (64, 48, 32, 16)  # Whole vectors on any target.
PAIRED_TILES = (48, 32)  # Pairs leave no registers for more.
SCALED_BLOCK = 160  # The guard of paired values refuses more of longer blocks.
TRUSTED_BLOCKS = 0.7  # The share that it admits, in trained models.
MASKED_BLOCK, STAGGERED_BLOCK = 64, 32
MAX_TILE_BYTES = 64 << 10  # Of stack, for a tile's queries and results.
MAX_PAIRED_DEPTH = 128  # The guard refuses too many deeper vectors.
FEW_QUERIES_COST = 2.5  # Of each of a few queries, over one of many.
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


def _saved(length: int, target: Target) -> float:
    """Cycles for a vector of scores, if a product of this length is rounded to int16, or else paired."""
    core = target.core
    if target.rounds_to_words:
        return length / core.multiply_adds_per_cycle / 2
    if not (core.spare_adders and target.registers >= 32 and length <= MAX_PAIRED_DEPTH):
        return 0
    return length * (1 / core.multiply_adds_per_cycle - 1 / core.paired_multiply_adds_per_cycle)


def _pays(saved: float, length: int, attention: FusedAttention, target: Target) -> bool:
    """Against preparing two rows of this length, each in about three passes."""
    preparing = target.overheads.scaled_row + 2 * target.core.scaling_cycles * length / target.lanes
    return saved * _readers(attention) / target.lanes > 2 * preparing


def is_worth_scaling_keys(attention: FusedAttention, target: Target) -> bool:
    """For a faster form of their product."""
    depth, stride = attention.keys.axes[-1]
    suits = stride == 1 and depth % 2 == 0 and not has_few_queries(attention, target)
    return suits and _pays(_saved(depth, target), depth, attention, target)


def is_worth_scaling_values(attention: FusedAttention, target: Target) -> bool:
    """Not under a mask, since hidden values would set the units."""
    *_, keys, channels = attention.shape
    if _masks(attention) or keys < SCALED_BLOCK // 2 or not is_worth_scaling_keys(attention, target):
        return False
    share = 1 if target.rounds_to_words else TRUSTED_BLOCKS
    return _pays(share * _saved(channels, target) - target.core.scaling_cycles, channels, attention, target)


def is_worth_copying(attention: FusedAttention, operand: View, target: Target) -> bool:
    """A head that lies among the others fits only some of the cache's sets, and is not prefetched."""
    (keys, pitch), (length, stride) = operand.axes[-2:]
    is_large = keys * length * F32.itemsize > target.caches.l2_window_bytes
    return stride == 1 and pitch > length and is_large and _readers(attention) >= COPYING_QUERIES


def _remainder_work(count: int, size: int, target: Target) -> float:
    """In queries, if the last ones are a tile of their own. That is slower, and doubles the code."""
    rest = count % size
    work = rest * FEW_QUERIES_COST if are_few(rest, target) else (rest + -rest % target.lanes) * 1.2
    return work + count / 64 if rest else 0


def overlaps(count: int, size: int, target: Target) -> bool:
    """Whether the last tile had better move back, so that it is as large as the others."""
    return _remainder_work(count, size, target) >= size


def query_tile(attention: FusedAttention, target: Target) -> int:
    count = attention.shape[-3]
    most = MAX_TILE_BYTES // F32.itemsize // (attention.queries.shape[-1] + attention.shape[-1])
    if attention.visible and _is_staggered(attention):
        return min(count, STAGGERED_BLOCK if most >= STAGGERED_BLOCK else QUERY_TILES[-1])

    def work(size: int) -> float:
        if count <= size:
            return count + -count % target.lanes
        return count - count % size + min(size, _remainder_work(count, size, target))

    is_paired = is_worth_scaling_keys(attention, target) and not target.rounds_to_words
    sizes = PAIRED_TILES if is_paired else QUERY_TILES
    return min(count, min([size for size in sizes if size <= most][:2] or QUERY_TILES[-1:], key=work))


def key_block(attention: FusedAttention, target: Target) -> int:
    keys = attention.shape[-2]
    if has_few_queries(attention, target):
        return min(keys, MASKED_BLOCK)
    if _masks(attention):
        return min(keys, STAGGERED_BLOCK if _is_staggered(attention) else MASKED_BLOCK)
    # The scores may fill the cache.
    room = target.caches.l1_bytes * 9 // 8 // (query_tile(attention, target) * F32.itemsize)
    step, room = (2, SCALED_BLOCK) if is_worth_scaling_values(attention, target) else (1, room)
    fewest = ceil_div(keys, room)
    # A block that leaves no remainder halves the code. Otherwise only a few keys are left.
    exact = (count for count in range(fewest, 2 * fewest) if keys % (count * step) == 0)
    return keys // (next(exact, fewest) * step) * step
