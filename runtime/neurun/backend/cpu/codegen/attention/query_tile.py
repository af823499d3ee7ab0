"""A tile of queries, which meets one block of keys after another, with an online softmax."""

from __future__ import annotations

import math

import numpy as np

from neurun.backend.cpu.codegen.attention.inner_products import InnerProductKernel
from neurun.backend.cpu.codegen.attention.stack import BlockStack
from neurun.backend.cpu.codegen.attention.tiling import are_few
from neurun.backend.cpu.codegen.elementary import exp2
from neurun.backend.cpu.codegen.evaluation import locate
from neurun.backend.cpu.codegen.gemm.kernel import GemmKernel
from neurun.backend.cpu.codegen.loops import WorkGrid, power_of_two
from neurun.backend.cpu.codegen.maps import MapKernel
from neurun.backend.cpu.codegen.reductions import ReductionKernel
from neurun.backend.cpu.llvm.values import Index, Pointer, Value, mangled
from neurun.backend.cpu.primitives import FusedAttention, Gemm
from neurun.ir.expr import Expr, accumulator, fma, load, maximum, rewrite, scalar, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Map, Reduction, Store, assign, store
from neurun.ir.tensor import BOOL, F32
from neurun.ir.view import View


class QueryTile:
    """Each view here is a matrix with a row for each query, or else for each key."""

    suits_few_queries = True

    def __init__(self, attention: FusedAttention, stack: BlockStack, origin: list[Index], count: int) -> None:
        self._attention, self._stack, self._origin, self._count = attention, stack, origin, count
        self._frame, self._target = stack.frame, stack.frame.target
        self._along_queries = not (self.suits_few_queries and are_few(count, self._target))
        self._queries = self._matrix("queries", attention.queries.shape[-1])
        self._sums = self._matrix("sums", attention.shape[-1])
        self._scores = self._matrix("scores", attention.key_block)
        # The greatest score so far, the sum of the powers, and the latest block's factor for earlier ones.
        self._peak, self._total, self._decay = (self._matrix(name, 1) for name in ("peak", "total", "decay"))

    def _matrix(self, name: str, columns: int) -> View:
        return self._stack.matrix(name, self._count, columns, self._along_queries)

    def _pointer(self, view: View, key: Index = 0) -> Pointer:
        return locate(self._frame.pointer(view), view.strides, [*self._origin, key])

    def _by_query(self, view: View) -> View:
        return self._stack.view(self._pointer(view), [(self._count, view.strides[-3]), view.axes[-1]])

    def _by_key(self, view: View, start: Index, length: int) -> View:
        return self._stack.view(self._pointer(view, start), [(length, view.strides[-2]), view.axes[-1]])

    def _by_channel(self, view: View, start: Index) -> View:
        """The rows of `scaled_values`, or of their units or terms, for the block that starts here."""
        channels = self._attention.shape[-1]
        return self._by_key(view, start // self._attention.key_block * channels, channels)

    def begin(self) -> None:
        scaled = load(self._by_query(self._attention.queries)) * self._attention.query_scale
        self._stack.run(MapKernel(assign(self._queries, scaled), self._target))
        # A finite peak gives a score of -inf no share, rather than NaN.
        for view, value in ((self._sums, 0), (self._total, 0), (self._peak, np.finfo(F32).min)):
            self._stack.run(MapKernel(assign(view, scalar(value, F32)), self._target))

    def _sees(self, block: Index) -> Value | bool:
        if not (visible := self._attention.visible):
            return True
        flags = self._pointer(visible, block).load(self._count if visible.strides[-3] else 1)
        if flags.lanes == 1:
            return flags
        return self._frame.f.call(f"llvm.vector.reduce.or.{mangled(flags)}", BOOL, 1, flags)

    def add_keys(self, keys: View, values: View, first: int) -> None:
        """Takes the positions from the first on. Those that follow a cache are seldom hidden."""
        f, blocks = self._frame.f, WorkGrid(keys.shape[-2:-1], {0: self._attention.key_block})
        for block in f.loop(blocks.count):
            (start,) = blocks.origin(block)
            for _ in f.when(True if first else self._sees(block)):
                for length in blocks.sizes(f, 0, start):
                    scores = self._scores.along(1, slice(length))
                    self._score(scores, self._by_key(keys, start, length), start + first)
                    self._stack.run(ReductionKernel(self._powers(scores), self._target))
                    self._mix(scores, self._by_key(values, start, length), start + first)

    def _in_block(self, view: View, start: Index, length: int) -> View:
        axes = [(self._count, view.strides[-3]), (length, view.strides[-2])]
        return self._stack.view(self._pointer(view, start), axes)

    def _scored(self, scores: View, start: Index, product: Expr) -> tuple[Store, ...]:
        def rule(expr: Expr) -> Expr:
            if expr.op is Op.ACCUMULATOR:
                return product
            return expr.with_view(lambda view: self._in_block(view, start, scores.shape[1]))

        return store(scores, *rewrite([self._attention.score], rule))

    def _score(self, scores: View, keys: View, start: Index) -> None:
        self._multiply(self._queries, keys.transpose((1, 0)), self._scored(scores, start, accumulator(F32)))

    def _mixed(self, product: Expr) -> tuple[Store, ...]:
        decay = load(self._decay.broadcast_to(self._sums.shape))
        return store(self._sums, fma(load(self._sums), decay, product))

    def _mix(self, powers: View, values: View, start: Index) -> None:
        self._multiply(powers, values, self._mixed(accumulator(F32)))

    def _powers(self, scores: View) -> Reduction:
        """Turns scores into powers, in place. No store changes what a later one loads."""
        score, old_peak = load(scores), load(self._peak)
        rate = F32.type(self._attention.beta * math.log2(math.e))
        peak = maximum(old_peak, score.reduce("max"))
        decay = exp2((old_peak - peak) * rate, self._target)
        # Like shares, all the powers add up to no more than 1, so that no sum of values overflows.
        power = exp2((score - peak) * rate, self._target, 1 / power_of_two(self._attention.shape[-2]))
        stores = store(scores, power) + store(self._decay, decay)
        stores += store(self._total, fma(load(self._total), decay, power.reduce("add")))
        return Reduction(scores.shape, stores + store(self._peak, peak), (1,))

    def _multiply(self, left: View, right: View, stores: tuple[Store, ...]) -> None:
        gemm = self._product(left, right, stores)
        along_k = gemm.source.strides[-1] == gemm.weights.strides[-1] == 1 != gemm.weights.strides[1]
        self._stack.run((InnerProductKernel if along_k else GemmKernel)(gemm, self._target))

    def _product(self, left: View, right: View, stores: tuple[Store, ...]) -> Gemm:
        result = Map(stores[0].view.shape, stores)
        if self._along_queries:
            left, right = right.transpose((1, 0)), left.transpose((1, 0))
            result = result.reindexed(lambda view: view.transpose((1, 0)))
        rows, columns = result.shape
        weights = right.transpose((1, 0)).insert_axis(0, rows)
        return Gemm(result.shape, result.stores, left.insert_axis(1, columns), weights, F32, "plain")

    def finish(self, count: int) -> None:
        """Stores the results of so many last queries."""
        attention = self._attention
        self._stack.run(MapKernel(assign(self._decay, 1 / load(self._total)), self._target))
        views = {view: self._by_query(view) for view in attention.writes()}
        known = {attention.attended: load(self._sums) * load(self._decay)}
        for expr in walk((value for _, value in attention.stores), known):
            moved = Expr(expr.op, expr.dtype, tuple(known[arg] for arg in expr.args), expr.value)
            known[expr] = moved.with_view(self._by_query)
        stores = tuple(Store(views[view], known[value]) for view, value in attention.stores)
        results = Map(self._sums.shape, stores).reindexed(lambda view: view.along(0, slice(-count, None)))
        self._stack.run(MapKernel(results, self._target))
