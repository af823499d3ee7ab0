"""Powers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from neurun.ir import expr
from neurun.ir.expr import Expr, checked, load, scalar, select
from neurun.ir.graph import Node
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import I32, Tensor
from neurun.ops.base.common import is_quantized
from neurun.ops.base.operator import NoLoweringError, require
from neurun.ops.elementwise.binary import Binary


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
