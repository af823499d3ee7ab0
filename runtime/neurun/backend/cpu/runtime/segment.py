"""A compiled segment as plain data, and the runner that maps it. Neither needs LLVM."""

from __future__ import annotations

import ctypes
import math
import mmap
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.runtime.pool import address_of, executable, pages, thread_pool
from neurun.backend.cpu.runtime.records import CACHE_LINE, LINE, REGION_BITS, Call, Job, Loop, Region
from neurun.errors import RangeFault
from neurun.limits import check_bytes
from neurun.plan.backend import Control, Copies, Runner, Segment
from neurun.plan.weights import PackedWeights
from neurun.records import KernelInfo

# Below these, the first run's cold caches and new threads would outweigh it, and a rehearsal costs little.
SHORT_RUN_FLOPS = 200_000_000  # For each thread.
SHORT_RUN_BYTES = 8 << 20


class Port(NamedTuple):
    """Where an input or output lies in the arena."""

    offset: int
    shape: tuple[int, ...]
    dtype: str
    region: int  # 0 unless kernels reach it through a region of its own.


class Tables(NamedTuple):
    """See `records`."""

    steps: np.ndarray
    tasks: np.ndarray
    calls: np.ndarray
    arguments: np.ndarray


class Image(NamedTuple):
    driver: tuple[bytes, int, int, int]  # Its code, and where `run`, `worker` and `repeat` start.
    code: bytes
    weights: PackedWeights
    relocations: np.ndarray  # Each argument that points into the weights, and where its tensor starts there.
    tables: Tables
    threads: int  # That its tasks were cut for.
    arena_bytes: int
    scratch_bytes: int  # For each thread.
    inputs: list[Port]
    outputs: list[Port]
    can_fault: bool


class CpuSegment(Segment):
    def __init__(self, kernels: list[KernelInfo], image: Image) -> None:
        self.kernels = kernels
        self.image = image

    def load(self, control: Control) -> CpuRunner:
        return CpuRunner(self, control)


class CpuRunner(Runner):
    def __init__(self, segment: CpuSegment, control: Control) -> None:
        image, (slots, offsets) = segment.image, segment.image.relocations.T
        # The weights lie in several blocks, so their region starts at 0 and their offsets become addresses.
        self._tables = tables = image.tables._replace(arguments=image.tables.arguments.copy())
        tables.arguments[slots] += (image.weights.addresses(offsets) - offsets) << REGION_BITS
        threads = min(control.threads, image.threads)
        size = image.arena_bytes + threads * image.scratch_bytes
        check_bytes("the model's working memory", size)
        self._segment, self._control = segment, control
        self._code, self._memory = executable(image.code), pages(size)
        self.inputs = [self._array(port) for port in image.inputs]
        self.outputs = [self._array(port) for port in image.outputs]

        self._pool = pool = thread_pool(*image.driver)
        self._job = job = pages(8 * (Job.WORKERS + 2 * LINE * threads)).view(np.int64)
        job[Job.CODE], job[Job.POOL], job[Job.THREADS] = self._code.ctypes.data, pool.address, threads
        job[[Job.STEPS, Job.TASKS, Job.CALLS, Job.ARGUMENTS]] = [table.ctypes.data for table in tables]
        job[Job.STEP_COUNT] = len(tables.steps) - 1
        job[Job.CANCEL], job[Job.CLOCK] = ctypes.addressof(control.cancel), time.CLOCK_MONOTONIC
        regions = job[Job.WORKERS :].reshape(threads, 2, LINE)[:, 1]
        regions[:, Region.ARENA] = self._memory.ctypes.data
        regions[:, Region.SCRATCH] = (
            self._memory.ctypes.data + image.arena_bytes + image.scratch_bytes * np.arange(threads)
        )
        regions[:, Region.FAULT] = job[Job.FAULT :].ctypes.data
        self._regions = regions
        self._homes = regions.copy()
        for port, array in zip(image.inputs + image.outputs, self.inputs + self.outputs, strict=True):
            if port.region:
                regions[:, port.region] = self._homes[:, port.region] = array.ctypes.data
        self._fault = ctypes.c_int64.from_buffer(job.data, 8 * Job.FAULT)
        self._run, self._address = pool.run, ctypes.byref(ctypes.c_int64.from_buffer(job.data))
        weakref.finalize(self, pool.release, job, tables)

    def _array(self, port: Port) -> np.ndarray:
        return np.frombuffer(self._memory, port.dtype, math.prod(port.shape), port.offset).reshape(port.shape)

    def run(self) -> None:
        self._run(self._address)
        if self._fault.value:
            self._raise_fault()

    def warm_up(self) -> bool:
        image = self._segment.image
        read = [
            *image.weights.parts(image.weights.streamed),
            *(each.view(np.uint8) for each in image.tables),
        ]
        for block in read:
            block.reshape(-1)[:: mmap.PAGESIZE].sum()
        self._memory[:: mmap.PAGESIZE] = 0
        flops = sum(kernel.flops for kernel in self._segment.kernels) / self._job[Job.THREADS]
        if flops > SHORT_RUN_FLOPS or sum(each.nbytes for each in [*read, self._memory]) > SHORT_RUN_BYTES:
            return False
        with suppress(RangeFault):
            self.run()
        return True

    def bare_run(self) -> Callable[[], None]:
        return self.run if self._segment.image.can_fault else partial(self._run, self._address)

    def _raise_fault(self) -> None:
        operator, self._fault.value = ~self._fault.value, 0
        raise RangeFault(operator)

    def repeater(self, condition: np.ndarray, before: Copies, after: Copies) -> Callable[[int], None]:
        job, memmove = self._job.ctypes.data, address_of(ctypes.memmove)
        calls = [[memmove, to.ctypes.data, of.ctypes.data, to.nbytes] for to, of in [*before, *after]]
        calls.insert(len(before), [address_of(self._run), job, 0, 0])
        loop = np.array(
            [[job, condition.ctypes.data, 0, Loop.CALLS + 4 * len(calls)], *calls], np.int64
        ).ravel()
        address = loop.ctypes.data

        def repeat(rounds: int, _alive: object = (condition, before, after)) -> None:
            loop[Loop.ROUNDS] = rounds
            self._pool.repeat(address)
            if self._fault.value:
                self._raise_fault()

        return repeat

    def apply(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Kernels read the large inputs where they lie, and write the large outputs into the new arrays."""
        image, regions = self._segment.image, self._regions
        try:
            for port, own, array in zip(image.inputs, self.inputs, arrays, strict=True):
                if port.region and array.flags.c_contiguous:
                    regions[:, port.region] = array.ctypes.data
                else:
                    own[...] = array
            fresh = {}
            for port, own in zip(image.outputs, self.outputs, strict=True):
                if port.region:
                    block = np.empty(own.nbytes + CACHE_LINE, np.uint8)
                    address = block.ctypes.data
                    skip = -address % CACHE_LINE
                    fresh[port.region] = np.ndarray(own.shape, own.dtype, block, skip)
                    regions[:, port.region] = address + skip
            self.run()
        finally:
            regions[...] = self._homes
        pairs = zip(image.outputs, self.outputs, strict=True)
        return [fresh[port.region] if port.region else own.copy() for port, own in pairs]

    def run_timed(self) -> list[tuple[int, int]]:
        """Kernels that take turns on bands of rows share their step's time, in proportion to their own."""
        steps, tasks, calls, _ = self._segment.image.tables
        stamps = np.zeros((len(calls), 2, 2), np.int64)
        self._job[Job.TIMES] = stamps.ctypes.data
        origin = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        try:
            self.run()
        finally:
            self._job[Job.TIMES] = 0
        times = stamps @ [10**9, 1] - origin
        spans = [(0, 0)] * len(self._segment.kernels)
        for step in np.split(np.arange(len(calls)), tasks[steps[1:-1], 0]):
            made = step[times[step, 0] >= 0]
            if made.size:
                kernels, which = np.unique(calls[made, Call.KERNEL], return_inverse=True)
                busy = np.bincount(which, times[made, 1] - times[made, 0] + 1)
                start, end = times[made].min(), times[made].max()
                edges = (start + (end - start) * np.cumsum([0, *busy]) / busy.sum()).astype(np.int64).tolist()
                for position, kernel in enumerate(kernels):
                    spans[kernel] = (edges[position], edges[position + 1])
        return spans
