"""Depth-first tiling: a chain of kernels runs a band of rows at a time, so that its tensors stay in cache.

Everything follows from which addresses each unit of rows touches, so any kernels can be chained. A
tensor that only the chain uses lives in a window of each thread's scratch memory. A thread that goes on to
the next band slides the window; one that starts in the middle first computes the rows that it lacks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from neurun.backend.cpu.codegen.carry import CarryKernel
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.schedule.footprint import Footprint
from neurun.backend.cpu.schedule.tasks import KernelCall, ParallelStep, ThreadTask
from neurun.ir.tensor import Tensor


class DepthFirstTiling:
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
        self.redo = self._restarts()
        written = dict.fromkeys(tensor for each in chain for tensor in each.writes)
        self.windows = {tensor: self._window(tensor) for tensor in written if tensor in private}

    def _divide(self) -> list[np.ndarray]:
        """The heaviest kernel is cut evenly. Later ones do what they can, earlier ones what they must."""
        kernels = [each.kernel for each in self.chain]
        heaviest = max(kernels, key=lambda kernel: kernel.cycles)
        paced: dict[int, np.ndarray] = {}
        for place, kernel in enumerate(kernels):
            if ready := [
                used.behind[1:].searchsorted(made.ahead[paced[producer]], "right")
                for producer, user, made, used in self._links
                if user == place and producer in paced
            ]:
                paced[place] = reduce(np.minimum, ready)
            elif kernel is heaviest or all(producer != place for producer, *_ in self._links):
                paced[place] = np.array(kernel.rows.cuts(self.count))
        done = [paced.get(place, np.zeros(self.count + 1, int)) for place in range(len(kernels))]
        for counts, kernel in zip(done, kernels, strict=True):
            counts[0], counts[-1] = 0, kernel.rows.count
        for producer, user, made, used in self._links[::-1]:
            needed = made.ahead[:-1].searchsorted(used.behind[done[user]])
            done[producer] = np.maximum(done[producer], needed)
        return done

    def _restarts(self) -> list[np.ndarray]:
        """A producer goes back to the first unit whose result its users have yet to read."""
        redo = list(self.done)
        for producer, user, made, used in self._links[::-1]:
            first = made.behind[1:].searchsorted(used.ahead[redo[user]], "right")
            redo[producer] = np.minimum(redo[producer], first)
        return redo

    def _window(self, tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """In bytes, for each band: where the window starts, and how far the tensor has been touched."""
        uses = [
            (place, side[tensor])
            for place, each in enumerate(self.chain)
            for side in each[1:]
            if tensor in side
        ]
        start = reduce(np.minimum, [frontier.ahead[self.redo[place][:-1]] for place, frontier in uses])
        end = reduce(np.maximum, [frontier.behind[self.done[place][1:]] for place, frontier in uses])
        start, end = np.minimum(np.maximum([start, end], 0), tensor.size) * tensor.dtype.itemsize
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
        shares = np.minimum(1, units / weights / [[part.kernel.occupancy] for part in self.chain])
        cycles = shares * [[part.kernel.cycles] for part in self.chain]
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

    def _slides(self, carry: CarryKernel, band: int, homes: dict[Tensor, int]) -> Iterator[KernelCall]:
        """Moves what the next band still needs to the start of each window."""
        for tensor, (start, end) in self.windows.items():
            if band + 1 < self.count and start[band] < start[band + 1] < end[band]:
                shift, lines = (
                    int(start[band + 1] - start[band]),
                    int(end[band] - start[band + 1]) // CACHE_LINE,
                )
                places = {carry.destination: homes[tensor], carry.source: homes[tensor] + shift}
                yield KernelCall(carry, (0, lines), (0, 1), places)

    def step(self) -> ParallelStep:
        kernels = [each.kernel for each in self.chain]
        sizes = [int((end - start).max()) for start, end in self.windows.values()]
        homes = dict(zip(self.windows, accumulate(sizes, initial=0), strict=False))
        carry, tasks = CarryKernel(kernels[0].target), []
        for band in range(self.count):
            scratch = {t: homes[t] - int(start[band]) for t, (start, _) in self.windows.items()}
            preparing = self._calls(self.redo, band, band, scratch)
            calls = [*self._calls(self.done, band, band + 1, scratch), *self._slides(carry, band, homes)]
            tasks.append(ThreadTask(preparing + calls, len(preparing)))
        if any(call.kernel is carry for task in tasks for call in task.calls):
            kernels.append(carry)
        return ParallelStep(kernels, tasks, sum(sizes), self.private | {carry.source, carry.destination})
