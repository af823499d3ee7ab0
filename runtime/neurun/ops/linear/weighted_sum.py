"""How a convolution or a matrix product is summed in primitives, for each combination of types."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neurun.formulas.floating import parameter
from neurun.ir.expr import Expr, accumulator, fma, load, rewrite
from neurun.ir.primitives import Primitive, Reduction, Store, store
from neurun.ir.tensor import F16, F32, F64, I8, I16, I32, I64, U8, U16, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import Activation, is_quantized, quantization_of, real, zero_of
from neurun.ops.base.dynamic_quantization import quantize_rows
from neurun.ops.base.formula import temporary
from neurun.ops.base.weight_sums import weight_sums

Arrangement = Callable[[View], View]


class Operands(NamedTuple):
    source: View  # Its depth is last.
    weights: Tensor
    layout: Arrangement  # Makes the weights (..., depth, channels).
    channel_axis: int  # Of the weights as they are stored.
    bias: Tensor | None
    output: View  # Its channels are last.
    summed: int = 1  # How many axes of the arranged weights, before the channels, are summed.


@dataclass
class WeightedSum:
    """After `prelude`, sum (source - source_zero) * weights * scales in `dtype`; `result` finishes it."""

    prelude: list[Primitive]
    source: View
    weights: View
    dtype: np.dtype
    result: Expr
    output: View
    source_zero: int = 0
    scales: View | None = None
    row_zero: Tensor | None = None  # What stands for 0 in each row of a source quantised during the run.
    weights_offset: int | None = None  # See `Contraction`.

    def stores(self, arrange: Arrangement = lambda view: view) -> tuple[Store, ...]:
        """Stores the result, with the output, and all that broadcasts to it, passed through `arrange`."""

        def rule(expr: Expr) -> Expr:
            return expr.with_view(lambda view: arrange(view.broadcast_to(self.output.shape)))

        return store(arrange(self.output), rewrite([self.result], rule)[0])


def by_channel(weights: Tensor, channel_axis: int) -> bool:
    quantization = quantization_of(weights)
    return quantization.per_tensor or (not quantization.block and quantization.axis == channel_axis)


def _float_result(
    operands: Operands, activation: Activation, value: Expr, factor: Expr | None = None
) -> Expr:
    if bias := operands.bias:
        term = real(bias, load(View.of(bias, [bias.size]))).cast(value.dtype)
        value = value + term if factor is None else fma(value, factor, term)
    elif factor is not None:
        value = value * factor
    return activation.store(value, operands.output.tensor)


def float_sum(operands: Operands, activation: Activation, narrow: bool) -> WeightedSum:
    """`narrow` leaves constant weights in their own type."""
    prelude: list[Primitive] = []
    source, weights, scales = operands.source, operands.weights, None
    dtype = F64 if source.dtype == F64 else F32
    if source.dtype != dtype:
        source = source._replace(tensor=temporary(source.tensor.shape, real(source.tensor), prelude))
    narrow = narrow and weights.data is not None and dtype == F32
    if narrow and is_quantized(weights) and (table := _scale_table(weights, operands.channel_axis)):
        weights, scales = _centered(weights, prelude), table
    elif weights.dtype != dtype and not (narrow and weights.dtype == F16):
        weights = temporary(weights.shape, real(weights).cast(dtype), prelude)
    result = _float_result(operands, activation, accumulator(dtype))
    arranged = operands.layout(View.of(weights))
    return WeightedSum(prelude, source, arranged, dtype, result, operands.output, scales=scales)


def hybrid_sum(operands: Operands, activation: Activation, row_rank: int) -> WeightedSum:
    """Rows are quantised during the run. If the weights have blocks, each one's sum is scaled on its own."""
    weights = operands.layout(View.of(operands.weights))
    quantizing, rows, scale, zero = quantize_rows(operands.source, row_rank)
    prelude, factor, scales = [quantizing], load(scale), None
    if by_channel(operands.weights, operands.channel_axis):
        totals = _channel_totals(weights, operands.summed, prelude)
        factor = factor * parameter(quantization_of(operands.weights).scales, F32)
    else:
        scales = _scale_table(operands.weights, operands.channel_axis)
        assert scales
        blocks = weights.transpose([1, 0]).split(1, (scales.shape[0], weights.shape[0] // scales.shape[0]))
        totals = parameter(weight_sums(blocks, 2, scales), F32)
    value = (accumulator(totals.dtype) - load(zero).cast(totals.dtype) * totals).cast(F32)
    result = _float_result(operands, activation, value, factor)
    return WeightedSum(
        prelude, View.of(rows), weights, totals.dtype, result, operands.output, 0, scales, zero
    )


def integer_sum(operands: Operands, finish: Callable[[Operands, np.dtype], Expr]) -> WeightedSum:
    """`finish` gives the result for an accumulator of some type."""
    prelude: list[Primitive] = []
    source, output = operands.source, operands.output
    weights = operands.layout(View.of(_centered(operands.weights, prelude)))
    if is_quantized(source.tensor):
        zero, valid = zero_of(source.tensor), np.iinfo(source.dtype)
        bytewise = source.dtype.itemsize == operands.weights.dtype.itemsize == 1
        fits = bytewise or _sums_fit(weights, operands.summed, max(zero - valid.min, valid.max - zero))
    else:
        zero, fits = 0, I64 not in (source.dtype, output.dtype)
    dtype = I32 if fits else I64
    result, offset = finish(operands, dtype), _offset_to_bytes(operands.weights)
    return WeightedSum(prelude, source, weights, dtype, result, output, zero, weights_offset=offset)


def _offset_to_bytes(weights: Tensor) -> int | None:
    """For `_centered` weights that are made during the run."""
    if weights.data is not None or weights.dtype not in (I8, U8) or not is_quantized(weights):
        return None
    return zero_of(weights) - 128 * (weights.dtype == U8) if quantization_of(weights).per_tensor else None


def _centered(weights: Tensor, prelude: list[Primitive]) -> Tensor:
    """The weights less their zero points, in the narrowest signed type that holds them."""
    zero_points = quantization_of(weights).spread(weights.rank)[1] if is_quantized(weights) else np.zeros(1)
    if weights.dtype not in (U8, U16) and not zero_points.any():
        return weights
    dtype = I16 if weights.dtype.itemsize == 1 else I32
    result = temporary(weights.shape, load(weights).cast(dtype) - parameter(zero_points, dtype), prelude)
    if result.data is not None and np.array_equal(narrow := result.data.astype(I8), result.data):
        return Tensor.constant(narrow)
    return result


def _scale_table(weights: Tensor, channel_axis: int) -> View | None:
    """(blocks, channels), for weights that are (channels, depth)."""
    quantization = quantization_of(weights)
    if not (quantization.block or by_channel(weights, channel_axis)):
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


def _channel_totals(weights: View, summed: int, prelude: list[Primitive]) -> Expr:
    """The int32 sum of each channel's weights: a constant if it can be, or else written in the prelude."""
    axes = tuple(range(len(weights.shape) - 1 - summed, len(weights.shape) - 1))
    if weights.tensor.data is not None:
        by_column = weights.transpose([*range(axes[0]), axes[-1] + 1, *axes])
        return parameter(np.expand_dims(weight_sums(by_column, summed), axes), I32)
    totals = Tensor(tuple(1 if axis in axes else extent for axis, extent in enumerate(weights.shape)), I32)
    prelude.append(Reduction(weights.shape, store(totals, load(weights).cast(I32).reduce("add")), axes))
    return load(totals)
