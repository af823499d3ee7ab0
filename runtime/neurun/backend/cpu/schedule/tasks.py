"""Cuts a kernel's work into tasks for a given number of threads. No result depends on the cuts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.kernel import ByteSpan, CpuKernel
from neurun.backend.cpu.codegen.loops import WorkGrid
from neurun.backend.cpu.runtime.records import MAX_TASKS
from neurun.backend.cpu.target import Target
from neurun.compiling import checkpoint
from neurun.ir.tensor import Tensor
from neurun.ir.view import ceil_div


class KernelCall(NamedTuple):
    kernel: CpuKernel
    rows: tuple[int, int]
    columns: tuple[int, int]
    scratch: Mapping[Tensor, int] = {}  # For tensors kept in scratch memory: where their first byte would be.
    ahead: ByteSpan | None = None  # What it prefetches for later calls.
    next_weights: ByteSpan | None = None  # Those that its thread reads after its own.


class ThreadTask(NamedTuple):
    calls: list[KernelCall]
    preparing: int = 0  # How many of the calls a thread skips if it has just done the task before.


@dataclass
class ParallelStep:
    kernels: list[CpuKernel]
    tasks: list[ThreadTask]
    scratch_bytes: int = 0
    private: set[Tensor] = field(default_factory=set)  # Kept in scratch memory, a band at a time.
    is_sliced: bool = False  # Whether those bands hold only some of the channels.

    def share(self, thread: int, threads: int) -> list[ThreadTask]:
        """The tasks that the driver starts this thread on."""
        first, end = (ceil_div(len(self.tasks) * number, threads) for number in (thread, thread + 1))
        return self.tasks[first:end]


class Machine(NamedTuple):
    target: Target
    threads: int
    weight_rate: float  # The bytes a cycle at which one core reads the model's weights.

    def overlapped(self, cycles: float, weight_bytes: float) -> float:
        """The time of arithmetic and of the fetching that goes on beside it."""
        fetching = weight_bytes / self.weight_rate
        return max(cycles, fetching) + self.target.transfers.fetch_drag * min(cycles, fetching)

    @property
    def barrier_cycles(self) -> float:
        return self.target.threading.barrier_cycles * (1 + math.log2(self.threads)) / 2


class ThreadGrid(NamedTuple):
    """Threads stand in a grid over a kernel's rows and columns."""

    cycles: float
    down: int
    across: int


def source_bytes(kernel: CpuKernel) -> int:
    views = [view for view in kernel.primitive.operands.values() if view.tensor.data is None]
    return sum(min(view.distinct * view.dtype.itemsize, view.tensor.nbytes) for view in views)


def result_bytes(kernel: CpuKernel) -> int:
    return sum(view.distinct * view.dtype.itemsize for view in kernel.primitive.writes())


def _shares(grid: WorkGrid, parts: int) -> list[tuple[int, int]]:
    return list(pairwise(sorted(set(grid.cuts(parts)))))


def _cut(span: tuple[int, int], parts: int) -> list[tuple[int, int]]:
    start, count = span[0], span[1] - span[0]
    parts = max(1, min(parts, count))
    return list(pairwise(start + (2 * count * part + parts) // (2 * parts) for part in range(parts + 1)))


def single_step(kernel: CpuKernel, grid: ThreadGrid) -> ParallelStep:
    """Each thread's part is a few tasks in a row, so that another can take the last if it falls behind."""
    checkpoint()
    _, down, across = grid
    threading, block_bytes = kernel.target.threading, kernel.target.caches.l2_row_block_bytes
    threads, blocks = down * across, 1
    if kernel.columns.count > 1 and not kernel.columns_read_apart:
        results = result_bytes(kernel) if kernel.shared_bytes < block_bytes else 0
        blocks = ceil_div(source_bytes(kernel) + results, block_bytes * down)
    cycles = int(kernel.cycles / threads)
    for_balance = min(cycles // threading.short_task_cycles, threading.tasks_per_thread) if threads > 1 else 1
    pieces = max(ceil_div(cycles, threading.long_task_cycles), for_balance, 1)
    slices = min(ceil_div(pieces, blocks), kernel.columns.count // across) if kernel.shared_bytes else 1
    blocks = max(1, min(max(blocks, ceil_div(pieces, slices)), kernel.rows.count // down))
    tasks = []
    for rows, columns in product(_shares(kernel.rows, down), _shares(kernel.columns, across)):
        calls = [KernelCall(kernel, *box) for box in product(_cut(rows, blocks), _cut(columns, slices))]
        tasks += [
            ThreadTask(calls[first:end])
            for first, end in _cut((0, len(calls)), min(pieces, MAX_TASKS // threads))
        ]
    return ParallelStep([kernel], tasks)


def with_fills(step: ParallelStep, fills: list[CpuKernel]) -> ParallelStep:
    """Adds the padding of a step's result to it. Each part goes to the task that writes nearby."""
    tasks = [ThreadTask(list(task.calls), task.preparing) for task in step.tasks]
    for fill in fills:
        ((tensor, low, _),) = fill.access_ranges()[1]
        owners = np.maximum.accumulate(low) * len(tasks) // tensor.size
        starts = np.flatnonzero(np.diff(owners, prepend=-1)).tolist()
        for start, end in pairwise([*starts, len(owners)]):
            tasks[owners[start]].calls.append(KernelCall(fill, (start, end), (0, 1)))
    return replace(step, kernels=step.kernels + fills, tasks=tasks)
