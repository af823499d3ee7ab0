"""A compiled segment as plain data, and the runner that calls its native interface. Neither needs LLVM."""

from __future__ import annotations

import ctypes
import math
import mmap
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from neurun.backend.cpu.runtime import abi
from neurun.backend.cpu.runtime.abi import Status
from neurun.backend.cpu.runtime.pool import executable, native_runtime, pages
from neurun.backend.cpu.runtime.records import REGION_BITS
from neurun.errors import CancelledError, RangeFault
from neurun.limits import check_bytes
from neurun.plan.backend import BoundRun, Control, Copies, Runner, Segment, StaleSegmentError
from neurun.plan.weights import PackedWeights
from neurun.records import KernelInfo

# Below these, the first run's cold caches and new threads would outweigh it, and a rehearsal costs little.
SHORT_RUN_FLOPS = 200_000_000  # For each thread.
SHORT_RUN_BYTES = 8 << 20
MAX_BOUND_OUTPUTS = 512  # The driver compares each with every other.


class Tables(NamedTuple):
    """See `abi.MODEL`."""

    steps: np.ndarray
    tasks: np.ndarray
    calls: np.ndarray
    arguments: np.ndarray
    ports: np.ndarray


class Image(NamedTuple):
    driver: tuple[bytes, dict[str, int]]  # Its code, and where each function starts.
    code: bytes
    weights: PackedWeights
    relocations: np.ndarray  # Each argument that points into the weights, and where its tensor starts there.
    tables: Tables
    threads: int  # That its tasks were cut for.
    arena_start: int
    arena_bytes: int
    scratch_bytes: int  # For each thread.
    input_count: int
    port_types: list[tuple[tuple[int, ...], str]]  # The shape and dtype of each input, then of each output.
    updated: dict[int, int]  # For each output that is an input updated in place, that input.

    def context_bytes(self, threads: int) -> int:
        return self.arena_start + self.arena_bytes + threads * self.scratch_bytes

    def arguments_for(self, locate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`locate` is told where weights lie in this process, and gives their offsets in their region."""
        arguments, (slots, offsets) = self.tables.arguments.copy(), self.relocations.T
        arguments[slots] += (locate(self.weights.addresses(offsets)) - offsets) << REGION_BITS
        return arguments

    def model_fields(self) -> dict[str, Any]:
        """Those of its `abi.MODEL` but the code and the weights."""
        sizes = ("threads", "input_count", "arena_start", "arena_bytes", "scratch_bytes")
        counts = {"step_count": len(self.tables.steps) - 1, "port_count": len(self.port_types)}
        return {name: getattr(self, name) for name in sizes} | counts | self.tables._asdict()


class CpuSegment(Segment):
    def __init__(self, kernels: list[KernelInfo], image: Image) -> None:
        self.kernels = kernels
        self.image = image

    def load(self, control: Control) -> CpuRunner:
        return CpuRunner(self, control)

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuSegment, (self.kernels, self.image)

    @cached_property
    def mapped(self) -> tuple[np.ndarray, object]:
        """Its `abi.MODEL` in this process, and what that points to."""
        image = self.image
        # The weights lie in several blocks, so their region starts at 0 and their offsets become addresses.
        arguments = image.arguments_for(lambda addresses: addresses)
        fields = image.model_fields() | {"code": executable(image.code), "arguments": arguments}
        return abi.MODEL.new(version=abi.VERSION, **fields), fields


class CpuRunner(Runner):
    def __init__(self, segment: CpuSegment, control: Control) -> None:
        image, mapped = segment.image, segment.mapped
        self._segment, self._control, self._threads = segment, control, min(control.threads, image.threads)
        check_bytes("the model's working memory", size := image.context_bytes(self._threads))
        self._context = context = pages(size)
        self._memory = context[image.arena_start :]
        arrays = [
            np.frombuffer(self._memory, dtype, math.prod(shape), offset).reshape(shape)
            for (shape, dtype), offset in zip(image.port_types, image.tables.ports["offset"], strict=True)
        ]
        self.inputs, self.outputs = arrays[: image.input_count], arrays[image.input_count :]
        for output, source in image.updated.items():
            self.outputs[output] = self.inputs[source]
        self._native = native = native_runtime(*image.driver)
        addresses = [each.ctypes.data for each in (context, mapped[0], native.system, native.pool)]
        initialize = native.function("initialize", *[ctypes.c_void_p] * 5, ctypes.c_ssize_t)
        self.check(initialize(*addresses, ctypes.addressof(control.cancel), self._threads))
        self._run = partial(native.function("run"), ctypes.byref(ctypes.c_char.from_buffer(context.data)))
        weakref.finalize(self, native.release, context, mapped).atexit = False

    def run(self) -> None:
        if (status := self._run()) < 0:
            self.check(status)

    def check(self, status: int) -> None:
        if status < 0:
            raise RangeFault(~status)
        if status == Status.CANCELLED:
            raise CancelledError("the run was cancelled")
        if status == Status.WRONG_VERSION:
            raise StaleSegmentError("the model was compiled for another version of the native interface")

    def bind(self, ports: Sequence[int]) -> BoundRun | None:
        if len(ports) - len(self.inputs) > MAX_BOUND_OUTPUTS:
            return None
        own = self.inputs + self.outputs
        shapes = [np.array(own[port].shape, np.intp) for port in ports]
        rows = [
            (port, id(own[port].dtype.type), len(shape), shape.ctypes.data, own[port].nbytes, 0)
            for port, shape in zip(ports, shapes, strict=True)
        ]
        expected = np.array(rows, abi.EXPECTED_ARRAY.dtype())
        call = abi.ARRAY_CALL.new(
            run=self._native.entries["run"],
            context=self._context,
            array_type=id(np.ndarray),
            object_bytes=object.__basicsize__,
            tuple_bytes=tuple.__basicsize__,
            count=len(ports),
            input_count=sum(port < len(self.inputs) for port in ports),
            expected=expected,
        )
        run = self._native.function("run_arrays", ctypes.c_void_p, ctypes.py_object)
        run.kept_alive = self, call, expected, shapes
        return partial(run, ctypes.c_void_p(call.ctypes.data))

    def repeater(self, condition: np.ndarray, before: Copies, after: Copies) -> Callable[[int], None]:
        rows = [(to.ctypes.data, of.ctypes.data, to.nbytes) for to, of in [*before, *after]]
        copies = np.array(rows, abi.COPY.dtype())
        loop = abi.LOOP.new(
            run=self._native.entries["run"],
            context=self._context,
            condition=condition,
            copies=copies,
            before=len(before),
            copy_count=len(rows),
        )
        repeat, address = self._native.function("repeat", ctypes.c_void_p, ctypes.c_ssize_t), loop.ctypes.data
        repeat.kept_alive = condition, before, after, copies, loop
        return lambda rounds: self.check(repeat(address, rounds))

    def warm_up(self) -> bool:
        image = self._segment.image
        read = [
            *image.weights.parts(image.weights.streamed),
            *(each.view(np.uint8) for each in image.tables),
        ]
        for block in read:
            block.reshape(-1)[:: mmap.PAGESIZE].sum()
        touched = np.ones(len(firsts := self._memory[:: mmap.PAGESIZE]), bool)
        for offset, size, region in image.tables.ports[list(image.updated.values())].tolist():
            if region:  # It may lie elsewhere, and one byte would fill a whole huge page.
                touched[-(-offset // mmap.PAGESIZE) : -(-(offset + size) // mmap.PAGESIZE)] = False
        firsts[touched] = 0
        flops = sum(kernel.flops for kernel in self._segment.kernels) / self._threads
        if flops > SHORT_RUN_FLOPS or sum(each.nbytes for each in [*read, self._memory]) > SHORT_RUN_BYTES:
            return False
        with suppress(RangeFault):
            self.run()
        return True

    def run_timed(self) -> list[tuple[int, int]]:
        tables = self._segment.image.tables
        stamps = np.zeros((len(tables.calls), 2, 2), np.intp)
        context = np.ndarray((), abi.CONTEXT.dtype(), self._context)
        context["times"], context["clock"] = stamps.ctypes.data, time.CLOCK_MONOTONIC
        origin = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        try:
            self.run()
        finally:
            context["times"] = 0
        return kernel_spans(tables, stamps @ [10**9, 1] - origin, len(self._segment.kernels))


def kernel_spans(tables: Tables, times: np.ndarray, kernel_count: int) -> list[tuple[int, int]]:
    """`times` has each call's start and end, which are negative if it was not made.

    Kernels that take turns on bands of rows share their step's time, in proportion to their own.
    """
    steps, tasks, calls, *_ = tables
    spans = [(0, 0)] * kernel_count
    for step in np.split(np.arange(len(calls)), tasks["first_call"][steps[1:-1]]):
        made = step[times[step, 0] >= 0]
        if made.size:
            kernels, which = np.unique(calls["kernel"][made], return_inverse=True)
            busy = np.bincount(which, times[made, 1] - times[made, 0] + 1)
            start, end = times[made].min(), times[made].max()
            edges = (start + (end - start) * np.cumsum([0, *busy]) / busy.sum()).astype(np.int64).tolist()
            for position, kernel in enumerate(kernels):
                spans[kernel] = (edges[position], edges[position + 1])
    return spans
