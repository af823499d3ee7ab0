"""Follows lengths through the integers that a graph computes from shapes.

Such a tensor is folded at capacity. Beside it stand its powers: how often each element has each length as a
factor. Only copies and products keep that form; for any other use, the tensor becomes an input of the plan.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from neurun.compiler.graph.folding import run_node
from neurun.ir.graph import Node
from neurun.ir.tensor import F64, I32, I64, Tensor
from neurun.ops.base.movement import Rearrangement
from neurun.ops.elementwise.binary import Add, Mul
from neurun.ops.elementwise.convert import Cast
from neurun.ops.movement.gather import Gather
from neurun.ops.movement.joining import Splitting, Unpack
from neurun.ops.movement.scatter import UnsortedSegmentProd
from neurun.ops.movement.shaping import BroadcastArgs
from neurun.ops.reduction.reduce import ReduceProd

LARGEST_SIZE = np.iinfo(I32).max


def powers_after(node: Node, known: Mapping[Tensor, np.ndarray], count: int) -> list[np.ndarray] | None:
    """For each output of a node whose inputs are all constants; `count` is the number of lengths."""
    op, inputs = node.op, node.inputs
    if any(each.dtype not in (I32, I64) or each.quantization for each in [inputs[op.main], *node.outputs]):
        return None
    if getattr(op, "fused_activation_function", None):
        return None
    powers = [known.get(each, np.zeros((*each.shape, count), I32)) for each in inputs]
    match op:
        case Cast() if np.abs(inputs[0].value).max(initial=0) <= LARGEST_SIZE:
            return powers
        case Mul() if _fits(inputs[0].value.astype(F64) * inputs[1].value):
            return [powers[0] + powers[1]]
        case Add() if not all(each.value.any() for each in inputs):
            return [powers[0] + powers[1]]
        case ReduceProd() if inputs[1] not in known and _fits(_bound(inputs[0])):
            return [powers[0].sum(op.axes(node)).reshape(*node.output.shape, count)]
        case UnsortedSegmentProd() if (
            known.keys().isdisjoint(inputs[1:]) and node.output.size and _fits(_bound(inputs[0]))
        ):
            ids, segments = inputs[1].value, range(node.output.shape[0])  # As in a converted Einsum.
            return [np.stack([powers[0][ids == each].sum(0) for each in segments])]
        case BroadcastArgs() if inputs[0].shape == inputs[1].shape:
            agree = (powers[0] == powers[1]).all(-1) | (inputs[0].value == 1) | (inputs[1].value == 1)
            return [np.maximum(powers[0], powers[1])] if agree.all() else None
    if op.joins:
        copied = range(len(inputs))
    elif isinstance(op, Rearrangement | Gather | Unpack | Splitting):
        copied = range(op.main, op.main + 1)
    else:
        return None
    if any(each in known for at, each in enumerate(inputs) if at not in copied):
        return None

    def moved(number: int) -> list[np.ndarray]:
        operands = [
            Tensor.constant(powers[at][..., number].astype(each.dtype)) if at in copied else each
            for at, each in enumerate(inputs)
        ]
        return run_node(replace(node, inputs=operands), [each.data for each in operands])

    return [np.stack(each, -1) for each in zip(*map(moved, range(count)), strict=True)]


def _bound(factors: Tensor) -> np.ndarray:
    """On the product of any of them."""
    return np.maximum(np.abs(factors.value.astype(F64)), 1).prod()


def _fits(products: np.ndarray) -> bool:
    return bool(np.all(np.abs(products) <= LARGEST_SIZE))
