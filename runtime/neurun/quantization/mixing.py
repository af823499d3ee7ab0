"""Builds a model in which each operator has a scheme of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import Tensor
from neurun.quantization.activations import Rewriter
from neurun.quantization.calibration import Calibration
from neurun.quantization.constants import Encoder
from neurun.quantization.schemes import Scheme
from neurun.quantization.weights import scheme_for, with_quantized_weights
from neurun.session import Session

Mix = Mapping[Node, Scheme]
"""What is asked for each operator of the entry graph. Those that are left out stay in float32."""


class Mixed(NamedTuple):
    model: Model
    applied: Mix  # What each operator got.


class Twin(NamedTuple):
    """Nodes that compute in a scheme what `original` does, from the same float inputs."""

    original: Node
    nodes: list[Node]
    outputs: list[Tensor]


class Mixer:
    """Holds what the mixes of one model share. `kept` stay in float32 whatever a mix asks."""

    def __init__(
        self,
        source: Model,
        entry: int,
        scheme: Scheme,
        calibration: Calibration,
        kept: Collection[Node],
        options: Mapping[str, Any],
    ) -> None:
        self.source, self.entry, self.scheme, self.graph = source, entry, scheme, source.graphs[entry]
        self._calibration, self._kept, self._options = calibration, kept, options
        self._encoder = Encoder(calibration.moments)

    def uniform(self, scheme: Scheme) -> Mix:
        return {node: scheme for node in self.graph.nodes if node not in self._kept}

    def open(self, model: Model) -> Session:
        return Session(model, **{**self._options, "force_float": True})

    def build(self, mix: Mix) -> Mixed:
        graph, applied = self.graph, {}
        if self.scheme.activations:
            rewriter = self._rewriter(mix)
            graph = rewriter.rewrite()
            applied = {node: self.scheme for node in mix if node.index in rewriter.quantized}
        rest = {node: each for node in mix if node not in applied and (each := scheme_for(node, mix[node]))}
        graphs = [
            self._with_weights(graph, rest) if position == self.entry else self._other(each)
            for position, each in enumerate(self.source.graphs)
        ]
        return Mixed(replace(self.source, graphs=graphs), applied | rest)

    def twins(self, mix: Mix) -> Iterator[Twin]:
        """For the operators that add an error of their own."""
        rewriter = self._rewriter(mix) if self.scheme.activations else None
        for node, asked in mix.items():
            if asked.activations and rewriter and (alone := rewriter.alone(node)):
                if not moves_values(node):
                    yield Twin(node, *alone)
            elif scheme := scheme_for(node, asked):
                copy = replace(node, outputs=[replace(each) for each in node.outputs])
                yield Twin(node, with_quantized_weights(copy, scheme, self._encoder), copy.outputs)

    def _rewriter(self, mix: Mix) -> Rewriter:
        exempt = {node.index for node in self.graph.nodes if not (node in mix and mix[node].activations)}
        return Rewriter(self.graph, self.scheme, self._calibration, self._encoder, exempt)

    def _other(self, graph: Graph) -> Graph:
        """Only the entry graph has ranges, but weights need none."""
        if self.scheme.activations:
            return graph
        nodes = [node for node in graph.nodes if node not in self._kept]
        return self._with_weights(
            graph, {node: each for node in nodes if (each := scheme_for(node, self.scheme))}
        )

    def _with_weights(self, graph: Graph, mix: Mix) -> Graph:
        schemes, nodes = {node.index: scheme for node, scheme in mix.items()}, []
        for node in graph.nodes:
            scheme = schemes.get(node.index)
            nodes += with_quantized_weights(node, scheme, self._encoder) if scheme else [node]
        return replace(graph, nodes=[replace(node, index=index) for index, node in enumerate(nodes)])


def moves_values(node: Node) -> bool:
    """Whether it passes on a computed tensor under the scale that that came with."""
    return node.op.scale_rule == "kept" and node.inputs[node.op.main].data is None
