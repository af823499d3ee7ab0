"""The elementwise StableHLO operators that LiteRT runs, which converters leave in some JAX models."""

from __future__ import annotations

import numpy as np

from neurun.formulas.floating import clamp
from neurun.ir.expr import Expr, select
from neurun.ir.tensor import BOOL
from neurun.ops.base.common import INTEGERS
from neurun.ops.elementwise.binary import Add, Binary, Extremum, Mul
from neurun.ops.elementwise.bitwise import Bitwise


class StablehloAdd(Binary, name="STABLEHLO_ADD", code=163, types=Add.types, function=np.add):
    combines_as = "add"
    formula = Add.formula


class StablehloMultiply(Binary, name="STABLEHLO_MULTIPLY", code=165, types=Mul.types, function=np.multiply):
    combines_as = "mul"
    formula = Mul.formula


class StablehloMaximum(Extremum, name="STABLEHLO_MAXIMUM", code=166, greatest=True, combines_as="max"):
    pass


class StablehloMinimum(Extremum, name="STABLEHLO_MINIMUM", code=181, greatest=False, combines_as="min"):
    pass


class StablehloAnd(Bitwise, name="STABLEHLO_AND", code=176, types=(*INTEGERS, BOOL), combines_as="and"):
    def formula(self, left: Expr, right: Expr) -> Expr:
        return left & right


class StablehloShiftLeft(Bitwise, name="STABLEHLO_SHIFT_LEFT", code=207):
    def formula(self, value: Expr, count: Expr) -> Expr:
        inside = clamp(count, 0, 8 * value.dtype.itemsize - 1)
        return select(count.equals(inside), value << inside, 0)
