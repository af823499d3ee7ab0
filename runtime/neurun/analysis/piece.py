"""Cuts operators out of a traced model, as a model of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neurun.analysis.trace import Arrays, NodeRun, Tracer
from neurun.compiler.graph.linked import written
from neurun.compiler.graph.partition import cut
from neurun.config import OP_PREFIX
from neurun.frontend.circle import write_model
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import Tensor
from neurun.ops.table import OPERATORS
from neurun.placement.backends import REFERENCE


class Piece(NamedTuple):
    graph: Graph
    inputs: Arrays  # The reference's values at the cut.
    expected: Arrays
    settings: dict[str, str]  # Those that compile it as it was compiled in the whole model.

    @property
    def input_names(self) -> list[str]:
        return [tensor.name for tensor in self.graph.inputs]

    @property
    def output_names(self) -> list[str]:
        return [tensor.name for tensor in self.graph.outputs]

    def to_bytes(self) -> bytes:
        """The contents of a circle file."""
        return write_model(Model([self.graph]))


def stands_alone(node: Node) -> bool:
    """Whether a model file could hold it, with fixed shapes. Linking adds nodes that none could."""
    declared = type(node.op) is OPERATORS.get(node.op.name)
    return declared and not node.is_dynamic


def grouped(steps: Sequence[NodeRun], kernels: Iterable[Sequence[int]]) -> list[list[NodeRun]]:
    """The smallest groups, in order, that each hold all the operators of every kernel that they touch."""
    leaders: dict[int, int] = {}

    def leader(index: int) -> int:
        while (above := leaders.setdefault(index, index)) != index:
            leaders[index] = index = leaders[above]
        return index

    for operators in kernels:
        for index in operators[1:]:
            leaders[leader(index)] = leader(operators[0])
    groups = defaultdict(list)
    for step in steps:
        groups[leader(step.node.index)].append(step)
    return list(groups.values())


class Cutter:
    def __init__(self, trace: Tracer, backends: Mapping[int, str], tuning: Mapping[str, str]) -> None:
        self._escaping = trace.escaping
        self._backends = backends
        self._tuning = tuning
        self._readers: dict[Tensor, set[Node]] = defaultdict(set)
        for node, _, _ in trace.steps:
            for tensor in node.inputs:
                self._readers[tensor].add(node)

    def cut(self, steps: Sequence[NodeRun]) -> Piece:
        """Only what is read outside becomes an output, so that the same operators fuse."""
        nodes = [step.node for step in steps]
        inside = set(nodes)
        made = [tensor for node in nodes for tensor in written(node)]
        needed = {each for each in made if each in self._escaping or not self._readers[each] <= inside}
        graph = cut([replace(node, index=index) for index, node in enumerate(nodes)], needed or set(made))
        values: dict[Tensor, np.ndarray] = {}
        for step in reversed(steps):
            values.update(zip(step.node.inputs, step.inputs, strict=True))
        inputs = [values[tensor] for tensor in graph.inputs]
        return Piece(graph, inputs, Tracer().run(graph, inputs), {**self._tuning, **self._placement(nodes)})

    def _placement(self, nodes: Sequence[Node]) -> dict[str, str]:
        backends = [self._backends.get(node.index, REFERENCE) for node in nodes]
        if len(set(backends)) == 1:
            return {f"{OP_PREFIX}ALLOPS": backends[0]}
        return {f"{OP_PREFIX}MAP": ";".join(f"{index}={name}" for index, name in enumerate(backends))}
