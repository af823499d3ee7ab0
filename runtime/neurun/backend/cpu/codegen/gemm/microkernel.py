"""The GEMM microkernel: one register tile, whose sums stay in registers for all of K.

K is one or more K extents, such as a convolution's taps, each a stretch of the source. A K iteration takes
the elements that one multiply-add does, and a loop body holds one or more K iterations.

Another instruction of the same shape, such as a widening multiply-add, is a `Dot`. One that takes its
operands differently is a subclass with its own `body`, and `initial` and `finished` if its sums differ.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.dots import Dot, with_signedness
from neurun.backend.cpu.codegen.epilogue import finish_tile
from neurun.backend.cpu.codegen.evaluation import VectorPoint, load_strided, locate
from neurun.backend.cpu.codegen.gemm.packing import last_iteration_start
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import even_step, nest
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.primitives import HALF_SUM_BLOCK, SUM_BLOCK, Gemm
from neurun.backend.cpu.target import Target
from neurun.ir.primitives import LONGEST_SUM
from neurun.ir.tensor import BOOL, F32, I8, I32, Shape
from neurun.ir.view import View, ceil_div

Prefetch = Callable[[Index], None]  # Told the K iteration at which a loop body starts.


def sum_block(length: int, dtype: np.dtype, transformed: bool = False) -> int | None:
    """The most terms in a block of a sum of this length. None if it is added in one."""
    halves = HALF_SUM_BLOCK // 2 if transformed else HALF_SUM_BLOCK  # The output transform amplifies errors.
    longest, most = (LONGEST_SUM, SUM_BLOCK) if dtype == F32 else (halves * 3 // 2, halves)
    return most if length > longest and dtype.kind == "f" else None


def additions_in_a_row(length: int, k_extent: int) -> int:
    """In a float32 sum: those of a block, and then one for each block of each K extent."""
    most = sum_block(length, F32)
    return length if most is None else min(k_extent, most) + length // k_extent * ceil_div(k_extent, most)


class Blocking(NamedTuple):
    dot: Dot
    k_shape: Shape
    lanes: int
    split_k: int
    packed: bool
    tiles: int = 0  # Row tiles in a typical call; 0 if the weights are not prefetched.

    @property
    def across(self) -> int:
        """Columns in a vector."""
        return self.lanes // self.split_k

    @property
    def k_per_iteration(self) -> int:
        return self.dot.group * self.split_k

    @property
    def extent_iterations(self) -> int:
        return ceil_div(self.k_shape[-1], self.k_per_iteration)

    @property
    def k_iterations(self) -> int:
        return math.prod(self.k_shape[:-1]) * self.extent_iterations


class Microkernel:
    """`sums` holds a row of vectors after another. `taps` say which K extent is meant."""

    name = "matrix product"
    iterations_per_body = 1
    iterations_per_vector = 1  # Of the packed weights.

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
        self.gemm = gemm = kernel.primitive
        self.iterations_per_body = self.body_length(blocking, gemm, frame.target)
        self.origin, self.height, self.width = origin, height, width
        self.vectors = ceil_div(width, blocking.across)
        self.length = blocking.lanes * blocking.dot.group  # Weights in a vector.
        self.zeros = self.f.constant(0, gemm.dtype, blocking.lanes)
        weights, rank = gemm.weights, len(origin)
        self.source = locate(frame.pointer(gemm.source), gemm.source.strides, origin)
        if blocking.packed:
            column = blocking.k_iterations * blocking.k_per_iteration // self.iterations_per_vector
            self.weights = locate(frame.pointer(weights), (*weights.strides[: rank - 2], 0, column), origin)
            self.weights_per_iteration = self.vectors * self.length // self.iterations_per_vector
        else:
            self.weights = locate(frame.pointer(weights), weights.strides, origin)
            self.weights_per_iteration = weights.strides[rank + len(blocking.k_shape) - 1]

    @classmethod
    def body_length(cls, blocking: Blocking, gemm: Gemm, target: Target) -> int:
        return cls.iterations_per_body

    @staticmethod
    def prepared(f: Function, height: int, blocking: Blocking) -> AbstractContextManager[None]:
        """Stands around all of a kernel's tiles."""
        return nullcontext()

    @property
    def iterations_per_prefetch(self) -> int:
        return self.iterations_per_body

    def emit(self, prefetch: Prefetch) -> None:
        sums = self.initial()
        add_extent = self._add_scaled_extent if self.gemm.scales else self.add_extent
        for taps in nest(self.f, self.blocking.k_shape[:-1], sums):
            add_extent(sums, taps, prefetch)
        finish_tile(self.frame, self.kernel, self.origin, self.finished(sums), self.width)

    # Before and after the K loop

    @property
    def starts_from_bias(self) -> bool:
        return self.blocking.split_k == 1

    def initial(self) -> list[Value]:
        if not (self.gemm.bias and self.starts_from_bias):
            return [self.zeros] * self.height * self.vectors
        return [self._start(self.gemm.bias, *place) for place in np.ndindex(self.height, self.vectors)]

    def _start(self, bias: View, row: int, vector: int) -> Value:
        point = self.point(row, vector)
        if (
            self.frame.target.reloads_addends
            and bias.strides[-1] == 1
            and point.active == self.blocking.lanes
        ):
            return point.pointer(bias).load_again(point.lanes)
        return self.by_column(bias, row, vector)

    def finished(self, sums: list[Value]) -> list[list[Value]]:
        return [self.finished_row(row, sums[self.places(row)]) for row in range(self.height)]

    def finished_row(self, row: Index, vectors: list[Value]) -> list[Value]:
        """Adds the lanes that split-K gave one column, and a bias that the sums could not start from."""
        lanes, bias = self.blocking.lanes, self.gemm.bias
        for _ in range(self.blocking.split_k.bit_length() - 1):
            pairs = [(vectors[n], vectors[min(n + 1, len(vectors) - 1)]) for n in range(0, len(vectors), 2)]
            vectors = [
                a.pick(range(0, 2 * lanes, 2), b) + a.pick(range(1, 2 * lanes, 2), b) for a, b in pairs
            ]
        if not bias or self.starts_from_bias:
            return vectors
        return [each + self.by_column(bias, row, vector) for vector, each in enumerate(vectors)]

    # The K loop

    def add_extent(self, sums: list[Value], taps: list[Index], prefetch: Prefetch) -> None:
        extent, (source, weights) = self.extent_number(taps), self._operands(taps)
        iterations, size = self.iterations_per_body, self.blocking.k_per_iteration
        bodies = self.blocking.k_shape[-1] // (iterations * size)
        for first, count in self._blocks(bodies, sums):
            for index, copy in self._unrolled(first, count, sums):
                prefetch(extent * self.blocking.extent_iterations + (index + copy) * iterations)
                self.body(
                    sums,
                    locate(source, [self.source_per_body] * 2, (index, copy)),
                    locate(weights, [self.weights_per_body] * 2, (index, copy)),
                )
        for number in range(bodies * iterations, self.blocking.extent_iterations):
            # The last iteration steps back, rather than read past the end.
            start = min(number * size, last_iteration_start(self.blocking.k_shape[-1], size))
            self.iteration(
                sums,
                source.at(start * self.gemm.source.strides[-1]),
                weights.at(number * self.weights_per_iteration),
                number * size - start,
            )

    def _add_scaled_extent(self, sums: list[Value], taps: list[Index], prefetch: Prefetch) -> None:
        """In block quantisation, a K extent is the weights that share their scales."""
        assert self.gemm.scales
        lanes, across = self.blocking.lanes, self.blocking.across
        extents = math.prod(self.blocking.k_shape[:-1])
        totals = [self.f.constant(0, F32 if self.blocking.dot.source is None else I32, lanes)] * len(sums)
        self.add_extent(totals, taps, prefetch)
        panel = self.frame.pointer(self.gemm.scales).at(self.origin[-1] * extents)
        panel = panel.at(self.extent_number(taps) * (self.vectors * across))
        for place, total in enumerate(totals):
            scales = panel.at(place % self.vectors * across).load(across).spread(lanes)
            sums[place] = self.f.generic("fmuladd", total.cast(F32), scales.cast(F32), sums[place])

    def _blocks(self, bodies: int, sums: list[Value]) -> Iterator[tuple[Index, int]]:
        """The first body of each block, and its count. A long float sum starts each block from zero."""
        dtype = sums[0].dtype
        most = sum_block(self.blocking.k_iterations, dtype, self.gemm.transformed)
        if most is None or not bodies:
            yield 0, bodies
            return
        size, lanes = even_step(bodies, most // self.iterations_per_body), self.blocking.lanes
        whole, memory = bodies - bodies % size, self.f.local(dtype, len(sums) * lanes)
        totals = [memory.at(place * lanes) for place in range(len(sums))]

        def block(first: Index, count: int) -> Iterator[tuple[Index, int]]:
            for total, value in zip(totals, sums, strict=True):
                total.store(value)
            sums[:] = [self.zeros] * len(sums)
            yield first, count
            sums[:] = [total.load(lanes) + value for total, value in zip(totals, sums, strict=True)]

        for first in self.f.loop(whole, step=size, carry=sums):
            yield from block(first, size)
        if whole < bodies:
            yield from block(whole, bodies - whole)

    def _unrolled(self, first: Index, bodies: int, sums: list[Value]) -> Iterator[tuple[Index, int]]:
        """Each body's number, as the loop's index and a constant. A short loop is written out whole."""
        limits = self.frame.target.unrolling
        if bodies * self.iterations_per_body * len(sums) <= limits.whole_k_multiply_adds:
            copies = max(1, bodies)
        else:
            copies = max(1, min(limits.k_loop_bodies, limits.k_loop_multiply_adds // self.body_size(sums)))
        looped = bodies - bodies % copies
        for index in self.f.loop(first + looped, first, copies, sums) if looped else ():
            yield from ((index, copy) for copy in range(copies))
        yield from ((first, copy) for copy in range(looped, bodies))

    def body_size(self, sums: list[Value]) -> int:
        """What counts against the limit on unrolling."""
        return len(sums)

    def body(self, sums: list[Value], source: Pointer, weights: Pointer) -> None:
        self.iteration(sums, source, weights)

    def iteration(self, sums: list[Value], source: Pointer, weights: Pointer, repeated: int = 0) -> None:
        """Its first `repeated` elements were in the one before, and have no weight here."""
        self.multiply(sums, source, self.weight_vectors(weights), repeated)

    def multiply(self, sums: list[Value], source: Pointer, vectors: list[Value], repeated: int = 0) -> None:
        for row, pointer in enumerate(self.rows(source)):
            self.multiply_row(sums, row, self.broadcast(pointer), vectors, repeated)

    def multiply_row(
        self, sums: list[Value], row: int, values: Value, vectors: list[Value], repeated: int
    ) -> None:
        target, size = self.frame.target, self.blocking.k_per_iteration
        if repeated and values.dtype.kind == "f":  # An infinity times no weight would be NaN.
            fresh = self.f.vector([lane % size >= repeated for lane in range(self.length)], BOOL)
            values = fresh.choose(values, 0)
        for place, vector in enumerate(vectors, row * self.vectors):
            sums[place] = self.blocking.dot.apply(target, sums[place], values, vector)
        if target.multiplies_by_lane or (self.height + 1) * self.vectors + 1 >= target.registers:
            # LLVM would spill a sum to load the next row early.
            self.hold(sums, range(row * self.vectors, (row + 1) * self.vectors))

    def hold(self, sums: list[Value], places: Collection[int]) -> None:
        """Later loads wait for these sums. On aarch64 each has a set register, or LLVM would rotate them."""
        target = self.frame.target
        registers = [target.registers - 1 - place for place in places if target.architecture == "aarch64"]
        self.f.keep_order([sums[place] for place in places], registers)

    # Where the operands lie

    def places(self, row: int) -> slice:
        """Of a row's sums."""
        return slice(row * self.vectors, (row + 1) * self.vectors)

    def extent_number(self, taps: list[Index]) -> Index:
        number: Index = 0
        for tap, count in zip(taps, self.blocking.k_shape, strict=False):
            number = number * count + tap
        return number

    def _operands(self, taps: list[Index]) -> tuple[Pointer, Pointer]:
        """Where a K extent starts in the source and in the weights."""
        rank = len(self.origin)
        source = locate(self.source, self.gemm.source.strides[rank:], taps)
        if not self.blocking.packed:
            return source, locate(self.weights, self.gemm.weights.strides[rank:], taps)
        size = self.blocking.extent_iterations * self.weights_per_iteration
        return source, self.weights.at(self.extent_number(taps) * size)

    @property
    def source_per_body(self) -> int:
        return self.iterations_per_body * self.blocking.k_per_iteration * self.gemm.source.strides[-1]

    @property
    def weights_per_body(self) -> int:
        return self.iterations_per_body * self.weights_per_iteration

    def rows(self, source: Pointer) -> Iterator[Pointer]:
        stride = self.gemm.source.strides[len(self.origin) - 2]
        return (source.at(row * stride) for row in range(self.height))

    def broadcast(self, source: Pointer) -> Value:
        """One K iteration of a row, for every column of a vector."""
        dot, size = self.blocking.dot, self.blocking.k_per_iteration
        real = min(size, self.blocking.k_shape[-1])
        if dot.group == 1:
            return source.load(size, real).spread(self.length)
        if real == size:  # As 32-bit words, a broadcast is a single load.
            words = source.of(I32).load(self.blocking.split_k)
        else:
            words = source.load(size, real).bitcast(I32)
        return with_signedness(dot, words.spread(self.blocking.lanes).bitcast(source.dtype))

    def weight_vectors(self, weights: Pointer) -> list[Value]:
        return [self.weight_vector(weights, vector) for vector in range(self.vectors)]

    def weight_vector(self, weights: Pointer, vector: int) -> Value:
        length, group, start = self.length, self.blocking.dot.group, vector * self.length
        if self.blocking.packed:
            return weights.at(start).load(length)
        if group == 4:  # Words of four bytes, in rows of whole vectors.
            return weights.at(start // group).load(self.blocking.lanes).bitcast(I8)
        stride = self.gemm.weights.strides[len(self.origin) - 1] if group == 1 else 1
        return load_strided(
            weights.at(start * stride), stride, length, min(length, self.width * group - start)
        )

    def point(self, row: Index, vector: int) -> VectorPoint:
        start = vector * self.blocking.lanes
        shift = [*[0] * (len(self.origin) - 2), row, start]
        return VectorPoint(self.frame, self.origin, shift, min(self.blocking.lanes, self.width - start))

    def by_column(self, view: View, row: Index, vector: int) -> Value:
        value = self.point(row, vector).load(view)
        return value.spread(self.blocking.lanes) if value.lanes == 1 else value.resized(self.blocking.lanes)
