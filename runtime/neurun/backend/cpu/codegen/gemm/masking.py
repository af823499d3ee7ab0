"""A product whose rows a mask may discard, as past the end of a sequence, skips the tiles that it does."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from neurun.backend.cpu.codegen.evaluation import VectorPoint
from neurun.backend.cpu.codegen.kernel import Frame
from neurun.backend.cpu.codegen.loops import WorkGrid
from neurun.backend.cpu.llvm.values import Index, Value
from neurun.backend.cpu.operations import CpuOp
from neurun.ir.expr import Expr, varying_along, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive


class RowMask(NamedTuple):
    condition: Expr  # Alike along each row. Where it is false, no store uses the sums.
    discarded: Primitive  # The product, with the stores that it then performs.

    def unless_discarded(self, frame: Frame, origin: list[Index], height: int, width: int) -> Iterator[None]:
        """Yields in the branch where the tile has a row to compute, and finishes it in the other."""
        outer = [0] * (len(origin) - 2)
        rows = (VectorPoint(frame, origin, [*outer, row, 0], 1) for row in range(height))
        for kept in frame.f.branches(reduce(Value.__or__, (row.value(self.condition) for row in rows)), []):
            if kept:
                yield
            else:
                self._finish(frame, origin, height, width)

    def _finish(self, frame: Frame, origin: list[Index], height: int, width: int) -> None:
        nodes, outer = list(self.discarded.expressions()), [0] * (len(origin) - 2)
        varying = varying_along(nodes, [-2])
        for start in range(0, width, frame.target.lanes):
            first = VectorPoint(frame, origin, [*outer, 0, start], min(frame.target.lanes, width - start))
            first.compute(expr for expr in nodes if expr not in varying)
            for row in frame.f.loop(height):
                point = VectorPoint(frame, origin, [*outer, row, start], first.active, first.known)
                point.perform(self.discarded.stores)

    def working_tiles(self, frame: Frame, rows: WorkGrid) -> Value:
        """How many of a call's row tiles there are, up to the last whose first row is kept."""
        end = [frame.first_row + 1]
        for unit in frame.f.loop(frame.end_row, frame.first_row, carry=end):
            end[0] = (
                VectorPoint(frame, rows.origin(unit), [], 1).value(self.condition).choose(unit + 1, end[0])
            )
        return end[0] - frame.first_row


def row_mask(product: Primitive) -> RowMask | None:
    nodes = list(product.expressions())
    if any(expr.op in (Op.CHECKED, CpuOp.GATED, CpuOp.PREDICATED) for expr in nodes):
        return None
    for choice in (expr for expr in nodes if expr.op is Op.SELECT):
        condition, _, otherwise = choice.args
        if varying_along(walk([condition]), [-1]):
            continue
        regardless = walk([condition, otherwise, *(value for _, value in product.stores)], {choice})
        if all(expr.op is not Op.ACCUMULATOR for expr in regardless):
            return RowMask(condition, _with_node(product, choice, otherwise))
    return None


def _with_node(product: Primitive, old: Expr, new: Expr) -> Primitive:
    return product.with_values(lambda expr: new if expr is old else expr)
