"""One K iteration of a product, as every device can do it.

A team of work-items multiplies a block of rows by a block of columns. Each work-item brings, for each of
its rows and columns, one quad of neighbours along K, straight from global memory.
"""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import numpy as np

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.kernel import QUAD, KernelBuilder
from neurun.ir.primitives import Contraction
from neurun.ir.tensor import F32


class Quad(NamedTuple):
    values: list[str]  # In the accumulator's type.
    packed: str = ""  # The same as they were stored, in the kernel's `vector_type`.
    dtype: np.dtype = F32  # Of `packed`.


Results = dict[tuple[int, int], list[str]]
"""A work-item's neighbouring sums, by its row and its block of columns."""


class Engine:
    """Portable: a team is one work-item, with a block of sums in its registers."""

    name: ClassVar[str] = "scalar"
    team: ClassVar[int] = 1
    side: ClassVar[int] = 1  # Rows, and columns, that a team covers with one quad for each work-item.
    depth: ClassVar[int] = QUAD  # Of the neighbours along K that a work-item loads at once.
    k: ClassVar[int] = QUAD  # Of one iteration.
    blocks: ClassVar[tuple[tuple[int, int], ...]] = ((1, 1), (1, 4), (2, 2), (2, 4), (4, 1), (4, 4))
    unrolls: ClassVar[tuple[int, ...]] = (1, 2)
    most_quads: ClassVar[int] = 10  # In one round. Mali has 64 registers for each work-item.
    loads_ahead: ClassVar[bool] = False  # Spends as many registers again to hide the wait for memory.
    abreast: ClassVar[int] = 1  # Neighbouring columns whose sums one work-item holds.
    gives_up: ClassVar[bool] = False  # A sum that is not finite must be formed again, term by term.

    def __init__(
        self, kernel: KernelBuilder, contraction: Contraction, rows: int, columns: int, ordinary_weights: bool
    ) -> None:
        self.kernel, self.contraction, self.dtype = kernel, contraction, contraction.dtype
        self.rows, self.columns, self.ordinary_weights = rows, columns, ordinary_weights
        self.sums = self._zeros(rows, columns)
        self._begin()

    def _begin(self) -> None:
        """Declares what else is carried from one iteration to the next."""

    def _zeros(self, rows: int, columns: int) -> dict[tuple[int, int], str]:
        ctype = self.kernel.ctype(self.dtype)
        return {(row, column): self.kernel.declare(ctype, "0") for row, column in np.ndindex(rows, columns)}

    def multiply(self, rows: list[Quad], columns: list[Quad]) -> None:
        for lane in range(QUAD):
            for (row, column), total in self.sums.items():
                left, right = rows[row].values[lane], columns[column].values[lane]
                updated = scalars.multiply_add(self.dtype, left, right, total, self.kernel.target)
                self.kernel.emit(f"{total} = {updated};")

    def results(self) -> Results:
        return {place: [total] for place, total in self.sums.items()}
