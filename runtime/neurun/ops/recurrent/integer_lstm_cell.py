"""The integer arithmetic of the LSTM cell, bit for bit as LiteRT has it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from neurun.formulas.fixed_point import Multiplier, clamp_to, requantize, rescale, rounding_shift
from neurun.ir.expr import Expr, accumulator, load, lookup, position, select
from neurun.ir.primitives import Primitive, store
from neurun.ir.tensor import ABSENT, I8, I16, I32, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import scale_of, zero_of
from neurun.ops.base.operator import require
from neurun.ops.recurrent.base import expect_quantized
from neurun.ops.recurrent.fixed_point import (
    INT16_RANGE,
    ONE,
    fixed_layer_norm,
    fixed_sigmoid,
    fixed_tanh,
    rescale_upward,
)
from neurun.ops.recurrent.lstm_cell import GATE_NAMES, Gate, LstmCell
from neurun.ops.recurrent.unrolling import Unroller, product, rows

INT8_RANGE = (-128, 127)


def _scale(tensor: Tensor) -> np.float32:
    """LiteRT's LSTM combines scales in float32, where its other kernels use float64."""
    return np.float32(scale_of(tensor))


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

    def project_inputs(self, unroller: Unroller) -> View:
        source, weights = self.sweep.source, [gate.weights for gate in self.gates]
        total = self.sweep.temporary(len(weights) * self.units, I16)
        biased = accumulator(I32) + self._bias(unroller, I32)
        stores = store(
            rows(total), requantize(biased, self._into_gates(source, weights), 0, INT16_RANGE, I16)
        )
        unroller.add(product(rows(source), unroller.join(weights), stores, I32, zero_of(source)))
        return self.sweep.timeline(total)

    def recall(self, unroller: Unroller, current: View, previous: View, sums: View) -> list[Primitive]:
        weights = [gate.recurrent for gate in self.gates]
        total = rescale(accumulator(I32), self._into_gates(self.hidden, weights)) + load(current).cast(I32)
        stores = store(sums, clamp_to(total, INT16_RANGE, I16))
        return [product(previous, unroller.join(weights), stores, I32, zero_of(self.hidden))]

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
        bound = int(np.minimum(np.float32(limit) / _scale(state), bounds[1]))
        return clamp_to(value, (-bound, bound) if bound else bounds, state.dtype)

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

    def project_output(self, unroller: Unroller, hidden: View, output: View) -> list[Primitive]:
        factor = _scale(self.projection) * _scale(self._unprojected) / _scale(self.hidden)
        total = rescale(self._with_projection_bias(accumulator(I32)), Multiplier.of(factor)) + zero_of(
            self.hidden
        )
        stores = store(output, self._clamped(total, self.projection_clip, self.hidden))
        return [product(hidden, self.projection, stores, I32, -zero_of(self._unprojected))]
