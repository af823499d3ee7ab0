"""Kernels that store at places which data chooses."""

from __future__ import annotations

from neurun.backend.cpu.codegen.evaluation import VectorPoint
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid, nest, store_views, vectors
from neurun.backend.cpu.llvm.values import Index
from neurun.backend.cpu.target import Target
from neurun.ir.primitives import Scatter
from neurun.ir.view import join_axes, regrouped

UNIT_ELEMENTS = 1024  # Along the last axis.


def _regrouped(scatter: Scatter) -> Scatter:
    """With as few axes as it can have, and a last one that is not ordered."""
    views = store_views(scatter)
    ordered = join_axes(views, range(scatter.ordered))
    others = join_axes(views, (axis for axis in views[0].memory_order() if axis >= scatter.ordered)) or [[]]
    return scatter.reindexed(lambda view: regrouped(view, ordered + others), ordered=len(ordered))


class ScatterKernel(CpuKernel[Scatter]):
    """Each unit goes through the ordered axes for its own part of the others."""

    name = "scatter"

    def __init__(self, primitive: Scatter, target: Target) -> None:
        super().__init__(primitive := _regrouped(primitive), target)
        last = len(primitive.shape) - 1
        box = dict.fromkeys(range(primitive.ordered, last), 1) | {last: UNIT_ELEMENTS}
        self.rows = WorkGrid(primitive.shape, box)

    def emit(self, frame: Frame) -> None:
        f, shape, lanes = frame.f, self.primitive.shape, self.target.lanes
        ((view, placed),) = self.primitive.stores
        value, distance, wanted = placed.args
        for unit in frame.row_units():
            origin = self.rows.origin(unit)
            for length in self.rows.sizes(f, len(shape) - 1, origin[-1]):
                for turn in nest(f, shape[: self.primitive.ordered]):
                    shift: list[Index] = [*turn, *[0] * (len(shape) - 1 - len(turn))]
                    head = VectorPoint(frame, origin, shift, 1)
                    head.compute([distance])
                    for _ in f.when(head.value(wanted)):
                        for start, active in vectors(f, length, lanes):
                            point = VectorPoint(frame, origin, [*shift, start], active, head.known)
                            point.store(view, point.value(value), head.known[distance])
