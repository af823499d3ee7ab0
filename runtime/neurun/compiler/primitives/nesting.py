"""Lets a concatenation extend an earlier one, as in a dense block, so that all can share one tensor."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

from neurun.ir.graph import Node
from neurun.ir.tensor import Tensor
from neurun.ops.movement.joining import Concatenation


def nest_concatenations(nodes: Iterable[Node]) -> Iterator[Node]:
    """(a, b, c) after (a, b) becomes ((a, b), c). Otherwise n of them would take n * n / 2 copies."""
    joined: dict[Hashable, Tensor] = {}
    for node in nodes:
        if isinstance(node.op, Concatenation) and _only_copies(node, node.op):
            *firsts, last = node.inputs
            joined[node.op.axis, *node.inputs] = node.output
            if earlier := joined.get((node.op.axis, *firsts)):
                node = replace(node, inputs=[earlier, last])
        yield node


def _only_copies(node: Node, op: Concatenation) -> bool:
    if op.fused_activation_function or any(each.variable or not each.rank for each in node.inputs):
        return False
    found = (each.quantization for each in [*node.inputs, node.output])
    return len({each and (each.scales.tobytes(), each.zero_points.tobytes()) for each in found}) == 1
