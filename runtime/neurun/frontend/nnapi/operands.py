"""NNAPI's operand types and small codes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from neurun.errors import ModelError
from neurun.ir.tensor import BOOL, F16, F32, I8, I16, I32, U8, U16, U32, Quantization, Shape


class OperandType(IntEnum):
    FLOAT32 = 0
    INT32 = 1
    UINT32 = 2
    TENSOR_FLOAT32 = 3
    TENSOR_INT32 = 4
    TENSOR_QUANT8_ASYMM = 5
    BOOL = 6
    TENSOR_QUANT16_SYMM = 7
    TENSOR_FLOAT16 = 8
    TENSOR_BOOL8 = 9
    FLOAT16 = 10
    TENSOR_QUANT8_SYMM_PER_CHANNEL = 11
    TENSOR_QUANT16_ASYMM = 12
    TENSOR_QUANT8_SYMM = 13
    TENSOR_QUANT8_ASYMM_SIGNED = 14

    @property
    def dtype(self) -> np.dtype:
        return (F32, I32, U32, F32, I32, U8, BOOL, I16, F16, BOOL, F16, I8, U16, I8, I8)[self]

    @property
    def is_tensor(self) -> bool:
        return self.name.startswith("TENSOR_")


class FuseCode(IntEnum):
    NONE = 0
    RELU = 1
    RELU1 = 2
    RELU6 = 3


class PaddingCode(IntEnum):
    SAME = 1
    VALID = 2


@dataclass(eq=False)
class Operand:
    index: int
    type: OperandType
    dimensions: Shape  # 0 is an unknown extent; a tensor with none has an unknown rank.
    quantization: Quantization | None = None
    value: np.ndarray | None = None
    omitted: bool = False

    def __str__(self) -> str:
        return f"operand {self.index} ({self.type.name})"

    @property
    def shaped(self) -> bool:
        return not self.type.is_tensor or (bool(self.dimensions) and all(self.dimensions))

    def set_scale(self, scale: float, zero_point: int) -> None:
        if "QUANT" not in self.type.name or self.type == OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL:
            return
        limits = np.iinfo(self.type.dtype)
        low, high = (limits.min, limits.max) if "ASYMM" in self.type.name else (0, 0)
        if not (0 < scale < math.inf and low <= zero_point <= high):
            wanted = f"a positive scale and a zero point from {low} to {high}"
            raise ModelError(f"{self} needs {wanted}, not {scale} and {zero_point}")
        self.quantization = Quantization.of(scale, zero_point)

    def set_value(self, value: ArrayLike) -> None:
        dtype = self.type.dtype
        raw = isinstance(value, bytes | bytearray | memoryview)
        try:
            given = np.frombuffer(value, dtype) if raw else np.asarray(value)  # type: ignore[arg-type]
            with np.errstate(all="ignore"):
                array = given.astype(dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise ModelError(f"{self} cannot take this value: {error}") from None
        if dtype.kind != "f" and not np.array_equal(array, given):
            raise ModelError(f"{self} cannot hold this value exactly", f"give it as {dtype}")
        if array.size != math.prod(self.dimensions):
            wanted = f"dimensions {list(self.dimensions)}"
            raise ModelError(f"{self} has {wanted}, but its value has {array.size} elements")
        self.value = array.reshape(self.dimensions)
