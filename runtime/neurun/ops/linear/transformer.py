"""circle's transformer operators: rotary position embedding, and one decoding step of attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np

from neurun.ir.expr import Expr, accumulator, checked, fast_exp, load, position, select
from neurun.ir.graph import Node
from neurun.ir.primitives import (
    Contraction,
    Map,
    Primitive,
    Reduction,
    WindowGeometry,
    assign,
    scatter,
    store,
)
from neurun.ir.tensor import F32, F64, I32, I64, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.operator import Operator, option, require
from neurun.ops.recurrent.base import expect
from neurun.ops.recurrent.unrolling import product, rows


class RopeMode(IntEnum):
    GPT_NEOX = 0  # Pairs each element of the first half with its like in the second.
    GPT_J = 1  # Pairs neighbours.

    def pairs(self, size: int) -> tuple[slice, slice]:
        if self == RopeMode.GPT_J:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(size // 2), slice(size // 2, None)


def _rotated(mode: RopeMode, x: np.ndarray, sin: np.ndarray, cos: np.ndarray) -> np.ndarray:
    first, second = mode.pairs(x.shape[-1])
    transposed = np.empty_like(x)
    transposed[..., first], transposed[..., second] = -x[..., second], x[..., first]
    return x * cos + transposed * sin


def _rotation(mode: RopeMode, target: View, source: View, sin: View, cos: View) -> Map:
    parts = mode.pairs(source.shape[-1])
    x, sines, cosines = ([load(view.along(-1, part)) for part in parts] for view in (source, sin, cos))
    first, second = (target.along(-1, part) for part in parts)
    stores = store(first, x[0] * cosines[0] - x[1] * sines[0]) + store(
        second, x[1] * cosines[1] + x[0] * sines[1]
    )
    return Map(first.shape, stores)


class Rope(Operator, name="ROPE", code=-7, tag=249, inputs=3, keys=("RoPE",), types=(F32,)):
    """The tables broadcast against the input, so each position may have its own row."""

    mode: int = option(0, "int32", default=0)

    def infer(self, node: Node) -> list[Shape]:
        source, *tables = node.inputs
        require(self.mode in list(RopeMode), f"its mode must be 0 or 1, not {self.mode}")
        require(source.rank and source.shape[-1] % 2 == 0, f"the last axis of {source} must be even")
        for table in tables:
            expect("table", table, None, F32)
            aligned = zip(table.shape[::-1], source.shape[::-1], strict=False)
            fits = table.rank <= source.rank and all(own in (1, extent) for own, extent in aligned)
            require(fits and table.shape[-1:] == source.shape[-1:], f"{table} does not broadcast to {source}")
        expect("output", node.output, None, F32)
        return [source.shape]

    def reference(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        return _rotated(RopeMode(self.mode), *arrays)

    def lower(self, node: Node) -> list[Primitive]:
        return [_rotation(RopeMode(self.mode), *map(View.of, (node.output, *node.inputs)))]


def softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(-1, keepdims=True), dtype=F64)
    return powers / powers.sum(-1, keepdims=True)


def attention(
    result: View, queries: View, keys: View, values: View, score: Callable[[Expr], Expr]
) -> list[Primitive]:
    """Each view is (*batch, positions, depth). `score` takes the product of a query and a key."""
    last = len(queries.shape) - 1
    scores, shares = (View.of(Tensor((*queries.shape[:-1], keys.shape[-2]), F32)) for _ in range(2))

    def multiply(target: View, value: Expr, left: View, right: View) -> Contraction:
        weights = right.insert_axis(last - 1)
        return Contraction(target.shape, store(target, value), left, (WindowGeometry(),), F32, weights)

    power = fast_exp(load(scores) - load(scores).reduce("max"))
    return [
        multiply(
            scores, score(accumulator(F32)), queries, keys.transpose([*range(last - 1), last, last - 1])
        ),
        Reduction(scores.shape, store(shares, power / power.reduce("add")), (last,)),
        multiply(result, accumulator(F32), shares, values),
    ]


class Attention(Operator, name="ATTENTION", code=-9, tag=247, inputs=11, state=(8, 9), types=(F32,)):
    """A cache that is a variable keeps the new row; one that is a model input is read as if it had it."""

    @staticmethod
    def _span(node: Node) -> int:
        """How many rows it attends to: those that both the mask and the caches have."""
        return min(node.inputs[7].size, node.inputs[8].shape[1])

    def infer(self, node: Node) -> list[Shape]:
        source, *weights, cos, sin, mask, keys, values, place = node.inputs
        require(keys.rank == 4 and keys.size, f"its caches must be [1, length, heads, depth], not {keys}")
        _, length, heads, depth = keys.shape
        require(depth % 2 == 0, f"the last axis of {keys} must be even")
        expect("input", source, (1, 1, heads * depth), F32)
        for each in weights:
            expect("weights", each, (heads * depth, heads * depth), F32)
        for role, row, size in (
            ("cosines", cos, depth),
            ("sines", sin, depth),
            ("mask", mask, mask.size or 1),
        ):
            expect(role, row, (*[1] * (row.rank - 1), size), F32)
        for cache in (keys, values):
            expect("caches", cache, (1, length, heads, depth), F32)
        require(keys is not values, "its two caches must be different tensors")
        expect("position", place, (1,) * place.rank, I64)
        expect("output", node.output, None, F32)
        return [source.shape]

    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        return (0, self._span(node) - 1) if position == 10 else None

    def reference(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        x, *weights, cos, sin, mask, keys, values, place = arrays
        (heads, depth), span = keys.shape[2:], self._span(node)
        require(
            0 <= place.item() < span,
            f"position {place.item()} is outside the {span} rows that its mask and caches share",
        )
        query, key, value = ((each.astype(F64) @ x.ravel()).reshape(heads, depth) for each in weights[:3])
        query, key = (_rotated(RopeMode.GPT_NEOX, each, sin.ravel(), cos.ravel()) for each in (query, key))
        keys, values = (
            a if t.variable else a.copy() for a, t in zip((keys, values), node.inputs[8:], strict=False)
        )
        keys[0, place.item()], values[0, place.item()] = key, value
        scores = np.einsum("hd,lhd->hl", query, keys[0, :span]) / math.sqrt(depth) + mask.ravel()[:span]
        mixed = np.einsum("hl,lhd->hd", softmax(scores), values[0, :span])
        return (weights[3] @ mixed.ravel()).astype(F32).reshape(x.shape)

    def lower(self, node: Node) -> Iterator[Primitive]:
        source, *weights, cos, sin, mask, keys, values, place = node.inputs
        (heads, depth), span = keys.shape[2:], self._span(node)
        projected, transposed = (View.of(Tensor((count, heads, depth), F32)) for count in (3, 2))
        for index, each in enumerate(weights[:3]):
            target = View.of(projected.tensor, (3, heads * depth)).at(0, index)
            yield product(rows(source), each, store(target, accumulator(F32)))
        tables = (View.of(table, (depth,)) for table in (sin, cos))
        yield _rotation(RopeMode.GPT_NEOX, transposed, projected.along(0, slice(2)), *tables)

        row = checked(load(View.of(place, ())), span, node.index).cast(I32)
        caches = []
        for cache, new in ((keys, transposed.at(0, 1)), (values, projected.at(0, 2))):
            updated = cache if cache.variable else Tensor(cache.shape, F32)
            if cache.variable:
                yield scatter(View.of(cache).at(0, 0).at(0, 0), row * (heads * depth), load(new))
            else:
                yield assign(updated, select(position(cache.shape, 1).equals(row), load(new), load(cache)))
            caches.append(View.of(updated).at(0, 0).along(0, slice(span)).transpose((1, 0, 2)))

        mixed, hiding = (
            Tensor((heads, 1, depth), F32),
            load(View.of(mask, (mask.size,)).along(0, slice(span))),
        )
        query, scale = transposed.at(0, 0).insert_axis(1), 1 / math.sqrt(depth)
        yield from attention(
            View.of(mixed), query, caches[0], caches[1], lambda total: total * scale + hiding
        )
        yield product(View.of(mixed, (1, mixed.size)), weights[3], store(rows(node.output), accumulator(F32)))
