"""The two ways in which several rows share the passes of a reduction, so that none waits for its total.

A "head" is an evaluation point that holds what is known of one row, or of one vector of rows. A pass leaves
each of its reductions there as a vector of partial results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import zip_longest

from neurun.backend.cpu.codegen.arithmetic import DIRECT
from neurun.backend.cpu.codegen.evaluation import VectorPoint
from neurun.backend.cpu.codegen.kernel import Frame
from neurun.backend.cpu.llvm.values import Index, Pointer, Value, joined
from neurun.ir.expr import Expr
from neurun.ir.operations import COMBINING

_EXTREMES = {"max": Value.running_maximum, "min": Value.running_minimum}


def combiner(reduction: Expr) -> Callable[[Value, Value], Value]:
    if reduction.dtype.kind == "b":
        return Value.__or__ if reduction.value in ("add", "max") else Value.__and__
    return _EXTREMES.get(reduction.value) or DIRECT[COMBINING[reduction.value]]


def _totals(reduction: Expr, vectors: list[Value]) -> Value:
    """A lane for each of a power of two of vectors. Each round joins halves, and two vectors become one."""
    width = vectors[0].lanes
    while width := width // 2:
        pairs = zip_longest(vectors[::2], vectors[1::2])
        lower = [lane for lane in range(vectors[0].lanes * min(len(vectors), 2)) if not lane & width]
        upper = [lane + width for lane in lower]
        vectors = [combiner(reduction)(a.pick(lower, b), a.pick(upper, b)) for a, b in pairs]
    return joined(vectors)


class ParallelRows:
    """Rows that go through each pass side by side."""

    def __init__(self, heads: list[VectorPoint], by_columns: bool = False) -> None:
        self._heads, self._by_columns, self.capacity = heads, by_columns, len(heads)

    def turns(self, reductions: list[Expr], results: list[Expr]) -> Iterator[tuple[Index, list[VectorPoint]]]:
        """The heads of one pass, after the number of their first row. Later passes need the `results`."""
        yield 0, self._heads
        for reduction in reductions:
            for head in self._heads:
                partial = head.known[reduction]
                total = partial if self._by_columns else _totals(reduction, [partial])
                head.known[reduction] = total.resized(head.lanes)


class RowLoop(ParallelRows):
    """Rows that take each pass in turn. What follows from their totals is then computed a lane for each."""

    def __init__(
        self, head: Callable[[Index], VectorPoint], frame: Frame, count: Index, capacity: int
    ) -> None:
        self._head, self._f, self._count, self.capacity = head, frame.f, count, capacity
        self._rows = VectorPoint(frame, [], [], capacity)
        self._results: dict[Expr, Pointer] = {}

    def turns(self, reductions: list[Expr], results: list[Expr]) -> Iterator[tuple[Index, list[VectorPoint]]]:
        f, lanes = self._f, self._rows.lanes
        partials: dict[Expr, Pointer] = {}
        for row in f.loop(self._count):
            head = self._head(row)
            head.known |= {expr: pointer.at(row).load() for expr, pointer in self._results.items()}
            yield row, [head]
            for reduction in reductions:
                width = head.known[reduction].lanes
                partials[reduction] = f.local(reduction.dtype, lanes * width)
                partials[reduction].at(row * width).store(head.known[reduction])
        for reduction, pointer in partials.items():
            vectors = [pointer.at(row * width).load(width) for row in range(lanes)]
            self._rows.known[reduction] = _totals(reduction, vectors)
        for expr in results:
            self._results[expr] = f.local(expr.dtype, lanes)
            self._results[expr].store(self._rows.value(expr).spread(lanes))
