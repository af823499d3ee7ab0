"""Chooses which runs of kernels to stream in bands, by a model of caches and of threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.primitives import PixelNorms, RowTerms, ScaledRows, TileCheck, WindowNorms
from neurun.backend.cpu.runtime.records import MAX_TASKS
from neurun.backend.cpu.schedule.depth_first import Bands, Footprint
from neurun.backend.cpu.schedule.tasks import (
    STRAYING_SHARE,
    Machine,
    ParallelStep,
    ThreadGrid,
    divide,
    single_step,
    with_fills,
)
from neurun.compiling import check_cancelled
from neurun.ir.tensor import Tensor
from neurun.ir.view import ceil_div

MAX_CHAIN = 32
PATIENCE = 2  # Longer chains are not tried after this many in a row were no better.


class ChainChoice(NamedTuple):
    cycles: float  # From this kernel to the end of the segment.
    end: int
    bands: Bands | None = None


class _Planner:
    def __init__(
        self, kernels: Sequence[CpuKernel], external: set[Tensor], changing: set[Tensor], machine: Machine
    ) -> None:
        self.kernels, self.external, self.changing, self.machine = kernels, external, changing, machine
        self.target = kernels[0].target
        self.footprint = cache(lambda place: Footprint.of(kernels[place]))
        self.read = [
            {view.tensor for view in k.primitive.reads() if view.tensor.data is None} for k in kernels
        ]
        self.first: dict[Tensor, int] = {}
        self.last: dict[Tensor, int] = {}
        for place, kernel in enumerate(kernels):
            for tensor, _ in kernel.arguments:
                self.first.setdefault(tensor, place)
                self.last[tensor] = place
        self.divisions = [divide(kernel, machine) for kernel in kernels]
        for place, kernel in enumerate(kernels):
            if self.is_padding(place):
                self.divisions[place] = ThreadGrid(kernel.cycles / machine.threads, 1, 1)
            elif (
                isinstance(kernel.primitive, ScaledRows)
                and kernel.columns.count >= self.divisions[place + 1].across > 1
            ):
                # Rows that are scaled for a batch of products go to the threads that multiply them.
                self.divisions[place] = self.divisions[place + 1]._replace(
                    cycles=self.divisions[place].cycles
                )

    def is_padding(self, place: int) -> bool:
        return self.kernels[place].name == "fill" and not self.kernels[place].written & self.changing

    def begins_operator(self, place: int) -> bool:
        pair = self.kernels[max(0, place - 1) : place + 1]
        return (
            len(pair) < 2
            or pair[0].primitive.operators != pair[1].primitive.operators
            or pair[1].name == "scale rows"
        )

    def is_apart(self, place: int, made: set[Tensor]) -> bool:
        """Whether a kernel has nothing to do with a chain that has made these tensors."""
        return self.begins_operator(place) and not (self.read[place] | self.kernels[place].written) & made

    def ends(self, start: int) -> Iterator[int]:
        """Where a chain from here could end: each kernel must read a result of the chain, or pad one."""
        made: set[Tensor] = set()
        for place, kernel in enumerate(self.kernels[start : start + MAX_CHAIN], start):
            read = self.read[place]
            if kernel.written & self.changing or (made and read and self.is_apart(place, made)):
                return
            if read & made and self.begins_operator(place + 1):
                yield place + 1
            small = max(tensor.nbytes for tensor in kernel.written) < self.target.caches.resident_bytes
            small &= not isinstance(kernel.primitive, RowTerms | PixelNorms | WindowNorms | TileCheck)
            if (kernel.rows.count < 2 and read) or (small and self.machine.threads == 1):
                return
            made |= kernel.written

    def streamed(self, start: int, end: int) -> Iterator[tuple[float, Bands]]:
        """Ways to stream these kernels, with their times."""
        kernels, machine, threads = self.kernels[start:end], self.machine, self.machine.threads
        caches, transfers, threading = self.target.caches, self.target.transfers, self.target.threading
        written = {tensor for kernel in kernels for tensor in kernel.written}
        private = {t for t in written - self.external if start <= self.first[t] and self.last[t] < end}
        cycles, weights = sum(k.cycles for k in kernels), sum(k.shared_bytes for k in kernels)
        spilled = (
            sum(t.nbytes * min(1.0, t.nbytes / threads / caches.l2_chain_bytes) for t in private) / threads
        )
        edges = self.read[start] | written - private
        sharing = (
            sum(t.nbytes for t in edges) * STRAYING_SHARE * threading.migration_cycles_per_byte / threads
            + threading.barrier_cycles
        )
        fixed = sharing * (threads > 1) - spilled * transfers.spill_cycles_per_byte
        most = min(max(kernels, key=lambda kernel: kernel.cycles).rows.count, MAX_TASKS) // threads
        wanted = min(
            most, ceil_div(sum(tensor.nbytes for tensor in private), caches.l2_window_bytes * threads)
        )
        least = ceil_div(int(cycles), 8 * threading.long_task_cycles * threads)
        chain = [self.footprint(place) for place in range(start, end)]
        for each in sorted({min(most, max(least, ceil_div(wanted, divisor))) for divisor in (1, 2, 5)} - {0}):
            if each * threads == 1:
                continue
            bands = Bands(chain, private, each * threads)
            crowded = weights + bands.scratch_bytes > caches.l2_chain_bytes
            time = sum(
                map(machine.overlapped, bands.slowest_share(threads), (k.shared_bytes for k in kernels))
            )
            time += (
                bands.carried_bytes / threads * transfers.copy_cycles_per_byte
                + each * len(kernels) * self.target.overheads.call
            )
            time += (each - 1) * weights * transfers.reread_cycles_per_byte[crowded]
            yield (
                fixed
                + time
                + max(0, bands.scratch_bytes - caches.l2_chain_bytes)
                * each
                * transfers.spill_cycles_per_byte,
                bands,
            )

    def choose(self) -> list[ChainChoice]:
        best = [ChainChoice(0.0, len(self.kernels))] * (len(self.kernels) + 1)
        for start in reversed(range(len(self.kernels))):
            check_cancelled()
            best[start] = ChainChoice(self.divisions[start].cycles + best[start + 1].cycles, start + 1)
            losses = 0
            for end in self.ends(start) if self.begins_operator(start) else ():
                losses += 1
                for cycles, bands in self.streamed(start, end):
                    if cycles + best[end].cycles < best[start].cycles:
                        best[start], losses = ChainChoice(cycles + best[end].cycles, end, bands), 0
                if losses >= PATIENCE:
                    break
        return best

    def steps(self, best: list[ChainChoice]) -> list[ParallelStep]:
        steps: list[ParallelStep] = []
        fills: list[CpuKernel] = []
        filled: set[Tensor] = set()
        start = 0
        while start < len(self.kernels):
            _, end, bands = best[start]
            if not bands and self.is_padding(start):
                fills.append(self.kernels[start])
                filled |= self.kernels[start].written
            else:
                read = set().union(*self.read[start:end])
                if filled & read:
                    steps[-1:], fills, filled = _padded(steps[-1:], fills), [], set()
                steps.append(
                    bands.step() if bands else single_step(self.kernels[start], self.divisions[start])
                )
            start = end
        return steps[:-1] + _padded(steps[-1:], fills)


def _padded(latest: list[ParallelStep], fills: list[CpuKernel]) -> list[ParallelStep]:
    """Padding joins the step before its first reader, unless that step reads the same tensor."""
    read = {view.tensor for step in latest for kernel in step.kernels for view in kernel.primitive.reads()}
    if latest and not any(fill.written & read for fill in fills):
        return [with_fills(latest[0], fills)]
    return latest + [single_step(fill, ThreadGrid(0, 1, 1)) for fill in fills]


def schedule(
    kernels: Sequence[CpuKernel], external: set[Tensor], changing: set[Tensor], machine: Machine
) -> tuple[list[ParallelStep], int]:
    """The steps, and how many threads are worth using.

    `changing` tensors have elements that are written twice, so the order of their accesses must stay.
    """
    planner = _Planner(kernels, external, changing, machine)
    best = planner.choose()
    alone = sum(machine.overlapped(kernel.cycles, kernel.shared_bytes) for kernel in kernels)
    if machine.threads > 1 and best[0].cycles + planner.target.threading.barrier_cycles > alone:
        return schedule(kernels, external, changing, machine._replace(threads=1))
    return planner.steps(best), machine.threads
