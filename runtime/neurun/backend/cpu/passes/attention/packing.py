"""Copies the keys and values that many queries read, head by head, and scales them for faster products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.attention.pairs import PairedRows, pair_values, pair_vectors
from neurun.backend.cpu.codegen.attention.rounded_tile import round_rows
from neurun.backend.cpu.codegen.attention.tiling import (
    is_worth_copying,
    is_worth_scaling_keys,
    is_worth_scaling_values,
)
from neurun.backend.cpu.primitives import FusedAttention, ScaledHeads
from neurun.backend.cpu.target import Target
from neurun.ir.expr import load, rewrite
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, assign, store
from neurun.ir.tensor import F32, I32, Tensor
from neurun.ir.view import View


def pack_operands(attention: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(attention, FusedAttention) or attention.new_keys:
        return [attention]
    made: list[Primitive] = []
    if is_worth_scaling_values(attention, target) and attention.key_block % 2 == 0:
        attention = _with_scaled_values(attention, target, made)
    elif is_worth_copying(attention, attention.values, target):
        attention = _with_copy(attention, "values", made)
    if is_worth_scaling_keys(attention, target):
        attention = _with_scaled_keys(attention, target, made)
    elif is_worth_copying(attention, attention.keys, target):
        attention = _with_copy(attention, "keys", made)
    return [*(each.with_operators(attention.operators) for each in made), attention]


def _new_rows(operand: View, length: int, dtype: np.dtype = F32) -> View:
    return View.of(Tensor((*operand.shape[:-1], length), dtype))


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


def _with_scaled_keys(attention: FusedAttention, target: Target, made: list[Primitive]) -> FusedAttention:
    """Each key is copied in a unit of its own, which the score takes back."""
    keys = attention.keys.compact(-2)
    depth, units = keys.shape[-1], _new_rows(keys, 1)
    if target.rounds_to_words:
        operands = {"keys": _new_rows(keys, depth // 2, I32)}
        scaling = round_rows(keys, operands["keys"], units)
    else:
        operands = {"keys": _new_rows(keys, depth), "key_terms": _new_rows(keys, 1)}
        scaling = pair_vectors(keys, PairedRows(operands["keys"], units, operands["key_terms"]))
    made.append(ScaledHeads(**scaling.fields))
    (score,) = rewrite([attention.score], lambda e: e * load(units) if e.op is Op.ACCUMULATOR else e)
    return _reading(attention.with_score(score), **operands)


def _with_scaled_values(attention: FusedAttention, target: Target, made: list[Primitive]) -> FusedAttention:
    """The values are transposed, for the plain sum too. Then each channel of each whole block is a row."""
    size, source = attention.key_block, attention.values.compact(-2)
    *outer, keys, _ = source.shape
    axes, rank, blocks = range(len(outer)), len(outer), keys // size
    values = View.laid_out(source.shape, F32, [*axes, rank + 1, rank])
    made.append(assign(values, source))
    rows = values.along(-2, slice(blocks * size)).split(-2, (blocks, size))
    rows = rows.transpose([*axes, rank, rank + 2, rank + 1])
    operands = _rounded_values(rows, made) if target.rounds_to_words else _paired_values(rows, made)
    joined = {
        name: View.of(view.tensor, (*view.shape[:-3], view.shape[-3] * view.shape[-2], view.shape[-1]))
        for name, view in operands.items()
    }
    return _reading(attention, values=values, **joined)


def _rounded_values(rows: View, made: list[Primitive]) -> dict[str, View]:
    words, units = _new_rows(rows, rows.shape[-1] // 2, I32), _new_rows(rows, 1)
    made.append(ScaledHeads(**round_rows(rows, words, units).fields))
    return {"scaled_values": words, "value_units": units}


def _paired_values(rows: View, made: list[Primitive]) -> dict[str, View]:
    *blocks, _, size = rows.shape
    copy, units, terms = paired = PairedRows(*(_new_rows(rows, length) for length in (size, 1, 1)))
    floors = Tensor((*blocks, 1, size), F32)
    signs = Tensor.constant(np.random.default_rng(0).choice(np.array([-1, 1], F32), size // 2))
    made.append(ScaledHeads(**pair_values(rows, View.of(signs), paired).fields))
    made.append(ScaledHeads(rows.shape, store(floors, abs(load(copy)).reduce("min")), (len(blocks),)))
    return {
        "scaled_values": copy,
        "value_units": units,
        "value_terms": terms,
        "value_floors": View.of(floors, (*blocks, size, 1)),
        "signs": View.of(signs, (1, size // 2, 1)),
    }
