"""Attention in the ways that converters spell it."""

from typing import NamedTuple

import numpy as np

from neurun.ir.tensor import BOOL, F32
from neurun.ops.table import OPERATORS
from tests.support.models import Builder, random_array

LOWEST = np.finfo(F32).min
CHOICES = {
    "batch": [1, 1, 2],
    "heads": [1, 2, 3],
    "group": [1, 1, 2, 3],
    "queries": [1, 1, 2, 5, 9, 17, 49, 64, 70, 97, 126],
    "keys": [2, 17, 64, 65, 128, 150, 200],
    "depth": [3, 8, 16, 20, 64],
    "channels": [2, 8, 19, 32],
    "key_order": [(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)],
    "value_order": [(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)],
    "grouping": ["broadcast", "ones", "rows"],
    "scaled": ["queries", "both", "scores", "beta"],
    "mask": ["none", "added", "added", "constant", "select", "padding", "flags"],
    "hidden": [-np.inf, LOWEST, -1e9],
    "new": [0, 0, 1, 70],
    "cap": [0, 0, 5.0],
    "whole_softmax": [True, True, False],
}


class Spelling(NamedTuple):
    batch: int = 1
    heads: int = 2  # Of keys and values...
    group: int = 1  # ...each of which serves so many of queries.
    queries: int = 1
    keys: int = 200
    depth: int = 16
    channels: int = 16
    key_order: tuple = (0, 1, 2, 3)  # In which [batch, heads, keys, depth] are stored.
    value_order: tuple = (0, 1, 2, 3)
    grouping: str = "broadcast"
    scaled: str = "scores"
    mask: str = "added"
    hidden: float = -np.inf
    new: int = 0  # So many last positions are made from the first, and concatenated to the rest.
    cap: float = 0
    whole_softmax: bool = True

    @staticmethod
    def drawn(rng):
        return Spelling(**{name: each[rng.integers(len(each))] for name, each in CHOICES.items()})

    def window(self, rng):
        """Whether each query sees each key: a stretch that moves on by one for each query."""
        ends = rng.integers(self.keys) + np.arange(self.queries)[:, None]
        ends, keys = ends.clip(max=self.keys - 1), np.arange(self.keys)
        return (keys <= ends) & (keys >= ends - rng.choice([5, 70, self.keys]))

    def arrays(self, rng, seen):
        """The model's inputs: queries, keys, values and any mask."""
        heads = (self.batch, self.heads, self.keys)
        arrays = [
            random_array(rng, (self.batch, self.queries, self.heads * self.group, self.depth)),
            random_array(rng, (*heads, self.depth)).transpose(self.key_order).copy(),
            random_array(rng, (*heads, self.channels)).transpose(self.value_order).copy(),
        ]
        added = np.where(seen, random_array(rng, seen.shape), self.hidden).astype(F32)
        masks = {"added": added, "select": seen, "padding": added[:1], "flags": seen[:1].astype(F32)}
        return [*arrays, masks[self.mask]] if self.mask in masks else arrays

    def model(self, arrays, seen):
        return _Writer(self).model(arrays, seen)


class _Writer:
    def __init__(self, spelling):
        self.how, self.builder = spelling, Builder()
        self.in_rows = spelling.grouping == "rows"  # A group's heads are further rows of one product.

    def op(self, name, *operands, output=None, **options):
        return self.builder.add(OPERATORS[name](**options), *operands, output=output)

    def model(self, arrays, seen):
        how, scale = self.how, self.how.depth**-0.5
        queries, keys, values, *mask = (self.builder.input(each.shape, each.dtype) for each in arrays)
        queries = self.op("TRANSPOSE", queries, [0, 2, 1, 3])
        keys, values = self.repeated(keys, how.key_order), self.repeated(values, how.value_order)
        if how.scaled == "both":
            queries, keys = (self.op("MUL", each, scale**0.5) for each in (queries, keys))
        elif how.scaled == "queries":
            queries = self.op("MUL", queries, scale)
        if self.in_rows:
            queries = self.op("RESHAPE", queries, [how.batch, how.heads, -1, how.depth])
        scores = self.op("BATCH_MATMUL", queries, keys, adj_y=True)
        if how.scaled == "scores":
            scores = self.op("DIV", scores, 1 / scale)
        if how.cap:
            scores = self.op("MUL", self.op("TANH", self.op("DIV", scores, how.cap)), how.cap)
        shares = self.softmax(self.masked(scores, seen, *mask), scale if how.scaled == "beta" else 1.0)
        mixed = self.op("BATCH_MATMUL", shares, values)
        mixed = self.op("RESHAPE", mixed, [how.batch, -1, how.queries, how.channels])
        return self.builder.model(self.op("TRANSPOSE", mixed, [0, 2, 1, 3]))

    def repeated(self, cache, order):
        how = self.how
        cache = self.op("TRANSPOSE", cache, np.argsort(order).tolist())
        if 0 < how.new < how.keys:
            past, new = (
                self.op("SLICE", cache, [0] * 4, [-1, -1, n, -1]) for n in (how.keys - how.new, how.new)
            )
            cache = self.op("CONCATENATION", past, self.op("NEG", new), axis=2)
        if self.in_rows or how.group == 1:
            return cache
        batch, heads, *rest = cache.shape
        cache, shape = self.op("RESHAPE", cache, [batch, heads, 1, *rest]), [batch, heads, how.group, *rest]
        if how.grouping == "ones":
            cache = self.op("MUL", cache, np.ones((how.group, 1, 1), F32))
        else:
            cache = self.op("BROADCAST_TO", cache, shape)
        return self.op("RESHAPE", cache, [batch, -1, *rest])

    def masked(self, scores, seen, mask=None):
        how = self.how
        if how.mask == "none":
            return scores
        if how.mask == "constant":
            mask = np.where(seen, 0, how.hidden).astype(F32)
        elif how.mask == "flags":
            mask = self.op("MUL", self.op("SUB", 1.0, mask), max(how.hidden, LOWEST))
        if self.in_rows and mask.shape[0] > 1:
            mask = self.op("CONCATENATION", *[mask] * how.group, axis=0)
        if mask.dtype == BOOL:
            return self.op("SELECT_V2", mask, scores, np.float32(how.hidden), output=F32)
        return self.op("ADD", scores, mask)

    def softmax(self, scores, beta):
        if self.how.whole_softmax:
            return self.op("SOFTMAX", scores, beta=beta)
        gaps = self.op("SUB", scores, self.op("REDUCE_MAX", scores, [3], keep_dims=True))
        powers = self.op("EXP", self.op("MUL", gaps, beta))
        return self.op("DIV", powers, self.op("SUM", powers, [3], keep_dims=True))
