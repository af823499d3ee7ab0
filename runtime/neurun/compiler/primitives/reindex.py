"""Carries a view from one primitive's loops into another's, where both touch the same tensor."""

from __future__ import annotations

from functools import lru_cache

from neurun.ir.tensor import Shape
from neurun.ir.view import View


class NotAffineError(Exception):
    """The result would need more than strides."""


def follow(outer: View, inner: View, view: View) -> View:
    """`view` as seen from `outer`'s loops.

    `inner` and `view` share their loops; `outer` and `inner` address one tensor. At each of `outer`'s
    positions, the result addresses what `view` does where `inner` meets the same element.
    """
    layouts = outer.shape, outer.strides, inner.shape, inner.strides, view.strides
    if (found := _followed(outer.offset - inner.offset, *layouts)) is None:
        raise NotAffineError
    return View(view.tensor, outer.shape, found[0], view.offset + found[1])


@lru_cache(4096)
def _followed(distance: int, *layouts: Shape) -> tuple[Shape, int] | None:
    """The tensors play no part, so a block that repeats is worked out once."""
    try:
        return _strides_and_move(distance, *layouts)
    except NotAffineError:
        return None


def _strides_and_move(
    distance: int, outer_shape: Shape, outer_strides: Shape, *inner: Shape
) -> tuple[Shape, int]:
    origin, start, axes = _ordered_axes(*inner)

    def digits(distance: int) -> list[int]:
        found = []
        for _, step, _ in axes:
            digit, distance = divmod(distance, step)
            found.append(digit)
        if distance:
            raise NotAffineError
        return found

    def reach(position: list[int]) -> int:
        return sum(digit * stride for digit, (_, _, stride) in zip(position, axes, strict=True))

    first = digits(distance - origin)
    lowest, highest, strides = list(first), list(first), []
    for extent, stride in zip(outer_shape, outer_strides, strict=True):
        move = [digit if stride > 0 else -digit for digit in digits(abs(stride))]
        for axis, digit in enumerate(move):
            (highest if digit > 0 else lowest)[axis] += digit * (extent - 1)
        strides.append(reach(move))
    if any(low < 0 or high >= axis[0] for low, high, axis in zip(lowest, highest, axes, strict=True)):
        raise NotAffineError
    return tuple(strides), start + reach(first)


def _ordered_axes(shape: Shape, steps: Shape, strides: Shape) -> tuple[int, int, list[tuple[int, int, int]]]:
    """How both offsets move; and (extent, step, stride) in memory order, joined if possible."""
    origin, start, axes = 0, 0, []
    for extent, step, stride in zip(shape, steps, strides, strict=True):
        if step < 0:
            origin, start = origin + step * (extent - 1), start + stride * (extent - 1)
            step, stride = -step, -stride
        if step:
            axes.append((extent, step, stride))
        elif stride:
            raise NotAffineError
    joined: list[tuple[int, int, int]] = []
    for extent, step, stride in sorted(axes, key=lambda axis: axis[1]):
        if joined:
            count, small_step, small_stride = joined[-1]
            if step < count * small_step:  # Two positions would meet one element.
                raise NotAffineError
            if (step, stride) == (count * small_step, count * small_stride):
                joined[-1] = (count * extent, small_step, small_stride)
                continue
        joined.append((extent, step, stride))
    return origin, start, joined[::-1]
