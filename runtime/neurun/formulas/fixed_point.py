"""TFLite's integer rounding rules, bit for bit, as scalar formulas."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from neurun.formulas.floating import parameter
from neurun.ir.composites import OutputRange
from neurun.ir.expr import Expr, lookup, maximum, minimum, multiply_high
from neurun.ir.operations import Op
from neurun.ir.tensor import F64, I32, I64, Tensor
from neurun.ir.view import View


class Multiplier(NamedTuple):
    """mantissa * 2 ** (exponent - 31), as int32 arrays that broadcast against what they scale."""

    mantissa: np.ndarray
    exponent: np.ndarray

    @staticmethod
    def of(real: ArrayLike) -> Multiplier:
        fraction, exponent = np.frexp(np.asarray(real, F64))
        mantissa = np.copysign(np.floor(np.abs(fraction) * 2.0**31 + 0.5), fraction).astype(I64)
        carried = mantissa == 2**31
        mantissa, exponent = mantissa >> carried, exponent + carried
        kept = exponent >= -31
        return Multiplier(np.asarray(mantissa * kept, I32), np.asarray(exponent * kept, I32))


def rounding_shift(value: Expr, bits: ArrayLike) -> Expr:
    """Divides an int32 by 2 ** bits, halves away from zero."""
    counts = np.asarray(bits, I64)
    if not counts.any():
        return value
    mask = (1 << counts) - 1
    threshold = parameter(mask >> 1, I32) - (value >> 31)
    return (value >> parameter(counts, I32)) + ((value & parameter(mask, I32)) > threshold).cast(I32)


def rescale(value: Expr, multiplier: Multiplier) -> Expr:
    """An int32 times a multiplier, rounded twice."""
    widened = value << parameter(np.clip(multiplier.exponent, 0, 31), I32)
    product = multiply_high(widened, parameter(multiplier.mantissa, I32), 1 << 30, 31)
    return rounding_shift(product, np.maximum(-multiplier.exponent, 0))


def clamp_to(value: Expr, bounds: tuple[int, int], dtype: np.dtype) -> Expr:
    return minimum(maximum(value, bounds[0]), bounds[1]).cast(dtype)


def requantize(
    value: Expr, multiplier: Multiplier, zero_point: int, bounds: tuple[int, int], dtype: np.dtype
) -> Expr:
    """`rescale`, add the zero point and clamp, in the fewest operations that give the same result."""
    shift = -multiplier.exponent.astype(I64)
    if (
        (multiplier.mantissa < 0).any()
        or shift.min() < 1
        or (abs(zero_point) + 1) << int(shift.max()) > 2**29
    ):
        return clamp_to(rescale(value, multiplier) + zero_point, bounds, dtype)
    output = OutputRange(zero_point, *bounds)
    parameters = (
        parameter(multiplier.mantissa, I32),
        parameter((1 << 30) + ((2 * zero_point + 1) << (shift + 30)), I64),
        parameter(shift if output.signed else shift - 1, I32),  # The product's upper word is one bit lower.
    )
    return Expr(Op.REQUANTIZE, dtype, (value, *parameters), output)


def requantize_once(
    value: Expr, factor: ArrayLike, zero_point: int, bounds: tuple[int, int], dtype: np.dtype
) -> Expr:
    """The same with one rounding, of a product in float64."""
    positive = parameter(np.maximum(factor, 2.0**-64), F64)
    return Expr(Op.REQUANTIZE_ONCE, dtype, (value, positive), OutputRange(zero_point, *bounds))


def tabulated(value: Expr, table: np.ndarray) -> Expr:
    """A function of an 8- or 16-bit integer, given its result for each value from the least up."""
    first = View(Tensor.constant(table), (), ())
    return lookup(first, value.cast(I32) - int(np.iinfo(value.dtype).min))
