"""The operands of attention's paired products, and their guards. Partners lie half a row apart.

(a0 + b1)(a1 + b0) is the two terms plus a0*a1 + b0*b1. So beyond a plain sum's error, pairs err only by the
size of those excess products. Each guard weighs that against a lower bound on an element's own terms.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.primitives import TOLERANCE
from neurun.ir.expr import Expr, fma, load, maximum, minimum, round_even, select, sqrt
from neurun.ir.primitives import Reduction, Store, store
from neurun.ir.view import View

UNIT = 0.7  # Of a vector's mean magnitude. Any unit keeps the proof; this one lets most vectors pass.
LARGEST_UNIT = 2.0**20  # And its inverse is the least, so that no product of two leaves float32.
LEAST_POWER = 2.0**-60  # Smaller ones are too small to multiply.
ERROR_SPREAD = 5.0  # Of a sum of values, over the root of its count of pairs. The largest met is 3.9.


class PairedRows(NamedTuple):
    """Where an operand is put: each row in a unit of its own, and the sum of its excess products."""

    copy: View
    units: View
    terms: View


def row_halves(rows: View) -> list[View]:
    return [rows.split(-1, (2, rows.shape[-1] // 2)).at(-2, half) for half in (0, 1)]


def _over_pairs(rows: View, stores: tuple[Store, ...]) -> Reduction:
    return Reduction(row_halves(rows)[0].shape, stores, (len(rows.shape) - 1,))


def _filled(paired: PairedRows, halves: list[Expr], unit: Expr, term: Expr) -> Reduction:
    stores = (
        *map(Store, row_halves(paired.copy), halves),
        *store(paired.units, unit),
        *store(paired.terms, term),
    )
    return _over_pairs(paired.copy, stores)


def _or_refused(trusted: Expr, value: Expr) -> Expr:
    return select(trusted, value, np.nan)


def pair_vectors(vectors: View, paired: PairedRows, sign: int = 1) -> Reduction:
    """Queries or keys. The term, which has this sign, is NaN for one that must take the plain sum.

    This guard is a proof. With a = min(|q|, 1) and b = min(|k|, 1), each term has |q*k| >= a + b - 1. So the
    bound on the terms, like the excess, has one part from each vector, and each is judged alone.
    """
    depth, (first, second) = vectors.shape[-1], map(load, row_halves(vectors))
    magnitude = (abs(first) + abs(second)).reduce("add")
    is_whole = round_even(minimum(magnitude, 2.0**24)).equals(magnitude)  # Whole numbers must sum exactly.
    unit = select(is_whole, 1, minimum(maximum(magnitude * (UNIT / depth), 1 / LARGEST_UNIT), LARGEST_UNIT))
    inverse = 1 / unit
    first, second = first * inverse, second * inverse
    # An excess product is rounded within the score until its pair comes, and within the term from then on.
    roundings = depth // 2 + 16
    covered = minimum(abs(first), 1) + minimum(abs(second), 1)
    spare = fma(abs(first) * abs(second), -roundings / (TOLERANCE - roundings), covered).reduce("add")
    term = _or_refused((spare >= depth / 2) & ~is_whole, (first * second).reduce("add") * sign)
    return _filled(paired, [first, second], unit, term)


def pair_values(channels: View, signs: View, paired: PairedRows) -> Reduction:
    """Each channel of a block. Its excess products get random signs, and a Euclidean length of 1 at most.

    One that is not finite, or is too large or small, becomes zeros, which no query trusts.
    """
    first, second = map(load, row_halves(channels))
    # The squares keep a value whose partner is zero from growing without bound.
    excess = fma(fma(first, first, second * second), 1 / LARGEST_UNIT, abs(first * second))
    unit = sqrt(sqrt((excess * excess).reduce("add")))
    inverse, is_modest = 1 / unit, (unit >= 1 / LARGEST_UNIT) & (unit <= LARGEST_UNIT)
    first, second = (select(is_modest, each * inverse, 0) for each in (first, second * load(signs)))
    return _filled(paired, [first, second], unit, (first * second).reduce("add"))


def measure_powers(powers: View, floors: View, units: View) -> Reduction:
    """The unit in which a query's excess products for a block add up to 1, or NaN if it must not pair.

    A key's floor is the least magnitude among its paired values, so the floors' weighted sum is below the
    terms of every channel. The error that it must outweigh is an estimate with a margin.
    """
    (first, second), (first_floor, second_floor) = (map(load, row_halves(each)) for each in (powers, floors))
    terms = (first * first_floor).reduce("add") + (second * second_floor).reduce("add")
    pairs, unit = powers.shape[-1] // 2, sqrt((first * second).reduce("add"))
    trusted = (terms >= unit * (ERROR_SPREAD * math.sqrt(pairs) / (TOLERANCE - pairs))) & (
        unit >= LEAST_POWER
    )
    return _over_pairs(powers, store(units, _or_refused(trusted, unit)))


def pair_powers(signs: View, paired: PairedRows) -> Reduction:
    """In place, once they have their units. The term is negated."""
    halves, inverse = row_halves(paired.copy), 1 / load(paired.units)
    first, second = load(halves[0]) * inverse, load(halves[1]) * inverse * load(signs)
    stores = (*map(Store, halves, (first, second)), *store(paired.terms, -(first * second).reduce("add")))
    return _over_pairs(paired.copy, stores)
