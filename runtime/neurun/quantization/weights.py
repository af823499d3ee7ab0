"""Quantises the weights of operators whose inputs and outputs stay float32."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from neurun.ir.graph import GLUE, Graph, Node
from neurun.ir.tensor import F32, Quantization, Tensor
from neurun.ops.table import OPERATORS
from neurun.quantization import rules
from neurun.quantization.constants import Encoder
from neurun.quantization.schemes import DYNAMIC_INT8, INT8_WO, Scheme

BLOCK_MAGNITUDES = (2.0**-10, 2.0**15)  # The largest weights whose blocks' scales suit float16.


def weights_of(node: Node) -> tuple[Tensor, int] | None:
    """The constant that the operator multiplies by or looks up, and its axis that gets the scales."""
    if table := rules.embedding_table(node):
        return table, 0
    roles = rules.WEIGHTED.get(node.op.name)
    if (roles or node.op.name == "BATCH_MATMUL") and rules.is_real_constant(weights := node.inputs[1]):
        axis = roles.axis if roles else weights.rank - 1 - getattr(node.op, "adj_y", 0)
        if axis < weights.rank and not getattr(node.op, "weights_format", 0):
            return weights, axis
    return None


def scheme_for(node: Node, scheme: Scheme) -> Scheme | None:
    """The nearest to `scheme` in which both this runtime and LiteRT run the operator, with float edges."""
    if not (found := weights_of(node)):
        return None
    weights, is_table = found[0], node.op.name in ("GATHER", "EMBEDDING_LOOKUP")
    if scheme.block:
        least, most = BLOCK_MAGNITUDES
        has_kernel = node.op.name in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
        fits = weights.shape[-1] % scheme.block == 0 and least < np.abs(weights.value).max() < most
        return scheme if has_kernel and fits else scheme_for(node, DYNAMIC_INT8)
    if is_table:
        return scheme if scheme.weights.symmetric else INT8_WO
    if scheme.dynamic:
        return scheme if rules.is_dense(node) else INT8_WO
    return None if scheme.activations else scheme


def with_quantized_weights(node: Node, scheme: Scheme, encoder: Encoder) -> list[Node]:
    """The nodes that replace one, for a scheme that `scheme_for` gave."""
    found = weights_of(node)
    assert found
    weights = encoder.weights(*found, scheme)
    if node.op.name == "GATHER":
        return _scaled_gather(node, weights)
    if not (scheme.dynamic or node.op.name == "EMBEDDING_LOOKUP"):
        return _dequantizing(node, weights)
    op = node.op
    if hasattr(op, "asymmetric_quantize_inputs"):
        op = type(op)(**vars(op) | {"asymmetric_quantize_inputs": True})
    return [Node(op, [node.inputs[0], weights, *node.inputs[2:]], node.outputs, node.index)]


def _dequantizing(node: Node, weights: Tensor) -> list[Node]:
    """Only a DEQUANTIZE tells every runtime to leave the other operand in float."""
    real = Tensor(weights.shape, F32, f"{weights.name}_dequantize{node.index}")
    return [
        Node(OPERATORS["DEQUANTIZE"](), [weights], [real], GLUE),
        replace(node, inputs=[node.inputs[0], real, *node.inputs[2:]]),
    ]


def _scaled_gather(node: Node, table: Tensor) -> list[Node]:
    """LiteRT's GATHER only copies, so it takes the rows and their scales apart."""
    assert table.quantization
    indices, output, unit = node.inputs[1], node.output, Quantization.of(1)
    scales = Tensor.constant(table.quantization.scales[:, None], f"{table.name}_scales")
    rows = replace(output, name=f"{output.name}_rows", dtype=table.dtype, quantization=unit)
    whole = replace(output, name=f"{output.name}_unscaled")
    signature = output.signature and (*output.signature[:-1], 1)
    factors = Tensor((*output.shape[:-1], 1), F32, f"{output.name}_scales", signature=signature)
    return [
        Node(node.op, [replace(table, quantization=unit), indices], [rows], node.index),
        Node(node.op, [scales, indices], [factors], GLUE),
        Node(OPERATORS["DEQUANTIZE"](), [rows], [whole], GLUE),
        Node(OPERATORS["MUL"](), [whole, factors], [output], GLUE),
    ]


def in_upstream_form(graph: Graph) -> Graph:
    """Gives a weights-only model's layers their integers directly, marked to keep products in float."""
    marked: dict[Tensor, Tensor] = {}
    stored: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if (
            node.op.name == "DEQUANTIZE"
            and (weights := node.inputs[0]).data is not None
            and weights.quantization
        ):
            twin = replace(weights, quantization=replace(weights.quantization, weights_only=True))
            stored[node.output] = marked.setdefault(weights, twin)
        elif node.op.name in rules.WEIGHTS_ONLY and node.inputs[1] in stored:
            nodes.pop()  # The DEQUANTIZE that stands before it.
            node = replace(node, inputs=[stored.get(each, each) for each in node.inputs])
        nodes.append(node)
    return replace(graph, nodes=nodes)
