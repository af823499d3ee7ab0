"""Matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np

from neurun.ir.expr import accumulator, load, scalar
from neurun.ir.graph import Node
from neurun.ir.primitives import Contraction, Primitive, WindowGeometry, assign, store
from neurun.ir.tensor import F32, F64, I16, I32, I64, U8, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import as_output
from neurun.ops.base.common import (
    FLOATS,
    REALS,
    Activation,
    broadcast_shape,
    require_rank,
    require_real,
    require_same_type,
)
from neurun.ops.base.formula import temporary
from neurun.ops.base.operator import CUSTOM_CODE, NoLoweringError, OperandError, Operator, option, require
from neurun.ops.linear.base import Linear
from neurun.ops.linear.weighted_sum import Operands, WeightedSum


class MatrixProduct(Linear):
    def quantizes_source(self) -> bool:
        return True

    def sums(self, node: Node, source: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return source @ weights

    def contract(self, node: Node, product: WeightedSum) -> Iterable[Primitive]:
        shape = product.output.shape
        source, weights = (
            each.broadcast_to(shape[:-2] + each.shape[-2:]) for each in (product.source, product.weights)
        )
        yield Contraction(
            shape,
            product.stores(),
            source,
            (WindowGeometry(),),
            product.dtype,
            weights.insert_axis(len(shape) - 2),
            product.scales,
            product.weights_offset,
            source_zero=product.source_zero,
        )


def _swapped(matrices: View) -> View:
    rank = len(matrices.shape)
    return matrices.transpose((*range(rank - 2), rank - 1, rank - 2))


class WeightsFormat(IntEnum):
    DEFAULT = 0
    SHUFFLED4x16INT8 = 1
    SHUFFLED16x1FLOAT32 = 127

    @property
    def tile(self) -> tuple[int, int]:
        """The weights are stored one tile of this many rows and columns after another."""
        return {0: (1, 1), 1: (4, 16), 127: (16, 1)}[self]


class FullyConnected(
    MatrixProduct, name="FULLY_CONNECTED", code=9, tag=8, inputs=(2, 3), optional=(2,), types=REALS
):
    outputs = (1, 2)  # The second is a workspace of LiteRT's kernel for shuffled weights.
    rounds_once = narrow_weights = True

    fused_activation_function: Activation = option(0, Activation, default=Activation.NONE)
    weights_format: WeightsFormat = option(1, WeightsFormat, default=WeightsFormat.DEFAULT)
    keep_num_dims: bool = option(2, "bool", default=False)
    asymmetric_quantize_inputs: bool = option(3, "bool", default=False)
    quantized_bias_type: int = option(4, "int8", default=0)

    def infer(self, node: Node) -> list[Shape]:
        source, weights = node.inputs[:2]
        require_rank(weights, 2)
        require_real(source)
        self.check_types(source, weights, 0, node.optional(2), node.output)
        channels, depth = weights.shape
        fits = source.shape[-1:] == (depth,) or (
            depth and not self.keep_num_dims and source.size % depth == 0
        )
        require(fits, f"{source} does not divide into the rows of {depth} that the weights {weights} take")
        if self.weights_format:
            rows, columns = self.weights_format.tile
            whole = weights.data is not None and channels % rows == 0 and depth % columns == 0
            require(whole, f"shuffled weights must be constant, and whole tiles of {rows} by {columns}")
            require(
                weights.dtype == (F32 if columns == 1 else U8),
                f"{weights} cannot be {self.weights_format.name}",
            )
        leading = source.shape[:-1] if self.keep_num_dims else (_row_count(source, depth),)
        return [(*leading, channels), source.shape][: len(node.outputs)]

    def operands(self, node: Node) -> Operands:
        source, weights = node.inputs[:2]
        channels, depth = weights.shape
        if self.weights_format:
            rows, columns = self.weights_format.tile
            tiles = weights.value.reshape(channels // rows, depth // columns, rows, columns)
            plain = tiles.swapaxes(1, 2).reshape(weights.shape)
            weights = replace(
                weights, data=np.ascontiguousarray(plain ^ 0x80 if plain.dtype == U8 else plain)
            )
        count = _row_count(source, depth)
        output = View.of(node.output, (count, channels))
        return Operands(View.of(source, (count, depth)), weights, _swapped, 0, node.optional(2), output)

    def cuts_multiplier(self, weights: Tensor) -> bool:
        return weights.dtype == I16

    def reference(self, node: Node, *arrays: Any) -> Any:
        return [
            super().reference(node, *arrays),
            *(np.zeros(each.shape, each.dtype) for each in node.outputs[1:]),
        ]

    def lower(self, node: Node) -> Iterable[Primitive]:
        return [*super().lower(node), *(assign(each, scalar(0, each.dtype)) for each in node.outputs[1:])]


def _row_count(source: Tensor, depth: int) -> int:
    return source.size // depth if depth else math.prod(source.shape[:-1])


class BatchMatMul(MatrixProduct, name="BATCH_MATMUL", code=126, tag=101, inputs=2, types=(*REALS, I32, I64)):
    scale_rule: ClassVar[Any] = "own"
    adj_x: bool = option(0, "bool", default=False)
    adj_y: bool = option(1, "bool", default=False)
    asymmetric_quantize_inputs: bool = option(2, "bool", default=False)

    def arrange(self, right: View) -> View:
        return _swapped(right) if self.adj_y else right

    def cuts_multiplier(self, weights: Tensor) -> bool:
        return True

    def rows(self, left: Tensor) -> View:
        return _swapped(View.of(left)) if self.adj_x else View.of(left)

    def infer(self, node: Node) -> list[Shape]:
        left, right = node.inputs
        require(min(left.rank, right.rank) >= 2, f"{left} and {right} must have rank 2 or more")
        self.check_types(left, right, right.rank - 1 - self.adj_y, None, node.output)
        first, second = self.rows(left).shape, self.arrange(View.of(right)).shape
        require(first[-1] == second[-2], f"it cannot multiply {left} by {right}")
        return [(*broadcast_shape(first[:-2], second[:-2]), first[-2], second[-1])]

    def operands(self, node: Node) -> Operands:
        left, right = node.inputs
        return Operands(
            self.rows(left), right, self.arrange, right.rank - 1 - self.adj_y, None, View.of(node.output)
        )


class BatchMatMulV2(
    BatchMatMul, name="BatchMatMulV2", code=CUSTOM_CODE, tag=0, keys=("BatchMatMul", "BATCH_MATMUL")
):
    scale_rule = None
    adj_x: bool = option(None, "bool", default=False)
    adj_y: bool = option(None, "bool", default=False)
    asymmetric_quantize_inputs: bool = option(None, "bool", default=False)


class Einsum(Operator, name="Einsum", inputs=2, types=(*FLOATS, I32, I64)):
    equation: str = option(None, "str", default="")

    def labels(self, node: Node) -> list[list[str]]:
        """Those of both inputs and the output. The axes under an ellipsis are numbered from its end."""
        term = r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)"
        match = re.fullmatch(f"{term},{term}(->{term})?", self.equation.replace(" ", ""))
        if not match:
            raise OperandError(f"{self.equation!r} is not an equation with two inputs")
        parts = match.groups("")
        labels, hidden = [], 0
        for tensor, (head, dots, tail) in zip(node.inputs, (parts[:3], parts[3:6]), strict=True):
            count = tensor.rank - len(head + tail)
            require(
                count >= 0 if dots else count == 0, f"{tensor} does not fit the equation {self.equation!r}"
            )
            labels.append([*head, *map(str, range(-count, 0)), *tail])
            hidden = max(hidden, count)
        used = labels[0] + labels[1]
        once = "".join(sorted(label for label in used if label.isalpha() and used.count(label) == 1))
        head, dots, tail = parts[7:] if parts[6] else ("", "...", once)
        result = [*head, *map(str, range(-hidden if dots else 0, 0)), *tail]
        require(
            len(set(result) & set(used)) == len(result), f"{self.equation!r} has a repeated or unknown output"
        )
        return [*labels, result]

    def sizes(self, node: Node) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for tensor, labels in zip(node.inputs, self.labels(node), strict=False):
            for label, size in zip(labels, tensor.shape, strict=True):
                (sizes[label],) = broadcast_shape((sizes.get(label, 1),), (size,))
        return sizes

    def infer(self, node: Node) -> list[Shape]:
        require_same_type(*node.inputs, node.output)
        sizes = self.sizes(node)
        return [tuple(sizes[label] for label in self.labels(node)[-1])]

    def matrices(self, node: Node) -> list[tuple[View, Shape]]:
        """Each operand with its axes in the order of a batch of matrices, and the shape of that batch."""
        labels, sizes = self.labels(node), self.sizes(node)
        left, right, result = labels
        batch = [label for label in result if label in left and label in right]
        rows, columns = ([label for label in result if label not in other] for other in (right, left))
        depth = [label for label in sizes if label not in result]
        groups = [(batch, rows, depth), (batch, depth, columns), (batch, rows, columns)]
        matrices = []
        for tensor, own, parts in zip([*node.inputs, node.output], labels, groups, strict=True):
            view, strides = View.of(tensor), dict.fromkeys(sizes, 0)
            for label, stride in zip(own, view.strides, strict=True):
                strides[label] += stride  # A repeated label walks the diagonal.
            axes = [(sizes[label], strides[label]) for part in parts for label in part]
            matrices.append(
                (view.with_axes(axes), tuple(math.prod(map(sizes.__getitem__, part)) for part in parts))
            )
        return matrices

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        sizes, operands = self.sizes(node), list[Any]()
        *inputs, output = ([list(sizes).index(label) for label in each] for each in self.labels(node))
        for array, axes in zip(arrays, inputs, strict=True):
            wide = array.astype(F64) if array.dtype.kind == "f" else array
            operands += [np.broadcast_to(wide, np.take(list(sizes.values()), axes)), axes]
        return as_output(np.einsum(*operands, output, optimize=True), node.output)

    def lower(self, node: Node) -> Iterable[Primitive]:
        if node.output.dtype != F32 or not all(each.size for each in node.inputs):
            raise NoLoweringError("generated kernels take float32 operands that are not empty")
        *inputs, (target, shape) = self.matrices(node)
        prelude: list[Primitive] = []
        left, right = (View.of(temporary(view.shape, load(view), prelude), shape) for view, shape in inputs)
        result = Tensor(shape, F32)
        prelude.append(
            Contraction(
                shape, store(result, accumulator(F32)), left, (WindowGeometry(),), F32, right.insert_axis(1)
            )
        )
        return [*prelude, assign(target, View.of(result, target.shape))]
