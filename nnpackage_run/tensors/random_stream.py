"""Upstream's random inputs: C++ `minstd_rand` under libstdc++'s distributions, a block at a time."""

from __future__ import annotations

import math

import numpy as np

MODULUS = 2**31 - 1
MULTIPLIER = 48271
BLOCK = 1 << 15  # Draws made at once; their temporaries stay in cache.


class RandomStream:
    def __init__(self, seed: int = 1) -> None:
        self._state = seed % MODULUS or MODULUS - 1
        self._powers = np.array([MULTIPLIER], np.uint64)
        self._spare = np.empty(0, np.float32)  # Normal values come in pairs.

    def tensor(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        count = math.prod(shape)
        if dtype.kind == "f":
            values = self.normal(count)
        elif dtype.kind == "c":
            values = self.normal(2 * count).view(np.complex64)
        elif dtype.kind == "b":
            values = self.integers(count, 2)
        elif dtype.kind == "O":
            values = self.integers(count, 100).astype("S")
        elif dtype.itemsize <= 2:
            values = self._bell(count, np.iinfo(dtype))
        else:
            values = self.integers(count, 100)
        return values.astype(dtype, copy=False).reshape(shape)

    def normal(self, count: int) -> np.ndarray:
        """Mean 0 and deviation 2, by Marsaglia's polar method in float32."""
        values = np.empty(count + 1, np.float32)
        filled = len(self._spare)
        values[:filled] = self._spare
        while filled < count:
            # Never more pairs than are missing, so the stream stops where upstream's does.
            draws = self._draw(min(BLOCK, (count - filled + 1) // 2 * 2))
            units = np.minimum(draws.astype(np.float32), np.float32(2**31 - 128))
            points = units * np.float32(2.0**-30) - np.float32(1)
            squares = points * points
            radii = squares[0::2] + squares[1::2]
            (inside,) = np.nonzero((radii <= 1) & (radii > 0))
            radii, pairs = radii.take(inside), points.view(np.complex64).take(inside)
            # NumPy's float32 logarithm differs between CPUs; rounding the float64 one does not.
            factors = 2 * np.sqrt(-2 * np.log(radii, dtype=np.float64).astype(np.float32) / radii)
            end = filled + 2 * len(inside)
            np.multiply(pairs.imag, factors, out=values[filled:end:2])
            np.multiply(pairs.real, factors, out=values[filled + 1 : end : 2])
            filled = end
        self._spare = values[count:filled].copy()
        return values[:count]

    def integers(self, count: int, bound: int) -> np.ndarray:
        """Uniform from 0 up to, but not including, `bound`."""
        values = np.empty(count, np.int32)
        filled = 0
        while filled < count:
            drawn = self._draw(min(BLOCK, count - filled)) // ((MODULUS - 2) // bound)
            drawn = drawn[drawn < bound]
            values[filled : filled + len(drawn)] = drawn
            filled += len(drawn)
        return values

    def _bell(self, count: int, limits: np.iinfo) -> np.ndarray:
        """Upstream's rule for uint8, which spreads -5..5 over the type's range, for every narrow type."""
        span = limits.max - limits.min
        return np.clip((self.normal(count) + 5) * span / 10, 0, span).astype(np.int32) + limits.min

    def _draw(self, count: int) -> np.ndarray:
        """The next states, less one. State k is the present one times MULTIPLIER ** k."""
        while len(self._powers) < count:
            further = _multiply(self._powers, int(self._powers[-1]))
            self._powers = np.concatenate([self._powers, further])
        states = _multiply(self._powers[:count], self._state)
        self._state = int(states[-1])
        return states.view(np.int32) - 1


def _multiply(values: np.ndarray, factor: int) -> np.ndarray:
    """The products modulo 2**31 - 1. As 2**31 leaves 1, the high bits add to the low with no division."""
    products = values * factor
    folded = (products.astype(np.uint32) & MODULUS) + (products >> 31).astype(np.uint32)
    return np.minimum(folded, folded - MODULUS)
