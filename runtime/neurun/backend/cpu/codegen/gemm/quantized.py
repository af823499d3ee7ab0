"""Microkernels for weights that are not plain signed bytes."""

from __future__ import annotations

from neurun.backend.cpu.codegen.gemm.lanes import LaneMicrokernel
from neurun.backend.cpu.codegen.gemm.microkernel import Microkernel
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.ir.tensor import F32, I8, I16, I32


class OffsetMicrokernel(Microkernel):
    """Each column's weights lack an offset, so each row is summed too. Those sums follow the tile's."""

    def initial(self) -> list[Value]:
        return super().initial() + [self.zeros] * self.height

    def multiply_row(
        self, sums: list[Value], row: int, values: Value, vectors: list[Value], repeated: int
    ) -> None:
        super().multiply_row(sums, row, values, vectors, repeated)
        size, extent, place = self.blocking.k_per_iteration, self.blocking.k_shape[-1], row - self.height
        ones = self.f.vector([repeated <= lane % size < extent for lane in range(self.length)], I8)
        sums[place] = self.blocking.dot.apply(self.frame.target, sums[place], values, ones)

    def finished(self, sums: list[Value]) -> list[list[Value]]:
        assert self.gemm.column_terms
        rows = zip(super().finished(sums), sums[-self.height :], strict=True)
        offsets = [self.by_column(self.gemm.column_terms, 0, vector) for vector in range(self.vectors)]
        return [[a + total * b for a, b in zip(row, offsets, strict=True)] for row, total in rows]


class OffsetLaneMicrokernel(OffsetMicrokernel, LaneMicrokernel):
    """One instruction sums a row's whole vector, so each lane has only a part of the row's sum."""

    def multiply_rows(
        self, sums: list[Value], rows: list[Value], weights: Pointer, iterations: int, repeated: int = 0
    ) -> None:
        count = min(iterations * self.blocking.k_per_iteration, self.blocking.k_shape[-1])
        ones = self.f.vector([repeated <= n < count for n in range(self.length)], I8)
        for place, row in enumerate(rows, -self.height):
            sums[place] = self.blocking.dot.apply(self.frame.target, sums[place], row, ones)
        super().multiply_rows(sums, rows, weights, iterations, repeated)

    def finished(self, sums: list[Value]) -> list[list[Value]]:
        totals = sums[-self.height :]
        for order in ((1, 0, 3, 2), (2, 3, 0, 1)):
            totals = [total + total.pick(order) for total in totals]
        return super().finished(sums[: -self.height] + totals)


class Int4Microkernel(Microkernel):
    """Each byte holds the 4-bit weights of two K iterations."""

    name = "4-bit product"
    iterations_per_body = iterations_per_vector = 2

    @property
    def _in_upper_halves(self) -> bool:
        """Bytes have no cheap arithmetic shift, so their weights stay 16 times too large."""
        return self.blocking.dot.group > 1 and not self.blocking.dot.mixes_lanes

    @property
    def starts_from_bias(self) -> bool:
        return super().starts_from_bias and not self._in_upper_halves

    def finished_row(self, row: Index, vectors: list[Value]) -> list[Value]:
        if self._in_upper_halves:
            vectors = [each * (1 / 16) if self.gemm.scales else each >> 4 for each in vectors]
        return super().finished_row(row, vectors)

    def _unpacked(self, both: Value) -> tuple[Value, ...]:
        if self._in_upper_halves:
            shifts_bytes = not self.frame.target.is_x86
            return both << 4 if shifts_bytes else (both.bitcast(I16) << 4).bitcast(I8) & -16, both & -16
        if self.blocking.dot.mixes_lanes:  # Products 16 times too large would not fit int16.
            return both << 4 >> 4, both >> 4
        words = both.cast(I32)
        if self.frame.target.has_masks and self.gemm.dtype == F32:
            permute, table = "llvm.x86.avx512.permvar.sf.512", self.f.vector([*range(8), *range(-8, 0)], F32)
            return tuple(self.f.call(permute, F32, 16, table, each) for each in (words, words >> 4))
        return words << 28 >> 28, words >> 4

    def body(self, sums: list[Value], source: Pointer, weights: Pointer) -> None:
        for half, vectors in enumerate(zip(*map(self._unpacked, self.weight_vectors(weights)), strict=True)):
            self.multiply(sums, source.at(half * self.source_per_body // 2), list(vectors))
