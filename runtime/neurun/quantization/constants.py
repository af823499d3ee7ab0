"""Quantises weights and biases."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from neurun.compiler.graph.folding import run_eagerly
from neurun.errors import ModelError
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import ABSENT, F32, Quantization, Tensor
from neurun.ops.base.common import Activation
from neurun.ops.elementwise.convert import Dequantize
from neurun.ops.movement.shaping import Densify
from neurun.quantization.rules import WEIGHTS_ONLY, Weighted
from neurun.quantization.schemes import Grid, Scheme


def with_plain_constants(graph: Graph) -> Graph:
    """Turns float16 and sparse weights into the float32 constants that they stand for."""
    plain: dict[Tensor, Tensor] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=[plain.get(each, each) for each in node.inputs])
        unpacks = isinstance(node.op, Dequantize | Densify) and node.inputs[0].data is not None
        if unpacks and node.output not in graph.outputs:
            (value,) = run_eagerly(node, [node.inputs[0].value])
            plain[node.output] = Tensor.constant(value, node.output.name, node.output.quantization)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


def has_constant_weights(node: Node, roles: Weighted) -> bool:
    operands = [node.inputs[roles.weights], node.optional(roles.bias) or ABSENT]
    constant = all(each.dtype == F32 and each.data is not None for each in operands)
    return constant and operands[0].size > 0 and operands[0].rank > roles.axis


class Encoder:
    """Encodes each constant once for each set of parameters, so that shared weights stay shared."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self._encoded: dict[tuple, Tensor] = {}

    def constant(self, tensor: Tensor, grid: Grid, quantization: Quantization) -> Tensor:
        key = (
            tensor,
            grid,
            quantization.axis,
            quantization.scales.tobytes(),
            quantization.zero_points.tobytes(),
        )
        if key not in self._encoded:
            self._encoded[key] = grid.encode(tensor, quantization)
        return self._encoded[key]

    def weights(self, weights: Tensor, axis: int, least_scales: np.ndarray | float = 0.0) -> Tensor:
        values, grid = _finite(weights), self._scheme.weights
        if self._scheme.per_channel:
            others = tuple(each for each in range(weights.rank) if each != axis)
            fitted = grid.fit(values.min(others), values.max(others), axis, least_scales)
        else:
            fitted = grid.fit(values.min(), values.max(), 0, np.max(least_scales))
        return self.constant(weights, grid, replace(fitted, weights_only=self._scheme.activations is None))

    def weights_and_bias(
        self, node: Node, roles: Weighted, source_scale: float, source_mean: np.ndarray | None
    ) -> dict[int, Tensor]:
        """The operands that replace the node's own, by position."""
        weights, bias, grid = node.inputs[roles.weights], node.optional(roles.bias), self._scheme.biases
        if bias is None:
            return {roles.weights: self.weights(weights, roles.axis)}
        # A nearly dead channel has so fine a scale that its bias would overflow the accumulator.
        least_scales = np.abs(_finite(bias), dtype=float).ravel() / (source_scale * (grid.limits[1] // 4))
        weights = self.weights(weights, roles.axis, least_scales)
        assert weights.quantization
        if self._scheme.corrects_biases and source_mean is not None:
            bias = Tensor.constant(bias.value + _mean_loss(node, roles, weights, source_mean), bias.name)
        steps = Quantization.of(weights.quantization.scales * F32.type(source_scale), axis=bias.rank - 1)
        return {roles.weights: weights, roles.bias: self.constant(bias, grid, steps)}


def _mean_loss(node: Node, roles: Weighted, rounded: Tensor, source_mean: np.ndarray) -> np.ndarray:
    """What rounding the weights takes from each output channel, on average."""
    assert rounded.quantization
    scales, zero_points = rounded.quantization.spread(rounded.rank)
    arrays = [each.data for each in node.inputs]
    if any(each is None for position, each in enumerate(arrays) if position != roles.source):
        return np.zeros((), F32)  # TRANSPOSE_CONV with a computed output shape.
    lost = node.inputs[roles.weights].value - (rounded.value - zero_points.astype(F32)) * scales
    changed = {roles.source: source_mean, roles.weights: lost, roles.bias: np.zeros_like(arrays[roles.bias])}
    linear = type(node.op)(**vars(node.op) | {"fused_activation_function": Activation.NONE})
    operands: list = [changed.get(position, each) for position, each in enumerate(arrays)]
    (loss,) = run_eagerly(replace(node, op=linear), operands)
    return loss.reshape(-1, loss.shape[-1]).mean(0) if loss.size else np.zeros((), F32)


def _finite(constant: Tensor) -> np.ndarray:
    if not np.isfinite(constant.value).all():
        raise ModelError(
            f"{constant} holds NaN or infinity, which cannot be quantised", "export the model again"
        )
    return constant.value


def quantize_weights(graph: Graph, encoder: Encoder) -> Graph:
    nodes = []
    for node in graph.nodes:
        inputs = list(node.inputs)
        if (roles := WEIGHTS_ONLY.get(node.op.name)) and has_constant_weights(node, roles):
            inputs[roles.weights] = encoder.weights(inputs[roles.weights], roles.axis)
        nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=nodes)
