"""Quotients and remainders."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from neurun.formulas.fixed_point import Multiplier, clamp_to
from neurun.formulas.floating import clamp
from neurun.formulas.integer_math import leading_zeros, multiply, reciprocal, rescale_by
from neurun.ir import expr
from neurun.ir.expr import Expr, checked, load, minimum, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import F64, I32
from neurun.ops.base.common import COMPLEX, FLOATS, NUMBERS, is_quantized, scale_of, zero_of
from neurun.ops.base.operator import NoLoweringError, require
from neurun.ops.elementwise.binary import Arithmetic, Binary


class Dividing(Binary):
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


class Div(
    Dividing,
    Arithmetic,
    name="DIV",
    code=42,
    tag=29,
    types=NUMBERS + COMPLEX,
    typed_by_operands=True,
    function=np.divide,
):
    def formula(self, left: Expr, right: Expr) -> Expr:
        return left / right

    def integer_rule(self, node: Node, dividend: Expr, divisor: Expr) -> Expr:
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


class FloorDiv(
    Dividing,
    name="FLOOR_DIV",
    code=90,
    tag=65,
    family="ElementwiseBinary",
    whole=True,
    function=np.floor_divide,
):
    def formula(self, left: Expr, right: Expr) -> Expr:
        return _floor_quotient(left, right)


class FloorMod(
    Dividing, name="FLOOR_MOD", code=95, tag=72, family="ElementwiseBinary", whole=True, function=np.mod
):
    def formula(self, left: Expr, right: Expr) -> Expr:
        return left - _floor_quotient(left, right) * right

    def lower(self, node: Node) -> Iterable[Primitive]:
        if node.output.dtype in FLOATS:
            raise NoLoweringError("an exact floating-point remainder has no generated kernel")
        return super().lower(node)
