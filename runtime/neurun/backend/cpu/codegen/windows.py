"""Depthwise convolution and pooling: a tile of pixels in registers, for one vector of channels."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.dots import DOTS, multiply_pairs
from neurun.backend.cpu.codegen.epilogue import finish_rows, finish_tile, peel_bias
from neurun.backend.cpu.codegen.evaluation import VectorPoint, locate
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid, even_step, power_of_two
from neurun.backend.cpu.codegen.window_geometry import ACROSS, DOWN, source_row, strips, tap_users
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.primitives import Stencil
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.target import Target
from neurun.ir.evaluate import reduction_identity
from neurun.ir.primitives import Window
from neurun.ir.tensor import I16, I32, U8, U16, Tensor
from neurun.ir.view import View, ceil_div

MAX_TAPS_ACROSS = 16


def suits_stencil(window: Window) -> bool:
    weights, pixels = window.weights, math.prod(window.shape[window.batch_rank : -1])
    if (
        weights
        and weights.tensor.data is None
        and (weights.dtype.kind != "f" or weights.strides[-1] not in (0, 1))
    ):
        return False
    fits = (
        len(window.geometries) == 2 and window.taps[1] <= MAX_TAPS_ACROSS and window.source.strides[-1] == 1
    )
    return fits and (pixels > 1 or weights is not None)


def _pairs_well(height: int) -> bool:
    """Two rows share their loads, but in a low image of odd height one would be done twice."""
    return height % 2 == 0 or height > 16


def _lower(origin: list[Index], rows: int) -> list[Index]:
    return [*origin[:DOWN], origin[DOWN] + rows, *origin[ACROSS:]]


class RowGroup(NamedTuple):
    """Source rows that are read together, and the tile's rows that use them, each with its weights."""

    rows: list[Index]
    users: list[tuple[int, Index]]


class WindowKernel(CpuKernel[Stencil]):
    """Other instructions replace `_pixel` and `_accumulate`, and `_packed` for the weights that they take."""

    columns_read_apart = True

    def __init__(self, window: Window, target: Target) -> None:
        self.target = target
        self.name = (
            "depthwise" if window.weights else "max pool" if window.combine == "max" else "average pool"
        )
        self._down, self._across = window.geometries
        self._pairs = False
        self._unrolled = math.prod(window.taps) <= target.unrolling.stencil_taps
        # Bytes are compared as they are. NEON widens no fewer than eight, which take two registers of sums.
        on_bytes = not target.is_armv7 and window.source.dtype.itemsize == 1
        self._sum_type = window.source.dtype if on_bytes and window.combine == "max" else window.dtype
        self._registers = 2 if on_bytes and window.combine == "add" and target.is_aarch64 else 1
        lanes = target.vector_bytes // min(self._sum_type.itemsize, 4)
        self._vector = min(self._registers * lanes, window.shape[-1])
        self._height, self._width = self._choose_tile(window)
        strip_height = target.unrolling.sliding_operations and self._strip_height(window)
        self._slides = bool(strip_height)
        if self._slides:
            self._height, self._width = strip_height, self._strip_width(window, strip_height, 0)
        super().__init__(self._stencil(window), target)
        if self._slides:
            self._width = min(self._width, self._strip_width(window, strip_height, self.length))
        first = window.batch_rank
        self.rows = WorkGrid(window.shape, dict.fromkeys(range(first), 1) | {first: self._height}, [first])
        self._channels = WorkGrid(window.shape, {first + 2: self._vector}, [first + 2])
        # Threads must not write to one cache line.
        self._vectors = ceil_div(CACHE_LINE, self._vector * window.stores[0].view.dtype.itemsize)
        self.columns = WorkGrid(window.shape, {first + 2: self._vectors * self._vector})
        taps = math.prod(window.shape[:-1] + window.taps) * ceil_div(window.shape[-1], target.lanes)
        self.cycles += taps / target.core.multiply_adds_per_cycle

    def _strip_height(self, window: Window) -> int:
        """0 where a tile is better: the weights must stay in registers, and one row has too few sums."""
        return 2 if self._unrolled and _pairs_well(window.shape[DOWN]) else 0

    def _strip_width(self, window: Window, height: int, epilogue: float) -> int:
        """Few of its sums are in registers at once, so only the size of its code limits it."""
        column = height * self._registers * (math.prod(window.taps) + epilogue)
        return even_step(window.shape[ACROSS], int(self.target.unrolling.sliding_operations / column))

    def _choose_tile(self, window: Window) -> tuple[int, int]:
        height, width = window.shape[DOWN], window.shape[ACROSS]
        held = math.prod(window.taps[not self._unrolled :]) if window.weights else 0
        room = min(
            self.target.registers - 4 - min(held, self.target.registers // 3),
            self.target.unrolling.stencil_sums,
        )
        paired = self._unrolled and self._down.stride == 1 and room >= 12 and _pairs_well(height)
        return 1 + paired, even_step(width, (room >> paired) // self._registers)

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
        if self._pairs and self.target.is_aarch64:
            return factors.astype(I16)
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
        room = self.target.caches.l2_stencil_bytes
        block = ceil_div(room, unit_bytes or 1) if source.dtype.itemsize > 1 else 1
        vectors: tuple[Index, Index] = self._channels.count, 0
        if self.columns.count > 1:
            vectors = (
                (frame.end_column * self._vectors).minimum(vectors[0]),
                frame.first_column * self._vectors,
            )
        for first in f.loop(frame.end_row, frame.first_row, block):
            for vector in f.loop(*vectors):
                for unit in f.loop(frame.end_row.minimum(first + block), first) if block > 1 else [first]:
                    *outer, _, _ = self.rows.origin(unit)
                    for left, width, inside in strips(f, self.primitive, self._width):
                        origin = [*outer, left, self._channels.origin(vector)[-1]]
                        (self._slide if self._slides else self._tile)(frame, origin, width, inside)

    def _start(self, point: VectorPoint) -> Value:
        window = self.primitive
        identity = point.frame.f.constant(
            reduction_identity(window.combine, self._sum_type).item(), self._sum_type
        )
        return (point.load(window.bias) if window.bias else identity).spread(point.lanes)

    def _fresh_start(self, point: VectorPoint) -> Value:
        """Loading the bias for each sum spares the arithmetic pipes a copy."""
        bias = self.primitive.bias
        if (
            bias
            and bias.strides[-1] == 1
            and point.active == point.lanes
            and self.target.core.loads_per_cycle >= 2
        ):
            return point.pointer(bias).load_again(point.lanes)
        return self._start(point)

    def _columns(self, width: int, inside: range) -> dict[int, list[tuple[int, int]]]:
        columns = tap_users(self._across, width)
        if self.primitive.combine == "max" or not self._seen_zero(
            self.primitive
        ):  # Padding would add nothing.
            return {column: users for column, users in columns.items() if column in inside}
        return columns

    def _source_rows(self, frame: Frame, origin: list[Index], group: RowGroup) -> list[Pointer]:
        return [
            source_row(frame, self.primitive, origin, row, self._height, self._width) for row in group.rows
        ]

    def _slide(self, frame: Frame, origin: list[Index], width: int, inside: range) -> None:
        """Goes across the source, and stores each column of sums once the window has left it."""
        point = VectorPoint(frame, origin, [], self._vector)
        groups = [
            (each.users, self._source_rows(frame, origin, each)) for each in self._row_groups(frame, [])
        ]
        sums: dict[tuple[int, int], Value] = defaultdict(lambda: self._fresh_start(point))
        waiting = deque(range(width))

        def store_before(column: float) -> None:
            while waiting and self._across.reach(waiting[0] + 1) <= column:
                x = waiting.popleft()
                for y in range(self._height):
                    total = self._finished(sums[y, x])
                    finish_rows(frame, self, _lower(origin, y), [(x, [total])], self._vector)

        for column, users in self._columns(width, inside).items():
            # No load can move above a store, so these come first.
            loaded = [[self._load(point, row, column, inside) for row in rows] for _, rows in groups]
            store_before(column)
            for (row_users, _), pixel in zip(groups, map(self._pixel, loaded), strict=True):
                for (y, weight_row), (x, tap) in product(row_users, users):
                    weight = self._weight(frame, [weight_row, tap, origin[-1]])
                    sums[y, x] = self._accumulate(sums[y, x], pixel, weight)
        store_before(math.inf)

    def _claim_results(self, frame: Frame, origin: list[Index], width: int) -> None:
        """Its stores lie a pixel apart, and would each wait in turn for a line that another core holds."""
        view = self.primitive.stores[0].view
        for _ in frame.f.when(frame.is_shared(view) if self.target.is_x86 else False):
            corner = locate(frame.pointer(view), view.strides, origin)
            for x in frame.f.loop(width):
                for y in range(self._height):
                    pixel = corner.at(x * view.strides[ACROSS]).at(y * view.strides[DOWN])
                    pixel.prefetch(nearest=True, to_write=True)

    def _tile(self, frame: Frame, origin: list[Index], width: int, inside: range) -> None:
        """Each source pixel is loaded once, and added to all the sums whose windows hold it."""
        self._claim_results(frame, origin, width)
        point = VectorPoint(frame, origin, [], self._vector)
        sums, columns = [self._start(point)] * (self._height * width), self._columns(width, inside)
        for group in self._row_groups(frame, sums):
            rows = self._source_rows(frame, origin, group)
            for column, users in columns.items():
                pixel = self._pixel([self._load(point, row, column, inside) for row in rows])
                for (y, weight_row), (x, tap) in product(group.users, users):
                    weight = self._weight(frame, [weight_row, tap, origin[-1]])
                    sums[y * width + x] = self._accumulate(sums[y * width + x], pixel, weight)
        for y in range(self._height):
            totals = [[self._finished(total)] for total in sums[y * width : (y + 1) * width]]
            finish_tile(frame, self, _lower(origin, y), totals, self._vector)

    def _row_groups(self, frame: Frame, sums: list[Value]) -> Iterator[RowGroup]:
        if self._unrolled:
            return (
                RowGroup([row], list(users)) for row, users in tap_users(self._down, self._height).items()
            )
        taps = frame.f.loop(self._down.taps, carry=sums)
        return (RowGroup([tap * self._down.dilation], [(0, tap)]) for tap in taps)

    def _load(self, point: VectorPoint, row: Pointer, column: int, inside: range) -> Value:
        source, lines = self.primitive.source, self.target.transfers.prefetch_lines
        start = row.at(column * source.strides[ACROSS])
        if column not in inside:
            return point.frame.f.constant(self.primitive.blank.tensor.value[0], source.dtype, point.lanes)
        # The hardware misses a walk across long pixels, and another core's rows are slow to come.
        if self._vector * source.dtype.itemsize == CACHE_LINE and self._channels.count > 2 * lines:
            start.of(U8).at(lines * CACHE_LINE).prefetch(nearest=True)
        return start.load(point.lanes, point.active)

    def _finished(self, total: Value) -> Value:
        window = self.primitive
        return total.cast(window.dtype) - window.source_zero if window.combine == "max" else total

    def _pixel(self, rows: list[Value]) -> Value:
        return rows[0].cast(self._sum_type)

    def _weight(self, frame: Frame, place: list[Index]) -> Value | None:
        if (weights := self.primitive.weights) is None:
            return None
        pointer = locate(frame.pointer(weights), weights.strides[::-1], place[::-1])
        lanes = power_of_two(self._vector)
        value = pointer.load(lanes, self._vector) if weights.strides[-1] else pointer.load().spread(lanes)
        return value.cast(self.primitive.dtype)

    def _accumulate(self, total: Value, pixel: Value, weight: Value | None) -> Value:
        if weight is None:
            return total.running_maximum(pixel) if self.primitive.combine == "max" else total + pixel
        apply = multiply_pairs if self._pairs and not self.target.is_aarch64 else DOTS["plain"].apply
        return apply(self.target, total, pixel, weight)
