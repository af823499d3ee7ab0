"""What stands in a graph only after linking: operators that hold graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from neurun.ir.graph import Graph, Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import STRING, Shape, Tensor
from neurun.ir.view import View
from neurun.limits import check_shape
from neurun.ops.base.operator import Operator


def blank(like: Tensor, shape: Shape | None = None, kind: type[Tensor] = Tensor) -> Tensor:
    """A new tensor of the same type, with no value."""
    extents = like.shape if shape is None else shape
    labels = like.name, like.quantization, None, like.variable, like.signature, like.storage
    return kind(extents, like.dtype, *labels)


def zeros_of(tensor: Tensor) -> np.ndarray:
    check_shape(f"variable {tensor.name!r}", tensor.shape, tensor.dtype.itemsize)
    zero = tensor.quantization.zero_point if tensor.quantization and tensor.dtype.kind in "iu" else 0
    return np.full(tensor.shape, b"" if tensor.dtype == STRING else np.int64(zero), tensor.dtype)


def same_quantization(first: Tensor, second: Tensor) -> bool:
    one, other = first.quantization, second.quantization
    if one is None or other is None:
        return one is other
    return np.array_equal(one.scales, other.scales) and np.array_equal(one.zero_points, other.zero_points)


class Identity(Operator):
    """Relabels a value: the same bytes under other quantisation parameters, or as a variable."""

    name = "IDENTITY"
    keeps_order = True

    def infer(self, node: Node) -> list[Shape]:
        return [node.inputs[0].shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return arrays[0].copy()

    def lower(self, node: Node) -> Iterable[Primitive]:
        yield assign(node.output, View.of(node.inputs[0]))


class Nesting(Operator):
    def __init__(self, *graphs: Graph) -> None:
        self.graphs = graphs


class Branch(Nesting):
    """Runs its first graph if its first input is true, else its second, on the other inputs."""

    name = "IF"


class Loop(Nesting):
    """While its first value is true, replaces all its values by its graph's outputs."""

    name = "WHILE"


class Deferred(Nesting):
    """Holds the nodes that must wait for a shape that depends on data."""

    name = "DEFERRED"

    def __init__(self, graph: Graph, sizes: tuple[int, ...]) -> None:
        super().__init__(graph)
        self.sizes = sizes  # The inputs that spell out a shape. It is planned for their values too.


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        if isinstance(node.op, Nesting):
            for inner in node.op.graphs:
                yield from all_nodes(inner)


def deferred_nodes(graph: Graph) -> set[Node]:
    """Those that are placed during the run, once they have shapes."""
    held = (node.op.graphs[0] for node in all_nodes(graph) if isinstance(node.op, Deferred))
    return {node for inner in held for node in all_nodes(inner)}


def written(node: Node) -> list[Tensor]:
    """The outputs, and the variables that are updated in place."""
    state = (node.optional(position) for position in node.op.state)
    return node.outputs + [tensor for tensor in state if tensor is not None and tensor.variable]
