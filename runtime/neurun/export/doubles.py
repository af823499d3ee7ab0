"""The exponential and the logarithm of one float64, for exported code, which has no libm."""

from __future__ import annotations

import math
from collections.abc import Sequence

from neurun.backend.cpu.llvm.values import Value
from neurun.ir.tensor import F64, I32, I64

# ln 2, in two parts. The first has so few bits that its multiples are exact.
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_MANTISSA_BITS, _BIAS = 52, 1023


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.function.constant(coefficients[-1], F64)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def exp(x: Value) -> Value:
    """Within about one unit in the last place."""
    bounded = x.maximum(-750.0).minimum(750.0)
    halvings = (x.equals(x).choose(bounded, 0.0) / math.log(2) + (x < 0.0).choose(*_halves(x))).cast(I32)
    rest = bounded - halvings.cast(F64) * _LN2_HIGH - halvings.cast(F64) * _LN2_LOW
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(14)])
    for part in (halvings >> 1, halvings - (halvings >> 1)):  # The whole power may be out of range.
        result = result * ((part + _BIAS).cast(I64) << _MANTISSA_BITS).bitcast(F64)
    return result


def _halves(x: Value) -> list[Value]:
    return [x.function.constant(half, F64) for half in (-0.5, 0.5)]


def log(x: Value) -> Value:
    """Of a positive, normal number; good to ten digits."""
    bits = x.bitcast(I64)
    mantissa = (bits & (1 << _MANTISSA_BITS) - 1 | _BIAS << _MANTISSA_BITS).bitcast(F64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = _polynomial(ratio * ratio, [2 / power for power in range(1, 22, 2)])
    return ((bits >> _MANTISSA_BITS).cast(I32) - _BIAS).cast(F64) * math.log(2) + ratio * series
