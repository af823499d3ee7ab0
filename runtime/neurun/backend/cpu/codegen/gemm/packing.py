"""Lays constant weights out in the order in which the microkernel reads them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.ir.view import ceil_div

PIECE_BYTES = 1 << 20  # Several passes over so much find it in cache, and their temporaries are reused.


def pieces(weights: np.ndarray, panel: int = 1) -> Iterator[tuple[slice, slice]]:
    """Cuts (matrices, columns, ...) into runs of whole matrices, or of whole panels of one, in order."""
    count, columns = weights.shape[:2]
    width = panel * ceil_div(PIECE_BYTES, panel * math.prod(weights.shape[2:]) * weights.itemsize)
    together = max(1, width // columns)
    for matrix in range(0, count, together):
        for first in range(0, columns, width):
            yield slice(matrix, matrix + together), slice(first, first + width)


def last_iteration_start(k_extent: int, unit: int) -> int:
    """Where the last K iteration of `unit` elements starts: it steps back rather than pass the end."""
    return max(0, k_extent - unit)


def pack(weights: np.ndarray, panel: int, across: int, unit: int, dtype: np.dtype) -> np.ndarray:
    """(batch, columns, k_outer, k_extent) becomes, for each panel, (k_outer, iterations, columns, unit).

    The last panel is filled out only to a multiple of `across`, so the result is (batch, elements).
    """
    batch, columns, k_outer, k_extent = weights.shape
    iterations, filled = k_outer * ceil_div(k_extent, unit), ceil_div(columns, across) * across
    word = np.dtype((np.void, unit * np.dtype(dtype).itemsize))  # NumPy is slow on short inner axes.
    # Columns a multiple of a page apart would evict each other while they are transposed.
    spaced = np.zeros((batch, filled, iterations + ceil_div(CACHE_LINE, word.itemsize)), word)
    words = spaced[..., :iterations]
    extents = words.view(dtype).reshape(batch, filled, k_outer, -1)[:, :columns]
    whole, rest = k_extent - k_extent % unit, last_iteration_start(k_extent, unit)
    extents[..., :whole] = weights[..., :whole]
    extents[..., 2 * whole - rest : whole + k_extent - rest] = weights[..., whole:]
    packed, edge = np.empty((batch, filled * iterations), word), (columns - 1) // panel * panel
    for first, end, width in ((0, edge, panel), (edge, filled, filled - edge)):
        panels = words[:, first:end].reshape(batch, -1, width, iterations).swapaxes(2, 3)
        packed[:, first * iterations : end * iterations].reshape(panels.shape)[...] = panels
    return packed.view(dtype)


def to_nibbles(weights: np.ndarray, unit: int) -> np.ndarray:
    """Halves the last axis: of two K iterations of `unit` weights, the first takes the lower bits."""
    size, leading = min(unit, 8), weights.shape[:-1]
    words = (np.ascontiguousarray(weights) & 15).view(f"u{size}")  # NumPy is slow on short inner axes.
    pairs = words.reshape(*leading, -1, 2, unit // size)
    both = pairs[..., 0, :] | pairs[..., 1, :] << 4
    return np.ascontiguousarray(both.reshape(*leading, -1)).view(weights.dtype)
