"""MediaPipe's custom operators."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from neurun.ir.expr import Expr, load, maximum, minimum, position, scalar, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Map, Primitive, assign, store
from neurun.ir.tensor import F32, I32, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import activated
from neurun.ops.base.common import Activation, Padding, require_rank, require_same_type
from neurun.ops.base.formula import Formula
from neurun.ops.base.operator import OperandError, option, require
from neurun.ops.base.sliding import Windowed, margins_of, overlaps
from neurun.ops.linear.transposed_convolution import Transposed
from neurun.ops.movement.padding import pad, padded_shape

MAX_TAPS = 256


class Packed(Windowed):
    """The options are the bytes of a C struct: an int32 for each, in the order of their slots."""

    struct_size: ClassVar[int]

    @property
    def _fields(self) -> list[str]:
        return sorted(self.options, key=lambda name: self.options[name].slot or 0)

    @property
    def raw_options(self) -> bytes:
        # In C, paddings count from 1.
        values = [getattr(self, name) + (name == "padding") for name in self._fields]
        return struct.pack(f"<{len(values)}i", *values).ljust(self.struct_size, b"\0")

    @raw_options.setter
    def raw_options(self, raw: bytes) -> None:
        try:
            for name, value in zip(
                self._fields, struct.unpack_from(f"<{len(self._fields)}i", raw), strict=True
            ):
                kind = self.options[name].kind
                setattr(self, name, value if isinstance(kind, str) else kind(value - (name == "padding")))
        except (struct.error, ValueError) as error:
            raise OperandError(f"its options are damaged ({error})") from None


class Convolution2DTransposeBias(
    Transposed, Packed, name="Convolution2DTransposeBias", inputs=3, types=(F32,)
):
    axis_order = (1, 2, 3, 0)
    struct_size = 12

    def output_shape(self, node: Node) -> Shape:
        (batch, *extents, _), (channels, *taps, _) = (each.shape for each in node.inputs[:2])
        spatial = list(zip(extents, taps, self.strides, strict=True))
        full = [(extent - 1) * stride + count for extent, count, stride in spatial]
        if self.padding == Padding.VALID:
            return batch, *full, channels
        # MediaPipe's own kernel crops some sizes further than TensorFlow does; the file says which it meant.
        cropped = [
            size - max(count - (extent - 1) % stride - 1, 0)
            for size, (extent, count, stride) in zip(full, spatial, strict=True)
        ]
        if list(node.output.shape[1:3]) == cropped:
            return batch, *cropped, channels
        return batch, *(extent * stride for extent, _, stride in spatial), channels


class IndexedPool(Formula, Packed, types=(F32,), precision=F32):
    """An index is a float: the tap's number in row-major order, plus 0.1."""

    struct_size = 40

    filter_width: int = option(3, "int32", default=0)
    filter_height: int = option(4, "int32", default=0)
    fused_activation_function: Activation = option(5, Activation, default=Activation.NONE)

    def checked_taps(self, node: Node) -> Shape:
        require_same_type(*node.inputs, *node.outputs)
        require_rank(node.inputs[0], 4)
        require(
            self.filter_height * self.filter_width <= MAX_TAPS, f"its window has over {MAX_TAPS} elements"
        )
        return self.filter_height, self.filter_width


def _part(tensor: Tensor, region: tuple[slice, ...]) -> View:
    return View.of(tensor).along(1, region[1]).along(2, region[2])


class MaxPoolingWithArgmax2D(IndexedPool, name="MaxPoolingWithArgmax2D", outputs=2):
    def infer(self, node: Node) -> list[Shape]:
        taps = self.checked_taps(node)
        batch, height, width, channels = node.inputs[0].shape
        return [(batch, *self.positions((height, width), taps), channels)] * 2

    def definition(self, node: Node, values: np.ndarray) -> list[np.ndarray]:
        geometries, counts = self.geometry(values.shape[1:3], self.checked_taps(node))
        best, index = np.full(node.output.shape, np.finfo(F32).min), np.zeros(node.output.shape)
        for (row, column), written, read in overlaps(geometries, counts, values.shape[1:3]):
            better = values[read] > best[written]
            best[written][better], index[written][better] = (
                values[read][better],
                row * self.filter_width + column,
            )
        return [activated(self.fused_activation_function, best), index + 0.1]

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, (values, indices) = node.inputs[0], node.outputs
        geometries, counts = self.geometry(source.shape[1:3], self.checked_taps(node))
        if any(map(any, margins := margins_of(geometries, counts, source.shape[1:3]))):
            padded = Tensor(padded_shape(source.shape, margins), F32)
            yield from pad(source, padded, margins, scalar(-np.inf, F32))
            source, geometries = padded, tuple(each._replace(leading_pad=0) for each in geometries)
        best, index = scalar(np.finfo(F32).min, F32), scalar(0.1, F32)
        for (row, column), _, read in overlaps(geometries, counts, source.shape[1:3]):
            candidate = load(_part(source, read))
            index = select(candidate > best, row * self.filter_width + column + 0.1, index)
            best = maximum(best, candidate)
        yield Map(
            values.shape, store(values, self.fused_activation_function.apply(best)) + store(indices, index)
        )


class MaxUnpooling2D(IndexedPool, name="MaxUnpooling2D", inputs=2):
    def infer(self, node: Node) -> list[Shape]:
        (rows, columns), (source, indices) = self.checked_taps(node), node.inputs
        require(indices.shape == source.shape, f"{source} and {indices} must have one shape")
        self.geometry(source.shape[1:3], (rows, columns))
        batch, height, width, channels = source.shape
        return [(batch, height * rows, width * columns, channels)]

    def margins(self, axis: int, extent: int, span: int) -> tuple[int, int]:
        before = max((extent // span - 1) * self.strides[axis] + span - extent, 0) // 2
        return before, before

    def definition(self, node: Node, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        result = np.zeros(node.output.shape, F32)
        geometries, _ = self.geometry(result.shape[1:3], self.checked_taps(node))
        for (row, column), read, written in [*overlaps(geometries, values.shape[1:3], result.shape[1:3])][
            ::-1
        ]:
            chosen = np.trunc(indices[read]) == row * self.filter_width + column
            result[written][chosen] = values[read][chosen]
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        (source, indices), output, taps = node.inputs, node.output, self.checked_taps(node)
        if taps == self.strides:
            batch, height, width, channels = source.shape
            target = View.of(output, (batch, height, taps[0], width, taps[1], channels))
            value, index = (
                load(View.of(each, (batch, height, 1, width, 1, channels))) for each in node.inputs
            )
            tap = position(target.shape, 2) * self.filter_width + position(target.shape, 4)
            yield assign(target, select(_whole(index).equals(tap), value, 0))
            return
        yield assign(output, scalar(0, F32))
        geometries, _ = self.geometry(output.shape[1:3], taps)
        # Where windows overlap, the later source element wins, and it has the earlier tap.
        for (row, column), read, written in reversed(
            list(overlaps(geometries, source.shape[1:3], output.shape[1:3]))
        ):
            chosen = _whole(load(_part(indices, read))).equals(row * self.filter_width + column)
            yield assign(
                _part(output, written),
                select(chosen, load(_part(source, read)), load(_part(output, written))),
            )


def _whole(index: Expr) -> Expr:
    return minimum(maximum(-1, index), MAX_TAPS).cast(I32)
