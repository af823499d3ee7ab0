"""Floating-point scalar formulas, and conversions between real and quantised values."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from neurun.ir.expr import Expr, Operand, apply, constant, fma, maximum, minimum, select, tanh
from neurun.ir.operations import Op
from neurun.ir.tensor import F32, F64, I32, Quantization


def parameter(values: ArrayLike, dtype: np.dtype) -> Expr:
    """A constant array that broadcasts, or a scalar if all its elements are equal."""
    array = np.asarray(values).astype(dtype)
    return constant(array.flat[0] if array.size and array.min() == array.max() else array)


def clamp(value: Expr, low: Operand, high: Operand) -> Expr:
    """NaN passes through."""
    return minimum(maximum(value, low), high)


def total(terms: list[Expr]) -> Expr:
    return sum(terms[1:], terms[0])


def logistic(value: Expr) -> Expr:
    return apply(Op.LOGISTIC, value)


def hard_swish(value: Expr) -> Expr:
    return value * clamp(fma(value, 1 / 6, 0.5), 0, 1)


def leaky_relu(value: Expr, slope: Operand) -> Expr:
    return select(value >= 0, value, value * slope)


def elu(value: Expr, alpha: float = 1.0) -> Expr:
    # exp(x) - 1 would lose every digit near zero.
    half = tanh(value * 0.5)
    return select(value < 0, half * (2 * alpha) / (1 - half), value)


def gelu(value: Expr, approximate: bool = False) -> Expr:
    if approximate:
        gain = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 is logistic(2 * x).
        return value * logistic(value * fma(value * value, 0.044715 * gain, gain))
    return apply(Op.GELU, value)


def portable_tanh(value: Expr) -> Expr:
    """Lambert's continued fraction. It uses only exact operations, so every backend gives the same bits."""
    bounded = clamp(value, -9, 9)
    square = bounded * bounded
    tail = square / 29
    for odd in range(27, 1, -2):
        tail = square / (tail + odd)
    return bounded / (tail + 1)


def portable_log(value: Expr) -> Expr:
    """The logarithm of a positive, normal float32, also from exact operations alone."""
    bits = value.bitcast(I32)
    mantissa = ((bits & 0x7FFFFF) | 0x3F800000).bitcast(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = square * (2 / 13)
    for odd in range(11, 1, -2):
        series = (series + 2 / odd) * square
    return ((bits >> 23) - 127).cast(F32) * math.log(2) + (series + 2) * ratio


def round_to_integer(value: Expr) -> Expr:
    """The nearest int32, halves away from zero. It must fit."""
    almost_half = np.nextafter(value.dtype.type(0.5), value.dtype.type(0))
    return select(value < 0, value - almost_half, value + almost_half).cast(I32)


def round_to_bfloat16(value: Expr) -> Expr:
    """The nearest float32 with 8 significant bits, ties to even."""
    bits = value.bitcast(I32)
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) & -0x10000
    return select(value.equals(value), rounded.bitcast(F32), value)


def quantize(value: Expr, quantization: Quantization, dtype: np.dtype, rank: int = 0) -> Expr:
    """Rounds halves away from zero, and saturates. `rank` places parameters that are per channel."""
    scales, zero_points = _spread(quantization, rank)
    scaled = value / parameter(scales, value.dtype)
    if dtype.itemsize > 2:
        scaled = scaled.cast(F64)  # The limits of int32 are not float32 values.
    limits = np.iinfo(dtype)
    low, high = (parameter(limit - zero_points, scaled.dtype) for limit in (limits.min, limits.max))
    # With the limit first, NaN becomes the least value.
    return (round_to_integer(minimum(maximum(low, scaled), high)) + parameter(zero_points, I32)).cast(dtype)


def dequantize(value: Expr, quantization: Quantization, rank: int = 0) -> Expr:
    """The float32 that a stored integer stands for."""
    scales, zero_points = _spread(quantization, rank)
    wide = value.cast(I32) if value.dtype.itemsize < 4 else value
    return (wide - parameter(zero_points, wide.dtype)).cast(F32) * parameter(scales, F32)


def _spread(quantization: Quantization, rank: int) -> tuple[np.ndarray, np.ndarray]:
    if quantization.per_tensor:
        return np.asarray(quantization.scale), np.asarray(quantization.zero_point)
    return quantization.spread(rank)
