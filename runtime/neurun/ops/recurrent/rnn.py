"""The plain RNN in its three forms, circle's GRU, and SVDF."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np

from neurun.formulas.fixed_point import Multiplier, requantize
from neurun.formulas.floating import logistic
from neurun.ir.expr import Expr, accumulator, load, scalar, tanh
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, Reduction, assign, store
from neurun.ir.tensor import ABSENT, F32, I8, I16, I32, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import sigmoid
from neurun.ops.base.common import scale_of, zero_of
from neurun.ops.base.operator import option, require
from neurun.ops.recurrent.base import (
    CellActivation,
    Recurrent,
    Sweep,
    Unrolled,
    activation,
    expect,
    expect_quantized,
    expect_real,
    expect_state,
    finish,
    matrix_shape,
    result_shapes,
)
from neurun.ops.recurrent.unrolling import Unroller, product, real, rows
from neurun.ops.recurrent.values import OperandValues


def project(
    unroller: Unroller, sweep: Sweep, weights: Sequence[Tensor], auxiliary: Sequence[Tensor], bias: Expr
) -> View:
    """The timeline of what the float inputs add to every gate, found for all steps at once."""
    for source, parts in ((sweep.source, weights), (sweep.auxiliary, auxiliary)):
        if source is not ABSENT:
            total = sweep.temporary(len(parts) * parts[0].shape[0], F32)
            unroller.add(*unroller.float_product(rows(source), parts, rows(total), partial(add, bias)))
            bias = load(rows(total))
    return sweep.timeline(total)


def _bias(bias: Tensor) -> Expr:
    return scalar(0, F32) if bias is ABSENT else load(bias)


@dataclass
class RnnCell:
    sweep: Sweep
    activate: CellActivation
    weights: Tensor
    recurrent: Tensor
    bias: Tensor
    state: Tensor
    auxiliary: Tensor = ABSENT

    @property
    def states(self) -> list[Tensor]:
        return [self.state]

    def check(self) -> int:
        units, _ = matrix_shape("weights", self.weights)
        expect_real("weights", self.weights, (units, self.sweep.source.shape[-1]))
        expect_real("recurrent weights", self.recurrent, (units, units))
        if self.sweep.auxiliary is not ABSENT:
            expect_real("auxiliary weights", self.auxiliary, (units, self.sweep.auxiliary.shape[-1]))
        expect("bias", self.bias, (units,), F32)
        expect_state("state", self.state, (self.sweep.batch, units), F32)
        return units

    def definition(self, values: OperandValues, outputs: np.ndarray) -> list[np.ndarray]:
        hidden = values[self.state].reshape(outputs.shape[1:])
        for time, total in enumerate(self.sweep.projected(values, [self.weights], [self.auxiliary])):
            total = total + values.product(hidden, self.recurrent) + values[self.bias]
            outputs[time] = hidden = self.activate.function(total)
        return [hidden]

    def emit(self, unroller: Unroller, outputs: View) -> list[View]:
        projected = project(unroller, self.sweep, [self.weights], [self.auxiliary], load(self.bias))

        def step(current: View, previous: View, output: View) -> list[Primitive]:
            return unroller.float_product(
                previous, [self.recurrent], output, lambda total: self.activate.formula(total + load(current))
            )

        return [unroller.recur(step, projected, View.of(self.state, outputs.shape[1:]), outputs)]


class OneWayRnn(Recurrent, inputs=5, outputs=(1, 2), state=(4,), types=(F32,), family="RNN"):
    def cells(self, node: Node) -> list[RnnCell]:
        source, *operands = node.inputs
        return [
            RnnCell(
                Sweep(source, ABSENT, self.time_major), activation(self.fused_activation_function), *operands
            )
        ]


class Rnn(OneWayRnn, name="RNN", code=24, tag=7, source_rank=2):
    fused_activation_function: int = option(0, "int8", default=0)
    asymmetric_quantize_inputs: bool = option(1, "bool", default=False)


class UnidirectionalSequenceRnn(OneWayRnn, name="UNIDIRECTIONAL_SEQUENCE_RNN", code=35, tag=31):
    time_major: bool = option(0, "bool", default=False)
    fused_activation_function: int = option(1, "int8", default=0)
    asymmetric_quantize_inputs: bool = option(2, "bool", default=False)


class BidirectionalSequenceRnn(
    Recurrent,
    name="BIDIRECTIONAL_SEQUENCE_RNN",
    code=46,
    tag=70,
    inputs=12,
    outputs=(1, 4),
    optional=(9, 10, 11),
    state=(4, 8),
    types=(F32,),
    family="RNN",
):
    time_major: bool = option(0, "bool", default=False)
    fused_activation_function: int = option(1, "int8", default=0)
    merge_outputs: bool = option(2, "bool", default=False)
    asymmetric_quantize_inputs: bool = option(3, "bool", default=False)

    def cells(self, node: Node) -> list[RnnCell]:
        given, activate = node.inputs, activation(self.fused_activation_function)
        forward, backward = self.both_ways(given[0], given[9], given[10] is not ABSENT)
        return [
            RnnCell(forward, activate, *[*given[1:5], given[10]]),
            RnnCell(backward, activate, *[*given[5:9], given[11]]),
        ]


class Gru(Unrolled, name="GRU", code=-5, tag=251, inputs=6, optional=(2, 4), types=(F32,)):
    """Gives the last hidden state, or every one. As upstream, it is time-major and ignores its activation."""

    fused_activation_function: int = option(0, "int8", default=0)
    return_sequences: bool = option(1, "bool", default=False)
    time_major: bool = option(2, "bool", default=False)

    @staticmethod
    def _parameters(node: Node) -> list[Tensor]:
        """The input's weights and bias, then the state's. Files hold them in either order."""
        first, second = node.inputs[1:3], node.inputs[3:5]
        return first + second if first[0].shape[1:] == node.inputs[0].shape[2:] else second + first

    def infer(self, node: Node) -> list[Shape]:
        source = node.inputs[0]
        require(source.rank == 3, f"its input must be [steps, batch, features], not {source}")
        weights, bias, recurrent, recurrent_bias = self._parameters(node)
        _, units = matrix_shape("recurrent weights", recurrent)
        expect_real("weights", weights, (3 * units, source.shape[2]))
        expect_real("recurrent weights", recurrent, (3 * units, units))
        for each in (bias, recurrent_bias):
            if each is not ABSENT:
                expect("bias", each, (3 * units,), F32)
        expect_state("state", node.inputs[5], (source.shape[1], units), F32)
        expect("output", node.output, None, F32)
        return [(source.shape[0] if self.return_sequences else 1, source.shape[1], units)]

    def definition(self, node: Node, values: OperandValues) -> list[np.ndarray]:
        weights, bias, recurrent, recurrent_bias = self._parameters(node)
        history = [values[node.inputs[5]].reshape(node.output.shape[1:])]
        for total in values.product(values[node.inputs[0]], weights) + values[bias]:
            new = np.split(total, 3, 1)
            old = np.split(values.product(history[-1], recurrent) + values[recurrent_bias], 3, 1)
            update, reset = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
            history.append(update * history[-1] + (1 - update) * np.tanh(new[2] + reset * old[2]))
        return [np.array(history[1:]) if self.return_sequences else history[-1]]

    def emit(self, node: Node, unroller: Unroller) -> None:
        weights, bias, recurrent, recurrent_bias = self._parameters(node)
        sweep = Sweep(node.inputs[0])
        _, batch, units = node.output.shape
        projected = project(unroller, sweep, [weights], [], _bias(bias))
        offset = _bias(recurrent_bias)
        recalled = View.of(Tensor((batch, 3 * units), F32))

        def step(current: View, previous: View, output: View) -> list[Primitive]:
            new, old = (
                [load(v.split(1, (3, units)).at(1, k)) for k in range(3)] for v in (current, recalled)
            )
            update, reset = logistic(new[0] + old[0]), logistic(new[1] + old[1])
            candidate = tanh(new[2] + reset * old[2])
            return [
                *unroller.float_product(previous, [recurrent], recalled, partial(add, offset)),
                assign(output, update * load(previous) + (1 - update) * candidate),
            ]

        history = sweep.timeline(node.output if self.return_sequences else sweep.temporary(units, F32))
        last = unroller.recur(step, projected, View.of(node.inputs[5], (batch, units)), history)
        if not self.return_sequences:
            unroller.add(assign(node.output, last))


class Svdf(
    Unrolled,
    name="SVDF",
    code=27,
    tag=6,
    inputs=5,
    outputs=(1, 2),
    optional=(3,),
    state=(4,),
    types=(F32, I8),
):
    """Each filter remembers its last few projections of the input; a unit weighs those of `rank` filters."""

    rank: int = option(0, "int32", default=0)
    fused_activation_function: int = option(1, "int8", default=0)
    asymmetric_quantize_inputs: bool = option(2, "bool", default=False)

    def infer(self, node: Node) -> list[Shape]:
        source, features, times, bias, state = node.inputs
        require(source.rank == 2, f"its input must be [batch, features], not {source}")
        batch, depth = source.shape
        matrix_shape("feature weights", features)
        filters, memory = matrix_shape("time weights", times)
        require(self.rank > 0 and filters % self.rank == 0, f"rank {self.rank} must divide {filters} filters")
        activation(self.fused_activation_function)
        units, integer = filters // self.rank, source.dtype == I8
        expect_state("state", state, (batch, filters * memory), I16 if integer else F32)
        if bias is not ABSENT:
            expect("bias", bias, (units,), I32 if integer else F32)
        if integer:
            expect_quantized("input", source, None, I8)
            expect_quantized("feature weights", features, (filters, depth), I8)
            expect_quantized("time weights", times, None, I16)
            expect_quantized("state", state, None, I16)
            expect_quantized("output", node.output, None, I8)
        else:
            expect_real("feature weights", features, (filters, depth))
            expect_real("time weights", times, times.shape)
            expect("output", node.output, None, F32)
        return result_shapes(node, [(batch, units)], [state])

    def definition(self, node: Node, values: OperandValues) -> list[np.ndarray]:
        source, features, times, bias, state = node.inputs
        older = values[state].reshape(source.shape[0], *times.shape)[..., 1:]
        window = np.concatenate([older, values.product(values[source], features)[..., None]], -1)
        values.update(state, window)
        total = (window * values[times]).sum(-1).reshape(*node.output.shape, self.rank).sum(-1)
        return [activation(self.fused_activation_function).function(total + values[bias]), window]

    def emit(self, node: Node, unroller: Unroller) -> None:
        source, features, times, bias, state = node.inputs
        (batch, units), (filters, memory) = node.output.shape, times.shape
        window = Tensor((batch, filters, memory), state.dtype)
        older = View.of(state, window.shape).along(2, slice(1, None))
        unroller.add(assign(View.of(window).along(2, slice(-1)), older))
        newest = View.of(window).at(2, memory - 1)
        shape = (batch, units, self.rank * memory)
        remembered = load(View.of(window, shape))
        offset = scalar(0, I32 if source.dtype == I8 else F32)
        if bias is not ABSENT:
            offset = load(View.of(bias, (units, 1)))
        if source.dtype == I8:
            into_state = Multiplier.of(scale_of(source) * scale_of(features) / scale_of(state))
            into_output = Multiplier.of(scale_of(state) * scale_of(times) / scale_of(node.output))
            feature = requantize(accumulator(I32), into_state, 0, (-(2**15), 2**15 - 1), I16)
            unroller.add(product(rows(source), features, store(newest, feature), I32, zero_of(source)))
            total = (remembered.cast(I32) * load(View.of(times, shape[1:])).cast(I32)).reduce("add") + offset
            # LiteRT's integer kernel applies no activation: the output's range is taken to hold it.
            value = requantize(total, into_output, zero_of(node.output), (-128, 127), I8)
        else:
            unroller.add(*unroller.float_product(rows(source), [features], newest, lambda total: total))
            weights = load(View.of(unroller.join([times], real), shape[1:]))
            total = (remembered * weights).reduce("add") + offset
            value = activation(self.fused_activation_function).formula(total)
        unroller.add(Reduction(shape, store(View.of(node.output, (batch, units, 1)), value), (2,)))
        finish(unroller, [(state, View.of(window))], node.outputs[1:])
