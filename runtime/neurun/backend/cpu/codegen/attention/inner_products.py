"""A GEMM of few rows whose weights lie along K, as a cache of keys does. Its vectors run along K too."""

from __future__ import annotations

from neurun.backend.cpu.codegen.dots import DOTS
from neurun.backend.cpu.codegen.gemm.microkernel import Blocking, Microkernel, Prefetch
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid, even_step, power_of_two
from neurun.backend.cpu.llvm.values import Index, Value
from neurun.backend.cpu.primitives import Gemm
from neurun.backend.cpu.target import Target


class InnerProductMicrokernel(Microkernel):
    """Split-K over all the lanes, on weights that are read where they lie."""

    def add_extent(self, sums: list[Value], taps: list[Index], prefetch: Prefetch) -> None:
        lanes, (length,) = self.blocking.lanes, self.blocking.k_shape
        for start in self.f.loop(length - length % lanes, step=lanes, carry=sums):
            self._add_vector(sums, start, lanes)
        if rest := length % lanes:
            self._add_vector(sums, length - rest, rest)

    def _add_vector(self, sums: list[Value], start: Index, active: int) -> None:
        lanes, spacing = self.blocking.lanes, self.gemm.weights.strides[1]
        columns = [self.weights.at(start).at(column * spacing) for column in range(self.width)]
        pointers = [*columns, *self.rows(self.source.at(start))]
        vectors = [pointer.load(lanes, active) for pointer in pointers]
        if active < lanes:
            vectors = [self.f.first_lanes(active, lanes).choose(each, 0) for each in vectors]
        for row, values in enumerate(vectors[self.width :]):
            self.multiply_row(sums, row, values, vectors[: self.width], 0)


class InnerProductKernel(CpuKernel[Gemm]):
    def __init__(self, gemm: Gemm, target: Target) -> None:
        super().__init__(gemm, target)
        height = even_step(gemm.shape[0], target.transfers.few_rows)
        width = power_of_two(target.registers // (height + 1) + 1) // 2
        self.rows, self.columns = WorkGrid(gemm.shape, {0: height}), WorkGrid(gemm.shape, {1: width})

    def emit(self, frame: Frame) -> None:
        lanes = self.target.lanes
        blocking = Blocking(DOTS["plain"], self.primitive.k_shape, lanes, split_k=lanes, packed=False)
        for column_unit in frame.column_units():
            column = self.columns.origin(column_unit)[1]
            for width in self.columns.sizes(frame.f, 1, column):
                for row_unit in frame.row_units():
                    row = self.rows.origin(row_unit)[0]
                    for height in self.rows.sizes(frame.f, 0, row):
                        tile = InnerProductMicrokernel(self, blocking, frame, [row, column], height, width)
                        tile.emit(lambda iteration: None)
