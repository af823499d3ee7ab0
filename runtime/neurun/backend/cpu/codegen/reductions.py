"""Reductions and row normalisations: which way vectors run, and how many rows go at once."""

from __future__ import annotations

from collections.abc import Iterator
from operator import add

from neurun.backend.cpu.codegen.evaluation import MAX_SHUFFLED_STRIDE, VectorPoint
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid, power_of_two, store_views
from neurun.backend.cpu.codegen.row_groups import ParallelRows, RowLoop
from neurun.backend.cpu.codegen.row_passes import CHAINS, RowPasses
from neurun.backend.cpu.llvm.values import Index, Value
from neurun.backend.cpu.target import Target
from neurun.ir.primitives import Reduction
from neurun.ir.tensor import F32
from neurun.ir.view import join_axes, regrouped

SHORT_ROW = 7
MAX_SHUFFLED_VIEWS = 12  # With more, the shuffles take too long to compile.
MAX_INTERLEAVED_ROW = 512  # Longer rows hide the wait for their sums by themselves.
MAX_LOOPED_COPY = 48  # A GEMM's shorter rows spend more time on their totals than on their elements.
ENOUGH_ROWS = 16


def in_row_order(primitive: Reduction) -> Reduction:
    """Orders the axes as kept, then reduced; but a kept one goes last if memory runs along it."""
    views = store_views(primitive)
    widest = max(views[::-1], key=lambda view: view.distinct)
    order = sorted(range(len(primitive.shape)), key=lambda axis: -abs(widest.strides[axis]))
    kept = join_axes(views, [axis for axis in order if axis not in primitive.axes])
    reduced = join_axes(views, [axis for axis in order if axis in primitive.axes]) or [[]]
    length, stride = regrouped(widest, reduced).axes[-1]
    across = abs(widest.strides[kept[-1][-1]]) if kept else 0
    is_short = across <= MAX_SHUFFLED_STRIDE and length <= SHORT_ROW and len(views) <= MAX_SHUFFLED_VIEWS
    by_columns = bool(across) and (across < abs(stride) or is_short)
    groups = [*kept[:-1], *reduced, kept[-1]] if by_columns else [*kept, *reduced]
    first = len(kept) - by_columns
    return primitive.reindexed(
        lambda view: regrouped(view, groups), axes=tuple(range(first, first + len(reduced)))
    )


class ReductionKernel(CpuKernel[Reduction]):
    """Vectors run either along the row, or across several rows ("by columns")."""

    columns_read_apart = True

    def __init__(self, primitive: Reduction, target: Target) -> None:
        super().__init__(in_row_order(primitive), target)
        shape, passes, interleaves = self.primitive.shape, RowPasses(self), self.traits.interleaves_rows
        self.name = self.traits.label or ("normalize" if passes.element_stores else "reduce")
        batch = self._gemm_batch_axes() if self.traits.feeds_gemm else []
        box = {axis: 1 for axis in range(self.primitive.axes[0]) if axis not in batch}
        # The axis on which a unit holds several heads, and the distance between them.
        self._axis, self._spacing = max(box, default=None), 1
        self._loops = False
        if passes.by_columns:
            reads_bytes = all(view.dtype.itemsize == 1 for view in self.primitive.reads())
            registers = CHAINS if target.is_aarch64 and reads_bytes else 1  # It widens whole registers best.
            self._axis, self._spacing = len(shape) - 1, target.lanes * registers
            box[self._axis] = target.lanes * (CHAINS if interleaves else registers)
        elif interleaves and self._axis is not None and shape[self._axis] >= ENOUGH_ROWS:
            # A GEMM's rows share more constants, which rows side by side load once.
            shares = self.traits.feeds_gemm and MAX_LOOPED_COPY < passes.row_length <= MAX_INTERLEAVED_ROW
            self._loops = target.is_x86 and not shares
            if self._loops:
                fitting = target.caches.l1_bytes // (F32.itemsize * passes.row_length)
                box[self._axis] = max(1, min(power_of_two(fitting + 1) // 2, ENOUGH_ROWS))
            elif passes.row_length <= MAX_INTERLEAVED_ROW:
                box[self._axis] = 4 if target.registers >= 32 and shape[self._axis] % 4 == 0 else 2
        self.rows, self.columns = WorkGrid(shape, box), WorkGrid(shape, dict.fromkeys(batch, 1))
        self.cycles += self.rows.count * self.columns.count * passes.count * target.overheads.reduced_row

    def _gemm_batch_axes(self) -> list[int]:
        """Those that choose among the scales. They count as columns in the GEMM, and so here."""
        scales = next(view for view in self.primitive.reads() if view.tensor.data is not None)
        return [axis for axis in range(self.primitive.axes[0]) if scales.strides[axis]]

    def emit(self, frame: Frame) -> None:
        passes = RowPasses(self)
        for unit in frame.row_units():
            for column in frame.column_units():
                origin = list(map(add, self.rows.origin(unit), self.columns.origin(column)))
                for rows in self._groups(frame, origin, passes.by_columns):
                    passes.emit(frame, rows)

    def _groups(self, frame: Frame, origin: list[Index], by_columns: bool) -> Iterator[ParallelRows]:
        axis = self._axis

        def head(start: Index, active: int = 1) -> VectorPoint:
            return VectorPoint(frame, origin, [start if n == axis else 0 for n in range(len(origin))], active)

        if axis is None:
            yield ParallelRows([head(0)])
        elif self._loops:
            left, most = self.primitive.shape[axis] - origin[axis], self.rows.box[axis]
            is_ragged = self.primitive.shape[axis] % most
            yield RowLoop(
                head, frame, left.minimum(most) if is_ragged and isinstance(left, Value) else most, most
            )
        else:
            for size in self.rows.sizes(frame.f, axis, origin[axis]):
                starts = range(0, size, self._spacing)
                yield ParallelRows(
                    [head(start, min(self._spacing, size - start)) for start in starts], by_columns
                )
