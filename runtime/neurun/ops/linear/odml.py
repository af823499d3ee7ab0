"""LiteRT's custom operators for language models. Their tensors are [batch, positions, heads, depth]."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from neurun.ir.expr import Expr, checked, load, position, scalar, select, tanh
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, Reduction, assign, scatter, store
from neurun.ir.tensor import F32, F64, I32, I64, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import broadcast_shape, require_rank, require_same_type
from neurun.ops.base.operator import Operator, option, require
from neurun.ops.linear.transformer import attention, softmax
from neurun.ops.recurrent.base import expect

BY_HEAD = (0, 2, 1, 3)


class ScaledDotProductAttention(Operator, name="odml.scaled_dot_product_attention", inputs=4, types=(F32,)):
    """Each head of the keys and values serves a group of neighbouring heads of the queries."""

    scale: float | None = option(None, "float32", default=None)
    logit_cap: float | None = option(None, "float32", default=None)

    def _scale(self, node: Node) -> float:
        return self.scale if self.scale and self.scale > 0 else 1 / math.sqrt(node.inputs[0].shape[3])

    def infer(self, node: Node) -> list[Shape]:
        queries, keys, values, mask = node.inputs
        require_same_type(*node.inputs, node.output)
        for each in node.inputs:
            require_rank(each, 4)
        batch, count, heads, depth = queries.shape
        fits = keys.size and heads % keys.shape[2] == 0 and keys.shape[::3] == (batch, depth)
        require(fits, f"the keys {keys} do not suit the queries {queries}")
        require(values.shape[:3] == keys.shape[:3], f"the values {values} do not suit the keys {keys}")
        scores = (batch, heads, count, keys.shape[1])
        require(broadcast_shape(mask.shape, scores) == scores, f"{mask} does not broadcast to {list(scores)}")
        return [(batch, count, heads, values.shape[3])]

    def reference(self, node: Node, *arrays: np.ndarray) -> np.ndarray:
        queries, *caches, mask = (each.astype(F64) for each in arrays)
        keys, values = (each.repeat(queries.shape[2] // each.shape[2], 2) for each in caches)
        scores = queries.transpose(BY_HEAD) @ keys.transpose(0, 2, 3, 1) * self._scale(node)
        if self.logit_cap:
            scores = np.tanh(scores / self.logit_cap) * self.logit_cap
        shares = softmax((scores + mask).astype(F32))  # A huge mask swallows its score, as in float32.
        return (shares @ values.transpose(BY_HEAD)).transpose(BY_HEAD).astype(F32)

    def lower(self, node: Node) -> list[Primitive]:
        queries, keys, values, result = (
            View.of(t).transpose(BY_HEAD) for t in (*node.inputs[:3], node.output)
        )
        groups = (keys.shape[1], queries.shape[1] // keys.shape[1])
        mask = View.of(node.inputs[3]).broadcast_to((*queries.shape[:3], keys.shape[2]))

        def score(product: Expr) -> Expr:
            scaled = product * self._scale(node)
            capped = tanh(scaled / self.logit_cap) * self.logit_cap if self.logit_cap else scaled
            return capped + load(mask.split(1, groups))

        keys, values = (each.insert_axis(2, groups[1]) for each in (keys, values))
        return attention(result.split(1, groups), queries.split(1, groups), keys, values, score)


class UpdateExternalKvCache(
    Operator, name="odml.update_external_kv_cache", inputs=5, outputs=2, types=(F32,)
):
    """Writes new rows into two caches. A position below the one before starts the padding, which it omits."""

    def infer(self, node: Node) -> list[Shape]:
        cache, _, places, *_ = node.inputs
        require(cache.rank == 4 and cache.shape[0] == 1, f"{cache} must be [1, length, heads, depth]")
        expect("positions", places, (places.size,), I64)
        for each in node.inputs[:2]:
            expect("caches", each, cache.shape, F32)
        for each in node.inputs[3:]:
            expect("new rows", each, (1, places.size, *cache.shape[2:]), F32)
        require_same_type(cache, *node.outputs)
        return [cache.shape] * 2

    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        return (0, node.inputs[0].shape[1] - 1) if position == 2 else None

    def reference(self, node: Node, *arrays: np.ndarray) -> list[np.ndarray]:
        caches, places, length = [each.copy() for each in arrays[:2]], arrays[2], node.inputs[0].shape[1]
        for row, place in enumerate(places):
            if row and place < places[row - 1]:
                break
            require(0 <= place < length, f"position {place} is outside the {length} rows of its caches")
            for cache, new in zip(caches, arrays[3:], strict=True):
                cache[0, place] = new[0, row]
        return caches

    def lower(self, node: Node) -> Iterator[Primitive]:
        places, length = View.of(node.inputs[2]), node.inputs[0].shape[1]
        (count,), width = places.shape, math.prod(node.inputs[0].shape[2:])
        used = scalar(count, I32)
        if count > 1:
            earlier, later = places.along(0, slice(-1)), places.along(0, slice(1, None))
            ends = select(load(later) < load(earlier), position(later.shape, 0) + 1, count)
            yield Reduction(later.shape, store(end := Tensor((1,), I32), ends.reduce("min")), (0,))
            used = load(end)
        wanted = position((count, 1), 0) < used
        row = checked(select(wanted, load(places.insert_axis(1)), 0), length, node.index).cast(I32)
        for cache, new, result in zip(node.inputs, node.inputs[3:], node.outputs, strict=False):
            yield assign(result, View.of(cache))
            target = View.of(result).with_axes([(count, 0), (width, 1)])
            yield scatter(target, row * width, load(View.of(new, target.shape)), 1, wanted)
