"""Reductions. Lanes of a work-group share a row; a row too long for one group is cut into parts."""

from __future__ import annotations

import math
from typing import NamedTuple

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.code import Guard, Index
from neurun.backend.opencl.codegen.kernel import (
    MAX_BRANCHES,
    QUAD,
    KernelBuilder,
    Point,
    TileTask,
    quad_width,
)
from neurun.backend.opencl.codegen.maps import unroll_limit
from neurun.backend.opencl.costs import BARRIER, LINE, LOAD, STAGE
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.evaluate import reduction_identity
from neurun.ir.expr import Expr, load
from neurun.ir.operations import Op
from neurun.ir.primitives import Reduction, Store
from neurun.ir.tensor import F16, Tensor
from neurun.ir.view import View, ceil_div

RADIX = 8  # Lanes that one round of local memory combines.
IN_FLIGHT = 16  # Loads that a work-item starts before it uses the first.


class _Rows(NamedTuple):
    """A reduction as a matrix. A work-item takes quads along whichever side is contiguous."""

    kept: list[int]
    reduced: list[int]
    number: int
    length: int
    across: bool  # Neighbours in memory belong to different rows.

    @staticmethod
    def of(reduction: Reduction) -> _Rows:
        shape = reduction.shape
        widest = max(reduction.reads() + reduction.writes(), key=lambda view: view.distinct)
        order = [axis for axis in widest.memory_order() if shape[axis] > 1]
        kept, reduced = ([a for a in order if (a in reduction.axes) == wanted] for wanted in (False, True))
        count, length = (math.prod(shape[axis] for axis in axes) for axes in (kept, reduced))
        return _Rows(kept, reduced, count, length, bool(kept) and order[-1] == kept[-1])

    @property
    def row_width(self) -> int:
        return quad_width(self.number) if self.across else 1

    @property
    def step_width(self) -> int:
        return 1 if self.across else quad_width(self.length)

    def blocks(self, lanes: int, target: OpenclTarget) -> int:
        return ceil_div(self.number // self.row_width, target.group // lanes)

    def steps(self, lanes: int, parts: int) -> int:
        return ceil_div(self.length // self.step_width, lanes * parts)


def _levels(reduction: Reduction) -> list[list[Expr]]:
    """The reductions, grouped so that each needs only those of earlier groups."""
    levels = reduction.levels()
    return [
        [expr for expr, level in levels.items() if level == wanted and expr.op is Op.REDUCE]
        for wanted in range(1, max(levels.values()) + 1)
    ]


def _time(rows: _Rows, levels: int, lanes: int, parts: int, target: OpenclTarget) -> float:
    steps = rows.steps(lanes, parts)
    neighbours = target.group // lanes if rows.across else lanes
    lines = target.group / min(neighbours, 8)
    sweep = ceil_div(steps, IN_FLIGHT) * LOAD + steps * lines * LINE
    merge = math.ceil(math.log(lanes, RADIX)) * BARRIER
    waves = ceil_div(rows.blocks(lanes, target) * parts, target.slots)
    if parts == 1:
        return waves * ((levels + 1) * sweep + levels * merge)
    gather = ceil_div(parts, lanes * IN_FLIGHT) * LOAD + ceil_div(parts, lanes) * lines * LINE
    return waves * ((levels + 1) * sweep + levels * (2 * merge + gather)) + levels * STAGE


def _division(reduction: Reduction, target: OpenclTarget) -> tuple[float, int, int]:
    """The least time, with the parts and lanes that give it."""
    rows, levels = _Rows.of(reduction), len(_levels(reduction))
    return min(
        (_time(rows, levels, lanes, parts, target), parts, lanes)
        for lanes in (1 << power for power in range(target.group.bit_length()))
        for parts in {1, max(1, min(target.slots // rows.blocks(lanes, target), rows.steps(lanes, 1)))}
    )


def reduction_time(reduction: Reduction, target: OpenclTarget) -> float:
    return _division(reduction, target)[0]


def reduction_tasks(reduction: Reduction, target: OpenclTarget) -> list[TileTask]:
    """One task; or, if rows are cut, one for each level's partial results and one for the stores."""
    rows, levels = _Rows.of(reduction), _levels(reduction)
    time, parts, lanes = _division(reduction, target)
    partials = {
        expr: Tensor((parts, rows.number), expr.dtype) for level in levels for expr in level if parts > 1
    }
    phases = range(len(levels) + 1) if parts > 1 else [len(levels)]
    tasks = []
    for phase in phases:
        finishing = phase == len(levels)
        needs_parts = not finishing or reduction.split_stores()[0]
        writer = _RowKernel(reduction, rows, lanes, parts if needs_parts else 1, target)
        writer.write(levels, phase, partials)
        name = "reduction" if finishing else "partial reduction"
        tasks.append(writer.task(name, reduction, time / len(phases), reduction.flops // len(phases)))
    return tasks


class _RowKernel(KernelBuilder):
    def __init__(
        self, reduction: Reduction, rows: _Rows, lanes: int, parts: int, target: OpenclTarget
    ) -> None:
        super().__init__(target, rows.blocks(lanes, target) * parts)
        self.reduction, self.rows, self.lanes = reduction, rows, lanes
        self.steps = rows.steps(lanes, parts)
        self.unroll = unroll_limit(reduction, rows.row_width * rows.step_width // 2 or 1, IN_FLIGHT)
        side = target.group // lanes
        self.spacing = side if rows.across else 1  # Between the work-items of one row.
        if rows.across:
            self.lane_index, beside = divmod(self.thread, side)
        else:
            beside, self.lane_index = divmod(self.thread, lanes)
        self.part, block = divmod(self.tile, rows.blocks(lanes, target))
        first, self.guard = (block * side + beside).clamped(rows.number // rows.row_width)
        self.own_rows = [first * rows.row_width + each for each in range(rows.row_width)]
        self.known: list[dict[Expr, str]] = [{} for _ in self.own_rows]

    def write(self, levels: list[list[Expr]], phase: int, partials: dict[Expr, Tensor]) -> None:
        each_element, each_row = self.reduction.split_stores()
        if phase == len(levels) and self.steps <= 4:
            points = [point for step in range(self.steps) for point in self._points(self.zero + step)]
            self.preload(self.reduction.stores, points, constant=True)
        self.await_inputs()
        if partials and phase:
            self._gather([expr for level in levels[:phase] for expr in level], partials)
        for level in levels[phase : phase + 1] if partials else levels:
            self._sweep(level)
        leader = self.guard + self.lane_index.within(1)
        if phase < len(levels):
            stores = [Store(View.of(partials[expr]), expr) for expr in levels[phase]]
            self.store(stores, self._row_points(([0], self.part), [1], leader))
            return
        first = (self.rows.reduced, self.zero)
        self.store(each_row, self._row_points(first, self.rows.kept, leader + self.part.within(1)))
        if each_element:
            with self.batches(self.steps, self.unroll) as steps:
                self.store(
                    each_element, [point for step in steps for point in self._points(step, self.guard)]
                )

    def _row_points(self, column: tuple[list[int], Index], axes: list[int], guard: Guard) -> list[Point]:
        pairs = zip(self.own_rows, self.known, strict=True)
        return [Point((column, (axes, row)), guard, known) for row, known in pairs]

    def _points(self, step: Index, guard: Guard = ()) -> list[Point]:
        """This work-item's elements in one step: a quad of one row, or one element each of a quad of rows."""
        rows, width = self.rows, self.rows.step_width
        item, inside = ((self.part * self.steps + step) * self.lanes + self.lane_index).clamped(
            rows.length // width
        )
        guard += inside + step.within(self.steps)
        columns = [(rows.reduced, item * width + each) for each in range(width)]
        return [point for column in columns for point in self._row_points(column, rows.kept, guard)]

    def _sweep(self, level: list[Expr]) -> None:
        """Stand-in rows are reduced in full too: their results may index a table."""
        totals, terms = self._begin(level), {expr: expr.args[0] for expr in level}
        spans = ceil_div(self.steps, self.unroll * MAX_BRANCHES)
        length = self.steps if spans == 1 else self.unroll * MAX_BRANCHES
        with self.loop(spans) as span:
            subtotals = totals if spans == 1 else self._begin(level)
            with self.batches(length, self.unroll) as steps:
                self._fold(subtotals, terms, [self._points(span * length + step) for step in steps])
            if spans > 1:
                self._join(totals, subtotals)
        self._merge_lanes(totals)

    def _gather(self, reductions: list[Expr], partials: dict[Expr, Tensor]) -> None:
        """Every work-group combines the earlier phases' parts for itself, which saves a phase."""
        totals = self._begin(reductions)
        parts = partials[reductions[0]].shape[0]
        with self.batches(ceil_div(parts, self.lanes), IN_FLIGHT // len(reductions) or 1) as steps:
            places = [(step * self.lanes + self.lane_index).clamped(parts) for step in steps]
            points = [self._row_points(([0], part), [1], inside) for part, inside in places]
            self._fold(totals, {expr: load(partials[expr]) for expr in reductions}, points)
        self._merge_lanes(totals)

    def _begin(self, reductions: list[Expr]) -> dict[Expr, list[str]]:
        return {
            expr: [self.declare(self.ctype(expr.dtype), self._identity(expr)) for _ in self.own_rows]
            for expr in reductions
        }

    def _identity(self, expr: Expr) -> str:
        return self.literal(reduction_identity(expr.value, expr.dtype))

    def _update(self, expr: Expr, total: str, term: str) -> None:
        combined = scalars.combine(expr.value, expr.dtype, total, term, self.target)
        self.emit(f"{total} = {combined};")

    def _fold(self, totals: dict[Expr, list[str]], terms: dict[Expr, Expr], steps: list[list[Point]]) -> None:
        """A batch is combined before it joins the total, which keeps long float sums accurate."""
        subtotals = self._begin(list(totals))
        for expr, names in subtotals.items():
            for points in steps:
                for position, point in enumerate(points):
                    term = self.value(terms[expr], point)
                    if point.guard:
                        term = f"({' && '.join(point.guard)} ? {term} : {self._identity(expr)})"
                    self._update(expr, names[position % len(names)], term)
        self._join(totals, subtotals)

    def _join(self, totals: dict[Expr, list[str]], subtotals: dict[Expr, list[str]]) -> None:
        for expr, names in subtotals.items():
            for total, subtotal in zip(totals[expr], names, strict=True):
                self._update(expr, total, subtotal)

    def _merge_lanes(self, totals: dict[Expr, list[str]]) -> None:
        """Leaves each row's results in all its lanes, combined in one fixed order."""
        entries = [(expr, name) for expr, names in totals.items() for name in names]
        group = self.target.group
        for start in range(0, len(entries), 2 * QUAD):
            batch = entries[start : start + 2 * QUAD]
            arrays = [
                f"({self.local(self.ctype(expr.dtype), len(batch) * group * 8)}"
                f" + {slot * group * 8 // (4 if expr.dtype == F16 else expr.dtype.itemsize)})"
                for slot, (expr, _) in enumerate(batch)
            ]
            self._exchange(batch, arrays)
        for expr, names in totals.items():
            for known, name in zip(self.known, names, strict=True):
                known[expr] = name

    def _exchange(self, entries: list[tuple[Expr, str]], arrays: list[str]) -> None:
        merged = 1
        while merged < self.lanes:
            radix, gap = min(RADIX, self.lanes // merged), merged * self.spacing
            first = self.let("int", f"thread & ~{(radix - 1) * gap}")
            for array, (_, name) in zip(arrays, entries, strict=True):
                self.emit(f"{array}[thread] = {name};")
            self.barrier()
            for array, (expr, name) in zip(arrays, entries, strict=True):
                self.emit(f"{name} = {array}[{first}];")
                for other in range(1, radix):
                    self._update(expr, name, f"{array}[{first} + {other * gap}]")
            self.barrier()
            merged *= radix
