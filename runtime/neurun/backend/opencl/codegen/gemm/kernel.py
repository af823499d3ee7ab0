"""Convolutions and matrix products, as a product of (rows, depth) by (depth, columns).

The main loop has no barrier: operands go from global memory to registers.
Sums then meet in local memory, where the slices of the depth are added in a fixed order.
Before that, a float sum that the main loop cannot answer for is formed again, term by term.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.code import Guard, Index
from neurun.backend.opencl.codegen.gemm.engines import HalfEngine, Quad, engine_for
from neurun.backend.opencl.codegen.gemm.tiling import Problem, Tiling, choose_tiling
from neurun.backend.opencl.codegen.gemm.weights import Packings, Weights, pack
from neurun.backend.opencl.codegen.kernel import QUAD, KernelBuilder, Point, TileTask, quad_width
from neurun.backend.opencl.codegen.maps import has_padding, tap_guard, unroll_limit
from neurun.backend.opencl.codegen.reduction import reduction_tasks
from neurun.backend.opencl.target import OpenclTarget
from neurun.compiler.primitives.unfolding import reduced_into
from neurun.ir.expr import accumulator, load
from neurun.ir.primitives import Contraction, Store
from neurun.ir.tensor import F16, F32, Tensor
from neurun.ir.view import View, ceil_div

Operand = list[list[str]]
"""For each step of a round, the quad of each of a work-item's rows or columns."""


def _axes(contraction: Contraction) -> tuple[list[int], list[int]]:
    """The batch axes that have weights of their own, and the axes that make up the rows."""
    grouped = [axis for axis in range(contraction.batch_rank) if contraction.weights.strides[axis]]
    return grouped, [axis for axis in range(len(contraction.shape) - 1) if axis not in grouped]


def problem_of(contraction: Contraction, target: OpenclTarget) -> Problem:
    shape, source = contraction.shape, contraction.source
    groups, rows = (math.prod(shape[axis] for axis in axes) for axes in _axes(contraction))
    depth = math.prod(contraction.taps) * contraction.depth
    gathered = source.strides[-1] != 1 or contraction.depth % QUAD != 0
    padded = any(geometry.leading_pad > 0 for geometry in contraction.geometries)
    engine, dtype = engine_for(contraction, target), contraction.dtype
    return Problem(
        engine.name, groups, rows, shape[-1], depth, dtype.itemsize, gathered, padded, dtype == F32
    )


def contraction_time(contraction: Contraction, target: OpenclTarget) -> float:
    return choose_tiling(problem_of(contraction, target), target)[1]


def contraction_tasks(contraction: Contraction, target: OpenclTarget, packings: Packings) -> list[TileTask]:
    problem = problem_of(contraction, target)
    tiling, time = choose_tiling(problem, target)
    stores, finish = contraction.stores, []
    if tiling.splits > 1:
        partials = View.of(Tensor((tiling.splits, *contraction.shape), contraction.dtype))
        last = len(contraction.shape)
        split_last = partials.transpose([*range(1, last + 1), 0])
        stores = (Store(split_last, accumulator(contraction.dtype)),)
        total = load(partials.transpose([*range(1, last), 0, last])).reduce("add")
        added = reduction_tasks(reduced_into(contraction, total, (tiling.splits,)), target)
        finish = [task._replace(info=task.info._replace(name="sum of splits", flops=0)) for task in added]
    kernel = _ProductKernel(contraction, problem, tiling, target, packings)
    kernel.write(stores)
    kind = "convolution" if math.prod(contraction.taps) > 1 else "product"
    name = f"{kind} {tiling.height(problem)}x{tiling.width(problem)} {problem.engine.name}"
    return [kernel.task(name, contraction, time), *finish]


def _pairwise_sum(terms: list[str]) -> str:
    """Its additions overlap, where those of a running sum would wait for each other."""
    half = len(terms) // 2
    return f"({_pairwise_sum(terms[:half])} + {_pairwise_sum(terms[half:])})" if half else terms[0]


class _ProductKernel(KernelBuilder):
    def __init__(
        self,
        contraction: Contraction,
        problem: Problem,
        tiling: Tiling,
        target: OpenclTarget,
        packings: Packings,
    ) -> None:
        super().__init__(target, tiling.tiles(problem))
        self.contraction, self.problem, self.tiling = contraction, problem, tiling
        engine = problem.engine
        self.group_axes, self.row_axes = _axes(contraction)
        self.height, self.width, self.rounds = (
            tiling.height(problem),
            tiling.width(problem),
            tiling.rounds(problem),
        )
        self.group, self.split, self.down, self.across = self.tile.digits(tiling.grid(problem))
        self.slice, self.row_team, self.column_team, self.side_lane, self.depth_lane = self.thread.digits(
            (tiling.slices, tiling.row_teams, tiling.column_teams, engine.side, engine.team // engine.side)
        )
        self.rows = [self._row(each) for each in range(tiling.rows)]
        self.columns = [self._first_column(each) + self.side_lane for each in range(tiling.columns)]
        self.weights, finite, self.ordinary_weights = self._weights(packings)
        # The zero that stands in for an absent tap makes NaN of an infinite weight.
        self.repairs = engine.gives_up or (problem.rounded and not finite and has_padding(contraction))

    def _row(self, block: Index | int) -> Index:
        """Within the tile. Neighbouring teams take neighbouring rows and columns."""
        return (self.row_team + block * self.tiling.row_teams) * self.problem.engine.side + self.side_lane

    def _source_row(self, row: Index) -> Index:
        return (self.down * self.height + row).clamped(self.problem.rows)[0]

    def _first_column(self, block: Index | int) -> Index:
        return (self.column_team + block * self.tiling.column_teams) * self.problem.engine.side

    def _first_sum(self, block: Index | int) -> Index:
        """The column of this work-item's first sum in a block."""
        return self._first_column(block) + self.depth_lane * self.problem.engine.abreast

    def _weights(self, packings: Packings) -> Weights:
        contraction, problem, tiling = self.contraction, self.problem, self.tiling
        weights = contraction.weights
        for axis in reversed(range(contraction.batch_rank)):
            weights = weights if axis in self.group_axes else weights.at(axis, 0)
        if weights.tensor.data is None:
            return Weights(weights)
        halved = problem.engine is HalfEngine and weights.dtype == F32 and not contraction.scales
        depth = self.rounds * tiling.unroll * tiling.slices * tiling.splits * problem.engine.depth
        key = (weights, problem, self.width, depth, F16 if halved else weights.dtype)
        if key not in packings:
            packings[key] = pack(*key)
        return Weights(packings[key].view) if contraction.scales else packings[key]

    def write(self, stores: tuple[Store, ...]) -> None:
        contraction, tiling = self.contraction, self.tiling
        engine = self.problem.engine(self, contraction, tiling.rows, tiling.columns, self.ordinary_weights)
        lanes = quad_width(math.gcd(self.problem.columns, self.width))
        passes = ceil_div(self.height * self.width // lanes, self.target.group)
        unroll = unroll_limit(contraction, lanes, 4)
        early = range(passes if passes <= unroll else 0)
        early_points = [point for each in early for point in self._outputs(self.zero + each, lanes)[1]]
        rows = [self._source_row(row) for row in self.rows]

        with self._rounds(rows, stores, early_points) as (turn, source, weights):
            for step, left, right in zip(self._steps(turn), source, weights, strict=True):
                engine.multiply(
                    [self._widened(contraction.source, quad, contraction.source_zero) for quad in left],
                    [
                        self._scaled(quad, step, self.depth_lane, column)
                        for quad, column in zip(right, self.columns, strict=True)
                    ],
                )

        results = engine.results()
        for (row, block), values in results.items():
            place = self._sums(self.slice, self.rows[row], self._first_sum(block), len(values))
            self.emit(f"{place} = ({self._vector(len(values))})({', '.join(values)});")
        if self.repairs:
            with self.block(f"if (!isfinite({_pairwise_sum([*chain(*results.values())])}))"):
                self._repair()
        self.barrier()
        with self.batches(passes, unroll) as batch:
            self.store(stores, [point for each in batch for point in self._summed_outputs(each, lanes)])

    def _repair(self) -> None:
        """Forms each of this work-item's sums that is not finite again, as a plain sum of its own terms."""
        tiling, engine = self.tiling, self.problem.engine
        extents = (tiling.rows, tiling.columns, engine.abreast)
        with self.loop(math.prod(extents)) as each:
            row_block, column_block, beside = each.digits(extents)
            row, column = self._row(row_block), self._first_sum(column_block) + beside
            place = self._sums(self.slice, row, column, 1)
            with self.block(f"if (!isfinite({place}))"):
                total = self.declare("float", "0")
                with self.loop(self.rounds) as turn:
                    subtotal = self.declare("float", "0")
                    with self.loop(tiling.unroll * engine.depth // QUAD) as quad:
                        step, depth_lane = divmod(quad, engine.depth // QUAD)
                        self._add_terms(subtotal, self._steps(turn)[0] + step, depth_lane, row, column)
                    self.emit(f"{total} += {subtotal};")
                self.emit(f"{place} = {total};")

    def _add_terms(self, total: str, step: Index, depth_lane: Index, row: Index, column: Index) -> None:
        source = self.contraction.source
        places = self._source_places(step, depth_lane, self._source_row(row))
        left = self._widened(source, self.load_quad(source, places), self.contraction.source_zero)
        weights = self.load_quad(self.weights, self._weight_places(step, depth_lane, column))
        right = self._scaled(weights, step, depth_lane, column)
        for (_, inside), value, weight in zip(places, left.values, right.values, strict=True):
            with self.when(inside):
                self.emit(f"{total} = {scalars.multiply_add(F32, value, weight, total, self.target)};")

    @contextmanager
    def _rounds(
        self, rows: list[Index], stores: tuple[Store, ...], points: list[Point]
    ) -> Iterator[tuple[Index, Operand, Operand]]:
        """The main loop, with each round's source and weights."""
        if not self.problem.engine.loads_ahead:
            self.await_inputs()
            with self.loop(self.rounds) as turn:
                yield turn, self._load_source(turn, rows), self._load_weights(turn)
            return
        source, constant = self.contraction.source, self.weights.tensor.data is not None
        self.preload(stores, points, constant=True)
        early_weights = self._load_weights(self.zero) if constant else []
        self.await_inputs()
        weights_ahead = self._hold(self.weights, early_weights or self._load_weights(self.zero))
        source_ahead = self._hold(source, self._load_source(self.zero, rows))
        self.preload(stores, points, constant=False)
        with self.loop(self.rounds) as turn:
            held = self._hold(source, source_ahead), self._hold(self.weights, weights_ahead)
            if self.rounds > 1:
                with self.when((turn + 1).within(self.rounds)):
                    following = self.index(str(turn + 1), self.rounds)
                    loaded = self._load_source(following, rows) + self._load_weights(following)
                    for name, quad in zip(chain(*source_ahead, *weights_ahead), chain(*loaded), strict=True):
                        self.emit(f"{name} = {quad};")
            yield turn, *held

    def _hold(self, view: View, steps: Operand) -> Operand:
        return [[self.declare(self.quad_type(view.dtype), quad) for quad in quads] for quads in steps]

    def _steps(self, turn: Index) -> list[Index]:
        tiling = self.tiling
        first = ((self.split * self.rounds + turn) * tiling.slices + self.slice) * tiling.unroll
        return [first + each for each in range(tiling.unroll)]

    def _depths(self, step: Index, depth_lane: Index) -> list[tuple[Index, Guard]]:
        """A work-item's four depths in a step, and whether each exists."""
        depth, first = self.problem.depth, step * self.problem.engine.depth + depth_lane * QUAD
        return [(first + lane, (first + lane * (depth % QUAD > 0)).within(depth)) for lane in range(QUAD)]

    def _source_places(self, step: Index, depth_lane: Index, row: Index) -> list[tuple[Index, Guard]]:
        contraction, source = self.contraction, self.contraction.source
        geometries = dict(enumerate(contraction.geometries, contraction.batch_rank))
        moves = [
            (extent, source.strides[axis] * (geometries[axis].stride if axis in geometries else 1))
            for axis, extent in enumerate(contraction.shape)
        ]
        depth_axes = [
            (geometry.taps, geometry.dilation * source.strides[axis]) for axis, geometry in geometries.items()
        ]
        depth_axes.append(source.axes[-1])
        origin = self.start(source) + self.group.offset([moves[axis] for axis in self.group_axes])
        origin += -sum(geometry.leading_pad * source.strides[axis] for axis, geometry in geometries.items())

        def place(depth: Index, exists: Guard) -> tuple[Index, Guard]:
            position = row.digits([contraction.shape[axis] for axis in self.row_axes])
            taps = depth.digits([extent for extent, _ in depth_axes])[:-1]
            inside = tap_guard(contraction, position[len(position) - len(geometries) :], taps)
            return origin + row.offset([moves[a] for a in self.row_axes]) + depth.offset(
                depth_axes
            ), exists + inside

        return [place(*depth) for depth in self._depths(step, depth_lane)]

    def _load_source(self, turn: Index, rows: list[Index]) -> Operand:
        source, fill = self.contraction.source, str(self.contraction.source_zero)
        return [
            [self.load_quad(source, self._source_places(step, self.depth_lane, row), fill) for row in rows]
            for step in self._steps(turn)
        ]

    def _weight_places(self, step: Index, depth_lane: Index, column: Index) -> list[tuple[Index, Guard]]:
        weights, axes, groups = self.weights, self.weights.axes, len(self.group_axes)
        if weights.tensor.data is not None:
            position = (self.group, self.across, step, column, depth_lane * QUAD)
            first = sum((i * stride for i, stride in zip(position, weights.strides, strict=True)), self.zero)
            return [(first + lane, ()) for lane in range(QUAD)]
        first = self.start(weights) + self.group.offset(axes[:groups]) + self._channel(column) * axes[-1][1]
        depths = self._depths(step, depth_lane)
        return [(first + depth.offset(axes[groups:-1]), exists) for depth, exists in depths]

    def _load_weights(self, turn: Index) -> Operand:
        return [
            [
                self.load_quad(self.weights, self._weight_places(step, self.depth_lane, column))
                for column in self.columns
            ]
            for step in self._steps(turn)
        ]

    def _channel(self, column: Index) -> Index:
        return (self.across * self.width + column).clamped(self.problem.columns)[0]

    def _widened(self, view: View, quad: str, zero: int = 0) -> Quad:
        ctype = self.ctype(self.contraction.dtype)
        values = [f"({ctype}){self.lane(view.dtype, quad, lane)} - {zero}" for lane in range(QUAD)]
        return Quad([self.let(ctype, value) for value in values], quad, view.dtype)

    def _scaled(self, quad: str, step: Index, depth_lane: Index, column: Index) -> Quad:
        widened, scales = self._widened(self.weights, quad), self.contraction.scales
        if scales is None:
            return widened
        blocks, values = scales.shape[0], []
        for value, (depth, _) in zip(widened.values, self._depths(step, depth_lane), strict=True):
            block = divmod(divmod(depth, self.contraction.depth // blocks)[0], blocks)[1]
            address = (
                self.start(scales) + block * scales.strides[0] + self._channel(column) * scales.strides[1]
            )
            values.append(self.let("float", f"{value} * {self.load(scales, address)}"))
        return Quad(values)

    def _vector(self, lanes: int) -> str:
        return f"{self.ctype(self.contraction.dtype)}{lanes if lanes > 1 else ''}"

    def _sums(self, part: Index, row: Index, column: Index, lanes: int) -> str:
        """Where one slice's sums lie in local memory."""
        sums = self.local(self._vector(1), self.tiling.scratch_bytes(self.problem))
        place = (part * self.height + row) * self.tiling.pitch(self.problem) + column
        return f"*(local {self._vector(lanes)}*)({sums} + {place})"

    def _outputs(self, turn: Index, lanes: int) -> tuple[tuple[Index, Index], list[Point]]:
        """Where in the tile this work-item's neighbouring outputs of one pass start, and their sites."""
        per_row = self.width // lanes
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

    def _summed_outputs(self, turn: Index, lanes: int) -> list[Point]:
        (row, column), points = self._outputs(turn, lanes)
        dtype, totals = self.contraction.dtype, []
        parts = [
            self.declare(self._vector(lanes), self._sums(self.zero + part, row, column, lanes))
            for part in range(self.tiling.slices)
        ]
        for lane in range(lanes):
            total, *others = (f"{part}.s{lane}" if lanes > 1 else part for part in parts)
            for other in others:
                total = self.let(self.ctype(dtype), scalars.combine("add", dtype, total, other, self.target))
            totals.append(total)
        return [point._replace(accumulator=total) for point, total in zip(points, totals, strict=True)]
