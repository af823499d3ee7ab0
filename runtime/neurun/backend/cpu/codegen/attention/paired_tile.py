"""A tile of queries that takes paired products."""

from __future__ import annotations

from dataclasses import replace

from neurun.backend.cpu.codegen.attention.pairs import PairedRows, measure_powers, pair_powers, pair_vectors
from neurun.backend.cpu.codegen.attention.query_tile import QueryTile
from neurun.backend.cpu.codegen.gemm.kernel import GemmKernel
from neurun.backend.cpu.codegen.maps import MapKernel
from neurun.backend.cpu.codegen.reductions import ReductionKernel
from neurun.backend.cpu.llvm.values import Index
from neurun.backend.cpu.primitives import Gemm
from neurun.ir.expr import accumulator, load
from neurun.ir.primitives import Reduction, assign, store
from neurun.ir.tensor import F32
from neurun.ir.view import View


class PairedTile(QueryTile):
    def begin(self) -> None:
        super().begin()
        self._paired = self._in_place("query", self._queries)
        self._reduce(pair_vectors(self._queries, self._paired, -1))
        self._refusal = self._any_nan("query", self._paired.terms)

    def _reduce(self, reduction: Reduction) -> None:
        self._stack.run(ReductionKernel(reduction, self._target))

    def _in_place(self, name: str, rows: View) -> PairedRows:
        return PairedRows(rows, self._matrix(f"{name} units", 1), self._matrix(f"{name} terms", 1))

    def _any_nan(self, name: str, column: View) -> View:
        """One number: NaN if the column has any, or else zero."""
        found = self._stack.matrix(f"{name} refusal", 1, 1, False)
        self._reduce(Reduction(column.shape, store(found, load(column).reduce("add") * 0), (0,)))
        return found

    def _score(self, scores: View, keys: View, start: Index) -> None:
        attention, length = self._attention, keys.shape[0]
        assert attention.key_terms
        stores = self._scored(scores, start, accumulator(F32) * load(self._paired.units))
        if length < attention.key_block // 2:  # Not worth the code.
            self._multiply(self._queries, keys.transpose((1, 0)), stores)
            return
        # The microkernel looks for NaN only among the keys' terms.
        terms = self._stack.matrix("key terms", length, 1, True)
        refused = load(self._by_key(attention.key_terms, start, length)) + load(self._refusal)
        self._stack.run(MapKernel(assign(terms, refused), self._target))
        self._multiply_pairs(
            self._product(self._queries, keys.transpose((1, 0)), stores), terms, self._paired
        )

    def _mix(self, powers: View, values: View, start: Index) -> None:
        attention, length = self._attention, values.shape[0]
        if not attention.value_floors or length < attention.key_block:
            super()._mix(powers, values, start)
            return
        paired = self._in_place("power", powers)
        floors = self._by_key(attention.value_floors, start, length).transpose((1, 0))
        self._reduce(measure_powers(powers, floors, paired.units))
        refusal = self._stack.pointers[self._any_nan("power", paired.units).tensor].load()
        for trusted in self._frame.f.branches(refusal.equals(0), []):
            if trusted:
                self._mix_pairs(paired, start)
            else:
                super()._mix(powers, values, start)

    def _mix_pairs(self, powers: PairedRows, start: Index) -> None:
        attention = self._attention
        assert attention.scaled_values and attention.value_units and attention.value_terms and attention.signs
        signs = self._by_key(attention.signs, 0, attention.key_block // 2)
        self._reduce(pair_powers(signs.transpose((1, 0)), powers))
        values, units, terms = (
            self._by_channel(each, start)
            for each in (attention.scaled_values, attention.value_units, attention.value_terms)
        )
        stores = self._mixed(accumulator(F32) * (load(units.transpose((1, 0))) * load(powers.units)))
        gemm = self._product(powers.copy, values.transpose((1, 0)), stores)
        self._multiply_pairs(replace(gemm, transformed=True), terms, powers)

    def _multiply_pairs(self, gemm: Gemm, row_terms: View, columns: PairedRows) -> None:
        terms = (row_terms, columns.terms.transpose((1, 0)))
        by_row, by_column = (each.broadcast_to(gemm.shape) for each in terms)
        self._stack.run(GemmKernel(replace(gemm, row_terms=by_row, column_terms=by_column), self._target))
