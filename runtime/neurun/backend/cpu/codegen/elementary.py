"""Elementary functions as formulas over basic arithmetic, since generated code calls no library.

The float32 coefficients are minimax fits; each function is within 4e-7 of its value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from neurun.backend.cpu.target import Target
from neurun.ir.expr import Expr, apply, floor, fma, maximum, minimum, round_even, scalar, select, walk
from neurun.ir.tensor import F32, F64, I32, I64

_EXP = (1.0, 0.9999997, 0.4999915, 0.16667636, 0.041897934, 0.008290315)
_EXP2 = (1.0, 0.6931513, 0.24016444, 0.055799916, 0.009017027, 0.0018671316)  # From 0 to 1.
_LOG2_TAIL = (-1.0, -1.1510913, -0.45925472, -0.052561173, 0.0073974672, -0.00052044912)
"""Of the normal distribution. The tail itself is within 3e-7, and past 14 it is zero."""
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


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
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
    return apply("ldexp", _polynomial(rest, series), exponent)


def _exp2(x: Expr, target: Target) -> Expr:
    if target.has_masks:  # Its instructions take the floor, and saturate, by themselves.
        return apply("ldexp", _polynomial(apply("fraction", x), _EXP2), x)
    x = minimum(maximum(x, -127), 128)  # Which give zero and infinity.
    whole = floor(x)
    return _polynomial(x - whole, _EXP2) * ((whole + (2**23 + 127)).bitcast(I32) << 23).bitcast(F32)


def _gelu(x: Expr, target: Target) -> Expr:
    size = abs(minimum(x, 14))  # Not bounded below, so that -inf gives NaN, as x times a gate does.
    return fma(-size, _exp2(_polynomial(size, _LOG2_TAIL), target), maximum(x, -0.0))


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
    wide = Expr("near_angle", F64, (x,))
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


_FORMULAS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "log": _log,
    "tanh": lambda x: _saturating(x, 9.0, *_TANH),
    "erf": lambda x: _saturating(x, 4.0, *_ERF),
    "sin": lambda x: _sine(x, 0.0),
    "cos": lambda x: _sine(x, 0.5),
    "pow": _pow,
}


def _is(expr: Expr, op: str, *constants: float | None) -> bool:
    """Whether it is this operation, with these constants wherever one is given."""
    pairs = zip(expr.args, constants, strict=False)
    return expr.op == op and all(n is None or (x.op == "const" and x.value == F32.type(n)) for x, n in pairs)


def peephole(expr: Expr, target: Target) -> Expr:
    """A rule for `rewrite`, before `expand`: activations and softmax have cheaper forms than their parts."""
    if expr.dtype != F32:
        return expr
    if expr.op == "exp" and expr.value == "rough":
        (x,) = expr.args
        return _exp2(x.args[0] * -math.log2(math.e) if x.op == "neg" else x * math.log2(math.e), target)
    for x, gate in (expr.args, expr.args[::-1]) if expr.op == "mul" else ():
        if _is(gate, "div", 1) and _is(gate.args[1], "add", None, 1) and x in walk([gate]):
            return x / gate.args[1]
        if _is(gate, "fma", None, 0.5, 0.5) and gate.args[0].op == "erf":
            (scaled,) = gate.args[0].args
            if _is(scaled, "mul", None, math.sqrt(0.5)) and scaled.args[0] is x:
                return _gelu(x, target)
    return expr


def expand(expr: Expr) -> Expr:
    """A rule for `rewrite`."""
    if expr.op not in _FORMULAS:
        return expr
    return _FORMULAS[expr.op](*(arg.cast(F32) for arg in expr.args)).cast(expr.dtype)
