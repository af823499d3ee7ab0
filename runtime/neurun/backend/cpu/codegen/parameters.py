"""Lets quantised layers that differ only in their scales and zero points share one kernel."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeVar

import numpy as np

from neurun.backend.cpu.operations import CpuOp
from neurun.backend.cpu.primitives import WinogradOutput
from neurun.ir.expr import Expr, scalar
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import I32, Tensor
from neurun.ir.view import View

P = TypeVar("P", bound=Primitive)


def is_quantized_arithmetic(primitive: Primitive) -> bool:
    """Whether it makes bytes of integers alone. Winograd's factors stay in sight, to become shifts."""
    if isinstance(primitive, WinogradOutput):
        return False
    reads_floats = any(view.dtype.kind == "f" and view.tensor.data is None for view in primitive.reads())
    return not reads_floats and any(expr.op is CpuOp.SATURATE for expr in primitive.expressions())


def with_loaded_constants(primitive: P) -> P:
    """Its numbers move from the code to the weights, which costs nothing where operands come from memory."""
    primitive = primitive.with_values(_spelled_out)
    by_type = defaultdict(list)
    for expr in primitive.expressions():
        if expr.op is Op.CONST:
            by_type[expr.dtype].append(expr)
    loads: dict[Expr, Expr] = {}
    for dtype, constants in by_type.items():
        table = View.of(Tensor.constant(np.array([each.value for each in constants], dtype)))
        loads |= {each: Expr(Op.LOAD, dtype, value=table.at(0, n)) for n, each in enumerate(constants)}
    return primitive.with_values(lambda expr: loads.get(expr, expr))


def _spelled_out(expr: Expr) -> Expr:
    """A number that a node holds becomes its operand."""
    if expr.op is CpuOp.SHIFTED:
        return expr.args[0] + expr.value
    if expr.op is CpuOp.SATURATE and expr.value:
        return Expr(expr.op, expr.dtype, (*expr.args, scalar(expr.value, I32)), 0)
    return expr
