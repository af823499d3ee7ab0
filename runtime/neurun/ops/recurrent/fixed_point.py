"""The 16-bit fixed-point functions of integer LSTMs, bit for bit as LiteRT has them."""

from __future__ import annotations

import numpy as np

from neurun.formulas.fixed_point import Multiplier, rescale, rounding_shift, tabulated
from neurun.formulas.gemmlowp import sigmoid_table, tanh_table
from neurun.formulas.integer_math import inverse_sqrt, rescale_by
from neurun.ir.expr import Expr, select
from neurun.ir.tensor import I32, I64

ONE = 2**15 - 1  # As near to 1 as a format with no integer bits comes.
INT16_RANGE = (-(2**15), ONE)


def fixed_sigmoid(value: Expr) -> Expr:
    """From an int16 with three integer bits to an int32 with 15 fractional ones."""
    return tabulated(value, sigmoid_table()).cast(I32)


def fixed_tanh(value: Expr, integer_bits: int = 3) -> Expr:
    return tabulated(value, tanh_table(integer_bits)).cast(I32)


def rescale_upward(value: Expr, factor: float | np.floating) -> Expr:
    """`rescale` as LiteRT's vector code has it, whose second rounding also takes halves upward."""
    mantissa, exponent = map(int, Multiplier.of(factor))
    shift = max(-exponent, 0)
    product = rescale(value, Multiplier(np.array(mantissa), np.array(exponent + shift)))
    return (product + (1 << shift >> 1)) >> shift


def fixed_layer_norm(value: Expr, count: int, weights: Expr, bias: Expr, scale: np.float32) -> Expr:
    """Normalises rows of `count` int16 values, inside a `Reduction`. The result has three integer bits."""
    wide = value.cast(I32)
    mean = wide.cast(I64).reduce("add") * 1024 / count
    variance = ((wide * wide).cast(I64).reduce("add") * (2**20 // count) - mean * mean) >> 20
    guard = min(max(1, int(10000 * scale)), 2**30)
    inverse = inverse_sqrt(select(variance < 1, guard, variance).cast(I32))
    weighted = rescale_by(wide * 1024 - mean.cast(I32), *inverse) * weights.cast(I32) + bias
    return rescale(rounding_shift(weighted, 10), Multiplier.of(float(scale) * 4096))
