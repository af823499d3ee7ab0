"""Finds attention by its structure: a product, a softmax along its columns, and a product with the shares."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from neurun.backend.cpu.operations import CpuOp
from neurun.backend.cpu.primitives import FusedAttention
from neurun.compiler.primitives.fusion import loads_of
from neurun.compiler.primitives.program import Program, with_provenance
from neurun.compiler.primitives.reindex import follow
from neurun.ir.expr import Expr, rewrite, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive, Reduction, Store, WindowGeometry
from neurun.ir.tensor import F32
from neurun.ir.view import POSITIONS, View

MAX_DEPTH = 512  # Of a head. A tile of queries and of results must fit on the stack.


class SoftmaxParts(NamedTuple):
    logit: Expr
    beta: float


def _same(first: Expr, second: Expr) -> bool:
    """Converters' own spellings load or compute a value once for each of its uses."""
    return first is second or (
        (first.op, first.dtype, first.value, len(first.args))
        == (second.op, second.dtype, second.value, len(second.args))
        and all(map(_same, first.args, second.args))
    )


def _softmax_parts(share: Expr) -> SoftmaxParts | None:
    match share:
        case Expr(op=Op.DIV, args=(power, total)):
            pass
        case Expr(op=Op.MUL, args=(power, Expr(op=Op.DIV, args=(Expr(op=Op.CONST, value=1), total)))):
            pass
        case _:
            return None
    if power.op not in (Op.EXP, Op.FAST_EXP) or not _same(total, power.reduce("add")):
        return None
    gap, beta = power.args[0], 1.0
    if gap.op is Op.MUL and gap.args[1].op is Op.CONST:
        gap, beta = gap.args[0], float(gap.args[1].value)
    if gap.op is not Op.SUB or not _same(gap.args[1], gap.args[0].reduce("max")):
        return None
    is_plain = gap.dtype == F32 and all(expr.op is not Op.REDUCE for expr in walk(gap.args[:1]))
    return SoftmaxParts(gap.args[0], beta) if is_plain and 0 < beta < math.inf else None


def _multiplies_activations(product: Primitive) -> TypeGuard[Contraction]:
    """Constant weights are better packed, for a GEMM of their own."""
    return (
        isinstance(product, Contraction)
        and product.geometries == (WindowGeometry(),)
        and product.source.shape[:-1] == product.shape[:-1]
        and product.dtype == product.source.dtype == product.weights.dtype == F32
        and product.weights.tensor.data is None
    )


def _sole_producer(program: Program, view: View, reader: int, until: int) -> int | None:
    """The slot that makes the view's tensor for this reader alone, if its work can wait until a later one."""
    slot = program.producer(view.tensor)
    if slot is None or slot > reader or program.readers[view.tensor] != {reader}:
        return None
    return slot if len(program[slot].stores) == 1 and program.can_delay(slot, until) else None


def find_attention(program: Program, slot: int) -> FusedAttention | None:
    """The attention that this slot ends, if it does. May raise `NotAffineError`."""
    mixing = program[slot]
    if not _multiplies_activations(mixing) or mixing.shape[-1] > MAX_DEPTH:
        return None
    if sum(view.tensor is mixing.source.tensor for view in mixing.reads()) != 1:
        return None
    if any(
        e.op is Op.LOOKUP or (e.op is Op.LOAD and e.value.tensor is POSITIONS) for e in mixing.expressions()
    ):
        return None
    middle = _sole_producer(program, mixing.source, slot, slot)
    if middle is None or not isinstance(softmax := program[middle], Reduction) or not softmax.reads():
        return None
    if (parts := _softmax_parts(softmax.stores[0].value)) is None:
        return None
    for view in softmax.reads():
        first = _sole_producer(program, view, middle, slot)
        if first is None or not _multiplies_activations(scoring := program[first]):
            continue
        if scoring.k_per_tap <= MAX_DEPTH and (fused := _joined(scoring, softmax, parts, mixing)):
            return with_provenance(with_provenance(fused, scoring), softmax)
    return None


def _joined(
    scoring: Contraction, softmax: Reduction, parts: SoftmaxParts, mixing: Contraction
) -> FusedAttention | None:
    """All three in the loops of the first, to which the last one's channels are added."""
    ((scores, product),), last = scoring.stores, len(scoring.shape) - 1
    loads = loads_of(softmax, scores)
    if len(loads) != 1 or not scores.size == loads[0].size == loads[0].distinct == mixing.source.distinct:
        return None
    if mixing.source.size != scores.size or scores.shape[-1] == 1:
        return None
    shares = follow(scores, loads[0], softmax.stores[0].view)
    # The softmax and the second product must both sum over the first one's columns, and over nothing else.
    summed = [axis for axis in softmax.axes if softmax.shape[axis] > 1]
    if [loads[0].axes[axis] for axis in summed] != scores.axes[-1:]:
        return None
    if mixing.source.axes[-1] != shares.axes[-1]:
        return None
    channels = mixing.shape[-1]

    def from_softmax(expr: Expr) -> Expr:
        if isinstance(expr.value, View) and expr.value.tensor is scores.tensor:
            return product
        return expr.with_view(lambda view: follow(scores, loads[0], view))

    def from_mixing(view: View) -> View:
        """Takes a view over the second product's (*batch, rows, K, channels)."""
        return _with_last(follow(shares, mixing.source, view.at(-1, 0)), view.axes[-1])

    def from_result(view: View) -> View:
        return from_mixing(view.insert_axis(len(view.shape) - 1, mixing.k_per_tap))

    (score,) = rewrite([parts.logit], from_softmax)
    (score,) = rewrite([score], lambda expr: expr.with_view(lambda view: _with_last(view, (channels, 0))))
    lookups = (expr for expr in walk([score]) if expr.op is Op.LOOKUP)
    if any(expr.op is Op.ACCUMULATOR for expr in walk(lookups)):
        return None
    attended = Expr(CpuOp.ATTENDED, F32, (score,))
    results = rewrite(
        (value for _, value in mixing.stores),
        lambda expr: attended if expr.op is Op.ACCUMULATOR else expr.with_view(from_result),
    )
    if attended not in walk(results):
        return None
    keys = scoring.weights.transpose([*range(last), last + 1, last])
    fused = FusedAttention(
        (*scoring.shape, channels),
        tuple(map(Store, map(from_result, mixing.writes()), results)),
        scoring.source.insert_axis(last, scoring.shape[-1]),
        keys.broadcast_to((*scoring.shape, scoring.k_per_tap)),
        from_mixing(mixing.weights.broadcast_to((*mixing.source.shape, channels))),
        parts.beta,
    )
    return replace(fused, operators=mixing.operators)


def _with_last(view: View, axis: tuple[int, int]) -> View:
    return view.with_axes([*view.axes, axis])
