"""Runs ordinary kernels on small blocks inside another kernel, with what passes between them on the stack."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.llvm.values import Pointer
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View


class BlockStack:
    """The tensors of the steps: each stands for some of the stack, or for a block of an operand."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.pointers: dict[Tensor, Pointer] = {}
        self._room: dict[str, tuple[int, Pointer]] = {}

    def view(self, pointer: Pointer, axes: Sequence[tuple[int, int]]) -> View:
        tensor = Tensor(tuple(extent for extent, _ in axes), pointer.dtype)
        self.pointers[tensor] = pointer
        return View(tensor, (), ()).with_axes(axes)

    def matrix(self, name: str, rows: int, columns: int, by_columns: bool, dtype: np.dtype = F32) -> View:
        """Those of one name share their room, if it is large enough. Lines are whole vectors."""
        lines, length = (columns, rows) if by_columns else (rows, columns)
        pitch = length + -length % self.frame.target.lanes if length > 1 else 1
        if name not in self._room or self._room[name][0] < lines * pitch:
            self._room[name] = lines * pitch, self.frame.f.local(dtype, lines * pitch)
        view = self.view(self._room[name][1], [(lines, pitch), (length, 1)])
        return view.transpose((1, 0)) if by_columns else view

    def run(self, kernel: CpuKernel) -> None:
        kernel.emit(_StepFrame(self.frame, kernel, self.pointers))


class _StepFrame(Frame):
    """Writes a whole kernel into another's function."""

    def __init__(self, outer: Frame, kernel: CpuKernel, pointers: Mapping[Tensor, Pointer]) -> None:
        vars(self).update(vars(outer))
        self._kernel, self._tensors = kernel, pointers
        self.first_row = self.first_column = outer.f.constant(0)
        self.end_row, self.end_column = map(outer.f.constant, (kernel.rows.count, kernel.columns.count))

    def pointer(self, view: View) -> Pointer:
        return self._tensors[view.tensor].at(view.offset)
