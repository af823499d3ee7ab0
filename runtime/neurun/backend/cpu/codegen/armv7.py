"""What 32-bit Arm has no instruction for, and LLVM would leave to a library."""

from __future__ import annotations

import numpy as np

from neurun.backend.cpu.llvm.values import Value
from neurun.ir.tensor import F32, F64, I32, I64, U64

_U32 = np.dtype(np.uint32)


def rounded(name: str, value: Value) -> Value:
    """LLVM's "floor", "ceil" or "roundeven". Adding a large number rounds the fraction away."""
    f = value.function
    if value.dtype.itemsize == 2:
        return rounded(name, value.cast(F32)).cast(value.dtype)
    size, large = f.generic("fabs", value), 2.0 ** np.finfo(value.dtype).nmant
    whole = f.generic("copysign", size + large - large, value)
    if name == "floor":
        whole = (whole > value).choose(whole - 1.0, whole)
    elif name == "ceil":
        whole = f.generic("copysign", (whole < value).choose(whole + 1.0, whole), value)
    return (size < large).choose(whole, value)


def wide_to_float(value: Value, dtype: np.dtype) -> Value:
    if dtype != F64:  # Bits that float64 would round away must still count when it is rounded again.
        is_large = ((value >> 53) + int(value.dtype == I64)).cast(U64) > int(value.dtype == I64)
        value = is_large.choose(((value & 0x7FF) + 0x7FF | value) & -0x800, value)
    high = (value >> 32).cast(I32 if value.dtype == I64 else _U32)
    return (high.cast(F64) * 2.0**32 + value.cast(_U32).cast(F64)).cast(dtype)


def float_to_wide(value: Value, dtype: np.dtype) -> Value:
    size = value.function.generic("fabs", value.cast(F64))
    high = (size * 2.0**-32).cast(_U32)
    whole = high.cast(dtype) << 32 | (size - high.cast(F64) * 2.0**32).cast(_U32).cast(dtype)
    return (value < 0.0).choose(0 - whole, whole)


def divide_wide(dividend: Value, divisor: Value) -> Value:
    """Toward zero, by long division."""
    f = dividend.function
    dividend, divisor = f.alike(dividend, divisor)
    rest, by = ((each < 0).choose(0 - each, each).cast(U64) for each in (dividend, divisor))
    carried = [f.constant(0, U64, rest.lanes), rest]
    for done in f.loop(64, carry=carried):
        (quotient, rest), bit = carried, (f.constant(63) - done).cast(U64)
        fits = rest >> bit >= by
        carried[:] = quotient << 1 | fits.cast(U64), fits.choose(rest - (by << bit), rest)
    quotient = carried[0].cast(dividend.dtype)
    return ((dividend < 0) ^ (divisor < 0)).choose(0 - quotient, quotient)
