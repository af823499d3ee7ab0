"""a0*b0 + a1*b1 is (a0 + b1)(a1 + b0), less terms that the sums start without: see `passes.pairing`."""

from __future__ import annotations

from functools import partial, reduce

from neurun.backend.cpu.codegen.gemm.microkernel import Microkernel, Prefetch
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.ir.tensor import F32


class PairedMicrokernel(Microkernel):
    """A loop body takes two K iterations: neighbouring floats, or words from each half of K.

    Weights that are not packed pair the halves of K.
    """

    name = "paired product"
    iterations_per_body = 2
    _trusted = True

    def _is_paired(self, place: int) -> bool:
        """Two sums in three take pairs, which loads the adders and the multipliers alike."""
        return self._trusted and place % 3 != 0

    def initial(self) -> list[Value]:
        by_row, by_column, sums = self.gemm.row_terms, self.gemm.column_terms, super().initial()
        assert by_row and by_column
        for place in filter(self._is_paired, range(len(sums))):
            row, vector = divmod(place, self.vectors)
            sums[place] = self.by_column(by_column, 0, vector) - self.point(row, 0).load(by_row)
        return sums

    def add_extent(self, sums: list[Value], taps: list[Index], prefetch: Prefetch) -> None:
        """A row that pairs would round too much has NaN for its term, and its tile takes the plain sum."""
        gemm = self.gemm
        if gemm.dtype != F32 or gemm.transformed or not gemm.row_terms:
            return super().add_extent(sums, taps, prefetch)
        terms = reduce(Value.__add__, (self.point(row, 0).load(gemm.row_terms) for row in range(self.height)))
        for trusted in self.f.branches(terms.equals(terms), sums):
            self._trusted = trusted
            sums[:] = sums if trusted else [self.zeros] * len(sums)
            super().add_extent(sums, taps, prefetch)

    @property
    def source_per_body(self) -> int:
        return 2 if self.blocking.packed else 1  # 2 floats, or a word's int16.

    @property
    def weights_per_body(self) -> int:
        return super().weights_per_body if self.blocking.packed else self.weights_per_iteration

    def body(self, sums: list[Value], source: Pointer, weights: Pointer) -> None:
        half, packed = self.blocking.k_shape[-1] // 2, self.blocking.packed
        if not packed:  # An address of its own, or LLVM would give each row and half a register.
            source = source.at(self.f.constant(0))
        partners = source.at(1 if packed and self.gemm.dtype == F32 else half)
        added = partial(self.blocking.dot.apply, self.frame.target)
        places = (0, 1 if packed else half)
        first, second = (self.weight_vectors(weights.at(n * self.weights_per_iteration)) for n in places)
        for row, pointers in enumerate(zip(self.rows(source), self.rows(partners), strict=True)):
            a0, a1 = map(self.broadcast, pointers)
            for place, (b0, b1) in enumerate(zip(first, second, strict=True), row * self.vectors):
                if self._is_paired(place):
                    sums[place] = added(sums[place], a0 + b1, a1 + b0)
                else:
                    sums[place] = added(added(sums[place], a0, b0), a1, b1)
