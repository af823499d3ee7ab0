"""Passes that spare repeated arithmetic: by a table, or by using a result that is already there."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from neurun.compiler.primitives.copies import move_tensor
from neurun.compiler.primitives.program import Program, with_provenance
from neurun.formulas.fixed_point import tabulated
from neurun.ir.composites import expand
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, constant, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, Sliding, Store
from neurun.ir.signature import arguments, signature
from neurun.ir.view import View

_NOT_TABULATED = (Op.REDUCE, Op.CHECKED, Op.PLACED, Op.FMA)  # Nor are the elementary functions.


def _is_byte(expr: Expr) -> bool:
    return expr.dtype.kind in "iu" and expr.dtype.itemsize == 1


def _is_table(expr: Expr) -> bool:
    return expr.op is Op.LOOKUP and expr.value.tensor.data is not None and not any(expr.value.strides)


def _is_worth_a_table(result: Expr, source: Expr, operations: float) -> bool:
    nodes = [part for e in walk([result], {source}) for part in walk([expand(e)], e.args) if part.args]
    return result.op is not Op.LOOKUP and (len(nodes) >= operations or any(map(_is_table, nodes)))


def with_tables(primitive: Primitive, operations: float = math.inf) -> Primitive:
    """Tabulates each byte that comes from one other byte, by way of a table or of so many operations."""
    loads: dict[View, Expr] = {}
    primitive = primitive.with_values(lambda e: loads.setdefault(e.value, e) if e.op is Op.LOAD else e)
    sources: dict[Expr, Expr | None] = {}  # The one byte that a value depends on; None for a constant.
    replaced: dict[Expr, Expr] = {}
    for expr in primitive.expressions():
        known = {sources.get(arg, expr) for arg in expr.args} - {None}
        exact = (
            not expr.op.elementary
            and expr.op not in _NOT_TABULATED
            and (expr.op is Op.CONST or bool(expr.args))
        )
        if exact and len(known) <= 1 and expr not in known and (expr.op is not Op.LOOKUP or _is_table(expr)):
            sources[expr] = source = min(known, default=None, key=id)
            if source is not None and _is_byte(expr) and _is_worth_a_table(expr, source, operations):
                replaced[expr] = source
        elif _is_byte(expr):
            sources[expr] = expr
    if not replaced:
        return primitive
    new: dict[Expr, Expr] = {}
    for expr in primitive.expressions():
        if expr in replaced:
            new[expr] = tabulated(new[replaced[expr]], _table(expr, replaced[expr]))
        else:
            new[expr] = Expr(expr.op, expr.dtype, tuple(new[arg] for arg in expr.args), expr.value)
    return replace(primitive, stores=tuple(Store(view, new[value]) for view, value in primitive.stores))


def _table(result: Expr, source: Expr) -> np.ndarray:
    limits = np.iinfo(source.dtype)
    known = {source: constant(np.arange(limits.min, limits.max + 1).astype(source.dtype))}
    for expr in walk([result], known):
        value = View(expr.value.tensor, (), (), expr.value.offset) if expr.op is Op.LOOKUP else expr.value
        known[expr] = Expr(expr.op, expr.dtype, tuple(known[arg] for arg in expr.args), value)
    return evaluate(known[result])


def extend_tables(program: Program) -> None:
    """Arithmetic around a table that depends on the same byte, as in a quantised SiLU, joins the table."""
    for slot in program.slots():
        if any(expr.op is Op.LOOKUP for expr in program[slot].expressions()):
            program[slot] = with_tables(program[slot])


def share_results(program: Program) -> None:
    """Work on the same values, such as quantising the one input of three products, is done once."""
    by_operands: dict[Hashable, int] = {}
    seen: dict[Hashable, int] = {}
    for slot in program.slots():
        primitive = program[slot]
        results = [view.tensor for view in primitive.writes()]
        if isinstance(primitive, Sliding) or any(program.producer(tensor) != slot for tensor in results):
            continue
        operands = tuple((t.shape if t in results else t, offset) for t, offset in arguments(primitive))
        if (earliest := by_operands.setdefault(operands, slot)) == slot:
            continue  # Most have operands of their own, and are spared the signature.
        seen.setdefault((signature(program[earliest]), operands), earliest)
        first = seen.setdefault((signature(primitive), operands), slot)
        if first != slot and program.can_delay(first, slot):
            del program[slot]
            for old, new in dict(
                zip(results, (view.tensor for view in program[first].writes()), strict=True)
            ).items():
                move_tensor(program, View.of(old), View.of(new))
            program[first] = with_provenance(program[first], primitive)
