"""A compiled segment and its runs. A warm start imports this and none of the generator."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neurun.backend.opencl.runtime.device import open_device
from neurun.errors import RangeFault, RunError
from neurun.plan.backend import Control, DevicePort, Runner, Segment, StaleSegmentError
from neurun.plan.weights import PackedWeights
from neurun.records import KernelInfo

if TYPE_CHECKING:
    import pyopencl

_NO_FAULT = 2**31 - 1  # A kernel reports this less its operator's number, so that the first is the largest.


class Port(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


class Launch(NamedTuple):
    program: int
    kernel: str
    groups: int
    arguments: tuple[int, ...]  # They follow the arena and the weights.
    clears: tuple[int, int] | None = None  # The offset and size of arena bytes to zero first.


@dataclass(eq=False)
class OpenclSegment(Segment):
    kernels: list[KernelInfo]
    binaries: list[bytes]
    group: int
    batches: list[list[Launch]]  # A run may be cancelled between these.
    each_task: list[Launch]  # The same work as one launch for each of `kernels`.
    weights: PackedWeights
    arena_bytes: int
    updated: tuple[int, int]  # The arena's bytes for the inputs that a run updates. They follow the others.
    status: int  # Where two ints lie: a range fault, and whether a wait gave up.
    inputs: list[Port]
    outputs: list[Port]

    def load(self, control: Control) -> Runner:
        return OpenclRunner(self, control)


class OpenclRunner(Runner):
    def __init__(self, segment: OpenclSegment, control: Control) -> None:
        import pyopencl as cl

        self._cl: Any = cl
        self._segment, self._control = segment, control
        self._device = device = open_device()
        device.add_user(self)
        start, end = segment.updated
        with device.reporting("load the model's programs", StaleSegmentError):
            self._programs = device.load(segment.binaries)
        with device.reporting("load the model"):
            context, flags = device.context, cl.mem_flags
            self._queue = cl.CommandQueue(context)
            self._arena = cl.Buffer(context, flags.READ_WRITE, segment.arena_bytes)
            blob = segment.weights.blob()
            self._weights = cl.Buffer(context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=blob)
            # Memory that the driver allocates is pinned, so copies need no staging.
            self._pinned = cl.Buffer(context, flags.READ_WRITE | flags.ALLOC_HOST_PTR, end)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            host, _ = self._cl.enqueue_map_buffer(self._queue, self._pinned, access, 0, (end,), np.uint8)
        with device.reporting("load the model's kernels", StaleSegmentError):
            self._batches = [[self._bind(launch) for launch in batch] for batch in segment.batches]
        host[:] = 0
        self._sent = host[segment.status :], host[segment.status : start]  # By `keeps_updates`.
        self._received, self._updated = host[: segment.status + 8], host[start:]
        self._status = self._received[-8:].view(np.int32)
        ports = segment.inputs + segment.outputs
        arrays = {port: np.ndarray(port.shape, port.dtype, host, port.offset) for port in ports}
        self.inputs, self.outputs = (
            [arrays[port] for port in side] for side in (segment.inputs, segment.outputs)
        )
        self.device_bytes = segment.arena_bytes + segment.weights.nbytes
        # Drivers put off moving buffers, and some even compiling, until the first run.
        with suppress(RangeFault):
            self.run()
        host[:] = 0

    def _bind(self, launch: Launch) -> tuple[pyopencl.Kernel, tuple[int], tuple[int]]:
        """Each launch has a kernel object of its own, so a run sets no arguments."""
        kernel = self._cl.Kernel(self._programs[launch.program], launch.kernel)
        for position, argument in enumerate([self._arena, self._weights, *map(np.uint32, launch.arguments)]):
            kernel.set_arg(position, argument)
        return kernel, (launch.groups * self._segment.group,), (self._segment.group,)

    def _send(self, queue: pyopencl.CommandQueue) -> pyopencl.Event:
        """The event must be kept until the run ends: dropping it waits for the copy."""
        sent, start = self._sent[self.keeps_updates], self._segment.status
        return self._cl.enqueue_copy(queue, self._arena, sent, dst_offset=start, is_blocking=False)

    def _receive(self, queue: pyopencl.CommandQueue) -> None:
        if self._updated.size and not self.keeps_updates:
            self._cl.enqueue_copy(queue, self._updated, self._arena, src_offset=self._segment.updated[0])
        self._cl.enqueue_copy(queue, self._received, self._arena)

    def hold(self, port: int, source: np.ndarray | DevicePort) -> None:
        own, offset = self.inputs[port], self._segment.inputs[port].offset
        with self._device.reporting("take the model's state"):
            if isinstance(source, DevicePort):
                other, at = source
                assert isinstance(other, OpenclRunner)
                places = {"src_offset": other._segment.inputs[at].offset, "dst_offset": offset}
                self._cl.enqueue_copy(
                    self._queue, self._arena, other._arena, byte_count=own.nbytes, **places
                ).wait()
            else:
                own[...] = source
                self._cl.enqueue_copy(self._queue, self._arena, own, dst_offset=offset)

    def fetch(self, port: int) -> None:
        with self._device.reporting("give the model's state"):
            offset = self._segment.inputs[port].offset
            self._cl.enqueue_copy(self._queue, self.inputs[port], self._arena, src_offset=offset)

    def _check(self) -> None:
        fault, stalled = self._status.tolist()
        if fault or stalled:
            self._status[:] = 0
            if stalled:
                raise RunError(f"{self._device.name} stalled between two kernels", hint="use the cpu backend")
            raise RangeFault(_NO_FAULT - fault)

    def run(self) -> None:
        cl, queue = self._cl, self._queue
        with self._device.reporting("run the model"):
            ends = [self._send(queue)]
            for batch in self._batches:
                if len(ends) > 2:
                    ends[-2].wait()  # One batch stays queued, so the device is never idle.
                if self._control.cancel.value:
                    queue.finish()
                    return
                for launch in batch:
                    event = cl.enqueue_nd_range_kernel(queue, *launch)
                ends.append(event)
            self._receive(queue)
        self._check()

    @cached_property
    def _profiled(self) -> tuple[pyopencl.CommandQueue, list[tuple]]:
        properties = self._cl.command_queue_properties.PROFILING_ENABLE
        queue = self._cl.CommandQueue(self._device.context, properties=properties)
        return queue, [self._bind(launch) for launch in self._segment.each_task]

    def run_timed(self) -> list[tuple[int, int]]:
        """Tasks that `run` chains are launched one by one here, so each time includes a launch."""
        cl, called = self._cl, time.perf_counter_ns()
        with self._device.reporting("run the model"):
            queue, bound = self._profiled
            delay = time.perf_counter_ns() - called
            sent, events = self._send(queue), []
            for launch, arguments in zip(self._segment.each_task, bound, strict=True):
                if self._control.cancel.value:
                    break
                if launch.clears:
                    cl.enqueue_fill_buffer(queue, self._arena, np.uint32(0), *launch.clears)
                events.append(cl.enqueue_nd_range_kernel(queue, *arguments))
            self._receive(queue)
            origin = sent.profile.queued - delay
            spans = [(event.profile.start - origin, event.profile.end - origin) for event in events]
        self._check()
        return spans
