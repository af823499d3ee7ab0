"""Chooses how threads divide a kernel, by what they compute and by what passes between their caches."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.schedule.footprint import Footprint
from neurun.backend.cpu.schedule.tasks import Machine, ThreadGrid, result_bytes, source_bytes
from neurun.compiling import checkpoint
from neurun.ir.operations import Op
from neurun.ir.tensor import Tensor


@lru_cache(4096)
def _largest_share(weight: float, parts: int) -> float:
    """Of the parts that `WorkGrid.cuts` gives."""
    cuts = [*(min(weight, int(weight * part / parts + 0.5)) for part in range(parts)), weight]
    return max(end - start for start, end in pairwise(cuts)) / weight


def grid_shapes(rows: int, columns: int, threads: int) -> Iterator[tuple[int, int]]:
    """Counts of threads down and across: by rows alone, and then those that leave no column of them idle."""
    for across in range(1, min(threads, columns) + 1):
        down = min(threads // across, rows)
        if across in (1, columns) or down * (across + 1) > threads:
            yield down, across


def reading_cycles(machine: Machine, size: float, read: float) -> float:
    """For a thread to read so many bytes of a tensor that the threads have written by rows."""
    costs, share = machine.target.threading, size / machine.threads
    foreign = read - min(read, share) * (1 - costs.straying_share)
    # Whoever writes those lines again must first take them back.
    return (foreign + min(foreign, share)) * costs.migration_cycles_per_byte


def segment_cycles(kernel: CpuKernel, rows: float) -> float:
    """For a thread to write its piece of each of this share of the result's rows."""
    if kernel.columns.count != kernel.columns.counts[-1]:
        return 0  # Its columns are whole matrices.
    return math.prod(kernel.primitive.shape[:-1]) * rows * kernel.target.threading.segment_cycles


def scattering_cycles(kernel: CpuKernel, rows: float, columns: float) -> float:
    """For a thread to write these shares of a result, which others have read and will read by rows."""
    moved = 2 * result_bytes(kernel) * rows * columns * kernel.target.threading.migration_cycles_per_byte
    return moved + segment_cycles(kernel, rows)


def _loaded_bytes(kernel: CpuKernel) -> int:
    """What its stores read, as of a residual. That follows the result's rows and columns."""
    sizes: dict[Tensor, int] = defaultdict(int)
    for expr in kernel.primitive.expressions():
        if expr.op is Op.LOAD and expr.value.tensor.data is None:
            sizes[expr.value.tensor] += expr.value.distinct * expr.dtype.itemsize
    return sum(min(size, tensor.nbytes) for tensor, size in sizes.items())


def divide(footprint: Footprint, machine: Machine) -> ThreadGrid:
    """By rows, activations stay with their threads but each reads all weights; by columns, the reverse."""
    checkpoint()
    kernel, rate = footprint.kernel, machine.target.threading.migration_cycles_per_byte
    source, result, halo = source_bytes(kernel), result_bytes(kernel), footprint.halo_bytes()
    loaded = _loaded_bytes(kernel)
    alone = machine.overlapped(kernel.cycles, kernel.shared_bytes)
    choices = [ThreadGrid(alone + (source + loaded + result) * rate * kernel.likelihood, 1, 1)]
    for down, across in grid_shapes(kernel.rows.count, kernel.columns.count, machine.threads):
        rows = _largest_share(kernel.rows.weight, down)
        columns = _largest_share(kernel.columns.weight, across)
        read = min(source, source * rows + halo)
        if across == 1:
            moving = reading_cycles(machine, source + loaded, read + loaded * rows)
            moving += 2 * result * (rows - 1 / machine.threads) * rate
        else:
            apart = kernel.columns_read_apart
            moving = 2 * read * columns * rate if apart else reading_cycles(machine, source, read)
            moving += 2 * loaded * rows * columns * rate + scattering_cycles(kernel, rows, columns)
        work = kernel.cycles * columns * min(1, rows / kernel.occupancy)
        cycles = machine.overlapped(work, kernel.shared_bytes * columns) + moving * kernel.likelihood
        choices.append(ThreadGrid(cycles + machine.barrier_cycles, down, across))
    return min(choices)
