"""Winograd's minimal filtering along one axis: `outputs` results of `taps` taps from fewer products.

The filter and the data are evaluated as polynomials at zero, at pairs of opposite points and at infinity.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import islice

import numpy as np

from neurun.formulas.floating import total
from neurun.ir.expr import Expr, fma

# By how many pairs there are. Reciprocals near 1 amplify rounding errors the least.
_PAIRS = {0: (), 1: (1.0,), 2: (0.625, 1.5), 3: (0.5, 1.0, 2.0), 4: (0.4375, 0.8125, 1.25, 2.25)}
MAX_POINTS = 2 + 2 * max(_PAIRS)


def _combination(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """The sum of the products, starting from a term whose factor is 1 if there is one."""
    (factor, first), *rest = sorted(
        ((c, x) for c, x in terms if abs(c) > 1e-12), key=lambda term: term[0] != 1
    )
    total = first * factor
    for factor, value in rest:
        if abs(factor) == 1 or value.dtype.kind != "f":
            total = total + value * factor if factor > 0 else total - value * -factor
        else:
            total = fma(value, factor, total)
    return total


@cache
def _with_roots(*roots: float) -> list[float]:
    """The polynomial's coefficients, from the constant up."""
    return np.atleast_1d(np.poly(roots))[::-1].tolist()


class Filtering:
    """With one output, it leaves the axis as it is."""

    def __init__(self, outputs: int, taps: int, pairs: Sequence[float] = ()) -> None:
        self.outputs = outputs
        self.taps = taps
        self.size = outputs + taps - 1
        self._pairs = pairs or _PAIRS[(self.size - 1) // 2]
        self._points = [
            *([0.0] if self.size % 2 == 0 else []),
            *(sign * p for p in self._pairs for sign in (1, -1)),
        ]

    gain = 1  # How many times too large its results are.
    stride = 1

    def _without(self, *left_out: float) -> list[float]:
        return _with_roots(*(p for p in self._points if p not in left_out))

    @cached_property
    def filter_matrix(self) -> np.ndarray:
        """(size, taps)"""
        rows = [p ** np.arange(self.taps) / np.polyval(self._without(p)[::-1], p) for p in self._points]
        return np.array([*rows, np.arange(self.taps) == self.taps - 1], float)

    @cached_property
    def amplification(self) -> float:
        """How many times larger rounding errors become than in the plain sum."""
        data = [np.sum(np.square(self._without(p))) for p in [*self._points, np.inf]]
        variances = np.square(self.filter_matrix).sum(1) * data / self.taps
        powers = np.array(self._points)[:, None] ** (2 * np.arange(self.outputs))
        return float(
            np.sqrt(
                (
                    variances[:-1] @ powers + variances[-1] * (np.arange(self.outputs) == self.outputs - 1)
                ).max()
            )
        )

    def transform(self, data: Sequence[Expr]) -> list[Expr]:
        def dot(coefficients: list[float], start: int = 0) -> Expr:
            return _combination(list(zip(coefficients, data[start:], strict=False)))

        values = [dot(self._without(0.0))] if self.size % 2 == 0 else []
        for point in self._pairs:
            shared = self._without(point, -point)
            high, low = dot(shared, 1), dot(shared)
            values += [_combination([(1, high), (sign * point, low)]) for sign in (1, -1)]
        return [*values, dot(self._without())]

    def restore(self, products: Sequence[Expr]) -> list[Expr]:
        zero = int(self.size % 2 == 0)
        pairs = zip(products[zero:-1:2], products[zero + 1 : -1 : 2], strict=True)
        by_parity = [(plus + minus, plus - minus) for plus, minus in pairs]
        results = []
        for power in range(self.outputs):
            terms = [
                (point**power, both[power % 2]) for point, both in zip(self._pairs, by_parity, strict=True)
            ]
            if zero and power == 0:
                terms.append((1.0, products[0]))
            if power == self.outputs - 1:
                terms.append((1.0, products[-1]))
            results.append(_combination(terms))
        return results


class WholeFiltering(Filtering):
    """Two or four outputs of three taps in whole numbers. Data grows at most 10 times, a filter 12 times."""

    BYTE_LIMIT = 255 * (10**2 + 6**2) // 2  # After two axes. A byte's offset grows only 6 times along each.

    def __init__(self, outputs: int) -> None:
        super().__init__(outputs, 3, (1.0, 2.0)[: outputs // 2])
        # The second is the part of the gain that the point at infinity gets when it is restored.
        self.gain, self._last = {2: (2, 1), 4: (24, 4)}[outputs]
        self.filter_matrix = np.rint(self.filter_matrix * self.gain)
        self.filter_matrix[-1] /= self._last

    def restore(self, products: Sequence[Expr]) -> list[Expr]:
        return super().restore([*products[:-1], products[-1] * self._last])


class _OneTap(Filtering):
    """Each output is a product of its own."""

    def __init__(self, outputs: int) -> None:
        self.outputs, self.taps, self.size = outputs, 1, outputs
        self.filter_matrix, self.amplification = np.ones((outputs, 1)), 1.0

    def transform(self, data: Sequence[Expr]) -> list[Expr]:
        return list(data)

    def restore(self, products: Sequence[Expr]) -> list[Expr]:
        return list(products)


class StridedFiltering(Filtering):
    """The sum of plain filterings, each of every n-th tap over every n-th datum."""

    def __init__(self, outputs: int, taps: int, stride: int) -> None:
        self.outputs, self.taps, self.stride = outputs, taps, stride
        counts = [len(range(phase, taps, stride)) for phase in range(stride)]
        self._phases = [filtering(outputs, n) if n > 1 else _OneTap(outputs) for n in counts]
        self.size = sum(form.size for form in self._phases)
        self.filter_matrix = np.vstack(
            [form.filter_matrix @ np.eye(taps)[phase::stride] for phase, form in enumerate(self._phases)]
        )
        self.amplification = max(form.amplification for form in self._phases)

    def transform(self, data: Sequence[Expr]) -> list[Expr]:
        return [
            x for phase, form in enumerate(self._phases) for x in form.transform(data[phase :: self.stride])
        ]

    def restore(self, products: Sequence[Expr]) -> list[Expr]:
        remaining = iter(products)
        parts = [form.restore(list(islice(remaining, form.size))) for form in self._phases]
        return [total(list(terms)) for terms in zip(*parts, strict=True)]


filtering = cache(Filtering)
whole_filtering = cache(WholeFiltering)
strided_filtering = cache(StridedFiltering)
