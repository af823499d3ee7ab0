"""Quantises weights and biases."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from neurun.compiler.graph.folding import run_eagerly
from neurun.errors import ModelError
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import F32, Quantization, Tensor
from neurun.ops.base.common import Activation
from neurun.ops.elementwise.convert import Dequantize
from neurun.ops.movement.shaping import Densify
from neurun.quantization.rounding import InputMoments, block_scales, compensated
from neurun.quantization.rules import Weighted, memory_of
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


class Encoder:
    """Encodes each constant once for each set of parameters, so that shared weights stay shared."""

    def __init__(self, moments: Mapping[tuple, list[InputMoments]]) -> None:
        self._moments = moments
        self._encoded: dict[tuple, Tensor] = {}
        self._fitted: dict[tuple, Quantization] = {}
        self._stored: dict[tuple, np.ndarray] = {}

    def constant(self, tensor: Tensor, grid: Grid, quantization: Quantization) -> Tensor:
        key = (tensor, grid, *_identity(quantization))
        if key not in self._encoded:
            self._encoded[key] = grid.encode(tensor, quantization)
        return self._encoded[key]

    def weights(
        self, weights: Tensor, axis: int, scheme: Scheme, least_scales: np.ndarray | float = 0.0
    ) -> Tensor:
        grid, memory = scheme.weights, memory_of(weights)
        moments = self._moments.get(memory, []) if scheme.compensates else []
        request = (memory, axis, grid, scheme.per_channel, np.asarray(least_scales).tobytes())
        if request not in self._fitted:
            self._fitted[request] = _fit(_finite(weights), axis, scheme, least_scales, moments)
        fitted = self._fitted[request]
        key = (memory, grid, *_identity(fitted))
        if key not in self._stored:
            self._stored[key] = (
                compensated(weights.value, fitted, grid, moments)
                if moments
                else grid.encode(weights, fitted).value
            )
        return self._encoded.setdefault((weights, key), grid.tensor(self._stored[key], weights.name, fitted))

    def weights_and_bias(
        self, node: Node, roles: Weighted, scheme: Scheme, source_scale: float, source_mean: np.ndarray | None
    ) -> dict[int, Tensor]:
        """The operands that replace the node's own, by position."""
        weights, bias, grid = node.inputs[roles.weights], node.optional(roles.bias), scheme.biases
        if bias is None:
            return {roles.weights: self.weights(weights, roles.axis, scheme)}
        # A nearly dead channel has so fine a scale that its bias would overflow the accumulator.
        least_scales = np.abs(_finite(bias), dtype=float).ravel() / (source_scale * (grid.limits[1] // 4))
        weights = self.weights(weights, roles.axis, scheme, least_scales)
        assert weights.quantization
        if scheme.corrects_biases and source_mean is not None:
            bias = Tensor.constant(bias.value + _mean_loss(node, roles, weights, source_mean), bias.name)
        steps = Quantization.of(weights.quantization.scales * F32.type(source_scale), axis=bias.rank - 1)
        return {roles.weights: weights, roles.bias: self.constant(bias, grid, steps)}


def _identity(quantization: Quantization) -> tuple:
    return quantization.axis, quantization.scales.tobytes(), quantization.zero_points.tobytes()


def _fit(
    values: np.ndarray,
    axis: int,
    scheme: Scheme,
    least_scales: np.ndarray | float,
    moments: list[InputMoments],
) -> Quantization:
    if scheme.block:
        return block_scales(values, scheme.weights, scheme.block, moments)
    if not scheme.per_channel:
        return scheme.weights.fit(values.min(), values.max(), 0, np.max(least_scales))
    others = tuple(each for each in range(values.ndim) if each != axis)
    return scheme.weights.fit(values.min(others), values.max(others), axis, least_scales)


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
