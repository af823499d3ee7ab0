"""Chooses the register tile of a matrix product, by a model of the core's issue limits."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from neurun.backend.cpu.codegen.loops import even_step
from neurun.backend.cpu.target import Target
from neurun.ir.view import ceil_div

MAX_ROWS = 16
WIDE = 32  # Threads divide a GEMM by its columns if it has this many for each row.
DIVIDED_ROWS = 24  # With fewer, threads divide a batch of products rather than the rows of each.
MATRIX_ROWS, MATRIX_SUMS = 16, 4  # In a register of AMX, and the registers that hold sums.


class GemmProblem(NamedTuple):
    repeats: int  # How many such products there are.
    rows: int
    columns: int
    runs: int  # The depth is `runs` stretches...
    run: int  # ...of this many elements.
    lanes: int
    group: int  # Elements of the depth that one lane takes at once.
    can_split_k: bool = False
    aliased: bool = False
    paired: bool = False
    spare_registers: int = 0
    sums_per_vector: int = 1
    suits_matrix_unit: bool = False


class RegisterTile(NamedTuple):
    """With a `split_k` above 1, that many neighbouring lanes share a column and divide its depth."""

    rows: int
    columns: int
    split_k: int
    cycles: float
    on_matrix_unit: bool = False


def _parts(extent: int, step: int) -> list[tuple[int, int]]:
    """(size, count) of the whole parts and the remainder."""
    return [(size, count) for size, count in ((step, extent // step), (extent % step, 1)) if size and count]


def _tile_cycles(problem: GemmProblem, target: Target, rows: int, vectors: int, split_k: int) -> float:
    steps = problem.runs * ceil_div(problem.run, problem.group * split_k)
    core, caches = target.core, target.caches
    rate = core.paired_multiply_adds_per_cycle if problem.paired else core.multiply_adds_per_cycle
    arithmetic = rows * vectors / rate
    loads = (rows + vectors) / core.loads_per_cycle
    panel = vectors * target.vector_bytes * steps
    refill = (
        vectors
        * target.vector_bytes
        / target.transfers.l2_bytes_per_cycle
        * (2 if panel > caches.l2_panel_bytes else 1)
    )
    if panel <= caches.l1_bytes:  # Only the first tile waits for it.
        refill /= ceil_div(problem.rows, rows)
    waiting = core.multiply_add_latency * (1.2 if problem.paired else 1.05)
    step = max(arithmetic, loads, refill, waiting) + 0.12 * loads + 0.1 * refill
    return steps * step + target.overheads.tile + rows * (1 + vectors * math.log2(split_k))


def _priced(problem: GemmProblem, target: Target, rows: int, columns: int, split_k: int) -> RegisterTile:
    parts = [
        down
        * along
        * _tile_cycles(problem, target, height, ceil_div(width * split_k, problem.lanes), split_k)
        for height, down in _parts(problem.rows, rows)
        for width, along in _parts(problem.columns, columns)
    ]
    cycles = problem.repeats * sum(parts)
    if cycles > target.threading.parallel_gemm_cycles and (
        problem.repeats == 1 or problem.rows >= DIVIDED_ROWS
    ):
        by_columns = problem.rows < problem.columns / WIDE
        cycles *= (
            1 + (_imbalance(problem.columns, columns) if by_columns else _imbalance(problem.rows, rows)) / 2
        )
    return RegisterTile(
        rows, columns, split_k, cycles + (len(parts) - 1) * (target.overheads.tile_variant + cycles / 400)
    )


def _imbalance(extent: int, step: int) -> float:
    """By how much the larger part passes half the extent, if two threads divide it between steps."""
    return abs(1 - 2 * int(extent / step / 2 + 0.5) * step / extent)


def matrix_depth(run: int) -> int:
    """How many bytes of a run the matrix unit takes at once; 0 if it cannot divide the run."""
    return max(depth for depth in range(0, 65, 4) if not depth or run % depth == 0)


def _matrix_tile(problem: GemmProblem, target: Target) -> RegisterTile:
    rows, depth = even_step(problem.rows, 2 * MATRIX_ROWS), matrix_depth(problem.run)
    halves, vectors = ceil_div(rows, MATRIX_ROWS), ceil_div(problem.columns, problem.lanes)
    passes = ceil_div(vectors * halves, MATRIX_SUMS)
    step = max(
        (passes * rows + vectors * depth / 4) * target.core.amx_row_cycles, halves * vectors * MATRIX_ROWS
    )
    strip = problem.runs * problem.run // depth * step + passes * target.overheads.amx_tile + rows * vectors
    cycles = problem.repeats * ceil_div(problem.rows, rows) * strip + target.overheads.amx_call
    return RegisterTile(
        rows, min(problem.columns, MATRIX_SUMS * problem.lanes), 1, cycles, on_matrix_unit=True
    )


@lru_cache(4096)
def choose_tile(problem: GemmProblem, target: Target) -> RegisterTile:
    splits = [
        1 << n for n in range(problem.lanes.bit_length()) if (1 << n) * problem.group <= problem.run or not n
    ]
    held = 2 if problem.paired else 1
    has_unit = problem.suits_matrix_unit and problem.group == 4 and "amx-int8" in target.features
    candidates = [_matrix_tile(problem, target)] if has_unit and matrix_depth(problem.run) else []
    for split_k in splits if problem.can_split_k else [1]:
        across = problem.lanes // split_k
        for vectors in range(1, min(ceil_div(problem.columns, across), target.registers // 4) + 1):
            columns = min(vectors * across, problem.columns)
            free = target.registers - problem.spare_registers - held * (vectors + 1) - 2 * problem.paired
            most = min(max(1, free // (vectors * problem.sums_per_vector)), problem.rows)
            most = min(most, target.caches.l1_ways if problem.aliased else MAX_ROWS)
            candidates += [
                _priced(problem, target, rows, columns, split_k) for rows in range(most // 2 + 1, most + 1)
            ]
    return min(candidates, key=lambda tile: tile.cycles)
