"""a0*b0 + a1*b1 is (a0 + b1)(a1 + b0), less terms of the row and the column: see `passes.pairing`."""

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

    def _row_term(self, row: int) -> Pointer:
        assert self.gemm.row_terms
        return self.point(row, 0).pointer(self.gemm.row_terms)

    def add_extent(self, sums: list[Value], taps: list[Index], prefetch: Prefetch) -> None:
        """A row that pairs would round too much has NaN for its term, and its tile takes the plain sum."""
        if self.gemm.dtype != F32 or self.gemm.transformed:
            return self._add_with_terms(sums, taps, prefetch)
        terms = reduce(Value.__add__, (self._row_term(row).load_again(1) for row in range(self.height)))
        for trusted in self.f.branches(terms.equals(terms), sums):
            self._trusted = trusted
            self._add_with_terms(sums, taps, prefetch)

    def _add_with_terms(self, sums: list[Value], taps: list[Index], prefetch: Prefetch) -> None:
        """The rows' come last, so that the loop need not wait for them."""
        assert self.gemm.column_terms
        places = list(filter(self._is_paired, range(len(sums))))
        for place in places:
            sums[place] = self.by_column(self.gemm.column_terms, 0, place % self.vectors)
        super().add_extent(sums, taps, prefetch)
        terms = [self._row_term(row).load() for row in range(self.height)]
        for place in places:
            sums[place] -= terms[place // self.vectors]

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
