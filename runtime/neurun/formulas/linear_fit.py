"""Finds a cheap formula for an 8-bit sum, and proves on every pair of inputs that it is exact."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from neurun.ir.expr import Expr
from neurun.ir.tensor import I32, I64


class Plane(NamedTuple):
    left: int
    right: int
    offset: int
    shift: int

    def at(self, left: Expr, right: Expr) -> Expr:
        return (left.cast(I32) * self.left + right.cast(I32) * self.right + self.offset) >> self.shift


def fit_plane(
    results: np.ndarray, values: np.ndarray, slopes: tuple[float, float], bounds: tuple[int, int]
) -> Plane | None:
    """A plane that, clamped to `bounds`, gives results[i, j] at (values[i], values[j]); or None."""
    steepness = 256 * (abs(slopes[0]) + abs(slopes[1])) + 256
    shift = 32 - int(steepness).bit_length()
    if shift < 16:
        return None
    values, wanted = values.astype(I64), results.astype(I64)
    for bits in shift, shift - 1, shift - 2:
        # A result on a bound only limits the plane from one side.
        floors = np.where(wanted > bounds[0], wanted << bits, -(2**40))
        ceilings = np.where(wanted < bounds[1], (wanted + 1) << bits, 2**40)
        for nudges in itertools.product((0, -1, 1), repeat=2):
            left, right = (
                round(slope * 2**bits) + nudge for slope, nudge in zip(slopes, nudges, strict=True)
            )
            heights = np.add.outer(values * left, values * right)
            offset = int((floors - heights).max())
            if max(-heights.min() - offset, heights.max() + offset, abs(offset)) >= 2**31:
                break
            if offset < (ceilings - heights).min():
                return Plane(left, right, offset, bits)
    return None
