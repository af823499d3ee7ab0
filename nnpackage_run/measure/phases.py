"""Times the phases of a run."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from neurun import Session
from nnpackage_run.measure.memory import Memory, MemoryPoller
from nnpackage_run.terminal import ProgressBar

if TYPE_CHECKING:
    import numpy as np

    from nnpackage_run.sessions import AnySession

PHASES = LOAD, PREPARE, EXECUTE = "MODEL_LOAD", "PREPARE", "EXECUTE"


class Measurements:
    """Times are in milliseconds."""

    def __init__(self, poll_memory: bool) -> None:
        self.phases: dict[str, float] = {}
        self.warmups: list[float] = []
        self.runs: list[float] = []
        self._total_ms = 0.0
        self.device_kb = 0
        self.poller = MemoryPoller() if poll_memory else None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with self._watch(name):
            start = time.perf_counter_ns()
            yield
            self.phases[name] = (time.perf_counter_ns() - start) / 1e6

    def warm_up(self, session: AnySession, inputs: Sequence[np.ndarray], count: int) -> None:
        """Memory is sampled here, so that the sampling never disturbs a timed run."""
        if count := max(count, self.poller is not None):
            with self._watch(EXECUTE):
                _repeat(session, inputs, count, self.warmups, ProgressBar("warming up"))
            session.reset()

    def execute(
        self, session: AnySession, inputs: Sequence[np.ndarray], count: int, delay_us: int
    ) -> list[np.ndarray]:
        outputs = _repeat(session, inputs, count, self.runs, ProgressBar("running"), delay_us)
        self._total_ms += math.fsum(self.runs[-count:])
        self.phases[EXECUTE] = self._total_ms / len(self.runs)
        return outputs

    def _watch(self, name: str) -> AbstractContextManager[None]:
        return self.poller.watch(name) if self.poller else nullcontext()

    def memory(self) -> dict[str, Memory]:
        """By phase, and their peak; zeros if memory was not polled."""
        if self.poller is None:
            return dict.fromkeys((*PHASES, "PEAK"), Memory())
        rows = dict(self.poller.phases)
        for name in (PREPARE, EXECUTE):
            rss, hwm, pss = rows[name]
            rows[name] = Memory(rss + self.device_kb, hwm + self.device_kb, pss)
        return rows | {"PEAK": Memory(*map(max, *rows.values()))}


def _repeat(
    session: AnySession,
    inputs: Sequence[np.ndarray],
    count: int,
    times: list[float],
    progress: ProgressBar,
    delay_us: int = 0,
) -> list[np.ndarray]:
    if not isinstance(session, Session):  # A board has its own clock.
        outputs, own_times = session.run_timed(inputs, count, delay_us, progress)
        times += own_times
        return outputs
    run, clock = session.run, time.perf_counter_ns
    for done in range(1, count + 1):
        outputs = []  # Frees the last run's arrays outside the timing, for this run to reuse.
        start = clock()
        outputs = run(inputs)
        times.append((clock() - start) / 1e6)
        progress(done, count)
        if delay_us > 0 and done < count:
            time.sleep(delay_us / 1e6)
    return outputs
