"""A model after compiling: plain data that the compiler makes, the cache keeps and the executor loads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from neurun.ir.tensor import Shape
from neurun.plan.capacity import cropped_shape, one_item
from neurun.records import Placed, Range, TensorInfo, Transfer

if TYPE_CHECKING:
    from neurun.placement.decision import Decision

HOST = "host"


class Step(NamedTuple):
    """Reads and writes numbered slots, each of which holds an array. `work` depends on `kind`:

    segment   a backend's `Segment`
    eager     a `Node` whose output shapes depend on its input values
    branch    two plans; the first input chooses the first of them if it is true
    loop      one plan, which runs on its own outputs for as long as the first of them is true
    deferred  a `Graph` that is planned during the run, its `Deferred.sizes`, and whether a loop holds it
    padded    a plan for a capacity, and its `Framing`
    itemwise  a plan for one item of a batch, and the positions of the inputs that have the batch
    """

    kind: Literal["segment", "eager", "branch", "loop", "deferred", "padded", "itemwise"]
    work: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    after: tuple[int, ...]  # The earlier steps that it must wait for.
    backend: str
    operators: tuple[int, ...]


class Plan(NamedTuple):
    slots: list[np.ndarray | None]  # Constants are filled in. The inputs come first.
    outputs: tuple[int, ...]
    steps: list[Step]
    transfers: list[Transfer]
    decisions: dict[int, "Decision"]  # By operator.

    def inside(self, kind: Literal["padded", "itemwise"], details: Any, input_count: int) -> "Plan":
        """A plan whose only step runs this one."""
        inputs, outputs = range(input_count), range(input_count, input_count + len(self.outputs))
        step = Step(kind, (self, details), tuple(inputs), tuple(outputs), (), HOST, ())
        return Plan([None] * outputs.stop, step.outputs, [step], [], {})

    def output_shapes(self, compiled: list[Shape | None], inputs: list[Shape]) -> list[Shape | None]:
        """At these shapes of the inputs, from those that the innermost plan was compiled for."""
        match self.steps:
            case [Step(kind="padded", work=(_, framing))]:
                sizes = framing.sizes(inputs)
                return [
                    cropped_shape(shape, extents, sizes) if shape and extents else shape
                    for shape, extents in zip(compiled, framing.outputs, strict=True)
                ]
            case [Step(kind="itemwise", work=(plan, batched))]:
                each = plan.output_shapes(compiled, one_item(inputs, batched))
                return [(shape[0] * inputs[batched[0]][0], *shape[1:]) for shape in each]
        return compiled


class Description(NamedTuple):
    """What is known of a model before its shapes are chosen."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    input_positions: dict[str, int]  # By tensor name, and by the name in the signature.
    signatures: list[str]
    initial: dict[str, tuple[np.ndarray, Shape]]  # The values that state starts from, and its shapes.
    notices: list[str]

    @property
    def state(self) -> dict[str, np.ndarray]:
        """Initial values, which cannot be written. State follows a plan's own inputs and outputs."""
        return {key: np.broadcast_to(*each) for key, each in self.initial.items()}


@dataclass(frozen=True, eq=False, repr=False)
class CompiledModel:
    """A model at one choice of input shapes, or at a capacity. Contexts share it, and none writes to it."""

    plan: Plan
    output_shapes: list[Shape | None]  # None where the shape depends on data. See `Plan.output_shapes`.
    placement: list[Placed]  # What holds for each operator that no plan has a decision about.
    origins: list[tuple[int, int, int]]  # Each operator's model, subgraph and position.
    input_ranges: list[Range | None]
    exposed: list[tuple[int, int, TensorInfo]]  # Operator and position of each output after the state.
    operand_shapes: dict[int, list[Shape]]  # By operator.
    peak_bytes: int
