"""The prefetches inside the K loop. `schedule.prefetching` plans them."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from neurun.backend.cpu.codegen.gemm.masking import RowMask
from neurun.backend.cpu.codegen.gemm.microkernel import Blocking, Microkernel, Prefetch
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.llvm.values import Index, Pointer
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.ir.tensor import U8
from neurun.ir.view import ceil_div


class Stream(NamedTuple):
    start: Pointer
    rate: Index  # Bytes for each K iteration.
    lines: int  # In a loop body.


def _fetch_results(tile: Microkernel) -> None:
    """Winograd's lie too far apart for the hardware to foresee, and its weights drive them out of cache."""
    for view, row in product(tile.gemm.writes(), range(tile.height)):
        for vector in range(ceil_div(tile.width, tile.blocking.lanes)):
            tile.point(row, vector).pointer(view).prefetch(nearest=True)


class Prefetcher:
    """A call's row tiles fetch the next panel between them, and all its tiles the bytes `ahead`."""

    def __init__(self, kernel: CpuKernel, blocking: Blocking, frame: Frame, mask: RowMask | None) -> None:
        self._kernel, self._frame, self._mask = kernel, frame, mask
        self._tiles = mask.working_tiles(frame, kernel.rows) if mask else frame.end_row - frame.first_row
        if kernel.fetches_ahead:
            iterations = self._tiles * (frame.end_column - frame.first_column) * blocking.k_iterations
            self._ahead_rate = (frame.ahead_bytes + iterations - 1) // iterations
        if kernel.fetches_next:
            iterations = (self._tiles * blocking.k_iterations).maximum(1)
            self._next_rate = (frame.next_bytes + iterations - 1) // iterations

    def of_tile(self, tile: Microkernel, row_unit: Index, column_unit: Index) -> Prefetch:
        frame, iterations, typical_tiles = self._frame, tile.blocking.k_iterations, tile.blocking.tiles
        panel, size = tile.weights.of(U8), tile.weights_per_iteration * tile.weights.dtype.itemsize
        lines, row = ceil_div(tile.iterations_per_prefetch * size, CACHE_LINE), row_unit - frame.first_row
        streams, nearest = [], frame.target.core.prefetches_nearest
        # Unpacking weights keeps the core from running far enough ahead by itself, as many rows do.
        is_busy = (
            self._kernel.rows.box[-2] > frame.target.transfers.few_rows or tile.iterations_per_vector > 1
        )
        if typical_tiles == 1 and is_busy:
            streams.append(Stream(panel.at(frame.target.transfers.prefetch_distance), size, lines))
        elif typical_tiles > 1:
            rate = (self._tiles + (size - 1)) // self._tiles
            start = panel.at(row * rate * iterations).at(iterations * size)
            if self._kernel.fetches_next:  # The panel after its last may be another thread's.
                is_last, next_rate = frame.end_column.equals(column_unit + 1), self._next_rate.minimum(rate)
                start = frame.next_weights.at(row * next_rate * iterations).where(is_last, start)
                rate = is_last.choose(next_rate, rate)
            sharing = typical_tiles if self._mask is None else max(1, typical_tiles // 3)  # At the least.
            streams.append(Stream(start, rate, ceil_div(lines, sharing)))
        if self._kernel.fetches_ahead:
            number = (column_unit - frame.first_column) * self._tiles + row
            streams.append(
                Stream(frame.ahead.at(number * self._ahead_rate * iterations), self._ahead_rate, 1)
            )
        elif nearest and tile.gemm.transformed:
            _fetch_results(tile)

        def prefetch(iteration: Index) -> None:
            for start, rate, count in streams:
                for line in range(count):
                    start.at(iteration * rate).at(line * CACHE_LINE).prefetch(nearest)

        return prefetch
