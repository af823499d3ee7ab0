"""Plans one block of memory for all the tensors of a segment."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from neurun.compiling import checkpoint
from neurun.ir.graph import Graph
from neurun.ir.tensor import Tensor
from neurun.ir.view import ceil_div

MAX_SEARCHED = 64


class Arena(NamedTuple):
    offsets: dict[Tensor, int]  # In bytes, for every tensor that is not constant.
    size: int


class _Heap:
    """First fit, so that a new tensor lands on memory that is still in cache."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, length: int) -> int:
        # A wide graph can leave any number of small gaps, so only the first and the last few are tried.
        count = len(self._gaps)
        for position in chain(
            range(min(count, MAX_SEARCHED)), range(max(MAX_SEARCHED, count - MAX_SEARCHED), count)
        ):
            start, end = self._gaps[position]
            if end - start >= length or end == self.size:
                self._gaps[position : position + 1] = [(start + length, end)] if start + length < end else []
                break
        else:
            start = self.size
        self.size = max(self.size, start + length)
        return start

    def give(self, start: int, end: int) -> None:
        first = last = bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]


class _Shelves:
    """Reuses a block for a tensor of about its size, the latest freed first, or else for a smaller one."""

    SLACKS = (1.2, 5)

    def __init__(self, alignment: int) -> None:
        self.size = 0
        self._alignment = alignment
        self._taken: dict[int, range] = {}  # By where the tensor starts.
        self._free: list[range] = []

    def take(self, length: int) -> int:
        latest = self._free[: -MAX_SEARCHED - 1 : -1]
        block = next((b for slack in self.SLACKS for b in latest if length <= len(b) <= length * slack), None)
        if block:
            del self._free[-1 - latest.index(block)]
        else:
            block, self.size = range(self.size, self.size + length), self.size + length
        start = block.start + (len(block) - length) // (2 * self._alignment) * self._alignment
        self._taken[start] = block
        return start

    def give(self, start: int, end: int) -> None:
        self._free.append(self._taken.pop(start))


def updated_ports(graph: Graph) -> dict[int, int]:
    """For each output that is one of the inputs, updated where it lies: that input's position."""
    positions = {tensor: at for at, tensor in enumerate(graph.inputs)}
    return {at: positions[tensor] for at, tensor in enumerate(graph.outputs) if tensor in positions}


def plan_arena(
    graph: Graph, kernels: Sequence[Iterable[Tensor]], alignment: int = 64, spare: int = 0
) -> Arena:
    """`kernels` lists the tensors that each one touches. The graph's inputs and outputs get places too.

    With `spare` bytes to spend, tensors that share memory have the same middle. Threads that divide each
    tensor alike then go on owning the same cache lines.
    """
    moments = [graph.inputs, *kernels, graph.outputs]
    first: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    for moment, tensors in enumerate(moments):
        for tensor in tensors:
            if tensor.data is None:
                first.setdefault(tensor, moment)
                last[tensor] = moment
    born, dead = defaultdict(list), defaultdict(list)
    for tensor in first:
        born[first[tensor]].append(tensor)
        dead[last[tensor]].append(tensor)

    def length(tensor: Tensor) -> int:
        return ceil_div(max(tensor.nbytes, 1), alignment) * alignment

    def place(heap: _Heap | _Shelves) -> Arena:
        offsets = {}
        for moment in range(len(moments)):
            checkpoint()
            for tensor in born[moment]:
                offsets[tensor] = heap.take(length(tensor))
            for tensor in dead[moment]:
                heap.give(offsets[tensor], offsets[tensor] + length(tensor))
        return Arena(offsets, heap.size)

    tight = place(_Heap())
    return roomy if spare and (roomy := place(_Shelves(alignment))).size <= tight.size + spare else tight
