"""Instruction selection: rewrites expressions into the operations that `arithmetic` renders."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from neurun.backend.cpu.codegen.elementary import approximate, fuse_silu
from neurun.backend.cpu.codegen.parameters import is_quantized_arithmetic, with_loaded_constants
from neurun.backend.cpu.codegen.requantize import (
    by_rounding_instructions,
    in_floats,
    join_shift_and_narrowing,
)
from neurun.backend.cpu.codegen.signs import fold_flips, shifted
from neurun.backend.cpu.operations import CpuOp
from neurun.backend.cpu.primitives import is_table
from neurun.backend.cpu.target import Target
from neurun.ir.composites import expand
from neurun.ir.expr import Expr, maximum, minimum, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import F32, I8, I16, I32, U8

P = TypeVar("P", bound=Primitive)


def select_instructions(primitive: P, target: Target) -> P:
    if any(expr.op is Op.LOGISTIC for expr in primitive.expressions()):
        primitive = primitive.with_values(fuse_silu)

    def select(expr: Expr) -> Expr:
        if expr.dtype.kind == "f":
            return approximate(expr, target)
        return fold_flips(_narrowing(_rounding(_requantization(expr, target), target)))

    selected = primitive.with_values(select)
    if target.is_x86 and is_quantized_arithmetic(selected):
        return with_loaded_constants(selected)
    if not target.is_aarch64:
        return selected
    if "weights" in selected.operands:
        selected = selected.with_values(_rectified)
    return selected.with_values(lambda e: join_shift_and_narrowing(_in_few_bits(e)))


def _rectified(expr: Expr) -> Expr:
    """The sign of a sum of products that is zero depends on their order, so it need not be kept."""
    match expr:
        case Expr(op=Op.MAX, args=(value, Expr(op=Op.CONST, value=0) as zero)) if expr.dtype.kind == "f":
            if not np.signbit(zero.value) and any(each.op is Op.ACCUMULATOR for each in walk([value])):
                return Expr(CpuOp.RECTIFY, expr.dtype, (value,))
    return expr


def _requantization(expr: Expr, target: Target) -> Expr:
    """The target's best way to requantise, or else the definition."""
    if expr.op not in (Op.REQUANTIZE, Op.REQUANTIZE_ONCE):
        return expr
    zero_point, low, high = expr.value
    shorter = in_floats if target.has_masks else None if target.is_x86 else by_rounding_instructions
    if shorter and _fits_a_byte(low, high, expr.dtype) and (scaled := shorter(expr)) is not None:
        return _saturated(scaled, zero_point, low, high, expr.dtype)
    return expand(expr)


def _rounding(expr: Expr, target: Target) -> Expr:
    """aarch64 and x86 round as they convert."""
    if target.is_x86:
        return _rounded_to_a_byte(expr)
    if target.is_aarch64 and expr.op is Op.CAST and expr.dtype == I32:
        (rounded,) = expr.args
        if rounded.op is Op.ROUND_EVEN and rounded.dtype == F32:
            return Expr(CpuOp.NEAREST_INTEGER, I32, rounded.args)
    return expr


def _rounded_to_a_byte(expr: Expr) -> Expr:
    """NaN, like any float far below, converts to the least int32, so the lower bound can come afterwards."""
    match expr:
        case Expr(op=Op.CAST, args=(Expr(op=Op.CAST, args=(Expr(op=Op.ROUND_EVEN, args=(bounded,)),)),)):
            match bounded:
                case Expr(op=Op.MIN, args=(Expr(op=Op.MAX, args=(low, value)), high)) if (
                    (value.dtype, expr.args[0].dtype, expr.dtype) == (F32, I32, I8)
                    and low.op is high.op is Op.CONST
                    and (low.value, high.value) == (-128, 127)
                ):
                    whole = Expr(CpuOp.NEAREST_INTEGER, I32, (minimum(value, high),))
                    return Expr(CpuOp.SATURATE, I8, (whole,), 0)
    return expr


def _narrowing(expr: Expr) -> Expr:
    """Any clamp of an int32 that is cast to a byte saturates."""
    match expr:
        case Expr(op=Op.MUL, args=(factor, Expr(op=Op.CONST) as constant)):
            return Expr(Op.MUL, expr.dtype, (_kept_wide(factor), constant))
        case Expr(op=Op.CAST, args=(Expr(op=Op.MIN, args=(Expr(op=Op.MAX, args=(value, low)), high)),)):
            known = value.dtype == I32 and low.op is high.op is Op.CONST
            if known and _fits_a_byte(low.value, high.value, expr.dtype):
                return _saturated(value, 0, low.value, high.value, expr.dtype)
    return expr


def _moved_byte(expr: Expr) -> tuple[Expr, int] | None:
    """The byte and the number that an int32 is the sum of."""
    match expr:
        case Expr(op=Op.CAST, args=(byte,)) if expr.dtype == I32 and byte.dtype in (I8, U8):
            return byte, 0
        case Expr(op=Op.CAST, args=(word,)) if (
            expr.dtype == I32 and word.op is CpuOp.SHIFTED and word.dtype == I16
        ):
            widened = word.args[0]
            is_byte = widened.op is Op.CAST and widened.args[0].dtype in (I8, U8) and abs(word.value) <= 256
            return (widened.args[0], word.value) if is_byte else None
        case Expr(op=CpuOp.SHIFTED, args=(inner,)):
            amount = expr.value
        case Expr(op=Op.ADD | Op.SUB, args=(inner, Expr(op=Op.CONST) as constant)) if expr.dtype == I32:
            amount = int(constant.value) if expr.op is Op.ADD else -int(constant.value)
        case _:
            return None
    found = _moved_byte(inner)
    return found and (found[0], found[1] + amount)


def _in_few_bits(expr: Expr) -> Expr:
    """NEON widens in steps. A zero point comes off in the first of them, and a table's index needs none."""
    if expr.op is Op.LOOKUP and is_table(expr.value) and expr.dtype.itemsize == 1:
        if moved := _moved_byte(expr.args[0]):
            return Expr(Op.LOOKUP, expr.dtype, (shifted(moved[0].cast(U8), moved[1]),), expr.value)
    elif (moved := _moved_byte(expr)) and 0 < abs(moved[1]) <= 256:
        return shifted(moved[0].cast(I16), moved[1]).cast(I32)
    return expr


def _fits_a_byte(low: int, high: int, dtype: np.dtype) -> bool:
    return dtype in (I8, U8) and np.iinfo(dtype).min <= low <= high <= np.iinfo(dtype).max


def _saturated(value: Expr, offset: int, low: int, high: int, dtype: np.dtype) -> Expr:
    """Narrows first, since a clamp on bytes takes fewer instructions."""
    byte, limits = Expr(CpuOp.SATURATE, dtype, (value,), offset), np.iinfo(dtype)
    byte = maximum(byte, low) if low > limits.min else byte
    return minimum(byte, high) if high < limits.max else byte


def _kept_wide(factor: Expr) -> Expr:
    """A byte that is narrowed only to be widened again, as before a residual sum, is just clamped."""
    if factor.op is not Op.CAST or factor.dtype != I32 or (byte := factor.args[0]).op is not CpuOp.SATURATE:
        return factor
    limits, offset = np.iinfo(byte.dtype), byte.value
    return shifted(minimum(maximum(byte.args[0], limits.min - offset), limits.max - offset), offset)
