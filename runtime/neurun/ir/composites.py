"""The operations that are defined by others. A backend expands those that it has no better way for."""

from __future__ import annotations

import math
from typing import NamedTuple

from neurun.ir.expr import Expr, erf, fast_exp, fma, maximum, minimum, multiply_high, round_product
from neurun.ir.operations import Op

COMPOSITES = frozenset({Op.LOGISTIC, Op.GELU, Op.REQUANTIZE, Op.REQUANTIZE_ONCE})


class OutputRange(NamedTuple):
    """A requantisation adds the zero point, and clamps to [low, high]."""

    zero_point: int
    low: int
    high: int

    @property
    def signed(self) -> bool:
        """Whether any negative value outlasts the clamp."""
        return self.low < self.zero_point


def expand(expr: Expr) -> Expr:
    """A rule for `rewrite`: a composite in plain operations, and any other node as it is."""
    if expr.op not in COMPOSITES:
        return expr
    x, *parameters = expr.args
    match expr.op:
        case Op.LOGISTIC:
            return 1 / (fast_exp(-x) + 1)
        case Op.GELU:
            return x * fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
        case Op.REQUANTIZE_ONCE:
            scaled = round_product(x, *parameters) + expr.value.zero_point
        case _:
            # The addend holds both roundings and the zero point. Negative halves need a nudge.
            mantissa, addend, shift = parameters
            product = multiply_high(x, mantissa, addend, 31 if expr.value.signed else 32)
            scaled = (product + (x >> 31) if expr.value.signed else product) >> shift
    return minimum(maximum(scaled, expr.value.low), expr.value.high).cast(expr.dtype)
