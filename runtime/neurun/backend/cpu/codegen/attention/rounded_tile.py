"""A tile of queries whose products are formed in int16, where reduced precision is allowed."""

from __future__ import annotations

from dataclasses import replace

from neurun.backend.cpu.codegen.attention.pairs import row_halves
from neurun.backend.cpu.codegen.attention.query_tile import QueryTile
from neurun.backend.cpu.codegen.gemm.kernel import GemmKernel
from neurun.backend.cpu.codegen.reductions import ReductionKernel
from neurun.backend.cpu.llvm.values import Index
from neurun.backend.cpu.primitives import LEAST_ROUNDED_UNIT, ROUNDED_LENGTH
from neurun.ir.expr import accumulator, fma, load, maximum, round_even, sqrt
from neurun.ir.primitives import Reduction, Store, store
from neurun.ir.tensor import F32, I16, I32
from neurun.ir.view import View


def round_rows(rows: View, words: View, units: View) -> Reduction:
    """Each row gets a unit of its own. A word takes an int16 from each half of the row."""
    first, second = map(load, row_halves(rows))
    unit = sqrt(fma(first, first, second * second).reduce("add")) * (1 / ROUNDED_LENGTH)
    inverse = 1 / maximum(unit, LEAST_ROUNDED_UNIT)
    low, high = (round_even(each * inverse).cast(I32) for each in (first, second))
    stores = store(words, low & 0xFFFF | high << 16) + store(units, unit)
    return Reduction(words.shape, stores, (len(words.shape) - 1,))


class RoundedTile(QueryTile):
    suits_few_queries = False

    def begin(self) -> None:
        super().begin()
        self._words, self._units = self._rounded("query", self._queries)

    def _rounded(self, name: str, rows: View) -> tuple[View, View]:
        words = self._stack.matrix(f"{name} words", self._count, rows.shape[1] // 2, True, I32)
        units = self._matrix(f"{name} units", 1)
        self._stack.run(ReductionKernel(round_rows(rows, words, units), self._target))
        return words, units

    def _score(self, scores: View, keys: View, start: Index) -> None:
        stores = self._scored(scores, start, accumulator(I32).cast(F32) * load(self._units))
        self._multiply_words(self._words, keys, stores)

    def _mix(self, powers: View, values: View, start: Index) -> None:
        attention, length = self._attention, values.shape[0]
        if not (attention.scaled_values and attention.value_units) or length < attention.key_block:
            super()._mix(powers, values, start)
            return
        words, units = self._rounded("power", powers)
        channels, channel_units = (
            self._by_channel(each, start) for each in (attention.scaled_values, attention.value_units)
        )
        scale = load(channel_units.transpose((1, 0))) * load(units)
        self._multiply_words(words, channels, self._mixed(accumulator(I32).cast(F32) * scale))

    def _multiply_words(self, by_query: View, rows: View, stores: tuple[Store, ...]) -> None:
        """A K iteration takes a word of each, and the weights' stride along K counts iterations."""
        gemm, pointers = self._product(by_query, rows.transpose((1, 0)), stores), self._stack.pointers
        (height, pitch), (words, _) = rows.axes
        source = [(height, 2 * pitch), (self._count, 0), (2 * words, 1)]
        weights = [(height, 0), (self._count, 2), (2 * words, 2 * by_query.strides[1])]
        operands: dict = {
            "source": self._stack.view(pointers[rows.tensor].of(I16), source),
            "weights": self._stack.view(pointers[by_query.tensor].of(I16), weights),
        }
        self._stack.run(GemmKernel(replace(gemm, dtype=I32, dot="int16", **operands), self._target))
