"""The LSTM cell: its operands, its definition, and its primitives for floats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neurun.formulas.floating import logistic
from neurun.ir.expr import Expr, load, maximum, minimum, scalar, sqrt
from neurun.ir.primitives import Map, Primitive, Reduction, assign, store
from neurun.ir.tensor import ABSENT, F32, I8, I16, I32, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.arrays import sigmoid
from neurun.ops.base.operator import require
from neurun.ops.recurrent.base import (
    CellActivation,
    Sweep,
    expect,
    expect_quantized,
    expect_real,
    expect_state,
    matrix_shape,
)
from neurun.ops.recurrent.rnn import project
from neurun.ops.recurrent.unrolling import Unroller, real
from neurun.ops.recurrent.values import OperandValues

GATE_NAMES = ("input", "forget", "cell", "output")
NO_TENSORS = (ABSENT,) * 4


class Gate(NamedTuple):
    name: str
    weights: Tensor
    recurrent: Tensor
    peephole: Tensor
    bias: Tensor
    norm: Tensor
    auxiliary: Tensor


def gates_of(
    operands: Sequence[Tensor], norms: Sequence[Tensor] = NO_TENSORS, auxiliary: Sequence[Tensor] = NO_TENSORS
) -> list[Gate]:
    """From the 15 weights and biases in a file's order. Under CIFG there is no input gate."""
    peepholes = (operands[8], operands[9], ABSENT, operands[10])
    columns = (GATE_NAMES, operands[:4], operands[4:8], peepholes, operands[11:15], norms, auxiliary)
    gates = [Gate(*column) for column in zip(*columns, strict=True)]
    coupled = all(tensor is ABSENT for tensor in (gates[0].weights, gates[0].recurrent, gates[0].bias))
    return gates[1:] if coupled else gates


def _limited(value: Expr, limit: float) -> Expr:
    return minimum(maximum(value, -limit), limit) if limit > 0 else value


@dataclass
class LstmCell:
    sweep: Sweep
    gates: list[Gate]
    projection: Tensor
    projection_bias: Tensor
    hidden: Tensor
    cell: Tensor
    activate: CellActivation
    cell_clip: float
    projection_clip: float
    diagonal: bool = False  # Each recurrent matrix is given as its diagonal.
    intermediates: Sequence[Tensor] = ()

    @property
    def states(self) -> list[Tensor]:
        return [self.hidden, self.cell]

    @property
    def units(self) -> int:
        return self.gates[-1].weights.shape[0]

    @property
    def shape(self) -> Shape:
        return (self.sweep.batch, self.units)

    @property
    def width(self) -> int:
        return self.units if self.projection is ABSENT else self.projection.shape[0]

    @property
    def normalized(self) -> bool:
        return self.gates[-1].norm is not ABSENT

    @property
    def peeping(self) -> bool:
        return self.gates[-1].peephole is not ABSENT

    def check(self) -> int:
        matrix_shape("output gate weights", self.gates[-1].weights)
        require(min(self.cell_clip, self.projection_clip) >= 0, "its clipping limits must not be negative")
        source, units, integer = self.sweep.source, self.units, self.sweep.source.dtype == I8
        narrow, wide = (I16, I32) if integer else (F32, F32)

        def weights(role: str, tensor: Tensor, shape: Shape, dtype: np.dtype = I8) -> None:
            if integer:
                expect_quantized(role, tensor, shape, dtype)
            else:
                expect_real(role, tensor, shape)

        if self.projection is not ABSENT:
            weights("projection", self.projection, (matrix_shape("projection", self.projection)[0], units))
        if self.projection_bias is not ABSENT:
            require(self.projection is not ABSENT, "it has a projection bias but no projection")
            expect("projection bias", self.projection_bias, (self.width,), wide)
        require(not self.diagonal or self.width == units, "diagonal weights cannot take a narrower output")
        for gate in self.gates:
            role = f"{gate.name} gate"
            weights(f"{role} weights", gate.weights, (units, source.shape[-1]))
            weights(
                f"{role} recurrent weights",
                gate.recurrent,
                (units,) if self.diagonal else (units, self.width),
            )
            expect(f"{role} bias", gate.bias, (units,), wide)
            if gate.name != "cell" and (self.peeping or gate.peephole is not ABSENT):
                require(self.peeping, "its peephole weights must be all there or all left out")
                weights(f"{role} peephole weights", gate.peephole, (units,), I16)
            if self.normalized or gate.norm is not ABSENT:
                require(self.normalized, "its layer norm weights must be all there or all left out")
                weights(f"{role} layer norm weights", gate.norm, (units,), I16)
            if self.sweep.auxiliary is not ABSENT:
                weights(f"{role} auxiliary weights", gate.auxiliary, (units, self.sweep.auxiliary.shape[-1]))
        expect_state("output state", self.hidden, (self.sweep.batch, self.width), source.dtype)
        expect_state("cell state", self.cell, self.shape, narrow)
        return self.width

    def definition(self, values: OperandValues, outputs: np.ndarray) -> list[np.ndarray]:
        def clipped(array: np.ndarray, limit: float) -> np.ndarray:
            return array.clip(-limit, limit) if limit else array

        def gate_input(gate: Gate, total: np.ndarray, cell: np.ndarray) -> np.ndarray:
            if gate.peephole is not ABSENT:
                total = total + values[gate.peephole] * cell
            if self.normalized:
                deviation = np.sqrt(total.var(1, keepdims=True) + 1e-8)
                total = (total - total.mean(1, keepdims=True)) / deviation * values[gate.norm]
            return total + values[gate.bias]

        _, weights, recurrent, *_, auxiliary = zip(*self.gates, strict=True)
        hidden, cell = values[self.hidden].reshape(outputs.shape[1:]), values[self.cell].reshape(self.shape)
        for time, total in enumerate(self.sweep.projected(values, weights, auxiliary)):
            if self.diagonal:
                total = total + np.hstack([values[each] * hidden for each in recurrent])
            else:
                total = total + values.product(hidden, *recurrent)
            *totals, show = np.split(total, len(self.gates), 1)
            *admit, keep, candidate = (
                gate_input(g, t, cell) for g, t in zip(self.gates, totals, strict=False)
            )
            admitted = sigmoid(admit[0] if admit else -keep) * self.activate.function(candidate)
            cell = clipped(sigmoid(keep) * cell + admitted, self.cell_clip)
            hidden = sigmoid(gate_input(self.gates[-1], show, cell)) * self.activate.function(cell)
            if self.projection is not ABSENT:
                projected = values.product(hidden, self.projection) + values[self.projection_bias]
                hidden = clipped(projected, self.projection_clip)
            outputs[time] = hidden
        return [hidden, cell]

    def emit(self, unroller: Unroller, outputs: View) -> list[View]:
        projected = self.project_inputs(unroller)
        cell = View.of(self.cell, self.shape)
        if not self.cell.variable:
            initial, cell = cell, View.of(Tensor(self.shape, self.cell.dtype))
            unroller.add(assign(cell, initial))
        # A normalised peephole reads a whole row of the old cell state, which must then not be overwritten.
        updated = View.of(Tensor(self.shape, cell.dtype)) if self.normalized and self.peeping else cell
        sums = View.of(Tensor(projected.shape[1:], projected.dtype))
        unprojected = View.of(Tensor(self.shape, outputs.dtype))

        def step(current: View, previous: View, output: View) -> list[Primitive]:
            if self.diagonal:
                recall = []
                parts = self._by_gate(current)
                totals = [
                    load(p) + real(g.recurrent) * load(previous)
                    for p, g in zip(parts, self.gates, strict=True)
                ]
            else:
                recall = self.recall(unroller, current, previous, sums)
                totals = [load(part) for part in self._by_gate(sums)]
            new_cell, hidden = self.advance(totals, load(cell))
            stores = store(updated, new_cell) + store(
                output if self.projection is ABSENT else unprojected, hidden
            )
            return [
                *recall,
                Reduction(self.shape, stores, (1,)) if self.normalized else Map(self.shape, stores),
                *([] if updated is cell else [assign(cell, updated)]),
                *([] if self.projection is ABSENT else self.project_output(unroller, unprojected, output)),
            ]

        return [unroller.recur(step, projected, View.of(self.hidden, outputs.shape[1:]), outputs), cell]

    def _by_gate(self, joined: View) -> list[View]:
        parts = joined.split(1, (len(self.gates), self.units))
        return [parts.at(1, index) for index in range(len(self.gates))]

    def advance(self, totals: list[Expr], cell: Expr) -> tuple[Expr, Expr]:
        """The new cell state and the unprojected output, from each gate's sum of products."""
        *earlier, candidate = (
            self.gate(g, total, cell) for g, total in zip(self.gates[:-1], totals, strict=False)
        )
        cell = self.update(cell, earlier[-1], earlier[0] if len(earlier) == 2 else None, candidate)
        return cell, self.output(cell, self.gate(self.gates[-1], totals[-1], cell))

    def _bias(self, unroller: Unroller, dtype: np.dtype) -> Expr:
        """What joins the products. Under layer normalisation, the biases are added after it instead."""
        return (
            scalar(0, dtype) if self.normalized else load(unroller.join([gate.bias for gate in self.gates]))
        )

    def _with_projection_bias(self, total: Expr) -> Expr:
        return total if self.projection_bias is ABSENT else total + load(self.projection_bias)

    # The methods below are the float arithmetic, which `IntegerLstmCell` replaces.

    def project_inputs(self, unroller: Unroller) -> View:
        weights, auxiliary = zip(*((gate.weights, gate.auxiliary) for gate in self.gates), strict=True)
        return project(unroller, self.sweep, weights, auxiliary, self._bias(unroller, F32))

    def recall(self, unroller: Unroller, current: View, previous: View, sums: View) -> list[Primitive]:
        weights = [gate.recurrent for gate in self.gates]
        return unroller.float_product(previous, weights, sums, lambda total: total + load(current))

    def gate(self, gate: Gate, total: Expr, cell: Expr) -> Expr:
        if gate.peephole is not ABSENT:
            total = total + real(gate.peephole) * cell
        if self.normalized:
            centred = total - total.reduce("add") / self.units
            variance = (centred * centred).reduce("add") / self.units
            total = centred * (1 / sqrt(variance + 1e-8)) * real(gate.norm) + load(gate.bias)
        return self.activate.formula(total) if gate.name == "cell" else logistic(total)

    def update(self, cell: Expr, keep: Expr, admit: Expr | None, candidate: Expr) -> Expr:
        return _limited(keep * cell + (1 - keep if admit is None else admit) * candidate, self.cell_clip)

    def output(self, cell: Expr, gate: Expr) -> Expr:
        return gate * self.activate.formula(cell)

    def project_output(self, unroller: Unroller, hidden: View, output: View) -> list[Primitive]:
        def finish(total: Expr) -> Expr:
            return _limited(self._with_projection_bias(total), self.projection_clip)

        return unroller.float_product(hidden, [self.projection], output, finish)
