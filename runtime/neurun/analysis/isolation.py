"""Cuts a graph at its paired tensors, so that one run feeds every layer the other model's values."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from neurun.analysis.pairing import Layers
from neurun.analysis.piece import stands_alone
from neurun.compiler.graph.linked import blank, same_quantization
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import Tensor
from neurun.ops.base.common import is_quantized


class Isolated(NamedTuple):
    graph: Graph
    fed: list[Tensor]  # For each input, the other model's tensor whose value it takes.
    results: list[Tensor]  # For each output, the tensor of the whole graph that it stands for.


def isolate(layers: Layers, partners: Mapping[Tensor, Tensor], wanted: Container[Tensor]) -> Isolated:
    """Leaves out the layers that need state, control flow or a shape that depends on data."""
    # A float layer is not to blame for the rounding of the quantised layer before it.
    partners = dict(partners) | {
        node.output: partners[node.inputs[0]]
        for node in layers.all_nodes
        if node.op.name == "DEQUANTIZE" and node.inputs[0] in partners
    }
    inputs = {tensor: blank(tensor) for tensor in partners if type(tensor) is Tensor and not tensor.variable}
    readable, results = dict(inputs), {}
    nodes = []
    for node in layers.all_nodes:
        if stands_alone(node) and all(
            not each.variable and (each.data is not None or each in readable) for each in node.inputs
        ):
            made = {tensor: blank(tensor) for tensor in node.outputs}
            operands = [readable.get(tensor, tensor) for tensor in node.inputs]
            nodes.append(Node(node.op, operands, list(made.values()), len(nodes)))
            results.update((tensor, copy) for tensor, copy in made.items() if tensor in wanted)
            readable.update((tensor, copy) for tensor, copy in made.items() if tensor not in inputs)
    read = {tensor for node in nodes for tensor in node.inputs}
    inputs = {tensor: copy for tensor, copy in inputs.items() if copy in read}
    graph = Graph(list(inputs.values()), list(results.values()), nodes)
    return Isolated(graph, [partners[tensor] for tensor in inputs], list(results))


def keeps_scale(layers: Layers, node: Node) -> bool:
    """Whether it only moves or picks quantised values, which were rounded before they reached it."""
    sources = [tensor for tensor in layers.sources(node) if tensor.dtype.kind == "f" or is_quantized(tensor)]
    moves = node.op.scale_rule in ("kept", "joined") or node.op.keeps_order or bool(node.op.copies)
    return (
        moves
        and bool(sources)
        and is_quantized(node.output)
        and all(same_quantization(tensor, node.output) for tensor in sources)
    )
