"""Chooses how many lanes share a reduction's row, and into how many parts a long row is cut."""

from __future__ import annotations

import math
from typing import NamedTuple

from neurun.backend.opencl.codegen.kernel import (
    quad_width,
)
from neurun.backend.opencl.codegen.row_phases import is_variance
from neurun.backend.opencl.costs import BARRIER, LINE, LOAD, SHUFFLE, STAGE
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.expr import Expr
from neurun.ir.operations import Op
from neurun.ir.primitives import Reduction
from neurun.ir.view import ceil_div

WARP = 32
RADIX = 8  # Lanes that one round of local memory combines.
IN_FLIGHT = 16  # Loads that a work-item starts before it uses the first.


class RowMatrix(NamedTuple):
    """A reduction as a matrix. A work-item takes quads along whichever side is contiguous."""

    kept: list[int]
    reduced: list[int]
    number: int
    length: int
    across: bool  # Neighbours in memory belong to different rows.

    @staticmethod
    def of(reduction: Reduction) -> RowMatrix:
        shape = reduction.shape
        widest = max(reduction.reads() + reduction.writes(), key=lambda view: view.distinct)
        order = [axis for axis in widest.memory_order() if shape[axis] > 1]
        kept, reduced = ([a for a in order if (a in reduction.axes) == wanted] for wanted in (False, True))
        count, length = (math.prod(shape[axis] for axis in axes) for axes in (kept, reduced))
        return RowMatrix(kept, reduced, count, length, bool(kept) and order[-1] == kept[-1])

    @property
    def row_width(self) -> int:
        return quad_width(self.number) if self.across else 1

    @property
    def column_width(self) -> int:
        return 1 if self.across else quad_width(self.length)

    def blocks(self, lanes: int, target: OpenclTarget) -> int:
        return ceil_div(self.number // self.row_width, target.group // lanes)

    def iterations(self, lanes: int, parts: int) -> int:
        return ceil_div(self.length // self.column_width, lanes * parts)

    def spacing(self, lanes: int, target: OpenclTarget) -> int:
        """Between the work-items of one row."""
        return target.group // lanes if self.across else 1

    def shuffled(self, lanes: int, target: OpenclTarget) -> int:
        """How many of a row's lanes can meet without local memory."""
        return max(1, min(lanes, WARP // self.spacing(lanes, target))) if target.ptx else 1


def levels_of(reduction: Reduction) -> list[list[Expr]]:
    """The reductions, grouped so that each needs only those of earlier groups."""
    levels = reduction.levels()
    return [
        [expr for expr, level in levels.items() if level == wanted and expr.op is Op.REDUCE]
        for wanted in range(1, max(levels.values()) + 1)
    ]


def _time(rows: RowMatrix, levels: int, stages: int, lanes: int, parts: int, target: OpenclTarget) -> float:
    iterations = rows.iterations(lanes, parts)
    neighbours = target.group // lanes if rows.across else lanes
    lines = target.group / min(neighbours, 8)
    sweep = ceil_div(iterations, IN_FLIGHT) * LOAD + iterations * lines * LINE
    shuffled = rows.shuffled(lanes, target)
    merge = math.log2(shuffled) * SHUFFLE + math.ceil(math.log(lanes // shuffled, RADIX)) * BARRIER
    waves = ceil_div(rows.blocks(lanes, target) * parts, target.slots)
    if parts == 1:
        return waves * ((levels + 1) * sweep + levels * merge)
    gather = ceil_div(parts, lanes * IN_FLIGHT) * LOAD + ceil_div(parts, lanes) * lines * LINE
    return waves * ((levels + 1) * sweep + levels * (2 * merge + gather)) + stages * STAGE


def choose_division(reduction: Reduction, target: OpenclTarget) -> tuple[float, int, int]:
    """The least time, with the parts and lanes that give it."""
    rows, levels = RowMatrix.of(reduction), levels_of(reduction)
    stages = 1 if is_variance(levels) else len(levels)

    def most_parts(lanes: int) -> int:
        """None of them is empty."""
        wanted = max(1, target.slots // rows.blocks(lanes, target))
        return ceil_div(rows.iterations(lanes, 1), rows.iterations(lanes, wanted))

    return min(
        (_time(rows, len(levels), stages, lanes, parts, target), parts, lanes)
        for lanes in (1 << power for power in range(target.group.bit_length()))
        for parts in {1, most_parts(lanes)}
    )


def reduction_time(reduction: Reduction, target: OpenclTarget) -> float:
    return choose_division(reduction, target)[0]
