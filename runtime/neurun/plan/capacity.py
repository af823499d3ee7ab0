"""How one plan serves many sizes of an input's unknown dimensions. A warm start imports this.

The plan is compiled for a capacity, which follows from the sizes alone. A run pads the inputs to it, tells
the plan the real lengths, and crops the outputs. `compiler/lengths` proves that the padding never shows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from neurun.ir.tensor import Shape

COARSE_CAPACITY = 32  # Shorter sequences cost little more than reading the weights.
HALF_STEPS_FROM = 128  # Capacities double up to here, and then take a step between: 192, 256, 384...


class Length(NamedTuple):
    """Unknown dimensions of the inputs that have one size."""

    number: int
    capacity: int


Factors = tuple[int | Length, ...]
"""What an axis is the product of, outermost first, as after a RESHAPE. Empty if it holds no length."""

Extents = tuple[Factors, ...]
"""The factors of each axis of a tensor."""


class Fit(Enum):
    """How a graph runs at the sizes of a capacity."""

    PADDED = auto()
    ITEMWISE = auto()  # Each item of the batch on its own.
    EXACT = auto()  # With a plan for each size.


class Capacity(NamedTuple):
    inputs: tuple[tuple[int | Length, ...], ...]  # Their shapes.
    coarse: bool  # Whether it may be many times the sizes.

    @property
    def shapes(self) -> list[Shape]:
        return [tuple(map(at_capacity, shape)) for shape in self.inputs]

    @property
    def lengths(self) -> list[Length]:
        return sorted({each for shape in self.inputs for each in shape if isinstance(each, Length)})

    @property
    def batch(self) -> Length | None:
        """The first length that stands only on first axes."""
        inner = {each for shape in self.inputs for each in shape[1:]}
        return next((each for each in self.lengths if each not in inner), None)

    @property
    def batched(self) -> tuple[int, ...]:
        """The inputs that have the batch."""
        return tuple(at for at, shape in enumerate(self.inputs) if shape[:1] == (self.batch,))


def at_capacity(factor: int | Length) -> int:
    return factor.capacity if isinstance(factor, Length) else factor


def capacity_of(size: int, least: int = 2) -> int:
    whole = max(least, 1 << (size - 1).bit_length())
    return whole * 3 // 4 if HALF_STEPS_FROM < size <= whole * 3 // 4 else whole


def capacities(
    shapes: Sequence[Shape], unknown: Sequence[Sequence[int]], has_batch: bool = True
) -> Iterator[Capacity]:
    """Those to try, the one that serves most sizes first. `unknown` lists axes of each shape.

    A batch multiplies all the work, so its capacity is never coarse.
    """
    places = [(at, axis) for at, axes in enumerate(unknown) for axis in axes]
    inner = {shapes[at][axis] for at, axis in places if axis or not has_batch}

    def rounded(chosen: Sequence[tuple[int, int]], coarse: bool) -> Capacity:
        inputs: list[list[int | Length]] = [list(shape) for shape in shapes]
        lengths: dict[int, Length] = {}
        for at, axis in chosen:
            size = shapes[at][axis]
            capacity = capacity_of(size, COARSE_CAPACITY if coarse and size in inner else 2)
            inputs[at][axis] = lengths.setdefault(size, Length(len(lengths), capacity))
        return Capacity(tuple(map(tuple, inputs)), coarse)

    if not places or any(0 in shape for shape in shapes):
        return
    if min(inner, default=math.inf) <= COARSE_CAPACITY:
        yield rounded(places, coarse=True)
    yield rounded(places, coarse=False)
    if has_batch and inner and (leading := [(at, axis) for at, axis in places if not axis]):
        yield rounded(leading, coarse=False)


def one_item(shapes: Sequence[Shape], batched: Sequence[int]) -> list[Shape]:
    return [(1, *shape[1:]) if at in batched else shape for at, shape in enumerate(shapes)]


class Measure(NamedTuple):
    """A further input of a padded plan. Each element is a constant times powers of the lengths."""

    coefficients: np.ndarray
    powers: np.ndarray  # With a last axis for the lengths.

    def value(self, sizes: Sequence[int]) -> np.ndarray:
        return np.asarray(self.coefficients * np.power(sizes, self.powers).prod(-1), self.coefficients.dtype)


class Framing(NamedTuple):
    """What lies between a caller's arrays and a padded plan's."""

    capacity: Capacity
    measures: list[Measure]
    outputs: list[Extents | None]

    def sizes(self, shapes: Sequence[Shape]) -> list[int]:
        """Of each length."""
        found = {
            each.number: size
            for declared, shape in zip(self.capacity.inputs, shapes, strict=True)
            for each, size in zip(declared, shape, strict=True)
            if isinstance(each, Length)
        }
        return list(found.values())


def padded(array: np.ndarray, shape: Shape) -> np.ndarray:
    """With zeros, so that no earlier run can sway a kernel's choices."""
    if array.shape == shape:
        return array
    whole = np.zeros(shape, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return whole


def _real_factors(shape: Shape, extents: Extents, sizes: Sequence[int]) -> list[list[int]]:
    return [
        [sizes[each.number] if isinstance(each, Length) else each for each in factors or [extent]]
        for extent, factors in zip(shape, extents, strict=True)
    ]


def cropped_shape(shape: Shape, extents: Extents, sizes: Sequence[int]) -> Shape:
    return tuple(map(math.prod, _real_factors(shape, extents, sizes)))


def cropped(array: np.ndarray, extents: Extents, sizes: Sequence[int]) -> np.ndarray:
    real = _real_factors(array.shape, extents, sizes)
    apart = [at_capacity(f) for n, factors in zip(array.shape, extents, strict=True) for f in factors or [n]]
    part = array.reshape(apart)[tuple(slice(size) for axis in real for size in axis)]
    return part.reshape([math.prod(axis) for axis in real])
