"""Pooling. Padding takes no part in a maximum or an average."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from neurun.formulas.fixed_point import clamp_to
from neurun.formulas.floating import parameter
from neurun.ir.evaluate import evaluate, reduction_identity
from neurun.ir.expr import Expr, accumulator, load, select, sqrt
from neurun.ir.graph import Node
from neurun.ir.operations import Combiner, Op
from neurun.ir.primitives import Primitive, Window, WindowGeometry, store
from neurun.ir.tensor import F32, F64, I32, I64, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import activated, as_output, real_values
from neurun.ops.base.common import (
    QUANTIZED,
    REALS,
    Activation,
    centered,
    is_quantized,
    real,
    require_rank,
    require_real,
    same_scale,
    scale_of,
    zero_of,
)
from neurun.ops.base.formula import check_operands, temporary
from neurun.ops.base.operator import NoLoweringError, option
from neurun.ops.base.sliding import Windowed, check_reach, overlap


class Pool2D(Windowed, tag=5, family="Pool2D", types=REALS, planar=True):
    filter_width: int = option(3, "int32", default=0)
    filter_height: int = option(4, "int32", default=0)
    fused_activation_function: Activation = option(5, Activation, default=Activation.NONE)
    combine: ClassVar[Combiner] = "add"

    @property
    def taps(self) -> Shape:
        return self.filter_height, self.filter_width

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require_rank(source, 4)
        check_operands([source], node.output)
        if not self.keeps_scale(node):
            require_real(source, node.output)
        batch, height, width, channels = source.shape
        return [(batch, *self.positions((height, width), self.taps), channels)]

    def geometries_of(self, node: Node) -> tuple[WindowGeometry, ...]:
        extents = node.inputs[0].shape[1:3]
        return tuple(map(WindowGeometry.trimmed, *self.geometry(extents, self.taps), extents))

    def counts(self, node: Node) -> np.ndarray:
        """How many elements lie in each window, as (height, width, 1)."""
        sides = []
        for geometry, count, extent in zip(
            self.geometries_of(node), node.output.shape[1:], node.inputs[0].shape[1:], strict=False
        ):
            starts = np.arange(count) * geometry.stride - geometry.leading_pad
            sides.append(np.maximum(np.minimum(starts + geometry.taps, extent) - np.maximum(starts, 0), 1))
        return functools.reduce(np.multiply.outer, sides)[..., None]

    def term(self, source: Tensor) -> Expr:
        """What the window combines."""
        return load(source) if is_quantized(source) else real(source)

    def finish(self, node: Node, combined: Expr) -> Expr:
        raise NotImplementedError

    def window(self, node: Node, prelude: list[Primitive]) -> Window:
        source, geometries = node.inputs[0], self.geometries_of(node)
        term = self.term(source)
        if term.op is not Op.LOAD:
            source = temporary(source.shape, term, prelude)
        dtype = term.dtype
        if dtype.kind != "f":
            fits = (
                self.combine == "max"
                or geometries[0].taps * geometries[1].taps << (8 * dtype.itemsize) < 2**31
            )
            dtype = I32 if fits else I64
        total, zero = accumulator(dtype), 0
        if self.combine == "add" and is_quantized(source) and (zero := zero_of(source)):
            total += parameter(self.counts(node) * zero, dtype)  # So a PAD before it can be left out.
        stores, shape = store(node.output, self.finish(node, total)), node.output.shape
        return Window(shape, stores, View.of(source), geometries, dtype, self.combine, source_zero=zero)

    def combined(self, node: Node, values: np.ndarray) -> np.ndarray:
        """The sum or the maximum of each window, in NumPy: down the columns, then along the rows."""
        working = values.dtype if self.combine == "max" else F64 if values.dtype.kind == "f" else I64
        for axis, geometry in enumerate(self.geometries_of(node), 1):
            source, count = values.swapaxes(0, axis), node.output.shape[axis]
            result = np.full((count, *source.shape[1:]), reduction_identity(self.combine, working))
            for tap in range(geometry.taps):
                if parts := overlap(geometry, tap, count, len(source)):
                    written = result[parts[0]]
                    (np.add if self.combine == "add" else np.fmax)(written, source[parts[1]], out=written)
            values = result.swapaxes(0, axis)
        return values

    def averaged(self, node: Node, values: np.ndarray) -> np.ndarray:
        return self.combined(node, values) / self.combined(node, np.ones_like(values[:1, :, :, :1]))

    def definition(self, node: Node, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def reference(self, node: Node, values: np.ndarray) -> np.ndarray:
        source, output = node.inputs[0], node.output
        if not output.size:
            return np.empty(output.shape, output.dtype)
        if output.dtype.kind == "f":
            pooled = self.definition(node, real_values(source, values))
            return as_output(activated(self.fused_activation_function, pooled), output)
        terms = np.broadcast_to(evaluate(self.term(source), {source: values}), source.shape)
        result = self.finish(node, accumulator(self.window(node, []).dtype))
        return np.ascontiguousarray(evaluate(result, accumulated=self.combined(node, terms)))

    def lower(self, node: Node) -> Iterable[Primitive]:
        prelude: list[Primitive] = []
        window = self.window(node, prelude)
        if window.dtype == F64:
            raise NoLoweringError("generated kernels do not pool float64")
        check_reach(window.geometries, window.shape[1:3], window.source.shape[1:3])
        return [*prelude, window]

    def keeps_scale(self, node: Node) -> bool:
        """Whether it works on the stored integers, which then need not even have a scale."""
        activation, output = self.fused_activation_function, node.output
        clamps = activation.limits if is_quantized(output) else activation is Activation.NONE
        return bool(clamps) and output.dtype in QUANTIZED and same_scale(node.inputs[0], output)

    def clamped(self, node: Node, value: Expr) -> Expr:
        activation, output = self.fused_activation_function, node.output
        if activation is Activation.NONE:
            return value.cast(output.dtype)
        return clamp_to(value, activation.bounds(output), output.dtype)


class MaxPool2D(Pool2D, name="MAX_POOL_2D", code=17, combine="max", scale_rule="kept"):
    def definition(self, node: Node, values: np.ndarray) -> np.ndarray:
        return self.combined(node, values)

    def finish(self, node: Node, combined: Expr) -> Expr:
        if self.keeps_scale(node):
            return self.clamped(node, combined)
        return self.fused_activation_function.store(real(node.inputs[0], combined), node.output)


class AvgPool2D(Pool2D, name="AVERAGE_POOL_2D", code=1, keys=("AveragePool2D",), scale_rule="kept"):
    def definition(self, node: Node, values: np.ndarray) -> np.ndarray:
        return self.averaged(node, values)

    def finish(self, node: Node, combined: Expr) -> Expr:
        source, counts = node.inputs[0], self.counts(node)
        if self.keeps_scale(node):
            half = parameter(counts // 2, combined.dtype)
            nudged = select(combined > 0, combined + half, combined - half)
            # Below 2 ** 24 a float32 quotient truncates as the integer one does, and it vectorises.
            working = F32 if int(counts.max()) << (8 * source.dtype.itemsize) < 2**23 else combined.dtype
            return self.clamped(node, (nudged.cast(working) / parameter(counts, working)).cast(I32))
        if not is_quantized(source):
            return self.fused_activation_function.store(
                combined / parameter(counts, combined.dtype), node.output
            )
        mean = (combined.cast(F32) / parameter(counts, F32) - zero_of(source)) * scale_of(source)
        return self.fused_activation_function.store(mean, node.output)


class L2Pool2D(Pool2D, name="L2_POOL_2D", code=12):
    def definition(self, node: Node, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self.averaged(node, values**2))

    def keeps_scale(self, node: Node) -> bool:
        return False

    def term(self, source: Tensor) -> Expr:
        """Integer squares have the same sum in any order."""
        working = I32 if source.dtype.itemsize == 1 else I64
        value = centered(source).cast(working) if is_quantized(source) else real(source)
        return value * value

    def finish(self, node: Node, combined: Expr) -> Expr:
        source = node.inputs[0]
        squares, unit = (combined.cast(F32), scale_of(source)) if is_quantized(source) else (combined, 1)
        root = sqrt(squares / parameter(self.counts(node), squares.dtype)) * unit
        return self.fused_activation_function.store(root, node.output)
