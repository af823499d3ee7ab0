"""The way from loaded models to a prepared plan: link, specialise, place, partition, compile."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from neurun.compiler.graph.carry import Carry
from neurun.compiler.graph.link import entry_outputs, link
from neurun.compiler.graph.linked import all_nodes, deferred_nodes
from neurun.compiler.graph.ranges import input_ranges
from neurun.compiler.graph.specialize import specialize
from neurun.compiler.planner import Planner, peak_bytes
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import F32, DynamicTensor, Shape
from neurun.limits import check_bytes
from neurun.placement.placer import Placer
from neurun.plan.capacity import Capacity, Fit
from neurun.plan.compiled import CompiledModel, Description
from neurun.records import Placed, TensorInfo

if TYPE_CHECKING:
    from neurun.compiler.lengths.padding import PaddedGraph
    from neurun.frontend.package import Package


def _left(positions: dict[str, int], taken: set[int]) -> dict[str, int]:
    """The positions in a list, once some have been taken out of it."""
    gaps = sorted(taken)
    return {name: at - bisect(gaps, at) for name, at in positions.items() if at not in taken}


def _compact(array: np.ndarray) -> np.ndarray:
    """Without the repetitions of a broadcast, so that a large cache of zeros is not stored."""
    return array if any(array.strides) or array.size < 2 else array.flat[:1]


class Driver:
    def __init__(
        self,
        models: Sequence[Model],
        package: Package | None,
        signature: str | None,
        force_float: bool,
        carry: Carry = False,
    ) -> None:
        self._linked = link(models, package, signature, force_float, carry)
        self._models = models
        self._signature = signature
        self._last_padded: dict[Capacity, PaddedGraph | None] = {}  # Its fit is asked, and then its plan.
        declared = enumerate(entry_outputs(models, package, signature))
        self._declared_outputs = [each for at, each in declared if at not in self._linked.carried[1]]

    @property
    def cacheable(self) -> bool:
        """A registered function is no part of the model's bytes, and cannot be stored."""
        return all(node.op.builtin for node, _ in self._linked.operators)

    @property
    def operators(self) -> list[Node]:
        return [node for node, _ in self._linked.operators]

    def is_only_shape(self, shapes: Sequence[Shape]) -> bool:
        """Whether the model's weights are unlikely to meet any other shapes than these.

        Converters leave the batch of most image models unknown, and they still run on one image at a time.
        """
        inputs = self._linked.graph.inputs
        varies = any(-1 in each.signature[each.rank >= 4 :] for each in inputs if each.signature)
        has_others = any(len(model.signatures) > 1 for model in self._models)
        return not (varies or has_others) and list(shapes) == [each.shape for each in inputs]

    def describe(self, placer: Placer) -> Description:
        graph, state = self._linked.graph, self._linked.state
        inputs = [TensorInfo.of(tensor) for tensor in graph.inputs[: len(graph.inputs) - len(state)]]
        outputs = [
            TensorInfo.of(declared)
            if declared.dtype == given.dtype
            else TensorInfo.of(declared)._replace(dtype=F32, quantization=None)
            for declared, given in zip(self._declared_outputs, graph.outputs, strict=False)
        ]
        positions = {info.name: position for position, info in reversed(list(enumerate(inputs)))}
        signatures = self._models[0].signatures if len(self._models) == 1 else {}
        for key, signature in signatures.items():
            named = list(map(_left, (signature.inputs, signature.outputs), self._linked.carried))
            if key == self._signature:
                for infos, names in zip((inputs, outputs), named, strict=True):
                    for name, position in names.items():
                        infos[position] = infos[position]._replace(name=name)
                positions |= named[0]
            elif self._signature is None and signature.graph == 0:
                positions = named[0] | positions
        notices = placer.requests.notices(len(self._linked.operators))
        initial = {key: (_compact(value), value.shape) for key, value in state.items()}
        return Description(inputs, outputs, positions, list(signatures), initial, notices)

    def specialized(self, shapes: Sequence[Shape], expose: bool = False) -> Graph:
        """`shapes` covers the state too. With `expose`, every intermediate tensor is an output."""
        graph = self._linked.graph
        if expose:
            outputs = graph.outputs + [tensor for _, _, tensor in self._linked.intermediates]
            graph = Graph(graph.inputs, outputs, graph.nodes)
        return specialize(graph, shapes)

    def fit(self, capacity: Capacity, may_loop: bool) -> Fit:
        from neurun.compiler.lengths.fit import fit_of

        return fit_of(self._padded(capacity), may_loop)

    def prepare_padded(self, capacity: Capacity, planner: Planner) -> CompiledModel:
        """For a capacity whose fit is `PADDED`."""
        padded, self._last_padded = self._padded(capacity), {}
        assert padded
        model = self.prepare(padded.graph, planner)
        return replace(model, plan=model.plan.inside("padded", padded.framing, len(capacity.inputs)))

    def _padded(self, capacity: Capacity) -> PaddedGraph | None:
        from neurun.compiler.lengths.padding import pad_graph

        if capacity not in self._last_padded:
            self._last_padded = {capacity: pad_graph(self._linked.graph, capacity)}
        return self._last_padded[capacity]

    def prepare(self, graph: Graph, planner: Planner) -> CompiledModel:
        """Takes what `specialized` gave."""
        peak = peak_bytes(graph)
        check_bytes("running the model", peak)
        intermediates = self._linked.intermediates[: len(graph.outputs) - len(self._linked.graph.outputs)]
        return CompiledModel(
            planner.plan(graph),
            [None if isinstance(tensor, DynamicTensor) else tensor.shape for tensor in graph.outputs],
            self._undecided(graph, planner.placer),
            [origin for _, origin in self._linked.operators],
            input_ranges(graph),
            [(operator, position, TensorInfo.of(tensor)) for operator, position, tensor in intermediates],
            {node.index: [tensor.shape for tensor in node.inputs] for node in all_nodes(graph)},
            peak,
        )

    def _undecided(self, graph: Graph, placer: Placer) -> list[Placed]:
        deferred = {node.index for node in deferred_nodes(graph)}
        placement = []
        for index, (node, (model, subgraph, position)) in enumerate(self._linked.operators):
            origin = f"subgraph {subgraph}, operator {position}"
            if len(self._models) > 1:
                origin = f"model {model}, {origin}"
            placement.append(
                placer.undecided(index, node, index in deferred, "" if index == position else origin)
            )
        return placement
