"""Compiles here for an Arm core, and runs the segments there, with the product's own runner and threads.

Compiling under emulation would give the same code, in twenty times the time.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from subprocess import PIPE
from typing import Any, TypeVar
from unittest.mock import patch
from weakref import WeakSet

import numpy as np

from benchmarks.arm import guest, machine
from neurun import system
from neurun.backend.cpu.runtime.segment import CpuSegment
from neurun.plan.backend import Control, Runner

T = TypeVar("T")


class Emulator:
    def __init__(self, core: str, log: Path | None) -> None:
        script = "from benchmarks.arm.guest import serve; serve()"
        self.process = machine.python(core, "-c", script, log=log, stdin=PIPE, stdout=PIPE)
        self.runners: WeakSet[EmulatedRunner] = WeakSet()
        self._lock = threading.Lock()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests
        assert replies
        with self._lock:
            requests.write(pickle.dumps((function, arguments), protocol=5))
            requests.flush()
            reply = pickle.load(replies)
        if isinstance(reply, Exception):
            raise reply
        return reply


class EmulatedRunner(Runner):
    _numbers = count()

    def __init__(self, emulator: Emulator, segment: CpuSegment, control: Control) -> None:
        image = segment.image
        self._emulator, self.segment, self.number = emulator, segment, next(self._numbers)
        arena = np.zeros(image.arena_bytes, np.uint8)  # A variable is one array in both lists.
        ports = [
            np.ndarray(shape, dtype, arena, offset)
            for (shape, dtype), offset in zip(image.port_types, image.tables.ports["offset"], strict=True)
        ]
        self.inputs, self.outputs = ports[: image.input_count], ports[image.input_count :]
        living = {runner.number for runner in emulator.runners}
        emulator.call(guest.load, self.number, segment, control.threads, living)
        emulator.runners.add(self)

    def _run(self, timed: bool) -> Any:
        spans, outputs = self._emulator.call(guest.run, self.number, self.inputs, timed)
        for port, array in zip(self.outputs, outputs, strict=True):
            port[...] = array
        return spans

    def run(self) -> None:
        self._run(timed=False)

    def run_timed(self) -> list[tuple[int, int]]:
        return self._run(timed=True)


@contextmanager
def emulated(core: str, log: Path | None = None) -> Iterator[Emulator]:
    """Meanwhile, this process's `cpu` and `srcn` backends are that core's."""
    emulator = Emulator(core, log)
    with emulator.process:
        processor = emulator.call(guest.processor)
        with (
            patch.multiple(system, processor=lambda: processor, architecture=lambda: "aarch64"),
            patch.object(CpuSegment, "load", lambda *given: EmulatedRunner(emulator, *given)),
        ):
            yield emulator
