"""Takes whole turns out of huge angles, in a branch that ordinary ones never enter."""

from __future__ import annotations

import math

from neurun.backend.cpu.codegen import armv7
from neurun.backend.cpu.llvm.values import Value, mangled
from neurun.ir.tensor import BOOL, F64

_NEAR = 2.0**24  # Up to here, pi in two parts is enough.
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107  # Times 2 ** 196.
_PIECES = [math.ldexp((_TURNS_PER_RADIAN >> bit) % 2**28, bit - 196) for bit in range(168, -1, -28)]
"""Of 1 / (2 pi), largest first. Each is so short that its product with a float32 is exact in float64."""


def near_angle(angle: Value) -> Value:
    """A float64 with the same sine and cosine as a float32, and no larger than `_NEAR`."""
    f, wide = angle.function, angle.cast(F64)

    def fraction(turns: Value) -> Value:
        return turns - (armv7.rounded if f.is_armv7 else f.generic)("roundeven", turns)

    far = any_far = f.generic("fabs", angle) > _NEAR
    if far.lanes > 1:
        any_far = f.call(f"llvm.vector.reduce.or.{mangled(far)}", BOOL, 1, far)

    def reduced() -> Value:
        turns = fraction(wide * _PIECES[0])
        for piece in _PIECES[1:]:
            turns = fraction(turns + fraction(wide * piece))
        return far.choose(turns * math.tau, wide)

    return f.replaced(wide, any_far, reduced)
