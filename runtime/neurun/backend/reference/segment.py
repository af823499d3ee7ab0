"""A segment that is its own graph, run node by node."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter_ns

import numpy as np

from neurun.compiler.graph.blas import numpy_settings
from neurun.compiler.graph.folding import run_node
from neurun.ir.graph import Graph
from neurun.ir.tensor import Tensor
from neurun.plan.backend import Control, Runner, Segment
from neurun.records import KernelInfo


class ReferenceSegment(Segment):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.kernels = [KernelInfo(node.op.name, (node.index,), 0) for node in graph.nodes]

    def load(self, control: Control) -> Runner:
        return ReferenceRunner(self.graph, control)


class ReferenceRunner(Runner):
    def __init__(self, graph: Graph, control: Control) -> None:
        self._graph = graph
        self._control = control
        self._edges = {each: np.empty(each.shape, each.dtype) for each in graph.inputs + graph.outputs}
        self.inputs = [self._edges[tensor] for tensor in graph.inputs]
        self.outputs = [self._edges[tensor] for tensor in graph.outputs]
        last_use = {each: at for at, node in enumerate(graph.nodes) for each in node.inputs + node.outputs}
        self._expiring: list[list[Tensor]] = [[] for _ in graph.nodes]
        for tensor, position in last_use.items():
            if tensor.data is None and tensor not in self._edges:
                self._expiring[position].append(tensor)

    def run(self) -> None:
        self.run_timed()

    def run_timed(self) -> list[tuple[int, int]]:
        began = perf_counter_ns()
        with numpy_settings():
            return [(start - began, perf_counter_ns() - began) for start in self._each_node()]

    def _each_node(self) -> Iterator[int]:
        """Runs one node at a time, and yields when it started."""
        values = dict(self._edges)
        for node, expiring in zip(self._graph.nodes, self._expiring, strict=True):
            if self._control.cancel.value:
                return
            start = perf_counter_ns()
            results = run_node(node, [values.get(tensor, tensor.data) for tensor in node.inputs])
            for tensor, result in zip(node.outputs, results, strict=True):
                if tensor in self._edges:
                    self._edges[tensor][...] = result
                else:
                    values[tensor] = result
            for tensor in expiring:
                del values[tensor]
            yield start
