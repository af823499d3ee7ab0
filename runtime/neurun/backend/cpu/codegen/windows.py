"""Depthwise convolution and pooling: a tile of pixels in registers, for one vector of channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.dots import multiply_pairs
from neurun.backend.cpu.codegen.epilogue import finish_tile, peel_bias
from neurun.backend.cpu.codegen.evaluation import VectorPoint, locate
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid, even_step, power_of_two
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.primitives import Stencil
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.target import Target
from neurun.ir.evaluate import reduction_identity
from neurun.ir.primitives import Window
from neurun.ir.tensor import I32, U8, U16, Tensor
from neurun.ir.view import View, ceil_div

MAX_UNROLLED_TAPS = 9
MAX_TAPS_ACROSS = 16
MAX_SUMS = 16
PREFETCHED_LINE = 2  # Of a pixel, counted from the one in use.
DOWN, ACROSS = -3, -2


def suits_stencil(window: Window) -> bool:
    weights = window.weights
    if (
        weights
        and weights.tensor.data is None
        and (weights.dtype.kind != "f" or weights.strides[-1] not in (0, 1))
    ):
        return False
    geometries = math.prod(window.shape[window.batch_rank : -1]) > 1 or weights is not None
    return (
        len(window.geometries) == 2
        and window.taps[1] <= MAX_TAPS_ACROSS
        and window.source.strides[-1] == 1
        and geometries
    )


class Band(NamedTuple):
    """Source rows that are read together, and the tile's rows that use them, each with its weights."""

    rows: list[Index]
    uses: list[tuple[int, Index]]


class WindowKernel(CpuKernel[Stencil]):
    """Padding costs nothing: taps past the sides are left out, and rows past the ends read a blank row."""

    def __init__(self, window: Window, target: Target) -> None:
        self.target = target
        self.name = (
            "depthwise" if window.weights else "max pool" if window.combine == "max" else "average pool"
        )
        self._down, self._across = window.geometries
        self._pairs = False
        self._unrolled = math.prod(window.taps) <= MAX_UNROLLED_TAPS
        self._vector = min(target.lanes, window.shape[-1])
        self._height, self._width = self._choose_tile(window)
        super().__init__(self._stencil(window), target)
        first = window.batch_rank
        self.rows = WorkGrid(window.shape, dict.fromkeys(range(first), 1) | {first: self._height}, [first])
        self._channels = WorkGrid(window.shape, {first + 2: self._vector}, [first + 2])
        self.cycles += math.prod(window.shape[:-1] + window.taps) * self._channels.count * 0.5

    @property
    def _prefetches(self) -> bool:
        """The hardware misses a walk across long pixels, and another core's rows are slow to come."""
        return (
            self._vector * self.primitive.source.dtype.itemsize == CACHE_LINE
            and self._channels.count > 2 * PREFETCHED_LINE
        )

    def _choose_tile(self, window: Window) -> tuple[int, int]:
        height, width = window.shape[DOWN], window.shape[ACROSS]
        held = math.prod(window.taps[not self._unrolled :]) if window.weights else 0
        room = min(self.target.registers - 4 - min(held, self.target.registers // 3), MAX_SUMS)
        # Two rows share their loads, but in a low image of odd height one would be done twice.
        paired = self._unrolled and self._down.stride == 1 and room >= 12 and (height % 2 == 0 or height > 16)
        return 1 + paired, even_step(width, room >> paired)

    def _stencil(self, window: Window) -> Stencil:
        source, weights, zero = window.source, window.weights, window.source_zero
        blank = zero if window.combine == "add" else reduction_identity("max", source.dtype)
        length = self._across.reach(self._width) * abs(source.strides[ACROSS]) + self._vector
        factors = np.ones((*window.taps, 1), I32)
        if weights and weights.tensor.data is not None:
            factors = weights.array().astype(window.dtype, order="C")
            weights = View.of(Tensor.constant(self._packed(window, factors)))
        fields: dict[str, Any] = window.fields | {
            "weights": weights,
            "blank": View.of(Tensor.constant(np.full(length, blank, source.dtype))),
        }
        if window.combine == "max":
            return Stencil(**fields)
        if window.dtype.kind == "f":
            return peel_bias(Stencil(**fields), np.zeros(window.shape[-1]))
        # Padding stands for the zero point, so its product with every weight is taken off once.
        return peel_bias(Stencil(**fields), -self._seen_zero(window) * factors.sum((0, 1)))

    def _seen_zero(self, window: Window) -> int:
        return window.source_zero

    def _packed(self, window: Window, factors: np.ndarray) -> np.ndarray:
        """(rows of weights, taps across, channels). Integers that fit become the lower halves of pairs."""
        self._pairs = window.dtype == I32 and window.source.dtype != U16 and np.abs(factors).max() < 2**15
        return factors.astype(U16).astype(I32) if self._pairs else factors

    def _variant(self) -> tuple:
        return (self._pairs,)

    def source_box(self, first: np.ndarray, last: np.ndarray, view: View) -> tuple[np.ndarray, np.ndarray]:
        ends = np.array(view.shape) - 1
        if view is not self.primitive.source:
            return np.zeros((len(first), len(ends)), int), np.tile(ends, (len(first), 1))
        first, last = first.copy(), last.copy()
        for axis, geometry in zip((DOWN, ACROSS), self.primitive.geometries, strict=True):
            first[:, axis] = first[:, axis] * geometry.stride - geometry.leading_pad
            last[:, axis] = last[:, axis] * geometry.stride - geometry.leading_pad + geometry.reach(1) - 1
        return np.clip(first, 0, ends), np.clip(last, 0, ends)

    def emit(self, frame: Frame) -> None:
        """A vector of channels goes down a block of rows, so that neighbouring tiles share their loads."""
        f, source = frame.f, self.primitive.source
        unit_bytes = abs(source.strides[DOWN]) * source.dtype.itemsize * self._height * self._down.stride
        block = (
            ceil_div(self.target.caches.l2_stencil_bytes, unit_bytes or 1) if source.dtype.itemsize > 1 else 1
        )
        for first in f.loop(frame.end_row, frame.first_row, block):
            for vector in f.loop(self._channels.count):
                for unit in f.loop(frame.end_row.minimum(first + block), first) if block > 1 else [first]:
                    *outer, _, _ = self.rows.origin(unit)
                    for left, width, inside in self._strips(frame):
                        self._tile(frame, [*outer, left, self._channels.origin(vector)[-1]], width, inside)

    def _strips(self, frame: Frame) -> Iterator[tuple[Index, int, range]]:
        """Each tile's first column, its width, and its real source columns. Like ones share a loop."""
        across, total, available = (
            self._across,
            self.primitive.shape[ACROSS],
            self.primitive.source.shape[ACROSS],
        )

        def form(left: int) -> tuple[int, range]:
            width, start = min(self._width, total - left), left * across.stride - across.leading_pad
            return width, range(max(0, -start), min(across.reach(width), available - start))

        for (width, inside), members in groupby(range(0, total, self._width), form):
            lefts = list(members)
            for left in frame.f.loop(lefts[-1] + 1, lefts[0], self._width):
                yield left, width, inside

    def _tile(self, frame: Frame, origin: list[Index], width: int, inside: range) -> None:
        f, window, across = frame.f, self.primitive, self._across
        point = VectorPoint(frame, origin, [], self._vector)
        identity = f.constant(reduction_identity(window.combine, window.dtype).item(), window.dtype)
        sums = [(point.load(window.bias) if window.bias else identity).spread(point.lanes)] * (
            self._height * width
        )
        blank = f.constant(window.blank.tensor.value[0], window.source.dtype, point.lanes)
        users: dict[int, list[tuple[int, int]]] = {}
        for x, tap in np.ndindex(width, across.taps):
            users.setdefault(x * across.stride + tap * across.dilation, []).append((x, tap))
        if window.combine == "max" or not self._seen_zero(window):
            users = {column: taps for column, taps in users.items() if column in inside}
        for band in self._bands(frame, sums):
            lines = [self._line(frame, origin, row) for row in band.rows]
            for column in sorted(users):
                starts = [line.at(column * window.source.strides[ACROSS]) for line in lines]
                for start in starts if self._prefetches and column in inside else ():
                    start.of(U8).at(PREFETCHED_LINE * CACHE_LINE).prefetch(nearest=True)
                pixel = self._pixel(
                    [start.load(point.lanes, point.active) if column in inside else blank for start in starts]
                )
                for row, weight_row in band.uses:
                    for x, tap in users[column]:
                        weight = self._weight(frame, [weight_row, tap, origin[-1]])
                        sums[row * width + x] = self._gather(sums[row * width + x], pixel, weight)
        for row in range(self._height):
            totals = sums[row * width : (row + 1) * width]
            totals = [total - window.source_zero for total in totals] if window.combine == "max" else totals
            corner = [*origin[:DOWN], origin[DOWN] + row, *origin[ACROSS:]]
            finish_tile(frame, self, corner, [[total] for total in totals], self._vector)

    def _row_taps(self) -> dict[int, list[tuple[int, int]]]:
        """For each source row of a tile, the tile's rows that use it, and by which tap."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for row, tap in np.ndindex(self._height, self._down.taps):
            uses.setdefault(row * self._down.stride + tap * self._down.dilation, []).append((row, tap))
        return dict(sorted(uses.items()))

    def _bands(self, frame: Frame, sums: list[Value]) -> Iterator[Band]:
        if self._unrolled:
            return (Band([offset], list(uses)) for offset, uses in self._row_taps().items())
        return (
            Band([tap * self._down.dilation], [(0, tap)]) for tap in frame.f.loop(self._down.taps, carry=sums)
        )

    def _line(self, frame: Frame, origin: list[Index], offset: Index) -> Pointer:
        """Where a tile's part of a source row starts, were it all inside the image."""
        window, down, across = self.primitive, self._down, self._across
        source, step = window.source, window.source.strides[ACROSS]
        *batch, top, left, channel = origin
        y = frame.f.alike(top * down.stride)[0] + (offset - down.leading_pad)
        line = locate(frame.pointer(source), source.strides, [*batch, y, left * across.stride, channel]).at(
            -across.leading_pad * step
        )
        if not down.leading_pad and down.reach(window.shape[DOWN]) <= source.shape[DOWN]:
            return line
        if (
            isinstance(offset, int)
            and 0
            <= offset - down.leading_pad
            < source.shape[DOWN] - (window.shape[DOWN] - self._height) * down.stride
        ):
            return line
        blank = frame.pointer(window.blank).at(across.reach(self._width) * max(-step, 0))
        return line.where((y >= 0) & (y < source.shape[DOWN]), blank)

    def _pixel(self, rows: list[Value]) -> Value:
        return rows[0].cast(self.primitive.dtype)

    def _weight(self, frame: Frame, place: list[Index]) -> Value | None:
        if (weights := self.primitive.weights) is None:
            return None
        pointer, lanes = (
            locate(frame.pointer(weights), weights.strides[::-1], place[::-1]),
            power_of_two(self._vector),
        )
        value = pointer.load(lanes, self._vector) if weights.strides[-1] else pointer.load().spread(lanes)
        return value.cast(self.primitive.dtype)

    def _gather(self, total: Value, pixel: Value, weight: Value | None) -> Value:
        if weight is None:
            return total.maximum(pixel) if self.primitive.combine == "max" else total + pixel
        if self._pairs:
            return multiply_pairs(self.target, total, pixel, weight)
        return (
            total.function.generic("fmuladd", pixel, weight, total)
            if total.dtype.kind == "f"
            else total + pixel * weight
        )
