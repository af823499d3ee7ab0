"""Counts a loop's steps before the run, by running only the nodes that decide when it ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from neurun.compiler.graph.folding import run_node
from neurun.compiler.graph.linked import Nesting
from neurun.compiling import checkpoint
from neurun.errors import RunError
from neurun.ir.graph import Graph
from neurun.ir.tensor import DynamicTensor, Tensor

MAX_EVALUATIONS = 50_000  # About a quarter of a second.
MAX_ELEMENTS = 64  # A larger tensor is data, not a counter.


def count_steps(step: Graph, start: Sequence[Tensor]) -> int | None:
    """Takes a specialised step and its first arguments. None if data decides, or if there are too many."""
    producers = {tensor: node for node in step.nodes for tensor in node.outputs}
    following = dict(zip(step.inputs, step.outputs, strict=True))
    values: dict[Tensor, Any] = {tensor: given.data for tensor, given in zip(step.inputs, start, strict=True)}
    needed, waiting = set(), [step.inputs[0]]
    while waiting:
        tensor = waiting.pop()
        if tensor in needed or tensor.data is not None:
            continue
        needed.add(tensor)
        node = producers.get(tensor)
        if isinstance(tensor, DynamicTensor) or tensor.variable or tensor.size > MAX_ELEMENTS:
            return None
        if node and node.op.pure and not isinstance(node.op, Nesting):
            waiting += node.inputs
        elif values.get(tensor) is not None:
            waiting.append(following[tensor])
        else:
            return None
    nodes = [node for node in step.nodes if not needed.isdisjoint(node.outputs)]
    counters = [tensor for tensor in step.inputs if tensor in needed]
    for count in range(MAX_EVALUATIONS // (len(nodes) + 1)):
        checkpoint()
        if not values[step.inputs[0]].item():
            return count
        for node in nodes:
            try:
                results = run_node(node, [values.get(each, each.data) for each in node.inputs])
            except RunError:
                return None  # The run reports it, if it gets that far.
            values.update(zip(node.outputs, results, strict=True))
        values = {each: values.get(following[each], following[each].data) for each in counters}
    return None
