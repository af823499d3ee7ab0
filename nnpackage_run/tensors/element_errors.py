"""Measures how far two flat arrays are apart, a block at a time, so that the work stays in the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

BLOCK = 1 << 15
ERROR_DECADES = range(-9, 1)
ROUNDING_SHARE = 1e-4  # Summing in another order, or by another algorithm, stays below this.
ORDINARY_SPAN = 100  # Times the median magnitude. An element above it says nothing of the others' rounding.

Allowed = Callable[[slice], np.ndarray | float]
"""The largest errors that pass in a block."""


def blocks(array: np.ndarray) -> Iterator[slice]:
    return (slice(start, start + BLOCK) for start in range(0, array.size, BLOCK))


def finite_peak(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    return max((float(_finite_sizes(flat[block]).max()) for block in blocks(flat)), default=0.0)


def _finite_sizes(values: np.ndarray) -> np.ndarray:
    sizes = np.abs(values)
    return sizes if np.isfinite(sizes.max()) else np.nan_to_num(sizes, posinf=0)


def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Absolute errors as float64. A NaN or an infinity that the other side lacks is infinitely wrong."""
    if actual.dtype.kind == "O":
        return (actual != expected).astype(np.float64)
    if actual.dtype.kind in "iu":
        # Subtract before converting: float64 cannot tell large neighbouring integers apart.
        distances = np.maximum(actual, expected) - np.minimum(actual, expected)
        return distances.view(f"u{distances.itemsize}").astype(np.float64)
    errors = np.abs(_widened(actual) - expected)
    if np.isnan(errors.max()):
        errors[np.isnan(errors)] = np.inf
        errors[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    return errors


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.result_type(values, np.float64))


class ElementErrors:
    """`measured` is how far rounding is known to move each element."""

    def __init__(self, actual: np.ndarray, expected: np.ndarray, allowed: Allowed, measured: Allowed) -> None:
        self._actual, self._expected = actual, expected
        self._floating = actual.dtype.kind in "fc"
        self._edges = (
            [0, *(10.0**n for n in ERROR_DECADES)] if self._floating else [0, 1, 2, 4, 8, 16, 32, 64]
        )
        self._beyond_edges = [0] * len(self._edges)
        self._share = max(ROUNDING_SHARE, 4 * float(np.finfo(actual.dtype.name).eps)) if self._floating else 0
        self._unexplained = 0.0  # The largest error that is no rounding of its own element.
        self.outside = np.zeros(actual.size, bool)
        self.largest, self.largest_at, self.shared_nans = 0.0, 0, 0
        for block in blocks(actual):
            if (actual[block] != expected[block]).any():
                self._add(block, allowed(block), measured(block))

    def _add(self, block: slice, allowed: np.ndarray | float, measured: np.ndarray | float) -> None:
        actual, expected = self._actual[block], self._expected[block]
        errors = _errors(actual, expected)
        worst = int(errors.argmax())
        if errors[worst] > self.largest:
            self.largest, self.largest_at = float(errors[worst]), block.start + worst
        self.outside[block] = (errors > allowed) | np.isinf(errors)
        for position, edge in enumerate(self._edges):
            if edge < errors[worst]:
                self._beyond_edges[position] += int(np.count_nonzero(errors > edge))
        if self._floating:
            self.shared_nans += int(np.count_nonzero(np.isnan(actual) & np.isnan(expected)))
        if errors[worst] > self._unexplained:
            own = _widened(_finite_sizes(expected)) * self._share if self._floating else 0
            self._unexplained = float(
                errors[errors > np.maximum(own, measured)].max(initial=self._unexplained)
            )

    def histogram(self) -> dict[str, int]:
        labels = ["0", *(f"<={edge:g}" for edge in self._edges[1:]), f">{self._edges[-1]:g}"]
        counts = (before - after for before, after in pairwise([self._actual.size, *self._beyond_edges, 0]))
        return dict(zip(labels, counts, strict=True))

    def look_like_rounding(self, quantised: bool) -> bool:
        """Each is one step, or a small share of its own element or of the largest ordinary one."""
        if not math.isfinite(self.largest):
            return False
        if not self._floating or not self._unexplained:
            return self._unexplained <= quantised
        size = self._unexplained / self._share
        if size > finite_peak(self._expected):
            return False
        nonzero = above = 0
        for block in blocks(self._expected):
            sizes = _widened(_finite_sizes(self._expected[block]))
            nonzero += int(np.count_nonzero(sizes > 0))
            above += int(np.count_nonzero(sizes >= size / ORDINARY_SPAN))
        return 2 * above >= nonzero

    def cosine(self) -> float | None:
        if self._actual.dtype.kind == "O":
            return None
        sums = np.zeros(3)
        for block in blocks(self._actual):
            ours, theirs = _widened(self._actual[block]), _widened(self._expected[block])
            sums += [np.vdot(*pair).real for pair in ((ours, theirs), (ours, ours), (theirs, theirs))]
        cosine = float(sums[0] / np.sqrt(sums[1:]).prod())
        return cosine if math.isfinite(cosine) else None
