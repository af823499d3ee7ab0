"""Fixed-point functions that equal LiteRT's bit for bit. Qn is an int32 with n integer bits."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from neurun.formulas.fixed_point import Multiplier, rescale, rounding_shift
from neurun.formulas.floating import clamp, parameter
from neurun.ir.expr import Expr, Operand, maximum, minimum, multiply_high, scalar, select
from neurun.ir.tensor import F32, I32, I64

INT32_MAX = 2**31 - 1


def fixed(value: float, integer_bits: int = 0) -> int:
    return round(value * 2 ** (31 - integer_bits))


def multiply(left: Expr, right: Operand) -> Expr:
    """Qm times Qn is Q(m + n)."""
    return multiply_high(left, scalar(right, I32), 1 << 30, 31)


def scaled(value: Expr, factor: ArrayLike) -> Expr:
    """`rescale` by a real number; a power of two from 1 up is only a shift."""
    multiplier = Multiplier.of(factor)
    if (multiplier.mantissa == 1 << 30).all() and (multiplier.exponent > 0).all():
        return value << parameter(np.minimum(multiplier.exponent - 1, 31), I32)
    return rescale(value, multiplier)


def scaled_wide(value: Expr, factor: ArrayLike) -> Expr:
    """An int64 times a real number that is cut to 16 bits, rounded once."""
    multiplier = Multiplier.of(factor)
    shift = np.maximum(15 - multiplier.exponent.astype(I64), 1)
    product = value * parameter(short_mantissa(multiplier), I64) + parameter(1 << (shift - 1), I64)
    return (product >> parameter(shift, I64)).cast(I32)


def short_mantissa(multiplier: Multiplier) -> np.ndarray:
    return np.minimum((multiplier.mantissa.astype(I64) + (1 << 15)) >> 16, 2**15 - 1)


def shift_by(value: Expr, bits: Expr) -> Expr:
    """`rounding_shift` by a count from 0 up that is known only during the run."""
    count = minimum(bits, 31)
    mask = ~(scalar(-1, I32) << count)
    result = (value >> count) + ((value & mask) > (mask >> 1) - (value >> 31)).cast(I32)
    return select(bits > 31, 0, result)


def rescale_by(value: Expr, mantissa: Operand, exponent: Expr) -> Expr:
    """`rescale`, with an exponent that is known only during the run."""
    return shift_by(multiply(value << clamp(exponent, 0, 31), mantissa), maximum(-exponent, 0))


def saturating_shift(value: Expr, bits: int) -> Expr:
    limit = 1 << (31 - bits)
    return select(value >= limit, INT32_MAX, maximum(value, -limit) << bits)


def leading_zeros(value: Expr) -> Expr:
    """Of an int32 from 0 up, read from its exponent as a float."""
    sparse = value & ~(value >> 1)  # With a gap under the top bit, rounding cannot carry into it.
    return minimum(158 - (sparse.cast(F32).bitcast(I32) >> 23), 32)


def reciprocal(value: Expr) -> tuple[Expr, Expr]:
    """A Q0 mantissa `m` and a count `z` such that 1 / value = m / 2 ** (31 - z), for a positive int32."""
    zeros = leading_zeros(maximum(value, 1))
    return _reciprocal_of_twice(value << (zeros - 1)), zeros


def _reciprocal_of_twice(half: Expr) -> Expr:
    """1 / (2 * half) for a Q0 value in [0.5, 1), by Newton's method."""
    estimate = multiply(half, fixed(-32 / 17, 2)) + fixed(48 / 17, 2)
    for _ in range(3):
        error = fixed(1, 2) - multiply(half, estimate)
        estimate = estimate + saturating_shift(multiply(estimate, error), 2)
    return saturating_shift(estimate, 1)


def log_from_one(value: Expr) -> Expr:
    """The Q5 logarithm of a Q12 value from 1 up: quarters of ln 2, plus a rational function of the rest."""
    root, center, half_root = 2**0.25, fixed(2**-0.25), fixed(math.sqrt(0.5))
    zeros = leading_zeros(value)
    mantissa = value << (zeros - 1)
    low = leading_zeros(multiply(value, half_root)) > zeros
    mantissa = select(low, saturating_shift(multiply(mantissa, half_root), 1), mantissa)
    octaves = ((12 - zeros) << 25) + select(low, scalar(fixed(0.25, 6), I32), fixed(0.75, 6))
    mean, offset = (mantissa >> 1) + (center + 1) // 2, (mantissa - center) << 1
    square = multiply(offset, offset)
    numerator = multiply(offset, mantissa) + multiply(multiply(offset, square), fixed(root * 11 / 240))
    series = offset + multiply(square, fixed(root / 20)) + fixed(2 / root - root)
    excess = multiply(mean, series) + multiply(offset, fixed(root / 4))  # The denominator, less 1.
    rest = multiply(rounding_shift(numerator, 6), _reciprocal_of_twice((excess >> 1) + fixed(0.5)))
    return (multiply(octaves, fixed(math.log(2))) + rest) << 1


def inverse_sqrt(value: Expr) -> tuple[Expr, Expr]:
    """1 / sqrt(value) as a mantissa and an exponent for `rescale_by`. Values below 1 count as 1."""
    pairs = ((leading_zeros(maximum(value, 1)) - 1) >> 1) - 1
    normal = (value << maximum(pairs * 2, 0)) >> maximum(pairs * -2, 0)
    half = rounding_shift(normal >> 1, 1)
    estimate = scalar(fixed(1, 3), I32)
    for _ in range(5):
        cube = saturating_shift(multiply(multiply(estimate, estimate), estimate), 6)
        estimate = saturating_shift(multiply(estimate, fixed(1.5, 3)) - multiply(half, cube), 3)
    mantissa = multiply(estimate, fixed(math.sqrt(0.5))) << maximum(pairs - 11, 0)
    return select(value <= 1, INT32_MAX, mantissa), minimum(pairs - 11, 0)
