"""The primitives that exist only inside this backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from neurun.backend.cpu.operations import CpuOp
from neurun.ir.expr import Expr
from neurun.ir.primitives import Contraction, Map, Primitive, Reduction, Store, Window, store
from neurun.ir.tensor import Shape
from neurun.ir.view import View
from neurun.plan.packer import fingerprint

TOLERANCE = 5e-5 * 2**24  # Of an element's terms, in units of float32's rounding error.
ROUNDED_LENGTH = 32000  # Of each int16 row and column as a vector, so that no sum can leave int32.
LEAST_ROUNDED_UNIT = 1e-22  # For a row whose squares underflow.
SUM_BLOCK = 720  # A `Gemm` adds a longer float sum in blocks of so many terms, then adds the blocks.
HALF_SUM_BLOCK = 128  # The same in float16.


@dataclass(frozen=True, eq=False)
class Stencil(Window):
    blank: View = field(kw_only=True)  # A row of padding.
    bias: View | None = field(default=None, kw_only=True)  # What the sums start from.


@dataclass(frozen=True, eq=False)
class WinogradGemms(Contraction):
    source_limit: int | None = field(kw_only=True)  # No integer of the source is larger in magnitude.


@dataclass(frozen=True, eq=False)
class Gemm(Primitive):
    """A strided matrix product with no padding. `shape` is (*outer, rows, columns).

    Both operands range over (*shape, *k_shape): the source does not vary with the column, nor the
    weights with the row. A convolution's taps are K axes, and its image rows are outer axes. The last
    axis is the K extent.
    """

    source: View
    weights: View
    dtype: np.dtype
    dot: str  # The name of a `Dot`.
    source_zero: int = 0
    bias: View | None = None  # What the sums start from.
    scales: View | None = None  # (blocks, columns), where K is (blocks, K extent).
    row_terms: View | None = None  # Present for paired products: see `passes.pairing`.
    column_terms: View | None = None  # Without `row_terms`: what was taken from each column's weights.
    source_limit: int | None = None
    transformed: bool = False  # It is Winograd's or attention's, whose guard answers for its rounding.

    @property
    def k_shape(self) -> Shape:
        return self.source.shape[len(self.shape) :]

    @property
    def distinct_weights(self) -> View:
        """As (*outer, columns, *k_shape), with extent 1 on the outer axes that share them."""
        outer = len(self.shape) - 2
        return self.weights.at(outer, 0).compact(outer)

    @property
    def source_rows(self) -> View:
        """(*outer, rows, *k_shape)"""
        return self.source.at(len(self.shape) - 1, 0)

    def matrix(self) -> np.ndarray:
        return self.distinct_weights.array()

    def recipe(self, *how: object) -> bytes:
        """Names something that is made of the constant weights alone."""
        return fingerprint(self.distinct_weights, self.shape[-1], self.k_shape, *how)

    def store_per_row(self, view: View, value: Expr) -> tuple[Store, ...]:
        """For a reduction over K; `view` is (*outer, rows, 1)."""
        return store(view.split(-1, (1,) * len(self.k_shape)), value)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.source.shape)


@dataclass(frozen=True, eq=False)
class FusedAttention(Primitive):
    """Sums the values, each by its share of a softmax over the keys.

    `shape` is (*batch, queries, keys, channels). The stores happen once for each query and channel, and see
    the sum as `ATTENDED(score)`. In the score, the accumulator is the product of a query and a key.
    """

    queries: View  # (*batch, queries, keys, depth), as are the keys, unless they are words of two int16.
    keys: View
    values: View
    beta: float = 1.0  # Of the softmax.
    query_scale: float = 1.0
    query_tile: int = 0  # So many queries are taken at once...
    key_block: int = 0  # ...and so many keys.
    visible: View | None = None  # (*batch, queries, blocks of keys, 1): whether any of them has a share.
    new_keys: View | None = (
        None  # These follow `keys` and `values`, which then cover only the first positions.
    )
    new_values: View | None = None
    key_terms: View | None = None  # (*batch, queries, keys, 1), for paired products: see `attention.pairs`.
    scaled_values: View | None = None  # (*batch, queries, each channel of each whole block, its keys)
    value_units: View | None = None  # One for each of those rows...
    value_terms: View | None = None  # ...and of these, if they are paired.
    value_floors: View | None = None  # (*batch, queries, keys, 1)
    signs: View | None = None  # (*batch, queries, pairs in a block, 1)

    @property
    def attended(self) -> Expr:
        return next(expr for expr in self.expressions() if expr.op is CpuOp.ATTENDED)

    @property
    def score(self) -> Expr:
        return self.attended.args[0]

    def with_score(self, score: Expr) -> FusedAttention:
        return self.with_values(lambda e: Expr(e.op, e.dtype, (score,)) if e.op is CpuOp.ATTENDED else e)

    def over_rows(self, change: Callable[[View], View]) -> FusedAttention:
        """The same work with its batch and query axes cut or joined."""
        operands = {name: change(view) for name, view in self.operands.items()}
        return self.reindexed(change, **operands)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape[:-1]) * (self.queries.shape[-1] + self.shape[-1])


class Traits:
    """What a primitive of this backend tells its kernel and the scheduler. Any other has these values."""

    label = ""  # For people only.
    is_summary = False  # It sums up a larger tensor, so its small result does not end a depth-first chain.
    feeds_gemm = False  # It copies the rows of the next GEMM, whose batch and threads it follows.
    interleaves_rows = True  # Several rows at once hide the wait for their sums.


class WinogradInput(Map, Traits):
    label = "winograd input"


class WinogradOutput(Map, Traits):
    label = "winograd output"


class ScaledRows(Reduction, Traits):
    label, feeds_gemm = "scale rows", True


class ScaledHeads(Reduction, Traits):
    label = "scale heads"


class RowTerms(Reduction, Traits):
    label, is_summary = "row terms", True


class PixelNorms(Reduction, Traits):
    label, is_summary = "pixel norms", True


class WindowNorms(Map, Traits):
    label, is_summary = "window norms", True


class TileCheck(Reduction, Traits):
    label, is_summary, interleaves_rows = "check tiles", True, False


def predicated(value: Expr, condition: Expr, shared: Expr) -> Expr:
    """A store's value that is computed and stored only if a condition, alike in all lanes, holds.

    `shared` is the part of it that other stores draw on, and that is safe to compute regardless.
    """
    return Expr(CpuOp.PREDICATED, value.dtype, (shared, condition, value))


def gated(stores: Sequence[Store], gate: Expr) -> tuple[Store, ...]:
    """Stores whose kernel skips all its work for a row, or a tile of rows, where the gate is false."""
    return tuple(Store(view, Expr(CpuOp.GATED, value.dtype, (gate, value))) for view, value in stores)


def gate_of(primitive: Primitive) -> Expr | None:
    value = primitive.stores[0].value
    return value.args[0] if value.op is CpuOp.GATED else None


def ungated(primitive: Primitive) -> Sequence[Store]:
    if gate_of(primitive) is None:
        return primitive.stores
    return [Store(view, value.args[1]) for view, value in primitive.stores]


def is_table(view: View) -> bool:
    """Whether what a look-up reads has an entry for each byte, and is the same everywhere."""
    return view.tensor.size == 256 and not (any(view.strides) or view.offset)
