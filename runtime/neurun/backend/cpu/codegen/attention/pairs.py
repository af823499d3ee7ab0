"""Queries and keys for paired products, and the proof that those round a score within its own terms.

(q0 + k1)(q1 + k0) is the two terms plus q0*q1 + k0*k1. So beyond a plain sum's error, pairs err only by a
multiple of sum(|q0*q1|) + sum(|k0*k1|). And with a = min(|q|, 1) and b = min(|k|, 1), each term has
|q*k| >= a + b - 1. Both bounds are a sum of one part from the query and one from the key, so each vector is
judged alone, whatever it later meets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.primitives import TOLERANCE
from neurun.ir.expr import Expr, fma, load, maximum, minimum, select
from neurun.ir.primitives import Store
from neurun.ir.view import View

UNIT = 0.7  # Of a vector's mean magnitude. Any unit keeps the proof; this one lets most vectors pass.
UNIT_RANGE = (2.0**-20, 2.0**20)  # So that no product of two units leaves float32.


class PairedVector(NamedTuple):
    stores: tuple[Store, ...]  # Of its copy, in units.
    unit: Expr
    term: Expr  # The sum of the halves' products, or NaN if the vector must take the plain sum.


def partners(vectors: View) -> list[View]:
    """The even and the odd elements, which the microkernel pairs."""
    return [vectors.along(-1, slice(start, None, 2)) for start in (0, 1)]


def paired_vector(halves: Sequence[View], copy: View) -> PairedVector:
    """For a reduction over the halves' last axis."""
    depth, (first, second) = copy.shape[-1], map(load, halves)
    mean = (abs(first) + abs(second)).reduce("add") * (UNIT / depth)
    unit = minimum(maximum(mean, UNIT_RANGE[0]), UNIT_RANGE[1])
    inverse = 1 / unit
    first, second = first * inverse, second * inverse
    # A score is rounded once for each pair, as is the term at worst, and a few times for each product.
    roundings = depth + 4
    covered = minimum(abs(first), 1) + minimum(abs(second), 1)
    spare = fma(abs(first) * abs(second), -roundings / (TOLERANCE - roundings), covered).reduce("add")
    term = select(spare >= depth / 2, (first * second).reduce("add"), np.nan)
    return PairedVector(tuple(map(Store, partners(copy), (first, second))), unit, term)
