"""Random operators. They draw from Philox-4x32-10 as TensorFlow does, so a seed gives LiteRT's numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from neurun.ir.graph import Node
from neurun.ir.tensor import F32, F64, I32, I64, U32, U64, Shape, Tensor
from neurun.ops.base.common import FLOATS, require_rank
from neurun.ops.base.movement import Bounds, counted, require_integers, sizes, stored_sizes
from neurun.ops.base.operator import Operator, option, require

_WORD = 2**32 - 1


def _words(value: int) -> tuple[int, int]:
    return value & _WORD, value >> 32 & _WORD


def philox(key: int, stream: int, first: int, count: int) -> np.ndarray:
    """`count` words, from the block numbered `first`. The key, stream and block number have 64 bits each."""
    blocks = np.arange(-(-count // 4), dtype=U64) + np.uint64(first % 2**64)
    a, b, c, d = blocks & _WORD, blocks >> 32, *(np.full_like(blocks, word) for word in _words(stream))
    key_low, key_high = _words(key)
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = right >> 32 ^ b ^ key_low, right & _WORD, left >> 32 ^ d ^ key_high, left & _WORD
        key_low, key_high = key_low + 0x9E3779B9 & _WORD, key_high + 0xBB67AE85 & _WORD
    return np.stack([a, b, c, d], 1).astype(U32).reshape(-1)[:count]


def _uniform(words: np.ndarray) -> np.ndarray:
    """The low 23 bits are the mantissa of a float32 in [1, 2)."""
    return (words & 0x7FFFFF | 0x3F800000).view(F32) - 1


class Sampling(Operator, tag=114, pure=False):
    """Zero seeds are seeds like any other, where LiteRT would take the system's: results must repeat."""

    seed: int = option(0, "int64", default=0)
    seed2: int = option(1, "int64", default=0)

    def private_state(self) -> list[Tensor]:
        """The count of blocks drawn. The reader adds it as a last input, so each run draws new numbers."""
        return [Tensor((), I64, "random_position", variable=True)]

    def draw(self, arrays: tuple[Any, ...], count: int, skip: int | None = None) -> np.ndarray:
        drawn = arrays[self.state[0]] if len(arrays) > self.state[0] else np.zeros((), I64)
        require(drawn.shape == () and drawn.dtype == I64, "it has too many inputs")
        key, stream = np.array([self.seed, self.seed2]).astype(I32).tolist()  # LiteRT keeps 32 bits of each.
        words = philox(key, stream, int(drawn), count)
        drawn += -(-count // 4) if skip is None else skip
        return words


class RandomFill(Sampling, inputs=(1, 2), state=(1,)):
    def infer(self, node: Node) -> list[Shape]:
        require(node.output.dtype == F32, "its output must be float32")
        return [sizes(node.inputs[0])]

    def input_range(self, node: Node, position: int) -> Bounds:
        return stored_sizes(node, 0)


class RandomUniform(RandomFill, name="RANDOM_UNIFORM", code=148):
    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return _uniform(self.draw(arrays, node.output.size)).reshape(node.output.shape)


class RandomStandardNormal(RandomFill, name="RANDOM_STANDARD_NORMAL", code=146):
    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        count = node.output.size
        first, second = _uniform(self.draw(arrays, count + count % 2)).reshape(-1, 2).T
        radius, angle = (
            np.sqrt(-2 * np.log(np.maximum(first, 1e-7))),
            (2 * np.pi * second.astype(F64)).astype(F32),
        )
        pairs = np.stack([np.sin(angle) * radius, np.cos(angle) * radius], 1)
        return pairs.reshape(-1)[:count].reshape(node.output.shape)


class Multinomial(Sampling, name="MULTINOMIAL", code=149, inputs=(2, 3), state=(2,), types=FLOATS):
    def infer(self, node: Node) -> list[Shape]:
        logits = node.inputs[0]
        require_rank(logits, 2)
        require(node.output.dtype in (I32, I64), "its output must be int32 or int64")
        (samples,) = counted(node.inputs[1], 1)
        require(samples >= 0 and logits.shape[1], f"it cannot draw {samples} samples from {logits}")
        return [(logits.shape[0], samples)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        batch, samples = node.output.shape
        words = self.draw(arrays, 2 * batch * samples, skip=batch * -(-samples // 4) * 2048).astype(U64)
        fractions = ((words[::2] & 0xFFFFF) << 32 | words[1::2]).reshape(batch, samples) * 2.0**-52
        logits = np.where(np.isfinite(arrays[0]), arrays[0], -np.inf).astype(F64)
        totals = np.cumsum(np.exp(logits - logits.max(1, keepdims=True)), 1)
        result = np.empty(node.output.shape, node.output.dtype)
        for row, total in enumerate(totals):
            result[row] = np.searchsorted(total, fractions[row] * total[-1], "right")
        return result

    def input_range(self, node: Node, position: int) -> Bounds:
        return (max(sum(node.output.shape[1:]), 1),) * 2 if position == 1 else None


class StatelessRandomUniform(Operator, name="StatelessRandomUniform", inputs=2):
    def infer(self, node: Node) -> list[Shape]:
        spelled, seeds = node.inputs
        require_integers(seeds)
        require(seeds.size == 2 and node.output.dtype == F32, "it takes two seeds, and makes float32")
        return [sizes(spelled)]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        first, second = arrays[1].reshape(-1).tolist()
        key, stream = philox(0x02461E29_3EC8F720, second, first, 4).view(U64).tolist()
        return _uniform(philox(key, stream, 0, node.output.size)).reshape(node.output.shape)

    def input_range(self, node: Node, position: int) -> Bounds:
        return None if position else stored_sizes(node, 0)
