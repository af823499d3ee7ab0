"""The primitives that all operators lower to. A backend implements these, not operators.

A primitive visits every position of `shape` and performs its stores there. Positions may be visited in
any order, or at once, so none may read what another writes. Several primitives may each write a part of
one tensor, as CONCATENATION and PAD do; a sequence is a list of equal primitives at moving offsets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from neurun.ir.expr import Expr, Operand, load, rewrite, scalar, walk
from neurun.ir.operations import Combiner, Op
from neurun.ir.tensor import BOOL, Shape, Tensor
from neurun.ir.view import POSITIONS, View

LONGEST_SUM = 800  # So many float32 terms, added in a row, cannot be off by 5e-5 of their sizes' sum.


class Store(NamedTuple):
    view: View
    value: Expr


class Stores(tuple[Store, ...]):
    """With an index of their expressions, which a primitive's rewritten forms take over or derive."""

    nodes: list[Expr]  # As `walk` gives them.
    loaded: list[View]
    written: list[View]
    shapes: set[Shape]  # Of those views.

    @staticmethod
    def of(stores: Iterable[Store]) -> Stores:
        if isinstance(stores, Stores):
            return stores
        stores = Stores(stores)
        nodes = walk([value for _, value in stores])
        loaded = [expr.value for expr in nodes if type(expr.value) is View]
        return stores._indexed(nodes, loaded, [view for view, _ in stores])

    def _indexed(self, nodes: list[Expr], loaded: list[View], written: list[View]) -> Stores:
        for view, value in self:
            if view.tensor.dtype != value.dtype:
                raise TypeError(f"a store's value is not of its tensor's type: {self}")
        self.nodes, self.loaded, self.written = nodes, loaded, written
        self.shapes = {view.shape for view in loaded + written}
        return self

    def with_views(self, change: Callable[[View], View]) -> Stores:
        loaded, written = list(map(change, self.loaded)), list(map(change, self.written))
        if loaded == self.loaded and written == self.written:
            return self
        new: dict[Expr, Expr] = {}
        views, renewed = iter(loaded), new.__getitem__
        for expr in self.nodes:
            args = expr.args and tuple(map(renewed, expr.args))
            if type(expr.value) is View and (view := next(views)) != expr.value:
                new[expr] = Expr(expr.op, expr.dtype, args, view)
            else:
                new[expr] = expr if args == expr.args else Expr(expr.op, expr.dtype, args, expr.value)
        stores = Stores(map(Store, written, [new[value] for _, value in self]))
        return stores._indexed(list(new.values()), loaded, written)


@dataclass(frozen=True, eq=False)
class Primitive:
    shape: Shape
    stores: tuple[Store, ...]  # Their views, and those that they load, are broadcast to `shape`.
    operators: frozenset[int] = field(default=frozenset(), kw_only=True)  # Set by the compiler.

    def __post_init__(self) -> None:
        stores = Stores.of(self.stores)
        if not stores.shapes <= {self.shape}:
            stores = stores.with_views(lambda view: view.broadcast_to(self.shape))
        state = vars(self)
        state["stores"] = stores
        views = (*state.values(), *stores.loaded)
        state["_reads"] = [view for view in views if type(view) is View and view.tensor is not POSITIONS]

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def operands(self) -> dict[str, View]:
        """The views that are read outside the stores' expressions, by field name."""
        return {name: value for name, value in vars(self).items() if type(value) is View}

    def expressions(self) -> Iterator[Expr]:
        return iter(self.stores.nodes)  # type: ignore[attr-defined]

    def reads(self) -> list[View]:
        """Its own list, as is that of `writes`: callers must not change it."""
        return self._reads  # type: ignore[attr-defined]

    def writes(self) -> list[View]:
        return self.stores.written  # type: ignore[attr-defined]

    def with_views(self, change: Callable[[View], View]) -> Self:
        """The same primitive with every view, read or written, passed through `change`."""
        operands: dict = {name: change(view) for name, view in self.operands.items()}
        return self.replaced(stores=Stores.of(self.stores).with_views(change), **operands)

    def with_values(self, rule: Callable[[Expr], Expr]) -> Self:
        """The same primitive with a rule applied to every node of its expressions."""
        roots = [value for _, value in self.stores]
        values = rewrite(roots, rule, Stores.of(self.stores).nodes)
        return self if values == roots else self.replaced(stores=tuple(map(Store, self.writes(), values)))

    def replaced(self, **fields: Any) -> Self:
        """As `dataclasses.replace`, in a fraction of its time."""
        twin = self.with_operators(self.operators)
        vars(twin).update(fields)
        twin.__post_init__()
        return twin

    def with_operators(self, operators: frozenset[int]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), operators=operators)
        return twin

    def reindexed(self, change: Callable[[View], View], **fields: Any) -> Self:
        """The same stores over other loops. `change` carries a view from the old loops to the new."""
        stores = Stores.of(self.stores).with_views(change)
        return self.replaced(shape=stores[0].view.shape, stores=stores, **fields)

    @property
    def flops(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Map(Primitive):
    """Elementwise work over strided views, and indexed copies through `lookup`."""


@dataclass(frozen=True, eq=False)
class Scatter(Primitive):
    """One store at places that data chooses, which leaves the rest of its tensor as it is. See `scatter`.

    Its first `ordered` axes are visited in row-major order. Only along those may the places be chosen
    differently, and so only there may positions collide, or look up what an earlier one has stored.
    """

    ordered: int = 0

    @property
    def turns(self) -> int:
        return math.prod(self.shape[: self.ordered])

    def reads(self) -> list[View]:
        return [*super().reads(), self.stores[0].view]


@dataclass(frozen=True, eq=False)
class Reduction(Primitive):
    """A map whose expressions may hold `Expr.reduce` over `axes`, nested as in softmax.

    A store whose view has extent 1 on those axes happens once for each row.
    """

    axes: tuple[int, ...]

    def levels(self) -> dict[Expr, int]:
        """For each node, how many passes over a row must come before it is known."""
        levels: dict[Expr, int] = {}
        for expr in self.expressions():
            levels[expr] = max((levels[arg] for arg in expr.args), default=0) + (expr.op is Op.REDUCE)
        return levels

    def split_stores(self) -> tuple[list[Store], list[Store]]:
        """Those that happen for each element, and those that happen once for each row."""
        each_element = [each for each in self.stores if each.view.moves_along(self.axes)]
        return each_element, [each for each in self.stores if each not in each_element]


class WindowGeometry(NamedTuple):
    """Tap `t` of output position `p` reads source position `p * stride + t * dilation - leading_pad`."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    leading_pad: int = 0

    def reach(self, outputs: int) -> int:
        """How many source positions, padding included, this many outputs cover."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def trimmed(self, outputs: int, extent: int) -> WindowGeometry:
        """Without the taps that only ever meet padding, since a window may be far larger than its source."""
        early = max(0, self.leading_pad - (outputs - 1) * self.stride) // self.dilation
        end = min(self.taps, (self.leading_pad + extent - 1) // self.dilation + 1)
        if early >= end:
            return self._replace(taps=1)
        return self._replace(taps=end - early, leading_pad=self.leading_pad - early * self.dilation)


@dataclass(frozen=True, eq=False)
class Sliding(Primitive):
    """`shape` is (*batch, *spatial, channels), with one geometry for each spatial axis.

    Taps outside the source take no part. The stores see the result as `accumulator(dtype)`.
    """

    source: View  # (*batch, *source's spatial, source's channels)
    geometries: tuple[WindowGeometry, ...]
    dtype: np.dtype  # Of the accumulator: float32, int32 or int64.
    source_zero: int = field(default=0, kw_only=True)  # Subtracted from each source element.

    @property
    def batch_rank(self) -> int:
        return len(self.shape) - len(self.geometries) - 1

    @property
    def taps(self) -> Shape:
        return tuple(geometry.taps for geometry in self.geometries)


@dataclass(frozen=True, eq=False)
class Window(Sliding):
    """Pooling and depthwise convolution: each channel on its own."""

    combine: Combiner = "add"  # Or "max".
    weights: View | None = None  # (*taps, channels)

    @property
    def flops(self) -> int:
        return math.prod(self.shape + self.taps) * (2 if self.weights else 1)


@dataclass(frozen=True, eq=False)
class Contraction(Sliding):
    """Convolution and matrix product: sums source times weights over the taps and the source's channels.

    A matrix product has one default `WindowGeometry`, for its rows. Groups are a batch axis. Weights have no
    zero point: subtract it first, into int16. With float32 sums, constant weights may be of any narrower
    type, and `scales` multiplies them, a row for each equal block of K; the source may then be int8.
    """

    weights: View  # (*batch, *taps, k_per_tap, channels), with stride 0 on batch axes that share them.
    scales: View | None = None  # (blocks, channels)
    weights_offset: int | None = None  # If it is known, what would bring int16 weights into int8.

    @property
    def k_per_tap(self) -> int:
        """The source's channels."""
        return self.source.shape[-1]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape + self.taps) * self.k_per_tap


def store(target: View | Tensor, value: Expr) -> tuple[Store, ...]:
    """A primitive's `stores`; join several with `+`."""
    return (Store(target if isinstance(target, View) else View.of(target), value),)


def scatter(target: View, distance: Expr, value: Expr, ordered: int = 0, wanted: Operand = True) -> Scatter:
    """Stores the value an int32 `distance` past the target's own element, which must be inside its tensor."""
    placed = Expr(Op.PLACED, value.dtype, (value, distance, scalar(wanted, BOOL)))
    return Scatter(target.shape, store(target, placed), ordered)


def assign(target: View | Tensor, value: Expr | View) -> Map:
    """target[...] = value"""
    return Map(target.shape, store(target, load(value) if isinstance(value, View) else value))
