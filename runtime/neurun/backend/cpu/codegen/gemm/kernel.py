"""The GEMM kernel: the choice of microkernel and the loops over tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.dots import DOTS
from neurun.backend.cpu.codegen.epilogue import SIDE_BY_SIDE, peel_bias
from neurun.backend.cpu.codegen.gemm.amx import AmxMicrokernel
from neurun.backend.cpu.codegen.gemm.lanes import LaneMicrokernel, RowPairMicrokernel
from neurun.backend.cpu.codegen.gemm.masking import row_mask
from neurun.backend.cpu.codegen.gemm.microkernel import Blocking, Microkernel
from neurun.backend.cpu.codegen.gemm.paired import PairedMicrokernel
from neurun.backend.cpu.codegen.gemm.prefetch import Prefetcher
from neurun.backend.cpu.codegen.gemm.quantized import (
    Int4Microkernel,
    OffsetLaneMicrokernel,
    OffsetMicrokernel,
)
from neurun.backend.cpu.codegen.gemm.tiles import GemmProblem, RegisterTile, choose_tile
from neurun.backend.cpu.codegen.gemm.weights import (
    column_offsets,
    packed_scales,
    packed_weights,
    zero_point_correction,
)
from neurun.backend.cpu.codegen.kernel import ByteSpan, CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid
from neurun.backend.cpu.llvm.values import Index
from neurun.backend.cpu.primitives import Gemm
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import I8, Tensor
from neurun.ir.view import View, ceil_div

MASKED_OCCUPANCY = 0.6
MAX_NIBBLE_K = 1 << 15  # Sums of 4-bit weights are formed 16 times too large.


def problem_of(gemm: Gemm, target: Target) -> GemmProblem:
    *outer, rows, columns = gemm.shape
    source, dot = gemm.source, DOTS[gemm.dot]
    paired, packed = gemm.row_terms is not None, gemm.weights.tensor.data is not None
    has_room = target.is_aarch64 and not (dot.mixes_lanes or gemm.scales)
    interleaves = has_room and any(expr.op.elementary for expr in gemm.expressions())
    is_native = dot.source is not None or source.dtype.kind == "f"
    by_lane = target.multiplies_by_lane and source.strides[-1] == 1 and is_native
    return GemmProblem(
        math.prod(outer),
        rows,
        columns,
        math.prod(gemm.k_shape[:-1]),
        gemm.k_shape[-1],
        target.vector_bytes // gemm.dtype.itemsize,
        dot.group,
        can_split_k=packed and source.strides[-1] == 1 and not (paired or gemm.scales),
        aliased=source.strides[len(outer)] * source.dtype.itemsize % target.caches.l1_way_bytes == 0,
        paired=paired,
        masked=row_mask(gemm) is not None,
        spare_registers=_spare_registers(gemm, target),
        sums_per_vector=1 + (gemm.scales is not None),
        # Its last tile of rows overlaps the one before, which would change a variable twice.
        suits_matrix_unit=packed and not gemm.scales and set(gemm.writes()).isdisjoint(gemm.reads()),
        by_lane=by_lane,
        epilogue_columns=SIDE_BY_SIDE if interleaves else 1,
        can_pair_rows=packed and by_lane and gemm.dot == "sdot" and "i8mm" in target.features,
        mixes_lanes=dot.mixes_lanes,
    )


def _spare_registers(gemm: Gemm, target: Target) -> int:
    """For products on their way to a sum, converted operands and scales."""
    dot = DOTS[gemm.dot]
    if not target.multiplies_by_lane:
        return (not target.has_fma or gemm.dtype.kind != "f") + 3 * (gemm.scales is not None)
    converts = gemm.weights.dtype != gemm.dtype if dot.source is None else gemm.source.dtype != dot.source
    return 2 * converts


def _unpacks_freely(gemm: Gemm, target: Target) -> bool:
    """In idle units, and in the registers of the scales. So prompts read the same 4-bit weights as tokens."""
    return gemm.scales is not None and gemm.dot == "vnni" and target.has_masks


def _takes_nibbles(gemm: Gemm, target: Target) -> bool:
    weights, dot = gemm.weights.tensor, DOTS[gemm.dot]
    pays = _unpacks_freely(gemm, target) or math.prod(gemm.shape[:-1]) <= target.transfers.few_rows
    if weights.data is None or weights.dtype != I8 or not pays:
        return False
    iteration = dot.group * (target.lanes if dot.mixes_lanes else 1)
    fits = gemm.k_shape[-1] % (2 * iteration) == 0 and math.prod(gemm.k_shape) <= MAX_NIBBLE_K
    if not fits or dot.weights not in (None, I8):
        return False
    return all(part.min() >= -8 and part.max() < 8 for part in (weights.value.flat[:256], weights.value))


def choose_microkernel(
    gemm: Gemm, target: Target, has_offsets: bool
) -> tuple[type[Microkernel], RegisterTile]:
    problem = problem_of(gemm, target)
    kind: type[Microkernel] | None = PairedMicrokernel if gemm.row_terms else None
    if not gemm.row_terms and (has_offsets or _takes_nibbles(gemm, target)):
        by_lane = has_offsets and problem.by_lane
        kind = OffsetLaneMicrokernel if by_lane else OffsetMicrokernel if has_offsets else Int4Microkernel
        unpacking = 0 if kind is Int4Microkernel and _unpacks_freely(gemm, target) else 7
        problem = problem._replace(
            can_split_k=False,
            suits_matrix_unit=False,
            can_pair_rows=False,
            by_lane=by_lane,
            sums_rows=has_offsets,
            spare_registers=problem.spare_registers + (1 if by_lane else unpacking),
        )
    is_shared = target.any_shape and gemm.weights.tensor.data is not None
    tile = choose_tile(
        problem, target, choose_tile(problem.for_packing(target), target) if is_shared else None
    )
    if tile.on_matrix_unit or tile.in_row_pairs:
        return AmxMicrokernel if tile.on_matrix_unit else RowPairMicrokernel, tile
    by_lane = problem.by_lane and (tile.split_k == 1 or problem.mixes_lanes)
    return kind or (LaneMicrokernel if by_lane else Microkernel), tile


class GemmKernel(CpuKernel[Gemm]):
    prefetches = True

    def __init__(self, gemm: Gemm, target: Target) -> None:
        self.target = target
        dot, rank, offsets = DOTS[gemm.dot], len(gemm.shape), column_offsets(gemm)
        packed, lanes = gemm.weights.tensor.data is not None, target.vector_bytes // gemm.dtype.itemsize
        self._microkernel, tile = choose_microkernel(gemm, target, offsets is not None)
        dot = dot._replace(source=gemm.source.dtype) if tile.on_matrix_unit else dot
        self._blocking = Blocking(dot, gemm.k_shape, lanes, tile.split_k, packed)
        super().__init__(self._packed(gemm, tile.columns, offsets) if packed else gemm, target)
        self.name, self.flops = self._microkernel.name, gemm.flops
        # Outer axes that choose among constant weights count as columns, so that each weight is read once.
        reused = packed and self.likelihood == 1
        batch = {axis: 1 for axis in range(rank - 2) if reused and gemm.weights.strides[axis]}
        outer = {axis: 1 for axis in range(rank - 2) if axis not in batch}
        self.rows = WorkGrid(
            gemm.shape, outer | {rank - 2: tile.rows}, [rank - 2] if tile.on_matrix_unit else []
        )
        self.columns = WorkGrid(gemm.shape, batch | {rank - 1: tile.columns})
        self.cycles += tile.cycles
        self.occupancy = 1.0 if row_mask(self.primitive) is None else MASKED_OCCUPANCY
        iterations = self.rows.count * self.columns.count * self._blocking.k_iterations
        self.prefetch_slots = iterations // self._microkernel.body_length(self._blocking, gemm, target)
        self.columns_read_apart = any(gemm.source.strides[axis] for axis in batch)
        self.shared_bytes = self.primitive.weights.tensor.nbytes if packed else 0

    def _variant(self) -> tuple:
        return self._blocking, *self.rows.box, *self.columns.box

    def _packed(self, gemm: Gemm, panel: int, offsets: np.ndarray | None) -> Gemm:
        blocking, correction = self._blocking, zero_point_correction(gemm, self._blocking)
        weights = packed_weights(gemm, blocking, panel, self._microkernel is Int4Microkernel, offsets)
        scales = gemm.scales and packed_scales(gemm.scales, blocking, panel, self.target)
        gemm = replace(gemm, weights=weights, scales=scales, source_zero=0)  # The correction holds it.
        if offsets is not None:
            terms = View.of(Tensor.constant(offsets), (*weights.shape[:-1], 1, gemm.shape[-1]))
            gemm = replace(gemm, column_terms=terms.broadcast_to(gemm.shape))
        return gemm if self._microkernel is PairedMicrokernel else peel_bias(gemm, correction)

    def plan_prefetching(self, row_units: int, ahead: bool, threads: int) -> None:
        super().plan_prefetching(row_units, ahead, threads)
        if self.shared_bytes >= self.target.transfers.prefetched_weight_bytes:
            self._blocking = self._blocking._replace(tiles=row_units)
            self.fetches_next = threads > 2 and row_units > 1  # Two have few panels at their shares' ends.

    def weights_of(self, columns: tuple[int, int]) -> ByteSpan | None:
        if not self.shared_bytes:
            return None
        panels, width, across = self.columns.counts[-1], self.columns.box[-1], self._blocking.across
        padded = ceil_div(self.primitive.shape[-1], across) * across
        column_bytes = self.shared_bytes * panels // (self.columns.count * padded)
        start, end = ((unit // panels * padded + unit % panels * width) * column_bytes for unit in columns)
        return ByteSpan(self.primitive.weights.tensor, start, end - start)

    def emit(self, frame: Frame) -> None:
        with self._microkernel.prepared(frame.f, self.rows.box[-2], self._blocking):
            self._emit_tiles(frame)

    def _row_units(self, frame: Frame) -> Iterator[Index]:
        return frame.row_units()

    def _emit_tiles(self, frame: Frame) -> None:
        f, last = frame.f, len(self.primitive.shape) - 1
        mask = row_mask(self.primitive)
        prefetcher = Prefetcher(self, self._blocking, frame, mask)
        for column_unit in frame.column_units():
            corner = self.columns.origin(column_unit)
            for width in self.columns.sizes(f, last, corner[last]):
                for row_unit in self._row_units(frame):
                    origin = [a + b for a, b in zip(corner, self.rows.origin(row_unit), strict=True)]
                    for height in self.rows.sizes(f, last - 1, origin[last - 1]):
                        for _ in mask.unless_discarded(frame, origin, height, width) if mask else [None]:
                            tile = self._microkernel(self, self._blocking, frame, origin, height, width)
                            tile.emit(prefetcher.of_tile(tile, row_unit, column_unit))
