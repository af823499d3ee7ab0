"""Comparing elements, and choosing between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from neurun.formulas.integer_math import scaled
from neurun.ir.expr import Expr, load, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import BOOL, F32, I8, I16, STRING, U8, Shape
from neurun.ir.view import View
from neurun.ops.base.common import (
    COMPLEX,
    NUMBERS,
    all_per_tensor,
    broadcast_shape,
    centered,
    check_quantization,
    is_quantized,
    real,
    require_same_type,
    scale_of,
)
from neurun.ops.base.formula import Formula, check_operands, converted
from neurun.ops.base.operator import NoLoweringError, require


class Relation(Formula, inputs=2, family="Comparison", types=(*NUMBERS, BOOL), precision=F32):
    test: ClassVar[Callable[[Any, Any], Any]]  # Of two expressions, or two arrays.
    rounded: ClassVar[tuple[np.dtype, ...]] = (I8, U8)  # LiteRT first rounds their real values to 1/256.

    def infer(self, node: Node) -> list[Shape]:
        require_same_type(*node.inputs)
        check_quantization(*node.inputs)
        require(node.output.dtype == BOOL, f"{node.output} must be bool")
        return [broadcast_shape(*(each.shape for each in node.inputs))]

    def on_floats(self, node: Node) -> bool:
        return node.inputs[0].dtype.kind not in "biu"

    def definition(self, node: Node, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return type(self).test(left, right)

    def lower(self, node: Node) -> Iterable[Primitive]:
        if node.inputs[0].dtype == STRING:
            raise NoLoweringError("generated kernels have no strings")
        if all_per_tensor(node.inputs) and node.inputs[0].dtype in self.rounded:
            values = [scaled(centered(each) << 8, scale_of(each)) for each in node.inputs]
        elif node.inputs[0].dtype.kind == "f" or all(map(is_quantized, node.inputs)):
            values = list(map(real, node.inputs))
        else:
            values = [load(each).cast(I16) if each.dtype == BOOL else load(each) for each in node.inputs]
        return [assign(node.output, type(self).test(*values))]


class Equality(Relation, types=(*Relation.types, STRING, *COMPLEX), rounded=(I8, U8, I16)):
    def definition(self, node: Node, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.equal(left, right) == isinstance(self, Equal)


class Equal(Equality, name="EQUAL", code=71, tag=53, test=Expr.equals):
    pass


class NotEqual(Equality, name="NOT_EQUAL", code=72, tag=54, test=lambda left, right: ~left.equals(right)):
    pass


class Less(Relation, name="LESS", code=58, tag=41, test=operator.lt):
    pass


class LessEqual(Relation, name="LESS_EQUAL", code=63, tag=46, test=operator.le):
    pass


class Greater(Relation, name="GREATER", code=61, tag=44, test=operator.gt):
    pass


class GreaterEqual(Relation, name="GREATER_EQUAL", code=62, tag=45, test=operator.ge):
    pass


class SelectV2(Formula, name="SELECT_V2", code=123, tag=98, inputs=3, main=1, family="Select", copies=(1, 2)):
    precision = F32
    scale_rule = "joined"
    types = (*NUMBERS, BOOL, *COMPLEX)

    def condition(self, node: Node) -> View:
        return View.of(node.inputs[0])

    def infer(self, node: Node) -> list[Shape]:
        condition, *branches = node.inputs
        require(condition.dtype == BOOL, f"{condition} must be bool")
        check_operands(branches, node.output)
        return [broadcast_shape(self.condition(node).shape, *(each.shape for each in branches))]

    def definition(self, node: Node, condition: np.ndarray, *branches: np.ndarray) -> np.ndarray:
        return np.where(condition.reshape(self.condition(node).shape), *branches)

    def lower(self, node: Node) -> Iterable[Primitive]:
        chosen, otherwise = (converted(each, node.output) for each in node.inputs[1:])
        return [assign(node.output, select(load(self.condition(node)), chosen, otherwise))]


class Select(SelectV2, name="SELECT", code=64, tag=47):
    def condition(self, node: Node) -> View:
        """A vector chooses along the first axis."""
        condition, chosen, _ = node.inputs
        ones = (1,) * (chosen.rank - 1) if condition.rank == 1 else ()
        return View.of(condition, condition.shape + ones)
