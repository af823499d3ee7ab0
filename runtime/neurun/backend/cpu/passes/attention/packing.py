"""Copies the keys and values that many queries read, a head after another, and prepares them for pairs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.attention.pairs import PairedRows, pair_values, pair_vectors
from neurun.backend.cpu.codegen.attention.tiling import (
    is_worth_copying,
    is_worth_pairing,
    is_worth_pairing_values,
)
from neurun.backend.cpu.primitives import FusedAttention, ScaledHeads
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
    if is_worth_pairing_values(attention, target) and attention.key_block % 2 == 0:
        attention = _with_paired_values(attention, made)
    elif is_worth_copying(attention, attention.values, target):
        attention = _with_copy(attention, "values", made)
    if is_worth_pairing(attention, target):
        attention = _with_paired_keys(attention, made)
    elif is_worth_copying(attention, attention.keys, target):
        attention = _with_copy(attention, "keys", made)
    return [*(each.with_operators(attention.operators) for each in made), attention]


def _new_rows(operand: View, length: int) -> View:
    return View.of(Tensor((*operand.shape[:-1], length), F32))


def _reading(attention: FusedAttention, **operands: View) -> FusedAttention:
    """All queries share these."""
    rows = attention.shape[:-2]
    shared: dict = {name: view.broadcast_to((*rows, *view.shape[-2:])) for name, view in operands.items()}
    return replace(attention, **shared)


def _with_copy(attention: FusedAttention, name: str, made: list[Primitive]) -> FusedAttention:
    source = attention.operands[name].compact(-2)
    copy = _new_rows(source, source.shape[-1])
    made.append(assign(copy, source))
    return _reading(attention, **{name: copy})


def _with_paired_keys(attention: FusedAttention, made: list[Primitive]) -> FusedAttention:
    """Each key is copied in a unit of its own, which the score takes back."""
    keys = attention.keys.compact(-2)
    copy, units, terms = (_new_rows(keys, length) for length in (keys.shape[-1], 1, 1))
    made.append(ScaledHeads(**pair_vectors(keys, PairedRows(copy, units, terms)).fields))
    (score,) = rewrite(
        [attention.score], lambda expr: expr * load(units) if expr.op is Op.ACCUMULATOR else expr
    )
    return _reading(attention.with_score(score), keys=copy, key_terms=terms)


def _with_paired_values(attention: FusedAttention, made: list[Primitive]) -> FusedAttention:
    """The values are transposed, for the plain sum too. Then each channel of each whole block is a row."""
    size, source = attention.key_block, attention.values.compact(-2)
    *outer, keys, channels = source.shape
    axes, rank, blocks = range(len(outer)), len(outer), keys // size
    values = View.laid_out(source.shape, F32, [*axes, rank + 1, rank])
    rows = values.along(-2, slice(blocks * size)).split(-2, (blocks, size))
    rows = rows.transpose([*axes, rank, rank + 2, rank + 1])
    paired = PairedRows(*(_new_rows(rows, length) for length in (size, 1, 1)))
    floors = View.of(Tensor((*outer, blocks, 1, size), F32))
    signs = View.of(Tensor.constant(np.random.default_rng(0).choice(np.array([-1, 1], F32), size // 2)))
    made += [
        assign(values, source),
        ScaledHeads(**pair_values(rows, signs, paired).fields),
        ScaledHeads(rows.shape, store(floors, abs(load(paired.copy)).reduce("min")), (rank + 1,)),
    ]
    copy, units, terms = (
        View.of(each.tensor, (*outer, blocks * channels, each.shape[-1])) for each in paired
    )
    return _reading(
        attention,
        values=values,
        paired_values=copy,
        value_units=units,
        value_terms=terms,
        value_floors=View.of(floors.tensor, (*outer, blocks * size, 1)),
        signs=signs.insert_axis(1),
    )
