"""The LSTM cell: its structure once, with its float and its integer arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neurun.formulas.fixed_point import Multiplier, clamp_to, requantize, rescale, rounding_shift
from neurun.formulas.floating import logistic
from neurun.ir.expr import (
    Expr,
    accumulator,
    load,
    lookup,
    maximum,
    minimum,
    position,
    scalar,
    select,
    sqrt,
)
from neurun.ir.primitives import Map, Primitive, Reduction, assign, store
from neurun.ir.tensor import ABSENT, F32, I8, I16, I32, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import scale_of, zero_of
from neurun.ops.base.operator import require
from neurun.ops.recurrent.base import Sweep, expect, expect_quantized, expect_real, expect_state, matrix_shape
from neurun.ops.recurrent.fixed_point import (
    INT16_RANGE,
    ONE,
    fixed_layer_norm,
    fixed_sigmoid,
    fixed_tanh,
    rescale_upward,
)
from neurun.ops.recurrent.rnn import project
from neurun.ops.recurrent.unrolling import Program, product, real, rows

INT8_RANGE = (-128, 127)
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


def _scale(tensor: Tensor) -> np.float32:
    """LiteRT's LSTM combines scales in float32, where its other kernels use float64."""
    return np.float32(scale_of(tensor))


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
    activate: Callable[[Expr], Expr]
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

    def emit(self, program: Program, outputs: View) -> list[View]:
        projected = self.project_inputs(program)
        cell = View.of(self.cell, self.shape)
        if not self.cell.variable:
            initial, cell = cell, View.of(Tensor(self.shape, self.cell.dtype))
            program.add(assign(cell, initial))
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
                recall = self.recall(program, current, previous, sums)
                totals = [load(part) for part in self._by_gate(sums)]
            new_cell, hidden = self.advance(totals, load(cell))
            stores = store(updated, new_cell) + store(
                output if self.projection is ABSENT else unprojected, hidden
            )
            return [
                *recall,
                Reduction(self.shape, stores, (1,)) if self.normalized else Map(self.shape, stores),
                *([] if updated is cell else [assign(cell, updated)]),
                *([] if self.projection is ABSENT else self.project_output(program, unprojected, output)),
            ]

        return [program.recur(step, projected, View.of(self.hidden, outputs.shape[1:]), outputs), cell]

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

    def _bias(self, program: Program, dtype: np.dtype) -> Expr:
        """What joins the products. Under layer normalisation, the biases are added after it instead."""
        return scalar(0, dtype) if self.normalized else load(program.join([gate.bias for gate in self.gates]))

    def _with_projection_bias(self, total: Expr) -> Expr:
        return total if self.projection_bias is ABSENT else total + load(self.projection_bias)

    # The methods below are the float arithmetic, which `IntegerLstmCell` replaces.

    def project_inputs(self, program: Program) -> View:
        weights, auxiliary = zip(*((gate.weights, gate.auxiliary) for gate in self.gates), strict=True)
        return project(program, self.sweep, weights, auxiliary, self._bias(program, F32))

    def recall(self, program: Program, current: View, previous: View, sums: View) -> list[Primitive]:
        weights = [gate.recurrent for gate in self.gates]
        return program.float_product(previous, weights, sums, lambda total: total + load(current))

    def gate(self, gate: Gate, total: Expr, cell: Expr) -> Expr:
        if gate.peephole is not ABSENT:
            total = total + real(gate.peephole) * cell
        if self.normalized:
            centred = total - total.reduce("add") / self.units
            variance = (centred * centred).reduce("add") / self.units
            total = centred * (1 / sqrt(variance + 1e-8)) * real(gate.norm) + load(gate.bias)
        return self.activate(total) if gate.name == "cell" else logistic(total)

    def update(self, cell: Expr, keep: Expr, admit: Expr | None, candidate: Expr) -> Expr:
        return _limited(keep * cell + (1 - keep if admit is None else admit) * candidate, self.cell_clip)

    def output(self, cell: Expr, gate: Expr) -> Expr:
        return gate * self.activate(cell)

    def project_output(self, program: Program, hidden: View, output: View) -> list[Primitive]:
        def finish(total: Expr) -> Expr:
            return _limited(self._with_projection_bias(total), self.projection_clip)

        return program.float_product(hidden, [self.projection], output, finish)


class IntegerLstmCell(LstmCell):
    """int8 inputs and weights, int16 gates and cell state."""

    def check(self) -> int:
        require(not self.diagonal, "diagonal recurrent weights need a float32 input")
        width = super().check()
        expect_quantized("input", self.sweep.source, None, I8)
        expect_quantized("output state", self.hidden, None, I8)
        expect_quantized("cell state", self.cell, None, I16)
        exponent = math.log2(_scale(self.cell))
        usable = abs(exponent - round(exponent)) < 1e-3 and -29 <= round(exponent) <= -9
        require(usable, "its cell state's scale must be a power of two from 2^-29 to 2^-9")
        count = len(self.intermediates)
        plain = not self.normalized and self.projection is ABSENT
        require(count == 5 or (plain and not count), f"it must list 5 intermediate tensors, not {count}")
        for tensor in (self._unprojected, *(self._intermediate(g) for g in self.gates if self.normalized)):
            expect_quantized("intermediate tensor", tensor, None, tensor.dtype)
        return width

    @property
    def _cell_exponent(self) -> int:
        return round(math.log2(_scale(self.cell)))

    @property
    def _unprojected(self) -> Tensor:
        return self.intermediates[4] if self.intermediates else self.hidden

    def _intermediate(self, gate: Gate) -> Tensor:
        return self.intermediates[GATE_NAMES.index(gate.name)]

    def _gate_scale(self, gate: Gate) -> np.float32:
        return _scale(self._intermediate(gate)) if self.normalized else np.float32(2**-12)

    def _into_gates(self, source: Tensor, weights: Sequence[Tensor]) -> Multiplier:
        scale = _scale(source)
        factors = [_scale(w) * scale / self._gate_scale(g) for w, g in zip(weights, self.gates, strict=True)]
        return Multiplier.of(np.repeat(factors, self.units))

    def project_inputs(self, program: Program) -> View:
        source, weights = self.sweep.source, [gate.weights for gate in self.gates]
        total = self.sweep.temporary(len(weights) * self.units, I16)
        biased = accumulator(I32) + self._bias(program, I32)
        stores = store(
            rows(total), requantize(biased, self._into_gates(source, weights), 0, INT16_RANGE, I16)
        )
        program.add(product(rows(source), program.join(weights), stores, I32, zero_of(source)))
        return self.sweep.timeline(total)

    def recall(self, program: Program, current: View, previous: View, sums: View) -> list[Primitive]:
        weights = [gate.recurrent for gate in self.gates]
        total = rescale(accumulator(I32), self._into_gates(self.hidden, weights)) + load(current).cast(I32)
        stores = store(sums, clamp_to(total, INT16_RANGE, I16))
        return [product(previous, program.join(weights), stores, I32, zero_of(self.hidden))]

    def _peephole(self, gate: Gate, cell: Expr) -> Expr:
        """LiteRT takes rows of the cell state to be as long as the output's, which a projection shortens.

        It runs the batch entries of a batch-major sequence one at a time, and those of any other together.
        Whole groups of 16 in a row go through its vector code.
        """
        weights, column, width = load(gate.peephole), position(self.shape, 1), min(self.width, self.units)
        if width < self.units:
            together = self.sweep.batch if self.sweep.time_major else 1
            flat = position((together, 1), 0) * self.units + column
            column = flat - flat / width * width
            weights = select(flat < together * width, lookup(View(gate.peephole, (), ()), column), 0)
        peeped = weights.cast(I32) * cell.cast(I32)
        factor = _scale(gate.peephole) * 2.0**self._cell_exponent / self._gate_scale(gate)
        grouped = column < width // 16 * 16
        return select(grouped, rescale_upward(peeped, factor), rescale(peeped, Multiplier.of(factor)))

    def gate(self, gate: Gate, total: Expr, cell: Expr) -> Expr:
        if gate.peephole is not ABSENT:
            total = clamp_to(total.cast(I32) + self._peephole(gate, cell), INT16_RANGE, I16)
        if self.normalized:
            scale = _scale(gate.norm)
            normal = fixed_layer_norm(total, self.units, load(gate.norm), load(gate.bias), scale)
            total = clamp_to(normal, INT16_RANGE, I16)
        return fixed_tanh(total) if gate.name == "cell" else fixed_sigmoid(total)

    @staticmethod
    def _clamped(value: Expr, limit: float, state: Tensor) -> Expr:
        bounds = INT16_RANGE if state.dtype == I16 else INT8_RANGE
        steps = int(np.minimum(np.float32(limit) / _scale(state), bounds[1]))
        return clamp_to(value, (-steps, steps) if steps else bounds, state.dtype)

    def update(self, cell: Expr, keep: Expr, admit: Expr | None, candidate: Expr) -> Expr:
        kept = rounding_shift(keep * cell.cast(I32), 15)
        admitted = rounding_shift(
            (ONE - keep if admit is None else admit) * candidate, 30 + self._cell_exponent
        )
        return self._clamped(kept + admitted, self.cell_clip, self.cell)

    def output(self, cell: Expr, gate: Expr) -> Expr:
        scale, zero = _scale(self._unprojected), zero_of(self._unprojected)
        shown = gate * fixed_tanh(cell, 15 + self._cell_exponent)
        # Ahead of a projection, LiteRT negates the zero point, both here and when it takes it off again.
        zero = zero if self.projection is ABSENT else -zero
        return requantize(shown, Multiplier.of(np.float32(2**-30) / scale), zero, INT8_RANGE, I8)

    def project_output(self, program: Program, hidden: View, output: View) -> list[Primitive]:
        factor = _scale(self.projection) * _scale(self._unprojected) / _scale(self.hidden)
        total = rescale(self._with_projection_bias(accumulator(I32)), Multiplier.of(factor)) + zero_of(
            self.hidden
        )
        stores = store(output, self._clamped(total, self.projection_clip, self.hidden))
        return [product(hidden, self.projection, stores, I32, -zero_of(self._unprojected))]
