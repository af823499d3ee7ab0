"""The model under construction, with the checks that NNAPI makes on each call."""

from __future__ import annotations

import graphlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from neurun.errors import ModelError, UnsupportedError
from neurun.frontend.circle import write_model
from neurun.frontend.nnapi.operands import Operand, OperandType
from neurun.frontend.nnapi.signature import Binding, bind
from neurun.frontend.nnapi.table import SIGNATURES, Operation
from neurun.frontend.nnapi.translation import Translation
from neurun.ir import graph as ir
from neurun.ir.tensor import F32, Quantization
from neurun.ops.base.operator import OPERATORS, OperandError

Code = TypeVar("Code", bound=IntEnum)


class _AddedOperation(NamedTuple):
    name: str
    inputs: list[Operand]
    outputs: list[Operand]

    def bind(self) -> Binding:
        return bind(SIGNATURES[self.name].forms, self.inputs, self.outputs)


def _member(codes: type[Code], code: int | str, what: str) -> Code:
    try:
        return codes[code.removeprefix("ANEURALNETWORKS_")] if isinstance(code, str) else codes(code)
    except (KeyError, ValueError):
        hint = f"neurun.nnapi.{codes.__name__} lists the supported ones"
        raise UnsupportedError(f"{code!r} is not a supported {what}", hint) from None


@contextmanager
def _blaming(position: int, name: str) -> Iterator[None]:
    try:
        yield
    except OperandError as error:
        raise ModelError(f"operation {position} ({name}): {error}") from None


class NnapiModel:
    """Add operands, set the constant ones, add operations, identify inputs and outputs, then `finish`.

    A finished model can be given to `neurun.Session`. A call that raises `ModelError` has changed nothing.
    """

    def __init__(self) -> None:
        self._operands: list[Operand] = []
        self._calls: list[_AddedOperation] = []
        self._producers: dict[Operand, int] = {}
        self._inputs: list[Operand] = []
        self._outputs: list[Operand] = []
        self._finished = False

    def add_operand(
        self, type: int | str, dimensions: Sequence[int] = (), scale: float = 0.0, zero_point: int = 0
    ) -> int:
        """Gives the operand's index. A dimension of 0 is unknown, as is the rank of a tensor with none."""
        self._require_open()
        kind = _member(OperandType, type, "operand type")
        operand = Operand(len(self._operands), kind, tuple(map(operator.index, dimensions)))
        if operand.dimensions and (not kind.is_tensor or min(operand.dimensions) < 0):
            raise ModelError(f"{operand} cannot have dimensions {list(operand.dimensions)}")
        operand.set_scale(scale, zero_point)
        self._operands.append(operand)
        return operand.index

    def set_operand_symm_per_channel_quant_params(
        self, index: int, channel_dim: int, scales: ArrayLike
    ) -> None:
        (operand,) = self._find([index])
        factors = np.array(scales, F32)
        if operand.type != OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL:
            raise ModelError(f"{operand} has no scales per channel")
        extent = operand.dimensions[channel_dim : channel_dim + 1]
        if channel_dim < 0 or not extent or factors.shape != extent or not (factors > 0).all():
            raise ModelError(f"{operand} needs a positive scale for each position on axis {channel_dim}")
        operand.quantization = Quantization.of(factors, 0, channel_dim)

    def set_operand_value(self, index: int, value: ArrayLike | None) -> None:
        """Makes an operand a constant, with a copy of a number, an array or raw bytes. None omits it."""
        (operand,) = self._find([index])
        self._require_undefined([operand])
        if value is None:
            operand.omitted = True
        else:
            operand.set_value(value)

    def add_operation(self, type: int | str, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        """`type` is a standard code or one of ONE's `_EX` codes."""
        call = _AddedOperation(
            _member(Operation, type, "operation").name, self._find(inputs), self._find(outputs)
        )
        with _blaming(len(self._calls), call.name):
            call.bind()
        self._require_undefined(call.outputs)
        self._producers.update(dict.fromkeys(call.outputs, len(self._calls)))
        self._calls.append(call)

    def identify_inputs_and_outputs(self, inputs: Iterable[int], outputs: Iterable[int]) -> None:
        sources, results = self._find(inputs), self._find(outputs)
        if self._outputs:
            raise ModelError("the model's inputs and outputs are already identified")
        self._require_undefined(sources)
        if not results:
            raise ModelError("a model needs at least one output")
        for operand in results:
            if operand not in self._producers:
                raise ModelError(
                    f"output {operand} is not the result of an operation", "add that operation first"
                )
        self._inputs, self._outputs = sources, results

    def finish(self) -> None:
        """Checks the whole model, which can then no longer change."""
        self._require_open()
        if not self._outputs:
            raise ModelError("the model has no outputs", "call identify_inputs_and_outputs() first")
        self._translate()
        self._finished = True

    def to_ir(self) -> ir.Model:
        """The model in circle's operators: what a `Session` runs."""
        if not self._finished:
            raise ModelError("the model is not finished", "call finish() first")
        return self._translate()

    def to_circle(self) -> bytes:
        """The contents of a circle file."""
        model = self.to_ir()
        if foreign := {node.op.name for node in model.graphs[0].nodes} - OPERATORS.keys():
            names = ", ".join(sorted(foreign))
            raise UnsupportedError(
                f"circle has no operator for {names}", "give the model to a Session instead"
            )
        return write_model(model)

    def _translate(self) -> ir.Model:
        needs = {
            position: [self._producers[each] for each in call.inputs if each in self._producers]
            for position, call in enumerate(self._calls)
        }
        in_order = all(earlier < position for position in needs for earlier in needs[position])
        try:
            order = list(needs if in_order else graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"operations {sorted(set(error.args[1]))} depend on each other") from None
        translation = Translation(self._inputs)
        for position in order:
            call = self._calls[position]
            with _blaming(position, call.name):
                translation.add(SIGNATURES[call.name], call.bind())
        return ir.Model([translation.graph(self._outputs)])

    def _require_open(self) -> None:
        if self._finished:
            raise ModelError("the model is finished and cannot change")

    def _find(self, indices: Iterable[int]) -> list[Operand]:
        self._require_open()
        wanted = [operator.index(index) for index in indices]
        for index in wanted:
            if not 0 <= index < len(self._operands):
                raise ModelError(f"there is no operand {index}: the model has {len(self._operands)}")
        return [self._operands[index] for index in wanted]

    def _require_undefined(self, operands: Sequence[Operand]) -> None:
        seen = set(self._inputs)
        for each in operands:
            if each in seen or each in self._producers or each.value is not None or each.omitted:
                raise ModelError(f"{each} is already a constant, a model input or an operation's output")
            seen.add(each)
