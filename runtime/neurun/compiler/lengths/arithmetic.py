"""Where the operators that compute take the lengths, and what they must not see of the padding."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from neurun.compiler.graph.linked import blank
from neurun.compiler.lengths.extents import common, is_one_length, lengths_in, prove, reshaped
from neurun.compiler.lengths.movement import follow, only, without
from neurun.compiler.lengths.tracker import Tracker
from neurun.ir.evaluate import reduction_identity
from neurun.ir.graph import Node
from neurun.ir.tensor import F32, Tensor
from neurun.ops.base import movement
from neurun.ops.base.common import Padding
from neurun.ops.base.formula import Elementwise
from neurun.ops.elementwise.comparison import Relation, SelectV2
from neurun.ops.elementwise.convert import Cast, Dequantize, FakeQuant, Quantize
from neurun.ops.elementwise.division import Div, Dividing
from neurun.ops.elementwise.power import Pow
from neurun.ops.linear.convolution import GroupedConvolution
from neurun.ops.linear.matmul import BatchMatMul, Einsum, FullyConnected
from neurun.ops.linear.transposed_convolution import Transposed
from neurun.ops.movement.blocks import DepthBlocks
from neurun.ops.reduction.normalization import (
    InstanceNorm,
    L2Normalization,
    LocalResponseNormalization,
    RmsNorm,
)
from neurun.ops.reduction.pooling import Pool2D
from neurun.ops.reduction.reduce import ArgExtremum, Cumsum, Mean, Reduce, ReduceSum
from neurun.ops.reduction.search import TopKV2
from neurun.ops.reduction.softmax import Exponential, Softmax
from neurun.ops.vision.resize import Resize
from neurun.plan.capacity import Extents, Factors

__all__ = ["follow"]


@follow.register
def _broadcast(
    op: Elementwise | Relation | SelectV2 | Cast | Quantize | Dequantize | FakeQuant,
    node: Node,
    tracker: Tracker,
) -> list[Extents]:
    operands = [list(zip(each.shape, tracker.of(each), strict=True)) for each in node.inputs]
    if isinstance(op, SelectV2):
        operands[0] += [(1, ())] * (len(op.condition(node).shape) - node.inputs[0].rank)
    if isinstance(op, Dividing | Pow) and node.output.dtype.kind != "f":  # Its kernel checks each element.
        prove(not node.output.quantization)
        node.inputs[1] = tracker.masked(node.inputs[1], 1)
    axes = range(-node.output.rank, 0)
    return [tuple(common(each[axis] for each in operands if len(each) >= -axis) for axis in axes)]


@follow.register
def _reduce(op: Reduce, node: Node, tracker: Tracker) -> list[Extents]:
    source, extents, axes = node.inputs[0], only(node, tracker), op.axes(node)
    if any(summed := [extents[axis] for axis in axes]):
        tracker.mix(summed)
        prove(op.combine != "mul" or not source.quantization)
        fill = movement.blank(source) if op.combine == "add" else reduction_identity(op.combine, source.dtype)
        node.inputs[0] = tracker.masked(source, fill, axes)
        if isinstance(op, Mean):
            prove(source.dtype == F32)
            total = tracker.glue(ReduceSum(keep_dims=op.keep_dims), node.inputs, blank(node.output))
            count = [each for axis in axes for each in extents[axis] or [source.shape[axis]]]
            node.op, node.inputs = Div(), [total, tracker.product(count, F32)]
    kept = [axis for axis in range(source.rank) if op.keep_dims or axis not in axes]
    return [tuple(() if axis in axes else extents[axis] for axis in kept)]


@follow.register
def _softmax(op: Exponential, node: Node, tracker: Tracker) -> list[Extents]:
    source, extents = node.inputs[0], only(node, tracker)
    if extents[-1]:
        tracker.mix(extents[-1:])
        prove(source.dtype.kind == "f" and 0 < op.beta < math.inf)
        node.inputs[0] = tracker.masked(source, -math.inf, [source.rank - 1])
        if isinstance(op, Softmax):  # Or NaN, in a row that is NaN throughout.
            tracker.zeroed[node.output] = source.rank - 1
    return [extents]


@follow.register
def _position_of_extreme(op: ArgExtremum, node: Node, tracker: Tracker) -> list[Extents]:
    return [without(only(node, tracker), op.axis(node))]


@follow.register
def _running_sum(op: Cumsum, node: Node, tracker: Tracker) -> list[Extents]:
    extents, axis = only(node, tracker), op.axis(node)
    tracker.mix([extents[axis]])
    node.inputs[0] = tracker.masked(node.inputs[0], movement.blank(node.inputs[0]), [axis])
    return [extents]


@follow.register
def _along_last_axis(
    op: RmsNorm | L2Normalization | LocalResponseNormalization | TopKV2, node: Node, tracker: Tracker
) -> list[Extents]:
    extents = only(node, tracker)
    prove(not extents[-1])
    return [extents] * len(node.outputs)


@follow.register
def _each_image(
    op: Pool2D | Resize | InstanceNorm | DepthBlocks | Transposed, node: Node, tracker: Tracker
) -> list[Extents]:
    batch, *image = only(node, tracker, op.main)
    prove(not any(image))
    if isinstance(op, Transposed):
        first, *others = tracker.spelled(node.inputs[0])
        prove(first == lengths_in([batch]) and not any(others))
    return [(batch, *image)]


@follow.register
def _convolution(op: GroupedConvolution, node: Node, tracker: Tracker) -> list[Extents]:
    """Along a length, the mask stands in for the zeros past the end."""
    source, extents = node.inputs[0], only(node, tracker)
    prove(not extents[-1])
    axes = [axis for axis in range(1, source.rank - 1) if extents[axis]]
    for axis in axes:
        keeps_size = op.padding == Padding.SAME or node.output.shape[axis] == source.shape[axis]
        prove(is_one_length(extents[axis]) and op.strides[axis - 1] == 1 and keeps_size)
    prove(not axes or np.isfinite(node.inputs[1].value).all())
    tracker.mix(extents[1:])
    node.inputs[0] = tracker.masked(source, movement.blank(source), axes)
    return [extents]


@follow.register
def _fully_connected(op: FullyConnected, node: Node, tracker: Tracker) -> list[Extents]:
    source, weights = node.inputs[:2]
    extents = reshaped(source.shape, only(node, tracker), (*node.output.shape[:-1], weights.shape[1]))
    prove(len(node.outputs) == 1 and not extents[-1])
    return [extents]


@follow.register
def _batch_matmul(op: BatchMatMul, node: Node, tracker: Tracker) -> list[Extents]:
    matrices = ("km" if op.adj_x else "mk", "nk" if op.adj_y else "kn", "mn")
    tensors = zip([*node.inputs, node.output], matrices, strict=True)
    return _product(node, tracker, [[*range(2 - each.rank, 0), *labels] for each, labels in tensors])


@follow.register
def _einsum(op: Einsum, node: Node, tracker: Tracker) -> list[Extents]:
    return _product(node, tracker, op.labels(node))


def _product(node: Node, tracker: Tracker, labels: Sequence[Sequence[Hashable]]) -> list[Extents]:
    """Both sides of a sum over a length are masked, since zero times a stray infinity would be NaN."""
    *operands, result = labels
    axes: dict[Hashable, list[tuple[int, Factors]]] = {}
    for tensor, own in zip(node.inputs, operands, strict=True):
        for label, extent, held in zip(own, tensor.shape, tracker.of(tensor), strict=True):
            axes.setdefault(label, []).append((extent, held))
    factors = {label: common(each) for label, each in axes.items()}
    summed = [label for label in factors if factors[label] and label not in result]
    tracker.mix(factors[label] for label in summed)
    prove(all([extent > 1 for extent, _ in axes[label]] == [True, True] for label in summed))
    prove(all(label in own for label in summed for own in operands))

    def masked(tensor: Tensor, own: Sequence[Hashable]) -> Tensor:
        hidden = [axis for axis, label in enumerate(own) if label in summed]
        is_hidden = hidden == [tracker.zeroed.get(tensor)]
        return tensor if is_hidden else tracker.masked(tensor, movement.blank(tensor), hidden)

    node.inputs = list(map(masked, node.inputs, operands))
    return [tuple(factors[label] for label in result)]
