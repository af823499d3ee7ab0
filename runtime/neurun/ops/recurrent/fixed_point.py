"""The 16-bit fixed-point functions of integer LSTMs, bit for bit as gemmlowp defines them.

The sigmoid and tanh are tables over every int16, computed here in NumPy on raw values. A format is named by
its integer bits: with 3, the raw value 4096 means 1.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from neurun.formulas.fixed_point import Multiplier, rescale, rounding_shift, tabulated
from neurun.formulas.integer_math import inverse_sqrt, rescale_by
from neurun.formulas.tables import every_value
from neurun.ir.expr import Expr, select
from neurun.ir.tensor import I16, I32, I64

ONE = 2**15 - 1  # As near to 1 as a format with no integer bits comes.
INT16_RANGE = (-(2**15), ONE)
_EVERY_INT16 = every_value(I16).astype(I32)


def _raw(value: float, integer_bits: int = 0) -> int:
    return round(value * 2 ** (15 - integer_bits))


def _times(left: np.ndarray, right: np.ndarray | int) -> np.ndarray:
    return (left * right + 2**14) >> 15


def _scaled(value: np.ndarray, exponent: int) -> np.ndarray:
    """Times a power of two, rounding halves away from zero and saturating."""
    if exponent >= 0:
        return np.clip(value << exponent, *INT16_RANGE)
    return (value + (1 << (-exponent - 1)) - (value < 0)) >> -exponent


def _exp_of_negative(value: np.ndarray, integer_bits: int) -> np.ndarray:
    """A Taylor series about -1/8 for the part below a quarter, times a constant for each higher bit."""
    quarter = _raw(0.25, integer_bits)
    fraction = (value & (quarter - 1)) - quarter
    x = _scaled(fraction, integer_bits) + _raw(0.125)
    square = _times(x, x)
    higher = _scaled(_times(square, square), -2) + _times(square, x)
    series = x + _scaled(_times(higher, _raw(1 / 3)) + square, -1)
    centre = _raw(math.exp(-0.125))
    result = np.minimum(centre + _times(series, centre), ONE)
    for power in range(-2, integer_bits):
        has_bit = (fraction - value) & (quarter << (power + 2))
        result = np.where(has_bit, _times(result, _raw(math.exp(-(2.0**power)))), result)
    return np.where(value == 0, ONE, result)


def _two_over_one_plus(value: np.ndarray) -> np.ndarray:
    """Newton's division, for a value in [0, 1]. The result has two integer bits."""
    half = (value + ONE + 1) >> 1
    estimate = _raw(48 / 17, 2) + _times(half, _raw(-32 / 17, 2))
    for _ in range(3):
        estimate = estimate + _scaled(_times(estimate, _raw(1, 2) - _times(half, estimate)), 2)
    return estimate


@cache
def _sigmoid_table() -> np.ndarray:
    upper = _scaled(_two_over_one_plus(_exp_of_negative(-abs(_EVERY_INT16), 3)), 1)
    return np.select([_EVERY_INT16 > 0, _EVERY_INT16 < 0], [upper, ONE - upper], _raw(0.5)).astype(I16)


@cache
def _tanh_table(integer_bits: int) -> np.ndarray:
    if integer_bits < 0:  # The converter gives this to a cell that stays under a half; gemmlowp lacks it.
        return _tanh_table(0)[np.argsort(_EVERY_INT16)][_scaled(_EVERY_INT16, integer_bits) + 2**15]
    decay = _exp_of_negative(-abs(_EVERY_INT16), integer_bits + 1)
    return (np.sign(_EVERY_INT16) * _scaled(_two_over_one_plus(decay) - _raw(1, 2), 2)).astype(I16)


def fixed_sigmoid(value: Expr) -> Expr:
    """From an int16 with three integer bits to an int32 with 15 fractional ones."""
    return tabulated(value, _sigmoid_table()).cast(I32)


def fixed_tanh(value: Expr, integer_bits: int = 3) -> Expr:
    return tabulated(value, _tanh_table(integer_bits)).cast(I32)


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
