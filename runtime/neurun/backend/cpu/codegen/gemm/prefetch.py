"""The prefetches inside a product's innermost loop. `lookahead` plans them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.llvm.values import Index, Pointer
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.ir.tensor import U8
from neurun.ir.view import ceil_div

UNAIDED_ROWS = 4  # So few read the weights without a pause, and the hardware prefetches that best.


class Stream(NamedTuple):
    start: Pointer
    rate: Index  # Bytes a step.
    lines: int  # In a round of the loop.


class Prefetcher:
    """A call's row tiles fetch the next panel between them, and all its tiles the bytes `ahead`."""

    def __init__(self, kernel: CpuKernel, typical_tiles: int, steps: int, frame: Frame) -> None:
        self._kernel, self._typical_tiles, self._steps, self._frame = kernel, typical_tiles, steps, frame
        self._tiles = frame.end_row - frame.first_row
        if kernel.fetches_ahead:
            rounds = self._tiles * (frame.end_column - frame.first_column) * steps
            self._ahead_rate = (frame.ahead_bytes + rounds - 1) // rounds

    def of_tile(
        self, row_unit: Index, column_unit: Index, weights: Pointer, step_stride: int, steps_at_once: int
    ) -> Callable[[Index], None]:
        """What to do in the round that starts at a given step."""
        frame, steps, panel = self._frame, self._steps, weights.of(U8)
        step_bytes = step_stride * weights.dtype.itemsize
        lines, row = ceil_div(steps_at_once * step_bytes, CACHE_LINE), row_unit - frame.first_row
        streams = []
        if self._typical_tiles == 1 and self._kernel.rows.steps[-2] > UNAIDED_ROWS:
            streams.append(Stream(panel.at(frame.target.transfers.prefetch_distance), step_bytes, lines))
        elif self._typical_tiles > 1:
            rate = (self._tiles + (step_bytes - 1)) // self._tiles
            start = panel.at(row * rate * steps).at(steps * step_bytes)
            streams.append(Stream(start, rate, ceil_div(lines, self._typical_tiles)))
        if self._kernel.fetches_ahead:
            tile = (column_unit - frame.first_column) * self._tiles + row
            streams.append(Stream(frame.ahead.at(tile * self._ahead_rate * steps), self._ahead_rate, 1))

        def prefetch(step: Index) -> None:
            for start, rate, count in streams:
                for line in range(count):
                    start.at(step * rate).at(line * CACHE_LINE).prefetch()

        return prefetch
