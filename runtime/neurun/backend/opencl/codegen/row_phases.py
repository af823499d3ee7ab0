"""What each task does of a reduction whose rows are cut into parts."""

from __future__ import annotations

from typing import NamedTuple

from neurun.ir.expr import Expr, load, minimum, position, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View

Level = list[Expr]
"""Reductions that one pass over a row can form."""


class RowPhase(NamedTuple):
    gathers: list[dict[Expr, Expr]]  # Level by level: results over whole rows, and each part's term of them.
    sweeps: list[Level]  # Formed over the task's own part.
    partials: list[Store]  # Over (parts, rows). The last phase has none, and does the reduction's stores.
    given: tuple[Expr, ...] = ()  # Over (parts, rows) too. The sweeps use them.


def phases_of(levels: list[Level], shape: tuple[int, int], length: int, part_length: int) -> list[RowPhase]:
    """`shape` is (parts, rows). Only the last part of a row may be shorter than `part_length`."""
    if shape[0] == 1:
        return [RowPhase([], levels, [])]
    if is_variance(levels):
        count = minimum(length - position(shape, 0) * part_length, part_length).cast(F32)
        return _variance_phases(levels, shape, count)
    phases: list[RowPhase] = []
    terms: dict[Expr, Expr] = {}
    for level in levels:
        partials = _partials(level, shape)
        phases.append(RowPhase([terms] if terms else [], [level], partials))
        terms = terms | {expr: load(view) for view, expr in partials}
    return [*phases, RowPhase([terms], [], [])]


def _partials(reductions: list[Expr], shape: tuple[int, int]) -> list[Store]:
    return [Store(View.of(Tensor(shape, expr.dtype)), expr) for expr in reductions]


def _deviation(reduction: Expr) -> Expr:
    """The term, or what it is the square of."""
    (term,) = reduction.args
    return term.args[0] if term.op is Op.MUL and term.args[0] is term.args[1] else term


def _is_same(first: Expr, second: Expr) -> bool:
    return first is second or (first.op is second.op is Op.LOAD and first.value == second.value)


def is_variance(levels: list[Level]) -> bool:
    """A float sum, then sums of its terms' deviations from a function of it, or of their squares."""
    if len(levels) != 2 or len(levels[0]) != 1 or levels[0][0].dtype != F32:
        return False
    (total,), later = levels
    return all(each.value == "add" for each in (total, *later)) and all(
        deviation.op is Op.SUB
        and _is_same(deviation.args[0], total.args[0])
        and not any(isinstance(each.value, View) for each in walk(deviation.args[1:], {total}))
        for deviation in map(_deviation, later)
    )


def _variance_phases(levels: list[Level], shape: tuple[int, int], count: Expr) -> list[RowPhase]:
    """Each part takes deviations from its own mean, which spares a phase and cancels no more."""
    (total,), later = levels
    own = total.args[0] - total / count
    moments = [own.reduce("add"), (own * own).reduce("add")]
    partials = _partials([total, *moments], shape)
    part_total, first, second = (load(view) for view, _ in partials)
    terms = {}
    for each in later:
        deviation = _deviation(each)
        shift = part_total / count - deviation.args[1]
        shifted = first + count * shift
        terms[each] = shifted if deviation is each.args[0] else second + shift * (first + shifted)
    return [
        RowPhase([], [[total], moments], partials, (count,)),
        RowPhase([{total: part_total}, terms], [], []),
    ]
