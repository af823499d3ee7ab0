"""Translates a float32 graph into PyTorch's own operators, as a PyTorch user would have written it.

Spelled-out normalisations and attention become the single operators that PyTorch has for them, and explicit
padding moves into convolutions. The patterns are matched loosely, since outputs are checked afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import Tensor

ACTIVATIONS = {"NONE": lambda x: x, "RELU": functional.relu, "RELU6": functional.relu6, "TANH": torch.tanh}
PLAIN: dict[str, Callable[..., torch.Tensor]] = {
    **{"ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul, "DIV": torch.div, "LESS": torch.lt},
    **{"SQUARE": torch.square, "RSQRT": torch.rsqrt, "LOGISTIC": torch.sigmoid, "SELECT": torch.where},
    "HARD_SWISH": functional.hardswish,
    "SQUARED_DIFFERENCE": lambda first, second: torch.square(first - second),
    **ACTIVATIONS,
}


class Style(NamedTuple):
    """Ways to write the same model. The benchmark times each that applies, and keeps the fastest."""

    channels_last: bool
    fused: bool  # scaled_dot_product_attention and instance_norm, or else matmul and var_mean.


STYLES = {"NHWC": Style(True, True), "NCHW": Style(False, True), "plain": Style(True, False)}


class Translation:
    """Every value has the model's own (NHWC) shape, as a view of whichever layout PyTorch works in."""

    def __init__(self, graph: Graph, style: Style, dtype: torch.dtype, device: str) -> None:
        self.graph, self.style, self.dtype, self.device = graph, style, dtype, device
        self.layout = torch.channels_last if style.channels_last else torch.contiguous_format
        self.producers = {node.output: node for node in graph.nodes}
        self.constants: dict[Tensor, torch.Tensor] = {}
        self.values: dict[Tensor, torch.Tensor] = {}

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self.values = {tensor: self._typed(x) for tensor, x in zip(self.graph.inputs, inputs, strict=True)}
        outputs = [self[tensor] for tensor in self.graph.outputs]
        return [(each.float() if each.is_floating_point() else each).contiguous() for each in outputs]

    def _typed(self, value: torch.Tensor) -> torch.Tensor:
        return value.to(self.dtype) if value.is_floating_point() else value

    def __getitem__(self, tensor: Tensor) -> torch.Tensor:
        """Computed on demand, so that the operators inside a matched pattern never run."""
        if tensor.data is not None:
            return self._constant(tensor)
        if tensor not in self.values:
            node = self.producers[tensor]
            patterns = (match(node) for match in (self._normalisation, self._attention, self._operator))
            value = next(value for value in patterns if value is not None)
            activation = getattr(node.op, "fused_activation_function", None)
            self.values[tensor] = ACTIVATIONS[activation.name](value) if activation else value
        return self.values[tensor]

    def _constant(self, tensor: Tensor, order: Sequence[int] = ()) -> torch.Tensor:
        if tensor not in self.constants:
            value = self._typed(torch.from_numpy(tensor.value.copy())).to(self.device)
            self.constants[tensor] = value.permute(order).clone(memory_format=self.layout) if order else value
        return self.constants[tensor]

    def _optional(self, node: Node, position: int) -> torch.Tensor | None:
        return None if (tensor := node.optional(position)) is None else self[tensor]

    def _image(self, tensor: Tensor) -> torch.Tensor:
        return self[tensor].permute(0, 3, 1, 2)

    def _behind(self, node: Node | None, *path: tuple[int, str]) -> Node | None:
        """Follows (input position, name of the operator that makes it) steps back through the graph."""
        for position, name in path:
            node = self.producers.get(node.inputs[position]) if node and position < len(node.inputs) else None
            node = node if node and node.op.name == name else None
        return node

    def _normalisation(self, node: Node) -> torch.Tensor | None:
        """(x - mean) * scale, or x * scale + (beta - mean * scale), where scale = rsqrt(...) * gamma."""
        shift = self._behind(node, (1, "SUB")) if node.op.name == "ADD" else None
        product = self._behind(node, (0, "MUL")) if shift else node if node.op.name == "MUL" else None
        scale = self._behind(product, (1, "MUL"))
        variance = self._behind(scale, (0, "RSQRT"), (0, "ADD"))
        squares = self._behind(variance, (0, "SUB"), (0, "MEAN"), (0, "SQUARED_DIFFERENCE"))
        if not (scale and variance and squares):
            return None
        source, gamma, epsilon = squares.inputs[0], self[scale.inputs[1]], variance.inputs[1].value.item()
        beta = self[shift.inputs[0]] if shift else None
        if squares.inputs[1].shape[-1] == 1:
            return functional.layer_norm(self[source], gamma.shape, gamma, beta, epsilon)
        if not self.style.fused:
            spread, mean = torch.var_mean(self[source].float(), (1, 2), correction=0, keepdim=True)
            result = (self[source] - mean) * torch.rsqrt(spread + epsilon) * gamma
            return self._typed(result if beta is None else result + beta)
        result = functional.instance_norm(self._image(source), weight=gamma, bias=beta, eps=epsilon)
        return result.permute(0, 2, 3, 1)

    def _attention(self, node: Node) -> torch.Tensor | None:
        scaled = self._behind(node, (0, "SOFTMAX"), (0, "MUL"))
        scores = self._behind(scaled, (0, "BATCH_MATMUL"))
        if not (self.style.fused and node.op.name == "BATCH_MATMUL" and scaled and scores):
            return None
        (queries, keys), values = self._factors(scores), self[node.inputs[1]]
        scale = scaled.inputs[1].value.item()
        return functional.scaled_dot_product_attention(queries, keys.mT, values, scale=scale)

    def _factors(self, node: Node) -> list[torch.Tensor]:
        adjoints = (vars(node.op).get(name) for name in ("adj_x", "adj_y"))
        return [self[x].mT if flip else self[x] for x, flip in zip(node.inputs, adjoints, strict=True)]

    def _operator(self, node: Node) -> torch.Tensor:
        op: Any = node.op
        first, last = node.inputs[0], node.inputs[-1]
        match op.name:
            case "CONV_2D" | "DEPTHWISE_CONV_2D":
                return self._convolution(node).permute(0, 2, 3, 1)
            case "TRANSPOSE_CONV":
                return self._transposed_convolution(node).permute(0, 2, 3, 1)
            case "MAX_POOL_2D" | "AVERAGE_POOL_2D":
                return self._pool(node).permute(0, 2, 3, 1)
            case "FULLY_CONNECTED":
                rows = self[first].reshape(-1, node.inputs[1].shape[1])
                return functional.linear(rows, self[node.inputs[1]], self._optional(node, 2)).view(
                    node.output.shape
                )
            case "BATCH_MATMUL":
                return torch.matmul(*self._factors(node))
            case "CONCATENATION" if first.rank == 4:
                parts = [self._image(each) for each in node.inputs]
                return torch.cat(parts, (0, 2, 3, 1)[op.axis]).permute(0, 2, 3, 1)
            case "CONCATENATION":
                return torch.cat([self[each] for each in node.inputs], op.axis)
            case "PAD" if first.rank == 4:
                margins = last.value[[2, 1, 3, 0]].ravel().tolist()
                return functional.pad(self._image(first), margins).permute(0, 2, 3, 1)
            case "MEAN":
                return self[first].mean(last.value.ravel().tolist(), op.keep_dims)
            case "SOFTMAX":
                return torch.softmax(self[first] if op.beta == 1 else self[first] * op.beta, -1)
            case "GELU":
                return functional.gelu(self[first], approximate="tanh" if op.approximate else "none")
            case "GATHER":
                return self[first].index_select(op.axis, self[last].ravel()).view(node.output.shape)
            case "RESHAPE":
                return self[first].reshape(node.output.shape)
            case "TRANSPOSE":
                return self[first].permute(last.value.tolist())
        if op.name not in PLAIN:
            raise NotImplementedError(f"{op.name} has no translation")
        return PLAIN[op.name](*(self[each] for each in node.inputs))

    def _convolution(self, node: Node) -> torch.Tensor:
        op: Any = node.op
        source, filters = node.inputs[:2]
        weights = self._constant(filters, (0, 3, 1, 2) if op.name == "CONV_2D" else (3, 0, 1, 2))
        geometries, outputs = op.geometry(source.shape[1:3], filters.shape[1:3])
        before = [geometry.leading_pad for geometry in geometries]
        if (pad := self._behind(node, (0, "PAD"))) and not pad.inputs[1].value[[0, 3]].any():
            source, before = pad.inputs[0], (pad.inputs[1].value[1:3, 0] + before).tolist()
        # PyTorch pads both sides alike. Where the far side needs more, pad by a stride and drop an output.
        axes = zip(geometries, outputs, before, source.shape[1:3], strict=True)
        extra = [int(geometry.reach(count) - near - extent > near) for geometry, count, near, extent in axes]
        padding = [near + more * stride for near, more, stride in zip(before, extra, op.strides, strict=True)]
        groups = source.shape[3] // weights.shape[1]
        bias = self._optional(node, 2)
        result = functional.conv2d(
            self._image(source), weights, bias, op.strides, padding, op.dilations, groups
        )
        return result.narrow(2, extra[0], outputs[0]).narrow(3, extra[1], outputs[1])

    def _transposed_convolution(self, node: Node) -> torch.Tensor:
        op: Any = node.op
        _, filters, source = node.inputs[:3]
        height, width = node.output.shape[1:3]
        (down, across), _ = op.geometry((height, width), filters.shape[1:3])
        weights = self._constant(filters, (3, 0, 1, 2))
        result = functional.conv_transpose2d(
            self._image(source), weights, self._optional(node, 3), op.strides
        )
        return result.narrow(2, down.leading_pad, height).narrow(3, across.leading_pad, width)

    def _pool(self, node: Node) -> torch.Tensor:
        op: Any = node.op
        taps, image = (op.filter_height, op.filter_width), self._image(node.inputs[0])
        padding = [geometry.leading_pad for geometry in op.geometry(node.inputs[0].shape[1:3], taps)[0]]
        ceil = op.padding.name == "SAME"
        if op.name == "MAX_POOL_2D":
            return functional.max_pool2d(image, taps, op.strides, padding, ceil_mode=ceil)
        return functional.avg_pool2d(image, taps, op.strides, padding, ceil, count_include_pad=False)


def styles_for(graph: Graph) -> list[str]:
    names = {node.op.name for node in graph.nodes}
    return ["NCHW", *["NHWC"] * ("CONV_2D" in names), *["plain"] * bool(names & {"RSQRT", "BATCH_MATMUL"})]
