"""Copies the keys and values that many queries read, a head after another, and prepares keys for pairs."""

from __future__ import annotations

from dataclasses import replace

from neurun.backend.cpu.codegen.attention.pairs import paired_vector
from neurun.backend.cpu.codegen.attention.tiling import is_worth_copying, is_worth_pairing
from neurun.backend.cpu.passes.pairing import halves
from neurun.backend.cpu.primitives import FusedAttention, ScaledKeys
from neurun.backend.cpu.target import Target
from neurun.ir.expr import load, rewrite
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, assign, store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View


def pack_operands(attention: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(attention, FusedAttention) or attention.new_keys:
        return [attention]
    made: list[Primitive] = []
    if is_worth_copying(attention, attention.values, target):
        attention = _with_copy(attention, "values", made)
    if is_worth_pairing(attention, target):
        attention = _with_paired_keys(attention, made)
    elif is_worth_copying(attention, attention.keys, target):
        attention = _with_copy(attention, "keys", made)
    return [*(each.with_operators(attention.operators) for each in made), attention]


def _new_rows(operand: View, length: int) -> View:
    return View.of(Tensor((*operand.shape[:-1], length), F32))


def _for_all_queries(view: View, attention: FusedAttention) -> View:
    return view.broadcast_to((*attention.shape[:-2], *view.shape[-2:]))


def _with_copy(attention: FusedAttention, name: str, made: list[Primitive]) -> FusedAttention:
    source = attention.operands[name].compact(-2)
    copy = _new_rows(source, source.shape[-1])
    made.append(assign(copy, source))
    moved: dict = {name: _for_all_queries(copy, attention)}
    return replace(attention, **moved)


def _with_paired_keys(attention: FusedAttention, made: list[Primitive]) -> FusedAttention:
    """Each key is copied in a unit of its own, which the score takes back."""
    keys = attention.keys.compact(-2)
    copy, units, terms = (_new_rows(keys, length) for length in (keys.shape[-1], 1, 1))
    vector = paired_vector(halves(keys), copy)
    stores = vector.stores + store(units, vector.unit) + store(terms, vector.term)
    made.append(ScaledKeys(stores[0].view.shape, stores, (len(keys.shape) - 1,)))
    (score,) = rewrite(
        [attention.score], lambda expr: expr * load(units) if expr.op is Op.ACCUMULATOR else expr
    )
    copy, terms = (_for_all_queries(each, attention) for each in (copy, terms))
    return replace(attention.with_score(score), keys=copy, key_terms=terms)
