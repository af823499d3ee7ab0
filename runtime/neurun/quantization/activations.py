"""Rewrites a float32 graph so that it computes in integers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from neurun.ir.graph import GLUE, Graph, Node
from neurun.ir.tensor import NotConstantError, Quantization, Tensor
from neurun.ops.base.common import Activation
from neurun.ops.base.operator import OperandError
from neurun.ops.table import OPERATORS, check_node
from neurun.quantization import rules
from neurun.quantization.calibration import Calibration
from neurun.quantization.constants import Encoder
from neurun.quantization.rules import LARGEST, LARGEST_LOGIT, has_constant_weights, is_real
from neurun.quantization.schemes import Scheme


def _is_valid(node: Node) -> bool:
    try:
        check_node(node)
        node.op.infer(node)
    except OperandError:
        return False
    except NotConstantError:
        pass
    return True


class Rewriter:
    """Each real tensor has one form that its producer writes. Other forms are converted on demand.

    Nodes keep their indices. Those of `exempt` stay in float32, as do the graph's edges that only they touch.
    """

    def __init__(
        self,
        graph: Graph,
        scheme: Scheme,
        calibration: Calibration,
        encoder: Encoder,
        exempt: Collection[int],
    ) -> None:
        assert scheme.activations
        self._graph, self._scheme, self._grid, self._encoder = graph, scheme, scheme.activations, encoder
        self._ranges, self._means, self._exempt = calibration.ranges, calibration.means, exempt
        self._producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
        self._logits = {node.inputs[0] for node in graph.nodes if node.op.name == "SOFTMAX"}
        self._variances = self._vanishing_variances()
        self._joined = self._joined_tensors()
        self._written: dict[Tensor, Tensor] = {}
        self._converted: dict[tuple, Tensor] = {}
        self._nodes: list[Node] = []
        self.quantized: set[int] = set()

    def rewrite(self) -> Graph:
        graph, touched = self._graph, {True: set[Tensor](), False: set[Tensor]()}
        for node in graph.nodes:
            touched[node.index in self._exempt].update(node.inputs + node.outputs)
        floats = touched[True] - touched[False]
        inputs = [
            self._written.setdefault(
                each, replace(each) if each in floats and is_real(each) else self._quantized(each)
            )
            for each in graph.inputs
        ]
        for node in graph.nodes:
            self._add(node)
        floats.update(each for node in graph.nodes if node.index in self._exempt for each in node.outputs)
        outputs = [self._output(each, each in floats) for each in graph.outputs]
        return Graph(inputs, outputs, self._nodes, graph.name)

    def alone(self, node: Node) -> tuple[list[Node], list[Tensor]] | None:
        """The node in integers, between conversions from and to float32, and its results."""
        self._written, self._converted, self._nodes = {}, {}, []
        if not self._add_quantized(node):
            return None
        return self._nodes, [self._read(each, None) for each in node.outputs]

    def _vanishing_variances(self) -> set[Tensor]:
        """From a norm's squares to its root, where the squares of its faintest row would round to zero."""
        found: set[Tensor] = set()
        for node in self._graph.nodes:
            if node.op.name not in ("RSQRT", "SQRT"):
                continue
            chain = [node.inputs[0]]
            while (producer := self._producers.get(chain[-1])) and producer.op.name in rules.AVERAGING:
                chain.append(producer.inputs[0])
            if not producer or producer.op.name not in rules.SQUARING:
                continue
            least, step = self._range(chain[0])[0], self._range(chain[-1])[1] / np.ptp(self._grid.limits)
            if least < step:
                found.update(chain)
        return found

    def _joined_tensors(self) -> dict[Tensor, Tensor]:
        """Maps a tensor that only a joining operator reads to the tensor whose range it can share."""
        graph = self._graph
        readers = Counter([each for node in graph.nodes for each in set(node.inputs)] + graph.outputs)
        joined: dict[Tensor, Tensor] = {}
        for node in reversed(graph.nodes):
            if (
                node.op.scale_rule == "joined"
                and node.index not in self._exempt
                and self._has_range(node.output)
            ):
                whole = joined.get(node.output, node.output)
                joined.update((each, whole) for each in node.inputs if is_real(each) and readers[each] == 1)
        return joined

    def _range(self, tensor: Tensor) -> tuple[float, float]:
        if tensor.data is not None:
            return tensor.data.min(initial=0), tensor.data.max(initial=0)
        return self._ranges.get(tensor, (np.nan, np.nan))

    def _has_range(self, tensor: Tensor) -> bool:
        if not is_real(tensor) or tensor.variable or tensor in self._variances:
            return False
        return bool(
            np.abs(self._range(tensor)).max() < (LARGEST_LOGIT if tensor in self._logits else LARGEST)
        )

    def _parameters(self, tensor: Tensor) -> Quantization:
        """Those that it was written with, or else those that suit it."""
        if written := self._written.get(tensor, tensor).quantization:
            return written
        op = self._producers[tensor].op if tensor in self._producers else None
        name = op.name if op else ""
        if getattr(op, "fused_activation_function", None) == Activation.TANH:
            name = "TANH"
        if name in rules.FIXED:
            return Quantization.of(*rules.FIXED[name][self._grid.dtype])
        extent = self._range(self._joined.get(tensor, tensor))
        fitted = self._grid.fit(*extent)
        return self._grid.fit(*extent, least_scale=np.ceil(fitted.scale)) if op and op.whole else fitted

    def _quantized(self, tensor: Tensor, parameters: Quantization | None = None) -> Tensor:
        """A new tensor in its place, if it can be quantised."""
        if not self._has_range(tensor):
            return tensor
        return replace(tensor, dtype=self._grid.dtype, quantization=parameters or self._parameters(tensor))

    def _read(self, tensor: Tensor, parameters: Quantization | None) -> Tensor:
        """The tensor under these parameters, or in float32 for None."""
        if not is_real(tensor) or (tensor.data is not None and parameters is None):
            return tensor
        if tensor.data is not None and parameters:
            return self._encoder.constant(tensor, self._grid, parameters)
        written = self._written.get(tensor, tensor)
        if _key(written.quantization) == _key(parameters):
            return written
        key = (tensor, _key(parameters))
        if key not in self._converted:
            op = OPERATORS["QUANTIZE" if parameters else "DEQUANTIZE"]()
            target = self._quantized(tensor, parameters) if parameters else replace(tensor)
            target.name = f"{tensor.name}_{op.name.lower()}{len(self._converted)}"
            self._converted[key] = target
            self._nodes.append(Node(op, [written], [target], GLUE))
        return self._converted[key]

    def _output(self, tensor: Tensor, in_float: bool) -> Tensor:
        written = self._written.get(tensor, tensor)
        result = self._read(
            tensor, self._parameters(tensor) if self._has_range(tensor) and not in_float else None
        )
        if result.name != tensor.name:  # Callers find outputs by name.
            result.name, written.name = tensor.name, result.name
        return result

    def _add(self, node: Node) -> None:
        if node.index not in self._exempt and self._add_quantized(node):
            self.quantized.add(node.index)
            return
        inputs = [self._read(each, None) for each in node.inputs]
        # Copies, since `_output` may rename them.
        outputs = [
            self._written.setdefault(each, replace(each)) if is_real(each) else each for each in node.outputs
        ]
        self._nodes.append(Node(node.op, inputs, outputs, node.index))

    def _add_quantized(self, node: Node) -> bool:
        real = [each for each in node.inputs + node.outputs if is_real(each)]
        if not real or not all(map(self._has_range, real)):
            return False
        name, constants = node.op.name, {}
        shared = None
        if (roles := rules.WEIGHTED.get(name)) and has_constant_weights(node, roles):
            source = node.inputs[roles.source]
            scale = self._parameters(source).scale
            constants = self._encoder.weights_and_bias(
                node, roles, self._scheme, scale, self._means.get(source)
            )
        elif node.op.scale_rule == "kept":
            shared = self._parameters(next(filter(is_real, node.inputs)))
        elif node.op.scale_rule == "joined":
            shared = self._parameters(node.output)
        elif not node.op.scale_rule:
            return False
        wanted = [constants.get(at) or self._quantized(each, shared) for at, each in enumerate(node.inputs)]
        outputs = [self._quantized(each, shared) for each in node.outputs]
        # Stored shapes may be stale, so a refusal counts only if the float node passes.
        if not _is_valid(Node(node.op, wanted, outputs)) and _is_valid(node):
            return False
        inputs = [
            constants.get(at) or self._read(each, wanted[at].quantization)
            for at, each in enumerate(node.inputs)
        ]
        self._written.update(zip(node.outputs, outputs, strict=True))
        self._nodes.append(Node(node.op, inputs, outputs, node.index))
        return True


def _key(parameters: Quantization | None) -> tuple[float, int] | None:
    return (parameters.scale, parameters.zero_point) if parameters else None
