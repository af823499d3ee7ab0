"""Exact requantisation in four float32 operations, where a fused multiply-add can round toward zero.

Both of TFLite's rules give sign(x) * floor(|x| * slope + offset). The slope is split into two float32
parts, so the result can be wrong only for the integer nearest to each step. Those are all tried when
compiling, and a layer for which any fails keeps its integer formula.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from neurun.ir.expr import Expr, apply, fma, load, scalar
from neurun.ir.tensor import F32, F64, I32, I64, Tensor
from neurun.ir.view import View

LEAST_SLOPE = 2.0**-15  # Below it, sums that do not saturate may not be exact in float32.
NUDGES = (0, 1, -1, 2, -2)  # Of the offset, in units of its last place.


class Rule(NamedTuple):
    """The arrays hold an element for each channel. `exact(sums, channels)` leaves out the zero point."""

    value: Expr
    slope: np.ndarray
    offset: np.ndarray
    zero_point: int
    exact: Callable[[np.ndarray, np.ndarray], np.ndarray]
    layout: View | None  # How the arrays are read; None if they have one element.


def _parameters(*terms: Expr) -> tuple[list[np.ndarray], View | None] | None:
    """The values of constants that are scalars, or are all read alike."""
    views = [term.value for term in terms if term.op == "load"]
    if any(term.op not in ("const", "load") for term in terms) or any(v.tensor.data is None for v in views):
        return None
    if len({(view.tensor.size, *view[1:]) for view in views}) > 1:
        return None
    arrays = [
        np.reshape(term.value.tensor.value if term.op == "load" else term.value, (-1, 1)) for term in terms
    ]
    return list(np.broadcast_arrays(*arrays)), views[0] if views else None


def _rounding_once(expr: Expr) -> Rule | None:
    product, zero = (expr.args[0], expr.args[1]) if expr.op == "add" else (expr, scalar(0, I32))
    if product.op != "round_product" or zero.op != "const" or not (found := _parameters(product.args[1])):
        return None
    (slope,), layout = found

    def exact(sums: np.ndarray, channels: np.ndarray) -> np.ndarray:
        return np.trunc(sums * slope[channels] + np.copysign(np.nextafter(0.5, 0), sums))

    return Rule(product.args[0], slope, np.full_like(slope, 0.5), int(zero.value), exact, layout)


def _rounding_twice(expr: Expr) -> Rule | None:
    """The two forms of `fixed_point.requantize`."""
    product, shift = expr.args if expr.op == "shr" else (expr, scalar(0, I32))
    signed = product.op == "add" and product.args[0].op == "multiply_high"
    if signed:
        product, sign = product.args
        if sign.op != "shr" or sign.args[0] is not product.args[0] or sign.args[1].value != 31:
            return None
    if (
        product.op != "multiply_high"
        or product.value != 32 - signed
        or not (found := _parameters(*product.args[1:], shift))
    ):
        return None
    (mantissa, addend, bits), layout = found
    bits = bits.astype(I64) + product.value
    zero_points = addend >> bits
    addend = addend - (zero_points << bits)
    if np.ptp(zero_points):
        return None

    def exact(sums: np.ndarray, channels: np.ndarray) -> np.ndarray:
        whole = sums.astype(I64)
        return (whole * mantissa[channels] + addend[channels] + signed * (whole >> 63 << 31)) >> bits[
            channels
        ]

    return Rule(
        product.args[0], mantissa / 2.0**bits, addend / 2.0**bits, int(zero_points.flat[0]), exact, layout
    )


def in_floats(expr: Expr, low: int, high: int) -> tuple[Expr, int] | None:
    """An expression and a zero point whose sum equals `expr` wherever that lies in [low, high]."""
    rule = _rounding_once(expr) or _rounding_twice(expr)
    if (
        rule is None
        or rule.slope.min() < LEAST_SLOPE
        or rule.slope.max() >= 1
        or np.abs(rule.offset - 0.625).max() > 0.125
    ):
        return None
    levels = np.arange(low - rule.zero_point, high - rule.zero_point + 1)
    coarse = rule.slope.astype(F32)
    fine, offset = (rule.slope - coarse).astype(F32), rule.offset.astype(F32)
    unsolved = np.arange(len(coarse))
    for nudge in NUDGES:
        offset[unsolved] = rule.offset[unsolved].astype(F32) + F32.type(nudge * 2.0**-24)
        # A negative level is left when the magnitude reaches it, so both signs share the steps.
        sizes = np.rint((np.abs(levels) + (levels == 0) - rule.offset[unsolved]) / rule.slope[unsolved])
        small = (sizes * fine[unsolved].astype(F64) + offset[unsolved]).astype(F32)
        signs = np.where(levels < 0, -1, 1)
        wrong = np.trunc(sizes * coarse[unsolved] + small) * signs != rule.exact(sizes * signs, unsolved)
        unsolved = unsolved[wrong.any(1)]
        if not unsolved.size:
            break
    else:
        return None

    def parameter(values: np.ndarray) -> Expr:
        if rule.layout is None or not np.ptp(values):
            return scalar(values.flat[0], F32)
        return load(rule.layout._replace(tensor=Tensor.constant(values)))

    value, start = rule.value.cast(F32), parameter(offset)
    start = apply("copysign", start, value) if levels[0] < 0 else start
    small_part = fma(value, parameter(fine), start) if fine.any() else start
    total = apply("fma_toward_zero", value, parameter(coarse), small_part)
    return total.cast(I32), rule.zero_point
