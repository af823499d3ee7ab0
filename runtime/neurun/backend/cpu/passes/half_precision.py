"""Products in float16, where reduced precision is allowed and the target computes in it twice as fast.

A tensor is stored in float16 if it is such a product's source, or its result after a few plain operations.
Everything else, such as a norm, a softmax or an activation like GELU, still computes in float32.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from neurun.backend.cpu.operations import CpuOp
from neurun.backend.cpu.passes.operands import real_weights
from neurun.backend.cpu.primitives import (
    HALF_SUM_BLOCK,
    WinogradGemms,
    WinogradInput,
    WinogradOutput,
    gate_of,
    predicated,
)
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.program import Program
from neurun.ir.expr import Expr, accumulator, load, scalar, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Map, Primitive, Reduction, Sliding, Store, Window
from neurun.ir.tensor import F16, F32, Tensor
from neurun.ir.view import View

LEAST_SIZE = 2.0**-12  # Of a constant's largest element. Much less, and its others would lose digits.
MAX_POOLED_TAPS = 9  # A longer sum could overflow where its average does not.
_PLAIN = (Op.ADD, Op.SUB, Op.MUL, Op.FMA, Op.NEG, Op.ABS, Op.MAX, Op.MIN)


def _fits(values: np.ndarray) -> bool:
    largest = max(float(values.max()), -float(values.min()))
    return largest == 0 or LEAST_SIZE <= largest <= float(np.finfo(F16).max)


def suits_halves(product: Sliding, target: Target) -> bool:
    if not (target.computes_halves and product.dtype == product.source.dtype == F32):
        return False
    weights = product.operands.get("weights")
    if weights is None or weights.tensor.data is None or gate_of(product) is not None:
        return False
    if not isinstance(product, Contraction):
        return math.prod(product.taps) <= HALF_SUM_BLOCK and _fits(weights.compact().array())
    # Few rows wait for their weights, which should then stay as narrow as they are.
    stays_narrow = weights.dtype.kind != "f" and math.prod(product.shape[:-1]) <= target.transfers.few_rows
    return not stays_narrow and _fits(real_weights(product).compact().array())


def sum_in_halves(product: Primitive, target: Target) -> list[Primitive]:
    """Its operands become float16 later: see `store_halves` and `lower_contraction`."""
    if not isinstance(product, Sliding) or isinstance(product, WinogradGemms):
        return [product]
    if not suits_halves(product, target):
        return [product]
    if isinstance(product, Contraction):
        product = replace(product, weights=real_weights(product), scales=None)
    return [with_half_sums(product)]


def with_half_sums(product: Sliding) -> Sliding:
    """A bias is added in float16 too, so that the sums can start from it."""
    total = accumulator(F16).cast(F32)

    def rule(expr: Expr) -> Expr:
        if expr.op is Op.ADD and total in expr.args and (both := _narrowed([expr])[expr]) is not None:
            return both.cast(F32)
        return total if expr.op is Op.ACCUMULATOR else expr

    return replace(product.with_values(rule), dtype=F16)


def _narrowed(roots: list[Expr]) -> dict[Expr, Expr | None]:
    """For each node, the same in float16 if it is made by plain operations of float16 and constants."""
    found: dict[Expr, Expr | None] = {}
    for expr in walk(roots):
        args = tuple(arg for arg in map(found.get, expr.args) if arg is not None)
        if expr.dtype == F32 and expr.op in _PLAIN and len(args) == len(expr.args):
            found[expr] = Expr(expr.op, F16, args)
        else:
            found[expr] = _narrowed_leaf(expr) if expr.dtype == F32 else None
    return found


def _narrowed_leaf(expr: Expr) -> Expr | None:
    if expr.op is Op.CAST and expr.args[0].dtype == F16:
        return expr.args[0]
    if expr.op is Op.CONST and (np.isinf(expr.value) or _fits(expr.value)):
        return scalar(expr.value, F16)
    if expr.op is Op.LOAD and expr.value.tensor.data is not None and _fits(expr.value.compact().array()):
        halves = Tensor.constant(expr.value.compact().array().astype(F16))
        return load(View.of(halves).broadcast_to(expr.value.shape))
    return None


def _takes_halves(primitive: Primitive, tensor: Tensor) -> bool:
    """Whether it could read the tensor in float16."""
    names = {name for name, view in primitive.operands.items() if view.tensor is tensor}
    converts = isinstance(primitive, Window) or (isinstance(primitive, Sliding) and primitive.dtype == F16)
    return not names or (names == {"source"} and converts)


def _can_change(program: Program, tensor: Tensor) -> bool:
    if tensor.dtype != F32 or tensor in program.external or not program.writers[tensor]:
        return False
    writers, readers = ([program[n] for n in side[tensor]] for side in (program.writers, program.readers))
    return all(isinstance(each, Map | Reduction | Sliding) for each in writers) and all(
        _takes_halves(each, tensor) for each in readers
    )


def _sources(program: Program) -> set[Tensor]:
    """Of products in float16, and of the transforms before them."""
    found: set[Tensor] = set()
    for primitive in program.primitives()[::-1]:
        if _sums_halves(primitive):
            found.add(primitive.source.tensor)
        elif isinstance(primitive, WinogradInput) and primitive.stores[0].view.tensor in found:
            found.update(view.tensor for view in primitive.reads())
    return found


def _exact_results(primitive: Primitive) -> set[Tensor]:
    """What a product makes wholly in float16, so that storing it so loses nothing."""
    if not (_sums_halves(primitive) or isinstance(primitive, WinogradOutput)):
        return set()
    values = [value.args[-1] if value.op is CpuOp.PREDICATED else value for _, value in primitive.stores]
    narrowed = _narrowed(values)
    is_exact = all(narrowed[value] is not None for value in values)
    return {view.tensor for view in primitive.writes() if is_exact}


def store_halves(program: Program, target: Target) -> None:
    if not target.computes_halves:
        return
    twins = {each: replace(each, dtype=F16) for each in _sources(program) if _can_change(program, each)}
    for slot in program.slots():
        primitive = _reading_twins(program[slot], twins)
        for tensor in _exact_results(primitive) - twins.keys():
            if program.producer(tensor) is not None and _can_change(program, tensor):
                twins[tensor] = replace(tensor, dtype=F16)
        program[slot] = _writing_twins(primitive, twins)


def _sums_halves(primitive: Primitive) -> TypeGuard[Sliding]:
    return isinstance(primitive, Sliding) and primitive.dtype == F16


def _reading_twins(primitive: Primitive, twins: dict[Tensor, Tensor]) -> Primitive:
    if not any(view.tensor in twins for view in primitive.reads()):
        return primitive

    def rule(expr: Expr) -> Expr:
        if isinstance(view := expr.value, View) and view.tensor in twins:
            return Expr(expr.op, F16, expr.args, view._replace(tensor=twins[view.tensor])).cast(F32)
        return expr

    primitive = primitive.with_values(rule)
    if not isinstance(primitive, Sliding) or (source := primitive.source).tensor not in twins:
        return primitive
    primitive = replace(primitive, source=source._replace(tensor=twins[source.tensor]))
    if not isinstance(primitive, Window) or primitive.weights:
        return primitive
    is_rounded = all(view.tensor in twins for view in primitive.writes())
    is_short = math.prod(primitive.taps) <= MAX_POOLED_TAPS
    return with_half_sums(primitive) if primitive.combine == "max" or (is_rounded and is_short) else primitive


def _writing_twins(primitive: Primitive, twins: dict[Tensor, Tensor]) -> Primitive:
    if not any(view.tensor in twins for view in primitive.writes()):
        return primitive
    narrowed = _narrowed([each.value for each in primitive.stores])

    def in_halves(expr: Expr) -> Expr:
        if expr.op is CpuOp.GATED:
            return Expr(expr.op, F16, (expr.args[0], in_halves(expr.args[1])))
        if expr.op is CpuOp.PREDICATED:
            shared, condition, value = expr.args
            return predicated(
                in_halves(value), condition, shared if narrowed[value] is None else in_halves(shared)
            )
        return expr.cast(F16) if (found := narrowed[expr]) is None else found

    stores = (
        Store(view._replace(tensor=twins[view.tensor]), in_halves(value))
        if view.tensor in twins
        else Store(view, value)
        for view, value in primitive.stores
    )
    return replace(primitive, stores=tuple(stores))
