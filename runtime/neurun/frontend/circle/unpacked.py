"""Keeps constants that grow when they are read, such as 4-bit weights, in a file rather than in memory."""

from __future__ import annotations

import numpy as np

from neurun.ir.tensor import Tensor
from neurun.plan.spool import Mapped, Spool

WORTH_SPOOLING = 64 << 10
_ALIGNMENT = 64


class Unpacked(Spool):
    """Like the copy of a model's file, its pages can be dropped once their weights are packed."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.offsets: dict[Tensor, int] = {}  # These have no data until `finish`.
        self.contents: Mapped | None = None

    def add(self, values: np.ndarray) -> int:
        self.write(bytes(-self.size % _ALIGNMENT))
        offset = self.size
        self.write(values)
        return offset

    def finish(self) -> None:
        if self.offsets:
            self.contents = self.mapped()
            for tensor, offset in self.offsets.items():
                tensor.data = np.ndarray(tensor.shape, tensor.dtype, self.contents.view(), offset)
