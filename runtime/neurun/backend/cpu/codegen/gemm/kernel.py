"""Matrix products: the choice of tile, the packing of constant weights, and the loops over tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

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
from neurun.ir.view import View, ceil_div
from neurun.plan.weights import Derived, remembered

FEW_ROWS = 4  # Up to here, reading the weights costs more than widening them each time.
MIN_PREFETCHED_WEIGHTS = 16 << 10  # Bytes.
MAX_NIBBLE_DEPTH = 1 << 15  # Sums of 4-bit weights are formed 16 times too large.
PACKED_AT_ONCE = 1 << 20  # Weights.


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


def _column_sums(product: Gemm) -> np.ndarray:
    """Over K, for each column of each distinct matrix."""
    sums = product.matrix().sum(-1, np.int64).reshape(-1, product.shape[-1], math.prod(product.k_shape[:-1]))
    return (sums * product.scales.array().T if product.scales else sums).sum(-1)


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
    values = weights.tensor.value
    return all(part.min() >= -8 and part.max() < 8 for part in (values.flat[:256], values))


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
        packing = choose_tile(problem.for_packing(target), target) if packed and target.any_shape else None
        tile = choose_tile(problem, target, packing)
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
        blocking, view = self._blocking, product.distinct_weights
        batch, columns = view.shape[: len(product.shape) - 2], product.shape[-1]
        k_outer, k_extent = math.prod(product.k_shape[:-1]), product.k_shape[-1]
        correction = np.zeros(columns, np.int64)
        is_float = product.source.dtype.kind == "f"
        if not is_float and (zero := flipped_zero(blocking.dot, product.source.dtype, product.source_zero)):
            sums = remembered(product.recipe("sums", product.scales), partial(_column_sums, product))
            correction = -zero * sums.reshape(*batch, 1, columns)
        if offsets is not None:
            terms = View.of(Tensor.constant(offsets), (*batch, 1, columns))
            product = replace(product, column_terms=terms.broadcast_to(product.shape))
        if product.scales:
            scales = product.scales.array().T[None, :, :, None]
            with np.errstate(over="ignore"):
                halves = self.target.has_fma and np.array_equal(scales.astype(F16), scales)
            table = pack(scales, panel, blocking.across, 1, F16 if halves else scales.dtype)
            product = replace(product, scales=View.of(Tensor.constant(table)))
        nibbles, dtype = self._writer is Int4Microkernel, blocking.dot.weights or view.dtype
        across, unit = blocking.across, blocking.k_per_iteration
        elements = (
            ceil_div(columns, across) * across * k_outer * ceil_div(k_extent, unit) * unit // (1 + nibbles)
        )

        def parts() -> Iterator[np.ndarray]:
            """A large matrix is packed some panels at a time."""
            step = (
                panel * ceil_div(PACKED_AT_ONCE, panel * k_outer * k_extent)
                if math.prod(batch) == 1
                else columns
            )
            for first in range(0, columns, step):
                at = (*[slice(None)] * len(batch), slice(first, first + step))
                matrix = view.array()[at]
                matrix = matrix if offsets is None else matrix - offsets[at].astype(matrix.dtype)
                matrix = matrix.reshape(math.prod(batch), -1, k_outer, k_extent)
                yield pack(to_nibbles(matrix, unit) if nibbles else matrix, panel, across, unit, dtype)

        recipe = product.recipe("packed", panel, across, unit, dtype, nibbles, offsets)
        packed = Derived((math.prod(batch), elements), dtype, recipe, parts)
        product = replace(product, weights=View.of(packed, (*batch, elements)))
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
