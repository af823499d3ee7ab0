"""Finds which layer of one graph stands for which of another, whatever converter made each.

Structure leads, since converters renumber names: a layer's partner is of the same kind and shape, and reads
the partners of its inputs. Names, and then weights, decide between equals.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from neurun.compiler.graph.linked import Deferred, Identity, Loop
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import Tensor
from neurun.ops.base.arrays import real_values
from neurun.ops.base.common import Activation

_DETOUR = 8  # How many operators in a row one graph may have that the other lacks.
_RIVALS = 16  # The most candidates whose weights are read for one layer.
_ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1", "TANH")


class LayerPair(NamedTuple):
    """Their outputs hold the same values, but for error."""

    a: Node
    b: Node


class Layers:
    """A specialised graph, seen through the operators that only change how numbers are stored."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.all_nodes = list(_flattened(graph))
        self.nodes: list[Node] = []
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        self._origins: dict[Tensor, Tensor] = {}
        for node in self.all_nodes:
            if _converts(node):
                self._origins[node.output] = self.origin(node.inputs[0])
                continue
            self.nodes.append(node)
            for tensor in dict.fromkeys(self.sources(node)):
                self.readers[tensor].append(node)

    def origin(self, tensor: Tensor) -> Tensor:
        return self._origins.get(tensor, tensor)

    def sources(self, node: Node) -> list[Tensor]:
        return [origin for origin in map(self.origin, node.inputs) if origin.data is None]

    def weights(self, node: Node) -> Tensor | None:
        constants = (origin for origin in map(self.origin, node.inputs) if origin.data is not None)
        return max(constants, key=lambda each: each.size, default=None)

    def with_activation(self, node: Node) -> Node:
        """The activation that stands alone after the node, if there is one; else the node."""
        readers = self.readers[node.output]
        return readers[0] if len(readers) == 1 and readers[0].op.name in _ACTIVATIONS else node


def _flattened(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield from node.op.graphs[0].nodes if isinstance(node.op, Deferred) else [node]


def _converts(node: Node) -> bool:
    if node.op.name == "CAST":
        return node.inputs[0].dtype.kind == node.output.dtype.kind == "f"
    return node.op.name in ("QUANTIZE", "DEQUANTIZE") or isinstance(node.op, Identity)


def pair_layers(a: Layers, b: Layers, inputs: Iterable[tuple[Tensor, Tensor]]) -> list[LayerPair]:
    """`inputs` are those of `a` with their partners. The pairs come in the order in which `b` runs."""
    return _Pairing(a, b, inputs).pairs()


class _Pairing:
    def __init__(self, a: Layers, b: Layers, inputs: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._a, self._b = a, b
        self._partners = {theirs: ours for ours, theirs in inputs}
        self._taken = set(self._partners.values())
        self._free = set(a.nodes)
        self._named: dict[tuple[object, str], list[Node]] = defaultdict(list)
        for node in a.nodes:
            self._named[_form(node), layer_name(node)].append(node)
        # For each tensor of `b`, the partners of the nearest paired tensors that it comes from.
        self._roots: dict[Tensor, list[Tensor]] = {theirs: [ours] for theirs, ours in self._partners.items()}

    def pairs(self) -> list[LayerPair]:
        found: dict[Node, Node] = {}
        for node in self._b.nodes:
            if node in found or not node.outputs:
                continue
            sources = self._b.sources(node)
            roots = list(dict.fromkeys(root for each in sources for root in self._roots.get(each, ())))
            self._roots.update(dict.fromkeys(node.outputs, roots[-_DETOUR:]))
            if match := self._match(node, roots):
                ours, theirs = self._alike_in_activation(match, node)
                found[theirs] = ours
                self._free -= {match, ours}
                self._taken.update(ours.outputs)
                for partner, tensor in zip(ours.outputs, theirs.outputs, strict=True):
                    self._partners[tensor], self._roots[tensor] = partner, [partner]
        return [LayerPair(found[node], node) for node in self._b.nodes if node in found]

    def _match(self, node: Node, roots: list[Tensor]) -> Node | None:
        form, wanted = _form(node), [self._partners.get(each) for each in self._b.sources(node)]
        namesakes = [each for each in self._named.get((form, layer_name(node)), ()) if each in self._free]
        if exact := [each for each in namesakes if self._a.sources(each) == wanted]:
            return self._by_weights(node, exact)
        for nearby in self._downstream(roots):
            # One that reads a paired tensor which this node does not come from is of another branch.
            alike = [
                each
                for each in nearby
                if _form(each) == form and self._taken.intersection(self._a.sources(each)) <= {*roots}
            ]
            if alike:
                direct = [each for each in alike if self._a.sources(each) == wanted] or alike
                return self._by_weights(node, [each for each in direct if each in namesakes] or direct)
        return namesakes[0] if len(namesakes) == 1 and layer_name(node) else None

    def _downstream(self, roots: list[Tensor]) -> Iterator[list[Node]]:
        """The free nodes of `a` that read these tensors, then those that read theirs, and so on."""
        tensors = roots
        for _ in range(_DETOUR):
            readers = (node for tensor in tensors for node in self._a.readers[tensor] if node in self._free)
            nodes = list(dict.fromkeys(readers))
            yield nodes
            tensors = [tensor for node in nodes for tensor in node.outputs]

    def _by_weights(self, node: Node, candidates: list[Node]) -> Node:
        if len(candidates) == 1:
            return candidates[0]
        weights = self._b.weights(node)
        return min(candidates[:_RIVALS], key=lambda each: _distance(self._a.weights(each), weights))

    def _alike_in_activation(self, ours: Node, theirs: Node) -> LayerPair:
        """One converter may fuse an activation that the other leaves as an operator."""
        fused = [_has_activation(ours), _has_activation(theirs)]
        if fused == [False, True]:
            return LayerPair(self._a.with_activation(ours), theirs)
        return LayerPair(ours, self._b.with_activation(theirs) if fused == [True, False] else theirs)


def _has_activation(node: Node) -> bool:
    return getattr(node.op, "fused_activation_function", Activation.NONE) != Activation.NONE


def _form(node: Node) -> object:
    return node.op.name, tuple(tensor.shape for tensor in node.outputs)


def layer_name(node: Node) -> str:
    """That of its first output. A loop's come after its condition."""
    outputs = node.outputs[1:] if isinstance(node.op, Loop) else node.outputs
    return outputs[0].name if outputs else ""


def _distance(first: Tensor | None, second: Tensor | None) -> float:
    if first is None or second is None:
        return 0.0 if first is second else np.inf
    if first.shape != second.shape or not {first.dtype.kind, second.dtype.kind} <= set("biuf"):
        return np.inf
    ours, theirs = (real_values(each, each.value).astype(np.float32, copy=False) for each in (first, second))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(ours - theirs).sum(), nan=np.inf))
