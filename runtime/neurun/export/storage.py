"""Where an exported model's things lie: its weights in the file, and all else in a context's memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.runtime.segment import Image


class Extent(NamedTuple):
    """An offset or a size in a context's memory, which grows with its threads."""

    fixed: int = 0
    per_thread: int = 0

    def plus(self, fixed: int, per_thread: int = 0) -> Extent:
        return Extent(self.fixed + fixed, self.per_thread + per_thread)


class MemoryPlan:
    def __init__(self) -> None:
        self.size = Extent()

    def reserve(self, size: int, per_thread: int = 0, alignment: int = CACHE_LINE) -> Extent:
        start = self.size.plus(-self.size.fixed % alignment)
        self.size = start.plus(max(size, 1) + -max(size, 1) % CACHE_LINE, per_thread)
        return start


class JoinedWeights:
    """One copy of each stretch that any of the segments reads."""

    def __init__(self, images: Sequence[Image]) -> None:
        blocks, spans = {}, defaultdict(list)
        for weights in (image.weights for image in images):
            for _, number, place, size in weights.spans.tolist():
                if size:
                    blocks[key := weights.blocks[number].ctypes.data] = weights.blocks[number]
                    spans[key].append((place, place + size))
        self.parts: list[np.ndarray] = []
        for key, found in spans.items():
            merged: list[list[int]] = []
            for start, end in sorted(found):
                if merged and start <= merged[-1][1]:
                    merged[-1][1] = max(merged[-1][1], end)
                else:
                    merged.append([start, end])
            self.parts += [blocks[key][start:end] for start, end in merged]
        self.nbytes = sum(part.size for part in self.parts)

    def offsets(self, addresses: np.ndarray) -> np.ndarray:
        """Where the weights that lie at these addresses of this process will lie in the file's."""
        sizes = np.array([part.size for part in self.parts] or [0])
        starts = np.array([part.ctypes.data for part in self.parts] or [0])
        order = np.argsort(starts)
        which = order[np.searchsorted(starts[order], addresses, "right") - 1]
        inside = addresses - starts[which]
        # An empty tensor lies in no part, and its address must not reach the file.
        return np.where(
            (inside >= 0) & (inside < sizes[which]), (np.cumsum(sizes) - sizes)[which] + inside, 0
        )
