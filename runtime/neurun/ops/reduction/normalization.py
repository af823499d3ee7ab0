"""Normalisations. Variances are taken around the mean, so a large mean costs no digits."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neurun.formulas.fixed_point import clamp_to
from neurun.formulas.floating import dequantize
from neurun.formulas.integer_math import inverse_sqrt, rescale_by
from neurun.ir.expr import Expr, load, maximum, power, scalar, sqrt
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, Reduction, assign, store
from neurun.ir.tensor import F32, I64, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import activated
from neurun.ops.base.common import (
    FLOATS,
    REALS,
    Activation,
    all_per_tensor,
    centered,
    check_quantization,
    is_quantized,
    real,
    require_rank,
    require_real,
    scale_of,
    stored,
    zero_of,
)
from neurun.ops.base.formula import Formula, check_operands, temporary
from neurun.ops.base.operator import option, require
from neurun.ops.movement.padding import pad
from neurun.ops.reduction.reduce import reduction


class Normalization(Formula, types=REALS):
    """Inputs after the first hold a value for each channel, or one for all."""

    def channel_axis(self, source: Tensor) -> int:
        return source.rank - 1

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require(source.rank, f"{source} must have an axis")
        require_real(source, node.output)
        check_operands([source], node.output)
        channels = source.shape[self.channel_axis(source)]
        for each in self.per_channel(node):
            check_quantization(each, dtypes=(each.dtype,))
            require(each.dtype in FLOATS or each.quantization, f"{each} has no scale and zero point")
            require(each.size in (1, channels), f"{each} must have {channels} elements, or one")
        return [source.shape]

    def per_channel(self, node: Node) -> list[Tensor]:
        return node.inputs[1:]

    def by_channel(self, node: Node, *vectors: np.ndarray) -> list[np.ndarray]:
        ones = (1,) * (node.output.rank - 1 - self.channel_axis(node.output))
        return [each.reshape(-1, *ones) for each in vectors]

    def coefficients(self, node: Node, prelude: list[Primitive]) -> list[Expr]:
        """The real values of `per_channel`, placed to broadcast against the source."""
        source = node.inputs[0]
        ones = (1,) * (source.rank - 1 - self.channel_axis(source))
        result = []
        for each in self.per_channel(node):
            if each.quantization and each.dtype not in FLOATS:
                each = temporary(each.shape, dequantize(load(each), each.quantization, each.rank), prelude)
            result.append(load(View.of(each, (each.size, *ones))).cast(real(source).dtype))
        return result


def _mean_square(source: Tensor, count: int) -> Expr:
    """A quantised source is summed in integers, where the order cannot matter."""
    if is_quantized(source):
        quantized = centered(source).cast(I64)
        return (quantized * quantized).reduce("add").cast(F32) * (scale_of(source) / count) * scale_of(source)
    value = real(source)
    return (value * value).reduce("add") / count


def _moments(source: Tensor, axes: tuple[int, ...]) -> tuple[Expr, Expr]:
    """The mean and the biased variance."""
    count = max(math.prod(source.shape[axis] for axis in axes), 1)
    if not is_quantized(source):
        value = real(source)
        mean = value.reduce("add") / count
        deviation = value - mean
        return mean, (deviation * deviation).reduce("add") / count
    quantized, scale = centered(source).cast(I64), scale_of(source)
    whole = quantized.reduce("add") / count
    deviation = quantized - whole
    rest, square = (each.reduce("add").cast(F32) / count for each in (deviation, deviation * deviation))
    return (whole.cast(F32) + rest) * scale, maximum(square - rest * rest, 0) * scale**2


def _standardized(value: Expr, mean: Expr, variance: Expr, epsilon: float, gain: Expr, offset: Expr) -> Expr:
    return (value - mean) * (gain / sqrt(variance + epsilon)) + offset


class InstanceNorm(Normalization, name="INSTANCE_NORM", code=-2, tag=254, inputs=3, planar=True):
    epsilon: float = option(0, "float32", default=0.0)
    fused_activation_function: Activation = option(1, Activation, default=Activation.NONE)

    def channel_axis(self, source: Tensor) -> int:
        """Circle's rank-3 form is (batch, channels, length)."""
        return 1 if source.rank == 3 else source.rank - 1

    def infer(self, node: Node) -> list[Shape]:
        require_rank(node.inputs[0], 3, 4, 5)
        return super().infer(node)

    def definition(self, node: Node, values: np.ndarray, *vectors: np.ndarray) -> np.ndarray:
        gain, offset = self.by_channel(node, *vectors)
        axes = (2,) if values.ndim == 3 else tuple(range(1, values.ndim - 1))
        deviation = np.sqrt(values.var(axes, keepdims=True) + (self.epsilon or 1e-5))
        standard = (values - values.mean(axes, keepdims=True)) / deviation
        return activated(self.fused_activation_function, standard * gain + offset)

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, prelude = node.inputs[0], list[Primitive]()
        axes = tuple(axis for axis in range(1, source.rank) if axis != self.channel_axis(source))
        gain, offset = self.coefficients(node, prelude)
        value = _standardized(real(source), *_moments(source, axes), self.epsilon or 1e-5, gain, offset)
        result = self.fused_activation_function.store(value, node.output)
        return [*prelude, Reduction(source.shape, store(node.output, result), axes)]


class RmsNorm(Normalization, name="RMS_NORM", code=-6, tag=250, inputs=2):
    epsilon: float = option(0, "float32", default=0.0)

    def definition(self, node: Node, values: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return values / np.sqrt((values**2).mean(-1, keepdims=True) + (self.epsilon or 1e-6)) * gain.ravel()

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, prelude = node.inputs[0], list[Primitive]()
        (gain,) = self.coefficients(node, prelude)
        inverse = 1 / sqrt(_mean_square(source, source.shape[-1]) + (self.epsilon or 1e-6))
        result = stored(real(source) * inverse * gain, node.output)
        return [*prelude, Reduction(source.shape, store(node.output, result), (source.rank - 1,))]


class FusedBatchNorm(Normalization, name="FusedBatchNormV3", inputs=5, types=FLOATS):
    """In training it uses the batch's own mean and variance, and ignores the last two inputs."""

    is_training: bool = option(None, "bool", default=False)
    epsilon: float = option(None, "float32", default=1e-4)
    data_format: str = option(None, "str", default="NHWC")

    def channel_axis(self, source: Tensor) -> int:
        return 1 if self.data_format.startswith("NC") else source.rank - 1

    def per_channel(self, node: Node) -> list[Tensor]:
        return node.inputs[1 : 3 if self.is_training else 5]

    def infer(self, node: Node) -> list[Shape]:
        require(
            self.data_format in ("NHWC", "NCHW", "NDHWC", "NCDHW"),
            f"its layout {self.data_format!r} is unknown",
        )
        require(node.inputs[0].rank >= 2, f"{node.inputs[0]} must have rank 2 or more")
        return super().infer(node)

    def definition(self, node: Node, values: np.ndarray, *vectors: np.ndarray) -> np.ndarray:
        gain, offset, mean, variance = self.by_channel(node, *vectors)
        if self.is_training:
            axes = tuple(axis for axis in range(values.ndim) if axis != self.channel_axis(node.output))
            mean, variance = values.mean(axes, keepdims=True), values.var(axes, keepdims=True)
        return (values - mean) / np.sqrt(variance + self.epsilon) * gain + offset

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, prelude = node.inputs[0], list[Primitive]()
        axes = tuple(axis for axis in range(source.rank) if axis != self.channel_axis(source))
        gain, offset, *given = self.coefficients(node, prelude)
        mean, variance = given or _moments(source, axes)
        result = stored(_standardized(real(source), mean, variance, self.epsilon, gain, offset), node.output)
        last = (
            assign(node.output, result)
            if given
            else Reduction(source.shape, store(node.output, result), axes)
        )
        return [*prelude, last]


class L2Normalization(Normalization, name="L2_NORMALIZATION", code=11, tag=12, scale_rule="own"):
    fused_activation_function: Activation = option(0, Activation, default=Activation.NONE)

    def definition(self, node: Node, values: np.ndarray) -> np.ndarray:
        lengths = np.linalg.norm(values, axis=-1, keepdims=True)
        return activated(self.fused_activation_function, values / np.maximum(lengths, 1e-6))

    def lower(self, node: Node) -> Iterable[Primitive]:
        (source,), output, activation = node.inputs, node.output, self.fused_activation_function
        bytewise = all_per_tensor([source, output]) and source.dtype.itemsize == output.dtype.itemsize == 1
        if bytewise and scale_of(output) == 1 / 128 and source.shape[-1] < 2**15 and activation.limits:
            quantized = centered(source)
            mantissa, exponent = inverse_sqrt((quantized * quantized).reduce("add"))
            if source.dtype.kind == "u":
                value = rescale_by(quantized << 7, mantissa, exponent)
            else:
                value = rescale_by(quantized, mantissa, exponent + 7)
            result = clamp_to(value + zero_of(output), activation.bounds(output), output.dtype)
        else:
            result = activation.store(real(source) / maximum(sqrt(_mean_square(source, 1)), 1e-6), output)
        return [Reduction(source.shape, store(output, result), (source.rank - 1,))]


class LocalResponseNormalization(
    Normalization, name="LOCAL_RESPONSE_NORMALIZATION", code=13, tag=13, types=FLOATS
):
    """The window holds `radius` channels on each side."""

    radius: int = option(0, "int32", default=0)
    bias: float = option(1, "float32", default=0.0)
    alpha: float = option(2, "float32", default=0.0)
    beta: float = option(3, "float32", default=0.0)

    def infer(self, node: Node) -> list[Shape]:
        require(self.radius >= 0, f"its radius {self.radius} is negative")
        return super().infer(node)

    def definition(self, node: Node, values: np.ndarray) -> np.ndarray:
        radius = min(self.radius, values.shape[-1])
        squares = np.pad(values**2, [*[(0, 0)] * (values.ndim - 1), (radius, radius)])
        sums = sliding_window_view(squares, 2 * radius + 1, -1).sum(-1)
        return values * (self.bias + self.alpha * sums) ** -self.beta

    def lower(self, node: Node) -> Iterable[Primitive]:
        (source,) = node.inputs
        value, (*rows, channels) = real(source), source.shape
        radius = min(self.radius, channels - 1)
        squares, padded = (
            Tensor((*rows, extent), value.dtype) for extent in (channels, channels + 2 * radius)
        )
        yield assign(squares, value * value)
        yield from pad(squares, padded, [*[(0, 0)] * len(rows), (radius, radius)], scalar(0, value.dtype))
        windows = View.of(padded).with_axes([*View.of(padded).axes[:-1], (2 * radius + 1, 1), (channels, 1)])
        sums = Tensor(source.shape, value.dtype)
        yield reduction(windows.shape, (len(rows),), sums, load(windows).reduce("add"))
        yield assign(
            node.output,
            stored(value * _inverse_power(load(sums) * self.alpha + self.bias, self.beta), node.output),
        )


def _inverse_power(base: Expr, exponent: float) -> Expr:
    """Nearly every model uses 1/2 or 3/4."""
    root = sqrt(base)
    if exponent == 0.5:
        return 1 / root
    return 1 / (root * sqrt(root)) if exponent == 0.75 else power(base, -exponent)
