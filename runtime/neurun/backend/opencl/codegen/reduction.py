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
from neurun.backend.opencl.codegen.row_phases import RowPhase, phases_of
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.evaluate import reduction_identity
from neurun.ir.expr import Expr, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Reduction
from neurun.ir.tensor import F16
from neurun.ir.view import ceil_div

EARLY_ITERATIONS = 8  # Up to so many, all their loads start before any lanes are merged.


def reduction_tasks(reduction: Reduction, target: OpenclTarget) -> list[TileTask]:
    """One task; or, if rows are cut, those that form partial results and one for the stores."""
    rows = RowMatrix.of(reduction)
    time, parts, lanes = choose_division(reduction, target)
    part_length = rows.iterations(lanes, parts) * lanes * rows.column_width
    phases = phases_of(levels_of(reduction), (parts, rows.number), rows.length, part_length)
    tasks = []
    for phase in phases:
        needs_parts = phase.partials or reduction.split_stores()[0]
        writer = _RowKernel(reduction, rows, lanes, parts if needs_parts else 1, target)
        writer.write(phase, parts)
        name = "partial reduction" if phase.partials else "reduction"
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
        self.spacing = rows.spacing(lanes, target)
        if rows.across:
            self.lane_index, beside = divmod(self.thread, side)
        else:
            beside, self.lane_index = divmod(self.thread, lanes)
        self.part, block = divmod(self.tile, rows.blocks(lanes, target))
        first, self.guard = (block * side + beside).clamped(rows.number // rows.row_width)
        self.own_rows = [first * rows.row_width + each for each in range(rows.row_width)]
        self.known: list[dict[Expr, str]] = [{} for _ in self.own_rows]

    def write(self, phase: RowPhase, parts: int) -> None:
        each_element, each_row = self.reduction.split_stores()
        is_short = not phase.partials and self.iterations <= min(self.unroll, EARLY_ITERATIONS)
        early = [
            each for at in range(self.iterations if is_short else 0) for each in self._points(self.zero + at)
        ]
        self.preload(self.reduction.stores, early, constant=True)
        own_part = self._row_points(([0], self.part), [1], self.guard + self.lane_index.within(1))
        for point, known in zip(own_part, self.known, strict=True):
            known |= {expr: self.value(expr, point) for expr in phase.given}
        self.await_inputs()
        self.preload(each_element, early, constant=False)
        if phase.gathers:
            self._gather(phase.gathers, parts)
        for level in phase.sweeps:
            self._sweep(level)
        if phase.partials:
            self.store(phase.partials, own_part)
            return
        leader = self.guard + self.lane_index.within(1)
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

    def _gather(self, levels: list[dict[Expr, Expr]], parts: int) -> None:
        """Every work-group combines the earlier phases' parts for itself, which saves a phase."""
        count, most = ceil_div(parts, self.lanes), IN_FLIGHT // sum(map(len, levels)) or 1

        def points(iteration: Index) -> list[Point]:
            part, inside = (iteration * self.lanes + self.lane_index).clamped(parts)
            return self._row_points(([0], part), [1], inside)

        for expr in walk((term for terms in levels for term in terms.values()), levels[0]):
            for iteration in range(count if expr.op is Op.LOAD and count <= most else 0):
                for point in points(self.zero + iteration):
                    self.value(expr, point)
        for terms in levels:
            totals = self._begin(list(terms))
            with self.batches(count, most) as iterations:
                self._accumulate(totals, terms, [*map(points, iterations)])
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
        """Leaves each row's results in all its lanes, combined in a fixed order."""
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
        if all(expr.dtype.itemsize <= 4 for expr, _ in entries):
            while merged < self.rows.shuffled(self.lanes, self.target):
                for expr, name in entries:
                    word = "float" if expr.dtype.kind == "f" else "uint"
                    partner = f"as_{word}(shuffle_xor(as_uint(({word}){name}), {merged * self.spacing}))"
                    self._update(expr, name, self.declare(self.ctype(expr.dtype), partner))
                merged *= 2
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
