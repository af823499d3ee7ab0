"""Depth-first tiling: a chain of kernels runs a band of rows at a time, so that its tensors stay in cache.

Everything follows from which addresses each unit of rows touches, so any kernels can be chained. A
tensor that only the chain uses lives in a window of each thread's scratch memory. A thread that goes on to
the next band slides the window; one that starts in the middle first computes the rows that it lacks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from itertools import accumulate

import numpy as np

from neurun.backend.cpu.codegen.carry import CarryKernel
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.schedule.footprint import Footprint
from neurun.backend.cpu.schedule.tasks import KernelCall, ParallelStep, ThreadTask
from neurun.ir.tensor import Tensor

FEW_UNITS = 4  # In a band.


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
        """One kernel is cut evenly. Later ones do what they can, earlier ones what they must."""
        kernels = [each.kernel for each in self.chain]
        heaviest = max(kernels, key=lambda kernel: kernel.cycles)
        # One with few units could not follow the heaviest's cuts: threads would do many of them twice.
        coarse = [
            k for k in kernels if k.rows.count < FEW_UNITS * self.count and k.cycles > heaviest.cycles / 8
        ]
        even = min(coarse, key=lambda kernel: kernel.rows.count, default=heaviest)
        producers = {link[0] for link in self._links}
        paced: dict[int, np.ndarray] = {}
        for place, kernel in enumerate(kernels):
            if ready := [
                used.behind[1:].searchsorted(made.ahead[paced[producer]], "right")
                for producer, user, made, used in self._links
                if user == place and producer in paced
            ]:
                paced[place] = reduce(np.minimum, ready)
            elif kernel is even or place not in producers:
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

    @cached_property
    def scratch_bytes(self) -> int:
        return sum(max((end - start).tolist()) for start, end in self.windows.values())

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

    def largest_reads(self, threads: int) -> dict[Tensor, int]:
        """For each tensor that enters the chain, the most bytes that a thread reads of it."""
        each, written = self.count // threads, {tensor for part in self.chain for tensor in part.writes}
        reads: dict[Tensor, int] = {}
        for part, redo, done in zip(self.chain, self.redo, self.done, strict=True):
            for tensor in [tensor for tensor in part.reads if tensor not in written]:
                first, end, (ahead, behind) = redo[:-1:each], done[each::each], part.reads[tensor]
                if part.is_local(tensor):
                    size = max((behind[end] - ahead[first]).tolist()) * tensor.dtype.itemsize
                else:
                    size = tensor.nbytes * max((end - first).tolist()) // part.kernel.rows.count
                reads[tensor] = max(reads.get(tensor, 0), size)
        return reads

    @cached_property
    def _homes(self) -> dict[Tensor, int]:
        """Where each window lies in scratch memory."""
        sizes = (int((end - start).max()) for start, end in self.windows.values())
        return dict(zip(self.windows, accumulate(sizes, initial=0), strict=False))

    def calls(self, starts: list[np.ndarray], band: int, until: int) -> list[KernelCall]:
        """Those that take each kernel from its start in this band to where the band `until` begins."""
        scratch = {t: self._homes[t] - int(start[band]) for t, (start, _) in self.windows.items()}
        return [
            KernelCall(
                part.kernel, (int(first[band]), int(done[until])), (0, part.kernel.columns.count), scratch
            )
            for part, first, done in zip(self.chain, starts, self.done, strict=True)
            if first[band] < done[until]
        ]

    def _slides(self, carry: CarryKernel, band: int) -> Iterator[KernelCall]:
        """Moves what the next band still needs to the start of each window."""
        for tensor, (start, end) in self.windows.items():
            if band + 1 < self.count and start[band] < start[band + 1] < end[band]:
                shift, lines = (
                    int(start[band + 1] - start[band]),
                    int(end[band] - start[band + 1]) // CACHE_LINE,
                )
                home = self._homes[tensor]
                yield KernelCall(
                    carry, (0, lines), (0, 1), {carry.destination: home, carry.source: home + shift}
                )

    def step(self, threads: int) -> ParallelStep:
        kernels = [part.kernel for part in self.chain]
        carry, tasks, each = CarryKernel(kernels[0].target), [], max(1, self.count // threads)
        for band in range(self.count):
            if band % each:
                preparing = self.calls(self.redo, band, band)
                tasks.append(ThreadTask(preparing + self.calls(self.done, band, band + 1), len(preparing)))
            else:  # A thread's share starts here, so nothing is carried over.
                tasks.append(ThreadTask(self.calls(self.redo, band, band + 1)))
            if (band + 1) % each:
                tasks[-1].calls.extend(self._slides(carry, band))
        if any(call.kernel is carry for task in tasks for call in task.calls):
            kernels.append(carry)
        return ParallelStep(
            kernels, tasks, self.scratch_bytes, self.private | {carry.source, carry.destination}
        )
