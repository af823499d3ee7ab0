"""The passes over a reduction's rows: one for each level of nesting, then one for the stores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from itertools import product

from neurun.backend.cpu.codegen.evaluation import VectorPoint, locate
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import nest, power_of_two
from neurun.backend.cpu.codegen.row_groups import ParallelRows, combiner
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.operations import CpuOp
from neurun.ir.evaluate import reduction_identity
from neurun.ir.expr import Expr, varying_along, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Reduction, Store
from neurun.ir.view import dense_strides

CHAINS = 4  # Independent sums that hide an addition's latency.
MAX_KEPT_ROW = 4096  # Elements of a costly term that are kept on the stack rather than computed twice.
COSTLY_OPERATIONS = 4
_NOT_ARITHMETIC = (Op.LOOKUP, Op.CHECKED, CpuOp.PREDICATED, CpuOp.GATED)


def _identity(reduction: Expr) -> float:
    return reduction_identity(reduction.value, reduction.dtype).item()


def _accumulate(point: VectorPoint, reduction: Expr, total: Value) -> Value:
    f, term = point.frame.f, reduction.args[0]
    sums_products = reduction.value == "add" and term.op is Op.MUL and term.dtype.kind == "f"
    if sums_products and point.active == total.lanes:
        return f.generic("fmuladd", *map(point.value, term.args), total)
    value = point.masked(point.value(term), _identity(reduction))
    if value.lanes < total.lanes:
        filler = f.constant(_identity(reduction), value.dtype, value.lanes)
        value = value.pick([min(lane, value.lanes) for lane in range(total.lanes)], filler)
    return combiner(reduction)(total, value)


class RowPasses:
    def __init__(self, kernel: CpuKernel[Reduction]) -> None:
        primitive = kernel.primitive
        self._shape, self._axes, self._lanes = primitive.shape, primitive.axes, kernel.target.lanes
        self._packs_bytes = not kernel.target.is_armv7  # Narrowing instructions take several registers.
        self.by_columns = self._axes[-1] != len(self._shape) - 1
        self.row_length = math.prod(self._shape[axis] for axis in self._axes)
        self._kept_row = self.row_length + self._lanes * (CHAINS if self._packs_bytes else 1)
        self.element_stores, self._row_stores = primitive.split_stores()
        self._level = primitive.levels()
        self._varying = varying_along(primitive.expressions(), self._axes)
        self.count = max(self._level.values())
        self._saved: dict[Expr, Pointer] = {}

    def emit(self, frame: Frame, rows: ParallelRows) -> None:
        waiting, self._saved = self.element_stores, {}
        for level in range(self.count):
            ready = [each for each in waiting if self._level[each.value] <= level and not frame.overwrites]
            waiting = [each for each in waiting if each not in ready]
            reductions = [e for e, known in self._level.items() if known == level + 1 and e.op is Op.REDUCE]
            terms = self._worth_saving(level, waiting)
            saving = {term: frame.f.local(term.dtype, self._kept_row * rows.capacity) for term in terms}
            for first, heads in rows.turns(reductions, self._results(level + 1)):
                self._reduce(frame, first, heads, reductions, ready, saving)
            self._saved |= saving
        is_packed = self._packs_bytes and all(each.view.dtype.itemsize == 1 for each in waiting)
        values, registers = [each.value for each in waiting], CHAINS if is_packed else 1
        for first, heads in rows.turns([], []):
            for _, point in self._sweep(frame, first, heads, values, None, registers) if waiting else ():
                point.perform(waiting)
            for head in heads:
                head.perform(self._row_stores)

    def _results(self, level: int) -> list[Expr]:
        """What follows from the totals alone after so many passes, and other values or the stores use."""
        alone: set[Expr] = set()
        for expr in self._level:
            is_plain = expr.op not in _NOT_ARITHMETIC and not (expr.op is Op.LOAD and any(expr.value.strides))
            if expr.op is Op.REDUCE or (is_plain and alone.issuperset(expr.args)):
                alone.add(expr)
        used = {arg for e in self._level if e not in alone or e.op is Op.REDUCE for arg in e.args}
        used.update(value for _, value in self.element_stores + self._row_stores)
        return [e for e, known in self._level.items() if known == level and e in alone and e in used]

    def _reduce(
        self,
        frame: Frame,
        first: Index,
        heads: list[VectorPoint],
        reductions: list[Expr],
        stores: list[Store],
        saving: dict[Expr, Pointer],
    ) -> None:
        """One pass, which also performs the stores whose values are known by now."""
        f, terms = frame.f, [reduction.args[0] for reduction in reductions]
        width = heads[0].lanes if self.by_columns else min(self._lanes, power_of_two(self._shape[-1]))
        count = len(reductions)
        sums = [f.constant(_identity(each), each.dtype, width) for each in reductions] * CHAINS
        used: set[int] = set()
        for chain, point in self._sweep(frame, first, heads, terms + [each.value for each in stores], sums):
            point.perform(stores)
            used.add(chain)
            for place, reduction in enumerate(reductions, chain * count):
                sums[place] = _accumulate(point, reduction, sums[place])
            for term, pointer in saving.items():
                self._slot(point, first + chain % len(heads), pointer).store(
                    point.value(term).spread(point.lanes)
                )
        for place, reduction in enumerate(reductions):
            for number, head in enumerate(heads):
                own = [sums[chain * count + place] for chain in sorted(used)[number :: len(heads)]]
                head.known[reduction] = reduce(combiner(reduction), own)

    def _worth_saving(self, level: int, waiting: list[Store]) -> list[Expr]:
        """The costly values that a pass computes for each element, and that later ones need again."""
        if self.by_columns or self.row_length > MAX_KEPT_ROW:
            return []
        totals = {e: known for e, known in self._level.items() if e.op is Op.REDUCE}
        known = {*totals, *self._saved}
        computed = walk((each.args[0] for each, at in totals.items() if at == level + 1), known)
        later = [each.args[0] for each, at in totals.items() if at > level + 1] + [s.value for s in waiting]
        needed = {*later, *(arg for each in walk(later, known.union(computed)) for arg in each.args)}

        def is_costly(value: Expr) -> bool:
            parts = self._varying.intersection(walk([value], known))
            return len(parts) > COSTLY_OPERATIONS or any(each.op is Op.LOOKUP for each in parts)

        return [each for each in computed if each in needed and is_costly(each)]

    def _slot(self, point: VectorPoint, row: Index, rows: Pointer) -> Pointer:
        strides = [0] * self._axes[0] + list(dense_strides(self._shape[self._axes[0] :]))
        return locate(rows.at(row * self._kept_row), strides, *point.positions)

    def _sweep(
        self,
        frame: Frame,
        first: Index,
        heads: list[VectorPoint],
        roots: list[Expr],
        carry: list[Value] | None,
        registers: int = 1,
    ) -> Iterator[tuple[int, VectorPoint]]:
        """Visits the rows once. With each point comes its chain of sums; the heads take those in turn."""
        for head in heads:
            head.compute(expr for expr in walk(roots, head.known) if expr not in self._varying)
        along = 1 if self.by_columns else self._lanes * registers
        cycles = frame.target.core.operation_cycles * len(
            self._varying.intersection(walk(roots, self._saved))
        )
        unrolls = registers == 1 and cycles < frame.target.unrolling.reduction_cycles
        size = along * (CHAINS // len(heads) if unrolls else 1)
        for outer, start, count in self._bodies(frame, size, carry):
            for chain, (offset, head) in enumerate(product(range(0, count, along), heads)):
                point = self._moved(head, start, [*outer, offset], min(along, count - offset))
                for term, pointer in self._saved.items():
                    point.known[term] = self._slot(point, first + chain % len(heads), pointer).load(
                        point.lanes
                    )
                yield chain, point

    def _bodies(
        self, frame: Frame, size: int, carry: list[Value] | None
    ) -> Iterator[tuple[list[Index], Index, int]]:
        """The loops over a row, then its tail: where each body lies, and how many elements it takes."""
        *extents, length = (self._shape[axis] for axis in self._axes)
        whole = length - length % size
        for outer in nest(frame.f, extents, carry):
            for start in frame.f.loop(whole, step=size, carry=carry):
                yield outer, start, size
            yield outer, whole, length - whole

    def _moved(self, head: VectorPoint, start: Index, within: list[Index], active: int) -> VectorPoint:
        origin, shift = map(list, head.positions)
        origin[self._axes[-1]], shift[self._axes[0] : self._axes[-1] + 1] = start, within
        return VectorPoint(head.frame, origin, shift, head.active if self.by_columns else active, head.known)
