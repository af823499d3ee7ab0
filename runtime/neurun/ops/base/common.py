"""Options, type groups and operand checks that many operators share."""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import IntEnum

import numpy as np

from neurun.formulas import floating as formulas
from neurun.ir.expr import Expr, load, maximum, tanh
from neurun.ir.tensor import (
    C64,
    C128,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Quantization,
    Shape,
    Tensor,
)
from neurun.ops.base.operator import OperandError, require

FLOATS = (F32, F16, F64)
QUANTIZED = (I8, U8, I16, U16)
REALS = FLOATS + QUANTIZED
INTEGERS = (*QUANTIZED, I32, I64, U32, U64)
NUMBERS = FLOATS + INTEGERS
COMPLEX = (C64, C128)


class Padding(IntEnum):
    SAME = 0
    VALID = 1


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5

    @property
    def limits(self) -> tuple[float, float] | None:
        """The range that it clamps to; None if it is not a clamp."""
        return [(-math.inf, math.inf), (0, math.inf), (-1, 1), (0, 6), None, None][self]

    def apply(self, value: Expr) -> Expr:
        if self is Activation.NONE:
            return value
        if self.limits is None:
            return tanh(value) if self is Activation.TANH else (value < 0).cast(value.dtype)
        low, high = self.limits
        low = max(low, 0) if value.dtype.kind == "u" else low
        return maximum(value, low) if high == math.inf else formulas.clamp(value, low, high)

    def store(self, value: Expr, output: Tensor) -> Expr:
        """Applies it to a real value, and gives the result in the output's type."""
        if self is Activation.TANH and is_quantized(output):
            return stored(formulas.portable_tanh(value), output)
        return stored(self.apply(value), output)

    def bounds(self, output: Tensor) -> tuple[int, int]:
        """A clamp's limits, as values of a quantised tensor."""
        if self.limits is None:
            raise OperandError(f"it cannot fuse {self.name} with a quantised output")
        return stored_bounds(self.limits, output)


def stored_bounds(limits: tuple[float, float], output: Tensor) -> tuple[int, int]:
    quantization, valid = quantization_of(output), np.iinfo(output.dtype)
    with np.errstate(over="ignore"):
        unrounded = (np.array(limits, F32) / F32.type(quantization.scale)).astype(F64)
    rounded = np.trunc(unrounded + np.copysign(0.5, unrounded)) + quantization.zero_point
    low, high = rounded.clip(valid.min, valid.max)
    return int(low), int(high)


def is_quantized(tensor: Tensor) -> bool:
    """Older converters leave parameters on floats and indices, and a scale of 0 on plain integers."""
    quantization = tensor.quantization
    return tensor.dtype in QUANTIZED and quantization is not None and bool(quantization.scales.any())


def all_per_tensor(tensors: Iterable[Tensor]) -> bool:
    return all(is_quantized(tensor) and quantization_of(tensor).per_tensor for tensor in tensors)


def quantization_of(tensor: Tensor) -> Quantization:
    if tensor.quantization is None:
        raise OperandError(f"{tensor} has no scale and zero point")
    return tensor.quantization


def scale_of(tensor: Tensor) -> float:
    return quantization_of(tensor).scale


def zero_of(tensor: Tensor) -> int:
    return quantization_of(tensor).zero_point


def same_scale(first: Tensor, second: Tensor) -> bool:
    """Whether a stored value means the same in both tensors, so that it can be copied."""
    if not (is_quantized(first) and is_quantized(second)):
        return first.dtype == second.dtype
    return (
        first.dtype == second.dtype
        and all_per_tensor([first, second])
        and zero_of(first) == zero_of(second)
        and math.isclose(scale_of(first), scale_of(second), rel_tol=1e-4)
    )


def real(tensor: Tensor, value: Expr | None = None) -> Expr:
    """A tensor's element (or `value`, read from it) as the number that it stands for, in a working type."""
    value = load(tensor) if value is None else value
    if is_quantized(tensor):
        return formulas.dequantize(value, quantization_of(tensor), tensor.rank)
    return value.cast(F32) if value.dtype == F16 else value


def stored(value: Expr, tensor: Tensor) -> Expr:
    """The inverse of `real`."""
    if is_quantized(tensor) and value.dtype.kind == "f":
        return formulas.quantize(value, quantization_of(tensor), tensor.dtype, tensor.rank)
    return narrowed(value.cast(tensor.dtype), tensor)


def narrowed(value: Expr, tensor: Tensor) -> Expr:
    """Leaves only values of the file's type, where that is narrower than the one that holds it."""
    if tensor.storage == "bfloat16":
        return formulas.round_to_bfloat16(value)
    limits = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1)}.get(tensor.storage)
    return formulas.clamp(value, *limits) if limits else value


def centered(tensor: Tensor, value: Expr | None = None) -> Expr:
    """A quantised tensor's element (or `value`, read from it) less its zero point, as an int32."""
    return (load(tensor) if value is None else value).cast(I32) - zero_of(tensor)


def check_quantization(*tensors: Tensor, dtypes: tuple[np.dtype, ...] = QUANTIZED) -> None:
    """The parameters of those that are quantised must be usable, and fit the tensor's present shape."""
    for tensor in (each for each in tensors if each.quantization and each.dtype in dtypes):
        quantization, valid = quantization_of(tensor), np.iinfo(tensor.dtype)
        scales, zero_points = quantization.scales, quantization.zero_points
        require(np.isfinite(scales).all() and scales.min() >= 0, f"{tensor} has a negative or infinite scale")
        require(
            valid.min <= zero_points.min() and zero_points.max() <= valid.max,
            f"{tensor} has a zero point outside its type",
        )
        if quantization.block:
            fits = tensor.shape == (*scales.shape[:-1], scales.shape[-1] * quantization.block)
        else:
            axis = quantization.axis
            fits = scales.size == 1 or (axis >= 0 and tensor.shape[axis : axis + 1] == (scales.size,))
        require(fits, f"{tensor} has {scales.size} scales, which do not fit its shape")


def require_real(*tensors: Tensor) -> None:
    for tensor in tensors:
        require(
            tensor.dtype in FLOATS or is_quantized(tensor),
            f"{tensor} must hold floats, or integers with a scale and zero point",
        )


def require_same_type(first: Tensor, *others: Tensor) -> None:
    for other in others:
        require(other.dtype == first.dtype, f"{first} and {other} must have one type")


def require_rank(tensor: Tensor, *ranks: int) -> None:
    require(tensor.rank in ranks, f"{tensor} must have rank {' or '.join(map(str, ranks))}")


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return int(axis) % rank


def integers(tensor: Tensor) -> list[int]:
    """The values of an operand that holds axes or sizes."""
    require(tensor.dtype.kind in "iu", f"{tensor} must hold integers")
    return tensor.value.reshape(-1).tolist()


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(column) > 1 for column in columns):
        raise OperandError(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(max(column, default=1) for column in columns)
