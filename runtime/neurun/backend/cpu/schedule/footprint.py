"""Which addresses a kernel has touched, and has yet to touch, as it goes through its units of rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.kernel import AccessRange, CpuKernel
from neurun.ir.tensor import Tensor

FAR = 1 << 60


class Frontier(NamedTuple):
    """For a tensor and each count of units done, from none to all: addresses that bound the accesses."""

    ahead: np.ndarray  # The lowest that is still to be touched.
    behind: np.ndarray  # One past the highest that has been touched.


class Footprint(NamedTuple):
    kernel: CpuKernel
    reads: dict[Tensor, Frontier]
    writes: dict[Tensor, Frontier]

    @staticmethod
    def of(kernel: CpuKernel) -> Footprint:
        return Footprint(kernel, *map(_by_tensor, kernel.access_ranges()))

    def halo_bytes(self) -> int:
        """What the two halves of its rows both read, of the tensors that it goes through in order."""
        middle = self.kernel.rows.count // 2
        return sum(
            max(0, int(behind[middle] - ahead[middle])) * tensor.dtype.itemsize
            for tensor, (ahead, behind) in self.reads.items()
            if self.is_local(tensor)
        )

    def is_local(self, tensor: Tensor) -> bool:
        """Whether its first and last units of rows keep to their own ends of this source."""
        ahead, behind = self.reads[tensor]
        return bool(behind[1] <= ahead[-2])

    def form(self) -> Hashable:
        """All that the price of a depth-first tiling depends on, except which tensors these are."""
        kernel = self.kernel
        accesses = (
            tuple((t.size, t.dtype, ahead.tobytes(), behind.tobytes()) for t, (ahead, behind) in side.items())
            for side in (self.reads, self.writes)
        )
        return (
            kernel.cycles,
            kernel.shared_bytes,
            kernel.occupancy,
            kernel.rows.weight,
            kernel.columns.weight,
            *accesses,
        )


def _by_tensor(access_ranges: Sequence[AccessRange]) -> dict[Tensor, Frontier]:
    result = {}
    for tensor in dict.fromkeys(access.tensor for access in access_ranges):
        low = reduce(np.minimum, [access.low for access in access_ranges if access.tensor is tensor])
        high = reduce(np.maximum, [access.high for access in access_ranges if access.tensor is tensor])
        ahead, behind = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)
        result[tensor] = Frontier(np.concatenate([ahead, [FAR]]), np.concatenate([[-FAR], behind]))
    return result
