"""A tile of queries whose scores are paired products."""

from __future__ import annotations

from dataclasses import replace

from neurun.backend.cpu.codegen.attention.pairs import paired_vector, partners
from neurun.backend.cpu.codegen.attention.query_tile import QueryTile
from neurun.backend.cpu.codegen.gemm.kernel import GemmKernel
from neurun.backend.cpu.codegen.maps import MapKernel
from neurun.backend.cpu.codegen.reductions import ReductionKernel
from neurun.backend.cpu.llvm.values import Index
from neurun.ir.expr import accumulator, load
from neurun.ir.primitives import Reduction, assign, store
from neurun.ir.tensor import F32
from neurun.ir.view import View


class PairedTile(QueryTile):
    def begin(self) -> None:
        super().begin()
        self._units, self._terms = (self._matrix(name, 1) for name in ("query units", "query terms"))
        vector = paired_vector(partners(self._queries), self._queries)
        stores = vector.stores + store(self._units, vector.unit) + store(self._terms, -vector.term)
        self._stack.run(ReductionKernel(Reduction(stores[0].view.shape, stores, (1,)), self._target))
        # Zero, or NaN if any query must take the plain sum. The microkernel looks only at the keys' terms.
        self._refusal = self._stack.matrix("refusal", 1, 1, False)
        stores = store(self._refusal, load(self._terms).reduce("add") * 0)
        self._stack.run(ReductionKernel(Reduction(self._terms.shape, stores, (0,)), self._target))

    def _score(self, scores: View, keys: View, start: Index) -> None:
        assert self._attention.key_terms
        stack, length = self._stack, keys.shape[0]
        key_terms = stack.matrix("key terms", length, 1, True)
        terms = load(self._by_key(self._attention.key_terms, start, length)) + load(self._refusal)
        stack.run(MapKernel(assign(key_terms, terms), self._target))
        stores = self._scored(scores, start, accumulator(F32) * load(self._units))
        gemm = self._product(self._queries, keys.transpose((1, 0)), stores)
        by_row, by_column = (
            each.broadcast_to(gemm.shape) for each in (key_terms, self._terms.transpose((1, 0)))
        )
        stack.run(GemmKernel(replace(gemm, row_terms=by_row, column_terms=by_column), self._target))
