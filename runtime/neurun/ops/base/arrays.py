"""What the NumPy definitions of operators share. Nothing here uses an expression or a primitive."""

from __future__ import annotations

import math

import numpy as np

from neurun.ir.tensor import F32, Tensor
from neurun.ops.base.common import Activation


def real_values(tensor: Tensor, array: np.ndarray, least: np.dtype = F32) -> np.ndarray:
    """The numbers that a tensor's elements stand for. Floats are widened to at least this type."""
    if tensor.quantization and array.dtype.kind in "iu":
        scales, zero_points = tensor.quantization.spread(array.ndim)
        centered = np.subtract(array, zero_points, dtype=np.promote_types(array.dtype, F32))
        array = np.asarray(centered.astype(F32, copy=False) * scales)
    return (
        array.astype(np.promote_types(array.dtype, least), copy=False) if array.dtype.kind == "f" else array
    )


def as_output(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Results that are not quantised, in a tensor's shape and rounded to its type."""
    result = np.asarray(values, tensor.dtype, order="C").reshape(tensor.shape)
    if tensor.storage != "bfloat16":
        return result
    last_place = np.maximum(np.frexp(result)[1], -125) - 8
    return np.asarray(np.ldexp(np.rint(np.ldexp(result, -last_place)), last_place))


def clamped(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Unlike `np.clip`, it always keeps the sign of a zero."""
    values = values if low == -math.inf else np.where(values < low, low, values)
    return values if high == math.inf else np.where(values > high, high, values)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-values))


def activated(activation: Activation, values: np.ndarray) -> np.ndarray:
    if activation.limits:
        return clamped(values, *activation.limits)
    return np.tanh(values) if activation is Activation.TANH else (values < 0).astype(values.dtype)
