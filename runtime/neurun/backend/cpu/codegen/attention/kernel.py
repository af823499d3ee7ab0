"""The attention kernel. A tile of queries meets one block of keys after another, with an online softmax.

Each step is an ordinary primitive on the block, with its ordinary kernel, and what passes between them lies
on the stack. Every query sums its blocks in order, so no result depends on the threads.
"""

from __future__ import annotations

import copy
import math

import numpy as np

from neurun.backend.cpu.codegen.attention.paired_tile import PairedTile
from neurun.backend.cpu.codegen.attention.query_tile import QueryTile
from neurun.backend.cpu.codegen.attention.rounded_tile import RoundedTile
from neurun.backend.cpu.codegen.attention.stack import BlockStack
from neurun.backend.cpu.codegen.attention.tiling import has_few_queries, overlaps
from neurun.backend.cpu.codegen.evaluation import locate
from neurun.backend.cpu.codegen.kernel import AccessRange, CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid
from neurun.backend.cpu.llvm.values import Index
from neurun.backend.cpu.primitives import FusedAttention
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import F32
from neurun.ir.view import View, ceil_div

SOFTMAX_OPERATIONS = 16


class AttentionKernel(CpuKernel[FusedAttention]):
    name = "attention"

    def __init__(self, attention: FusedAttention, target: Target) -> None:
        super().__init__(attention, target)
        *batch, queries, keys, channels = attention.shape
        box = dict.fromkeys(range(len(batch)), 1) | {len(batch): attention.query_tile}
        self.rows = WorkGrid(attention.shape, box)
        # Such a tile does some queries again, but stores only its own.
        self._overlaps = overlaps(queries, attention.query_tile, target)
        self._tiles = WorkGrid(attention.shape, box, [len(batch)] * self._overlaps)
        depth, core = attention.queries.shape[-1] + channels, target.core
        vector = depth / core.multiply_adds_per_cycle + SOFTMAX_OPERATIONS * core.operation_cycles
        if has_few_queries(attention, target):
            waiting = depth * F32.itemsize / target.transfers.memory_bytes_per_cycle
            self.cycles = math.prod(batch) * keys * (waiting + queries * vector / target.lanes)
        else:
            self.cycles = math.prod(batch) * keys * ceil_div(queries, target.lanes) * vector

    def source_box(self, first: np.ndarray, last: np.ndarray, view: View) -> tuple[np.ndarray, np.ndarray]:
        return super().source_box(first[:, :-2], last[:, :-2], view)

    def access_ranges(self) -> tuple[list[AccessRange], list[AccessRange]]:
        reader = copy.copy(self)
        reader.rows = self._tiles
        return CpuKernel.access_ranges(reader)[0], super().access_ranges()[1]

    def _kind_of_tile(self, count: int) -> type[QueryTile]:
        if self.primitive.keys.dtype != F32:
            return RoundedTile
        return PairedTile if self.primitive.key_terms and count == self.primitive.query_tile else QueryTile

    def _fetch_head(self, frame: Frame, unit: Index, origin: list[Index], count: int) -> None:
        """Reads a short head that lies among the others ahead of the products, which would wait line by line.

        Other cores wrote much of it. These are loads, since on Zen prefetches do not bring such lines.
        """
        f, attention = frame.f, self.primitive
        (keys, _), (depth, _) = attention.keys.axes[-2:]
        is_short = keys * (depth + attention.shape[-1]) * F32.itemsize <= self.target.caches.l2_window_bytes
        if has_few_queries(attention, self.target) or not is_short:
            return

        def fetch(view: View, rows: int, pitch: int) -> None:
            length, stride = view.axes[-1]
            if stride == 1 and pitch > length:
                start = locate(frame.pointer(view), view.strides, origin)
                for row in f.loop(rows):
                    for column in f.loop(length, step=CACHE_LINE // view.dtype.itemsize, unroll=8):
                        start.at(row * pitch).at(column).load_again(1)

        for _ in f.when(frame.end_row - frame.first_row < self.rows.count):  # Otherwise it works alone.
            fetch(attention.queries, count, attention.queries.strides[-3])
            for _ in f.when(frame.first_row.equals(unit) | f.alike(origin[-1])[0].equals(0)):
                for view in attention.keys, attention.values:
                    fetch(view, *view.axes[-2])

    def emit(self, frame: Frame) -> None:
        f, attention = frame.f, self.primitive
        axis = len(attention.shape) - 3
        stack = BlockStack(frame)
        for unit in frame.row_units():
            origin = self._tiles.origin(unit)[:-2]
            for count in self._tiles.sizes(f, axis, origin[axis]):
                self._fetch_head(frame, unit, origin, count)
                tile = self._kind_of_tile(count)(attention, stack, origin, count)
                tile.begin()
                tile.add_keys(attention.keys, attention.values, 0)
                if attention.new_keys and attention.new_values:
                    tile.add_keys(attention.new_keys, attention.new_values, attention.keys.shape[-2])
                for own in (
                    self.rows.sizes(f, axis, self.rows.origin(unit)[axis]) if self._overlaps else [count]
                ):
                    tile.finish(own)
