"""Activation functions as operators of their own."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from neurun.formulas import floating as formulas
from neurun.formulas import tables
from neurun.formulas.fixed_point import Multiplier, clamp_to, rounding_shift, tabulated
from neurun.formulas.floating import clamp
from neurun.formulas.integer_math import scaled, short_mantissa
from neurun.ir import expr
from neurun.ir.error_function import erfc
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, load, maximum, select
from neurun.ir.graph import Node
from neurun.ir.tensor import F32, I16, Tensor
from neurun.ops.base.arrays import clamped, sigmoid
from neurun.ops.base.common import NUMBERS, REALS, Activation, centered, scale_of, stored_bounds, zero_of
from neurun.ops.base.formula import Elementwise, requantized
from neurun.ops.base.operator import option
from neurun.ops.elementwise.unary import Unary, every

FAMILY = "ElementwiseActivation"


class Clamp(Unary, family=FAMILY, scale_rule="own", precision=F32):
    limits: ClassVar[tuple[float, float]]

    def function(self, values: np.ndarray) -> np.ndarray:
        return clamped(values, *self.limits)

    def formula(self, value: Expr) -> Expr:
        low, high = self.limits
        return maximum(value, low) if high == math.inf else clamp(value, low, high)

    def integer_rule(self, node: Node, quantized: Expr) -> Expr:
        factor = scale_of(node.inputs[0]) / scale_of(node.output)
        return requantized(quantized, factor, node.output, stored_bounds(self.limits, node.output))


class ReLU(Clamp, name="RELU", code=19, limits=(0, math.inf), types=NUMBERS):
    pass


class ReLU6(Clamp, name="RELU6", code=21, limits=(0, 6), types=NUMBERS):
    pass


class ReLU1(Clamp, name="RELU_N1_TO_1", code=20, limits=(-1, 1)):
    pass


class ReLU0To1(Clamp, name="RELU_0_TO_1", code=152, limits=(0, 1)):
    pass


def _two_slopes(quantized: Expr, negative: Expr, slope: float, node: Node) -> Expr:
    """Keeps the positive `quantized`; elsewhere gives `negative` times `slope`."""
    source, output = scale_of(node.inputs[0]), scale_of(node.output)
    leaked = scaled(negative, source * abs(slope) / output)  # The sign comes after the rounding.
    result = select(quantized >= 0, scaled(quantized, source / output), -leaked if slope < 0 else leaked)
    return clamp_to(result + zero_of(node.output), Activation.NONE.bounds(node.output), node.output.dtype)


class LeakyRelu(Unary, name="LEAKY_RELU", code=98, tag=75, family=FAMILY, keys=("LeakyReLU",)):
    scale_rule = "own"
    alpha: float = option(0, "float32", default=0.0)

    def function(self, values: np.ndarray) -> np.ndarray:
        return np.where(values >= 0, values, values * self.alpha)

    def formula(self, value: Expr) -> Expr:
        return formulas.leaky_relu(value, self.alpha)

    def integer_rule(self, node: Node, quantized: Expr) -> Expr:
        (source,) = node.inputs
        if source.dtype.itemsize > 1:
            return _two_slopes(quantized, quantized, self.alpha, node)
        listed = centered(source, every(source))
        return tabulated(load(source), evaluate(_two_slopes(listed, listed, self.alpha, node)))


class PReLU(Elementwise, name="PRELU", code=54, inputs=2, types=REALS, scale_rule="own"):
    def function(self, values: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return np.where(values >= 0, values, values * slopes)

    def formula(self, value: Expr, slope: Expr) -> Expr:
        return formulas.leaky_relu(value, slope)

    def integer_rule(self, node: Node, quantized: Expr, slope: Expr) -> Expr:
        return _two_slopes(quantized, quantized * slope, scale_of(node.inputs[1]), node)


class Elu(Unary, name="ELU", code=111, family=FAMILY):
    def function(self, values: np.ndarray) -> np.ndarray:
        return np.where(values < 0, np.expm1(values), values)

    def formula(self, value: Expr) -> Expr:
        return formulas.elu(value)


class Gelu(Unary, name="GELU", code=150, tag=116, family=FAMILY, interpolates=True, scale_rule="own"):
    approximate: bool = option(0, "bool", default=False)

    def function(self, values: np.ndarray) -> np.ndarray:
        if self.approximate:  # (1 + tanh(x)) / 2 is sigmoid(2 * x), which keeps the digits of the tail.
            return values * sigmoid(2 * math.sqrt(2 / math.pi) * values * (1 + 0.044715 * values**2))
        return values / 2 * erfc(-values / math.sqrt(2))

    def formula(self, value: Expr) -> Expr:
        return formulas.gelu(value, self.approximate)

    def sample(self, reals: np.ndarray) -> np.ndarray:
        if self.approximate:
            inner = math.sqrt(2 / math.pi) * (reals + 0.044715 * reals * reals * reals)
            return 0.5 * reals * (1 + tables.rounded_once(np.tanh, inner))
        return 0.5 * reals * tables.rounded_once(erfc, reals * -math.sqrt(0.5))


class Sigmoid(Unary, family=FAMILY, scale_rule="own"):
    hyperbolic: ClassVar[bool]

    def function(self, values: np.ndarray) -> np.ndarray:
        return np.tanh(values) if self.hyperbolic else sigmoid(values)

    def formula(self, value: Expr) -> Expr:
        return expr.tanh(value) if self.hyperbolic else formulas.logistic(value)

    def table(self, source: Tensor, output: Tensor) -> np.ndarray | None:
        symmetric = source.dtype == I16 and zero_of(source) == zero_of(output) == 0
        if symmetric and math.isclose(scale_of(output), 2**-15, rel_tol=1e-3) and scale_of(source) < 2:
            return tables.sigmoid16(scale_of(source), hyperbolic=self.hyperbolic)
        return super().table(source, output)


class Logistic(Sigmoid, name="LOGISTIC", code=14, hyperbolic=False):
    def sample(self, reals: np.ndarray) -> np.ndarray:
        return 1 / (1 + tables.rounded_once(np.exp, -reals))


class Tanh(Sigmoid, name="TANH", code=28, hyperbolic=True):
    pass


class HardSwish(Unary, name="HARD_SWISH", code=117, tag=91, scale_rule="own"):
    def function(self, values: np.ndarray) -> np.ndarray:
        return values * ((values + 3).clip(0, 6) / 6)

    def formula(self, value: Expr) -> Expr:
        return formulas.hard_swish(value)

    def table(self, source: Tensor, output: Tensor) -> np.ndarray | None:
        """LiteRT works in int16: the input in the output's scale, times a ramp from 0 to 1."""
        fine_scale = scale_of(source) / 128
        gain, slope = (Multiplier.of(F32.type(fine_scale / each)) for each in (scale_of(output), 3 / 2**15))
        if source.dtype.itemsize > 1 or gain.exponent > 0 or slope.exponent > 15:
            return None

        def times(value: Expr, multiplier: Multiplier) -> Expr:
            return (value * int(short_mantissa(multiplier)) + (1 << 14)) >> 15

        def doubled(value: Expr, count: int) -> Expr:
            return clamp(value << count, -(2**15), 2**15 - 1)

        def halved(value: Expr, count: int) -> Expr:
            """From 16 places on, LiteRT's int16 mask is all ones, and it rounds to 1 or -1."""
            return rounding_shift(value, count) if count < 16 else (value >> 31) | 1

        fine, exponent = centered(source, every(source)) * 128, int(slope.exponent)
        if exponent > 0:
            ramp = doubled(times(doubled(fine, exponent - 1), slope), 1)
        else:
            ramp = halved(times(fine, slope), -exponent)
        product = ((ramp + 2**15) >> 1) * times(fine, gain) / 2**15
        result = halved(product, -int(gain.exponent)) + zero_of(output)
        return evaluate(clamp_to(result, Activation.NONE.bounds(output), output.dtype))
