"""The arithmetic of convolutions and matrix products, for each combination of types."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from neurun.formulas.fixed_point import clamp_to, requantize_once
from neurun.formulas.floating import clamp, parameter, round_to_integer
from neurun.formulas.integer_math import scaled_wide
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import (
    Expr,
    accumulator,
    fma,
    load,
    maximum,
    minimum,
    rewrite,
    round_even,
    select,
)
from neurun.ir.graph import Node
from neurun.ir.primitives import LONGEST_SUM, Primitive, Reduction, Store, store
from neurun.ir.tensor import F16, F32, F64, I8, I16, I32, I64, U8, U16, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import (
    FLOATS,
    Activation,
    all_per_tensor,
    check_quantization,
    is_quantized,
    quantization_of,
    real,
    require_real,
    require_same_type,
    scale_of,
    zero_of,
)
from neurun.ops.base.formula import bind, contents, perform, requantized, temporary
from neurun.ops.base.operator import NoLoweringError, Operator, require

Arrangement = Callable[[View], View]
LONGEST_BLAS_SUM = 1 << 15
INT32_CODE = 2  # Among the schema's tensor types.


class Operands(NamedTuple):
    source: View  # Its depth is last.
    weights: Tensor
    layout: Arrangement  # Makes the weights (..., depth, channels).
    channel_axis: int  # Of the weights as they are stored.
    bias: Tensor | None
    output: View  # Its channels are last.
    summed: int = 1  # How many axes of the arranged weights, before the channels, are summed.


@dataclass
class Product:
    """After `steps`, sum (source - source_zero) * weights * scales in `dtype`; `result` finishes the sum."""

    steps: list[Primitive]
    source: View
    weights: View
    dtype: np.dtype
    result: Expr
    output: View
    source_zero: int = 0
    scales: View | None = None
    row_zero: Tensor | None = None  # What stands for 0 in each row of a source quantised during the run.

    def stores(self, arrange: Arrangement = lambda view: view) -> tuple[Store, ...]:
        """Stores the result, with the output, and all that broadcasts to it, passed through `arrange`."""

        def rule(expr: Expr) -> Expr:
            return expr.with_view(lambda view: arrange(view.broadcast_to(self.output.shape)))

        return store(arrange(self.output), rewrite([self.result], rule)[0])


class Linear(Operator):
    """A sum of products with weights. A subclass says where the operands lie, and this class how to sum."""

    fused_activation_function = Activation.NONE
    quantized_bias_type = 0
    rounds_once: ClassVar[bool] = False  # LiteRT scales the integer sum in float64, not in fixed point.
    narrow_weights: ClassVar[bool] = False  # Reading the weights costs more than widening them each time.

    def operands(self, node: Node) -> Operands:
        raise NotImplementedError

    def sums(self, node: Node, product: Product, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """In NumPy, and in the shape of `product.output`."""
        raise NotImplementedError

    def contract(self, node: Node, product: Product) -> Iterable[Primitive]:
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
        require(
            _by_channel(weights, channel_axis), f"{weights} must have one scale, or one an output channel"
        )
        require(bias is None or bias.dtype in (I16, I32, I64), f"its bias {bias} must hold integers")
        require(
            all_per_tensor([output]) or output.dtype in (I32, *FLOATS),
            f"{output} must have one scale and zero point",
        )

    def product(self, node: Node) -> Product:
        operands = self.operands(node)
        source = operands.source
        weights = _as_meant(operands.weights, operands.channel_axis, source.dtype)
        operands = operands._replace(weights=weights)
        if source.dtype not in FLOATS:
            return self._integer_product(operands)
        if source.dtype == F32 and is_quantized(weights) and not quantization_of(weights).weights_only:
            quantization = quantization_of(weights)
            symmetric = weights.dtype == I8 and not quantization.zero_points.any()
            if symmetric and _by_channel(weights, operands.channel_axis) and self.quantizes_source():
                return self._hybrid_product(operands)
            blockwise = quantization.block and weights.storage == "int4" and weights.data is not None
            if symmetric and blockwise and self.narrow_weights:
                return self._blockwise_product(operands)
        return self._float_product(operands)

    def reference(self, node: Node, *arrays: Any) -> Any:
        node, values = bind(node, arrays)
        if not node.output.size:
            return np.empty(node.output.shape, node.output.dtype)
        product = self.product(node)
        perform(product.steps, values)
        # Sums of products of 16-bit integers are exact in float64, where BLAS can form them.
        exact = F64 if product.source.dtype.itemsize <= 2 else product.dtype
        *taps, depth = product.weights.shape[-1 - self.operands(node).summed : -1]
        working = (
            float_sum_type(product.dtype, math.prod(taps), depth) if product.dtype.kind == "f" else exact
        )
        source, weights = (
            view.array(contents(view.tensor, values)).astype(working, copy=False)
            for view in (product.source, product.weights)
        )
        if product.scales:
            weights = weights * product.scales.array().repeat(len(weights) // product.scales.shape[0], 0)
        if product.source_zero:
            source = source - product.source_zero
        sums = self.sums(node, product, source, weights)
        if working.kind != product.dtype.kind:
            sums = sums.astype(I64)  # From here, one that is too large wraps as a kernel's does.
        result = evaluate(product.result, values, accumulated=sums)
        return np.ascontiguousarray(result).reshape(node.output.shape)

    def lower(self, node: Node) -> Iterable[Primitive]:
        if not all(each.size for each in self.operands(node)[:2]):
            raise NoLoweringError("an operand is empty")
        product = self.product(node)
        if product.dtype == F64 or (product.dtype.kind != "f" and product.source.dtype.itemsize > 2):
            raise NoLoweringError(f"generated kernels do not multiply matrices of {product.source.dtype}")
        return [*product.steps, *self.contract(node, product)]

    def _float_result(self, operands: Operands, value: Expr) -> Expr:
        if bias := operands.bias:
            value = value + real(bias, load(View.of(bias, [bias.size]))).cast(value.dtype)
        return self.fused_activation_function.store(value, operands.output.tensor)

    def _float_product(self, operands: Operands) -> Product:
        steps: list[Primitive] = []
        source, weights, scales = operands.source, operands.weights, None
        dtype = F64 if source.dtype == F64 else F32
        if source.dtype != dtype:
            source = source._replace(tensor=temporary(source.tensor.shape, real(source.tensor), steps))
        narrow = self.narrow_weights and weights.data is not None and dtype == F32
        if narrow and is_quantized(weights) and (table := _scale_table(weights, operands.channel_axis)):
            weights, scales = _centered(weights, steps), table
        elif weights.dtype != dtype and not (narrow and weights.dtype == F16):
            weights = temporary(weights.shape, real(weights).cast(dtype), steps)
        result = self._float_result(operands, accumulator(dtype))
        arranged = operands.layout(View.of(weights))
        return Product(steps, source, arranged, dtype, result, operands.output, scales=scales)

    def _hybrid_product(self, operands: Operands) -> Product:
        """Each row of the source is quantised to int8 during the run."""
        source, weights = operands.source, operands.layout(View.of(operands.weights))
        step, rows, scale, zero = quantize_rows(source, self.row_rank(operands))
        steps = [step]
        value = accumulator(I32) - load(zero).cast(I32) * _channel_totals(weights, operands.summed, steps)
        factor = load(scale) * parameter(quantization_of(operands.weights).scales, F32)
        result = self._float_result(operands, value.cast(F32) * factor)
        return Product(steps, View.of(rows), weights, I32, result, operands.output, row_zero=zero)

    def _blockwise_product(self, operands: Operands) -> Product:
        """Rows are quantised, and each block's sum is scaled on its own."""
        scales = _scale_table(operands.weights, operands.channel_axis)
        step, rows, scale, zero = quantize_rows(operands.source, operands.summed)
        assert scales
        weights, table = operands.layout(View.of(operands.weights)), scales.array()
        blocks = weights.split(0, (len(table), weights.shape[0] // len(table))).array()
        totals = (blocks.sum(1) * table).sum(0)
        value = (accumulator(F32) - load(zero).cast(F32) * parameter(totals, F32)) * load(scale)
        return Product(
            [step],
            View.of(rows),
            weights,
            F32,
            self._float_result(operands, value),
            operands.output,
            scales=scales,
        )

    def _integer_product(self, operands: Operands) -> Product:
        steps: list[Primitive] = []
        source, output = operands.source, operands.output
        weights = operands.layout(View.of(_centered(operands.weights, steps)))
        if not is_quantized(source.tensor):
            dtype = I64 if I64 in (source.dtype, output.dtype) else I32
            return Product(steps, source, weights, dtype, accumulator(dtype).cast(output.dtype), output)
        zero, valid = zero_of(source.tensor), np.iinfo(source.dtype)
        bytewise = source.dtype.itemsize == operands.weights.dtype.itemsize == 1
        fits = bytewise or _sums_fit(weights, operands.summed, max(zero - valid.min, valid.max - zero))
        dtype = I32 if fits else I64
        return Product(steps, source, weights, dtype, self._integer_result(operands, dtype), output, zero)

    def sums_in_int64(self, operands: Operands) -> bool:
        """Whether LiteRT does, which also changes how it rounds."""
        wide_bias = operands.bias.dtype == I64 if operands.bias else self.quantized_bias_type != INT32_CODE
        return operands.source.dtype.itemsize == 2 and wide_bias

    def cuts_multiplier(self, weights: Tensor) -> bool:
        """Whether LiteRT has a kernel that scales an int64 sum by a 16-bit multiplier."""
        return weights.dtype == I8

    def _integer_result(self, operands: Operands, dtype: np.dtype) -> Expr:
        source, weights, output = operands.source.tensor, operands.weights, operands.output.tensor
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
            steps = round_to_integer(clamp(value.cast(F64) * parameter(factor, F64), -(2**30), 2**30))
        elif wide:
            steps = scaled_wide(value, factor)
        elif self.rounds_once:
            return requantize_once(value, factor, zero_of(output), bounds, output.dtype)
        else:
            return requantized(value, factor, output, bounds)
        return clamp_to(steps + zero_of(output), bounds, output.dtype)


def float_sum_type(dtype: np.dtype, taps: int, depth: int) -> np.dtype:
    """For NumPy, which adds the taps in a row. BLAS sums the depth in blocks, so that may be longer."""
    return F64 if taps > LONGEST_SUM or depth > LONGEST_BLAS_SUM else dtype


def _by_channel(weights: Tensor, channel_axis: int) -> bool:
    quantization = quantization_of(weights)
    return quantization.per_tensor or (not quantization.block and quantization.axis == channel_axis)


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


def _centered(weights: Tensor, steps: list[Primitive]) -> Tensor:
    """The weights less their zero points, in the narrowest signed type that holds them."""
    zero_points = quantization_of(weights).spread(weights.rank)[1] if is_quantized(weights) else np.zeros(1)
    if weights.dtype not in (U8, U16) and not zero_points.any():
        return weights
    dtype = I16 if weights.dtype.itemsize == 1 else I32
    result = temporary(weights.shape, load(weights).cast(dtype) - parameter(zero_points, dtype), steps)
    if result.data is not None and np.array_equal(narrow := result.data.astype(I8), result.data):
        return Tensor.constant(narrow)
    return result


def _scale_table(weights: Tensor, channel_axis: int) -> View | None:
    """(blocks, channels), for weights that are (channels, depth)."""
    quantization = quantization_of(weights)
    if not (quantization.block or _by_channel(weights, channel_axis)):
        return None
    channels = weights.shape[channel_axis]
    table = quantization.scales.reshape(channels if quantization.scales.size > 1 else 1, -1)
    return View.of(Tensor.constant(np.broadcast_to(table.T, (table.shape[1], channels))))


def _sums_fit(weights: View, summed: int, largest_source: int) -> bool:
    """Whether no sum can leave int32, which kernels form much faster than int64."""
    axes = tuple(range(-1 - summed, -1))
    if weights.tensor.data is None:
        largest = math.prod(weights.shape[axis] for axis in axes) << (8 * weights.dtype.itemsize - 1)
    else:
        largest = int(np.abs(weights.array(), dtype=I32).sum(axes, I64).max(initial=0))
    return largest * largest_source < 2**31


def _channel_totals(weights: View, summed: int, steps: list[Primitive]) -> Expr:
    """The int32 sum of each channel's weights: a constant if it can be, or else written by a new step."""
    axes = tuple(range(len(weights.shape) - 1 - summed, len(weights.shape) - 1))
    if weights.tensor.data is not None:
        return parameter(weights.array().sum(axes, I32, keepdims=True), I32)
    totals = Tensor(tuple(1 if axis in axes else extent for axis, extent in enumerate(weights.shape)), I32)
    steps.append(Reduction(weights.shape, store(totals, load(weights).cast(I32).reduce("add")), axes))
    return load(totals)


def quantize_rows(source: View, rank: int) -> tuple[Primitive, Tensor, Tensor, Tensor]:
    """Fits the last `rank` axes of a float source into int8. Gives the step, rows, scales and zero points.

    Whatever `asymmetric_quantize_inputs` says, there is a zero point, as in LiteRT's default kernels: it
    never makes a step larger, and halves it for rows of one sign.
    """
    each_row: Shape = source.shape[:-rank] + (1,) * rank
    rows, scales, zeros = Tensor(source.shape, I8), Tensor(each_row, F32), Tensor(each_row, I8)
    value = load(source)
    low = minimum(value.reduce("min"), 0)
    scale = (maximum(value.reduce("max"), 0) - low) / 255
    gain = select(scale > 1e-36, 1 / scale, 0)
    zero = round_even(minimum(maximum(-128, -128 - low * gain), 127))
    stores, steps = store(scales, scale) + store(zeros, zero.cast(I32).cast(I8)), fma(value, gain, zero)
    stores += store(rows, round_even(minimum(maximum(-128, steps), 127)).cast(I32).cast(I8))
    axes = tuple(range(len(source.shape) - rank, len(source.shape)))
    return Reduction(source.shape, stores, axes), rows, scales, zeros
