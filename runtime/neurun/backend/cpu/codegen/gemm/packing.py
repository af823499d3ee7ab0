"""Lays constant weights out in the order in which a product's kernel reads them."""

from __future__ import annotations

import math

import numpy as np

from neurun.ir.view import ceil_div


def last_step_start(run: int, unit: int) -> int:
    """Where the last step of `unit` elements starts: it steps back rather than pass the end."""
    return max(0, run - unit)


def pack(weights: np.ndarray, panel: int, across: int, unit: int, dtype: np.dtype) -> np.ndarray:
    """(batch, columns, runs, run) becomes, for each batch and panel, (runs, steps, columns, unit).

    The last panel is filled out only to a multiple of `across`, so the result is (batch, elements).
    """
    batch, columns, runs, run = weights.shape
    steps = ceil_div(run, unit)
    if run % unit:
        whole, rest = run - run % unit, last_step_start(run, unit)
        last = np.zeros((batch, columns, runs, unit), weights.dtype)
        last[..., whole - rest : run - rest] = weights[..., whole:]
        weights = np.concatenate([weights[..., :whole], last], -1)
    depth = runs * steps * unit
    packed = np.zeros((batch, ceil_div(columns, across) * across * depth), dtype)
    for first in range(0, columns, panel):
        part = weights[:, first : first + panel].reshape(batch, -1, runs * steps, unit)
        shape = (batch, runs * steps, ceil_div(part.shape[1], across) * across, unit)
        target = packed[:, first * depth : first * depth + math.prod(shape[1:])].reshape(shape)
        target[:, :, : part.shape[1]] = part.transpose(0, 2, 1, 3)
    return packed


def to_nibbles(weights: np.ndarray, unit: int) -> np.ndarray:
    """Halves the last axis: of two steps of `unit` weights, the first takes the lower bits of each byte."""
    steps = weights.reshape(*weights.shape[:-1], -1, 2, unit)
    return (steps[..., 0, :] & 15 | steps[..., 1, :] << 4).reshape(*weights.shape[:-1], -1)
