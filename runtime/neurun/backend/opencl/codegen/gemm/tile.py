"""Where a work-item stands in a product's tile, and the tile's sums in local memory."""

from __future__ import annotations

import math

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.code import Index
from neurun.backend.opencl.codegen.gemm.tiling import Problem, Tiling
from neurun.backend.opencl.codegen.kernel import KernelBuilder, Point, quad_width
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.primitives import Contraction
from neurun.ir.view import ceil_div


def matrix_axes(contraction: Contraction) -> tuple[list[int], list[int]]:
    """The batch axes that have weights of their own, and the axes that make up the rows."""
    grouped = [axis for axis in range(contraction.batch_rank) if contraction.weights.strides[axis]]
    return grouped, [axis for axis in range(len(contraction.shape) - 1) if axis not in grouped]


class TileBuilder(KernelBuilder):
    """Rows and columns count within the tile. Neighbouring teams take neighbouring ones."""

    def __init__(
        self, contraction: Contraction, problem: Problem, tiling: Tiling, target: OpenclTarget
    ) -> None:
        super().__init__(target, tiling.tiles(problem))
        self.contraction, self.problem, self.tiling = contraction, problem, tiling
        self.group_axes, self.row_axes = matrix_axes(contraction)
        self.height, self.width = tiling.height(problem), tiling.width(problem)
        self.rounds, side = tiling.rounds(problem), problem.engine.side
        self.group, self.split, self.down, self.across = self.tile.digits(tiling.grid(problem))
        self.slice, self.row_team, self.column_team, self.side_lane, self.k_lane = self.thread.digits(
            (tiling.slices, tiling.row_teams, tiling.column_teams, side, problem.engine.team // side)
        )
        # The outputs are stored in passes, a few neighbours by each work-item.
        self.lanes = quad_width(math.gcd(problem.columns, self.width))
        self.passes = ceil_div(self.height * self.width // self.lanes, target.group)

    def row(self, block: Index | int) -> Index:
        return (self.row_team + block * self.tiling.row_teams) * self.problem.engine.side + self.side_lane

    def first_column(self, block: Index | int) -> Index:
        return (self.column_team + block * self.tiling.column_teams) * self.problem.engine.side

    def first_sum(self, block: Index | int) -> Index:
        """The column of this work-item's first sum in a block."""
        return self.first_column(block) + self.k_lane * self.problem.engine.abreast

    def iterations(self, turn: Index) -> list[Index]:
        """The K iterations of one round."""
        first = ((self.split * self.rounds + turn) * self.tiling.slices + self.slice) * self.tiling.unroll
        return [first + each for each in range(self.tiling.unroll)]

    def sum_type(self, lanes: int) -> str:
        return f"{self.ctype(self.contraction.dtype)}{lanes if lanes > 1 else ''}"

    def sums(self, part: Index, row: Index, column: Index, lanes: int) -> str:
        """Where one slice's sums lie in local memory."""
        sums = self.local(self.sum_type(1), self.tiling.scratch_bytes(self.problem))
        place = (part * self.height + row) * self.tiling.pitch(self.problem) + column
        return f"*(local {self.sum_type(lanes)}*)({sums} + {place})"

    def outputs(self, turn: Index) -> tuple[tuple[Index, Index], list[Point]]:
        """Where in the tile this work-item's outputs of one pass start, and their points."""
        lanes, per_row = self.lanes, self.width // self.lanes
        item, in_tile = (turn * self.target.group + self.thread).clamped(self.height * per_row)
        tile_row, tile_column = divmod(item, per_row)
        row, has_row = (self.down * self.height + tile_row).clamped(self.problem.rows)
        column, has_column = (self.across * per_row + tile_column).clamped(self.problem.columns // lanes)
        last = len(self.contraction.shape) - 1
        outer = [(self.group_axes, self.group), (self.row_axes, row)]
        if self.tiling.splits > 1:
            outer.append(([last + 1], self.split))
        guard = in_tile + has_row + has_column
        points = [Point((*outer, ([last], column * lanes + lane)), guard) for lane in range(lanes)]
        return (tile_row, tile_column * lanes), points

    def summed_outputs(self, turn: Index) -> list[Point]:
        """The points of one pass, each with its slices' sums added in a fixed order."""
        (row, column), points = self.outputs(turn)
        dtype, lanes = self.contraction.dtype, self.lanes
        parts = [
            self.declare(self.sum_type(lanes), self.sums(self.zero + part, row, column, lanes))
            for part in range(self.tiling.slices)
        ]
        for lane, point in enumerate(points):
            total, *others = (f"{part}.s{lane}" if lanes > 1 else part for part in parts)
            for other in others:
                total = self.let(self.ctype(dtype), scalars.combine("add", dtype, total, other, self.target))
            points[lane] = point._replace(accumulator=total)
        return points
