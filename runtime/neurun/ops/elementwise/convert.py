"""Changing the type of elements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neurun.formulas.floating import clamp, dequantize, quantize, round_to_integer
from neurun.formulas.tables import round_half_away
from neurun.ir.expr import Expr, load, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import BOOL, F16, F32, I32, Shape, Tensor
from neurun.ops.base.arrays import as_output
from neurun.ops.base.common import (
    COMPLEX,
    FLOATS,
    NUMBERS,
    QUANTIZED,
    centered,
    check_quantization,
    narrowed,
    quantization_of,
    real,
    scale_of,
    stored,
)
from neurun.ops.base.formula import Formula, requantized
from neurun.ops.base.operator import option, require

_STORED = (*QUANTIZED, I32)


def cast(value: Expr, dtype: np.dtype) -> Expr:
    """As in C, except that a float saturates, and NaN becomes 0, where C leaves the result open."""
    if dtype == BOOL and value.dtype != BOOL:
        return ~value.equals(0)
    if value.dtype.kind != "f" or dtype.kind not in "iu":
        return value.cast(dtype)
    value, valid = value.cast(F32) if value.dtype == F16 else value, np.iinfo(dtype)
    past = float(valid.max + 1)
    inside = clamp(select(value.equals(value), value, 0), valid.min, np.nextafter(value.dtype.type(past), 0))
    return select(value >= past, valid.max, inside.cast(dtype))


class Cast(
    Formula, name="CAST", code=53, tag=37, family="ElementwiseUnary", types=(*NUMBERS, BOOL, *COMPLEX)
):
    """The tensors' types decide; scales are ignored."""

    keeps_order = True

    def infer(self, node: Node) -> list[Shape]:
        require(node.output.dtype in self.types, f"it cannot give {node.output}")
        return [node.inputs[0].shape]

    def lower(self, node: Node) -> Iterable[Primitive]:
        return [assign(node.output, narrowed(cast(load(node.inputs[0]), node.output.dtype), node.output))]

    def reference(self, node: Node, values: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        if values.dtype in COMPLEX and node.output.dtype not in COMPLEX:
            values = values.real
            node = Node(self, [Tensor(values.shape, values.dtype)], node.outputs, node.index)
        return as_output(values, node.output) if self.on_floats(node) else super().reference(node, values)


def _check_stored(tensor: Tensor) -> None:
    require(tensor.dtype in _STORED, f"{tensor} must hold 8-, 16- or 32-bit integers")
    require(tensor.quantization, f"{tensor} has no scale and zero point")
    check_quantization(tensor, dtypes=_STORED)


class Quantize(Formula, name="QUANTIZE", code=114, tag=89, family="ElementwiseUnary", types=FLOATS + _STORED):
    def infer(self, node: Node) -> list[Shape]:
        (source,) = node.inputs
        require(quantization_of(node.output).scales.all(), f"{node.output} has a scale of 0")
        _check_stored(replace(node.output, shape=source.shape))
        if source.dtype not in FLOATS:
            _check_stored(source)
        return [source.shape]

    def lower(self, node: Node) -> Iterable[Primitive]:
        (source,), output = node.inputs, node.output
        target = quantization_of(output)
        if source.dtype in FLOATS:
            value = real(source)
        elif target.per_tensor and quantization_of(source).per_tensor:
            factor = scale_of(source) / target.scale
            return [assign(output, requantized(centered(source), factor, output))]
        else:
            value = dequantize(load(source), quantization_of(source), source.rank)
        return [assign(output, narrowed(quantize(value, target, output.dtype, output.rank), output))]


class Dequantize(Formula, name="DEQUANTIZE", code=6, tag=38, family="ElementwiseUnary", types=Quantize.types):
    precision = F32
    keys = ("ConvertFp16ToFp32",)

    def infer(self, node: Node) -> list[Shape]:
        (source,) = node.inputs
        require(node.output.dtype in FLOATS, f"{node.output} must hold floats")
        if source.dtype not in FLOATS:
            _check_stored(source)
        return [source.shape]

    def definition(self, node: Node, values: np.ndarray) -> np.ndarray:
        return values

    def lower(self, node: Node) -> Iterable[Primitive]:
        (source,) = node.inputs
        value = load(source)
        if source.dtype not in FLOATS:
            value = dequantize(value, quantization_of(source), source.rank)
        return [assign(node.output, stored(value, node.output))]


class FakeQuant(Formula, name="FAKE_QUANT", code=80, tag=58, types=(F32,), precision=F32):
    min: float = option(0, "float32", default=0.0)
    max: float = option(1, "float32", default=0.0)
    num_bits: int = option(2, "int32", default=0)
    narrow_range: bool = option(3, "bool", default=False)

    def infer(self, node: Node) -> list[Shape]:
        require(node.output.dtype == F32, f"{node.output} must be float32")
        require(2 <= self.num_bits <= 16, f"num_bits is {self.num_bits}, not 2 to 16")
        require(0 < self.max - self.min < np.inf, f"its range {self.min} to {self.max} is empty or infinite")
        return [node.inputs[0].shape]

    def nudged(self) -> tuple[Any, Any, Any]:
        """The ends of the range, moved so that zero falls on a step, and the scale."""
        ends: Any = np.array([self.narrow_range, 2**self.num_bits - 1], F32)
        scale = (F32.type(self.max) - F32.type(self.min)) / (ends[1] - ends[0])
        zero = round_half_away(np.clip(ends[0] - F32.type(self.min) / scale, *ends))
        low, high = (ends - zero) * scale
        return low, high, scale

    def definition(self, node: Node, values: np.ndarray) -> np.ndarray:
        low, high, scale = self.nudged()
        return round_half_away((np.nan_to_num(values).clip(low, high) - low) * (1 / scale)) * scale + low

    def lower(self, node: Node) -> Iterable[Primitive]:
        low, high, scale = self.nudged()
        value = load(node.inputs[0])
        quantized = round_to_integer(
            (clamp(select(value.equals(value), value, 0), low, high) - low) * (1 / scale)
        )
        return [assign(node.output, quantized.cast(F32) * scale + low)]
