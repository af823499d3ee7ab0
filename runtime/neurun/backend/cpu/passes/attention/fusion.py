"""Replaces each attention by one primitive, which reads its operands where they first lie."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from neurun.backend.cpu.codegen.attention.tiling import key_block
from neurun.backend.cpu.codegen.loops import store_views
from neurun.backend.cpu.passes.attention.masks import Masks, without_uniform_constants
from neurun.backend.cpu.passes.attention.matching import find_attention
from neurun.backend.cpu.primitives import FusedAttention
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.program import Program, with_provenance
from neurun.compiler.primitives.reindex import NotAffineError, follow
from neurun.ir.expr import Expr
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Map, Primitive
from neurun.ir.tensor import Tensor
from neurun.ir.view import View, join_axes, regrouped

MODEST_SCALES = (2.0**-10, 2.0**10)  # Moving such a factor from the keys to the queries overflows nothing.


def fuse_attention(
    primitives: list[Primitive], external: Sequence[Tensor], target: Target
) -> list[Primitive]:
    if not any(isinstance(each, Contraction) and each.weights.tensor.data is None for each in primitives):
        return primitives
    program = Program(primitives, external)
    masks, before = Masks(program, target), {}
    for slot in program.slots():
        try:
            attention = find_attention(program, slot)
        except NotAffineError:
            continue
        if attention:
            for operand in ("queries", "keys", "values"):
                while shorter := _through_copy(program, slot, attention, operand):
                    attention = shorter
            attention = _with_query_axis(without_uniform_constants(attention))
            attention = replace(attention, key_block=key_block(attention, target))
            before[slot], program[slot] = masks.prepared(attention, slot)
    # What only the masks' new primitives read must stay.
    program.external |= {view.tensor for made in before.values() for each in made for view in each.reads()}
    program.drop_unused()
    return [each for slot in program.slots() for each in (*before.get(slot, ()), program[slot])]


def _scaled_view(primitive: Primitive) -> tuple[View, float] | None:
    """What a map copies, and the factor that it applies."""
    if type(primitive) is not Map or len(primitive.stores) != 1:
        return None
    match without_uniform_constants(primitive).stores[0].value:
        case Expr(op=Op.LOAD, value=view):
            return view, 1.0
        case Expr(op=Op.MUL, args=(Expr(op=Op.LOAD, value=view), Expr(op=Op.CONST, value=factor))):
            return view, float(factor)
    return None


def _through_copy(
    program: Program, slot: int, attention: FusedAttention, operand: str
) -> FusedAttention | None:
    """Reads what an operand was copied from, as when a cache is scaled, or repeated for a group of heads."""
    producer = program.producer(attention.operands[operand].tensor)
    if producer is None or producer > slot or not (found := _scaled_view(copy := program[producer])):
        return None
    source, factor = found
    scale = attention.query_scale * factor
    if not MODEST_SCALES[0] <= scale <= MODEST_SCALES[1] or (operand == "values" and factor != 1):
        return None
    for each in _with_split_rows(attention) if program.can_delay(producer, slot) else ():
        with suppress(NotAffineError):
            moved: dict = {operand: follow(each.operands[operand], copy.stores[0].view, source)}
            if operand == "queries" or not moved[operand].strides[-3]:
                return with_provenance(replace(each, query_scale=scale, **moved), copy)
    return None


def _with_split_rows(attention: FusedAttention) -> Iterator[FusedAttention]:
    """The attention as it is, and with each way to cut a batch axis in two."""
    yield attention
    for axis, extent in enumerate(attention.shape[:-3]):
        for inner in (size for size in range(2, extent // 2 + 1) if extent % size == 0):
            yield attention.over_rows(partial(View.split, axis=axis, extents=(extent // inner, inner)))


def _with_query_axis(attention: FusedAttention) -> FusedAttention:
    """The queries become the most rows that share keys and values: for one token, a group of heads."""
    rank, shared = len(attention.shape), (attention.keys, attention.values)
    moving = [axis for axis in range(rank - 2) if any(view.strides[axis] for view in shared)]
    views = [attention.queries, *shared, *store_views(attention)]
    groups = join_axes(views, [axis for axis in range(rank - 2) if axis not in moving]) or [[]]
    groups.sort(key=lambda group: math.prod(attention.shape[axis] for axis in group))
    axes = [*join_axes(views, moving), *groups, [rank - 2], [rank - 1]]
    return attention.over_rows(lambda view: regrouped(view, axes))
