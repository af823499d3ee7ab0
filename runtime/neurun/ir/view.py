"""Strided views: how a primitive's loop indices become addresses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from neurun.ir.tensor import I32, Shape, Tensor

POSITIONS = Tensor((), I32, "positions")
"""An imaginary tensor whose every element holds its own address."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@lru_cache(4096)
def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) if extent != 1 else 0 for axis, extent in enumerate(shape))


@lru_cache(4096)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    moves = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(move, 0) for move in moves), sum(max(move, 0) for move in moves)


@lru_cache(4096)
def _layout(*axes: tuple[int, int]) -> tuple[Shape, Shape]:
    """The shape and the strides. A model has few layouts, and each many times."""
    return tuple(int(n) for n, _ in axes), tuple(int(stride) if n != 1 else 0 for n, stride in axes)


@lru_cache(4096)
def _broadcast(old: Shape, strides: Shape, *shape: int) -> tuple[Shape, Shape]:
    axes = [(1, 0)] * (len(shape) - len(old)) + list(zip(old, strides, strict=True))
    if len(axes) != len(shape) or any(a[0] not in (1, n) for a, n in zip(axes, shape, strict=True)):
        raise ValueError(f"cannot broadcast {list(old)} to {list(shape)}")
    return _layout(*((extent, stride) for extent, (_, stride) in zip(shape, axes, strict=True)))


class View(NamedTuple):
    """Element `i` lies at `offset + dot(i, strides)`, in elements. An axis of extent 1 has stride 0."""

    tensor: Tensor
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor, shape: Sequence[int] | None = None) -> View:
        """The whole tensor in row-major order, reshaped if a shape is given."""
        extents = tensor.shape if shape is None else tuple(map(int, shape))
        if shape is not None and math.prod(extents) != tensor.size:
            raise ValueError(f"cannot view {tensor} as {list(extents)}")
        return View(tensor, extents, dense_strides(extents))

    @staticmethod
    def laid_out(shape: Sequence[int], dtype: np.dtype, order: Sequence[int], name: str = "") -> View:
        """A new tensor, seen with this shape, whose axes lie in memory in the given order."""
        tensor = Tensor(tuple(shape[axis] for axis in order), dtype, name)
        return View.of(tensor).transpose(np.argsort(order).tolist())

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """The size, not counting the axes along which elements repeat."""
        return math.prod(compress(self.shape, self.strides))

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address, and one past the highest."""
        low, high = _reach(self.shape, self.strides)
        return self.offset + low, self.offset + high + 1

    def moves_along(self, axes: Iterable[int]) -> bool:
        return any(map(self.strides.__getitem__, axes))

    def memory_order(self) -> list[int]:
        """The axes, outermost first. Those along which elements repeat are the outermost."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis] or 1 << 62))

    def with_axes(self, axes: Sequence[tuple[int, int]], offset: int = 0) -> View:
        """A view of the same tensor from (extent, stride) pairs, moved by `offset`."""
        shape, strides = _layout(*axes)
        return View(self.tensor, shape, strides, self.offset + int(offset))

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides))  # noqa: B905  The keyword would double its time.

    def compact(self, leading: int | None = None) -> View:
        """The view without its repetitions, on all axes or on so many `leading` ones."""
        axes = self.axes
        axes[:leading] = [(extent if stride else 1, stride) for extent, stride in axes[:leading]]
        return self.with_axes(axes)

    def transpose(self, order: Sequence[int]) -> View:
        axes = self.axes
        return self.with_axes([axes[axis] for axis in order])

    def broadcast_to(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        return View(self.tensor, *_broadcast(self.shape, self.strides, *shape), self.offset)

    def along(self, axis: int, part: slice) -> View:
        """A slice of one axis, by Python's rules."""
        axes = self.axes
        extent, stride = axes[axis]
        picked = range(extent)[part]
        axes[axis] = (len(picked), stride * picked.step)
        return self.with_axes(axes, picked.start * stride if picked else 0)

    def at(self, axis: int, position: int) -> View:
        """One position on an axis, which is dropped."""
        axes = self.axes
        _, stride = axes.pop(axis)
        return self.with_axes(axes, position * stride)

    def insert_axis(self, axis: int, extent: int = 1) -> View:
        """Adds an axis along which the elements repeat."""
        axes = self.axes
        axes.insert(axis, (extent, 0))
        return self.with_axes(axes)

    def split(self, axis: int, extents: Sequence[int]) -> View:
        """Divides one axis into several, outermost first."""
        axes = self.axes
        axis %= len(axes)
        units = dense_strides(tuple(extents))
        axes[axis : axis + 1] = [(n, unit * axes[axis][1]) for n, unit in zip(extents, units, strict=True)]
        return self.with_axes(axes)

    def array(self, data: np.ndarray | None = None) -> np.ndarray:
        """The view over its tensor's constant value, or over `data`, without a copy."""
        flat = (self.tensor.value if data is None else data).reshape(-1)
        byte_strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, byte_strides)


def join_axes(views: Sequence[View], axes: Iterable[int]) -> list[list[int]]:
    """Groups neighbours among the axes wherever every view walks them as one. Extents of 1 are dropped."""
    shape = max((view.shape for view in views), key=len)
    groups: list[list[int]] = []
    for axis in (axis for axis in axes if shape[axis] > 1):
        if groups and all(view.strides[groups[-1][-1]] == view.strides[axis] * shape[axis] for view in views):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def regrouped(view: View, groups: Sequence[Sequence[int]]) -> View:
    """The view with an axis for each group; an empty group gives an axis of extent 1."""
    shape, strides = _regrouped(view.shape, view.strides, *map(tuple, groups))
    return View(view.tensor, shape, strides, view.offset)


@lru_cache(4096)
def _regrouped(shape: Shape, strides: Shape, *groups: tuple[int, ...]) -> tuple[Shape, Shape]:
    return _layout(
        *((math.prod(shape[n] for n in each), strides[each[-1]] if each else 0) for each in groups)
    )
