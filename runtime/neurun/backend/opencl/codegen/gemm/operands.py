"""Loads a product's source and weights, a quad along K at a time."""

from __future__ import annotations

from neurun.backend.opencl.codegen.code import Guard, Index
from neurun.backend.opencl.codegen.gemm.engines import Quad
from neurun.backend.opencl.codegen.gemm.tensor_cores import HalfEngine
from neurun.backend.opencl.codegen.gemm.tile import TileBuilder
from neurun.backend.opencl.codegen.gemm.weights import Packings, Weights
from neurun.backend.opencl.codegen.maps import tap_guard
from neurun.compiler.primitives.unfolding import unfolded
from neurun.ir.tensor import F16, F32
from neurun.ir.view import View

Places = list[tuple[Index, Guard]]
"""The indices of one load, and whether each exists."""

Round = list[list[str]]
"""For each K iteration of a round, the quad of each of a work-item's rows or columns."""


class OperandLoader:
    def __init__(self, tile: TileBuilder, view: View, zero: int = 0) -> None:
        self.tile, self.view, self.zero = tile, view, zero
        self.depth = tile.problem.engine.depth
        self.lines: list[Index] = []  # This work-item's rows, or its columns.

    def places(self, iteration: Index, k_lane: Index, line: Index) -> Places:
        raise NotImplementedError

    def load_round(self, turn: Index) -> Round:
        tile, fill = self.tile, str(self.zero)
        return [
            [tile.load_vector(self.view, self.places(each, tile.k_lane, line), fill) for line in self.lines]
            for each in tile.iterations(turn)
        ]

    def hold(self, quads: Round) -> Round:
        """Copies, in variables of their own."""
        ctype = self.tile.vector_type(self.view.dtype, self.depth)
        return [[self.tile.declare(ctype, quad) for quad in each] for each in quads]

    def widened(self, quad: str) -> Quad:
        tile, dtype = self.tile, self.view.dtype
        ctype = tile.ctype(tile.contraction.dtype)
        values = [f"({ctype}){tile.lane(dtype, quad, lane)} - {self.zero}" for lane in range(self.depth)]
        is_taken_packed = dtype == F16 and issubclass(tile.problem.engine, HalfEngine)
        return Quad(values if is_taken_packed else [tile.let(ctype, each) for each in values], quad, dtype)

    def _along_k(self, iteration: Index, k_lane: Index) -> Places:
        problem = self.tile.problem
        first = iteration * problem.engine.k + k_lane * self.depth
        ragged = problem.k % self.depth  # If not, the whole quad shares one guard.
        return [
            (first + lane, (first + lane if ragged else first).within(problem.k))
            for lane in range(self.depth)
        ]


class SourceLoader(OperandLoader):
    def __init__(self, tile: TileBuilder) -> None:
        super().__init__(tile, tile.contraction.source, tile.contraction.source_zero)
        self.lines = [self.matrix_row(tile.row(block)) for block in range(tile.tiling.rows)]

    def matrix_row(self, row: Index) -> Index:
        return (self.tile.down * self.tile.height + row).clamped(self.tile.problem.rows)[0]

    def places(self, iteration: Index, k_lane: Index, line: Index) -> Places:
        tile, contraction = self.tile, self.tile.contraction
        moves, tap_axes = unfolded(contraction)
        row_axes, k_axes = [moves[axis] for axis in tile.row_axes], [*tap_axes, self.view.axes[-1]]
        spatial = enumerate(contraction.geometries, contraction.batch_rank)
        origin = tile.start(self.view) + tile.group.offset([moves[axis] for axis in tile.group_axes])
        origin += -sum(geometry.leading_pad * self.view.strides[axis] for axis, geometry in spatial)

        def place(k: Index, exists: Guard) -> tuple[Index, Guard]:
            position = line.digits([extent for extent, _ in row_axes])
            taps = k.digits([extent for extent, _ in k_axes])[:-1]
            inside = tap_guard(contraction, position[len(position) - len(taps) :], taps)
            return origin + line.offset(row_axes) + k.offset(k_axes), exists + inside

        return [place(*each) for each in self._along_k(iteration, k_lane)]


class WeightLoader(OperandLoader):
    def __init__(self, tile: TileBuilder, packings: Packings) -> None:
        view, self.finite, self.ordinary = _packed(tile, packings)
        super().__init__(tile, view)
        self.lines = [tile.first_column(block) + tile.side_lane for block in range(tile.tiling.columns)]

    def places(self, iteration: Index, k_lane: Index, line: Index) -> Places:
        tile, axes, groups = self.tile, self.view.axes, len(self.tile.group_axes)
        if self.view.tensor.data is not None:
            first = tile.dot(
                (tile.group, tile.across, iteration, line, k_lane * self.depth), self.view.strides
            )
            return [(first + lane, ()) for lane in range(self.depth)]
        first = tile.start(self.view) + tile.group.offset(axes[:groups]) + self._channel(line) * axes[-1][1]
        return [(first + k.offset(axes[groups:-1]), exists) for k, exists in self._along_k(iteration, k_lane)]

    def scaled(self, quad: str, iteration: Index, k_lane: Index, column: Index) -> Quad:
        tile, widened = self.tile, self.widened(quad)
        if (scales := tile.contraction.scales) is None:
            return widened
        blocks, values = scales.shape[0], []
        for value, (k, _) in zip(widened.values, self._along_k(iteration, k_lane), strict=True):
            block = divmod(divmod(k, tile.contraction.k_per_tap // blocks)[0], blocks)[1]
            address = tile.start(scales) + tile.dot((block, self._channel(column)), scales.strides)
            values.append(tile.let("float", f"({value}) * {tile.load(scales, address)}"))
        return Quad(values)

    def _channel(self, column: Index) -> Index:
        return (self.tile.across * self.tile.width + column).clamped(self.tile.problem.columns)[0]


def _packed(tile: TileBuilder, packings: Packings) -> Weights:
    contraction, problem, tiling = tile.contraction, tile.problem, tile.tiling
    weights = contraction.weights
    for axis in reversed(range(contraction.batch_rank)):
        weights = weights if axis in tile.group_axes else weights.at(axis, 0)
    if weights.tensor.data is None:
        return Weights(weights)
    halved = issubclass(problem.engine, HalfEngine) and weights.dtype == F32 and not contraction.scales
    padded_k = tile.rounds * tiling.unroll * tiling.slices * tiling.splits * problem.engine.k
    packed = packings.packed(weights, problem, tile.width, padded_k, F16 if halved else weights.dtype)
    return Weights(packed.view) if contraction.scales else packed
