"""What the guards of the fast float products know of the weights.

A plain sum errs in proportion to its own terms, sum(|x * w|). Winograd's and paired products err in
proportion to the Euclidean size of all the data that they mix. So they are trusted only where a lower
estimate of the terms, made from two norms of the data, is large enough beside that size.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.gemm.packing import pieces
from neurun.formulas.floating import total
from neurun.ir.expr import Expr, minimum, sqrt
from neurun.ir.operations import Op
from neurun.ir.tensor import F32, I32, Tensor
from neurun.ir.view import View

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


def _inverse(scales: np.ndarray) -> np.ndarray:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)


def balance(weights: np.ndarray, signs: np.ndarray | int = 1, overwrite: bool = False) -> Balanced | None:
    """None if they are not finite, or too extreme to scale. The result takes these signs along its depth."""
    *batch, columns, taps, depth = weights.shape
    matrices = weights.reshape(-1, columns, taps, depth)
    by_column, by_depth = np.empty((len(matrices), columns), F32), np.zeros((len(matrices), depth), F32)
    scaled = np.ascontiguousarray(matrices) if overwrite else np.empty(matrices.shape, F32)
    scaled = scaled.reshape(len(matrices), columns, -1)
    with np.errstate(all="ignore"):
        for at in pieces(matrices):
            sizes = np.abs(matrices[at])
            sizes = sizes.reshape(*sizes.shape[:2], -1)
            by_column[at] = sizes @ np.ones(taps * depth, F32)
            by_tap = _inverse(by_column[at])[:, None] @ sizes
            by_depth[at[0]] += by_tap.reshape(-1, taps, depth).sum(1)
        by_depth *= _inverse(by_depth.max(-1, keepdims=True))
        factors = np.tile(_inverse(by_depth) * signs, taps)[:, None]
        for at in pieces(matrices):
            piece = scaled[at]
            np.multiply(matrices[at].reshape(piece.shape), _inverse(by_column[at])[..., None], out=piece)
            piece *= factors[at[0]]
            norms = np.sqrt(np.vecdot(piece, piece) / (taps * depth))
            piece *= _inverse(norms)[..., None]
            by_column[at] *= norms
    low, high = SCALE_RANGE
    if not all(((each == 0) | (low < each) & (each < high)).all() for each in (by_column, by_depth)):
        return None
    return Balanced(
        scaled.reshape(weights.shape), by_column.reshape(*batch, -1), by_depth.reshape(*batch, -1)
    )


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


def _column_measures(weights: np.ndarray) -> tuple[float, float]:
    """Of (columns, K): the least typical size, and the most weights that are negligible."""
    sizes, k = np.abs(weights), weights.shape[-1]
    bits = sizes.clip(NEGLIGIBLE / 2, np.inf).view(I32).astype(F32)  # They are nearly a float's logarithm.
    means = (bits @ np.full(k, 1 / k, F32)).astype(I32).view(F32)
    sizes *= -1 / (NEGLIGIBLE * means[:, None])
    shortfalls = np.add(sizes, 1, out=sizes).clip(0, 1, out=sizes)
    small = np.vecdot(shortfalls, shortfalls).max() - CHANCE_SMALL * k
    tiny = np.bincount(np.flatnonzero(shortfalls > 0.97) // k).max(initial=0)
    return float(means.min()), max(float(small), float(tiny))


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
            live = matrix if live_columns.all() else matrix[live_columns]
            live = live if live_depth.all() else live[..., live_depth]
            for _, columns in pieces(live[None]) if live.size else ():
                least, most = _column_measures(live[columns].reshape(-1, live[0].size))
                typical, negligible = min(typical, least), max(negligible, most)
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
