"""Operators that find, rank or bin elements."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from neurun.ir.evaluate import reduction_identity
from neurun.ir.expr import load, lookup, maximum, position, scalar, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, Reduction, assign, store
from neurun.ir.tensor import BOOL, F32, F64, I32, I64, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import NUMBERS, real, require_rank, require_same_type
from neurun.ops.base.movement import Bounds, counted, require_integers
from neurun.ops.base.operator import NoLoweringError, Operator, option, require

MOST_ROUNDS = 16


class Where(Operator, name="WHERE", code=109, tag=85, types=(BOOL, *NUMBERS)):
    """The coordinates of the elements that are not zero."""

    def infer(self, node: Node) -> list[Shape]:
        require_integers(node.output)
        return [(int(np.count_nonzero(node.inputs[0].value)), node.inputs[0].rank)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.argwhere(arrays[0]).astype(node.output.dtype)


class Unique(Operator, name="UNIQUE", code=103, tag=80, outputs=2):
    """The distinct values in order of first appearance, and where each element is among them."""

    idx_out_type: int = option(0, "int8", default=2)

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require_rank(source, 1)
        require_same_type(source, node.output)
        require_integers(node.outputs[1])
        return [np.unique(source.value).shape, source.shape]

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        _, first, sorted_places = np.unique(arrays[0], return_index=True, return_inverse=True)
        places = np.argsort(np.argsort(first))[sorted_places]
        return [arrays[0][np.sort(first)], places.astype(node.outputs[1].dtype)]


class TopKV2(Operator, name="TOPK_V2", code=48, tag=34, inputs=2, outputs=2, types=NUMBERS):
    """Of equal values, the earlier comes first. NaN ranks as minus infinity."""

    scale_rule = "kept"

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require_same_type(source, node.output)
        require_integers(node.outputs[1])
        (count,) = counted(node.inputs[1], 1)
        require(source.rank and 0 <= count <= source.shape[-1], f"{source} has no top {count}")
        return [(*source.shape[:-1], count)] * 2

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        source, count = arrays[0], node.output.shape[-1]
        falling = -np.fmax(source, -np.inf) if source.dtype.kind == "f" else ~source
        if source.shape[-1] > 8 * count > 0:
            # Only the best are sorted: those above the last one, and the first of those that equal it.
            last = np.partition(falling, count - 1)[..., count - 1 : count]
            best = falling <= last
            if np.count_nonzero(best) > node.output.size:
                ties = falling == last
                room = count - np.count_nonzero(falling < last, -1, keepdims=True)
                best &= ~ties | (ties.cumsum(-1) <= room)
            places = (np.flatnonzero(best) % source.shape[-1]).reshape(node.output.shape)
            order = np.take_along_axis(
                places, np.argsort(falling[best].reshape(places.shape), kind="stable"), -1
            )
        else:
            order = np.argsort(falling, kind="stable")[..., :count]
        return [np.take_along_axis(source, order, -1), order.astype(node.outputs[1].dtype)]

    def lower(self, node: Node) -> Iterable[Primitive]:
        """Each round finds the best element that ranks after the one before."""
        source, (values, indices) = node.inputs[0], node.outputs
        if values.shape[-1] > MOST_ROUNDS:
            raise NoLoweringError(f"past {MOST_ROUNDS} results, sorting is faster")
        key = load(source)
        if source.dtype.kind == "f":
            key = maximum(-np.inf, real(source))
        elif source.dtype.itemsize < 4:
            key = key.cast(I32)
        place, length = position(source.shape, -1), source.shape[-1]
        keys, places = Tensor(values.shape, key.dtype), Tensor(values.shape, I32)
        eligible = scalar(True, BOOL)
        for rank in range(values.shape[-1]):
            best_key, best_place = (View.of(each).along(-1, slice(rank, rank + 1)) for each in (keys, places))
            best = select(eligible, key, reduction_identity("max", key.dtype)).reduce("max")
            first = select(eligible & key.equals(best), place, length - 1).reduce("min")
            yield Reduction(
                source.shape, store(best_key, best) + store(best_place, first), (source.rank - 1,)
            )
            eligible = (key < load(best_key)) | (key.equals(load(best_key)) & (place > load(best_place)))
        yield assign(values, lookup(View.of(source).along(-1, slice(1)), load(places)))
        yield assign(indices, load(places).cast(indices.dtype))

    def input_range(self, node: Node, position: int) -> Bounds:
        count = min([max(sum(node.output.shape[-1:]), 1), *node.inputs[0].shape[-1:]])
        return (count, count) if position else None


class Bucketize(Operator, name="BUCKETIZE", code=147, tag=115, types=(F32, F64, I32, I64)):
    """How many of the boundaries each element has reached."""

    boundaries: tuple[float, ...] = option(0, "float32[]", default=())

    def _boundaries(self, node: Node) -> np.ndarray:
        return np.array(self.boundaries, F32).astype(F64 if node.inputs[0].dtype == F64 else F32)

    def infer(self, node: Node) -> list[Shape]:
        require(node.output.dtype == I32, "its output must be int32")
        boundaries = self._boundaries(node)
        require((boundaries[1:] >= boundaries[:-1]).all(), "its boundaries must be sorted")
        return [node.inputs[0].shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        boundaries = self._boundaries(node)
        return np.asarray(np.searchsorted(boundaries, arrays[0].astype(boundaries.dtype), "right"), I32)

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, boundaries = node.inputs[0], Tensor.constant(self._boundaries(node))
        value = load(View.of(source).insert_axis(source.rank)).cast(boundaries.dtype)
        reached = (~(value < load(boundaries))).cast(I32).reduce("add")
        target = View.of(node.output).insert_axis(source.rank)
        yield Reduction((*source.shape, boundaries.size), store(target, reached), (source.rank,))
