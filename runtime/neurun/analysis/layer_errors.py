"""What a comparison of two models reports. Ratios are in decibels: infinite where there is no error."""

from __future__ import annotations

import math
from typing import NamedTuple

QUANTIZED_BOUND_DB = 10.0  # Below it, the error is a third of the signal.
FLOAT_BOUND_DB = 40.0  # Rounding floats stays well above it, even to 16 bits.


class LayerError(NamedTuple):
    index: int  # type: ignore[assignment]  # In A, as in `Session.placement`.
    op: str
    name: str
    index_b: int
    snr_db: float  # With the error of all the layers before it.
    own_snr_db: float | None  # Fed A's values. None if it needs state, control flow or a dynamic shape.
    clipped: float | None  # The share of A's values that B's output cannot hold. None unless quantised.
    range_used: float | None  # The share of that output's range that A's values span.


class OutputSnr(NamedTuple):
    name: str
    snr_db: float


class Disagreement(NamedTuple):
    """An operator that differs from LiteRT's by more than rounding."""

    index: int  # type: ignore[assignment]
    op: str
    name: str
    problem: str
    sample: int


class ModelComparison(NamedTuple):
    layers: list[LayerError]  # In the order in which B runs them.
    outputs: list[OutputSnr]
    samples: int
    only_in_a: list[tuple[int, str]]  # The index and the kind of each operator that has no partner.
    only_in_b: list[tuple[int, str]]
    usual_bound_db: float  # What healthy models of this kind stay above.

    def worst_first(self) -> list[LayerError]:
        """By their own error."""
        return sorted(self.layers, key=lambda each: math.inf if each.own_snr_db is None else each.own_snr_db)

    def below(self, bound_db: float | None = None) -> list[LayerError | OutputSnr]:
        """The layers whose own error is too large, worst first, and then such outputs."""
        bound = self.usual_bound_db if bound_db is None else bound_db
        layers = [
            each for each in self.worst_first() if each.own_snr_db is not None and each.own_snr_db < bound
        ]
        return [*layers, *(each for each in self.outputs if each.snr_db < bound)]
