"""Reductions and row normalisations: which way vectors run, and how many rows go at once."""

from __future__ import annotations

from neurun.backend.cpu.codegen.evaluation import MAX_SHUFFLED_STRIDE, VectorPoint
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid, join_axes, regrouped, store_views
from neurun.backend.cpu.codegen.row_passes import CHAINS, RowPasses
from neurun.backend.cpu.primitives import ScaledRows, TileCheck
from neurun.backend.cpu.target import Target
from neurun.ir.primitives import Reduction

SHORT_ROW = 7
MAX_SHUFFLED_VIEWS = 12  # With more, the shuffles take too long to compile.
MAX_INTERLEAVED_ROW = 512  # Longer rows hide the wait for their sums by themselves.
ENOUGH_ROWS = 16


def in_row_order(primitive: Reduction) -> Reduction:
    """Orders the axes as kept, then reduced; but a kept one goes last if memory runs along it."""
    views = store_views(primitive)
    widest = max(views[::-1], key=lambda view: view.distinct)
    order = sorted(range(len(primitive.shape)), key=lambda axis: -abs(widest.strides[axis]))
    kept = join_axes(views, [axis for axis in order if axis not in primitive.axes])
    reduced = join_axes(views, [axis for axis in order if axis in primitive.axes]) or [[]]
    run, step = regrouped(widest, reduced).axes[-1]
    across = abs(widest.strides[kept[-1][-1]]) if kept else 0
    is_short = across <= MAX_SHUFFLED_STRIDE and run <= SHORT_ROW and len(views) <= MAX_SHUFFLED_VIEWS
    by_columns = bool(across) and (across < abs(step) or is_short)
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
        shape, first = self.primitive.shape, self.primitive.axes[0]
        passes = RowPasses(self)
        self.name = getattr(primitive, "label", "normalize" if passes.element_stores else "reduce")
        # Rows that are scaled for a batch of products count as columns there, and so here.
        constants = [view for view in self.primitive.reads() if view.tensor.data is not None]
        batch = [
            axis for axis in range(first) if isinstance(primitive, ScaledRows) and constants[0].strides[axis]
        ]
        steps = {axis: 1 for axis in range(first) if axis not in batch}
        # The axis on which a unit holds several heads, and the distance between them.
        self._axis, self._spacing = (
            (len(shape) - 1, target.lanes) if passes.by_columns else (max(steps, default=None), 1)
        )
        if passes.by_columns:
            steps[len(shape) - 1] = target.lanes * (1 if isinstance(primitive, TileCheck) else CHAINS)
        elif (
            self._axis is not None
            and not isinstance(primitive, TileCheck)
            and passes.row_length <= MAX_INTERLEAVED_ROW
            and shape[self._axis] >= ENOUGH_ROWS
        ):
            steps[self._axis] = 4 if target.registers >= 32 and shape[self._axis] % 4 == 0 else 2
        self.rows, self.columns = WorkGrid(shape, steps), WorkGrid(shape, dict.fromkeys(batch, 1))
        self.cycles += self.rows.count * self.columns.count * passes.count * target.overheads.reduced_row

    def emit(self, frame: Frame) -> None:
        passes, axis, spacing = RowPasses(self), self._axis, self._spacing
        for unit in frame.row_units():
            for column in frame.column_units():
                origin = [
                    a + b for a, b in zip(self.rows.origin(unit), self.columns.origin(column), strict=True)
                ]
                for size in [1] if axis is None else self.rows.sizes(frame.f, axis, origin[axis]):
                    shifts = {
                        start: [start * (each == axis) for each in range(len(origin))]
                        for start in range(0, size, spacing)
                    }
                    passes.emit(
                        frame,
                        [
                            VectorPoint(frame, origin, shift, min(spacing, size - start))
                            for start, shift in shifts.items()
                        ],
                    )
