"""Resizing images."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import numpy as np

from neurun.formulas.floating import parameter, total
from neurun.formulas.tables import round_half_away
from neurun.ir.expr import Expr, floor, load, lookup, scalar, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import BOOL, F32, I8, I16, I32, I64, U8, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import (
    NUMBERS,
    integers,
    narrowed,
    require_rank,
    same_scale,
    scale_of,
    stored,
    zero_of,
)
from neurun.ops.base.formula import Formula, check_operands, converted
from neurun.ops.base.movement import Bounds, exactly, stored_like
from neurun.ops.base.operator import option, require

Taps = list[tuple[np.ndarray, np.ndarray]]  # For each neighbour, its position and weight at each output.


class Resize(Formula, inputs=2, parameters=(1,), types=NUMBERS, compiled_per_size=True, scale_rule="kept"):
    align_corners = half_pixel_centers = False

    def infer(self, node: Node) -> list[Shape]:
        source, size = node.inputs
        require_rank(source, 4)
        check_operands([source], node.output)
        require(size.size == 2, f"{size} must hold a height and a width")
        extents = integers(size)
        require(min(extents) > 0 and min(source.shape[1:3]) > 0, f"it cannot resize {source} to {extents}")
        return [(source.shape[0], *extents, source.shape[3])]

    def input_range(self, node: Node, position: int) -> Bounds:
        return exactly(np.maximum(stored_like(node)[1:3], 1), node.inputs[1]) if position == 1 else None

    def spans(self, inputs: int, outputs: int) -> tuple[int, int]:
        """Two lengths whose ratio is the step through the source."""
        corners = self.align_corners and outputs > 1
        return inputs - corners, outputs - corners

    def centers(self, inputs: int, outputs: int) -> np.ndarray:
        covered, produced = map(F32.type, self.spans(inputs, outputs))
        return (np.arange(outputs, dtype=F32) + 0.5 * self.half_pixel_centers) * (covered / produced)


def _pixels(source: Tensor, picked: dict[int, np.ndarray]) -> Expr:
    """The element at the given positions, clamped to the image, along each of these axes."""
    view = View.of(source)
    distances = [
        _along(axis, places.clip(0, view.shape[axis] - 1).astype(I64) * view.strides[axis], I32)
        for axis, places in picked.items()
    ]
    return lookup(
        view.with_axes([(1, 0) if axis in picked else each for axis, each in enumerate(view.axes)]),
        total(distances),
    )


def _along(axis: int, values: np.ndarray, dtype: np.dtype) -> Expr:
    return parameter(values.reshape(-1, *[1] * (3 - axis)), dtype)


def _blend(source: Tensor, taps: dict[int, Taps], dtype: np.dtype) -> Expr:
    """Sums the neighbours along each axis, times their weights."""
    terms = []
    # Rows vary fastest and are weighted first, as in LiteRT, whose uint8 results show the order.
    for corner in itertools.product(*reversed(taps.values())):
        chosen = dict(zip(taps, reversed(corner), strict=True))
        pixel = _pixels(source, {axis: places for axis, (places, _) in chosen.items()}).cast(dtype)
        weights = [_along(axis, shares, dtype) for axis, (_, shares) in chosen.items()]
        if source.dtype != U8:
            weights = [math.prod(weights[1:], start=weights[0])]
        terms.append(math.prod(weights, start=pixel))
    return total(terms)


class ResizeNearestNeighbor(Resize, name="RESIZE_NEAREST_NEIGHBOR", code=97, tag=74, types=(*NUMBERS, BOOL)):
    precision = F32
    align_corners: bool = option(0, "bool", default=False)
    half_pixel_centers: bool = option(1, "bool", default=False)

    def nearest(self, inputs: int, outputs: int) -> np.ndarray:
        centers = self.centers(inputs, outputs)
        return np.minimum(round_half_away(centers) if self.align_corners else np.floor(centers), inputs - 1)

    def definition(self, node: Node, values: np.ndarray, _: np.ndarray) -> np.ndarray:
        for axis in (1, 2):
            values = values.take(self.nearest(values.shape[axis], node.output.shape[axis]).astype(int), axis)
        return values

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, output = node.inputs[0], node.output
        batch, height, width, channels = source.shape
        rows, columns = map(self.nearest, (height, width), output.shape[1:3])
        down, across = len(rows) // height, len(columns) // width
        if np.array_equal(rows, np.arange(height).repeat(down)) and np.array_equal(
            columns, np.arange(width).repeat(across)
        ):
            repeated = load(View.of(source, (batch, height, 1, width, 1, channels)))
            target = View.of(output, (batch, height, down, width, across, channels))
            return [assign(target, converted(source, output, repeated))]
        return [assign(output, converted(source, output, _pixels(source, {1: rows, 2: columns})))]


class ResizeBilinear(Resize, name="RESIZE_BILINEAR", code=23, tag=15):
    align_corners: bool = option(2, "bool", default=False)
    half_pixel_centers: bool = option(3, "bool", default=False)

    def definition(self, node: Node, values: np.ndarray, _: np.ndarray) -> np.ndarray:
        for axis in (2, 1):
            extent = values.shape[axis]
            places = self.centers(extent, node.output.shape[axis]) - 0.5 * self.half_pixel_centers
            below, above = (each(places).clip(0, extent - 1).astype(int) for each in (np.floor, np.ceil))
            share = (places - below).reshape(-1, *[1] * (3 - axis))
            values = values.take(below, axis) * (1 - share) + values.take(above, axis) * share
        return values

    def float_taps(self, inputs: int, outputs: int) -> Taps:
        places = self.centers(inputs, outputs) - 0.5 * self.half_pixel_centers
        lower = np.floor(places).clip(0, inputs - 1)
        return [(lower, 1 - (places - lower)), (np.ceil(places), places - lower)]

    def fixed_taps(self, inputs: int, outputs: int) -> Taps:
        """With weights in 1024ths, which LiteRT uses for signed types."""
        covered, produced = self.spans(inputs, outputs)
        step = (1024 * covered + produced // 2) // produced
        places = np.arange(outputs) * step + (step // 2 - 512) * self.half_pixel_centers
        lower = (places >> 10).clip(0, inputs - 1)
        return [(lower, 1024 - (places - 1024 * lower)), ((places + 1023) >> 10, places - 1024 * lower)]

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, output = node.inputs[0], node.output
        exact = source.dtype in (I8, I16) and same_scale(source, output)
        working = (I32 if source.dtype == I8 else I64) if exact else np.promote_types(source.dtype, F32)
        rows, columns = map(
            self.fixed_taps if exact else self.float_taps, source.shape[1:3], output.shape[1:3]
        )
        prelude: list[Primitive] = []
        if source.dtype != U8 and output.shape[1] >= source.shape[1] * (4 if source.shape[3] >= 16 else 2):
            # Each stretched row then serves many outputs, which are blended in whole vectors.
            stretched = Tensor((*source.shape[:2], *output.shape[2:]), working)
            prelude.append(assign(stretched, _blend(source, {2: columns}, working)))
            value = _blend(stretched, {1: rows}, working)
        else:
            value = _blend(source, {1: rows, 2: columns}, working)
        if exact:
            value = (value + select(value > 0, scalar(1 << 19, working), (1 << 19) - 1)) >> 20
        elif not same_scale(source, output):
            value = stored((value - zero_of(source)) * scale_of(source), output)
        elif source.dtype.kind != "f":
            value = floor(value + 0.5).cast(I32 if source.dtype.itemsize < 4 else output.dtype)
        return [*prelude, assign(output, narrowed(value.cast(output.dtype), output))]
