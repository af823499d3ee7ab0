"""Lays constant weights out in the order in which the microkernel reads them."""

from __future__ import annotations

import math

import numpy as np

from neurun.ir.view import ceil_div


def last_iteration_start(k_extent: int, unit: int) -> int:
    """Where the last K iteration of `unit` elements starts: it steps back rather than pass the end."""
    return max(0, k_extent - unit)


def pack(weights: np.ndarray, panel: int, across: int, unit: int, dtype: np.dtype) -> np.ndarray:
    """(batch, columns, k_outer, k_extent) becomes, for each panel, (k_outer, iterations, columns, unit).

    The last panel is filled out only to a multiple of `across`, so the result is (batch, elements).
    """
    batch, columns, k_outer, k_extent = weights.shape
    iterations = ceil_div(k_extent, unit)
    if k_extent % unit:
        whole, rest = k_extent - k_extent % unit, last_iteration_start(k_extent, unit)
        last = np.zeros((batch, columns, k_outer, unit), weights.dtype)
        last[..., whole - rest : k_extent - rest] = weights[..., whole:]
        weights = np.concatenate([weights[..., :whole], last], -1)
    k = k_outer * iterations * unit
    packed = np.zeros((batch, ceil_div(columns, across) * across * k), dtype)
    for first in range(0, columns, panel):
        part = weights[:, first : first + panel].reshape(batch, -1, k_outer * iterations, unit)
        shape = (batch, k_outer * iterations, ceil_div(part.shape[1], across) * across, unit)
        place = packed[:, first * k : first * k + math.prod(shape[1:])].reshape(shape)
        place[:, :, : part.shape[1]] = part.transpose(0, 2, 1, 3)
    return packed


def to_nibbles(weights: np.ndarray, unit: int) -> np.ndarray:
    """Halves the last axis: of two K iterations of `unit` weights, the first takes the lower bits."""
    size, leading = min(unit, 8), weights.shape[:-1]
    words = (np.ascontiguousarray(weights) & 15).view(f"u{size}")  # NumPy is slow on short inner axes.
    pairs = words.reshape(*leading, -1, 2, unit // size)
    both = pairs[..., 0, :] | pairs[..., 1, :] << 4
    return np.ascontiguousarray(both.reshape(*leading, -1)).view(weights.dtype)
