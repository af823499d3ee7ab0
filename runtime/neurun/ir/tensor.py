"""Tensors, their element types and their quantisation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

Shape = tuple[int, ...]

BOOL = np.dtype("bool")
I8, I16, I32, I64 = (np.dtype(name) for name in ("int8", "int16", "int32", "int64"))
U8, U16, U32, U64 = (np.dtype(name) for name in ("uint8", "uint16", "uint32", "uint64"))
F16, F32, F64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
C64, C128 = np.dtype("complex64"), np.dtype("complex128")
STRING = np.dtype("object")  # Elements are `bytes`.


@lru_cache(1024)
def _spelled(dtype: np.dtype, *shape: int) -> str:
    """NumPy is slow to spell a type, and every check of an operand words its message."""
    return f"{dtype}{list(shape)}"


class NotConstantError(Exception):
    """A shape or a lowering needs a value that is known only during the run."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(f"{tensor.name!r} is not constant")
        self.tensor = tensor


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (stored - zero_point) * scale.

    Per tensor, the arrays hold one element; per channel, one for each position on `axis`. Per block,
    they have the tensor's shape with the last axis divided by `block`.
    """

    scales: np.ndarray
    zero_points: np.ndarray
    axis: int = 0
    block: int = 0
    weights_only: bool = False  # The floats that these weights multiply are not quantised during the run.

    @staticmethod
    def of(scale: object, zero_point: object = 0, axis: int = 0, block: int = 0) -> Quantization:
        scales = np.atleast_1d(np.asarray(scale, F32))
        return Quantization(scales, np.broadcast_to(np.asarray(zero_point, I64), scales.shape), axis, block)

    @property
    def per_tensor(self) -> bool:
        return self.scales.size == 1

    @property
    def scale(self) -> float:
        return float(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points.flat[0])

    def spread(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The scales and zero points, shaped to broadcast against a tensor of this rank."""
        if self.block:
            return self.scales.repeat(self.block, -1), self.zero_points.repeat(self.block, -1)
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return self.scales.reshape(shape), self.zero_points.reshape(shape)

    def quantize(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Rounds halves away from zero and saturates, as QUANTIZE does. NaN becomes the least value."""
        scales, zero_points = self.spread(values.ndim)
        scaled, limits = (values / scales).astype(F64), np.iinfo(dtype)
        rounded = np.trunc(scaled + np.copysign(0.5, scaled)) + zero_points
        return np.fmin(np.fmax(rounded, limits.min), limits.max).astype(dtype)


@dataclass(eq=False, repr=False, slots=True)
class Tensor:
    """A value in a graph, and a buffer to the primitives. Tensors compare by identity."""

    shape: Shape
    dtype: np.dtype
    name: str = ""
    quantization: Quantization | None = None
    data: np.ndarray | None = None  # A constant's value: C-contiguous and never written.
    variable: bool = False  # Operators update it in place, and it carries from run to run.
    signature: Shape | None = None  # The declared shape, with -1 for each unknown dimension.
    storage: str = ""  # The file's type where it is not `dtype`: "int4", "ggml_q4_0", "resource"...

    @staticmethod
    def constant(data: np.ndarray, name: str = "", quantization: Quantization | None = None) -> Tensor:
        return Tensor(data.shape, data.dtype, name, quantization, np.asarray(data, order="C"))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def value(self) -> np.ndarray:
        if self.data is None:
            raise NotConstantError(self)
        return self.data

    def __repr__(self) -> str:
        return f"{self.name!r} {_spelled(self.dtype, *self.shape)}"


class DynamicTensor(Tensor):
    """Its shape is known only during the run. `shape` keeps what the model stored."""

    __slots__ = ()


ABSENT = Tensor((0,), F32, "absent", data=np.zeros(0, F32))
"""Stands for an optional input that was left out."""
