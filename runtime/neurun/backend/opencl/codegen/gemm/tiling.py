"""Chooses how a contraction is divided among work-groups and their teams."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from neurun.backend.opencl.codegen.gemm.engines import Engine
from neurun.backend.opencl.codegen.gemm.tensor_cores import ENGINES
from neurun.backend.opencl.codegen.kernel import MAX_ADDITIONS, QUAD
from neurun.backend.opencl.costs import PRICES
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.view import ceil_div

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)


class Problem(NamedTuple):
    """`groups` products of a (rows, K) by a (K, columns) matrix. K includes the taps."""

    engine_name: str
    groups: int
    rows: int
    columns: int
    k: int
    sum_bytes: int
    gathered: bool  # The source is read element by element, not in quads.
    padded: bool  # Taps may lie outside the source.
    rounded: bool  # The sums are floats.
    taps: int = 1

    @property
    def engine(self) -> type[Engine]:
        return ENGINES[self.engine_name]


class Tiling(NamedTuple):
    """The fields are ints, or arrays of them while all the choices are costed at once."""

    rows: int  # Quads that a work-item loads in one K iteration, of the source and of the weights.
    columns: int
    row_teams: int
    column_teams: int
    slices: int  # Teams that share one block of sums, each taking a part of K.
    splits: int  # Work-groups that do the same. A second task adds their results.
    unroll: int  # K iterations in a round: their operands are loaded together.

    def height(self, problem: Problem) -> int:
        return self.rows * self.row_teams * problem.engine.side

    def width(self, problem: Problem) -> int:
        return self.columns * self.column_teams * problem.engine.side

    def pitch(self, problem: Problem) -> int:
        """Of a row of sums in local memory: padded so that a team's rows fall in different banks."""
        width = self.width(problem)
        return width + 8 * (problem.engine.team > 1) * (width % 16 == 0)

    def scratch_bytes(self, problem: Problem) -> int:
        return self.slices * self.height(problem) * self.pitch(problem) * problem.sum_bytes

    def rounds(self, problem: Problem) -> int:
        return ceil_div(problem.k, problem.engine.k * self.unroll * self.slices * self.splits)

    def fits(self, problem: Problem, local_bytes: int) -> bool:
        """A single round of wide loads may also use the registers that would hold the next."""
        engine = problem.engine
        most = engine.most_quads * (1 + (self.rounds(problem) == 1) * (engine.depth > QUAD))
        quads = self.unroll * (self.rows + self.columns)
        return (quads <= most) & (self.scratch_bytes(problem) <= local_bytes)

    def additions(self, problem: Problem) -> int:
        """To each running sum. A tensor core adds a whole iteration at once."""
        return self.rounds(problem) * self.unroll * (problem.engine.k if problem.engine.team == 1 else 1)

    def grid(self, problem: Problem) -> tuple[int, int, int, int]:
        down, across = (
            ceil_div(problem.rows, self.height(problem)),
            ceil_div(problem.columns, self.width(problem)),
        )
        return problem.groups, self.splits, down, across

    def tiles(self, problem: Problem) -> int:
        groups, splits, down, across = self.grid(problem)
        return groups * splits * down * across


def _tilings(engine: type[Engine], group: int) -> Iterator[Tiling]:
    teams = group // engine.team
    powers = [1 << power for power in range(teams.bit_length())]
    shapes = [(down, across) for down in powers for across in powers if down * across <= teams]
    for rows, columns in engine.blocks:
        for unroll in (each for each in engine.unrolls if each * (rows + columns) <= 2 * engine.most_quads):
            for down, across in shapes:
                for splits in SPLITS:
                    yield Tiling(rows, columns, down, across, teams // (down * across), splits, unroll)


@lru_cache
def all_tilings(engine_name: str, group: int) -> np.ndarray:
    return np.array(list(_tilings(ENGINES[engine_name], group)), np.int64)


def tile_features(problem: Problem, tiling: Tiling, group: int) -> dict[str, float]:
    """What the time of one tile is a weighted sum of."""
    rounds, height, width = tiling.rounds(problem), tiling.height(problem), tiling.width(problem)
    iterations = rounds * tiling.unroll
    k = iterations * tiling.slices * problem.engine.k
    source_loads = tiling.rows * (4 if problem.gathered else 1)
    return {
        "tile": 1,
        "rounds": rounds,
        "iterations": iterations,
        "products": iterations * tiling.rows * tiling.columns,
        "source loads": iterations * source_loads,
        "guards": iterations * source_loads * problem.padded,
        "weight loads": iterations * tiling.columns,
        "source read": k * np.minimum(height, problem.rows) / 1e3,
        "weights read": k * width / 1e3,
        "sums": tiling.rows * tiling.columns,
        "passes": ceil_div(height * width, 4 * group),
    }


def task_features(problem: Problem, tiling: Tiling) -> dict[str, float]:
    """The same for what is paid once: fetching the code, sharing the cache, and adding up a split."""
    sides = np.minimum(tiling.height(problem), problem.rows) + tiling.width(problem)
    split = tiling.splits > 1
    return {
        "all read": tiling.tiles(problem) * sides * (problem.k / tiling.splits) / 1e6,
        "unrolled products": tiling.unroll * tiling.rows * tiling.columns,
        "unrolled loads": tiling.unroll * (tiling.rows * (4 if problem.gathered else 1) + tiling.columns),
        "split": split,
        "partial sums": split * tiling.splits * (problem.groups * problem.rows * problem.columns / 1e6),
    }


class Choices(NamedTuple):
    """The tilings that fit a device, with their costs."""

    tilings: np.ndarray
    tiles: np.ndarray
    per_tile: np.ndarray
    per_task: np.ndarray

    def times(self, slots: int) -> np.ndarray:
        return self.per_task + -(-self.tiles // slots) * self.per_tile


def _accurate(table: np.ndarray, problem: Problem) -> np.ndarray:
    """The tilings whose running sums are short enough, with more splits than usual if it takes that."""
    while not np.any(short := Tiling(*table.T).additions(problem) <= MAX_ADDITIONS):
        tilings = Tiling(*table.T)
        table = np.column_stack(tilings._replace(splits=tilings.splits * SPLITS[-1]))
    return table[short]


def all_choices(problem: Problem, group: int, local_bytes: int) -> Choices:
    table = all_tilings(problem.engine_name, group)
    table = table[Tiling(*table.T).fits(problem, local_bytes)]
    table = _accurate(table, problem) if problem.rounded else table
    tilings, prices = Tiling(*table.T), PRICES[problem.engine_name]
    per_tile, per_task = (
        sum(prices[name] * amount for name, amount in features.items())
        for features in (tile_features(problem, tilings, group), task_features(problem, tilings))
    )
    return Choices(table, *map(np.asarray, (tilings.tiles(problem), per_tile, per_task)))


@lru_cache(maxsize=256)
def _shortlist(problem: Problem, group: int, local_bytes: int) -> Choices:
    """The best choice for each count of tiles."""
    choices = all_choices(problem, group, local_bytes)
    order = np.argsort(choices.per_tile + choices.per_task, kind="stable")
    best = order[np.unique(choices.tiles[order], return_index=True)[1]]
    return Choices(*(column[best] for column in choices))


def choose_tiling(problem: Problem, target: OpenclTarget) -> tuple[Tiling, float]:
    choices = _shortlist(problem, target.group, target.local_bytes)
    times = choices.times(target.slots)
    return Tiling(*choices.tilings[times.argmin()].tolist()), float(times.min())
