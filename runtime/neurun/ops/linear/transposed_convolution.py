"""Transposed convolutions. Each phase of the output is an ordinary convolution with stride 1."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from neurun.ir.expr import Expr, rewrite, scalar
from neurun.ir.graph import Node
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive, WindowGeometry, assign
from neurun.ir.tensor import Shape
from neurun.ir.view import View
from neurun.ops.base.common import Activation, integers
from neurun.ops.base.movement import Bounds, stored_sizes
from neurun.ops.base.operator import NoLoweringError, option, require
from neurun.ops.base.sliding import check_reach, overlaps
from neurun.ops.linear.convolution import Convolution, Volumetric
from neurun.ops.linear.weighted_sum import WeightedSum

MAX_PHASES = 4096


class Phase(NamedTuple):
    """Along one axis, the outputs that use the same taps."""

    outputs: slice
    taps: slice
    source: slice
    geometry: WindowGeometry


def _phases(forward: WindowGeometry, outputs: int, extent: int) -> Iterator[Phase]:
    """Source position `i` reaches output `i * stride + tap * dilation - before`."""
    taps, stride, dilation, before = forward
    period = stride // math.gcd(stride, dilation)
    for phase in range(min(stride, outputs)):
        used = [tap for tap in range(taps) if (phase + before - tap * dilation) % stride == 0]
        last = used[-1] if used else 0
        start = (phase + before - last * dilation) // stride
        geometry = WindowGeometry(len(used), 1, dilation * period // stride, max(-start, 0))
        yield Phase(
            slice(phase, None, stride), slice(last, None, -period), slice(max(start, 0), extent), geometry
        )


def _cut(view: View, first_axis: int, parts: Iterable[slice]) -> View:
    for axis, part in enumerate(parts, first_axis):
        view = view.along(axis, part)
    return view


class Transposed(Convolution, compiled_per_size=True):
    shape_input = 0

    def output_shape(self, node: Node) -> Shape:
        return tuple(integers(node.inputs[0]))

    def input_range(self, node: Node, position: int) -> Bounds:
        return stored_sizes(node, 0) if position == 0 and self.main else None

    def infer(self, node: Node) -> list[Shape]:
        source, weights = self.checked_shapes(node)
        require(
            source[-1] == weights[-2], f"{node.inputs[self.main]} does not fit the weights {node.inputs[1]}"
        )
        self.geometry(source[1:-1], weights[:-2])
        shape = self.output_shape(node)
        require(
            len(shape) == len(source) and min(shape) >= 0 and shape[-1] == weights[-1],
            f"its output shape {list(shape)} does not fit the weights {node.inputs[1]}",
        )
        return [(source[0], *shape[1:])]

    def geometries_of(self, node: Node, weights: Shape) -> tuple[WindowGeometry, ...]:
        """Those of the convolution that this one transposes."""
        return self.geometry(node.output.shape[1:-1], weights[:-2])[0]

    def sums(self, node: Node, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        sums = np.zeros(node.output.shape, source.dtype)
        for tap, read, written in overlaps(
            self.geometries_of(node, weights.shape), source.shape[1:-1], sums.shape[1:-1]
        ):
            sums[written] += np.tensordot(source[read], weights[tap], 1)
        return sums

    def contract(self, node: Node, product: WeightedSum) -> Iterable[Primitive]:
        geometries, outputs = self.geometries_of(node, product.weights.shape), product.output.shape[1:-1]
        if (
            math.prod(
                min(geometry.stride, count) for geometry, count in zip(geometries, outputs, strict=True)
            )
            > MAX_PHASES
        ):
            raise NoLoweringError("its strides are too long")
        axes = map(_phases, geometries, outputs, product.source.shape[1:-1])
        return [_convolve(product, *zip(*phases, strict=True)) for phases in itertools.product(*axes)]


def _convolve(product: WeightedSum, outputs: Any, taps: Any, inputs: Any, geometries: Any) -> Primitive:
    stores = product.stores(lambda view: _cut(view, 1, outputs))
    ((target, result),) = stores
    source = _cut(product.source, 1, inputs)
    if not source.size or not all(geometry.taps for geometry in geometries):

        def without_sum(expr: Expr) -> Expr:
            return scalar(0, expr.dtype) if expr.op is Op.ACCUMULATOR else expr

        return assign(target, rewrite([result], without_sum)[0])
    check_reach(geometries, target.shape[1:-1], source.shape[1:-1])
    weights = _cut(product.weights, 0, taps).insert_axis(0, source.shape[0])
    return Contraction(
        target.shape, stores, source, geometries, product.dtype, weights, source_zero=product.source_zero
    )


class TransposeConv(Transposed, name="TRANSPOSE_CONV", code=67, tag=49, inputs=(3, 4), optional=(3,), main=2):
    planar = True
    axis_order = (1, 2, 3, 0)
    fused_activation_function: Activation = option(3, Activation, default=Activation.NONE)
    quantized_bias_type: int = option(4, "int8", default=0)


class Conv3DTranspose(
    Transposed, Volumetric, name="CONV_3D_TRANSPOSE", code=141, inputs=(3, 4), optional=(3,), main=2
):
    axis_order = (0, 1, 2, 4, 3)
