"""The weights and the output ranges that the quantiser knows. Each operator's `scale_rule` says the rest."""

from __future__ import annotations

from typing import NamedTuple

from neurun.ir.graph import Node
from neurun.ir.tensor import ABSENT, F32, I8, I16, U8, Tensor

# Larger values stand for infinity, as in masks and the padding of pools. They would swamp all the others.
LARGEST, LARGEST_LOGIT = 1e8, 1e3
SHORTEST_ROW = (
    16  # Of an embedding. Narrower tables hold coordinates and the like, and a scale costs as much.
)


class Weighted(NamedTuple):
    """Positions among an operator's inputs, and the weights' axis of output channels."""

    source: int = 0
    weights: int = 1
    bias: int = 2
    axis: int = 0


WEIGHTS_ONLY = {"CONV_2D": Weighted(), "DEPTHWISE_CONV_2D": Weighted(axis=3), "FULLY_CONNECTED": Weighted()}
WEIGHTED = WEIGHTS_ONLY | {"TRANSPOSE_CONV": Weighted(source=2, bias=3)}

SQUARING = {"SQUARED_DIFFERENCE", "SQUARE", "MUL", "POW"}
AVERAGING = {"MEAN", "SUM", "ADD", "RESHAPE"}
"""How converters write out the variance of a norm."""

FIXED = {
    "LOGISTIC": {U8: (1 / 256, 0), I8: (1 / 256, -128), I16: (1 / 32768, 0)},
    "TANH": {U8: (1 / 128, 128), I8: (1 / 128, 0), I16: (1 / 32768, 0)},
    "L2_NORMALIZATION": {U8: (1 / 128, 128), I8: (1 / 128, 0), I16: (1 / 32768, 0)},
    "SOFTMAX": {U8: (1 / 255, 0), I8: (1 / 256, -128), I16: (1 / 32767, 0)},
}
"""The scale and zero point of an output whose range is known."""


def is_real(tensor: Tensor) -> bool:
    return tensor.dtype == F32 and tensor is not ABSENT


def is_real_constant(tensor: Tensor) -> bool:
    return is_real(tensor) and tensor.data is not None and tensor.size > 0


def has_constant_weights(node: Node, roles: Weighted) -> bool:
    weights, bias = node.inputs[roles.weights], node.optional(roles.bias) or ABSENT
    return (
        is_real_constant(weights)
        and weights.rank > roles.axis
        and bias.dtype == F32
        and bias.data is not None
    )


def is_dense(node: Node) -> bool:
    """Whether each output channel is a sum over all the input channels, with a row of constant weights."""
    if node.op.name not in ("FULLY_CONNECTED", "CONV_2D") or not is_real_constant(node.inputs[1]):
        return False
    source, weights = node.inputs[:2]
    if node.op.name == "CONV_2D":
        return weights.rank == 4 and source.shape[-1:] == weights.shape[-1:]
    return weights.rank == 2 and not getattr(node.op, "weights_format", 0)


def embedding_table(node: Node) -> Tensor | None:
    """The constant whose rows the operator looks up, if it does."""
    gathers_rows = node.op.name == "GATHER" and not any(vars(node.op).values())
    if not (gathers_rows or node.op.name == "EMBEDDING_LOOKUP"):
        return None
    table = node.inputs[node.op.main]
    if not is_real_constant(table) or table.rank != 2 or table.shape[1] < SHORTEST_ROW:
        return None
    return table if -LARGEST < table.value.min() <= table.value.max() < LARGEST else None


def memory_of(constant: Tensor) -> tuple:
    """Equal for constants that share their values, as the weights of a model's signatures do."""
    return constant.value.ctypes.data, constant.shape
