"""Loop nests: writing them, and cutting them into units of work."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Value
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import Shape
from neurun.ir.view import View, ceil_div


def power_of_two(count: int) -> int:
    """The least that is not below the count."""
    return 1 << (count - 1).bit_length()


def even_step(extent: int, most: int) -> int:
    """A step of at most `most` that cuts an extent into as few and as equal parts as it can."""
    return ceil_div(extent, ceil_div(extent, max(most, 1)))


def store_views(primitive: Primitive) -> list[View]:
    """The views over a primitive's own shape: those that its stores write, then those that they load."""
    return primitive.writes() + [e.value for e in primitive.expressions() if isinstance(e.value, View)]


def nest(f: Function, extents: Sequence[int], carry: list[Value] | None = None) -> Iterator[list[Index]]:
    """Nested loops, outermost first."""
    if not extents:
        yield []
        return
    for index in f.loop(extents[0], carry=carry):
        for rest in nest(f, extents[1:], carry):
            yield [index, *rest]


def vectors(f: Function, length: int, lanes: int, unroll: int = 1) -> Iterator[tuple[Index, int]]:
    """Where each vector of a row starts, and how many of its lanes are active."""
    whole = length - length % lanes
    for start in f.loop(whole, step=lanes, unroll=unroll):
        yield start, lanes
    if whole < length:
        yield whole, length - whole


def _divided(index: Index, divisor: int, limit: int) -> tuple[Index, Index]:
    return index.divided(divisor, limit) if isinstance(index, Value) else divmod(index, divisor)


class WorkGrid:
    """Cuts a shape into boxes, numbered in row-major order. Axes that `box` leaves out stay whole.

    On an axis in `overlapping`, the last box moves back so that it is as large as the others.
    """

    def __init__(self, shape: Shape, box: Mapping[int, int], overlapping: Iterable[int] = ()) -> None:
        self.shape = shape
        self.box = [min(box.get(axis, extent), extent) for axis, extent in enumerate(shape)]
        self.counts = [ceil_div(extent, step) for extent, step in zip(shape, self.box, strict=True)]
        self.count = math.prod(self.counts)
        self._overlapping = [axis for axis in overlapping if shape[axis] % self.box[axis]]
        longest = self.counts.index(max(self.counts))
        is_line = self.counts[longest] == self.count and not self._overlapping
        self.weight = shape[longest] / self.box[longest] if is_line else self.count
        """The count of boxes, but a short last one, where there is only one such, counts as its fraction."""

    def cuts(self, parts: int) -> list[int]:
        """Where to divide the boxes into parts of equal work."""
        return [*(int(self.weight * part / parts + 0.5) for part in range(parts)), self.count]

    def origin(self, unit: Index) -> list[Index]:
        corner: list[Index] = []
        inner = self.count
        for axis, (count, step) in enumerate(zip(self.counts, self.box, strict=True)):
            start: Index = 0
            if count > 1:
                inner //= count
                start, unit = (unit, 0) if inner == 1 else _divided(unit, inner, inner * count)
                start *= step
            if axis in self._overlapping and isinstance(start, Value):
                start = start.minimum(self.shape[axis] - step)
            corner.append(start)
        return corner

    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last position in each box, as arrays of (box, axis)."""
        first = np.indices(self.counts).reshape(len(self.shape), -1).T * self.box
        last = np.minimum(first + self.box, self.shape) - 1
        first[:, self._overlapping] = (last + 1 - self.box)[:, self._overlapping]
        return first, last

    def sizes(self, f: Function, axis: int, start: Index) -> Iterator[int]:
        """Branches on whether the box that starts here is whole, and yields its extent in each branch."""
        extent, step = self.shape[axis], self.box[axis]
        if extent % step == 0 or axis in self._overlapping:
            yield step
            return
        for _ in f.when(start <= extent - step):
            yield step
        for _ in f.when(start > extent - step):
            yield extent % step
