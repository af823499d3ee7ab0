"""Elementary functions as formulas over basic arithmetic, since generated code calls no library.

The float32 coefficients are minimax fits; each function is within 4e-7 of its value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from neurun.backend.cpu.operations import CpuOp
from neurun.backend.cpu.target import Target
from neurun.ir.expr import (
    Expr,
    apply,
    fast_exp,
    floor,
    fma,
    maximum,
    minimum,
    round_even,
    scalar,
    select,
    walk,
)
from neurun.ir.operations import Op, Operation
from neurun.ir.tensor import F32, F64, I32, I64

_EXP = (1.0, 0.9999997, 0.4999915, 0.16667636, 0.041897934, 0.008290315)
_EXP2 = (1.0, 0.6931513, 0.24016444, 0.055799916, 0.009017027, 0.0018671316)  # From 0 to 1.
_LOG2_TAIL = (-1.0, -1.1510913, -0.45925472, -0.052561173, 0.0073974672, -0.00052044912)
"""Of the normal distribution. The tail itself is within 3e-7, and past 14 it is zero."""
_PIECES, _PIECE_WIDTH = 16, 0.36
_TANH = (
    (1.0, 0.13381028, 0.003495591, 2.0609124e-05, 1.3354715e-08),
    (1.0, 0.46714345, 0.025876993, 0.00032856394, 7.7765816e-07),
)
_ERF = (
    (1.1283791, 0.19354525, 0.053101774, 0.0038833537, 0.00028456637, 1.986784e-06),
    (1.0, 0.5048576, 0.11535008, 0.015207269, 0.001185574, 3.7420214e-05),
)
_SINE = (1.0, -0.16666657, 0.008333017, -0.00019806615, 2.600055e-06)
_UNIT_PLACE = 1.5 * 2**52  # Adding it rounds a float64 to a whole number.
_LN2_HIGH = 0.693359375  # Short enough that its product with an exponent is exact.
_PI_HIGH = 3.141592502593994  # Likewise, in float64. It is below pi, which keeps the sign of sin(-0).
_PI_LOW = 1.5099579909783765e-07


def _polynomial(x: Expr, coefficients: Sequence[float | Expr]) -> Expr:
    result = scalar(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


def _within(x: Expr, limit: float) -> Expr:
    return minimum(maximum(x, -limit), limit)


def _exp(x: Expr) -> Expr:
    x = _within(x, 105.0)  # Past this, float32 gives zero or infinity.
    exponent = round_even(x * math.log2(math.e))
    rest = fma(exponent, _LN2_HIGH - math.log(2), fma(exponent, -_LN2_HIGH, x))
    series = _EXP if x.dtype == F32 else [1 / math.factorial(n) for n in range(11)]
    return apply(CpuOp.LDEXP, _polynomial(rest, series), exponent)


def exp2(x: Expr, target: Target, factor: float = 1.0) -> Expr:
    """2 ** x, times a factor that costs nothing."""
    series = [factor * each for each in _EXP2]
    if target.has_masks:  # Its instructions take the floor, and saturate, by themselves.
        return apply(CpuOp.LDEXP, _polynomial(apply(CpuOp.FRACTION, x), series), x)
    x = minimum(maximum(x, -127), 128)  # Which give zero and infinity.
    whole = floor(x)
    return _polynomial(x - whole, series) * ((whole + (2**23 + 127)).bitcast(I32) << 23).bitcast(F32)


def _fast_exp(x: Expr, target: Target) -> Expr:
    return exp2(x.args[0] * -math.log2(math.e) if x.op is Op.NEG else x * math.log2(math.e), target)


def _gelu(x: Expr, target: Target) -> Expr:
    size = abs(minimum(x, 14))  # Not bounded below, so that -inf gives NaN, as x times a gate does.
    tail = _tail_in_pieces(size) if target.has_masks else exp2(_polynomial(size, _LOG2_TAIL), target)
    return fma(-size, tail, maximum(x, -0.0))


def _tail_in_pieces(size: Expr) -> Expr:
    """Half the multiply-adds, where a register holds one coefficient of all the pieces."""
    piece = fma(minimum(size, (_PIECES - 1) * _PIECE_WIDTH), 1 / _PIECE_WIDTH, 2**23).bitcast(I32)
    return _polynomial(size, [Expr(CpuOp.CHOOSE, F32, (piece,), each) for each in _tail_coefficients()])


@cache
def _tail_coefficients() -> list[tuple[float, ...]]:
    """Quartics through the normal distribution's tail at Chebyshev's nodes. The last piece is zero."""
    nodes = (np.arange(_PIECES - 1)[:, None] + np.cos(np.arange(1, 10, 2) * np.pi / 10) / 2) * _PIECE_WIDTH
    tails = np.vectorize(math.erfc)(nodes / math.sqrt(2)) / 2
    fits = np.linalg.solve(nodes[..., None] ** np.arange(5), tails[..., None])[..., 0]
    return [(*each, 0.0) for each in fits.T.astype(F32).tolist()]


def _log(x: Expr) -> Expr:
    facts, integer = np.finfo(x.dtype), I32 if x.dtype == F32 else I64
    tiny = x < facts.smallest_normal
    bits = select(tiny, x * 2.0**32, x).bitcast(integer)
    # Counting from the square root of a half leaves the mantissa near 1.
    exponent = (bits - int(np.sqrt(0.5, dtype=x.dtype).view(integer))) >> facts.nmant
    mantissa = (bits - (exponent << facts.nmant)).bitcast(x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(5 if x.dtype == F32 else 8)])
    power = exponent.cast(I32).cast(x.dtype) - tiny.cast(x.dtype) * 32
    finite = fma(power, math.log(2), ratio * series)
    return select(
        x > 0, select(x < math.inf, finite, x), select(x.equals(0), scalar(-math.inf, x.dtype), math.nan)
    )


def _saturating(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    x = _within(x, limit)
    square = x * x
    return _within(x * _polynomial(square, numerator) / _polynomial(square, denominator), 1.0)


def _sine(x: Expr, phase: float) -> Expr:
    """sin(x + phase * pi). The angle is reduced in float64."""
    wide = Expr(CpuOp.NEAR_ANGLE, F64, (x,))
    # Its last bit tells whether the turns are odd.
    marked = fma(wide, 1 / math.pi, phase) + _UNIT_PLACE if phase else fma(wide, 1 / math.pi, _UNIT_PLACE)
    turns = marked - _UNIT_PLACE - phase
    rest = fma(turns, -_PI_LOW, fma(turns, -_PI_HIGH, wide))
    angle = (rest.bitcast(I64) ^ marked.bitcast(I64) << 63).bitcast(F64).cast(F32)
    return angle * _polynomial(angle * angle, _SINE)


def _is_odd(whole: Expr) -> Expr:
    return ~(round_even(whole * 0.5) * 2).equals(whole)


def _pow(base: Expr, exponent: Expr) -> Expr:
    """In float64, so that a result that float32 can hold exactly comes out exactly."""
    size = _exp(_log(abs(base).cast(F64)) * exponent.cast(F64)).cast(F32)
    whole = round_even(exponent).equals(exponent)
    signed = select((base.bitcast(I32) < 0) & whole & _is_odd(exponent), -size, size)
    defined = select((base < 0) & (base > -math.inf) & ~whole, math.nan, signed)
    unit = base.equals(1) | exponent.equals(0) | (base.equals(-1) & abs(exponent).equals(math.inf))
    return select(unit, 1.0, defined)


def fuse_silu(expr: Expr) -> Expr:
    """A rule for `rewrite`. Models spell SiLU as a product with a logistic gate; one division does both."""
    for x, gate in (expr.args, expr.args[::-1]) if expr.op is Op.MUL else ():
        if gate.op is Op.LOGISTIC and x in walk([gate]):
            return x / (fast_exp(-gate.args[0]) + 1)
    return expr


def approximate(expr: Expr, target: Target) -> Expr:
    """A rule for `rewrite`: each elementary function in basic arithmetic."""
    if not expr.op.elementary:
        return expr
    formulas: dict[Operation, Callable[..., Expr]] = {
        Op.EXP: _exp,
        Op.FAST_EXP: lambda x: _fast_exp(x, target),
        Op.LOGISTIC: lambda x: 1 / (_fast_exp(-x, target) + 1),
        Op.GELU: lambda x: _gelu(x, target),
        Op.LOG: _log,
        Op.TANH: lambda x: _saturating(x, 9.0, *_TANH),
        Op.ERF: lambda x: _saturating(x, 4.0, *_ERF),
        Op.SIN: lambda x: _sine(x, 0.0),
        Op.COS: lambda x: _sine(x, 0.5),
        Op.POW: _pow,
    }
    return formulas[expr.op](*(arg.cast(F32) for arg in expr.args)).cast(expr.dtype)
