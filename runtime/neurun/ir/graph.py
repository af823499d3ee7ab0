"""Nodes, graphs and models."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from neurun.ir.tensor import ABSENT, DynamicTensor, Tensor

if TYPE_CHECKING:
    from neurun.ops.base.operator import Operator

GLUE = -1
"""The index of a node that the model does not list."""


@dataclass(eq=False, slots=True)
class Node:
    op: Operator
    inputs: list[Tensor]
    outputs: list[Tensor]
    index: int = 0  # Position in the model's own operator list.

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def is_dynamic(self) -> bool:
        """Whether the shape of an output depends on data."""
        return any(isinstance(tensor, DynamicTensor) for tensor in self.outputs)

    def optional(self, position: int) -> Tensor | None:
        present = position < len(self.inputs) and self.inputs[position] is not ABSENT
        return self.inputs[position] if present else None

    def __str__(self) -> str:
        return f"operator {self.index} ({self.op.name})"


@dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    nodes: list[Node]
    name: str = ""


@dataclass(frozen=True)
class Signature:
    """A named entry point. Names map to positions in the graph's input and output lists."""

    graph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(eq=False)
class Model:
    """Graph 0 is the default entry point; control-flow operators name the others by position."""

    graphs: list[Graph]
    signatures: dict[str, Signature] = field(default_factory=dict)
