"""A compiled segment and its runs. A warm start imports this and none of the generator."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from neurun.backend.opencl.runtime.device import open_device
from neurun.backend.opencl.runtime.exchange import Exchange, HostLayout, HostPiece
from neurun.errors import RangeFault, RunError
from neurun.plan.backend import (
    UNFIT_ARRAYS,
    BoundRun,
    Control,
    DevicePort,
    Runner,
    Segment,
    StaleSegmentError,
)
from neurun.plan.weights import PackedWeights
from neurun.records import KernelInfo

if TYPE_CHECKING:
    import pyopencl

_NO_FAULT = 2**31 - 1  # A kernel reports this less its operator's number, so that the first is the largest.
_STATUS_BYTES = 12
_FENCED_ARGUMENT = 3
FENCED_RUNS = 64  # After one that had to be repeated: its cause may last.


class Port(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    @property
    def span(self) -> range:
        return range(self.offset, self.offset + math.prod(self.shape) * self.dtype.itemsize)


class Launch(NamedTuple):
    program: int
    kernel: str
    groups: int
    arguments: tuple[int, ...]  # They follow the three buffers, and whether to keep every fence.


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
    status: int  # Where three ints lie: a range fault, whether a wait gave up, and whether to repeat the run.
    host_layout: HostLayout | None  # If `batches` fetch the inputs and deliver the outputs themselves.
    inputs: list[Port]
    outputs: list[Port]

    def load(self, control: Control) -> Runner:
        layout = self.host_layout
        runner = ExchangingRunner(self, control, layout) if layout else OpenclRunner(self, control)
        runner.rehearse()
        return runner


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
            self._fill(range(segment.arena_bytes), 0)
            blob = segment.weights.blob()
            self._weights = cl.Buffer(context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=blob)
            layout = segment.host_layout
            size = layout.size if layout else end
            self._pinned = device.host_buffer(size, for_kernels=layout is not None)
            access = cl.map_flags.READ | cl.map_flags.WRITE
            host, _ = self._cl.enqueue_map_buffer(self._queue, self._pinned, access, 0, (size,), np.uint8)
        with device.reporting("load the model's kernels", StaleSegmentError):
            bound = [[self._bind(launch) for launch in batch] for batch in segment.batches]
        self._kernels = [kernel for batch in bound for kernel, _, _ in batch]
        self._batches = [
            [device.launcher(self._queue, kernel, *items, *group) for kernel, items, group in batch]
            for batch in bound
        ]
        host[:] = 0
        self._sent = host[segment.status : end], host[segment.status : start]  # By `keeps_updates`.
        self._received, self._updated = host[: segment.status + _STATUS_BYTES], host[start:end]
        self._status = self._received[-_STATUS_BYTES:].view(np.int32)
        self._host, self._running = host, device.reporting("run the model")
        ports = segment.inputs + segment.outputs
        arrays = {port: np.ndarray(port.shape, port.dtype, host, port.offset) for port in ports}
        self.inputs, self.outputs = (
            [arrays[port] for port in side] for side in (segment.inputs, segment.outputs)
        )
        self.device_bytes = segment.arena_bytes + segment.weights.nbytes

    def rehearse(self) -> None:
        """Drivers put off moving buffers, and some even compiling, until the first run."""
        with suppress(RangeFault):
            self.run()
        self._host[:] = 0

    def _bind(self, launch: Launch) -> tuple[pyopencl.Kernel, tuple[int], tuple[int]]:
        """Each launch has a kernel object of its own, so a run sets no arguments."""
        kernel = self._cl.Kernel(self._programs[launch.program], launch.kernel)
        buffers = [self._arena, self._weights, self._pinned if self._segment.host_layout else self._arena]
        for position, argument in enumerate([*buffers, *map(np.uint32, (True, *launch.arguments))]):
            kernel.set_arg(position, argument)
        return kernel, (launch.groups * self._segment.group,), (self._segment.group,)

    def _fill(self, span: range, word: int) -> None:
        """This also waits for an abandoned run."""
        if span:
            pattern = np.int32(word)
            self._cl.enqueue_fill_buffer(self._queue, self._arena, pattern, span.start, len(span)).wait()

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
        fault, stalled, _ = self._status.tolist()
        if fault or stalled:
            self._status[:] = 0
            if stalled:
                raise RunError(f"{self._device.name} stalled between two kernels", hint="use the cpu backend")
            raise RangeFault(_NO_FAULT - fault)

    def _launch_all(self, started: bool = False) -> bool:
        """Says whether all went out before any cancelling. The first may have been `started` already."""
        ends: list[pyopencl.Event] = []
        for number, batch in enumerate(self._batches):
            if number:
                ends.append(self._cl.enqueue_marker(self._queue))
            if number > 1:
                ends[-2].wait()  # One batch stays queued, so the device is never idle.
            if self._control.cancel.value:
                self._queue.finish()
                return False
            for launch in batch[started and not number :]:
                launch()
        return True

    def run(self) -> None:
        with self._running:
            sent = self._send(self._queue)
            if self._launch_all():
                self._receive(self._queue)
            del sent
        self._check()

    @cached_property
    def _profiled(self) -> tuple[pyopencl.CommandQueue, list[tuple]]:
        properties = self._cl.command_queue_properties.PROFILING_ENABLE
        queue = self._cl.CommandQueue(self._device.context, properties=properties)
        return queue, [self._bind(launch) for launch in self._segment.each_task]

    def run_timed(self) -> list[tuple[int, int]]:
        """Tasks that `run` chains are launched one by one here, so each time includes a launch."""
        cl, called = self._cl, time.perf_counter_ns()
        with self._running:
            queue, bound = self._profiled
            delay = time.perf_counter_ns() - called
            sent, events = self._send(queue), []
            for arguments in bound:
                if self._control.cancel.value:
                    break
                events.append(cl.enqueue_nd_range_kernel(queue, *arguments))
            self._receive(queue)
            origin = sent.profile.queued - delay
            spans = [(event.profile.start - origin, event.profile.end - origin) for event in events]
        self._check()
        return spans


class ExchangingRunner(OpenclRunner):
    """Its kernels move the inputs and outputs, and may ask for a run to be repeated."""

    def __init__(self, segment: OpenclSegment, control: Control, layout: HostLayout) -> None:
        super().__init__(segment, control)
        self._exchange = Exchange(layout, self._host, self._queue.finish)
        self._own_pieces = self._exchange.pieces([])
        self._fenced_runs = 1  # That are left.
        self._is_settled = False  # Whether the last run ended, leaving the arena ready for the next.

    def run(self) -> None:
        with self._running:
            self._run_exchanging(*self._own_pieces, ())
        self._check()

    def _run_exchanging(
        self, inputs: list[HostPiece], outputs: list[HostPiece], arrays: Sequence[np.ndarray]
    ) -> None:
        exchange = self._exchange
        self._begin()
        self._batches[0][0]()
        self._queue.flush()
        views = [np.frombuffer(each, np.uint8).data for each in arrays]
        exchange.send(inputs, views)
        if not self._launch_all(started=True):
            return
        self._queue.flush()
        exchange.receive(outputs, views)
        if self._status[2]:
            self._keep_fences(FENCED_RUNS)
            self._begin()
            exchange.send(self._own_pieces[0], ())  # The inputs are all in place by now.
            if not self._launch_all():
                return
            self._queue.finish()
            exchange.receive(outputs, views)
        self._is_settled = not any(self._status.data)
        if self._fenced_runs:
            self._keep_fences(self._fenced_runs - 1)

    def _keep_fences(self, runs: int) -> None:
        if bool(runs) != bool(self._fenced_runs):
            for kernel in self._kernels:
                kernel.set_arg(_FENCED_ARGUMENT, np.uint32(bool(runs)))
        self._fenced_runs = runs

    def _begin(self) -> None:
        if not self._is_settled:
            self._fill(range(self._segment.status, self._segment.status + _STATUS_BYTES), 0)
            self._fill(self._exchange.layout.poisoned, -1)
            self._status[:] = 0
        self._is_settled = False
        self._exchange.lower_flags()

    def bind(self, ports: Sequence[int]) -> BoundRun:
        places = [(self._segment.inputs + self._segment.outputs)[port] for port in ports]
        inputs, outputs = self._exchange.pieces([place.span for place in places])
        expected = [(place.shape, place.dtype, True) for place in places]
        input_count = sum(port < len(self.inputs) for port in ports)

        def run(arrays: tuple[Any, ...]) -> int:
            found = [
                type(each) is np.ndarray and (each.shape, each.dtype, each.flags.c_contiguous)
                for each in arrays
            ]
            if found != expected or not all(each.flags.writeable for each in arrays[input_count:]):
                return UNFIT_ARRAYS
            with self._running:
                self._run_exchanging(inputs, outputs, arrays)
            if not self._is_settled:
                self._control.check()
                self._check()
            return 0

        return run

    def run_timed(self) -> list[tuple[int, int]]:
        with self._running:
            self._queue.finish()
        self._status[:], self._is_settled = 0, False
        return super().run_timed()
