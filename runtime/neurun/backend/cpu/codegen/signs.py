"""The "flip" of a byte's top bit, which turns int8 into uint8 in the same order, and back.

It nearly always folds into a neighbouring constant.
"""

from __future__ import annotations

import numpy as np

from neurun.backend.cpu.operations import CpuOp
from neurun.ir.expr import Expr, scalar
from neurun.ir.operations import Op
from neurun.ir.tensor import I8, U8


def shift_of(dtype: np.dtype) -> int:
    """What a flip adds to a value of this type."""
    return 128 if dtype == I8 else -128


def flipped(value: Expr) -> Expr:
    other, shift = U8 if value.dtype == I8 else I8, shift_of(value.dtype)
    match value.op:
        case CpuOp.FLIP:
            return value.args[0]
        case Op.CONST:
            return scalar(int(value.value) + shift, other)
        case CpuOp.SATURATE:
            return Expr(CpuOp.SATURATE, other, value.args, value.value + shift)
        case Op.MAX | Op.MIN:
            return Expr(value.op, other, tuple(map(flipped, value.args)))
        case CpuOp.PREDICATED:
            return Expr(value.op, other, (*value.args[:2], flipped(value.args[2])))
    return Expr(CpuOp.FLIP, other, (value,))


def fold_flips(expr: Expr) -> Expr:
    """A rule for `rewrite`. A widened flip is a sum, whose constant moves outward to join the next one."""
    first = expr.args[0] if expr.args else expr
    if expr.op is CpuOp.FLIP:
        return flipped(first)
    if expr.op is Op.CAST and first.op is CpuOp.FLIP and expr.dtype.kind == "i" and expr.dtype.itemsize > 1:
        return shifted(first.args[0].cast(expr.dtype), shift_of(first.args[0].dtype))
    if expr.op not in (Op.ADD, Op.SUB, Op.MUL) or not any(arg.op is CpuOp.SHIFTED for arg in expr.args):
        return expr
    (left, before), (right, after) = (
        (x.args[0], x.value) if x.op is CpuOp.SHIFTED else (x, 0) for x in expr.args
    )
    if expr.op is Op.MUL:
        return shifted(left * right, before * int(right.value)) if right.op is Op.CONST else expr
    sign = 1 if expr.op is Op.ADD else -1
    if right.op is Op.CONST:
        return shifted(left, before + sign * int(right.value))
    return shifted(Expr(expr.op, expr.dtype, (left, right)), before + sign * after)


def shifted(value: Expr, amount: int) -> Expr:
    """An integer plus a number, wrapping."""
    amount = np.int64(amount).astype(value.dtype).item()
    return Expr(CpuOp.SHIFTED, value.dtype, (value,), amount) if amount else value
