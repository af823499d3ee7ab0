"""The base of convolutions and matrix products: their types, their definition and their integer rules."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from neurun.formulas.fixed_point import clamp_to, requantize_once
from neurun.formulas.floating import clamp, parameter, round_to_integer
from neurun.formulas.integer_math import scaled_wide
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, accumulator, load
from neurun.ir.graph import Node
from neurun.ir.interpreter import Values
from neurun.ir.primitives import LONGEST_SUM, Primitive
from neurun.ir.tensor import F32, F64, I8, I16, I32, I64, U8, U16, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import activated, as_output, real_values
from neurun.ops.base.common import (
    FLOATS,
    Activation,
    all_per_tensor,
    check_quantization,
    is_quantized,
    quantization_of,
    require_real,
    require_same_type,
    scale_of,
    zero_of,
)
from neurun.ops.base.dynamic_quantization import quantized_rows
from neurun.ops.base.formula import bind, contents, requantized
from neurun.ops.base.operator import NoLoweringError, Operator, require
from neurun.ops.linear.weighted_sum import (
    Operands,
    WeightedSum,
    by_channel,
    float_sum,
    hybrid_sum,
    integer_sum,
)

LONGEST_BLAS_SUM = 1 << 15
INT32_CODE = 2  # Among the schema's tensor types.


class Linear(Operator):
    """A sum of products with weights. A subclass says where the operands lie, and this class how to sum."""

    fused_activation_function = Activation.NONE
    quantized_bias_type = 0
    rounds_once: ClassVar[bool] = False  # LiteRT scales the integer sum in float64, not in fixed point.
    narrow_weights: ClassVar[bool] = False  # Reading the weights costs more than widening them each time.

    def operands(self, node: Node) -> Operands:
        raise NotImplementedError

    def sums(self, node: Node, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """In NumPy, and with the channels last."""
        raise NotImplementedError

    def contract(self, node: Node, product: WeightedSum) -> Iterable[Primitive]:
        raise NotImplementedError

    def quantizes_source(self) -> bool:
        """Whether a float source that meets int8 weights is quantised during the run."""
        return False

    def row_rank(self, operands: Operands) -> int:
        """How many of the last axes of such a source share a scale. All the terms of a sum must."""
        return operands.summed

    def check_types(
        self, source: Tensor, weights: Tensor, channel_axis: int, bias: Tensor | None, output: Tensor
    ) -> None:
        weights = _as_meant(weights, channel_axis, source.dtype)
        check_quantization(source, weights, output)
        channels = weights.shape[channel_axis]
        require(bias is None or bias.size == channels, f"its bias {bias} must have {channels} elements")
        if source.dtype.kind in "iu" and not is_quantized(source):
            require_same_type(source, weights)
            bare = bias is None and self.fused_activation_function is Activation.NONE
            require(bare and output.dtype.kind in "iu", f"{source} has no scale and zero point")
            return
        require_real(source, weights)
        if source.dtype in FLOATS:
            require_same_type(source, output)
            if bias:
                check_quantization(bias)
                require_real(bias)
            return
        require(is_quantized(weights), f"{weights} must be quantised, as {source} is")
        require(all_per_tensor([source]), f"{source} must have one scale")
        require(by_channel(weights, channel_axis), f"{weights} must have one scale, or one an output channel")
        require(bias is None or bias.dtype in (I16, I32, I64), f"its bias {bias} must hold integers")
        require(
            all_per_tensor([output]) or output.dtype in (I32, *FLOATS),
            f"{output} must have one scale and zero point",
        )

    def _operands_as_meant(self, node: Node) -> Operands:
        operands = self.operands(node)
        return operands._replace(
            weights=_as_meant(operands.weights, operands.channel_axis, operands.source.dtype)
        )

    def _is_hybrid(self, operands: Operands) -> bool:
        weights = operands.weights
        if operands.source.dtype != F32 or weights.dtype != I8 or not is_quantized(weights):
            return False
        quantization = quantization_of(weights)
        if quantization.weights_only or quantization.zero_points.any():
            return False
        if by_channel(weights, operands.channel_axis):
            return self.quantizes_source()
        blockwise = bool(quantization.block) and weights.storage == "int4" and weights.data is not None
        return blockwise and self.narrow_weights

    def reference(self, node: Node, *arrays: Any) -> Any:
        node, values = bind(node, arrays)
        if not node.output.size:
            return np.empty(node.output.shape, node.output.dtype)
        operands = self._operands_as_meant(node)
        source, weights = (contents(each, values) for each in (operands.source.tensor, operands.weights))
        if source.dtype.kind != "f":
            return self._integer_reference(node, operands, source, weights, values)
        source, factor = operands.source.array(real_values(operands.source.tensor, source)), None
        *taps, depth = operands.layout(View.of(operands.weights)).shape[-1 - operands.summed : -1]
        # NumPy adds the taps in a row. BLAS sums the depth in blocks, so that may be longer.
        working = F64 if math.prod(taps) > LONGEST_SUM or depth > LONGEST_BLAS_SUM else source.dtype
        if self._is_hybrid(operands):
            source, factor = quantized_rows(source, self.row_rank(operands))
        if factor is not None and by_channel(operands.weights, operands.channel_axis):
            working, factor = F64, factor * quantization_of(operands.weights).scales.ravel()  # Exact sums.
        else:
            weights = real_values(operands.weights, weights)
        result = self._sums_in(working, node, operands, source, weights)
        if factor is not None:
            result = result.astype(F32) * factor
        if bias := operands.bias:
            result += real_values(bias, contents(bias, values)).ravel()
        return as_output(activated(self.fused_activation_function, result), node.output)

    def _integer_reference(
        self, node: Node, operands: Operands, source: np.ndarray, weights: np.ndarray, values: Values
    ) -> np.ndarray:
        # Sums of products of 16-bit integers are exact in float64, where BLAS can form them.
        working = F64 if source.dtype.itemsize <= 2 else I64
        if is_quantized(operands.source.tensor):
            source = np.subtract(source, zero_of(operands.source.tensor), dtype=working)
        if is_quantized(operands.weights) and quantization_of(operands.weights).zero_points.any():
            weights = weights - quantization_of(operands.weights).spread(weights.ndim)[1]
        sums = self._sums_in(working, node, operands, operands.source.array(source), weights)
        result = evaluate(self._integer_result(operands, I64), values, accumulated=sums.astype(I64))
        return np.ascontiguousarray(result).reshape(node.output.shape)

    def _sums_in(
        self, dtype: np.dtype, node: Node, operands: Operands, source: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        arranged = operands.layout(View.of(operands.weights)).array(weights)
        return self.sums(node, source.astype(dtype, copy=False), arranged.astype(dtype, copy=False))

    def product(self, node: Node) -> WeightedSum:
        operands, activation = self._operands_as_meant(node), self.fused_activation_function
        if operands.source.dtype not in FLOATS:
            return integer_sum(operands, self._integer_result)
        if self._is_hybrid(operands):
            return hybrid_sum(operands, activation, self.row_rank(operands))
        return float_sum(operands, activation, self.narrow_weights)

    def lower(self, node: Node) -> Iterable[Primitive]:
        if not all(each.size for each in self.operands(node)[:2]):
            raise NoLoweringError("an operand is empty")
        product = self.product(node)
        if product.dtype == F64 or (product.dtype.kind != "f" and product.source.dtype.itemsize > 2):
            raise NoLoweringError(f"generated kernels do not multiply matrices of {product.source.dtype}")
        return [*product.prelude, *self.contract(node, product)]

    def sums_in_int64(self, operands: Operands) -> bool:
        """Whether LiteRT does, which also changes how it rounds."""
        wide_bias = operands.bias.dtype == I64 if operands.bias else self.quantized_bias_type != INT32_CODE
        return operands.source.dtype.itemsize == 2 and wide_bias

    def cuts_multiplier(self, weights: Tensor) -> bool:
        """Whether LiteRT has a kernel that scales an int64 sum by a 16-bit multiplier."""
        return weights.dtype == I8

    def _integer_result(self, operands: Operands, dtype: np.dtype) -> Expr:
        source, weights, output = operands.source.tensor, operands.weights, operands.output.tensor
        if not is_quantized(source):
            return accumulator(dtype).cast(output.dtype)
        wide = self.sums_in_int64(operands) or weights.dtype.itemsize == 2
        value = accumulator(dtype).cast(I64 if wide else I32)
        if bias := operands.bias:
            value = value + load(View.of(bias, [bias.size])).cast(value.dtype)
        if output.dtype == I32:
            return value.cast(I32)
        activation = self.fused_activation_function
        scales = quantization_of(weights).scales.astype(F64) * scale_of(source)
        if not is_quantized(output) or not activation.limits:
            return activation.store(value.cast(F32) * parameter(scales, F32), output)
        factor, bounds = scales / scale_of(output), activation.bounds(output)
        if wide and (source.dtype == U16 or not self.cuts_multiplier(weights)):
            quantized = round_to_integer(clamp(value.cast(F64) * parameter(factor, F64), -(2**30), 2**30))
        elif wide:
            quantized = scaled_wide(value, factor)
        elif self.rounds_once:
            return requantize_once(value, factor, zero_of(output), bounds, output.dtype)
        else:
            return requantized(value, factor, output, bounds)
        return clamp_to(quantized + zero_of(output), bounds, output.dtype)


def _as_meant(weights: Tensor, channel_axis: int, source: np.dtype) -> Tensor:
    """Corrects the labels that some converters get wrong, and that LiteRT never reads."""
    if weights.data is None or not is_quantized(weights) or (quantization := quantization_of(weights)).block:
        return weights
    if quantization.scales.size == weights.shape[channel_axis] > 1:
        zero_points = quantization.zero_points * (weights.dtype != I8)
        quantization = replace(quantization, axis=channel_axis, zero_points=zero_points)
    signed = source == F32 and weights.dtype == U8 and not (weights.storage or quantization.zero_points.any())
    data = weights.data.view(I8) if signed else weights.data
    return replace(weights, dtype=data.dtype, data=data, quantization=quantization)
