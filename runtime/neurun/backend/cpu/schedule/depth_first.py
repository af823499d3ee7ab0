"""Runs a chain of kernels a band of rows at a time, so that what passes between them stays in cache.

Everything follows from which addresses each unit of rows touches, so any kernels can be chained. A
tensor that only the chain uses lives in a window of each thread's scratch memory. A thread that goes on to
the next band slides the window; one that starts in the middle first computes the rows that it lacks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.carry import CarryKernel
from neurun.backend.cpu.codegen.kernel import AccessRange, CpuKernel
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.schedule.tasks import KernelCall, ParallelStep, ThreadTask
from neurun.ir.tensor import Tensor

FAR = 1 << 60


class Progress(NamedTuple):
    """For a tensor and each count of units done, from none to all: addresses that bound the accesses."""

    ahead: np.ndarray  # The lowest that is still to be touched.
    behind: np.ndarray  # One past the highest that has been touched.


class Footprint(NamedTuple):
    kernel: CpuKernel
    reads: dict[Tensor, Progress]
    writes: dict[Tensor, Progress]

    @staticmethod
    def of(kernel: CpuKernel) -> Footprint:
        return Footprint(kernel, *map(_by_tensor, kernel.access_ranges()))


def _by_tensor(access_ranges: Sequence[AccessRange]) -> dict[Tensor, Progress]:
    result = {}
    for tensor in dict.fromkeys(access.tensor for access in access_ranges):
        low = np.min([access.low for access in access_ranges if access.tensor is tensor], 0)
        high = np.max([access.high for access in access_ranges if access.tensor is tensor], 0)
        ahead, behind = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)
        result[tensor] = Progress(np.append(ahead, FAR), np.append(-FAR, behind))
    return result


class Bands:
    """`done[k][b]` units of kernel k precede band b. To start there, redo them from `redo[k][b]`."""

    def __init__(self, chain: Sequence[Footprint], private: set[Tensor], count: int) -> None:
        self.chain, self.private, self.count = chain, private, count
        self._links = [
            (producer, user, made, chain[user].reads[tensor])
            for producer in range(len(chain))
            for tensor, made in chain[producer].writes.items()
            for user in range(producer + 1, len(chain))
            if tensor in chain[user].reads
        ]
        self.done = self._divide()
        self.redo = [done.copy() for done in self.done]
        for producer, user, made, used in self._links[::-1]:
            idle = self.redo[user] == self.chain[user].kernel.rows.count
            first = np.searchsorted(made.behind[1:], used.ahead[self.redo[user]], "right")
            self.redo[producer] = np.where(idle, self.redo[producer], np.minimum(self.redo[producer], first))
        self.windows = {tensor: self._window(tensor) for tensor in self._private_in_order()}

    def _private_in_order(self) -> list[Tensor]:
        return list(
            dict.fromkeys(tensor for each in self.chain for tensor in each.writes if tensor in self.private)
        )

    def _divide(self) -> list[np.ndarray]:
        """The heaviest kernel is cut evenly. Later ones do what they can, earlier ones what they must."""
        units = [each.kernel.rows.count for each in self.chain]
        lead = max(range(len(units)), key=lambda place: self.chain[place].kernel.cycles)
        done = [np.zeros(self.count + 1, int) for _ in units]
        paced = set()
        for place in range(len(units)):
            feeding = [link for link in self._links if link[1] == place and link[0] in paced]
            if feeding:
                ready = [
                    np.searchsorted(used.behind[1:], made.ahead[done[producer]], "right")
                    for producer, _, made, used in feeding
                ]
                done[place] = np.min(ready, 0)
            elif place == lead or all(link[0] != place for link in self._links):
                done[place] = np.array(self.chain[place].kernel.rows.cuts(self.count))
            else:
                continue
            paced.add(place)
        for counts, total in zip(done, units, strict=True):
            counts[0], counts[-1] = 0, total
        for producer, user, made, used in self._links[::-1]:
            done[producer] = np.maximum(
                done[producer], np.searchsorted(made.ahead[:-1], used.behind[done[user]])
            )
        return done

    def _window(self, tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """In bytes, for each band: where the window starts, and how far the tensor has been touched."""
        uses = [
            (place, side[tensor])
            for place, each in enumerate(self.chain)
            for side in each[1:]
            if tensor in side
        ]
        start = np.min([progress.ahead[self.redo[place][:-1]] for place, progress in uses], 0)
        end = np.max([progress.behind[self.done[place][1:]] for place, progress in uses], 0)
        start, end = (np.clip(each, 0, tensor.size) * tensor.dtype.itemsize for each in (start, end))
        return start - start % CACHE_LINE, end + -end % CACHE_LINE

    @property
    def scratch_bytes(self) -> int:
        return sum(int((end - start).max()) for start, end in self.windows.values())

    @property
    def carried_bytes(self) -> int:
        return sum(int(np.maximum(end[:-1] - start[1:], 0).sum()) for start, end in self.windows.values())

    def slowest_share(self, threads: int) -> list[float]:
        """Each kernel's cycles on the thread that has the most to do, if each takes a run of bands."""
        each = self.count // threads
        weights = np.array([[part.kernel.rows.weight] for part in self.chain])
        units = np.minimum(self.done, weights)[:, each::each] - np.minimum(self.redo, weights)[:, :-1:each]
        cycles = units / weights * [[part.kernel.cycles] for part in self.chain]
        return cycles[:, cycles.sum(0).argmax()].tolist()

    def _calls(
        self, starts: list[np.ndarray], band: int, until: int, scratch: dict[Tensor, int]
    ) -> list[KernelCall]:
        return [
            KernelCall(
                part.kernel, (int(first[band]), int(done[until])), (0, part.kernel.columns.count), scratch
            )
            for part, first, done in zip(self.chain, starts, self.done, strict=True)
            if first[band] < done[until]
        ]

    def step(self) -> ParallelStep:
        kernels = [each.kernel for each in self.chain]
        sizes = [int((end - start).max()) for start, end in self.windows.values()]
        homes = dict(zip(self.windows, np.cumsum([0, *sizes]).tolist(), strict=False))
        carry, tasks = CarryKernel(kernels[0].target), []
        for band in range(self.count):
            scratch = {
                tensor: homes[tensor] - int(start[band]) for tensor, (start, _) in self.windows.items()
            }
            preparing, calls = (
                self._calls(self.redo, band, band, scratch),
                self._calls(self.done, band, band + 1, scratch),
            )
            for tensor, (start, end) in self.windows.items() if band + 1 < self.count else ():
                if start[band] < start[band + 1] < end[band]:
                    places = {
                        carry.destination: homes[tensor],
                        carry.source: scratch[tensor] + int(start[band + 1]),
                    }
                    calls.append(
                        KernelCall(carry, (0, int(end[band] - start[band + 1]) // CACHE_LINE), (0, 1), places)
                    )
            tasks.append(ThreadTask(preparing + calls, len(preparing)))
        carries = any(call.kernel is carry for task in tasks for call in task.calls)
        return ParallelStep(
            kernels + [carry] * carries, tasks, sum(sizes), self.private | {carry.source, carry.destination}
        )
