"""Reductions along axes, and running sums."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from neurun.formulas.fixed_point import Multiplier, clamp_to, requantize
from neurun.formulas.integer_math import scaled_wide
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, constant, load, maximum, minimum, position, scalar, select
from neurun.ir.graph import Node
from neurun.ir.operations import Combiner, Op
from neurun.ir.primitives import Primitive, Reduction, assign, store
from neurun.ir.tensor import BOOL, F16, F32, F64, I32, I64, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import as_output, real_values
from neurun.ops.base.common import (
    COMPLEX,
    NUMBERS,
    Activation,
    centered,
    integers,
    is_quantized,
    normalize_axis,
    real,
    scale_of,
    stored,
    zero_of,
)
from neurun.ops.base.formula import Formula, check_operands, converted
from neurun.ops.base.operator import CUSTOM_CODE, NoLoweringError, option, require

MAX_MASKED_TERMS = 1 << 18
MAX_STEPS = 1024
_REDUCERS: dict[str, tuple[np.ufunc, float]] = {
    "add": (np.add, 0),
    "mul": (np.multiply, 1),
    "max": (np.maximum, -np.inf),
    "min": (np.minimum, np.inf),
}


def reduced(values: np.ndarray, combine: str, axes: tuple[int, ...]) -> np.ndarray:
    """The definition of "add", "mul", "max" or "min" along axes, in float64."""
    function, start = _REDUCERS[combine]
    return function.reduce(values, axes, np.promote_types(values.dtype, F64), initial=start)


class AlongAxes(Formula, inputs=2, parameters=(1,), precision=F32, types=NUMBERS):
    """Input 1 lists axes of input 0."""

    def axes(self, node: Node) -> tuple[int, ...]:
        source, listed = node.inputs
        values = integers(listed)
        return tuple(sorted({normalize_axis(axis, source.rank) for axis in values})) if source.rank else ()

    def axis(self, node: Node) -> int:
        source, listed = node.inputs
        require(listed.size == 1, f"{listed} must hold one axis")
        return normalize_axis(integers(listed)[0], source.rank)

    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        return (0, max(node.inputs[0].rank - 1, 0)) if position == 1 else None


def _kept(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def _dropped(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(extent for axis, extent in enumerate(shape) if axis not in axes)


def reduction(shape: Shape, axes: tuple[int, ...], output: Tensor, value: Expr) -> Reduction:
    """Stores one value for each row. With no axes, each element is a row."""
    target = View.of(output, _kept(shape, axes))
    return Reduction(shape, store(target, value), axes)


class Reduce(AlongAxes, tag=27, family="Reduce"):
    keep_dims: bool = option(0, "bool", default=False)
    combine: ClassVar[Combiner]

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        check_operands([source], node.output)
        return [(_kept if self.keep_dims else _dropped)(source.shape, self.axes(node))]

    def definition(self, node: Node, values: np.ndarray, _: np.ndarray) -> np.ndarray:
        return reduced(values, self.combine, self.axes(node))

    def formula(self, node: Node, value: Expr, count: int) -> Expr:
        """On real numbers, or plain integers."""
        return value.reduce(self.combine)

    def integer_rule(self, node: Node, stored_value: Expr, count: int) -> Expr:
        return converted(node.inputs[0], node.output, stored_value.reduce(self.combine))

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, output, axes = node.inputs[0], node.output, self.axes(node)
        shape, count = source.shape, math.prod(source.shape[axis] for axis in axes)
        view = View.of(source)
        if not axes:
            view, shape, axes = view.insert_axis(0), (1, *shape), (0,)
        value = Expr(Op.LOAD, source.dtype, value=view)
        if is_quantized(source) and is_quantized(output):
            return [reduction(shape, axes, output, self.integer_rule(node, value, count))]
        value = value.cast({BOOL: I32, F16: F32}.get(source.dtype, source.dtype))
        result = self.formula(node, value, count)
        return [
            reduction(shape, axes, output, result > 0 if output.dtype == BOOL else stored(result, output))
        ]


class ReduceSum(Reduce, name="SUM", code=74, combine="add", types=NUMBERS + COMPLEX, scale_rule="own"):
    def integer_rule(self, node: Node, stored_value: Expr, count: int) -> Expr:
        factor = scale_of(node.inputs[0]) / scale_of(node.output)
        return _scaled_sum(node, stored_value, count, Multiplier.of(factor))


class Mean(Reduce, name="MEAN", code=40, combine="add", planar=True, scale_rule="own"):
    def definition(self, node: Node, values: np.ndarray, _: np.ndarray) -> np.ndarray:
        return reduced(values, "add", self.axes(node)) / (values.size // node.output.size)

    def formula(self, node: Node, value: Expr, count: int) -> Expr:
        if value.dtype.kind == "f":
            return value.reduce("add") / count
        return value.cast(I64).reduce("add") / max(count, 1)

    def integer_rule(self, node: Node, stored_value: Expr, count: int) -> Expr:
        """LiteRT divides the multiplier by the count, in fixed point."""
        mantissa, exponent = map(int, Multiplier.of(scale_of(node.inputs[0]) / scale_of(node.output)))
        count = max(count, 1)
        shift = min(count.bit_length() - 1, 32, 31 + exponent)
        multiplier = Multiplier(
            np.asarray((mantissa << shift) // count, I32), np.asarray(exponent - shift, I32)
        )
        return _scaled_sum(node, stored_value, count, multiplier)


def _scaled_sum(node: Node, stored_value: Expr, count: int, multiplier: Multiplier) -> Expr:
    source, output = node.inputs[0], node.output
    bounds = Activation.NONE.bounds(output)
    if count << (8 * source.dtype.itemsize + max(int(multiplier.exponent), 0)) <= 2**32:
        return requantize(
            centered(source, stored_value).reduce("add"), multiplier, zero_of(output), bounds, output.dtype
        )
    factor = math.ldexp(int(multiplier.mantissa), int(multiplier.exponent) - 31) * scale_of(output)
    return stored(centered(source, stored_value).cast(I64).reduce("add").cast(F32) * factor, output)


class ReduceProd(Reduce, name="REDUCE_PROD", code=81, combine="mul"):
    def integer_rule(self, node: Node, stored_value: Expr, count: int) -> Expr:
        raise NoLoweringError("a quantised product rounds after each factor")

    def reference(self, node: Node, *arrays: Any) -> np.ndarray | Sequence[np.ndarray]:
        source, output = node.inputs[0], node.output
        if not (is_quantized(source) and is_quantized(output) and output.size):
            return super().reference(node, *arrays)
        if not source.size:
            return np.full(output.shape, evaluate(stored(constant(F32.type(1)), output)))
        axes = self.axes(Node(self, [source, Tensor.constant(arrays[1])], node.outputs))
        rows = np.moveaxis(arrays[0], axes, range(len(axes))).reshape(-1, output.size).astype(I64) - zero_of(
            source
        )
        # Each step takes an equal share of the output's scale, which keeps partial products in range.
        factor = scale_of(source) / scale_of(output) ** (1 / len(rows))
        product = rows[0]
        for row in rows[1:]:
            product = evaluate(scaled_wide(constant(product * row), factor)).astype(I64)
        result = scaled_wide(constant(product), factor) + zero_of(output)
        values = evaluate(clamp_to(result, Activation.NONE.bounds(output), output.dtype))
        return np.broadcast_to(values, output.size).reshape(output.shape).copy()


class ReduceMax(Reduce, name="REDUCE_MAX", code=82, combine="max", types=(*NUMBERS, BOOL), copies=(0,)):
    scale_rule = "kept"


class ReduceMin(Reduce, name="REDUCE_MIN", code=89, combine="min", types=(*NUMBERS, BOOL), copies=(0,)):
    scale_rule = "kept"


class ReduceAny(Reduce, name="REDUCE_ANY", code=91, combine="max", types=(BOOL,)):
    pass


class ReduceAll(Reduce, name="REDUCE_ALL", code=140, combine="min", types=(BOOL,)):
    pass


class All(ReduceAll, name="All", code=CUSTOM_CODE, tag=0, keys=("ReduceAll", "REDUCE_ALL")):
    keep_dims: bool = option(None, "bool", default=False)


class ArgExtremum(AlongAxes, family="ArgMinMax", types=(*NUMBERS, BOOL), scale_rule="kept"):
    """The first position of the extreme value. NaN never is one."""

    output_type: int = option(0, "int8", default=0)  # The output's own type decides.
    combine: ClassVar[Combiner]

    def infer(self, node: Node) -> list[Shape]:
        source, axis = node.inputs[0], self.axis(node)
        require(node.output.dtype in (I32, I64), f"{node.output} must be int32 or int64")
        require(
            source.shape[axis] or 0 in _dropped(source.shape, (axis,)), f"axis {axis} of {source} is empty"
        )
        return [_dropped(source.shape, (axis,))]

    def on_floats(self, node: Node) -> bool:
        return node.inputs[0].dtype.kind == "f"

    def definition(self, node: Node, values: np.ndarray, _: np.ndarray) -> np.ndarray:
        return np.fmax(values if self.combine == "max" else -values, -np.inf).argmax(self.axis(node))

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, axis = node.inputs[0], self.axis(node)
        value = load(source)
        if source.dtype.kind == "f":
            value = maximum(-np.inf, real(source)) if self.combine == "max" else minimum(np.inf, real(source))
        elif source.dtype.itemsize < 4:
            value = value.cast(I32)
        places = select(
            value.equals(value.reduce(self.combine)), position(source.shape, axis), source.shape[axis]
        )
        return [reduction(source.shape, (axis,), node.output, places.reduce("min").cast(node.output.dtype))]


class ArgMax(ArgExtremum, name="ARG_MAX", code=56, tag=40, combine="max"):
    pass


class ArgMin(ArgExtremum, name="ARG_MIN", code=79, tag=57, combine="min"):
    pass


class Cumsum(AlongAxes, name="CUMSUM", code=128, tag=102):
    exclusive: bool = option(0, "bool", default=False)
    reverse: bool = option(1, "bool", default=False)

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        check_operands([source], node.output)
        self.axis(node)
        return [source.shape]

    def reference(self, node: Node, values: np.ndarray, axis: np.ndarray) -> np.ndarray:
        source, along = node.inputs[0], int(axis.item())
        terms = real_values(source, values) if is_quantized(source) or self.on_floats(node) else values
        sums = np.zeros_like(terms)
        terms, running = (np.moveaxis(each, along, 0)[:: -1 if self.reverse else 1] for each in (terms, sums))
        drifts = sums.dtype.kind == "f" and len(terms) > MAX_STEPS
        working = F64 if drifts else sums.dtype
        running[self.exclusive :] = np.cumsum(terms[: len(terms) - self.exclusive], 0, working)
        if not is_quantized(node.output):
            return as_output(sums, node.output)
        return np.broadcast_to(evaluate(stored(constant(sums), node.output)), sums.shape).copy()

    def lower(self, node: Node) -> Iterable[Primitive]:
        source, axis = node.inputs[0], self.axis(node)
        count, contiguous = source.shape[axis], math.prod(source.shape[axis + 1 :])
        if source.dtype.itemsize >= 4 and not node.output.storage and contiguous >= 8 and count <= MAX_STEPS:
            return list(self._running_sums(source, node.output, axis))
        if not is_quantized(source) and count * source.size <= MAX_MASKED_TERMS:
            return [self._masked_sums(source, node.output, axis)]
        raise NoLoweringError("a long or quantised running sum has no generated kernel")

    def _masked_sums(self, source: Tensor, output: Tensor, axis: int) -> Primitive:
        """Quadratic work, but one kernel."""
        terms = View.of(source).insert_axis(axis, source.shape[axis])
        result, term = position(terms.shape, axis), position(terms.shape, axis + 1)
        early, late = (result, term) if self.reverse else (term, result)
        value = select(early < late if self.exclusive else early <= late, real(source, load(terms)), 0)
        return reduction(terms.shape, (axis + 1,), output, stored(value.reduce("add"), output))

    def _running_sums(self, source: Tensor, output: Tensor, axis: int) -> Iterator[Primitive]:
        order = slice(None, None, -1 if self.reverse else 1)
        terms, sums = (View.of(each).along(axis, order) for each in (source, output))
        yield assign(sums.at(axis, 0), scalar(0, source.dtype) if self.exclusive else terms.at(axis, 0))
        for step in range(1, source.shape[axis]):
            value = load(sums.at(axis, step - 1)) + load(terms.at(axis, step - self.exclusive))
            yield assign(sums.at(axis, step), value)
