"""Cuts a graph at its paired tensors, so that one run feeds every layer the other model's values."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from neurun.analysis.pairing import Layers
from neurun.analysis.piece import stands_alone
from neurun.analysis.watched import Values
from neurun.compiler.graph.linked import blank, same_quantization
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import Tensor
from neurun.ops.base.common import is_quantized
from neurun.session import Session

_SHARED_OPTIONS = ("backend", "threads", "settings", "progress")  # The others name parts of the whole model.


class IsolatedLayers:
    """Leaves out the layers that need state, control flow or a shape that depends on data.

    `partners` gives, for each tensor at which to cut, the tensor whose value its readers get.
    """

    def __init__(
        self,
        layers: Layers,
        partners: Mapping[Tensor, Tensor],
        wanted: Container[Tensor],
        options: Mapping[str, Any],
        force_float: bool = False,
    ) -> None:
        inputs = {each: blank(each) for each in partners if type(each) is Tensor and not each.variable}
        readable, results = dict(inputs), dict[Tensor, Tensor]()
        nodes: list[Node] = []
        for node in layers.all_nodes:
            known = (
                not each.variable and (each.data is not None or each in readable) for each in node.inputs
            )
            if stands_alone(node) and all(known):
                made = {tensor: blank(tensor) for tensor in node.outputs}
                operands = [readable.get(tensor, tensor) for tensor in node.inputs]
                nodes.append(Node(node.op, operands, list(made.values()), len(nodes)))
                results.update((tensor, copy) for tensor, copy in made.items() if tensor in wanted)
                readable.update((tensor, copy) for tensor, copy in made.items() if tensor not in inputs)
        read = {tensor for node in nodes for tensor in node.inputs}
        inputs = {tensor: copy for tensor, copy in inputs.items() if copy in read}
        self._fed, self._results = [partners[tensor] for tensor in inputs], list(results)
        model = Model([Graph(list(inputs.values()), list(results.values()), nodes)])
        shared = {key: options[key] for key in _SHARED_OPTIONS if key in options}
        self._session = Session(model, force_float=force_float, **shared)

    def run(self, values: Values) -> Values:
        """Those of the `wanted` tensors."""
        return dict(zip(self._results, self._session.run([values[each] for each in self._fed]), strict=True))

    def close(self) -> None:
        self._session.close()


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
