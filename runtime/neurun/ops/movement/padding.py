"""Operators that put a border around a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from neurun.ir.expr import Expr, load, scalar
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import require_same_type
from neurun.ops.base.movement import Bounds, blank, counted, element, exactly, require_single, stored_like
from neurun.ops.base.operator import Operator, option, require

Margins = Sequence[tuple[int, int]]


def read_margins(tensor: Tensor, axes: int) -> list[tuple[int, int]]:
    """How much lies before and after each axis."""
    values = counted(tensor, 2 * axes)
    require(min(values, default=0) >= 0, f"the margins {values} must not be negative")
    return list(zip(values[::2], values[1::2], strict=True))


def padded_shape(shape: Shape, margins: Margins) -> Shape:
    return tuple(size + sum(margin) for size, margin in zip(shape, margins, strict=True))


def shrinking(whole: View, margins: Margins) -> list[View]:
    """The view, and what is left of it after each axis in turn has lost its margins."""
    views = [whole]
    for axis, (before, after) in enumerate(margins):
        views.append(views[-1].along(axis, slice(before, whole.shape[axis] - after)))
    return views


def pad(source: Tensor, target: Tensor, margins: Margins, border: Expr) -> Iterator[Primitive]:
    *outer, interior = shrinking(View.of(target), margins)
    yield assign(interior, View.of(source))
    for axis, (view, (before, after)) in enumerate(zip(outer, margins, strict=True)):
        if before:
            yield assign(view.along(axis, slice(before)), border)
        if after:
            yield assign(view.along(axis, slice(-after, None)), border)


def interior_of(array: np.ndarray, margins: Margins) -> tuple[slice, ...]:
    pairs = zip(margins, array.shape, strict=True)
    return tuple(slice(before, size - after) for (before, after), size in pairs)


def padded_array(source: np.ndarray, margins: Margins, border: Any) -> np.ndarray:
    result = np.full(padded_shape(source.shape, margins), border, source.dtype)
    result[interior_of(result, margins)] = source
    return result


class Bordering(Operator, scale_rule="kept"):
    def margins(self, node: Node) -> Margins:
        return read_margins(node.inputs[1], node.inputs[0].rank)

    def infer(self, node: Node) -> list[Shape]:
        require_same_type(node.inputs[0], node.output)
        return [padded_shape(node.inputs[0].shape, self.margins(node))]

    def input_range(self, node: Node, position: int) -> Bounds:
        growth = np.subtract(stored_like(node), node.inputs[0].shape).clip(0)
        return (
            exactly(np.stack([growth // 2, growth - growth // 2], 1), node.inputs[1])
            if position == 1
            else None
        )


class Pad(Bordering, name="PAD", code=34, tag=22, inputs=(2, 3), optional=(2,), family="Pad", copies=(0, 2)):
    def infer(self, node: Node) -> list[Shape]:
        if border := node.optional(2):
            require_same_type(node.inputs[0], border)
            require_single(border)
        return super().infer(node)

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        border = arrays[2].reshape(()) if node.optional(2) else blank(node.output)
        return padded_array(arrays[0], self.margins(node), border)

    def lower(self, node: Node) -> Iterable[Primitive]:
        given = node.optional(2)
        border = load(element(given)) if given else scalar(blank(node.output), node.output.dtype)
        return pad(node.inputs[0], node.output, self.margins(node), border)


class PadV2(Pad, name="PADV2", code=60, tag=43, scale_rule="joined"):
    pass


class MirrorMode(IntEnum):
    REFLECT = 0
    SYMMETRIC = 1  # The edge itself is repeated.


class MirrorPad(Bordering, name="MIRROR_PAD", code=100, tag=77, inputs=2, copies=(0,)):
    mode: MirrorMode = option(0, MirrorMode, default=MirrorMode.REFLECT)

    def margins(self, node: Node) -> Margins:
        margins, source = super().margins(node), node.inputs[0]
        for margin, size in zip(margins, source.shape, strict=True):
            require(
                max(margin) <= max(size - 1 + self.mode, 0), f"{source} is too small to mirror by {margins}"
            )
        return margins

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        mode: Any = MirrorMode(self.mode).name.lower()
        return np.pad(arrays[0], self.margins(node), mode) if arrays[0].ndim else arrays[0]

    def lower(self, node: Node) -> Iterable[Primitive]:
        margins, skipped = self.margins(node), 1 - self.mode
        *outer, interior = shrinking(View.of(node.output), margins)
        yield assign(interior, View.of(node.inputs[0]))
        for axis, view in reversed(list(enumerate(outer))):
            backwards = view.along(axis, slice(None, None, -1))
            before, after = margins[axis]
            if before:
                mirror = view.along(axis, slice(2 * before + skipped - 1, before + skipped - 1, -1))
                yield assign(view.along(axis, slice(before)), mirror)
            if after:
                mirror = backwards.along(axis, slice(after + skipped, 2 * after + skipped))
                yield assign(view.along(axis, slice(-after, None)), mirror)
