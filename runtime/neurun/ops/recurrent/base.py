"""What the recurrent operators share: operand checks, sequence layouts, directions and state.

A state input that is a variable tensor is updated in place. Any other gives only the initial value. Outputs
past those that circle defines receive the final states, in input order, which is how NNAPI passes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from neurun.formulas.floating import logistic
from neurun.ir.expr import Expr
from neurun.ir.graph import Node
from neurun.ir.interpreter import interpret
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import ABSENT, F32, I8, U8, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import activated, as_output, sigmoid
from neurun.ops.base.common import Activation
from neurun.ops.base.operator import Operator, require
from neurun.ops.recurrent.unrolling import Unroller
from neurun.ops.recurrent.values import OperandValues

SIGMOID = 6  # An activation that NNAPI's cells have beside circle's.


class CellActivation(NamedTuple):
    formula: Callable[[Expr], Expr]
    function: Callable[[np.ndarray], np.ndarray]


def activation(code: int) -> CellActivation:
    require(0 <= code <= SIGMOID, f"it has an unknown activation, {code}")
    if code == SIGMOID:
        return CellActivation(logistic, sigmoid)
    return CellActivation(Activation(code).apply, partial(activated, Activation(code)))


def expect(role: str, tensor: Tensor, shape: Shape | None, dtype: np.dtype) -> None:
    require(tensor is not ABSENT, f"its {role} must be given")
    wanted = f"{dtype}{'' if shape is None else list(shape)}"
    fits = tensor.dtype == dtype and shape in (None, tensor.shape)
    require(fits, f"its {role} must be {wanted}, not {tensor}")


def expect_quantized(role: str, tensor: Tensor, shape: Shape | None, dtype: np.dtype) -> None:
    expect(role, tensor, shape, dtype)
    found = tensor.quantization
    usable = found and found.per_tensor and 0 < found.scale < np.inf and abs(found.zero_point) <= 2**15
    require(usable, f"its {role} must have one positive scale, and {tensor} has not")


def expect_real(role: str, weights: Tensor, shape: Shape) -> None:
    """Checks the weights of a float operator, which are float32 or, in a hybrid one, bytes with scales."""
    hybrid = weights.dtype in (I8, U8)
    expect(role, weights, shape, weights.dtype if hybrid else F32)
    found = weights.quantization
    by_row = found and not found.block and found.axis == 0 and found.scales.shape == shape[:1]
    require(not hybrid or by_row or (found and found.per_tensor), f"its {role} need a scale, or one per row")


def expect_state(role: str, state: Tensor, shape: Shape, dtype: np.dtype) -> None:
    """Only a state's size matters: converters store some flat."""
    expect(role, state, state.shape if state.size == np.prod(shape) else shape, dtype)


def matrix_shape(role: str, weights: Tensor) -> Shape:
    require(weights.rank == 2 and weights.size, f"its {role} must be a matrix with elements, not {weights}")
    return weights.shape


def finish(unroller: Unroller, states: Sequence[tuple[Tensor, View]], receivers: Sequence[Tensor]) -> None:
    """Copies each state's final value to its receiving output, and to the state if that is a variable."""
    for (_, value), receiver in zip(states, receivers, strict=False):
        unroller.add(assign(View.of(receiver, value.shape), value))
    for state, value in states:
        if state.variable and value.tensor is not state:
            unroller.add(assign(View.of(state, value.shape), value))


def result_shapes(node: Node, main: list[Shape], states: Sequence[Tensor]) -> list[Shape]:
    """The shapes of the main outputs, and of any that receive final states."""
    count = len(node.outputs)
    require(
        count in (len(main), len(main) + len(states)), f"its outputs must number {len(main)}, not {count}"
    )
    for output, state in zip(node.outputs[len(main) :], states, strict=False):
        expect("final state", output, None, state.dtype)
    return [*main, *(state.shape for state in states)][:count]


@dataclass(frozen=True)
class Sweep:
    """One pass over a sequence."""

    source: Tensor
    auxiliary: Tensor = ABSENT
    time_major: bool = True
    backward: bool = False

    def timeline(self, tensor: Tensor) -> View:
        """A tensor that is laid out as the source is, as (step, batch, channels)."""
        view = View.of(tensor)
        if tensor.rank == 2:
            return view.insert_axis(0)
        view = view if self.time_major else view.transpose((1, 0, 2))
        return view.along(0, slice(None, None, -1 if self.backward else 1))

    def in_order(self, array: np.ndarray) -> np.ndarray:
        """The same for an array."""
        steps = array[None] if array.ndim == 2 else array if self.time_major else array.swapaxes(0, 1)
        return steps[::-1] if self.backward else steps

    def projected(
        self, values: OperandValues, weights: Sequence[Tensor], auxiliary: Sequence[Tensor]
    ) -> np.ndarray:
        """What the inputs add to every gate, step by step."""
        total = values.product(values[self.source], *weights)
        if self.auxiliary is not ABSENT:
            total += values.product(values[self.auxiliary], *auxiliary)
        return self.in_order(total)

    @property
    def batch(self) -> int:
        return self.timeline(self.source).shape[1]

    def temporary(self, channels: int, dtype: np.dtype) -> Tensor:
        return Tensor((*self.source.shape[:-1], channels), dtype)


class Cell(Protocol):
    """The operands and the arithmetic of one direction."""

    sweep: Sweep

    @property
    def states(self) -> list[Tensor]: ...

    def check(self) -> int:
        """Checks the operands, and gives the width of the output."""

    def definition(self, values: OperandValues, outputs: np.ndarray) -> list[np.ndarray]:
        """`emit` for floats, in plain NumPy."""

    def emit(self, unroller: Unroller, outputs: View) -> list[View]:
        """Fills a timeline of outputs, and gives the final value of each state."""


class Unrolled(Operator):
    """On `reference`, floats come from `definition`, and integers from running its primitives in NumPy."""

    def definition(self, node: Node, values: OperandValues) -> list[np.ndarray]:
        """Updates the states, and gives the outputs followed by the final states."""
        raise NotImplementedError

    def emit(self, node: Node, unroller: Unroller) -> None:
        raise NotImplementedError

    def lower(self, node: Node) -> list[Primitive]:
        unroller = Unroller()
        self.emit(node, unroller)
        return unroller.primitives

    def reference(self, node: Node, *arrays: Any) -> list[np.ndarray]:
        if node.inputs[0].dtype == F32:
            return list(map(as_output, self.definition(node, OperandValues(node, arrays)), node.outputs))
        # A variable that came with its present value must not be taken for a constant.
        unknown = {each: replace(each, data=None) for each in node.inputs if each.variable}
        node = replace(node, inputs=[unknown.get(each, each) for each in node.inputs])
        unroller = Unroller()
        self.emit(node, unroller)
        values = {output: np.zeros(output.shape, output.dtype) for output in node.outputs}
        interpret(unroller.primitives, values | dict(zip(node.inputs, arrays, strict=True)))
        return [values[output] for output in node.outputs]


class Recurrent(Unrolled):
    """One cell over one step or a sequence, or two cells over a sequence in opposite directions."""

    source_rank = 3
    fused_activation_function: int
    time_major: bool = True
    merge_outputs: bool = False

    def cells(self, node: Node) -> Sequence[Cell]:
        raise NotImplementedError

    def both_ways(self, source: Tensor, auxiliary: Tensor, weighted: bool) -> tuple[Sweep, Sweep]:
        """An auxiliary input that has no weights is the backward direction's own source."""
        own = auxiliary is not ABSENT and not weighted
        shared = ABSENT if own else auxiliary
        return (
            Sweep(source, shared, self.time_major),
            Sweep(auxiliary if own else source, shared, self.time_major, backward=True),
        )

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require(source.rank == self.source_rank, f"its input must have rank {self.source_rank}, not {source}")
        cells = self.cells(node)
        for other in (cells[-1].sweep.source, cells[-1].sweep.auxiliary):
            if other is not ABSENT:
                expect("auxiliary input", other, source.shape[:-1] + other.shape[-1:], source.dtype)
        widths = [cell.check() for cell in cells]
        shapes = [(*source.shape[:-1], width) for width in ([sum(widths)] if self.merge_outputs else widths)]
        for output in node.outputs[: len(shapes)]:
            expect("output", output, None, source.dtype)
        states = [state for cell in cells for state in cell.states]
        variables = [state for state in states if state.variable]
        require(len(set(variables)) == len(variables), "its states must be different tensors")
        return result_shapes(node, shapes, states)

    def definition(self, node: Node, values: OperandValues) -> list[np.ndarray]:
        outputs, finals = [], list[tuple[Tensor, np.ndarray]]()
        for cell in self.cells(node):
            outputs.append(np.empty((*cell.sweep.source.shape[:-1], cell.check())))
            finals += zip(cell.states, cell.definition(values, cell.sweep.in_order(outputs[-1])), strict=True)
        for state, final in finals:
            values.update(state, final)
        return ([np.concatenate(outputs, -1)] if self.merge_outputs else outputs) + [
            each for _, each in finals
        ]

    def emit(self, node: Node, unroller: Unroller) -> None:
        cells = self.cells(node)
        finals: list[tuple[Tensor, View]] = []
        for index, cell in enumerate(cells):
            outputs = cell.sweep.timeline(node.outputs[0 if self.merge_outputs else index])
            width = cell.check()
            outputs = outputs.along(2, slice(-width, None) if index else slice(width))
            finals += zip(cell.states, cell.emit(unroller, outputs), strict=True)
        finish(unroller, finals, node.outputs[1 if self.merge_outputs else len(cells) :])
