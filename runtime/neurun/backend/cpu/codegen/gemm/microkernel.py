"""One tile of a matrix product: its sums stay in registers for the whole depth."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import NamedTuple

from neurun.backend.cpu.codegen.dots import Dot, with_signedness
from neurun.backend.cpu.codegen.epilogue import finish_tile
from neurun.backend.cpu.codegen.evaluation import VectorPoint, load_strided, locate
from neurun.backend.cpu.codegen.gemm.packing import last_step_start
from neurun.backend.cpu.codegen.gemm.prefetch import Prefetcher
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import nest
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.primitives import Gemm
from neurun.ir.tensor import BOOL, F32, I8, I16, I32, Shape
from neurun.ir.view import View, ceil_div

MAX_UNROLLED_PRODUCTS = 64


class Blocking(NamedTuple):
    dot: Dot
    depth: Shape
    lanes: int
    split_k: int
    packed: bool
    tiles: int = 0  # Row tiles in a typical call; 0 if the weights are not prefetched.

    @property
    def across(self) -> int:
        """Columns in a vector."""
        return self.lanes // self.split_k

    @property
    def unit(self) -> int:
        """Elements of the depth in a step."""
        return self.dot.group * self.split_k

    @property
    def steps(self) -> int:
        """In one run."""
        return ceil_div(self.depth[-1], self.unit)

    @property
    def all_steps(self) -> int:
        return math.prod(self.depth[:-1]) * self.steps


class Microkernel:
    name = "matrix product"
    steps_at_once = 1
    steps_in_a_vector = 1  # Of the packed weights.

    def __init__(
        self,
        kernel: CpuKernel[Gemm],
        blocking: Blocking,
        frame: Frame,
        origin: list[Index],
        height: int,
        width: int,
    ) -> None:
        self.kernel, self.blocking, self.frame, self.f = kernel, blocking, frame, frame.f
        self.product = product = kernel.primitive
        self.origin, self.height, self.width = origin, height, width
        self.vectors = ceil_div(width, blocking.across)
        self.length = blocking.lanes * blocking.dot.group  # Weights in a vector.
        self.steps = blocking.steps
        self.sums_rows = product.column_terms is not None and product.row_terms is None
        weights, rank = product.weights, len(origin)
        self.source = locate(frame.pointer(product.source), product.source.strides, origin)
        if blocking.packed:
            column = blocking.all_steps * blocking.unit // self.steps_in_a_vector
            self.weights = locate(frame.pointer(weights), (*weights.strides[: rank - 2], 0, column), origin)
            self.step_stride = self.vectors * self.length // self.steps_in_a_vector
        else:
            self.weights = locate(frame.pointer(weights), weights.strides, origin)
            self.step_stride = weights.strides[rank + len(blocking.depth) - 1]

    @staticmethod
    def prepared(f: Function, height: int, blocking: Blocking) -> AbstractContextManager[None]:
        """Stands around all of a kernel's tiles."""
        return nullcontext()

    def emit(self, prefetcher: Prefetcher, row_unit: Index, column_unit: Index) -> None:
        product, blocking = self.product, self.blocking
        prefetch = prefetcher.of_tile(
            row_unit, column_unit, self.weights, self.step_stride, self.steps_at_once
        )
        sums = [self.initial(row, vector) for row in range(self.height) for vector in range(self.vectors)]
        sums += [self._zeros] * self.height * self.sums_rows
        for taps in nest(self.f, blocking.depth[:-1], sums):
            run = self.run_number(taps)
            if product.scales:
                self._scaled_run(sums, taps, run, prefetch)
            else:
                self._run(sums, taps, run, prefetch)
        rows = [
            self.finished(row, sums[row * self.vectors : (row + 1) * self.vectors])
            for row in range(self.height)
        ]
        if self.sums_rows and product.column_terms:
            offsets = [self.by_column(product.column_terms, 0, vector) for vector in range(self.vectors)]
            rows = [
                [a + total * b for a, b in zip(row, offsets, strict=True)]
                for row, total in zip(rows, sums[-self.height :], strict=True)
            ]
        finish_tile(self.frame, self.kernel, self.origin, rows, self.width)

    @property
    def _fills_registers(self) -> bool:
        """Then LLVM would spill a sum, were it to load a row's value early."""
        return (
            self.frame.target.is_x86 and (self.height + 1) * self.vectors + 1 >= self.frame.target.registers
        )

    def run_number(self, taps: list[Index]) -> Index:
        run: Index = 0
        for tap, count in zip(taps, self.blocking.depth, strict=False):
            run = run * count + tap
        return run

    @property
    def _zeros(self) -> Value:
        return self.f.constant(0, self.product.dtype, self.blocking.lanes)

    def point(self, row: Index, vector: int) -> VectorPoint:
        start = vector * self.blocking.lanes
        shift = [*[0] * (len(self.origin) - 2), row, start]
        return VectorPoint(self.frame, self.origin, shift, min(self.blocking.lanes, self.width - start))

    def by_column(self, view: View, row: Index, vector: int) -> Value:
        value = self.point(row, vector).load(view)
        return value.spread(self.blocking.lanes) if value.lanes == 1 else value.resized(self.blocking.lanes)

    @property
    def starts_from_bias(self) -> bool:
        return self.blocking.split_k == 1

    def initial(self, row: int, vector: int) -> Value:
        bias = self.product.bias
        return self.by_column(bias, row, vector) if bias and self.starts_from_bias else self._zeros

    def finished(self, row: Index, vectors: list[Value]) -> list[Value]:
        """Adds the lanes that share a column, and a bias that the sums could not start from."""
        lanes, bias = self.blocking.lanes, self.product.bias
        for _ in range(self.blocking.split_k.bit_length() - 1):
            pairs = [(vectors[n], vectors[min(n + 1, len(vectors) - 1)]) for n in range(0, len(vectors), 2)]
            vectors = [
                a.pick(range(0, 2 * lanes, 2), b) + a.pick(range(1, 2 * lanes, 2), b) for a, b in pairs
            ]
        if not bias or self.starts_from_bias:
            return vectors
        return [each + self.by_column(bias, row, vector) for vector, each in enumerate(vectors)]

    def _scaled_run(
        self, sums: list[Value], taps: list[Index], run: Index, prefetch: Callable[[Index], None]
    ) -> None:
        """One block of weights that share their scales."""
        assert self.product.scales
        lanes = self.blocking.lanes
        totals = [self.f.constant(0, I32 if self.blocking.dot.group > 1 else F32, lanes)] * len(sums)
        self._run(totals, taps, run, prefetch)
        panel = self.frame.pointer(self.product.scales).at(
            self.origin[-1] * math.prod(self.blocking.depth[:-1])
        )
        for place, value in enumerate(totals):
            scales = panel.at(run * (self.vectors * lanes)).at(place % self.vectors * lanes).load(lanes)
            sums[place] = self.f.generic("fmuladd", value.cast(F32), scales.cast(F32), sums[place])

    def _run(
        self, sums: list[Value], taps: list[Index], run: Index, prefetch: Callable[[Index], None]
    ) -> None:
        """One stretch of the depth."""
        rank, unit, together = len(self.origin), self.blocking.unit, self.steps_at_once
        length, stride = self.blocking.depth[-1], self.product.source.strides[-1]
        source = locate(self.source, self.product.source.strides[rank:], taps)
        if self.blocking.packed:
            weights = self.weights.at(run * (self.steps * self.step_stride))
        else:
            weights = locate(self.weights, self.product.weights.strides[rank:], taps)
        rounds = length // (unit * together)
        unroll = rounds if rounds * together * len(sums) <= MAX_UNROLLED_PRODUCTS else min(4, 12 // len(sums))
        unroll = max(unroll, 1)
        looped = rounds - rounds % unroll

        def do_round(index: Index, turn: int) -> None:
            prefetch(run * self.steps + (index + turn) * together)
            here = source.at(index * self.source_step).at(turn * self.source_step)
            self.step(
                sums,
                here,
                weights.at(index * (together * self.step_stride)).at(turn * together * self.step_stride),
            )

        for index in self.f.loop(looped, step=unroll, carry=sums):
            for turn in range(unroll):
                do_round(index, turn)
        for turn in range(looped, rounds):
            do_round(0, turn)
        if rounds * together < self.steps:
            start = last_step_start(length, unit)
            last = self.weight_vectors(weights.at(rounds * self.step_stride))
            self.multiply(sums, source.at(start * stride), last, repeated=rounds * unit - start)

    @property
    def source_step(self) -> int:
        return self.steps_at_once * self.blocking.unit * self.product.source.strides[-1]

    def step(self, sums: list[Value], source: Pointer, weights: Pointer) -> None:
        self.multiply(sums, source, self.weight_vectors(weights))

    def weight_vectors(self, weights: Pointer) -> list[Value]:
        length, group = self.length, self.blocking.dot.group
        if self.blocking.packed:
            return [weights.at(vector * length).load(length) for vector in range(self.vectors)]
        starts = range(0, self.width * group, length)
        step = self.product.weights.strides[len(self.origin) - 1] if group == 1 else 1
        return [
            load_strided(weights.at(n * step), step, length, min(length, starts.stop - n)) for n in starts
        ]

    def rows(self, source: Pointer) -> Iterator[Pointer]:
        stride = self.product.source.strides[len(self.origin) - 2]
        return (source.at(row * stride) for row in range(self.height))

    def broadcast(self, source: Pointer) -> Value:
        """One step of a row, for every column of a vector."""
        dot, unit = self.blocking.dot, self.blocking.unit
        real = min(unit, self.blocking.depth[-1])
        if dot.group == 1:
            return source.load(unit, real).spread(self.length)
        # As 32-bit words, a broadcast is a single load.
        words = (
            source.of(I32).load(self.blocking.split_k)
            if real == unit
            else source.load(unit, real).bitcast(I32)
        )
        return with_signedness(dot, words.spread(self.blocking.lanes).bitcast(source.dtype))

    def multiply(self, sums: list[Value], source: Pointer, vectors: list[Value], repeated: int = 0) -> None:
        """`repeated` elements at the start were in the step before, and have no weight in this one."""
        dot, unit, target = self.blocking.dot, self.blocking.unit, self.frame.target
        real = min(unit, self.blocking.depth[-1])
        for row, pointer in enumerate(self.rows(source)):
            values = self.broadcast(pointer)
            if repeated and values.dtype.kind == "f":  # An infinity times no weight would be NaN.
                fresh = self.f.vector([lane % unit >= repeated for lane in range(self.length)], BOOL)
                values = fresh.choose(values, 0)
            for place, vector in enumerate(vectors, row * self.vectors):
                sums[place] = dot.apply(target, sums[place], values, vector)
            if self._fills_registers:
                self.f.keep_order(sums[row * self.vectors : (row + 1) * self.vectors])
            if self.sums_rows:
                ones = self.f.vector([repeated <= lane % unit < real for lane in range(self.length)], I8)
                sums[row - self.height] = dot.apply(target, sums[row - self.height], values, ones)


class PairedMicrokernel(Microkernel):
    """a0*b0 + a1*b1 is (a0 + b1)(a1 + b0), less terms that the sums start without: see `passes.scaling`."""

    name = "paired product"
    steps_at_once = 2
    _trusted = True

    def _is_paired(self, row: int, vector: int) -> bool:
        """Two sums in three take pairs, which loads the adders and the multipliers alike."""
        return self._trusted and (row * self.vectors + vector) % 3 != 2

    def _run(
        self, sums: list[Value], taps: list[Index], run: Index, prefetch: Callable[[Index], None]
    ) -> None:
        """A row that pairs would round too much has NaN for its term, and its tile takes the plain sum."""
        product = self.product
        if product.dtype != F32 or product.transformed or not product.row_terms:
            return super()._run(sums, taps, run, prefetch)
        terms = reduce(
            Value.__add__, (self.point(row, 0).load(product.row_terms) for row in range(self.height))
        )
        for trusted in self.f.branches(terms.equals(terms), sums):
            self._trusted = trusted
            sums[:] = sums if trusted else [self._zeros] * len(sums)
            super()._run(sums, taps, run, prefetch)

    def initial(self, row: int, vector: int) -> Value:
        by_row, by_column = self.product.row_terms, self.product.column_terms
        if not (by_row and by_column and self._is_paired(row, vector)):
            return self._zeros
        return self.by_column(by_column, 0, vector) - self.point(row, 0).load(by_row)

    @property
    def source_step(self) -> int:
        return self.blocking.unit

    def step(self, sums: list[Value], source: Pointer, weights: Pointer) -> None:
        halves = (source, source.at(self.blocking.depth[-1] // 2))
        added = partial(self.blocking.dot.apply, self.frame.target)
        columns = list(
            zip(self.weight_vectors(weights), self.weight_vectors(weights.at(self.step_stride)), strict=True)
        )
        for row, pointers in enumerate(zip(*map(self.rows, halves), strict=True)):
            a0, a1 = map(self.broadcast, pointers)
            for vector, (b0, b1) in enumerate(columns):
                place = row * self.vectors + vector
                if self._is_paired(row, vector):
                    sums[place] = added(sums[place], a0 + b1, a1 + b0)
                else:
                    sums[place] = added(added(sums[place], a0, b0), a1, b1)


class Int4Microkernel(Microkernel):
    """Each byte holds the 4-bit weights of two steps."""

    name = "4-bit product"
    steps_at_once = steps_in_a_vector = 2

    @property
    def _in_upper_halves(self) -> bool:
        """Bytes have no cheap arithmetic shift, so their weights stay 16 times too large."""
        return self.blocking.dot.group > 1

    @property
    def starts_from_bias(self) -> bool:
        return not self._in_upper_halves

    def finished(self, row: Index, vectors: list[Value]) -> list[Value]:
        if self._in_upper_halves:
            vectors = [each * (1 / 16) if self.product.scales else each >> 4 for each in vectors]
        return super().finished(row, vectors)

    def _unpacked(self, both: Value) -> tuple[Value, Value]:
        if self._in_upper_halves:
            return (both.bitcast(I16) << 4).bitcast(I8) & -16, both & -16
        words = both.cast(I32)
        if self.frame.target.has_masks and self.product.dtype == F32:
            table = self.f.vector([*range(8), *range(-8, 0)], F32)
            low, high = (
                self.f.call("llvm.x86.avx512.permvar.sf.512", F32, 16, table, n) for n in (words, words >> 4)
            )
            return low, high
        return words << 28 >> 28, words >> 4

    def step(self, sums: list[Value], source: Pointer, weights: Pointer) -> None:
        for half, vectors in enumerate(zip(*map(self._unpacked, self.weight_vectors(weights)), strict=True)):
            self.multiply(sums, source.at(half * self.source_step // 2), list(vectors))
