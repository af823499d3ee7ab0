"""Samples the process's memory while a phase runs."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from neurun.system import resident_kilobytes

POLL_SECONDS = 0.005


class Memory(NamedTuple):
    """In kB."""

    rss: int = 0
    hwm: int = 0
    pss: int = 0

    def highest(self, other: Memory) -> Memory:
        return Memory(*map(max, self, other))


def sample_memory() -> Memory:
    return Memory(*resident_kilobytes())


class MemoryPoller:
    def __init__(self) -> None:
        self.before = sample_memory()
        self.phases: dict[str, Memory] = {}

    @contextmanager
    def watch(self, phase: str) -> Iterator[None]:
        finished = threading.Event()

        def record() -> None:
            self.phases[phase] = sample_memory().highest(self.phases.get(phase, Memory()))

        def poll() -> None:
            while not finished.wait(POLL_SECONDS):
                record()

        poller = threading.Thread(target=poll, daemon=True)
        poller.start()
        try:
            yield
        finally:
            finished.set()
            poller.join()
        record()  # A phase may be shorter than the polling interval.
