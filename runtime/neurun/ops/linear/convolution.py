"""Convolutions in two and three dimensions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from neurun.ir.expr import load
from neurun.ir.graph import Node
from neurun.ir.primitives import Contraction, Primitive, Window, WindowGeometry, assign
from neurun.ir.tensor import Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import REALS, Activation, require_rank, require_real
from neurun.ops.base.operator import option, require
from neurun.ops.base.sliding import Windowed, check_reach, margins_of, overlaps
from neurun.ops.linear.base import Linear
from neurun.ops.linear.weighted_sum import Operands, WeightedSum
from neurun.ops.movement.padding import pad, padded_shape

MAX_PADDED_DILATION = 8  # Past it, a copy of the source would be mostly padding.


class Convolution(Windowed, Linear, inputs=(2, 3), optional=(2,), types=REALS):
    axis_order: ClassVar[
        Shape
    ]  # The axes of the stored weights that are the taps, the depth and the channels.

    def arrange(self, weights: View) -> View:
        return weights.transpose(self.axis_order)

    def operands(self, node: Node) -> Operands:
        source, output = View.of(node.inputs[self.main]), View.of(node.output)
        bias, summed = node.optional(max(self.main, 1) + 1), len(self.axis_order) - 1
        return Operands(source, node.inputs[1], self.arrange, self.axis_order[-1], bias, output, summed)

    def checked_shapes(self, node: Node) -> tuple[Shape, Shape]:
        """Those of the source and of the arranged weights."""
        source, weights = node.inputs[self.main], node.inputs[1]
        require_rank(source, len(self.axis_order))
        require_rank(weights, len(self.axis_order))
        require_real(source)
        self.check_types(
            source, weights, self.axis_order[-1], node.optional(max(self.main, 1) + 1), node.output
        )
        return source.shape, self.arrange(View.of(weights)).shape

    def geometries_of(self, node: Node, weights: Shape) -> tuple[WindowGeometry, ...]:
        return self.geometry(node.inputs[0].shape[1:-1], weights[:-2])[0]


class GroupedConvolution(Convolution):
    def infer(self, node: Node) -> list[Shape]:
        (batch, *extents, inputs), (*taps, depth, channels) = self.checked_shapes(node)
        groups = inputs // depth if depth else 1
        require(
            groups and groups * depth == inputs and channels % groups == 0,
            f"{node.inputs[0]} has {inputs} channels, which do not fit the weights {node.inputs[1]}",
        )
        return [(batch, *self.positions(tuple(extents), tuple(taps)), channels)]

    def product(self, node: Node) -> WeightedSum:
        product = super().product(node)
        if not product.row_zero:
            return product
        # The zero point is known only during the run, so the padding has to be written out.
        source = product.source.tensor
        margins = margins_of(
            *self.geometry(source.shape[1:-1], product.weights.shape[:-2]), source.shape[1:-1]
        )
        if not any(map(any, margins)):
            return product
        padded = Tensor(padded_shape(source.shape, margins), source.dtype)
        prelude = [*product.prelude, *pad(source, padded, margins, load(product.row_zero))]
        return replace(product, prelude=prelude, source=View.of(padded))

    def sums(self, node: Node, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        sums = np.zeros(node.output.shape, source.dtype)
        depth, channels = weights.shape[-2:]
        groups = source.shape[-1] // depth if depth else 1
        for tap, written, read in overlaps(
            self.geometries_of(node, weights.shape), sums.shape[1:-1], source.shape[1:-1]
        ):
            part = sums[written]
            rows = source[read].reshape(part.size // channels, groups, depth).swapaxes(0, 1)
            columns = np.ascontiguousarray(weights[tap].T).reshape(groups, channels // groups, depth)
            part += (rows @ columns.mT).swapaxes(0, 1).reshape(part.shape)
        return sums

    def contract(self, node: Node, product: WeightedSum) -> Iterable[Primitive]:
        source, weights = product.source, product.weights
        geometries = self.geometries_of(node, weights.shape)
        if product.row_zero:  # The source holds its padding.
            geometries = tuple(each._replace(leading_pad=0) for each in geometries)
        check_reach(geometries, product.output.shape[1:-1], source.shape[1:-1])
        groups = source.shape[-1] // weights.shape[-2]
        if groups > 1 and weights.shape[-2] == 1:
            return _depthwise(product, weights.at(-2, 0), geometries)

        def grouped(view: View) -> View:
            rank = len(view.shape)
            parts = view.split(-1, (groups, view.shape[-1] // groups))
            return parts.transpose((rank - 1, *range(rank - 1), rank)) if groups > 1 else view

        stores, weights = (
            product.stores(grouped),
            grouped(weights).insert_axis(int(groups > 1), source.shape[0]),
        )
        shape, zero = stores[0].view.shape, product.source_zero
        return [
            Contraction(shape, stores, grouped(source), geometries, product.dtype, weights, source_zero=zero)
        ]


def _depthwise(
    product: WeightedSum, weights: View, geometries: tuple[WindowGeometry, ...]
) -> list[Primitive]:
    source, prelude = product.source, []
    multiplier = weights.shape[-1] // source.shape[-1]
    if multiplier > 1:
        repeated = Tensor((*source.shape[:-1], weights.shape[-1]), source.dtype)
        prelude = [
            assign(View.of(repeated, (*source.shape, multiplier)), source.insert_axis(len(source.shape)))
        ]
        source = View.of(repeated)
    shape, zero = product.output.shape, product.source_zero
    window = Window(
        shape, product.stores(), source, geometries, product.dtype, "add", weights, source_zero=zero
    )
    return [*prelude, window]


class Conv2D(GroupedConvolution, name="CONV_2D", code=3, tag=1, axis_order=(1, 2, 3, 0), planar=True):
    fused_activation_function: Activation = option(3, Activation, default=Activation.NONE)
    dilation_w_factor: int = option(4, "int32", default=1)
    dilation_h_factor: int = option(5, "int32", default=1)
    quantized_bias_type: int = option(6, "int8", default=0)

    @property
    def dilations(self) -> Shape:
        return self.dilation_h_factor, self.dilation_w_factor

    def quantizes_source(self) -> bool:
        return max(self.dilations) <= MAX_PADDED_DILATION

    def row_rank(self, operands: Operands) -> int:
        pointwise = operands.weights.shape[1:3] == self.strides == (1, 1)
        return 1 if pointwise else operands.summed


class DepthwiseConv2D(GroupedConvolution, name="DEPTHWISE_CONV_2D", code=4, tag=2, axis_order=(1, 2, 0, 3)):
    """A convolution with one group for each input channel. The shapes decide the multiplier."""

    planar = True

    depth_multiplier: int = option(3, "int32", default=0)
    fused_activation_function: Activation = option(4, Activation, default=Activation.NONE)
    dilation_w_factor: int = option(5, "int32", default=1)
    dilation_h_factor: int = option(6, "int32", default=1)

    dilations = Conv2D.dilations

    def infer(self, node: Node) -> list[Shape]:
        require(
            node.inputs[1].shape[:1] == (1,),
            f"its weights {node.inputs[1]} must be [1, height, width, channels]",
        )
        return super().infer(node)

    def sums_in_int64(self, operands: Operands) -> bool:
        return operands.source.dtype.itemsize == 2

    def sums(self, node: Node, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        sums = np.zeros(node.output.shape, source.dtype)
        source = source.repeat(sums.shape[-1] // source.shape[-1], -1)
        for tap, written, read in overlaps(
            self.geometries_of(node, weights.shape), sums.shape[1:-1], source.shape[1:-1]
        ):
            sums[written] += source[read] * weights[tap]
        return sums


class Volumetric(Windowed, tag=106):
    stride_d: int = option(1, "int32", default=0)
    stride_w: int = option(2, "int32", default=0)
    stride_h: int = option(3, "int32", default=0)
    fused_activation_function: Activation = option(4, Activation, default=Activation.NONE)
    dilation_d_factor: int = option(5, "int32", default=1)
    dilation_w_factor: int = option(6, "int32", default=1)
    dilation_h_factor: int = option(7, "int32", default=1)

    @property
    def strides(self) -> Shape:
        return self.stride_d, self.stride_h, self.stride_w

    @property
    def dilations(self) -> Shape:
        return self.dilation_d_factor, self.dilation_h_factor, self.dilation_w_factor


class Conv3D(GroupedConvolution, Volumetric, name="CONV_3D", code=132, axis_order=(0, 1, 2, 3, 4)):
    pass
