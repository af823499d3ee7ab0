"""Reductions. Lanes of a work-group share a row; a row too long for one group is cut into parts."""

from __future__ import annotations

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.code import Guard, Index
from neurun.backend.opencl.codegen.kernel import (
    MAX_BRANCHES,
    QUAD,
    KernelBuilder,
    Point,
    TileTask,
)
from neurun.backend.opencl.codegen.maps import unroll_limit
from neurun.backend.opencl.codegen.row_division import IN_FLIGHT, RADIX, RowMatrix, choose_division, levels_of
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.evaluate import reduction_identity
from neurun.ir.expr import Expr, load
from neurun.ir.primitives import Reduction, Store
from neurun.ir.tensor import F16, Tensor
from neurun.ir.view import View, ceil_div


def reduction_tasks(reduction: Reduction, target: OpenclTarget) -> list[TileTask]:
    """One task; or, if rows are cut, one for each level's partial results and one for the stores."""
    rows, levels = RowMatrix.of(reduction), levels_of(reduction)
    time, parts, lanes = choose_division(reduction, target)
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
        self, reduction: Reduction, rows: RowMatrix, lanes: int, parts: int, target: OpenclTarget
    ) -> None:
        super().__init__(target, rows.blocks(lanes, target) * parts)
        self.reduction, self.rows, self.lanes = reduction, rows, lanes
        self.iterations = rows.iterations(lanes, parts)
        self.unroll = unroll_limit(reduction, rows.row_width * rows.column_width // 2 or 1, IN_FLIGHT)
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
        if phase == len(levels) and self.iterations <= 4:
            points = [
                point for iteration in range(self.iterations) for point in self._points(self.zero + iteration)
            ]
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
            with self.batches(self.iterations, self.unroll) as iterations:
                self.store(
                    each_element,
                    [point for iteration in iterations for point in self._points(iteration, self.guard)],
                )

    def _row_points(self, column: tuple[list[int], Index], axes: list[int], guard: Guard) -> list[Point]:
        pairs = zip(self.own_rows, self.known, strict=True)
        return [Point((column, (axes, row)), guard, known) for row, known in pairs]

    def _points(self, iteration: Index, guard: Guard = ()) -> list[Point]:
        """This work-item's elements in one iteration: a quad of a row, or one each of a quad of rows."""
        rows, width = self.rows, self.rows.column_width
        item, inside = ((self.part * self.iterations + iteration) * self.lanes + self.lane_index).clamped(
            rows.length // width
        )
        guard += inside + iteration.within(self.iterations)
        columns = [(rows.reduced, item * width + each) for each in range(width)]
        return [point for column in columns for point in self._row_points(column, rows.kept, guard)]

    def _sweep(self, level: list[Expr]) -> None:
        """Stand-in rows are reduced in full too: their results may index a table."""
        totals, terms = self._begin(level), {expr: expr.args[0] for expr in level}
        spans = ceil_div(self.iterations, self.unroll * MAX_BRANCHES)
        length = self.iterations if spans == 1 else self.unroll * MAX_BRANCHES
        with self.loop(spans) as span:
            subtotals = totals if spans == 1 else self._begin(level)
            with self.batches(length, self.unroll) as iterations:
                self._accumulate(
                    subtotals, terms, [self._points(span * length + iteration) for iteration in iterations]
                )
            if spans > 1:
                self._join(totals, subtotals)
        self._merge_lanes(totals)

    def _gather(self, reductions: list[Expr], partials: dict[Expr, Tensor]) -> None:
        """Every work-group combines the earlier phases' parts for itself, which saves a phase."""
        totals = self._begin(reductions)
        parts = partials[reductions[0]].shape[0]
        with self.batches(ceil_div(parts, self.lanes), IN_FLIGHT // len(reductions) or 1) as iterations:
            places = [(iteration * self.lanes + self.lane_index).clamped(parts) for iteration in iterations]
            points = [self._row_points(([0], part), [1], inside) for part, inside in places]
            self._accumulate(totals, {expr: load(partials[expr]) for expr in reductions}, points)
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

    def _accumulate(
        self, totals: dict[Expr, list[str]], terms: dict[Expr, Expr], iterations: list[list[Point]]
    ) -> None:
        """A batch is combined before it joins the total, which keeps long float sums accurate."""
        subtotals = self._begin(list(totals))
        for expr, names in subtotals.items():
            for points in iterations:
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
