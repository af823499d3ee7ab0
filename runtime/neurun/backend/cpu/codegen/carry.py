"""The kernel that slides a tensor's window in depth-first tiling."""

from __future__ import annotations

from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.target import Target
from neurun.ir.expr import load
from neurun.ir.primitives import Map, assign
from neurun.ir.tensor import U8, Tensor


class CarryKernel(CpuKernel[Map]):
    """Copies cache lines in rising order, so the destination may overlap the source from below."""

    name = "carry rows"

    def __init__(self, target: Target) -> None:
        self.source, self.destination = (Tensor((2, CACHE_LINE), U8) for _ in range(2))
        super().__init__(assign(self.destination, load(self.source)), target)
        self.rows = WorkGrid(self.source.shape, {0: 1})
        self.flops = 0

    def emit(self, frame: Frame) -> None:
        source, destination = (
            frame.pointer(views[0]) for views in (self.primitive.reads(), self.primitive.writes())
        )
        for line in frame.row_units():
            destination.at(line * CACHE_LINE).store(source.at(line * CACHE_LINE).load(CACHE_LINE))
