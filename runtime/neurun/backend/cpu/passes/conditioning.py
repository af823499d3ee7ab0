"""What the guards of the fast float products know of the weights.

A plain sum errs in proportion to its own terms, sum(|x * w|). Winograd's and paired products err in
proportion to the Euclidean size of all the data that they mix. So they are trusted only where a lower
estimate of the terms, made from two norms of the data, is large enough beside that size.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from neurun.formulas.floating import total
from neurun.ir.expr import Expr, minimum, sqrt
from neurun.ir.operations import Op
from neurun.ir.tensor import F32, I32, Tensor
from neurun.ir.view import View

TOLERANCE = 5e-5 * 2**24  # Of an element's terms, in units of float32's rounding error.
NEGLIGIBLE = 1 / 16  # Of a column's typical weight.
CHANCE_SMALL = 0.007  # The share that is negligible in any smooth distribution, where data does not seek it.
HEADROOM = 1.5  # A fast form is not worth having if ordinary data would often fail its guard.
WHOLE_BITS = 12  # A column of multiples of its largest weight over 2 ** this counts as whole numbers.
SCALE_RANGE = (1e-35, 1e12)  # Beyond it, scaled operands could leave float32.
_LEAST_SQUARE = 1e-30


class Balanced(NamedTuple):
    """Weights of (*batch, columns, taps, depth) as `weights`, of size about 1, times the scales."""

    weights: np.ndarray  # Each column has a root mean square of 1, or is zero.
    column_scales: np.ndarray  # (*batch, columns)
    depth_scales: np.ndarray  # (*batch, depth), at most 1.


def balance(weights: np.ndarray) -> Balanced | None:
    """None if they are not finite, or too extreme to scale."""

    def inverse(scales: np.ndarray) -> np.ndarray:
        return np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)

    with np.errstate(all="ignore"):
        sizes = np.abs(weights)
        by_column = np.einsum("...ctk->...c", sizes)
        by_depth = np.einsum("...ctk,...c->...k", sizes, inverse(by_column))
        by_depth *= inverse(by_depth.max(-1, keepdims=True))
        scaled = np.multiply(weights, inverse(by_column)[..., None, None], out=sizes)
        scaled *= inverse(by_depth)[..., None, None, :]
        norms = np.sqrt(np.einsum("...ctk,...ctk->...c", scaled, scaled) / np.prod(weights.shape[-2:]))
        scaled *= inverse(norms)[..., None, None]
        by_column *= norms.astype(F32)
    low, high = SCALE_RANGE
    in_range = all(((each == 0) | (low < each) & (each < high)).all() for each in (by_column, by_depth))
    return Balanced(scaled, by_column, by_depth) if in_range else None


def has_whole_column(weights: np.ndarray) -> bool:
    """Whole numbers, in any power-of-two unit, must sum exactly. `weights` is (*batch, columns, depth)."""

    def whole(rows: np.ndarray) -> np.ndarray:
        exponents = np.frexp(np.abs(rows).max(-1, keepdims=True))[1]
        units = np.ldexp(rows, np.maximum(WHOLE_BITS - exponents, 0))
        return (units == np.rint(units)).all(-1)

    rows = weights.reshape(-1, weights.shape[-1])
    suspects = rows[whole(rows[:, :4])]  # A few weights settle it for most columns.
    return bool((whole(suspects) & suspects.any(-1)).any())


def _parameter(number: float) -> Expr:
    """A number that is loaded, so that kernels which differ only in it share their code."""
    return Expr(Op.LOAD, F32, value=View.of(Tensor.constant(np.array([number], F32))))


class Conditioning(NamedTuple):
    """The worst column's measures, for balanced weights."""

    typical: float  # The geometric mean of its weights' sizes: 0.53 for a normal distribution.
    negligible: float  # How many of its weights are next to nothing, and one to spare.

    @staticmethod
    def of(balanced: Balanced) -> Conditioning:
        weights = balanced.weights.reshape(-1, *balanced.weights.shape[-3:])
        typical, negligible = 1.0, 0.0
        for matrix, live_columns, live_depth in zip(
            weights,
            balanced.column_scales.reshape(len(weights), -1) > 0,
            balanced.depth_scales.reshape(len(weights), -1) > 0,
            strict=True,
        ):
            # A dead column gives exact zeros, and a dead input is scaled to zero.
            sizes = np.abs(matrix if live_columns.all() else matrix[live_columns])
            sizes = sizes if live_depth.all() else sizes[..., live_depth]
            if sizes.size:
                sizes = sizes.reshape(len(sizes), -1)
                # A float's bits are nearly its logarithm.
                means = np.maximum(sizes, NEGLIGIBLE / 2).view(I32).mean(-1, F32).astype(I32).view(F32)
                sizes *= -1 / (NEGLIGIBLE * means[:, None])
                shortfalls = np.maximum(np.add(sizes, 1, out=sizes), 0, out=sizes)
                typical = min(typical, float(means.min()))
                small = np.einsum("ck,ck->c", shortfalls, shortfalls).max() - CHANCE_SMALL * sizes.shape[-1]
                negligible = max(
                    negligible, float(small), float(np.count_nonzero(shortfalls > 0.97, -1).max())
                )
        return Conditioning(typical, negligible + 1)

    def sure_magnitude(self, magnitude: Expr, energy: Expr) -> Expr:
        """What is left of sum(|x|), given sum(x * x), if the largest data meet the negligible weights."""
        return magnitude - sqrt(energy) * _parameter(self.negligible**0.5)

    def is_enough(self, sure_magnitude: Expr, energy: Expr, least_terms: float) -> Expr:
        """Whether every column has so many terms for each unit of size. Not if either is NaN or infinite."""
        return sure_magnitude - sqrt(energy) * _parameter(least_terms / self.typical) >= 0

    def suits(self, count: int, least_terms: float) -> bool:
        """Whether `count` ordinary data, most of them zero, have easily so many terms for unit energy."""
        return ((count / 4) ** 0.5 - self.negligible**0.5) * self.typical > HEADROOM * least_terms


def sum_of_squares(parts: list[Expr]) -> Expr:
    return total([(x * x).reduce("add") for x in parts])


def norms(parts: list[Expr]) -> tuple[Expr, Expr]:
    """sum(|x|) and sum(x * x) along a reduction's axes. Data too small to square has too large an energy."""
    magnitude = total([abs(x) for x in parts]).reduce("add")
    return magnitude, sum_of_squares(parts) + minimum(magnitude, _LEAST_SQUARE)
