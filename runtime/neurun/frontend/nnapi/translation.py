"""Turns operands into tensors and operations into nodes, with the rules that hold for every operation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from neurun.errors import ModelError
from neurun.frontend.nnapi.builder import GraphBuilder, blank, integers
from neurun.frontend.nnapi.operands import Operand, OperandType
from neurun.frontend.nnapi.signature import CONSTANTS, Argument, Binding
from neurun.frontend.nnapi.table import OperationSpec
from neurun.ir.graph import Graph
from neurun.ir.tensor import ABSENT, F16, F32, Tensor
from neurun.ops.base.operator import require

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def _tensor(operand: Operand) -> Tensor:
    """float16 is widened: it is computed in float32, and cast only at the model's inputs and outputs."""
    if operand.type == OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL and not operand.quantization:
        raise ModelError(f"{operand} has no scales", "call set_operand_symm_per_channel_quant_params()")
    dtype = F32 if operand.type.dtype == F16 else operand.type.dtype
    shape = tuple(extent or 1 for extent in operand.dimensions)
    tensor = Tensor(shape, dtype, f"operand{operand.index}", operand.quantization)
    if operand.value is not None:
        tensor.shape, tensor.data = operand.dimensions, operand.value.astype(dtype, copy=False)
    elif operand.dimensions:
        tensor.signature = tuple(extent or -1 for extent in operand.dimensions)
    return tensor


class Translation:
    def __init__(self, inputs: Sequence[Operand]) -> None:
        self._builder = GraphBuilder()
        self._tensors = {operand: _tensor(operand) for operand in inputs}
        self._inputs = [self._outer(operand) for operand in inputs]
        for operand, outer in zip(inputs, self._inputs, strict=True):
            if not operand.shaped:
                self._builder.unshaped.add(outer)
            if outer is not self._tensors[operand]:
                self._builder.add("CAST", [outer], [self._tensors[operand]])

    def _outer(self, operand: Operand) -> Tensor:
        """An input or output as the caller sees it."""
        inner = self._tensors[operand]
        if inner.dtype == operand.type.dtype:
            return inner
        inner.name = f"operand{operand.index}_float32"
        return Tensor(inner.shape, F16, f"operand{operand.index}", signature=inner.signature)

    def _value(self, argument: Argument) -> Any:
        operand = argument.operand
        if argument.slot.kinds in CONSTANTS:
            return argument.read()
        if operand.omitted:
            return ABSENT
        if operand not in self._tensors:
            require(operand.value is not None, f"{argument} is not a constant, a model input or a result")
            self._tensors[operand] = _tensor(operand)
        return self._tensors[operand]

    def add(self, signature: OperationSpec, binding: Binding) -> None:
        builder = self._builder
        nchw = any(each.slot.name == "nchw" and each.read() for each in binding.inputs)
        values: dict[str, Any] = {}
        for each in binding.inputs:
            value = self._value(each)
            if nchw and each.slot.image:
                value = builder.transposed(value, TO_NHWC)
            elif nchw and each.slot.name == "output_shape":
                value = builder.apply("GATHER", value, integers(TO_NHWC))
            if each.slot.listed:
                values.setdefault(each.slot.name, []).append(value)
            elif each.slot.name != "nchw":
                values[each.slot.name] = value
        outputs = [_tensor(each.operand) for each in binding.outputs]
        if nchw and binding.outputs[0].slot.image:
            image = blank(outputs[0])
            signature.translate(builder, [image], **values)
            builder.add("TRANSPOSE", [image, integers(TO_NCHW)], outputs)
        else:
            signature.translate(builder, outputs, **values)
        for each, output in zip(binding.outputs, outputs, strict=True):
            self._tensors[each.operand] = self._as_declared(each, output)

    def _as_declared(self, argument: Argument, output: Tensor) -> Tensor:
        """Checks a result against its operand's dimensions. NNAPI gives shape [1] in place of rank 0."""
        declared, builder = argument.operand.dimensions, self._builder
        unshaped = output in builder.unshaped
        scalar_result = (declared, argument.slot.name) == ((1,), "reduced") if unshaped else not output.rank
        if argument.operand.type.is_tensor and scalar_result:
            scalar, output = output, _tensor(argument.operand)
            scalar.name, scalar.signature = f"{scalar.name}_scalar", None
            builder.add("RESHAPE", [scalar, integers([-1])], [output])
        if declared and not unshaped:
            pairs = zip(declared, output.shape, strict=False)
            agrees = len(declared) == output.rank and all(extent in (0, found) for extent, found in pairs)
            require(
                agrees,
                f"{argument} has dimensions {list(declared)}, but the result's are {list(output.shape)}",
            )
        return output

    def graph(self, outputs: Sequence[Operand]) -> Graph:
        results = {operand: self._outer(operand) for operand in dict.fromkeys(outputs)}
        for operand, outer in results.items():
            if outer is not self._tensors[operand]:
                self._builder.add("CAST", [self._tensors[operand]], [outer])
        return Graph(self._inputs, [results[operand] for operand in outputs], self._builder.nodes, "nnapi")
