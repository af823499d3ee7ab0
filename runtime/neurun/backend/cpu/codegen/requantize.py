"""Exact requantisation in few instructions. Each form gives an int32 that equals it less its zero point,
wherever that is not clamped.

Both of TFLite's rules give sign(x) * floor(|x| * slope + offset). A form with nearly that slope can be wrong
only for the integer nearest to each step. Those are all tried when compiling, and a layer for which any fails
keeps its definition.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.operations import CpuOp
from neurun.ir.expr import Expr, apply, fma, load, multiply_high, scalar
from neurun.ir.operations import Op
from neurun.ir.tensor import F32, F64, I32, I64, Tensor
from neurun.ir.view import View

LEAST_SLOPE = 2.0**-15  # Below it, sums that do not saturate may not be exact in float32.
NUDGES = (0, 1, -1, 2, -2)  # Of a parameter, in units of its last place.


class Rule(NamedTuple):
    """The arrays hold an element for each channel. `exact(sums, channels)` leaves out the zero point."""

    slope: np.ndarray
    offset: np.ndarray
    exact: Callable[[np.ndarray, np.ndarray], np.ndarray]
    layout: View | None  # How the arrays are read; None if they have one element.


def _parameters(*terms: Expr) -> tuple[list[np.ndarray], View | None] | None:
    """The values of constants that are scalars, or are all read alike."""
    views = [term.value for term in terms if term.op is Op.LOAD]
    if any(term.op not in (Op.CONST, Op.LOAD) for term in terms) or any(v.tensor.data is None for v in views):
        return None
    if len({(view.tensor.size, *view[1:]) for view in views}) > 1:
        return None
    arrays = [
        np.reshape(term.value.tensor.value if term.op is Op.LOAD else term.value, (-1, 1)) for term in terms
    ]
    return list(np.broadcast_arrays(*arrays)), views[0] if views else None


def _rule(expr: Expr) -> Rule | None:
    if not (found := _parameters(*expr.args[1:])):
        return None
    arrays, layout = found
    if expr.op is Op.REQUANTIZE_ONCE:
        (slope,) = arrays

        def once(sums: np.ndarray, channels: np.ndarray) -> np.ndarray:
            return np.trunc(sums * slope[channels] + np.copysign(np.nextafter(0.5, 0), sums))

        return Rule(slope, np.full_like(slope, 0.5), once, layout)
    (mantissa, addend, shift), signed = arrays, expr.value.signed
    bits = shift.astype(I64) + (31 if signed else 32)
    addend = addend - (expr.value.zero_point << bits)

    def twice(sums: np.ndarray, channels: np.ndarray) -> np.ndarray:
        whole = sums.astype(I64)
        nudge = whole >> 63 << 31 if signed else 0
        return (whole * mantissa[channels] + addend[channels] + nudge) >> bits[channels]

    return Rule(mantissa / 2.0**bits, addend / 2.0**bits, twice, layout)


def _parameter(values: np.ndarray, layout: View | None) -> Expr:
    if layout is None or not np.ptp(values):
        return scalar(values.flat[0], values.dtype)
    return load(layout._replace(tensor=Tensor.constant(values)))


def _sums_at_steps(rule: Rule, levels: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Magnitudes: a negative level is left when one reaches it, so both signs share the steps."""
    return np.rint((np.abs(levels) + (levels == 0) - rule.offset[channels]) / rule.slope[channels])


def by_rounding_instructions(expr: Expr) -> Expr | None:
    """Arm's multiplication and shift are TFLite's two roundings, but for negative halves."""
    if expr.op is Op.REQUANTIZE_ONCE:
        return _by_one_rounding(expr)
    value, mantissa, _, shift = expr.args
    if not (found := _parameters(shift)):
        return None
    (counts,), layout = found
    product = multiply_high(value, mantissa, 1 << 30, 31)
    nudged, counts = (product + (product >> 31), counts) if expr.value.signed else (product, counts + 1)
    return apply(CpuOp.ROUNDING_SHIFT_LEFT, nudged, _parameter(-counts.astype(I32), layout))


def _by_one_rounding(expr: Expr) -> Expr | None:
    """The multiplication rounds down instead, and the slope is cut to 31 bits."""
    rule, (zero_point, low, high) = _rule(expr), expr.value
    if rule is None or rule.slope.min() < 2.0**-22 or rule.slope.max() >= 0.49:
        return None
    levels = np.arange(low - zero_point, high - zero_point + 1)
    fraction, exponent = np.frexp(rule.slope)
    nearest, bits = np.rint(fraction * 2**31).astype(I64), 31 - exponent.astype(I64)
    mantissa, unsolved = nearest.copy(), np.arange(len(nearest))
    for nudge in NUDGES:
        mantissa[unsolved] = np.minimum(nearest[unsolved] + nudge, 2**31 - 1)
        sums = _sums_at_steps(rule, levels, unsolved).astype(I64) * np.where(levels < 0, -1, 1)
        results = (sums * mantissa[unsolved] + (1 << bits[unsolved] - 1)) >> bits[unsolved]
        unsolved = unsolved[(results != rule.exact(sums, unsolved)).any(1)]
        if not unsolved.size:
            product = multiply_high(expr.args[0], _parameter(mantissa.astype(I32), rule.layout), 0, 31)
            return apply(CpuOp.ROUNDING_SHIFT_LEFT, product, _parameter(exponent.astype(I32), rule.layout))
    return None


def join_shift_and_narrowing(expr: Expr) -> Expr:
    """A rule for `rewrite`, where channels have their own shifts. LLVM joins them where all share one."""
    if expr.op is not CpuOp.SATURATE or expr.args[0].op is not CpuOp.ROUNDING_SHIFT_LEFT:
        return expr
    value, count = expr.args[0].args
    if count.op is not Op.LOAD:
        return expr
    counts = _parameter(count.value.tensor.value + 17, count.value)
    return Expr(CpuOp.SHIFT_AND_SATURATE, expr.dtype, (value, counts), expr.value)


def in_floats(expr: Expr) -> Expr | None:
    """Four operations, with the slope in two float32 parts, where a multiply-add can round toward zero."""
    rule, (zero_point, low, high) = _rule(expr), expr.value
    if (
        rule is None
        or rule.slope.min() < LEAST_SLOPE
        or rule.slope.max() >= 1
        or np.abs(rule.offset - 0.625).max() > 0.125
    ):
        return None
    levels = np.arange(low - zero_point, high - zero_point + 1)
    coarse = rule.slope.astype(F32)
    fine, offset = (rule.slope - coarse).astype(F32), rule.offset.astype(F32)
    unsolved = np.arange(len(coarse))
    for nudge in NUDGES:
        offset[unsolved] = rule.offset[unsolved].astype(F32) + F32.type(nudge * 2.0**-24)
        sizes = _sums_at_steps(rule, levels, unsolved)
        small = (sizes * fine[unsolved].astype(F64) + offset[unsolved]).astype(F32)
        signs = np.where(levels < 0, -1, 1)
        wrong = np.trunc(sizes * coarse[unsolved] + small) * signs != rule.exact(sizes * signs, unsolved)
        unsolved = unsolved[wrong.any(1)]
        if not unsolved.size:
            break
    else:
        return None
    value, start = expr.args[0].cast(F32), _parameter(offset, rule.layout)
    start = apply(CpuOp.COPYSIGN, start, value) if levels[0] < 0 else start
    small_part = fma(value, _parameter(fine, rule.layout), start) if fine.any() else start
    total = apply(CpuOp.FMA_TOWARD_ZERO, value, _parameter(coarse, rule.layout), small_part)
    return total.cast(I32)
