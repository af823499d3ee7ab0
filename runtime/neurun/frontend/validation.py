"""What must hold of any model before shapes are inferred: its graphs are soundly wired."""

from __future__ import annotations

import graphlib
import heapq

from neurun.errors import ModelError
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import ABSENT, Tensor
from neurun.ops.base.operator import OperandError
from neurun.ops.table import check_node


def validate(model: Model) -> None:
    """Raises `ModelError`, or leaves each graph's nodes in an order in which they can run."""
    if not model.graphs:
        raise ModelError("the model has no graph")
    for position, graph in enumerate(model.graphs):
        try:
            _check_nodes(graph)
            graph.nodes = _in_running_order(graph, _producers(graph))
        except OperandError as error:
            raise ModelError(f"subgraph {position}: {error}" if position else str(error)) from None


def _check_nodes(graph: Graph) -> None:
    for node in graph.nodes:
        try:
            check_node(node)
        except OperandError as error:
            raise OperandError(f"{node}: {error}") from None


def _producers(graph: Graph) -> dict[Tensor, int]:
    """The position of the node that writes each tensor; -1 for the graph's inputs."""
    producers = dict.fromkeys(graph.inputs, -1)
    if len(producers) < len(graph.inputs):
        raise OperandError("one tensor is listed twice as an input")
    for position, node in enumerate(graph.nodes):
        for tensor in node.outputs:
            if tensor in producers or tensor.data is not None:
                raise OperandError(f"{node} writes {tensor}, which already has a value")
            producers[tensor] = position
    readers: list[tuple[object, list[Tensor]]] = [(node, node.inputs) for node in graph.nodes]
    for reader, tensors in [*readers, ("the list of outputs", graph.outputs)]:
        for tensor in tensors:
            if tensor.data is None and not tensor.variable and tensor not in producers:
                raise OperandError(f"{reader} needs {tensor}, which has no data and which nothing writes")
    if ABSENT in graph.inputs or ABSENT in graph.outputs:
        raise OperandError("an input or output of the graph is missing")
    return producers


def _in_running_order(graph: Graph, producers: dict[Tensor, int]) -> list[Node]:
    """The listed order wherever the data allows it, since operators with state depend on it."""
    waits = [{producers.get(tensor, -1) for tensor in node.inputs} - {-1} for node in graph.nodes]
    if all(max(earlier, default=-1) < position for position, earlier in enumerate(waits)):
        return graph.nodes
    sorter = graphlib.TopologicalSorter(dict(enumerate(waits)))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise OperandError(f"{graph.nodes[error.args[1][0]]} depends on its own output") from None
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return [graph.nodes[position] for position in order]
