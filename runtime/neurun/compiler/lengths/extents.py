"""Where lengths lie in tensors, and how broadcasting and reshaping move them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from neurun.ir.tensor import Shape
from neurun.plan.capacity import Extents, Factors, Length, at_capacity


class UnprovenError(Exception):
    """The padding might show in the results, so each size needs its own plan."""


def prove(condition: object) -> None:
    if not condition:
        raise UnprovenError


def lengths_in(extents: Iterable[Factors]) -> list[Length]:
    return sorted(each for factors in extents for each in factors if isinstance(each, Length))


def is_one_length(factors: Factors) -> bool:
    """Whether the real positions on an axis are its first ones, and as many as a length."""
    return len(factors) == 1


def common(axes: Iterable[tuple[int, Factors]]) -> Factors:
    """Of axes that broadcast together, each with its extent at capacity."""
    found = {factors for extent, factors in axes if extent != 1}
    prove(len(found) <= 1)
    return found.pop() if found else ()


def reshaped(shape: Shape, extents: Extents, target: Shape) -> Extents:
    """Constant factors may be cut or joined. A length stays whole."""
    waiting: list[int | Length] = []
    for extent, factors in zip(shape, extents, strict=True):
        for factor in factors or [extent]:
            if isinstance(factor, int) and waiting and isinstance(last := waiting[-1], int):
                waiting[-1] = last * factor
            elif factor != 1:
                waiting.append(factor)
    return tuple(_taken(waiting, extent) for extent in target)


def _taken(waiting: list[int | Length], extent: int) -> Factors:
    """Removes the first factors, whose product is the extent."""
    taken: list[int | Length] = []
    while extent > 1:
        factor = waiting.pop(0)
        if isinstance(factor, int) and factor > extent:
            prove(factor % extent == 0)
            waiting.insert(0, factor // extent)
            factor = extent
        prove(extent % at_capacity(factor) == 0)
        extent //= at_capacity(factor)
        taken.append(factor)
    return tuple(taken) if lengths_in([tuple(taken)]) else ()


def spelled(extent: int, lengths: Sequence[Length]) -> Factors:
    """A new axis, whose size a shape operand gives as a multiple of these lengths."""
    rest = extent // math.prod(map(at_capacity, lengths))
    return (*lengths, *([rest] if rest != 1 else [])) if lengths else ()
