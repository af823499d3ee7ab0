"""Chooses the register tile of a GEMM, by a model of the core's issue limits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from neurun.backend.cpu.codegen.loops import even_step
from neurun.backend.cpu.target import Target
from neurun.ir.view import ceil_div

WIDE = 32  # Threads divide a GEMM by its columns if it has this many for each row.
# One packing serves any number of threads. To keep so many busy, it may cost one thread this share;
# or the second, if it has few rows and so waits for its weights anyway.
MANY_THREADS, IDLE_WORTH = 16, (0.02, 0.06)
DIVIDED_ROWS = 24  # With fewer, threads divide a batch of products rather than the rows of each.
MATRIX_ROWS, MATRIX_SUMS = 16, 4  # In a register of AMX, and the registers that hold sums.
WIDENED_ROWS = 4.5  # With fewer, each of a widening product's three instructions waits for the one before.
TYPICAL_ROWS = 120  # Most tiles' heights divide it, so no remainder sways a choice.


class GemmProblem(NamedTuple):
    batch: int
    rows: int
    columns: int
    k_outer: int  # K is so many K extents...
    k_extent: int  # ...of this many elements.
    lanes: int
    group: int  # Elements of K that one lane takes at once.
    can_split_k: bool = False
    aliased: bool = False
    paired: bool = False
    spare_registers: int = 0
    sums_per_vector: int = 1
    suits_matrix_unit: bool = False
    masked: bool = False  # Its last rows may be discarded.
    by_lane: bool = False  # Whether a whole vector of each row can be loaded.
    mixes_lanes: bool = False  # See `Dot`.
    can_pair_rows: bool = False  # See `RowPairMicrokernel`.
    epilogue_columns: int = 1  # That the epilogue should have side by side.
    sums_rows: bool = False  # Each row has a further sum, of its own elements.

    @property
    def k(self) -> int:
        return self.k_outer * self.k_extent

    def for_packing(self, target: Target) -> GemmProblem:
        """The problem whose best form the weights are packed for."""
        typical = self._replace(batch=1, rows=TYPICAL_ROWS, aliased=False, masked=False)
        return typical if target.any_shape else self


class RegisterTile(NamedTuple):
    """With a `split_k` above 1, that many neighbouring lanes share a column and divide its K."""

    rows: int
    columns: int
    split_k: int
    cycles: float
    on_matrix_unit: bool = False
    in_row_pairs: bool = False


def _parts(extent: int, size: int) -> list[tuple[int, int]]:
    """(size, count) of the whole parts and the remainder."""
    count, rest = divmod(extent, size)
    return [(size, count), (rest, 1)] if rest else [(size, count)]


def _in_row_pairs(problem: GemmProblem, split_k: int) -> bool:
    return problem.can_pair_rows and split_k == 2 and (problem.rows > 1 or not problem.can_split_k)


def _issued(problem: GemmProblem, rows: int, vectors: int, split_k: int) -> tuple[float, float]:
    """The arithmetic instructions of a K iteration, and its loads."""
    if _in_row_pairs(problem, split_k):
        return ceil_div(rows, 2) * (vectors + 1), rows / 2 + vectors
    if problem.paired:  # Adders and multipliers are equally busy only if the sums come in threes.
        return ceil_div(4 * rows * vectors, 3) * 3 / 4, rows + vectors
    if problem.mixes_lanes:
        return 3 * max(rows, WIDENED_ROWS) * vectors, rows + vectors
    return rows * vectors, (rows / problem.lanes if problem.by_lane and split_k == 1 else rows) + vectors


def _most_rows(problem: GemmProblem, target: Target, vectors: int, split_k: int) -> int:
    """That leave registers for the operands."""
    free, sums = target.registers - problem.spare_registers, vectors * problem.sums_per_vector
    if _in_row_pairs(problem, split_k):
        return (free - 2) // (sums + 2) * 2
    if problem.mixes_lanes:
        return (free - 2) // (sums + 2)
    if problem.by_lane and split_k == 1:
        return (free - 2) // (sums + 1 + problem.sums_rows)
    return (free - (2 * (vectors + 2) if problem.paired else vectors + 1)) // sums


def _tile_cycles(problem: GemmProblem, target: Target, rows: int, vectors: int, split_k: int) -> float:
    """A K iteration is bound by its arithmetic, its loads, L2 or the latency of a sum."""
    core, caches, width = target.core, target.caches, vectors * target.vector_bytes
    iterations = problem.k_outer * ceil_div(problem.k_extent, problem.group * split_k)
    rate = core.paired_multiply_adds_per_cycle if problem.paired else core.multiply_adds_per_cycle
    arithmetic, loads = _issued(problem, rows, vectors, split_k)
    loads, panel = loads / core.loads_per_cycle, width * iterations
    refill = width / target.transfers.l2_bytes_per_cycle * (2 if panel > caches.l2_panel_bytes else 1)
    if panel <= caches.l1_bytes:  # Only the first tile waits for it.
        refill /= ceil_div(problem.rows, rows)
    waiting = core.multiply_add_latency * core.latency_margins[problem.paired]
    bound = max(arithmetic / rate, loads, refill, waiting)
    iteration = bound + core.load_drag * loads + target.transfers.refill_drag * refill
    joining = 1 / 4 if _in_row_pairs(problem, split_k) else math.log2(split_k)
    return iterations * iteration + target.overheads.tile + rows * (1 + vectors * joining)


def _priced(problem: GemmProblem, target: Target, rows: int, columns: int, split_k: int) -> RegisterTile:
    parts = [
        m * n * _tile_cycles(problem, target, height, ceil_div(width * split_k, problem.lanes), split_k)
        for height, m in _parts(problem.rows, rows)
        for width, n in _parts(problem.columns, columns)
    ]
    cycles, is_divided = problem.batch * sum(parts), problem.batch == 1 or problem.rows >= DIVIDED_ROWS
    if is_divided and cycles > target.threading.parallel_gemm_cycles:
        divided = (
            (problem.columns, columns) if problem.rows < problem.columns / WIDE else (problem.rows, rows)
        )
        cycles *= 1 + _imbalance(*divided) / 2
    if problem.k * problem.columns > target.threading.parallel_weights:
        panels = problem.batch * ceil_div(problem.columns, columns)
        cycles *= 1 + IDLE_WORTH[problem.rows <= target.transfers.few_rows] * max(
            0, 1 - panels / MANY_THREADS
        )
    if problem.masked:  # Half of the last tile that runs is wasted, and about half the rows are real.
        cycles *= 1 + rows / problem.rows
    cycles += (len(parts) - 1) * (target.overheads.tile_variant + cycles / 400)
    return RegisterTile(rows, columns, split_k, cycles, in_row_pairs=_in_row_pairs(problem, split_k))


def _imbalance(extent: int, size: int) -> float:
    """By how much the larger part passes half the extent, if two threads divide it between tiles."""
    return abs(1 - 2 * int(extent / size / 2 + 0.5) * size / extent)


def matrix_k(k_extent: int) -> int:
    """How many bytes of a K extent the matrix unit takes at once; 0 if it cannot divide the extent."""
    return max(k for k in range(0, 65, 4) if not k or k_extent % k == 0)


def _matrix_tile(problem: GemmProblem, target: Target) -> RegisterTile:
    rows, k = even_step(problem.rows, 2 * MATRIX_ROWS), matrix_k(problem.k_extent)
    halves, vectors = ceil_div(rows, MATRIX_ROWS), ceil_div(problem.columns, problem.lanes)
    passes = ceil_div(vectors * halves, MATRIX_SUMS)
    body = max((passes * rows + vectors * k / 4) * target.core.amx_row_cycles, halves * vectors * MATRIX_ROWS)
    strip = problem.k // k * body + passes * target.overheads.amx_tile + rows * vectors
    cycles = problem.batch * ceil_div(problem.rows, rows) * strip + target.overheads.amx_call
    return RegisterTile(
        rows, min(problem.columns, MATRIX_SUMS * problem.lanes), 1, cycles, on_matrix_unit=True
    )


def _splits(problem: GemmProblem) -> list[int]:
    if problem.mixes_lanes:
        return [problem.lanes]
    most = problem.lanes if problem.can_split_k else 2 if problem.can_pair_rows else 1
    return [1, *(1 << n for n in range(1, most.bit_length()) if problem.group << n <= problem.k_extent)]


def _widths(problem: GemmProblem, target: Target) -> Iterator[tuple[int, int, int]]:
    """The columns and the split of K that a tile may have, and the most rows that it then may."""
    tallest = min(problem.rows, target.caches.l1_ways if problem.aliased else target.unrolling.tile_rows)
    for split_k in _splits(problem):
        across = problem.lanes // split_k
        widest = target.registers // 4 + 4 * (problem.can_pair_rows and split_k == 2)
        for vectors in range(1, min(ceil_div(problem.columns, across), widest) + 1):
            columns = min(vectors * across, problem.columns)
            is_ragged = columns % max(problem.lanes, problem.epilogue_columns) and columns < problem.columns
            if is_ragged and (problem.by_lane or problem.mixes_lanes):
                continue  # Its epilogue would work on parts of vectors.
            yield columns, split_k, min(max(1, _most_rows(problem, target, vectors, split_k)), tallest)


def _ideal_cycles(problem: GemmProblem, target: Target, rows: int, columns: int, split_k: int) -> float:
    """If nothing were left over beside the whole tiles."""
    tile = _tile_cycles(problem, target, rows, ceil_div(columns * split_k, problem.lanes), split_k)
    return problem.batch * problem.rows / rows * problem.columns / columns * tile


@lru_cache(4096)
def choose_tile(problem: GemmProblem, target: Target, like: RegisterTile | None = None) -> RegisterTile:
    """With `like`, only among the tiles that read the same packed weights."""

    def suits(columns: int, split_k: int) -> bool:
        return not like or (columns, split_k) == (like.columns, like.split_k)

    best = RegisterTile(0, 0, 0, math.inf)
    has_unit = problem.suits_matrix_unit and problem.group == 4 and "amx-int8" in target.features
    if has_unit and matrix_k(problem.k_extent) and suits((tile := _matrix_tile(problem, target)).columns, 1):
        best = tile
    # Pricing every tile would take a tenth of a compile, so the most promising come first.
    widths = [
        (_ideal_cycles(problem, target, most, columns, split_k), columns, split_k, most)
        for columns, split_k, most in _widths(problem, target)
        if suits(columns, split_k)
    ]
    for ideal, columns, split_k, most in sorted(widths):
        if ideal > best.cycles:
            break
        for rows in range(most, most // 2, -1):
            if rows == most or _ideal_cycles(problem, target, rows, columns, split_k) <= best.cycles:
                tile = _priced(problem, target, rows, columns, split_k)
                best = tile if tile.cycles <= best.cycles else best
    return best
