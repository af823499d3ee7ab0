"""Places every tensor in one of two device buffers: the arena, or the weights."""

from __future__ import annotations

import numpy as np

from neurun.backend.opencl.codegen.kernel import TileTask
from neurun.backend.opencl.target import LINE_BYTES
from neurun.compiler.memory import plan_arena
from neurun.ir.graph import Graph
from neurun.ir.tensor import Tensor
from neurun.ir.view import ceil_div
from neurun.plan.packer import Packer
from neurun.plan.weights import PackedWeights


def _padded(nbytes: int) -> int:
    """Whole cache lines. It also makes the quad around any element safe to read."""
    return ceil_div(nbytes, LINE_BYTES) * LINE_BYTES


class Layout:
    """The arena holds outputs, status, inputs, updated inputs, poisoned tensors and then the rest."""

    def __init__(self, graph: Graph, stages: list[list[TileTask]], poisoned: list[Tensor]) -> None:
        self.offsets: dict[Tensor, int] = {}
        self.arena_bytes = self.weight_bytes = 0
        self._constants: list[Tensor] = []
        updated = set(graph.inputs) & set(graph.outputs)
        self._reserve([tensor for tensor in graph.outputs if tensor not in updated])
        self.status = self.add_bytes(LINE_BYTES)
        self._reserve([tensor for tensor in graph.inputs if tensor not in updated])
        start = self.arena_bytes
        self._reserve(graph.inputs)
        self.updated = (start, self.arena_bytes)
        self._reserve(poisoned)
        self.poisoned = range(self.updated[1], self.arena_bytes)

        steps = [
            [each for task in stage for each in task.tensors if each not in self.offsets] for stage in stages
        ]
        inner = plan_arena(Graph([], [], []), steps, LINE_BYTES)
        self.offsets |= {tensor: self.arena_bytes + offset for tensor, offset in inner.offsets.items()}
        self.arena_bytes += inner.size
        self.first_used: list[tuple[int, int]] = []  # The bytes of weights that each stage is first to read.
        for tensors in steps:
            start = self.weight_bytes
            for tensor in tensors:
                if tensor not in self.offsets:
                    self.add_constant(tensor)
            self.first_used.append((start, self.weight_bytes))

    def _reserve(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self.offsets:
                self.offsets[tensor] = self.add_bytes(tensor.nbytes)

    def add_bytes(self, count: int) -> int:
        start = self.arena_bytes
        self.arena_bytes += _padded(count)
        return start

    def add_constant(self, tensor: Tensor) -> int:
        self._constants.append(tensor)
        self.offsets[tensor] = self.weight_bytes
        self.weight_bytes += _padded(tensor.nbytes)
        return self.offsets[tensor]

    def arguments(self, task: TileTask) -> list[int]:
        return [
            self.offsets[each[0]] + each[1] if isinstance(each, tuple) else each for each in task.arguments
        ]

    def weights(self) -> PackedWeights:
        with Packer(LINE_BYTES) as packer:
            for tensor in self._constants or [Tensor.constant(np.zeros(1))]:  # A buffer cannot be empty.
                packer.add(tensor)
            return packer.finish()
