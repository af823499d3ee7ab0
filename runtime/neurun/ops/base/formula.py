"""Bases for operators that lower to maps and reductions of scalar formulas."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from neurun.formulas.fixed_point import Multiplier, clamp_to, requantize
from neurun.ir.expr import Expr, load
from neurun.ir.graph import Node
from neurun.ir.interpreter import Values, interpret
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import F64, I32, Shape, Tensor
from neurun.ops.base.arrays import activated, as_output, real_values
from neurun.ops.base.common import (
    Activation,
    all_per_tensor,
    broadcast_shape,
    centered,
    check_quantization,
    is_quantized,
    real,
    require_real,
    require_same_type,
    same_scale,
    stored,
    zero_of,
)
from neurun.ops.base.operator import Operator, require


def bind(
    node: Node, arrays: Sequence[np.ndarray | None], parameters: Iterable[int] = ()
) -> tuple[Node, Values]:
    """A copy of the node, and its inputs' arrays by tensor. The inputs at `parameters` become constants.

    The main operand never is one, since a constant of one element would lose the axes that reductions need.
    """
    inputs, values = list(node.inputs), {}
    for position, array in enumerate(arrays):
        if array is not None:
            array = np.asarray(array, order="C")
            fixed = position in parameters or inputs[position].data is not None
            known = array if fixed and position != node.op.main else None
            inputs[position] = replace(inputs[position], data=known)
            values[inputs[position]] = array
    return replace(node, inputs=inputs), values


def contents(tensor: Tensor, values: Values) -> np.ndarray:
    return values[tensor] if tensor.data is None else tensor.data


def temporary(shape: Shape, value: Expr, prelude: list[Primitive]) -> Tensor:
    """A tensor that holds the value: a constant if it can be, or else written at the end of `prelude`."""
    result = Tensor(shape, value.dtype)
    primitive = assign(result, value)
    if all(view.tensor.data is not None for view in primitive.reads()):
        return Tensor.constant(interpret([primitive], {})[result])
    prelude.append(primitive)
    return result


def requantized(value: Expr, factor: Any, output: Tensor, bounds: tuple[int, int] | None = None) -> Expr:
    """An int32 times a real factor, by LiteRT's double rounding, as an element of a quantised output."""
    bounds = bounds or Activation.NONE.bounds(output)
    if np.all(factor == 1):
        return clamp_to(value + zero_of(output), bounds, output.dtype)
    return requantize(value, Multiplier.of(factor), zero_of(output), bounds, output.dtype)


def converted(source: Tensor, output: Tensor, value: Expr | None = None) -> Expr:
    """An element of `source` (or `value`, read from it), in the output's scale."""
    value = load(source) if value is None else value
    return value if same_scale(source, output) else stored(real(source, value), output)


def check_operands(inputs: Sequence[Tensor], output: Tensor, *, per_channel: bool = False) -> None:
    """The operands must all be quantised, or else all have one type. Only inputs may be `per_channel`."""
    tensors = [*inputs, output]
    for each in filter(is_quantized, [output] if per_channel else tensors):
        require(all_per_tensor([each]), f"{each} must have one scale")
    check_quantization(*tensors)
    if not all(map(is_quantized, tensors)):
        require_same_type(*tensors)


class Formula(Operator):
    """On `reference`, floats come from `definition`, which shares no arithmetic with the lowering.

    Integer results follow LiteRT's rule to the bit. That rule is written once, so NumPy runs its primitives.
    """

    parameters: ClassVar[tuple[int, ...]] = ()  # Inputs whose values the lowering reads.
    precision: ClassVar[np.dtype] = F64  # Of `definition`. Float32 is enough for what rounds at most once.

    def definition(self, node: Node, *values: Any) -> Any:
        """The result, or a list of them, in plain NumPy, from the real values of the inputs."""
        raise NotImplementedError

    def on_floats(self, node: Node) -> bool:
        return node.output.dtype.kind in "fc"

    def integer_primitives(self, node: Node) -> Iterable[Primitive]:
        return self.lower(node)

    def reference(self, node: Node, *arrays: Any) -> np.ndarray | Sequence[np.ndarray]:
        if not node.output.size:
            return [np.empty(each.shape, each.dtype) for each in node.outputs]
        node, values = bind(node, arrays, self.parameters)
        if not self.on_floats(node):
            return [interpret(self.integer_primitives(node), values)[node.output]]
        found = self.definition(
            node, *(real_values(each, values[each], self.precision) for each in node.inputs)
        )
        return list(map(as_output, found if isinstance(found, list) else [found], node.outputs))


class Elementwise(Formula, planar=True):
    """One formula over inputs that broadcast. It takes plain integers if `types` lists int32."""

    fused_activation_function = Activation.NONE

    def function(self, *values: Any) -> np.ndarray:
        """Its definition, on arrays of floats. A class keyword may name a NumPy function instead."""
        raise NotImplementedError

    def definition(self, node: Node, *values: np.ndarray) -> np.ndarray:
        return activated(self.fused_activation_function, self.function(*values))

    def formula(self, *values: Any) -> Expr:
        """On real numbers, or plain integers."""
        raise NotImplementedError

    def integer_rule(self, node: Node, *quantized: Any) -> Expr | None:
        """LiteRT's, if it has one. `quantized` are the inputs as int32, less their zero points."""
        return None

    def has_headroom(self, operands: Sequence[Tensor]) -> bool:
        """The integer rules have no room for 16 bits beside a zero point."""
        return not any(each.dtype.itemsize == 2 and zero_of(each) for each in operands)

    def infer(self, node: Node) -> list[Shape]:
        check_operands(node.inputs, node.output, per_channel=True)
        if I32 not in self.types and node.output.dtype.kind in "iu":
            require_real(*node.inputs, node.output)
        return [broadcast_shape(*(each.shape for each in node.inputs))]

    def expression(self, node: Node) -> Expr:
        operands, activation = [*node.inputs, node.output], self.fused_activation_function
        if node.output.dtype.kind in "iu" and not all(map(is_quantized, operands)):
            return activation.apply(self.formula(*map(load, node.inputs)))
        if all_per_tensor(operands) and activation.limits and self.has_headroom(operands):
            exact = self.integer_rule(node, *map(centered, node.inputs))
            if exact is not None:
                return exact
        return activation.store(self.formula(*map(real, node.inputs)), node.output)

    def integer_primitives(self, node: Node) -> Iterable[Primitive]:
        return [assign(node.output, self.expression(node))]

    def lower(self, node: Node) -> Iterable[Primitive]:
        return [assign(node.output, self.expression(node))]
