"""A product that seldom runs: it computes only the tiles whose gate is open."""

from __future__ import annotations

from collections.abc import Iterator

from neurun.backend.cpu.codegen.evaluation import VectorPoint
from neurun.backend.cpu.codegen.gemm.kernel import GemmKernel
from neurun.backend.cpu.codegen.kernel import Frame
from neurun.backend.cpu.llvm.values import Index, Value
from neurun.backend.cpu.primitives import Gemm, gate_of
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import BOOL


class FallbackKernel(GemmKernel):
    likelihood = 0.02
    prefetches = False  # So LLVM need not wait for the schedule.

    def __init__(self, product: Gemm, target: Target) -> None:
        super().__init__(product, target)
        self.name, self.flops, self.shared_bytes, self.prefetch_slots = "plain fallback", 0, 0, 0
        self.cycles *= self.likelihood

    def _is_open(self, frame: Frame, row_unit: Index) -> Value:
        gate = gate_of(self.primitive)
        assert gate is not None
        return VectorPoint(frame, self.rows.origin(row_unit), [], 1).value(gate)

    def _row_units(self, frame: Frame) -> Iterator[Index]:
        for unit in frame.row_units():
            for _ in frame.f.when(self._is_open(frame, unit)):
                yield unit

    def emit(self, frame: Frame) -> None:
        any_open = [frame.f.constant(False, BOOL)]
        for unit in frame.f.loop(frame.end_row, frame.first_row, carry=any_open):
            any_open[0] |= self._is_open(frame, unit)
        for _ in frame.f.when(any_open[0]):
            super().emit(frame)
