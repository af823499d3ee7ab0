"""LSTM with its full and basic kernels, and its two sequence forms."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from neurun.formulas.fixed_point import clamp_to, rounding_shift
from neurun.formulas.floating import logistic
from neurun.ir.expr import Expr, accumulator, load, tanh
from neurun.ir.graph import Node
from neurun.ir.primitives import Map, assign, store
from neurun.ir.tensor import ABSENT, F32, I8, I16, I32, U8, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import sigmoid
from neurun.ops.base.common import scale_of, zero_of
from neurun.ops.base.operator import option, require
from neurun.ops.recurrent.base import (
    Recurrent,
    Sweep,
    activation,
    expect,
    expect_quantized,
    finish,
    matrix_shape,
)
from neurun.ops.recurrent.fixed_point import INT16_RANGE, fixed_sigmoid, fixed_tanh, rescale_upward
from neurun.ops.recurrent.integer_lstm_cell import IntegerLstmCell
from neurun.ops.recurrent.lstm_cell import NO_TENSORS, Gate, LstmCell, gates_of
from neurun.ops.recurrent.unrolling import Unroller, product
from neurun.ops.recurrent.values import OperandValues

_OPTIONAL = (1, 5, 9, 10, 11, 12, 16, 17)  # Among a direction's weights, counted from 1.
_LAYER_NORMS = (20, 21, 22, 23)


class KernelType(IntEnum):
    FULL = 0
    BASIC = 1


class AnyLstm(Recurrent, family="LSTM"):
    fused_activation_function: int = option(0, "int8", default=0)
    cell_clip: float = option(1, "float32", default=0.0)
    proj_clip: float = option(2, "float32", default=0.0)
    diagonal_recurrent_tensors: bool = False
    intermediates: tuple[Tensor, ...] = ()  # Their quantisation is that of an integer cell's inner values.

    def cell(self, sweep: Sweep, gates: list[Gate], others: Sequence[Tensor]) -> LstmCell:
        """`others` are the projection, its bias, the output state and the cell state."""
        projection, bias, hidden, cell = others
        kind = IntegerLstmCell if sweep.source.dtype == I8 else LstmCell
        settings = (
            activation(self.fused_activation_function),
            self.cell_clip,
            self.proj_clip,
            self.diagonal_recurrent_tensors,
        )
        return kind(sweep, gates, projection, bias, hidden, cell, *settings, self.intermediates)

    def cells(self, node: Node) -> list[LstmCell]:
        given = node.inputs
        require(len(given) in (20, 24), f"it takes 20 or 24 inputs, not {len(given)}")
        require(given[0].dtype != U8, "only the basic kernel takes uint8")
        gates = gates_of(given[1:16], given[20:] or NO_TENSORS)
        return [self.cell(Sweep(given[0], ABSENT, self.time_major), gates, given[16:20])]


class UnidirectionalSequenceLstm(
    AnyLstm,
    name="UNIDIRECTIONAL_SEQUENCE_LSTM",
    code=44,
    tag=71,
    inputs=(20, 24),
    outputs=(1, 3),
    optional=_OPTIONAL + _LAYER_NORMS,
    state=(18, 19),
    types=(F32, I8),
):
    time_major: bool = option(3, "bool", default=False)
    asymmetric_quantize_inputs: bool = option(4, "bool", default=False)
    diagonal_recurrent_tensors: bool = option(5, "bool", default=False)


class BidirectionalSequenceLstm(
    AnyLstm,
    name="BIDIRECTIONAL_SEQUENCE_LSTM",
    code=52,
    tag=69,
    inputs=(48, 56),
    outputs=(1, 6),
    optional=(*_OPTIONAL, *(17 + each for each in _OPTIONAL), *range(39, 56)),
    state=(35, 36, 37, 38),
    types=(F32,),
):
    """Inputs 48 to 55, which only NNAPI models have, are the two directions' layer norm weights."""

    merge_outputs: bool = option(3, "bool", default=False)
    time_major: bool = option(4, "bool", default=True)
    asymmetric_quantize_inputs: bool = option(5, "bool", default=False)

    def cells(self, node: Node) -> list[LstmCell]:
        require(len(node.inputs) in (48, 56), f"it takes 48 inputs, not {len(node.inputs)}")
        given = [*node.inputs, *NO_TENSORS * 2]
        forward, backward = self.both_ways(given[0], given[39], given[41] is not ABSENT)
        return [
            self.cell(
                forward, gates_of(given[1:16], given[48:52], given[40:44]), given[16:18] + given[35:37]
            ),
            self.cell(
                backward, gates_of(given[18:33], given[52:56], given[44:48]), given[33:35] + given[37:39]
            ),
        ]


class Lstm(
    AnyLstm,
    name="LSTM",
    code=16,
    tag=14,
    inputs=(5, 24),
    outputs=(1, 4),
    optional=_OPTIONAL + _LAYER_NORMS,
    state=(1, 4, 18, 19),  # The basic kernel's two, then the full one's.
    types=(F32, I8, U8),
    source_rank=2,
):
    kernel_type: KernelType = option(3, KernelType, default=KernelType.FULL)
    asymmetric_quantize_inputs: bool = option(4, "bool", default=False)

    def infer(self, node: Node) -> list[Shape]:
        return _infer_basic(node) if self.kernel_type == KernelType.BASIC else super().infer(node)

    def definition(self, node: Node, values: OperandValues) -> list[np.ndarray]:
        if self.kernel_type == KernelType.FULL:
            return super().definition(node, values)
        source, hidden, weights, bias, cell = node.inputs
        joined = np.hstack([values[source], values[hidden]])
        sums = values.product(joined, weights) + values[bias]
        admit, candidate, keep, show = np.split(sums, 4, 1)
        state = sigmoid(admit) * np.tanh(candidate) + sigmoid(keep) * values[cell]
        output = sigmoid(show) * np.tanh(state)
        values.update(hidden, output)
        values.update(cell, state)
        return [output, state, joined, sums]

    def emit(self, node: Node, unroller: Unroller) -> None:
        if self.kernel_type == KernelType.BASIC:
            _emit_basic(node, unroller)
        else:
            super().emit(node, unroller)


def _infer_basic(node: Node) -> list[Shape]:
    """The basic kernel has one matrix for the input and the last output, and shows its two work areas."""
    require((len(node.inputs), len(node.outputs)) == (5, 4), "the basic kernel has 5 inputs and 4 outputs")
    source, hidden, weights, bias, cell = node.inputs
    require(source.rank == 2 and source.dtype != I8, f"its input must be a float32 or uint8 matrix: {source}")
    (batch, depth), units = source.shape, matrix_shape("weights", weights)[0] // 4
    narrow, wide = (I16, I32) if source.dtype == U8 else (F32, F32)
    expect("previous output", hidden, (batch, units), source.dtype)
    expect("weights", weights, (4 * units, depth + units), source.dtype)
    expect("bias", bias, (4 * units,), wide)
    expect("cell state", cell, (batch, units), narrow)
    for output, dtype in zip(node.outputs, (source.dtype, narrow) * 2, strict=True):
        expect("output", output, None, dtype)
    if source.dtype == U8:
        for role, tensor in (("weights", weights), ("bias", bias), ("new cell state", node.outputs[1])):
            expect_quantized(role, tensor, None, tensor.dtype)
        require(abs(scale_of(node.outputs[1]) * 2**11 - 1) < 1e-3, "its cell state needs scale 2^-11")
    return [(batch, units), (batch, units), (batch, depth + units), (batch, 4 * units)]


def _emit_basic(node: Node, unroller: Unroller) -> None:
    source, hidden, weights, bias, cell = node.inputs
    new_hidden, new_cell, joined, sums = map(View.of, node.outputs)
    depth = source.shape[1]
    unroller.add(
        assign(joined.along(1, slice(depth)), load(source)),
        assign(joined.along(1, slice(depth, None)), load(hidden)),
    )
    admit, candidate, keep, show = (load(sums.split(1, (4, cell.shape[1])).at(1, k)) for k in range(4))
    if source.dtype == F32:
        unroller.add(product(joined, weights, store(sums, accumulator(F32) + load(bias))))
        state = logistic(admit) * tanh(candidate) + logistic(keep) * load(cell)
        output = logistic(show) * tanh(state)
    else:
        centred = unroller.join([weights], lambda each: load(each).cast(I16) - zero_of(each))
        total = clamp_to(
            rescale_upward(accumulator(I32) + load(bias), 4096 * scale_of(bias)), INT16_RANGE, I16
        )
        unroller.add(product(joined, centred, store(sums, total), I32, 128))
        admitted = rounding_shift(_gated(admit, fixed_tanh(candidate)), 4)
        state = clamp_to(admitted + _gated(keep, load(cell).cast(I32)), INT16_RANGE, I16)
        squashed = fixed_tanh(clamp_to(state.cast(I32) * 2, INT16_RANGE, I16))
        output = clamp_to(rounding_shift(_gated(show, squashed), 8) + 128, (0, 255), U8)
    unroller.add(Map(cell.shape, store(new_cell, state) + store(new_hidden, output)))
    finish(unroller, [(hidden, new_hidden), (cell, new_cell)], [])


def _gated(gate: Expr, value: Expr) -> Expr:
    return (fixed_sigmoid(gate) * value + 2**14) >> 15
