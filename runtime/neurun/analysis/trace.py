"""Steps through a specialised graph on the operators' NumPy meanings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neurun.compiler.graph.blas import numpy_settings
from neurun.compiler.graph.folding import run_eagerly, run_node
from neurun.compiler.graph.linked import Branch, Deferred, Nesting
from neurun.compiler.graph.specialize import specialize
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import Tensor

Arrays = list[np.ndarray]


class NodeRun(NamedTuple):
    node: Node
    inputs: Arrays  # Variables as they were before the node changed them.
    outputs: Arrays


class Tracer:
    """`run` computes a node whose shapes are known.

    With `record`, `steps` gains the nodes that ran, inside control flow too; of a loop, the first pass.
    """

    def __init__(self, run: Callable[[Node, Arrays], Arrays] = run_node, record: bool = False) -> None:
        self._run = run
        self._record = record
        self.steps: list[NodeRun] = []
        self.escaping: set[Tensor] = set()  # What is read by control flow, or leaves a graph.
        self.first_non_finite: NodeRun | None = None
        self.first_accident: NodeRun | None = None  # It gave a NaN, or an infinity from finite operands.

    def run(self, graph: Graph, inputs: Sequence[np.ndarray]) -> Arrays:
        pairs = zip(graph.inputs, inputs, strict=True)
        given = [array.copy() if tensor.variable else array for tensor, array in pairs]
        with numpy_settings():
            return self._graph(graph, given, self._record)

    def _graph(self, graph: Graph, inputs: Arrays, keep: bool) -> Arrays:
        values = dict(zip(graph.inputs, inputs, strict=True))
        last_readers = {each: node for node in graph.nodes for each in node.inputs}
        outputs = set(graph.outputs)
        for node in graph.nodes:
            arrays = [values[each] if each.data is None else each.data for each in node.inputs]
            results = (
                self._nested(node, arrays, keep)
                if isinstance(node.op, Nesting)
                else self._node(node, arrays, keep)
            )
            values.update(zip(node.outputs, results, strict=True))
            for each in set(node.inputs) - outputs:
                if last_readers[each] is node:
                    values.pop(each, None)
        if keep:
            self.escaping.update(graph.outputs)
        return [values[each] if each.data is None else each.data for each in graph.outputs]

    def _node(self, node: Node, arrays: Arrays, keep: bool) -> Arrays:
        before = [x.copy() if each.variable else x for each, x in zip(node.inputs, arrays, strict=True)]
        run = run_eagerly if node.is_dynamic else self._run
        step = NodeRun(node, before, run(node, arrays))
        if keep:
            self.steps.append(step)
        if self._record and not self.first_accident and any(map(count_non_finite, step.outputs)):
            self.first_non_finite = self.first_non_finite or step
            if any(map(has_nan, step.outputs)) or not any(map(count_non_finite, before)):
                self.first_accident = step
        return step.outputs

    def _nested(self, node: Node, arrays: Arrays, keep: bool) -> Arrays:
        def call(graph: Graph, inputs: Arrays, keep: bool, sizes: Sequence[int] = ()) -> Arrays:
            known = [each if at in sizes else each.shape for at, each in enumerate(inputs)]
            passed = [each for at, each in enumerate(inputs) if at not in sizes]
            return self._graph(specialize(graph, known), passed, keep)

        assert isinstance(node.op, Nesting)
        if keep:
            self.escaping.update(node.inputs)
        if isinstance(node.op, Branch):
            return call(node.op.graphs[0 if arrays[0].item() else 1], arrays[1:], keep)
        if isinstance(node.op, Deferred):
            return call(node.op.graphs[0], arrays, keep, node.op.sizes)
        while arrays[0].item():
            arrays, keep = call(node.op.graphs[0], arrays, keep), False
        return arrays


def has_nan(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" and bool(np.isnan(array).any())


def count_non_finite(array: np.ndarray) -> int:
    return int(np.count_nonzero(~np.isfinite(array))) if array.dtype.kind in "fc" else 0
