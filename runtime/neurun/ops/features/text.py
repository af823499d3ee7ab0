"""Operators that turn text into n-grams and features."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import numpy as np

from neurun import limits
from neurun.ir.graph import Node
from neurun.ir.tensor import F32, F64, I32, STRING, Shape
from neurun.ops.base.operator import Operator, option, require
from neurun.ops.features.fingerprint import fingerprint64


class SkipGram(Operator, name="SKIP_GRAM", code=30, tag=18, types=(STRING,)):
    ngram_size: int = option(0, "int32", default=0)
    max_skip_size: int = option(1, "int32", default=0)
    include_all_ngrams: bool = option(2, "bool", default=False)

    def _grams(self, sentence: bytes) -> list[bytes]:
        words = sentence.split()
        if len(words) < self.ngram_size:
            return []
        level: list[tuple[int, ...]] = [(first,) for first in range(len(words))]
        found = level
        reach = min(self.max_skip_size + 1, len(words))
        for size in range(2, self.ngram_size + 1):
            limits.check_count(
                "the number of words in n-grams",
                (len(found) + len(level) * reach) * size,
                limits.MAX_GRAM_WORDS,
            )
            level = [
                (*gram, following)
                for gram in level
                for following in range(gram[-1] + 1, min(gram[-1] + 1 + reach, len(words)))
            ]
            found = found + level if self.include_all_ngrams else level
        # LiteRT lists an n-gram after those that extend it.
        return [
            b" ".join(words[at] for at in gram)
            for gram in sorted(found, key=lambda gram: (*gram, len(words)))
        ]

    def infer(self, node: Node) -> list[Shape]:
        require(node.inputs[0].size and node.output.dtype == STRING, "it turns one string into strings")
        require(self.ngram_size > 0 and self.max_skip_size >= 0, "its n-gram or skip size is too small")
        return [(len(self._grams(node.inputs[0].value.flat[0])),)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.array(self._grams(arrays[0].flat[0]), STRING)


class ProjectionType(IntEnum):
    UNKNOWN = 0
    SPARSE = 1
    DENSE = 2


class LshProjection(Operator, name="LSH_PROJECTION", code=15, tag=4, inputs=(2, 3), optional=(2,), main=1):
    """Each seed gives one bit: the sign of the weighted sum of its hashes with the input's rows."""

    type: ProjectionType = option(0, ProjectionType, default=ProjectionType.UNKNOWN)

    def infer(self, node: Node) -> list[Shape]:
        (seeds, source), weights = node.inputs[:2], node.optional(2)
        require(self.type != ProjectionType.UNKNOWN, "its type must be SPARSE or DENSE")
        require(
            seeds.dtype.kind == "f" and seeds.rank == 2 and seeds.shape[1] <= 32, f"{seeds} are not seeds"
        )
        require(source.rank and source.dtype != STRING, f"{source} must have rows of numbers")
        require(node.output.dtype == I32, "its output must be int32")
        if weights:
            require(
                weights.dtype.kind == "f" and weights.shape == source.shape[:1],
                f"{weights} do not fit {source}",
            )
        return [seeds.shape[:1] if self.type == ProjectionType.SPARSE else (seeds.size,)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        seeds, rows = arrays[0].astype(F32), [row.tobytes() for row in arrays[1]]
        weights = arrays[2].astype(F64).tolist() if node.optional(2) else [1.0] * len(rows)

        def bit(seed: bytes) -> bool:
            return (
                sum(weight * fingerprint64(seed + row) for weight, row in zip(weights, rows, strict=True)) > 0
            )

        bits = np.array([bit(seed.tobytes()) for seed in seeds.flat], np.int64)
        if self.type == ProjectionType.DENSE:
            return bits.astype(I32)
        functions, width = seeds.shape
        codes = (bits.reshape(seeds.shape) << np.arange(width)[::-1]).sum(1)
        return (codes + (np.arange(functions) << width)).astype(I32)
