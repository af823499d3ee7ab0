"""gemmlowp's exponential, sigmoid and tanh, bit for bit. They make tables, so they work in NumPy.

Values are raw integers of 16 bits, or as many as `width` says. A format is named by its integer bits: with 3,
the raw int16 4096 means 1.
"""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np

from neurun.formulas.tables import every_value
from neurun.ir.tensor import I16, I64

_ONE = 2**15 - 1


def _raw(value: float, integer_bits: int = 0, width: int = 16) -> int:
    return round(value * 2 ** (width - 1 - integer_bits))


def _times(left: np.ndarray, right: np.ndarray | int, width: int = 16) -> np.ndarray:
    return (left * right + (1 << (width - 2))) >> (width - 1)


def _scaled(value: np.ndarray, exponent: int) -> np.ndarray:
    """Times a power of two, rounding halves away from zero, or saturating to int16."""
    if exponent >= 0:
        return np.clip(value << exponent, -_ONE - 1, _ONE)
    return (value + (1 << (-exponent - 1)) - (value < 0)) >> -exponent


def exp_of_negative(value: np.ndarray, integer_bits: int, width: int = 16) -> np.ndarray:
    """A Taylor series about -1/8 for the part below a quarter, times a constant for each higher bit."""
    raw, times = partial(_raw, width=width), partial(_times, width=width)
    quarter, one = raw(0.25, integer_bits), raw(1) - 1
    fraction = (value.astype(I64) & (quarter - 1)) - quarter
    x = (fraction << integer_bits) + raw(0.125)
    square = times(x, x)
    higher = _scaled(times(square, square), -2) + times(square, x)
    series = x + _scaled(times(higher, raw(1 / 3)) + square, -1)
    centre = raw(math.exp(-0.125))
    result = np.minimum(centre + times(series, centre), one)
    for power in range(-2, integer_bits):
        has_bit = (fraction - value) & (quarter << (power + 2))
        result = np.where(has_bit, times(result, raw(math.exp(-(2.0**power)))), result)
    return np.where(value == 0, one, result)


def _two_over_one_plus(value: np.ndarray) -> np.ndarray:
    """Newton's division, for a value in [0, 1]. The result has two integer bits."""
    half = (value + _ONE + 1) >> 1
    estimate = _raw(48 / 17, 2) + _times(half, _raw(-32 / 17, 2))
    for _ in range(3):
        estimate = estimate + _scaled(_times(estimate, _raw(1, 2) - _times(half, estimate)), 2)
    return estimate


@cache
def sigmoid_table() -> np.ndarray:
    values = every_value(I16).astype(I64)
    upper = _scaled(_two_over_one_plus(exp_of_negative(-abs(values), 3)), 1)
    return np.select([values > 0, values < 0], [upper, _ONE - upper], _raw(0.5)).astype(I16)


@cache
def tanh_table(integer_bits: int) -> np.ndarray:
    values = every_value(I16).astype(I64)
    if integer_bits < 0:  # The converter gives this to a cell that stays under a half; gemmlowp lacks it.
        return tanh_table(0)[_scaled(values, integer_bits) + 2**15]
    decay = exp_of_negative(-abs(values), integer_bits + 1)
    return (np.sign(values) * _scaled(_two_over_one_plus(decay) - _raw(1, 2), 2)).astype(I16)
