"""The `opencl` backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

from neurun.backend.opencl.runtime.device import open_device
from neurun.config import Tuning
from neurun.plan.backend import Backend, Progress, Segment

if TYPE_CHECKING:
    from neurun.ir.graph import Graph, Node
    from neurun.ir.primitives import Primitive

MAX_OPERANDS = 240  # Every device takes 1024 bytes of kernel arguments, and an operand needs four.
MAX_TURNS = 1 << 14  # Of a scatter. Each waits for memory, and a processor does them sooner.


class OpenclBackend(Backend):
    name = "opencl"

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self._device = open_device()
        self.target = self._device.target._replace(reduced_precision=tuning.reduced_precision)

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def identity(self) -> object:
        return self._device.identity

    def refusal(self, node: Node) -> str | None:
        from neurun.backend.opencl.codegen.scalars import needs_float64
        from neurun.compiler.primitives.lowering import lower
        from neurun.ir.primitives import Scatter
        from neurun.ops.base.operator import NoLoweringError

        try:
            primitives = lower(node)
        except NoLoweringError as error:
            return str(error)
        if any(len({*each.reads(), *each.writes()}) > MAX_OPERANDS for each in primitives):
            return f"a kernel takes at most {MAX_OPERANDS} operands"
        if any(isinstance(each, Scatter) and each.turns > MAX_TURNS for each in primitives):
            return f"a kernel stores at most {MAX_TURNS} slices in order"
        expressions = (expr for primitive in primitives for expr in primitive.expressions())
        if not self.target.float64 and any(map(needs_float64, expressions)):
            return "the device has no float64"
        return None

    def compile(self, graph: Graph, progress: Progress | None = None) -> Segment:
        from neurun.backend.opencl.passes.fusion import gpu_primitives

        return self.compile_primitives(graph, gpu_primitives(graph, self.target), progress)

    def compile_primitives(
        self, graph: Graph, primitives: list[Primitive], progress: Progress | None = None
    ) -> Segment:
        from neurun.backend.opencl.assembly import Assembly
        from neurun.compiler.primitives.updates import update_in_place

        primitives, graph = update_in_place(primitives, graph)
        assembly = Assembly(graph, primitives, self.target)
        return assembly.segment(self._device.build(assembly.sources, self.target, progress))
