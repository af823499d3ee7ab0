"""Chooses which chains of kernels to tile depth first, by a model of caches and of threads."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.codegen.loops import power_of_two
from neurun.backend.cpu.runtime.records import MAX_TASKS
from neurun.backend.cpu.schedule.depth_first import DepthFirstTiling
from neurun.backend.cpu.schedule.division import divide, grid_shapes, reading_cycles
from neurun.backend.cpu.schedule.footprint import Footprint
from neurun.backend.cpu.schedule.slices import SlicedTiling, can_slice
from neurun.backend.cpu.schedule.tasks import Machine, ParallelStep, ThreadGrid, single_step, with_fills
from neurun.compiling import checkpoint
from neurun.ir.tensor import Tensor
from neurun.ir.view import ceil_div

MAX_CHAIN = 32
THREADS_WORTH = 0.9  # The share of the time alone that they must get below.
LEAST_WORK = 0.7  # For each thread in an average step, as a share of what the barrier takes.
PATIENCE = 2  # Longer chains are not tried after this many in a row were no better.


class ChainChoice(NamedTuple):
    cycles: float  # From this kernel to the end of the segment.
    end: int
    bands: int = 0  # If the kernels are tiled depth first.
    slices: int = 1  # Of the channels, in each band.


class _ChainSearch:
    def __init__(
        self, kernels: Sequence[CpuKernel], external: set[Tensor], changing: set[Tensor], machine: Machine
    ) -> None:
        self.kernels, self.external, self.changing, self.machine = kernels, external, changing, machine
        self.target = machine.target
        self.footprint = footprint = cache(lambda place: Footprint.of(kernels[place]))
        self.form = cache(lambda place: footprint(place).form())  # Through `self`, it would make a circle.
        self._prices: dict[Hashable, list[tuple[float, int, int]]] = {}
        self.read = [
            {view.tensor for view in k.primitive.reads() if view.tensor.data is None} for k in kernels
        ]
        self.first: dict[Tensor, int] = {}
        self.last: dict[Tensor, int] = {}
        for place, kernel in enumerate(kernels):
            for tensor, _ in kernel.arguments:
                self.first.setdefault(tensor, place)
                self.last[tensor] = place
        # For the kernels before each: the time that no tiling in bands can beat.
        self._least = [
            0,
            *accumulate(machine.overlapped(k.cycles / machine.threads, k.shared_bytes) for k in kernels),
        ]
        self.grids = [self._grid(place) for place in range(len(kernels))]
        for place, kernel in enumerate(kernels):
            if kernel.traits.feeds_gemm and kernel.columns.count >= self.grids[place + 1].across > 1:
                self.grids[place] = self.grids[place + 1]._replace(cycles=self.grids[place].cycles)

    def _grid(self, place: int) -> ThreadGrid:
        kernel, machine = self.kernels[place], self.machine
        if self.is_padding(kernel):
            return ThreadGrid(kernel.cycles / machine.threads, 1, 1)
        if machine.threads == 1:
            return ThreadGrid(machine.overlapped(kernel.cycles, kernel.shared_bytes), 1, 1)
        return divide(self.footprint(place), machine)

    def is_padding(self, kernel: CpuKernel) -> bool:
        return kernel.is_fill and not kernel.written & self.changing

    def is_boundary(self, place: int) -> bool:
        """Whether a chain may start or end before this kernel: at a new operator, or at a GEMM's rows."""
        if place in (0, len(self.kernels)):
            return True
        previous, kernel = self.kernels[place - 1 : place + 1]
        return previous.primitive.operators != kernel.primitive.operators or kernel.traits.feeds_gemm

    def is_apart(self, place: int, made: set[Tensor]) -> bool:
        """Whether a kernel has nothing to do with a chain that has made these tensors."""
        return self.is_boundary(place) and not (self.read[place] | self.kernels[place].written) & made

    def is_sliceable(self, start: int) -> bool:
        """Whether threads could take this kernel and the next in slices of channels."""
        pair = self.kernels[start : start + 2]
        return (
            self.machine.threads > 1
            and len(pair) == 2
            and can_slice(*pair)
            and self._written(start, start + 2)[1] == pair[0].written
            and not any(kernel.written & self.changing for kernel in pair)
        )

    def ends(self, start: int) -> Iterator[int]:
        """Where a chain from here could end: each kernel must read a result of the chain, or pad one."""
        if not self.is_boundary(start):
            yield from [start + 2] if self.is_sliceable(start) else ()
            return
        made: set[Tensor] = set()
        for place, kernel in enumerate(self.kernels[start : start + MAX_CHAIN], start):
            read = self.read[place]
            if kernel.written & self.changing or (made and read and self.is_apart(place, made)):
                return
            if read & made and self.is_boundary(place + 1):
                yield place + 1
            small = max(tensor.nbytes for tensor in kernel.written) < self.target.caches.resident_bytes
            small &= not kernel.traits.is_summary
            if (kernel.rows.count < 2 and read) or (small and self.machine.threads == 1):
                return
            made |= kernel.written

    def _written(self, start: int, end: int) -> tuple[set[Tensor], set[Tensor]]:
        """All that these kernels write, and the part that no other kernel uses."""
        written = {tensor for kernel in self.kernels[start:end] for tensor in kernel.written}
        return written, {t for t in written - self.external if start <= self.first[t] and self.last[t] < end}

    def tiling(self, start: int, end: int, bands: int, slices: int) -> DepthFirstTiling:
        chain = [self.footprint(place) for place in range(start, end)]
        if slices > 1:
            return SlicedTiling(chain, bands, slices)
        return DepthFirstTiling(chain, self._written(start, end)[1], bands)

    def tilings(self, start: int, end: int, limit: float) -> Iterator[tuple[float, int, int]]:
        """The times of ways to tile these kernels, with their bands and slices; none if all pass the limit.

        A block that repeats is priced once.
        """
        kernels, machine, threads = self.kernels[start:end], self.machine, self.machine.threads
        private = self._written(start, end)[1]
        spared = self._spill_cycles(private)
        sliced = end == start + 2 and self.is_sliceable(start)
        least = sum(k.cycles for k in kernels) / threads if sliced else self._least[end] - self._least[start]
        if least - spared + machine.barrier_cycles * (threads > 1) >= limit:
            return
        numbers: dict[Tensor, int] = {}
        wiring = tuple(
            (numbers.setdefault(tensor, len(numbers)), tensor in private)
            for _, reads, writes in map(self.footprint, range(start, end))
            for tensor in [*reads, *writes]
        )
        form = wiring, *map(self.form, range(start, end)), sliced
        if form not in self._prices:
            self._prices[form] = list(self._priced(start, end, private, sliced))
        for cycles, bands, slices in self._prices[form]:
            yield cycles - spared, bands, slices

    def _priced(
        self, start: int, end: int, private: set[Tensor], sliced: bool
    ) -> Iterator[tuple[float, int, int]]:
        kernels, machine = self.kernels[start:end], self.machine
        for bands in self._band_counts(kernels, private):
            tiling = self.tiling(start, end, bands, 1)
            yield self._tiled_cycles(tiling) + self._sharing_cycles(tiling), tiling.count, 1
            if tiling.scratch_bytes <= self.target.caches.l2_chain_bytes:
                break  # More bands would only add calls.
        grids = (
            grid_shapes(kernels[1].rows.count, kernels[0].columns.count, machine.threads) if sliced else ()
        )
        for bands, slices in grids:
            if slices > 1:
                cut = SlicedTiling([self.footprint(start), self.footprint(start + 1)], bands, slices)
                yield cut.cycles(machine) + self._sharing_cycles(cut), bands, slices

    def _sharing_cycles(self, tiling: DepthFirstTiling) -> float:
        """For the tensors that enter a chain to reach the threads that read them, and for its barrier."""
        machine = self.machine
        if machine.threads == 1:
            return 0
        reads = tiling.largest_reads(min(tiling.count, machine.threads))
        return machine.barrier_cycles + sum(reading_cycles(machine, t.nbytes, n) for t, n in reads.items())

    def _spill_cycles(self, private: set[Tensor]) -> float:
        """What these tensors would cost outside a chain."""
        room, threads = self.target.caches.l2_chain_bytes, self.machine.threads
        spilled = sum(t.nbytes * min(1.0, t.nbytes / threads / room) for t in private) / threads
        return spilled * self.target.transfers.spill_cycles_per_byte

    def _band_counts(self, kernels: Sequence[CpuKernel], private: set[Tensor]) -> list[int]:
        """Those worth pricing: enough for the windows to fit the cache, and two smaller ones."""
        target, units = self.target, min(max(kernels, key=lambda kernel: kernel.cycles).rows.count, MAX_TASKS)
        threads = min(self.machine.threads, max(k.rows.count * k.columns.count for k in kernels))
        least = ceil_div(int(sum(k.cycles for k in kernels)), 8 * target.threading.long_task_cycles * threads)
        wanted = ceil_div(sum(t.nbytes for t in private), target.caches.l2_window_bytes * threads)
        most = units // threads
        each = {min(most, max(least, ceil_div(min(most, wanted), divisor))) for divisor in (1, 2, 5)}
        return [count * threads for count in sorted(each) if count * threads > 1]

    def _tiled_cycles(self, tiling: DepthFirstTiling) -> float:
        """The kernels' own time, then that of sliding windows, of calls, and of what leaves the cache."""
        target, transfers = self.target, self.target.transfers
        threads = min(tiling.count, self.machine.threads)
        weights, bands = [each.kernel.shared_bytes for each in tiling.chain], tiling.count // threads
        overflow = tiling.scratch_bytes - target.caches.l2_chain_bytes
        return (
            sum(map(self.machine.overlapped, tiling.slowest_share(threads), weights))
            + (tiling.carried_bytes / threads * transfers.copy_cycles_per_byte if bands > 1 else 0)
            + bands * len(weights) * target.overheads.call
            + (bands - 1) * sum(weights) * transfers.reread_cycles_per_byte[sum(weights) + overflow > 0]
            + bands * max(0, overflow) * transfers.spill_cycles_per_byte
        )

    def choose(self) -> list[ChainChoice]:
        best = [ChainChoice(0.0, len(self.kernels))] * (len(self.kernels) + 1)
        for start in reversed(range(len(self.kernels))):
            checkpoint()
            best[start] = ChainChoice(self.grids[start].cycles + best[start + 1].cycles, start + 1)
            losses = 0
            for end in self.ends(start):
                losses += 1
                for cycles, bands, slices in self.tilings(start, end, best[start].cycles - best[end].cycles):
                    if cycles + best[end].cycles < best[start].cycles:
                        best[start], losses = ChainChoice(cycles + best[end].cycles, end, bands, slices), 0
                if losses >= PATIENCE:
                    break
        return best

    def count_barriers(self, best: list[ChainChoice]) -> int:
        count = start = 0
        while start < len(self.kernels):
            count += bool(best[start].bands) or self.grids[start][1:] != (1, 1)
            start = best[start].end
        return count

    def steps(self, best: list[ChainChoice]) -> list[ParallelStep]:
        steps: list[ParallelStep] = []
        fills: list[CpuKernel] = []
        filled: set[Tensor] = set()
        start, threads = 0, self.machine.threads
        while start < len(self.kernels):
            _, end, bands, slices = best[start]
            tiling = self.tiling(start, end, bands, slices) if bands else None
            if not tiling and self.is_padding(self.kernels[start]):
                fills.append(self.kernels[start])
                filled |= self.kernels[start].written
            else:
                read = set().union(*self.read[start:end])
                if filled & read:
                    steps[-1:], fills, filled = _padded(steps[-1:], fills), [], set()
                steps.append(
                    tiling.step(threads) if tiling else single_step(self.kernels[start], self.grids[start])
                )
            start = end
        return steps[:-1] + _padded(steps[-1:], fills)


def _padded(latest: list[ParallelStep], fills: list[CpuKernel]) -> list[ParallelStep]:
    """Padding joins the step before its first reader, unless that step reads the same tensor."""
    read = {view.tensor for step in latest for kernel in step.kernels for view in kernel.primitive.reads()}
    if latest and not any(fill.written & read for fill in fills):
        return [with_fills(latest[0], fills)]
    return latest + [single_step(fill, ThreadGrid(0, 1, 1)) for fill in fills]


def _halved(machine: Machine) -> Machine:
    return machine._replace(threads=max(1, power_of_two(machine.threads) // 2))


def _worth_using(machine: Machine, alone: float, together: float, barriers: int) -> Machine:
    """With no more threads than pay. Tiny tasks cost more than their price: neighbours fight over lines."""
    if together + 2 * machine.barrier_cycles > alone * THREADS_WORTH:  # To start and to end.
        return _halved(machine) if barriers or machine.threads <= 2 else machine._replace(threads=2)
    while machine.threads > 2 and alone < barriers * machine.threads * machine.barrier_cycles * LEAST_WORK:
        machine = _halved(machine)
    return machine


def schedule(
    kernels: Sequence[CpuKernel], external: set[Tensor], changing: set[Tensor], machine: Machine
) -> tuple[list[ParallelStep], int]:
    """The steps, and how many threads are worth using.

    `changing` tensors have elements that are written twice, so the order of their accesses must stay.
    """
    planner = _ChainSearch(kernels, external, changing, machine)
    best = planner.choose()
    alone = sum(machine.overlapped(kernel.cycles, kernel.shared_bytes) for kernel in kernels)
    fewer = _worth_using(machine, alone, best[0].cycles, planner.count_barriers(best))
    if fewer.threads < machine.threads:
        return schedule(kernels, external, changing, fewer)
    return planner.steps(best), machine.threads
