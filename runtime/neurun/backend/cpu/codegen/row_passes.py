"""The passes over a reduction's rows: one for each level of nesting, then one for the stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce

from neurun.backend.cpu.codegen.evaluation import VectorPoint, locate
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import nest, power_of_two
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.ir.evaluate import reduction_identity
from neurun.ir.expr import Expr, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Reduction, Store
from neurun.ir.view import View, dense_strides

CHAINS = 4  # Independent sums that hide an addition's latency.
MAX_KEPT_ROW = 4096  # Elements of a costly term that are kept on the stack rather than computed twice.
COSTLY_OPERATIONS = 8
LONG_EXPRESSION = 30  # Cycles. It fills the pipes without being unrolled.

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "add": Value.__add__,
    "mul": Value.__mul__,
    "max": Value.maximum,
    "min": Value.minimum,
}


def _combine(reduction: Expr) -> Callable[[Value, Value], Value]:
    if reduction.dtype.kind == "b":
        return Value.__or__ if reduction.value in ("add", "max") else Value.__and__
    return _COMBINE[reduction.value]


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
    return _combine(reduction)(total, value)


class RowPasses:
    """A "head" is a site that holds what is known of one row, or of one vector of rows."""

    def __init__(self, kernel: CpuKernel[Reduction]) -> None:
        primitive = kernel.primitive
        self._shape, self._axes, self._lanes = primitive.shape, primitive.axes, kernel.target.lanes
        self._unrolls = kernel.length < LONG_EXPRESSION
        self.by_columns = self._axes[-1] != len(self._shape) - 1
        self.row_length = math.prod(self._shape[axis] for axis in self._axes)
        self.element_stores = [each for each in primitive.stores if self._moves(each.view)]
        self._row_stores = [each for each in primitive.stores if not self._moves(each.view)]
        self._level: dict[Expr, int] = {}  # How many passes must come before it is known.
        self._varying: set[Expr] = set()  # Along the row.
        for expr in primitive.expressions():
            is_reduction = expr.op is Op.REDUCE
            self._level[expr] = max((self._level[arg] for arg in expr.args), default=0) + is_reduction
            moves = isinstance(expr.value, View) and self._moves(expr.value)
            if not is_reduction and (moves or not self._varying.isdisjoint(expr.args)):
                self._varying.add(expr)
        self.count = max(self._level.values())
        self._saved: dict[Expr, Pointer] = {}

    def _moves(self, view: View) -> bool:
        return any(view.strides[axis] for axis in self._axes)

    def emit(self, frame: Frame, heads: list[VectorPoint]) -> None:
        waiting, self._saved = self.element_stores, {}
        for level in range(self.count):
            ready = [each for each in waiting if self._level[each.value] <= level and not frame.overwrites]
            waiting = [each for each in waiting if each not in ready]
            reductions = [e for e, known in self._level.items() if known == level + 1 and e.op is Op.REDUCE]
            self._reduce(frame, heads, reductions, ready)
        if waiting:
            for _, _, point in self._sweep(frame, heads, [each.value for each in waiting], None):
                point.perform(waiting)
        for head in heads:
            head.perform(self._row_stores)

    def _reduce(
        self, frame: Frame, heads: list[VectorPoint], reductions: list[Expr], stores: list[Store]
    ) -> None:
        """One pass, which also performs the stores whose values are known by now."""
        f, terms = frame.f, [reduction.args[0] for reduction in reductions]
        room = (self.row_length + self._lanes) * len(heads)
        saving = {term: f.local(term.dtype, room) for term in terms if self._worth_saving(term)}
        width = heads[0].lanes if self.by_columns else min(self._lanes, power_of_two(self._shape[-1]))
        sums = [f.constant(_identity(each), each.dtype, width) for each in reductions] * CHAINS
        chains: list[set[int]] = [set() for _ in heads]
        for number, chain, point in self._sweep(frame, heads, terms + [each.value for each in stores], sums):
            point.perform(stores)
            chains[number].add(chain)
            for place, reduction in enumerate(reductions, chain * len(reductions)):
                sums[place] = _accumulate(point, reduction, sums[place])
            for term, pointer in saving.items():
                self._slot(point, number, pointer).store(point.value(term).spread(point.lanes))
        self._saved |= saving
        for place, reduction in enumerate(reductions):
            for head, own in zip(heads, chains, strict=True):
                total = reduce(
                    _combine(reduction), (sums[chain * len(reductions) + place] for chain in sorted(own))
                )
                while not self.by_columns and total.lanes > 1:
                    total = _combine(reduction)(*total.pieces(total.lanes // 2))
                head.known[reduction] = total.resized(head.lanes)

    def _worth_saving(self, term: Expr) -> bool:
        users = sum(term in expr.args for expr in self._level)
        costly = sum(expr in self._varying for expr in walk([term])) > COSTLY_OPERATIONS
        return costly and users > 1 and not self.by_columns and self.row_length <= MAX_KEPT_ROW

    def _slot(self, point: VectorPoint, head: int, rows: Pointer) -> Pointer:
        strides = [0] * self._axes[0] + list(dense_strides(self._shape[self._axes[0] :]))
        return locate(rows.at(head * (self.row_length + self._lanes)), strides, *point.positions)

    def _sweep(
        self, frame: Frame, heads: list[VectorPoint], roots: list[Expr], carry: list[Value] | None
    ) -> Iterator[tuple[int, int, VectorPoint]]:
        """Visits the rows once. With each site come its head's number and its chain of sums."""
        first, last = self._axes[0], self._axes[-1]
        for head in heads:
            head.compute(expr for expr in walk(roots, head.known) if expr not in self._varying)
        step, length = 1 if self.by_columns else self._lanes, self._shape[last]
        stretch = step * (CHAINS // len(heads) if self._unrolls else 1)
        whole = length - length % stretch

        def points(outer: list[Index], start: Index, count: int) -> Iterator[tuple[int, int, VectorPoint]]:
            for turn, offset in enumerate(range(0, count, step)):
                for number, head in enumerate(heads):
                    origin, shift = head.positions
                    corner = [*origin[:last], start, *origin[last + 1 :]]
                    moved = [*shift[:first], *outer, offset, *shift[last + 1 :]]
                    active = head.active if self.by_columns else min(step, count - offset)
                    point = VectorPoint(frame, corner, moved, active, head.known)
                    for term, pointer in self._saved.items():
                        point.known[term] = self._slot(point, number, pointer).load(point.lanes)
                    yield number, turn * len(heads) + number, point

        for outer in nest(frame.f, self._shape[first:last], carry):
            for start in frame.f.loop(whole, step=stretch, carry=carry):
                yield from points(outer, start, stretch)
            yield from points(outer, whole, length - whole)
