"""The "flip" of a byte's top bit, which turns int8 into uint8 in the same order, and back.

It nearly always folds into a neighbouring constant.
"""

from __future__ import annotations

import numpy as np

from neurun.ir.expr import Expr, scalar
from neurun.ir.tensor import I8, U8


def shift_of(dtype: np.dtype) -> int:
    """What a flip adds to a value of this type."""
    return 128 if dtype == I8 else -128


def flipped(value: Expr) -> Expr:
    other, shift = U8 if value.dtype == I8 else I8, shift_of(value.dtype)
    match value.op:
        case "flip":
            return value.args[0]
        case "const":
            return scalar(int(value.value) + shift, other)
        case "saturate":
            return Expr("saturate", other, value.args, value.value + shift)
        case "max" | "min":
            return Expr(value.op, other, tuple(map(flipped, value.args)))
        case "predicated":
            return Expr(value.op, other, (*value.args[:2], flipped(value.args[2])))
    return Expr("flip", other, (value,))


def fold_flips(expr: Expr) -> Expr:
    """A rule for `rewrite`. A widened flip is a sum, whose constant moves outward to join the next one."""
    first = expr.args[0] if expr.args else expr
    if expr.op == "flip":
        return flipped(first)
    if expr.op == "cast" and first.op == "flip" and expr.dtype.kind == "i" and expr.dtype.itemsize > 1:
        return shifted(first.args[0].cast(expr.dtype), shift_of(first.args[0].dtype))
    if expr.op not in ("add", "sub", "mul") or not any(arg.op == "shifted" for arg in expr.args):
        return expr
    (left, before), (right, after) = (
        (x.args[0], x.value) if x.op == "shifted" else (x, 0) for x in expr.args
    )
    if expr.op == "mul":
        return shifted(left * right, before * int(right.value)) if right.op == "const" else expr
    sign = 1 if expr.op == "add" else -1
    if right.op == "const":
        return shifted(left, before + sign * int(right.value))
    return shifted(Expr(expr.op, expr.dtype, (left, right)), before + sign * after)


def shifted(value: Expr, amount: int) -> Expr:
    """An integer plus a number, wrapping."""
    amount = np.int64(amount).astype(value.dtype).item()
    return Expr("shifted", value.dtype, (value,), amount) if amount else value
