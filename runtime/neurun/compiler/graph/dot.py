"""Draws a graph in Graphviz's language, as `GRAPH_DOT_DUMP` asks."""

from __future__ import annotations

from collections.abc import Mapping

from neurun.ir.graph import Graph
from neurun.ir.tensor import ABSENT, Tensor


def _quoted(*lines: str) -> str:
    printable = ("".join(each if each.isprintable() else "?" for each in line) for line in lines)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in printable)
    return '"' + "\\n".join(escaped) + '"'


def to_dot(graph: Graph, constants: bool, backends: Mapping[int, str]) -> str:
    """`backends` labels operators by their index."""
    edges = {*graph.inputs, *graph.outputs}
    names: dict[Tensor, str] = {}
    lines = ["digraph D {"]

    def operand(tensor: Tensor) -> str:
        if tensor not in names:
            label = _quoted(f"{len(names)} : {tensor.name}", f"{tensor.dtype}{list(tensor.shape)}")
            names[tensor] = f"operand{len(names)}"
            lines.append(
                f"{names[tensor]} [label={label} shape={'doublecircle' if tensor in edges else 'ellipse'}];"
            )
        return names[tensor]

    for tensor in graph.inputs + graph.outputs:
        operand(tensor)
    for node in graph.nodes:
        position = node.index
        placed = [f"[{backends[position]}]"] if position in backends else []
        lines.append(
            f"operation{position} [label={_quoted(f'{position} : {node.op.name}', *placed)} shape=rect];"
        )
        shown = [each for each in node.inputs if each is not ABSENT and (constants or each.data is None)]
        arrows = [f"{operand(tensor)} -> operation{position};" for tensor in shown]
        arrows += [f"operation{position} -> {operand(tensor)};" for tensor in node.outputs]
        lines += arrows
    return "\n".join([*lines, "}", ""])
