"""Sums, products and extremes of operands that broadcast."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np

from neurun.formulas.fixed_point import clamp_to, rounding_shift
from neurun.formulas.floating import total
from neurun.formulas.integer_math import scaled
from neurun.formulas.linear_fit import Plane, fit_plane
from neurun.formulas.tables import every_value
from neurun.ir import expr
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, load, maximum, minimum
from neurun.ir.graph import Node
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import BOOL, F32, I8, I16, U8, Quantization, Shape, Tensor
from neurun.ops.base.common import (
    COMPLEX,
    FLOATS,
    NUMBERS,
    Activation,
    all_per_tensor,
    is_quantized,
    real,
    same_scale,
    scale_of,
    stored,
    zero_of,
)
from neurun.ops.base.formula import Elementwise, requantized, temporary
from neurun.ops.base.operator import NoLoweringError, option, require

WORTH_FITTING = 1 << 11  # Elements. The search takes a few milliseconds.


class Binary(Elementwise, inputs=2, types=NUMBERS):
    pass


class Arithmetic(Binary, family="BinaryArithmetic", precision=F32):
    fused_activation_function: Activation = option(0, Activation, default=Activation.NONE)

    def infer(self, node: Node) -> list[Shape]:
        activation, output = self.fused_activation_function, node.output
        is_real = output.dtype.kind == "f" or all(map(is_quantized, [*node.inputs, output]))
        clamps_integers = output.dtype.kind in "iu" and activation.limits
        allowed = is_real or clamps_integers or activation is Activation.NONE
        require(allowed, f"it cannot fuse {activation.name} with plain {output.dtype}")
        return super().infer(node)

    def bounds(self, node: Node) -> tuple[int, int]:
        return self.fused_activation_function.bounds(node.output)


def _in_common_scale(node: Node, quantized: Sequence[Expr], bits: int) -> tuple[list[Expr], float]:
    """Both inputs in one fine scale, which is also given: twice the larger, over 2 ** bits."""
    scales = [scale_of(each) for each in node.inputs]
    twice = 2 * max(scales)
    values = [
        value << (bits - 1) if 2 * scale == twice else scaled(value << bits, scale / twice)
        for value, scale in zip(quantized, scales, strict=True)
    ]
    return values, twice / 2**bits


class Additive(Arithmetic, typed_by_operands=True, scale_rule="own"):
    pot_scale_int16: bool = option(1, "bool", default=True)

    def integer_rule(self, node: Node, *quantized: Expr) -> Expr:
        output = node.output
        if shifts := self._power_of_two_shifts(node):
            result = self.formula(*map(rounding_shift, quantized, shifts))
            return clamp_to(result, self.bounds(node), output.dtype)
        wide = any(each.dtype == I16 for each in node.inputs)
        values, scale = _in_common_scale(node, quantized, 15 if wide else 20)
        return requantized(self.formula(*values), scale / scale_of(output), output, self.bounds(node))

    def lower(self, node: Node) -> Iterable[Primitive]:
        """Two products and a shift nearly always do for 8 bits what LiteRT does with three roundings."""
        operands, activation = [*node.inputs, node.output], self.fused_activation_function
        bytewise = {each.dtype for each in operands} in ({I8}, {U8}) and all_per_tensor(operands)
        if bytewise and activation.limits and node.output.size >= WORTH_FITTING:
            parameters = tuple((scale_of(each), zero_of(each)) for each in operands)
            if plane := _plane(isinstance(self, Sub), activation, node.output.dtype, parameters):
                result = plane.at(*map(load, node.inputs))
                return [assign(node.output, clamp_to(result, self.bounds(node), node.output.dtype))]
        return super().lower(node)

    def _power_of_two_shifts(self, node: Node) -> list[int] | None:
        """LiteRT only shifts int16 operands whose scales are powers of two, as inside an LSTM cell."""
        operands = [*node.inputs, node.output]
        if not self.pot_scale_int16 or any(each.dtype != I16 or zero_of(each) for each in operands):
            return None
        logarithms = [math.log2(scale_of(each)) for each in operands]
        shifts = [round(logarithms[-1]) - round(each) for each in logarithms[:-1]]
        exact = all(abs(each - round(each)) < 1e-3 for each in logarithms)
        return shifts if exact and min(shifts) == 0 and max(shifts) < 32 else None


@functools.lru_cache(1024)
def _plane(
    subtracts: bool, activation: Activation, dtype: np.dtype, parameters: tuple[tuple[float, int], ...]
) -> Plane | None:
    op, values = (Sub if subtracts else Add)(fused_activation_function=activation), every_value(dtype)
    left, right, output = (Quantization.of(*each) for each in parameters)
    inputs = [Tensor.constant(values[:, None], "", left), Tensor.constant(values, "", right)]
    node = Node(op, inputs, [Tensor((256, 256), dtype, "", output)])
    slopes = left.scale / output.scale, right.scale / output.scale * (-1 if subtracts else 1)
    return fit_plane(evaluate(op.expression(node)), values, slopes, op.bounds(node))


class Add(Additive, name="ADD", code=0, tag=11, types=(*NUMBERS, BOOL, *COMPLEX), function=np.add):
    combines_as = "add"

    def formula(self, left: Expr, right: Expr) -> Expr:
        if left.dtype.kind == "f":
            return expr.apply(Op.ADD, left, right)  # `+` drops a constant 0, which would keep -0 negative.
        return left | right if left.dtype == BOOL else left + right


class AddV2(Arithmetic, name="AddV2", keys=("Add", "ADD"), types=Add.types, function=np.add):
    fused_activation_function: Activation = option(None, Activation, default=Activation.NONE)

    formula = Add.formula


class Sub(Additive, name="SUB", code=41, tag=28, types=NUMBERS + COMPLEX, function=np.subtract):
    def formula(self, left: Expr, right: Expr) -> Expr:
        return expr.apply(Op.SUB, left, right) if left.dtype.kind == "f" else left - right


class Mul(
    Arithmetic,
    name="MUL",
    code=18,
    tag=21,
    types=Add.types,
    typed_by_operands=True,
    scale_rule="own",
    function=np.multiply,
):
    combines_as = "mul"

    def formula(self, left: Expr, right: Expr) -> Expr:
        return left & right if left.dtype == BOOL else left * right

    def integer_rule(self, node: Node, left: Expr, right: Expr) -> Expr:
        first, second, result = map(scale_of, [*node.inputs, node.output])
        return requantized(left * right, first * second / result, node.output, self.bounds(node))


class SquaredDifference(Binary, name="SQUARED_DIFFERENCE", code=99, tag=76, scale_rule="own"):
    def function(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left - right) ** 2

    def formula(self, left: Expr, right: Expr) -> Expr:
        difference = left - right
        return difference * difference

    def integer_rule(self, node: Node, *quantized: Expr) -> Expr | None:
        if any(each.dtype == I16 for each in node.inputs):
            return None
        values, scale = _in_common_scale(node, quantized, 7)
        return requantized(self.formula(*values), scale**2 / scale_of(node.output), node.output)


class Extremum(Binary, family="ElementwiseBinary", types=(*NUMBERS, BOOL), copies=(0, 1), precision=F32):
    greatest: ClassVar[bool]

    def function(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.where(left > right if self.greatest else left < right, left, right)

    def formula(self, left: Expr, right: Expr) -> Expr:
        if left.dtype == BOOL:
            return left | right if self.greatest else left & right
        return (maximum if self.greatest else minimum)(right, left)  # LiteRT gives the second beside a NaN.

    def integer_rule(self, node: Node, *quantized: Expr) -> Expr | None:
        alike = all(same_scale(each, node.output) for each in node.inputs)
        return self.formula(*map(load, node.inputs)) if alike else None


class Maximum(Extremum, name="MAXIMUM", code=55, tag=39, keys=("Max",), greatest=True, scale_rule="joined"):
    combines_as = "max"


class Minimum(Extremum, name="MINIMUM", code=57, tag=39, keys=("Min",), greatest=False, scale_rule="joined"):
    combines_as = "min"


class Atan2(Binary, name="ATAN2", code=156, tag=122, types=FLOATS, function=np.arctan2):
    def lower(self, node: Node) -> Iterable[Primitive]:
        raise NoLoweringError("it has no generated kernel")


class AddN(Elementwise, name="ADD_N", code=106, tag=82, inputs=(1, None), types=NUMBERS):
    TERMS_AT_ONCE = 16  # The time to compile one primitive grows with the square of its operands.
    precision = F32  # As in LiteRT, each partial sum is rounded.

    def function(self, *values: np.ndarray) -> np.ndarray:
        return functools.reduce(np.add, values)

    def formula(self, *values: Expr) -> Expr:
        return total(list(values))

    def lower(self, node: Node) -> list[Primitive]:
        """A long sum goes through partial sums, in the same order."""
        output = node.output
        plain = output.dtype.kind in "iu" and not is_quantized(output)
        running, *terms = map(load if plain else real, node.inputs)
        prelude: list[Primitive] = []
        for start in range(0, len(terms), self.TERMS_AT_ONCE):
            if start:
                running = load(temporary(output.shape, running, prelude))
            running = total([running, *terms[start : start + self.TERMS_AT_ONCE]])
        return [*prelude, assign(output, running if plain else stored(running, output))]
