"""Operators on bits and on truths."""

from __future__ import annotations

from neurun.formulas.floating import clamp
from neurun.ir.expr import Expr, load
from neurun.ir.graph import Node
from neurun.ir.tensor import BOOL, Shape
from neurun.ops.base.common import INTEGERS
from neurun.ops.base.operator import require
from neurun.ops.elementwise.binary import Add, Binary, Mul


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
    combines_as = "and"
    formula = Mul.formula


class LogicalOr(Binary, name="LOGICAL_OR", code=84, tag=60, family="ElementwiseBinary", types=(BOOL,)):
    combines_as = "or"
    formula = Add.formula
