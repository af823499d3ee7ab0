"""What is known of each tensor of a graph at a capacity, and the masks that hide its padding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from neurun.compiler.graph.linked import blank
from neurun.compiler.lengths.extents import lengths_in
from neurun.ir.graph import GLUE, Node
from neurun.ir.tensor import BOOL, I32, Tensor
from neurun.ops.base.operator import Operator
from neurun.ops.elementwise.bitwise import LogicalAnd
from neurun.ops.elementwise.comparison import Less, SelectV2
from neurun.plan.capacity import Extents, Factors, Length, Measure, at_capacity


class Tracker:
    def __init__(self, lengths: list[Length], add: Callable[[Node], None]) -> None:
        """`add` infers a node and appends it to the graph."""
        self.lengths, self._add = lengths, add
        self.extents: dict[Tensor, Extents] = {}  # Only of tensors that hold a length.
        self.powers: dict[Tensor, np.ndarray] = {}  # See `sizes`.
        self.measures: dict[Tensor, Measure] = {}
        self.mixed: set[Length] = set()  # Positions along these meet each other, or know their place.
        self.zeroed: dict[Tensor, int] = {}  # An axis along which the padding is known to hold zeros.
        self._made: dict[object, Tensor] = {}

    def of(self, tensor: Tensor) -> Extents:
        return self.extents.get(tensor) or ((),) * tensor.rank

    def spelled(self, tensor: Tensor) -> list[list[Length]]:
        """The lengths that are factors of each element of a shape operand."""
        powers = self.powers.get(tensor, np.zeros((tensor.size, len(self.lengths)), I32))
        return [
            [length for length, power in zip(self.lengths, row, strict=True) for _ in range(power)]
            for row in powers.reshape(-1, len(self.lengths)).tolist()
        ]

    def mix(self, extents: Iterable[Factors]) -> None:
        self.mixed.update(lengths_in(extents))

    def at_run_time(self, tensor: Tensor) -> Tensor:
        """Stands for a tensor whose values were folded at capacity."""
        if (powers := self.powers.get(tensor)) is None:
            return tensor
        self.mixed.update(each for lengths in self.spelled(tensor) for each in lengths)
        units = np.power([each.capacity for each in self.lengths], powers).prod(-1)
        return self._input(Measure(np.asarray(tensor.value // units, tensor.dtype), powers))

    def product(self, factors: Iterable[int | Length], dtype: np.dtype) -> Tensor:
        """A scalar with the real size of an axis."""
        factors = tuple(factors)
        constant = math.prod(each for each in factors if isinstance(each, int))
        powers = np.array([factors.count(each) for each in self.lengths])
        return self._input(Measure(np.array(constant, dtype), powers))

    def _input(self, measure: Measure) -> Tensor:
        coefficients, powers = measure
        key = coefficients.dtype, coefficients.shape, coefficients.tobytes(), tuple(powers.flat)
        tensor = self._made.setdefault(key, Tensor(coefficients.shape, coefficients.dtype, "length"))
        self.measures[tensor] = measure
        return tensor

    def glue(self, op: Operator, inputs: list[Tensor], output: Tensor) -> Tensor:
        self._add(Node(op, inputs, [output], GLUE))
        return output

    def masked(self, tensor: Tensor, fill: Any, axes: Iterable[int] | None = None) -> Tensor:
        """The tensor with `fill` in its padding along these axes, or along all."""
        chosen = range(tensor.rank) if axes is None else list(axes)
        extents = tuple(factors if axis in chosen else () for axis, factors in enumerate(self.of(tensor)))
        if not any(extents):
            return tensor
        filler = Tensor.constant(np.array(fill, tensor.dtype), quantization=tensor.quantization)
        result = self.glue(SelectV2(), [self._is_real(extents), tensor, filler], blank(tensor))
        self.extents[result] = self.extents[tensor]
        return result

    def _is_real(self, extents: Extents) -> Tensor:
        if extents not in self._made:
            tests = []
            for axis, factors in enumerate(extents):
                shape = [-1 if each == axis else 1 for each in range(len(extents))]
                for factor, places in zip(
                    factors, np.indices([*map(at_capacity, factors)], I32), strict=True
                ):
                    if isinstance(factor, Length):
                        operands = [Tensor.constant(places.reshape(shape)), self.product([factor], I32)]
                        tests.append(self.glue(Less(), operands, Tensor((), BOOL)))
            while len(tests) > 1:
                tests[-2:] = [self.glue(LogicalAnd(), tests[-2:], Tensor((), BOOL))]
            self._made[extents] = tests[0]
        return self._made[extents]
