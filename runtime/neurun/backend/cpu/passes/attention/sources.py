"""Lets attention read its operands where they first lie, so that no cache is copied for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from neurun.backend.cpu.passes.attention.masks import without_uniform_constants
from neurun.backend.cpu.primitives import FusedAttention
from neurun.compiler.primitives.copies import copied_view
from neurun.compiler.primitives.program import Program, with_provenance
from neurun.compiler.primitives.reindex import NotAffineError, follow
from neurun.ir.expr import Expr
from neurun.ir.operations import Op
from neurun.ir.primitives import Map, Primitive
from neurun.ir.view import View

MODEST_SCALES = (2.0**-10, 2.0**10)  # Moving such a factor from the keys to the queries overflows nothing.


def through_copies(program: Program, slot: int, attention: FusedAttention) -> FusedAttention:
    for operand in ("queries", "keys", "values"):
        while shorter := _through_copy(program, slot, attention, operand):
            attention = shorter
    return attention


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


def _past(program: Program, slot: int, joined: View) -> tuple[int, View] | None:
    """The slot that copies the first positions of keys or values for this one alone, and their source."""
    tensor = joined.tensor
    is_private = tensor not in program.external and program.readers[tensor] == {slot}
    if not (is_private and program.is_written_once(tensor) and joined.distinct == tensor.size):
        return None
    first = min(program.writers[tensor], key=lambda writer: program[writer].stores[0].view.offset)
    if not (source := copied_view(program[first])) or not program.can_delay(first, slot):
        return None
    target = program[first].stores[0].view
    past = joined.along(-2, slice(target.size * joined.shape[-2] // tensor.size))
    return (first, follow(past, target, source)) if past.distinct == target.size < tensor.size else None


def read_past_apart(program: Program, slot: int, attention: FusedAttention) -> None:
    """Where new rows are concatenated to a cache, only they are written. The cache is read where it lies."""
    tensors = [view.tensor for view in attention.reads()]
    if any(tensors.count(view.tensor) > 1 for view in (attention.keys, attention.values)):
        return
    keys, values = (_past(program, slot, view) for view in (attention.keys, attention.values))
    if keys and values and (length := keys[1].shape[-2]) == values[1].shape[-2] >= attention.key_block:
        new_keys, new_values = (
            each.along(-2, slice(length, None)) for each in (attention.keys, attention.values)
        )
        attention = replace(
            attention, keys=keys[1], values=values[1], new_keys=new_keys, new_values=new_values
        )
        for copy, _ in (keys, values):
            attention = with_provenance(attention, program[copy])
            del program[copy]
        program[slot] = attention


def _with_split_rows(attention: FusedAttention) -> Iterator[FusedAttention]:
    """The attention as it is, and with each way to cut a batch axis in two."""
    yield attention
    for axis, extent in enumerate(attention.shape[:-3]):
        for inner in (size for size in range(2, extent // 2 + 1) if extent % size == 0):
            yield attention.over_rows(partial(View.split, axis=axis, extents=(extent // inner, inner)))
