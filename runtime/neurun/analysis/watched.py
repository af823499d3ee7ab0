"""A session whose every tensor can be read after a run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neurun.analysis.pairing import Layers
from neurun.analysis.trace import Arrays
from neurun.compiler.graph.linked import Loop
from neurun.ir.graph import GLUE
from neurun.ir.tensor import Shape, Tensor
from neurun.ops.base.arrays import real_values
from neurun.ops.base.common import is_quantized
from neurun.session import Session

Values = dict[Tensor, np.ndarray]


class Watched:
    """For one set of input shapes. Operators inside control flow, and folded ones, cannot be watched."""

    def __init__(self, session: Session, shapes: Sequence[Shape]) -> None:
        self.session, self.shapes = session, list(shapes)
        self.layers = Layers(session.specialized(shapes))
        self.places = {
            (node.index, position): tensor
            for node in self.layers.all_nodes
            for position, tensor in enumerate(node.outputs)
            if not isinstance(node.op, Loop)
        }
        # A loop gains its condition as an output, and loses those that never change.
        self._of_loops = {
            (node.index, tensor.name): tensor
            for node in self.layers.all_nodes
            if isinstance(node.op, Loop)
            for tensor in node.outputs[1:]
            if [each.name for each in node.outputs[1:]].count(tensor.name) == 1
        }
        glue = {node.output: node.inputs[0] for node in self.layers.all_nodes if node.index == GLUE}
        self._outputs = [glue.get(each, each) for each in self.layers.graph.outputs[: len(session.outputs)]]

    def run(self, inputs: Arrays) -> tuple[Values, Arrays]:
        """Each tensor as it is stored, and the outputs' real values, from the initial state.

        They last until the next run.
        """
        values = dict(zip(self.layers.graph.inputs, inputs, strict=False))
        for each in self.session.intermediates(inputs, copy=False):
            if tensor := self._of_loops.get((each.operator, each.name)):
                self.places[each.operator, each.position] = tensor
            if tensor := self.places.get((each.operator, each.position)):
                values[tensor] = each.value
        if all(tensor in values for tensor in self._outputs):
            return values, [dequantized(tensor, values[tensor]) for tensor in self._outputs]
        outputs = self.session.run(inputs)
        self.session.reset()
        return values, list(map(dequantized, self.layers.graph.outputs, outputs))


def dequantized(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Plain integers stay as they are, whatever parameters a converter left on them."""
    return real_values(tensor, array) if is_quantized(tensor) or array.dtype.kind == "f" else array
