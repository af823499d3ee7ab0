"""Matrix products: the choice of tile, the packing of constant weights, and the loops over tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.dots import DOTS, flipped_zero
from neurun.backend.cpu.codegen.epilogue import peel_bias
from neurun.backend.cpu.codegen.gemm.amx import AmxMicrokernel
from neurun.backend.cpu.codegen.gemm.microkernel import Blocking, Microkernel
from neurun.backend.cpu.codegen.gemm.packing import pack, to_nibbles
from neurun.backend.cpu.codegen.gemm.paired import PairedMicrokernel
from neurun.backend.cpu.codegen.gemm.prefetch import Prefetcher
from neurun.backend.cpu.codegen.gemm.quantized import Int4Microkernel, OffsetMicrokernel
from neurun.backend.cpu.codegen.gemm.tiles import GemmProblem, choose_tile
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid
from neurun.backend.cpu.llvm.values import Index
from neurun.backend.cpu.primitives import Gemm
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import F16, I8, I32, Tensor
from neurun.ir.view import View

FEW_ROWS = 4  # Up to here, reading the weights costs more than widening them each time.
MIN_PREFETCHED_WEIGHTS = 16 << 10  # Bytes.
MAX_NIBBLE_DEPTH = 1 << 15  # Sums of 4-bit weights are formed 16 times too large.


def problem_of(product: Gemm, target: Target) -> GemmProblem:
    *outer, rows, columns = product.shape
    source, dot = product.source, DOTS[product.dot]
    paired = product.row_terms is not None
    return GemmProblem(
        math.prod(outer),
        rows,
        columns,
        math.prod(product.k_shape[:-1]),
        product.k_shape[-1],
        target.vector_bytes // product.dtype.itemsize,
        dot.group,
        can_split_k=product.weights.tensor.data is not None
        and source.strides[-1] == 1
        and not (paired or product.scales),
        aliased=source.strides[len(outer)] * source.dtype.itemsize % target.caches.l1_way_bytes == 0,
        paired=paired,
        spare_registers=(not target.has_fma or product.dtype.kind != "f") + 3 * (product.scales is not None),
        sums_per_vector=1 + (product.scales is not None),
        # Its last tile of rows overlaps the one before, which would change a variable twice.
        suits_matrix_unit=not product.scales and set(product.writes()).isdisjoint(product.reads()),
    )


def needs_offsets(product: Gemm) -> bool:
    """Whether its weights had a zero point, and so may not fit the signed bytes that they meet."""
    return DOTS[product.dot].weights == I8 != product.weights.dtype


def byte_offsets(matrix: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """What to take from the weights along these axes so that they fit a signed byte."""
    low, high = (extreme(axes, keepdims=True).astype(I32) for extreme in (matrix.min, matrix.max))
    return np.maximum(high - 127, 0) + np.minimum(low + 128, 0)


def _column_offsets(product: Gemm) -> np.ndarray | None:
    if not needs_offsets(product):
        return None
    offsets = byte_offsets(product.matrix(), tuple(range(-len(product.k_shape), 0)))
    return offsets if offsets.any() else None


def _takes_nibbles(product: Gemm) -> bool:
    weights, few = product.weights, math.prod(product.shape[:-1]) <= FEW_ROWS
    if (
        not few
        or weights.tensor.data is None
        or weights.dtype != I8
        or DOTS[product.dot].weights not in (None, I8)
    ):
        return False
    if product.k_shape[-1] % (2 * DOTS[product.dot].group) or math.prod(product.k_shape) > MAX_NIBBLE_DEPTH:
        return False
    return weights.tensor.data.min() >= -8 and weights.tensor.data.max() < 8


class GemmKernel(CpuKernel[Gemm]):
    prefetches = True

    def __init__(self, product: Gemm, target: Target) -> None:
        self.target = target
        dot, rank, flops = DOTS[product.dot], len(product.shape), product.flops
        packed, offsets, problem = (
            product.weights.tensor.data is not None,
            _column_offsets(product),
            problem_of(product, target),
        )
        self._writer = (
            PairedMicrokernel
            if product.row_terms
            else Int4Microkernel
            if _takes_nibbles(product)
            else Microkernel
        )
        if offsets is not None:
            self._writer = OffsetMicrokernel
        if self._writer in (OffsetMicrokernel, Int4Microkernel):
            problem = problem._replace(
                can_split_k=False, suits_matrix_unit=False, spare_registers=problem.spare_registers + 7
            )
        tile = choose_tile(problem, target)
        if tile.on_matrix_unit:
            self._writer, dot = AmxMicrokernel, dot._replace(source=product.source.dtype)
        self._blocking = Blocking(dot, product.k_shape, problem.lanes, tile.split_k, packed)
        # Outer axes that choose among constant weights count as columns, so that each weight is read once.
        reused = packed and self.likelihood == 1
        batch = [axis for axis in range(rank - 2) if reused and product.weights.strides[axis]]
        outer = [axis for axis in range(rank - 2) if axis not in batch]
        super().__init__(
            self._with_packed_weights(product, tile.columns, offsets) if packed else product, target
        )
        self.name, self.flops = self._writer.name, flops
        self.rows = WorkGrid(
            product.shape,
            dict.fromkeys(outer, 1) | {rank - 2: tile.rows},
            [rank - 2] if tile.on_matrix_unit else [],
        )
        self.columns = WorkGrid(product.shape, dict.fromkeys(batch, 1) | {rank - 1: tile.columns})
        self.cycles += tile.cycles
        iterations = self.rows.count * self.columns.count * self._blocking.k_iterations
        self.prefetch_slots = iterations // self._writer.iterations_per_body
        self.columns_read_apart = any(product.source.strides[axis] for axis in batch)
        self.shared_bytes = self.primitive.weights.tensor.nbytes if packed else 0

    def _variant(self) -> tuple:
        return self._blocking, *self.rows.box, *self.columns.box

    def _with_packed_weights(self, product: Gemm, panel: int, offsets: np.ndarray | None) -> Gemm:
        blocking, matrix, rank = self._blocking, product.matrix(), len(product.shape)
        batch, columns = matrix.shape[: rank - 2], product.shape[-1]
        correction = np.zeros(columns, np.int64)
        if product.source.dtype.kind != "f":
            runs = matrix.sum(-1, np.int64).reshape(*batch, 1, columns, -1)
            sums = (runs * product.scales.array().T if product.scales else runs).sum(-1)
            correction = -flipped_zero(blocking.dot, product.source.dtype, product.source_zero) * sums
        if offsets is not None:
            matrix = matrix - offsets.astype(matrix.dtype)
            terms = View.of(Tensor.constant(offsets), (*batch, 1, columns))
            product = replace(product, column_terms=terms.broadcast_to(product.shape))
        if product.scales:
            scales = product.scales.array().T[None, :, :, None]
            with np.errstate(over="ignore"):
                halves = self.target.has_fma and np.array_equal(scales.astype(F16), scales)
            table = pack(scales, panel, blocking.across, 1, F16 if halves else scales.dtype)
            product = replace(product, scales=View.of(Tensor.constant(table)))
        matrix = matrix.reshape(-1, columns, math.prod(product.k_shape[:-1]), product.k_shape[-1])
        matrix = to_nibbles(matrix, blocking.k_per_iteration) if self._writer is Int4Microkernel else matrix
        packed = pack(
            matrix, panel, blocking.across, blocking.k_per_iteration, blocking.dot.weights or matrix.dtype
        )
        product = replace(product, weights=View.of(Tensor.constant(packed), (*batch, packed.shape[1])))
        return product if self._writer is PairedMicrokernel else peel_bias(product, correction)

    def plan_prefetching(self, row_units: int, ahead: bool) -> None:
        super().plan_prefetching(row_units, ahead)
        if self.shared_bytes >= MIN_PREFETCHED_WEIGHTS:
            self._blocking = self._blocking._replace(tiles=row_units)

    def emit(self, frame: Frame) -> None:
        with self._writer.prepared(frame.f, self.rows.box[-2], self._blocking):
            self._emit_tiles(frame)

    def _row_units(self, frame: Frame) -> Iterator[Index]:
        return frame.row_units()

    def _emit_tiles(self, frame: Frame) -> None:
        f, last = frame.f, len(self.primitive.shape) - 1
        prefetcher = Prefetcher(self, self._blocking, frame)
        for column_unit in frame.column_units():
            corner = self.columns.origin(column_unit)
            for width in self.columns.sizes(f, last, corner[last]):
                for row_unit in self._row_units(frame):
                    origin = [a + b for a, b in zip(corner, self.rows.origin(row_unit), strict=True)]
                    for height in self.rows.sizes(f, last - 1, origin[last - 1]):
                        tile = self._writer(self, self._blocking, frame, origin, height, width)
                        tile.emit(prefetcher.of_tile(tile, row_unit, column_unit))
