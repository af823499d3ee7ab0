"""Operators that join tensors along an axis, and those that part them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from neurun.formulas.floating import clamp, round_to_integer
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, load
from neurun.ir.graph import Node
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import F32, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import activated
from neurun.ops.base.common import (
    NUMBERS,
    Activation,
    all_per_tensor,
    is_quantized,
    normalize_axis,
    require_same_type,
    scale_of,
    zero_of,
)
from neurun.ops.base.movement import Bounds, counted, exactly
from neurun.ops.base.operator import OperandError, Operator, option, require


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _regions(whole: Tensor, axis: int, parts: Sequence[Tensor]) -> Iterator[tuple[View, Tensor]]:
    """Each part, with the region of the whole that it covers."""
    view = View.of(whole)
    ends = itertools.accumulate(part.shape[axis] for part in parts)
    for part, end in zip(parts, ends, strict=True):
        yield view.along(axis, slice(end - part.shape[axis], end)), part


class Concatenation(Operator, name="CONCATENATION", code=2, tag=10, inputs=(1, None), keys=("Concat",)):
    scale_rule = "joined"
    joins = True
    axis: int = option(0, "int32", default=0)
    fused_activation_function: Activation = option(1, Activation, default=Activation.NONE)

    def infer(self, node: Node) -> list[Shape]:
        first = node.inputs[0]
        require_same_type(*node.inputs, node.output)
        if self.fused_activation_function:
            require(first.dtype in NUMBERS, f"it cannot apply an activation to {first.dtype}")
            require(
                first.dtype.kind == "f" or self.fused_activation_function.limits, "only a clamp can be fused"
            )
        if not first.rank and self.axis == 0:  # LiteRT stacks scalars.
            require(not any(each.rank for each in node.inputs), "it cannot join scalars with tensors")
            return [(len(node.inputs),)]
        axis = normalize_axis(self.axis, first.rank)
        for each in node.inputs:
            if each.rank != first.rank or _without(each.shape, axis) != _without(first.shape, axis):
                raise OperandError(f"{first} and {each} may differ only along axis {axis}")
        return [
            (*first.shape[:axis], sum(each.shape[axis] for each in node.inputs), *first.shape[axis + 1 :])
        ]

    def _value(self, part: Tensor, output: Tensor) -> Expr:
        value, activation = load(part), self.fused_activation_function
        if not is_quantized(output):
            return activation.apply(value)
        parameters = [(scale_of(each), zero_of(each)) for each in (part, output) if all_per_tensor([each])]
        if len(set(parameters)) == 2:
            (scale, zero), (output_scale, output_zero) = parameters
            with np.errstate(all="ignore"):
                ratio = np.minimum(scale * (1 / output_scale), 2**20)
            real = clamp(value.cast(F32) * ratio + ratio * -zero, -(2**20), 2**20)
            value = round_to_integer(real) + output_zero
        elif not activation:
            return value
        return clamp(value, *activation.bounds(output)).cast(output.dtype)

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        parts = list(arrays)
        for position, part in enumerate(node.inputs):
            if part.dtype.kind == "f":
                parts[position] = activated(self.fused_activation_function, arrays[position])
            elif (
                part.size
                and part.dtype in NUMBERS
                and (value := self._value(part, node.output)).op is not Op.LOAD
            ):
                parts[position] = np.broadcast_to(evaluate(value, {part: arrays[position]}), part.shape)
        return np.concatenate(parts, self.axis) if arrays[0].ndim else np.stack(parts)

    def lower(self, node: Node) -> Iterable[Primitive]:
        if node.inputs[0].rank:
            regions = _regions(node.output, self.axis, node.inputs)
        else:
            regions = ((View.of(node.output).at(0, at), part) for at, part in enumerate(node.inputs))
        return [assign(region, self._value(part, node.output)) for region, part in regions]


class Pack(Operator, name="PACK", code=83, tag=59, inputs=(1, None), joins=True, scale_rule="joined"):
    values_count: int = option(0, "int32", default=0)
    axis: int = option(1, "int32", default=0)

    def infer(self, node: Node) -> list[Shape]:
        shape = node.inputs[0].shape
        require_same_type(*node.inputs, node.output)
        require(all(each.shape == shape for each in node.inputs), "its inputs must have one shape")
        axis = normalize_axis(self.axis, len(shape) + 1)
        return [(*shape[:axis], len(node.inputs), *shape[axis:])]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        return np.stack(arrays, self.axis)

    def lower(self, node: Node) -> Iterable[Primitive]:
        whole = View.of(node.output)
        return [assign(whole.at(self.axis, at), View.of(part)) for at, part in enumerate(node.inputs)]


class Unpack(Operator, name="UNPACK", code=88, tag=64, outputs=(0, None), copies=(0,), scale_rule="kept"):
    num: int = option(0, "int32", default=0)
    axis: int = option(1, "int32", default=0)

    def infer(self, node: Node) -> list[Shape]:
        source, count = node.inputs[0], len(node.outputs)
        require_same_type(source, *node.outputs)
        axis = normalize_axis(self.axis, source.rank)
        require(source.shape[axis] == count, f"axis {axis} of {source} does not have {count} parts")
        return [_without(source.shape, axis)] * count

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        parts = np.moveaxis(arrays[0], self.axis, 0)
        return [parts[at, ...] for at in range(len(parts))]

    def lower(self, node: Node) -> Iterable[Primitive]:
        whole = View.of(node.inputs[0])
        return [assign(part, whole.at(self.axis, at)) for at, part in enumerate(node.outputs)]


class Splitting(Operator, outputs=(1, None), scale_rule="kept"):
    num_splits: int = option(0, "int32", default=0)
    axis_input = 0

    def lengths(self, node: Node, extent: int) -> list[int]:
        raise NotImplementedError

    def _axis(self, node: Node) -> int:
        return normalize_axis(counted(node.inputs[self.axis_input], 1)[0], node.inputs[self.main].rank)

    def likely_axis(self, node: Node) -> int:
        """The axis, or if that is an input, the one that the shapes in the file suggest."""
        if node.inputs[self.axis_input].data is not None:
            return self._axis(node)
        stored = zip(node.output.shape, node.inputs[self.main].shape, strict=False)
        fitting = [(part == whole, whole % len(node.outputs) != 0) for part, whole in stored]
        return fitting.index(min(fitting)) if fitting else 0

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[self.main]
        require_same_type(source, *node.outputs)
        axis, shape = self._axis(node), source.shape
        return [(*shape[:axis], length, *shape[axis + 1 :]) for length in self.lengths(node, shape[axis])]

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        axis = self._axis(node)
        return np.split(arrays[self.main], np.cumsum([part.shape[axis] for part in node.outputs])[:-1], axis)

    def lower(self, node: Node) -> Iterable[Primitive]:
        regions = _regions(node.inputs[self.main], self._axis(node), node.outputs)
        return [assign(part, region) for region, part in regions]

    def input_range(self, node: Node, position: int) -> Bounds:
        return (self.likely_axis(node),) * 2 if position == self.axis_input else None


class Split(Splitting, name="SPLIT", code=49, tag=35, inputs=2, main=1, copies=(1,)):
    def lengths(self, node: Node, extent: int) -> list[int]:
        count = len(node.outputs)
        require(extent % count == 0, f"an axis of {extent} does not divide into {count} equal parts")
        return [extent // count] * count


class SplitV(Splitting, name="SPLIT_V", code=102, tag=79, inputs=3, copies=(0,)):
    axis_input = 2

    def lengths(self, node: Node, extent: int) -> list[int]:
        given = counted(node.inputs[1], len(node.outputs))
        lengths = list(given)
        if -1 in lengths:
            lengths[lengths.index(-1)] = extent - sum(given) - 1
        require(min(lengths) >= 0 and sum(lengths) == extent, f"{given} does not divide an axis of {extent}")
        return lengths

    def input_range(self, node: Node, position: int) -> Bounds:
        if position != 1:
            return super().input_range(node, position)
        axis = self.likely_axis(node)
        stored = [sum(part.shape[axis : axis + 1]) for part in node.outputs[:-1]]
        fits = sum(stored) <= sum(node.inputs[0].shape[axis : axis + 1])
        return exactly([*(length * fits for length in stored), -1], node.inputs[1])
