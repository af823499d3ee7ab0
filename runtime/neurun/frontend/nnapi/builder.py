"""Collects the nodes that NNAPI operations translate to, inferring shapes as far as they are known."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neurun.ir.graph import Node
from neurun.ir.tensor import ABSENT, F32, I32, NotConstantError, Quantization, Tensor
from neurun.ops.base.operator import OPERATORS, Operator, require
from neurun.ops.table import check_node


def integers(values: ArrayLike) -> Tensor:
    return Tensor.constant(np.asarray(values, I32))


def filled(value: ArrayLike, like: Tensor) -> Tensor:
    """A constant of raw values, with another tensor's type."""
    return Tensor.constant(np.asarray(value, like.dtype), quantization=like.quantization)


def blank(like: Tensor) -> Tensor:
    return Tensor((), like.dtype, quantization=like.quantization)


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.unshaped: set[Tensor] = (
            set()
        )  # Only the run will show their shapes; `signature` has the declared ones.

    def add(
        self, op: str | Operator, inputs: Sequence[Tensor], outputs: Sequence[Tensor], **options: Any
    ) -> None:
        operator = OPERATORS[op](**options) if isinstance(op, str) else op
        node = Node(operator, list(inputs), list(outputs), len(self.nodes))
        check_node(node)
        self.nodes.append(node)
        try:
            if self.unshaped.isdisjoint(inputs):
                for output, shape in zip(outputs, operator.infer(node), strict=True):
                    output.shape = tuple(shape)
                return
        except NotConstantError:
            pass
        self.unshaped.update(outputs)

    def apply(self, op: str, *inputs: Tensor, like: Tensor | None = None, **options: Any) -> Tensor:
        """A new tensor of the first input's type, or of `like`'s. One made from constants is a constant."""
        output = blank(like or inputs[0])
        self.add(op, inputs, [output], **options)
        if all(each.data is not None for each in inputs):
            node = self.nodes.pop()
            result = node.op.reference(node, *(None if each is ABSENT else each.data for each in inputs))
            output.data = np.asarray(result, order="C").reshape(output.shape)
        return output

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        """What is known of a shape now, with -1 for the rest."""
        if tensor not in self.unshaped:
            return tensor.shape
        require(tensor.signature, "the rank of its input must be known: declare that operand's dimensions")
        return tensor.signature or ()

    def extent(self, tensor: Tensor, axis: int) -> int:
        extent = self.shape(tensor)[self.axis(tensor, axis)]
        require(extent >= 0, f"axis {axis} of its input must be known: declare that operand's dimensions")
        return extent

    def axis(self, tensor: Tensor, axis: int) -> int:
        rank = len(self.shape(tensor))
        require(-rank <= axis < rank, f"it needs axis {axis} of an input of rank {rank}")
        return axis % rank

    def transposed(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        result = self.apply("TRANSPOSE", tensor, integers(order))
        if tensor.signature and len(tensor.signature) == len(order):
            result.signature = tuple(tensor.signature[axis] for axis in order)
        return result

    def converted(self, tensor: Tensor, dtype: np.dtype, quantization: Quantization | None) -> Tensor:
        """The same real values in another type."""
        own = tensor.quantization
        if own and quantization:
            wanted = (dtype, quantization.scale, quantization.zero_point)
            if (tensor.dtype, own.scale, own.zero_point) == wanted:
                return tensor
        elif own is quantization:
            return tensor
        like = Tensor((), dtype, quantization=quantization)
        result = self.apply("QUANTIZE" if quantization else "DEQUANTIZE", tensor, like=like)
        result.signature = tensor.signature
        return result

    def real(self, tensor: Tensor) -> Tensor:
        return self.converted(tensor, F32, None)

    @contextmanager
    def through_float(self, output: Tensor) -> Iterator[Tensor]:
        """A float32 tensor to fill in place of an output that may be quantised."""
        inner = Tensor((), F32) if output.quantization else output
        yield inner
        if inner is not output:
            self.add("QUANTIZE", [inner], [output])
