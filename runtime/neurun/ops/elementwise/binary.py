"""Arithmetic on two or more operands that broadcast."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from neurun.formulas.fixed_point import Multiplier, clamp_to, rounding_shift
from neurun.formulas.floating import clamp, total
from neurun.formulas.integer_math import leading_zeros, multiply, reciprocal, rescale_by, scaled
from neurun.formulas.linear_fit import Plane, fit_plane
from neurun.formulas.tables import every_value
from neurun.ir import expr
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, checked, load, maximum, minimum, scalar, select
from neurun.ir.graph import Node
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import BOOL, F32, F64, I8, I16, I32, U8, Quantization, Shape, Tensor
from neurun.ops.base.common import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Activation,
    all_per_tensor,
    is_quantized,
    real,
    same_steps,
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


def _common_steps(node: Node, steps: Sequence[Expr], bits: int) -> tuple[list[Expr], float]:
    """Both inputs in one fine scale, which is also given: twice the larger, over 2 ** bits."""
    scales = [scale_of(each) for each in node.inputs]
    twice = 2 * max(scales)
    values = [
        value << (bits - 1) if 2 * scale == twice else scaled(value << bits, scale / twice)
        for value, scale in zip(steps, scales, strict=True)
    ]
    return values, twice / 2**bits


class Additive(Arithmetic, typed_by_operands=True, scale_rule="own"):
    pot_scale_int16: bool = option(1, "bool", default=True)

    def quantized(self, node: Node, *steps: Expr) -> Expr:
        output = node.output
        if shifts := self._power_of_two_shifts(node):
            result = self.formula(*map(rounding_shift, steps, shifts))
            return clamp_to(result, self.bounds(node), output.dtype)
        wide = any(each.dtype == I16 for each in node.inputs)
        values, scale = _common_steps(node, steps, 15 if wide else 20)
        return requantized(self.formula(*values), scale / scale_of(output), output, self.bounds(node))

    def lower(self, node: Node) -> Iterable[Primitive]:
        """Two products and a shift nearly always do for 8 bits what LiteRT does with three roundings."""
        operands, activation = [*node.inputs, node.output], self.fused_activation_function
        bytewise = {each.dtype for each in operands} in ({I8}, {U8}) and all_per_tensor(operands)
        if bytewise and activation.limits and node.output.size >= WORTH_FITTING:
            steps = tuple((scale_of(each), zero_of(each)) for each in operands)
            if plane := _plane(isinstance(self, Sub), activation, node.output.dtype, steps):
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
    subtracts: bool, activation: Activation, dtype: np.dtype, steps: tuple[tuple[float, int], ...]
) -> Plane | None:
    op, values = (Sub if subtracts else Add)(fused_activation_function=activation), every_value(dtype)
    left, right, output = (Quantization.of(*each) for each in steps)
    inputs = [Tensor.constant(values[:, None], "", left), Tensor.constant(values, "", right)]
    node = Node(op, inputs, [Tensor((256, 256), dtype, "", output)])
    slopes = left.scale / output.scale, right.scale / output.scale * (-1 if subtracts else 1)
    return fit_plane(evaluate(op.expression(node)), values, slopes, op.bounds(node))


class Add(Additive, name="ADD", code=0, tag=11, types=(*NUMBERS, BOOL, *COMPLEX), function=np.add):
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


class Mul(Arithmetic, name="MUL", code=18, tag=21, types=Add.types, typed_by_operands=True, scale_rule="own"):
    function = np.multiply

    def formula(self, left: Expr, right: Expr) -> Expr:
        return left & right if left.dtype == BOOL else left * right

    def quantized(self, node: Node, left: Expr, right: Expr) -> Expr:
        first, second, result = map(scale_of, [*node.inputs, node.output])
        return requantized(left * right, first * second / result, node.output, self.bounds(node))


class Division(Binary):
    """A plain integer divisor of 0 fails the run."""

    def divides_integers(self, node: Node) -> bool:
        return node.output.dtype.kind in "iu" and not all(map(is_quantized, [*node.inputs, node.output]))

    def expression(self, node: Node) -> Expr:
        result, divisor = super().expression(node), node.inputs[1]
        if not self.divides_integers(node) or (divisor.data is not None and divisor.data.all()):
            return result
        return result + checked(load(divisor).equals(0).cast(I32), 1, node.index).cast(result.dtype)

    def reference(self, node: Node, *arrays: Any) -> np.ndarray | Sequence[np.ndarray]:
        require(
            not (self.divides_integers(node) and node.output.size) or arrays[1].all(), "it divides by zero"
        )
        return super().reference(node, *arrays)

    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        if position == 0:
            return None
        if self.divides_integers(node):
            return 1, 100
        zero, valid = zero_of(node.inputs[1]), np.iinfo(node.inputs[1].dtype)
        return (zero + 1, valid.max) if zero < valid.max else (valid.min, zero - 1)


class Div(Division, Arithmetic, name="DIV", code=42, tag=29, types=NUMBERS + COMPLEX, typed_by_operands=True):
    function = np.divide

    def formula(self, left: Expr, right: Expr) -> Expr:
        return left / right

    def quantized(self, node: Node, dividend: Expr, divisor: Expr) -> Expr:
        first, second = map(scale_of, node.inputs)
        multiplier = Multiplier.of(first / (second * scale_of(node.output)))
        dividend = select(divisor < 0, -dividend, dividend)
        inverse, zeros = reciprocal(abs(divisor))
        headroom = leading_zeros(dividend ^ (dividend >> 31)) - 1
        quotient = multiply(dividend << headroom, inverse)
        exponent = zeros - headroom + (int(multiplier.exponent) - 31)
        # What is too large for an int32, or divided by zero, saturates.
        result = rescale_by(quotient, int(multiplier.mantissa), minimum(exponent, 0))
        result = select(divisor.equals(0), clamp(dividend, -1, 1) << 20, result)
        return clamp_to(result + zero_of(node.output), self.bounds(node), node.output.dtype)


def _floor_quotient(left: Expr, right: Expr) -> Expr:
    if left.dtype.kind == "f":
        # In float32, 1 / 0.1 would round up to 10 before the floor.
        whole = expr.floor(left.cast(F64) / right.cast(F64)).cast(left.dtype)
        # As in NumPy and LiteRT, it goes with the remainder: infinity has none, and -1 over it leaves one.
        opposite = ~left.equals(0) & ((left < 0) ^ (right < 0))
        whole = select(whole.equals(0) & opposite, -1, whole)
        return select(abs(left).equals(math.inf) & ~right.equals(0), math.nan, whole)
    quotient = left / right
    rest = left - quotient * right
    return quotient - (~rest.equals(0) & ((rest < 0) ^ (right < 0))).cast(left.dtype)


class FloorDiv(Division, name="FLOOR_DIV", code=90, tag=65, family="ElementwiseBinary", whole=True):
    function = np.floor_divide

    def formula(self, left: Expr, right: Expr) -> Expr:
        return _floor_quotient(left, right)


class FloorMod(Division, name="FLOOR_MOD", code=95, tag=72, family="ElementwiseBinary", whole=True):
    function = np.mod

    def formula(self, left: Expr, right: Expr) -> Expr:
        return left - _floor_quotient(left, right) * right

    def lower(self, node: Node) -> Iterable[Primitive]:
        if node.output.dtype in FLOATS:
            raise NoLoweringError("an exact floating-point remainder has no generated kernel")
        return super().lower(node)


class SquaredDifference(Binary, name="SQUARED_DIFFERENCE", code=99, tag=76, scale_rule="own"):
    def function(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left - right) ** 2

    def formula(self, left: Expr, right: Expr) -> Expr:
        difference = left - right
        return difference * difference

    def quantized(self, node: Node, *steps: Expr) -> Expr | None:
        if any(each.dtype == I16 for each in node.inputs):
            return None
        values, scale = _common_steps(node, steps, 7)
        return requantized(self.formula(*values), scale**2 / scale_of(node.output), node.output)


class Extremum(Binary, family="ElementwiseBinary", types=(*NUMBERS, BOOL), copies=(0, 1), precision=F32):
    greatest: ClassVar[bool]

    def function(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.where(left > right if self.greatest else left < right, left, right)

    def formula(self, left: Expr, right: Expr) -> Expr:
        if left.dtype == BOOL:
            return left | right if self.greatest else left & right
        return (maximum if self.greatest else minimum)(right, left)  # LiteRT gives the second beside a NaN.

    def quantized(self, node: Node, *steps: Expr) -> Expr | None:
        alike = all(same_steps(each, node.output) for each in node.inputs)
        return self.formula(*map(load, node.inputs)) if alike else None


class Maximum(Extremum, name="MAXIMUM", code=55, tag=39, keys=("Max",), greatest=True, scale_rule="joined"):
    pass


class Minimum(Extremum, name="MINIMUM", code=57, tag=39, keys=("Min",), greatest=False, scale_rule="joined"):
    pass


class Pow(Binary, name="POW", code=78, tag=56, function=np.float_power):
    def formula(self, base: Expr, exponent: Expr) -> Expr:
        one = scalar(1, base.dtype)
        if exponent.op is Op.CONST and exponent.value in (1, 2, 3, 4):
            return math.prod([base] * (int(exponent.value) - 1), start=base)
        if base.dtype.kind == "f":
            if exponent.op is Op.CONST and exponent.value == 0.5:  # A root, except at -inf and -0.
                return select(base.equals(-math.inf), math.inf, abs(expr.sqrt(base)))
            return expr.power(base, exponent)
        result = one
        for bit in range(min(8 * base.dtype.itemsize - (base.dtype.kind == "i"), 31)):
            result, base = result * select(((exponent >> bit) & 1).equals(1), base, one), base * base
        return result

    def expression(self, node: Node) -> Expr:
        result, exponent = super().expression(node), node.inputs[1]
        if not _plain_signed(exponent) or (exponent.data is not None and (exponent.data >= 0).all()):
            return result
        return result + checked((load(exponent) < 0).cast(I32), 1, node.index).cast(result.dtype)

    def reference(self, node: Node, *arrays: Any) -> np.ndarray | Sequence[np.ndarray]:
        require(
            not _plain_signed(node.inputs[1]) or (arrays[1] >= 0).all(), "an integer exponent is negative"
        )
        return super().reference(node, *arrays)

    def lower(self, node: Node) -> Iterable[Primitive]:
        if is_quantized(node.output):
            raise NoLoweringError("backends would round a quantised power differently")
        return super().lower(node)

    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        return (0, 3) if position == 1 and not is_quantized(node.inputs[1]) else None


def _plain_signed(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "i" and not is_quantized(tensor)


class Atan2(Binary, name="ATAN2", code=156, tag=122, types=FLOATS, function=np.arctan2):
    def lower(self, node: Node) -> Iterable[Primitive]:
        raise NoLoweringError("it has no generated kernel")


class AddN(Elementwise, name="ADD_N", code=106, tag=82, inputs=(1, None), types=NUMBERS):
    TERMS_AT_ONCE = 16  # The time to compile one primitive grows with the square of its operands.

    def function(self, *values: np.ndarray) -> np.ndarray:
        return functools.reduce(np.add, values)

    def formula(self, *values: Expr) -> Expr:
        return total(list(values))

    def lower(self, node: Node) -> list[Primitive]:
        """A long sum goes through partial sums, in the same order."""
        output = node.output
        plain = output.dtype.kind in "iu" and not is_quantized(output)
        running, *terms = map(load if plain else real, node.inputs)
        steps: list[Primitive] = []
        for start in range(0, len(terms), self.TERMS_AT_ONCE):
            if start:
                running = load(temporary(output.shape, running, steps))
            running = total([running, *terms[start : start + self.TERMS_AT_ONCE]])
        return [*steps, assign(output, running if plain else stored(running, output))]


class Bitwise(Binary, types=INTEGERS):
    """It reads the stored bits, whatever their scale."""

    def expression(self, node: Node) -> Expr:
        return self.formula(*map(load, node.inputs))

    def infer(self, node: Node) -> list[Shape]:
        require(
            len({each.dtype for each in (*node.inputs, node.output)}) == 1, "its operands must have one type"
        )
        return super().infer(node)


class BitwiseXor(Bitwise, name="BITWISE_XOR", code=160, tag=125):
    def formula(self, left: Expr, right: Expr) -> Expr:
        return left ^ right


class RightShift(Bitwise, name="RIGHT_SHIFT", code=161, tag=126):
    def formula(self, value: Expr, count: Expr) -> Expr:
        return value >> clamp(count, 0, 8 * value.dtype.itemsize - 1)


class LogicalAnd(Binary, name="LOGICAL_AND", code=86, tag=62, family="ElementwiseBinary", types=(BOOL,)):
    formula = Mul.formula


class LogicalOr(Binary, name="LOGICAL_OR", code=84, tag=60, family="ElementwiseBinary", types=(BOOL,)):
    formula = Add.formula
