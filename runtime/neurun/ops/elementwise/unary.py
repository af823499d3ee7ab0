"""Functions of one element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from neurun.formulas import tables
from neurun.formulas.fixed_point import Multiplier, clamp_to, rescale, tabulated
from neurun.formulas.integer_math import inverse_sqrt, rescale_by
from neurun.ir import expr
from neurun.ir.error_function import erf
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, constant, load, scalar, select
from neurun.ir.graph import Node
from neurun.ir.tensor import BOOL, C64, F32, F64, I8, I16, I32, Shape, Tensor
from neurun.ops.base.common import (
    COMPLEX,
    NUMBERS,
    REALS,
    Activation,
    centered,
    is_quantized,
    quantization_of,
    real,
    scale_of,
    stored,
    zero_of,
)
from neurun.ops.base.formula import Elementwise, check_operands, requantized
from neurun.ops.base.operator import Operator, require


class Unary(Elementwise, types=REALS):
    """With quantised operands it is a table, so that every backend gives the same bits."""

    interpolates: ClassVar[bool] = False  # Whether LiteRT's int16 kernel draws lines between knots.
    pole: ClassVar[int] = 0  # The sign of its infinity at 0. Tables hold that end for negative inputs too.

    def infer(self, node: Node) -> list[Shape]:
        check_operands(node.inputs, node.output)
        return super().infer(node)

    def has_headroom(self, operands: Sequence[Tensor]) -> bool:
        return True

    def integer_rule(self, node: Node, quantized: Expr) -> Expr:
        (source,) = node.inputs
        table = self.table(source, node.output) if source.dtype == node.output.dtype else None
        if table is None:
            table = evaluate(stored(self.formula(real(source, every(source))), node.output))
        return tabulated(load(source), table)

    def sample(self, reals: np.ndarray) -> np.ndarray:
        """The float32 values for a table. They round where LiteRT's do, since that decides near a tie."""
        return tables.rounded_once(self.function, reals)

    def table(self, source: Tensor, output: Tensor) -> np.ndarray | None:
        """The result for each stored value, by LiteRT's rule."""

        def function(reals: np.ndarray) -> np.ndarray:
            results = self.sample(reals)
            if not self.pole:
                return results
            end = np.iinfo(output.dtype).max if self.pole > 0 else np.iinfo(output.dtype).min
            return np.where(reals > 0, results, (end - zero_of(output)) * scale_of(output))

        arguments = function, quantization_of(source), quantization_of(output)
        if source.dtype == I16 and self.interpolates and zero_of(output) == 0:
            return evaluate(tables.interpolate(tables.knots(*arguments), every(source).cast(I32)).cast(I16))
        return tables.sampled(*arguments, source.dtype)


def every(tensor: Tensor) -> Expr:
    return constant(tables.every_value(tensor.dtype))


class Abs(
    Unary,
    name="ABS",
    code=101,
    tag=78,
    family="ElementwiseUnary",
    types=NUMBERS,
    scale_rule="own",
    function=np.abs,
):
    def formula(self, value: Expr) -> Expr:
        return value if value.dtype.kind == "u" else abs(value)

    def integer_rule(self, node: Node, quantized: Expr) -> Expr:
        return requantized(abs(quantized), scale_of(node.inputs[0]) / scale_of(node.output), node.output)


class Neg(Unary, name="NEG", code=59, tag=42, family="ElementwiseUnary", types=NUMBERS, function=np.negative):
    def formula(self, value: Expr) -> Expr:
        return -value


class Sign(Unary, name="SIGN", code=158, tag=123, types=NUMBERS, function=np.sign):
    def formula(self, value: Expr) -> Expr:
        sign = (value > 0).cast(value.dtype) - (value < 0).cast(value.dtype)
        return select(value.equals(value), sign, value) if value.dtype.kind == "f" else sign


class Square(
    Unary, name="SQUARE", code=92, tag=66, family="ElementwiseUnary", types=NUMBERS, function=np.square
):
    def formula(self, value: Expr) -> Expr:
        return value * value


class OfPositives(Unary, family="ElementwiseUnary"):
    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        (source,) = node.inputs
        return (zero_of(source), np.iinfo(source.dtype).max) if is_quantized(source) else None


class Sqrt(OfPositives, name="SQRT", code=75, function=np.sqrt):
    formula = staticmethod(expr.sqrt)

    def table(self, source: Tensor, output: Tensor) -> np.ndarray | None:
        """LiteRT rounds down here."""
        unrounded = expr.sqrt(expr.maximum(real(source, every(source)), 0)) / scale_of(output)
        return tables.saturate(np.floor(evaluate(unrounded)) + zero_of(output), output.dtype)


class Rsqrt(OfPositives, name="RSQRT", code=76, interpolates=True, pole=1):
    def formula(self, value: Expr) -> Expr:
        return 1 / expr.sqrt(value)

    def function(self, values: np.ndarray) -> np.ndarray:
        return 1 / np.sqrt(values)

    def sample(self, reals: np.ndarray) -> np.ndarray:
        return self.function(reals)

    def table(self, source: Tensor, output: Tensor) -> np.ndarray | None:
        if source.dtype != I8:
            return super().table(source, output)
        quantized, headroom = centered(source, every(source)), 20
        mantissa, exponent = inverse_sqrt(quantized)
        root = rescale_by(scalar(1, quantized.dtype), mantissa, exponent + headroom)
        factor = Multiplier.of(1 / (np.sqrt(scale_of(source)) * scale_of(output)) / 2**headroom)
        result = select(quantized <= 0, 127, rescale(root, factor) + zero_of(output))
        return evaluate(clamp_to(result, Activation.NONE.bounds(output), I8))


class Exp(Unary, name="EXP", code=47, tag=33, family="ElementwiseUnary", interpolates=True, function=np.exp):
    formula = staticmethod(expr.exp)


class Log(OfPositives, name="LOG", code=73, interpolates=True, pole=-1, function=np.log):
    formula = staticmethod(expr.log)


class Sin(Unary, name="SIN", code=66, family="ElementwiseUnary", function=np.sin):
    formula = staticmethod(expr.sin)


class Cos(Unary, name="COS", code=108, tag=84, family="ElementwiseUnary", function=np.cos):
    formula = staticmethod(expr.cos)


class Erf(Unary, name="Erf", family="ElementwiseUnary"):
    function = staticmethod(erf)
    formula = staticmethod(expr.erf)


class Floor(Unary, name="FLOOR", code=8, family="ElementwiseUnary", whole=True, function=np.floor):
    formula = staticmethod(expr.floor)


class Ceil(Unary, name="CEIL", code=104, whole=True, function=np.ceil):
    formula = staticmethod(expr.ceil)


class Round(Unary, name="ROUND", code=116, family="ElementwiseUnary", function=np.rint):
    formula = staticmethod(expr.round_even)


class LogicalNot(Elementwise, name="LOGICAL_NOT", code=87, tag=63, family="ElementwiseUnary", types=(BOOL,)):
    def formula(self, value: Expr) -> Expr:
        return ~value


class ComplexPart(Operator, types=COMPLEX):
    part: ClassVar[Any]

    def infer(self, node: Node) -> list[Shape]:
        (source,) = node.inputs
        wanted = F32 if source.dtype == C64 else F64
        require(node.output.dtype == wanted, f"{node.output} must be {wanted}")
        return [source.shape]

    def reference(self, node: Node, values: np.ndarray) -> np.ndarray:
        return np.array(type(self).part(values))


class Real(ComplexPart, name="REAL", code=134, part=np.real):
    pass


class Imag(ComplexPart, name="IMAG", code=133, part=np.imag):
    pass


class ComplexAbs(ComplexPart, name="COMPLEX_ABS", code=135, part=np.abs):
    pass
