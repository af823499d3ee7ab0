"""Times the phases of a run, and prints them as upstream's table and CSV."""

from __future__ import annotations

import io
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from nnpackage_run.measure.memory import Memory, MemoryPoller
from nnpackage_run.terminal import ProgressBar, printable

if TYPE_CHECKING:
    import numpy as np

    from neurun import Session

PHASES = LOAD, PREPARE, EXECUTE = "MODEL_LOAD", "PREPARE", "EXECUTE"
RULE = "=" * 35
CSV_HEADER = [
    *("Model", "Backend", "ModelLoad_Time", "Prepare_Time"),
    *("Execute_Time_Min", "Execute_Time_Max", "Execute_Time_Mean"),
    *(
        f"{row}_{kind}"
        for kind in ("RSS", "HWM", "PSS")
        for row in ("ModelLoad", "Prepare", "Execute", "Peak")
    ),
]


class Measurements:
    """Times are in milliseconds."""

    def __init__(self, poll_memory: bool) -> None:
        self.phases: dict[str, float] = {}
        self.warmups: list[float] = []
        self.runs: list[float] = []
        self.device_kb = 0
        self._poller = MemoryPoller() if poll_memory else None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with self._watch(name):
            start = time.perf_counter_ns()
            yield
            self.phases[name] = (time.perf_counter_ns() - start) / 1e6

    def warm_up(self, session: Session, inputs: Sequence[np.ndarray], count: int) -> None:
        """Memory is sampled here, so that the sampling never disturbs a timed run."""
        if count := max(count, self._poller is not None):
            state = session.save_state()
            with self._watch(EXECUTE):
                _repeat(session, inputs, count, self.warmups, ProgressBar("warming up"))
            session.restore_state(state)

    def execute(
        self, session: Session, inputs: Sequence[np.ndarray], count: int, delay_us: int
    ) -> list[np.ndarray]:
        outputs = _repeat(session, inputs, count, self.runs, ProgressBar("running"), delay_us)
        self.phases[EXECUTE] = math.fsum(self.runs) / count
        return outputs

    def _watch(self, name: str) -> AbstractContextManager[None]:
        return self._poller.watch(name) if self._poller else nullcontext()

    def memory(self) -> dict[str, Memory]:
        """By phase, and their peak; zeros if memory was not polled."""
        if self._poller is None:
            return dict.fromkeys((*PHASES, "PEAK"), Memory())
        rows = dict(self._poller.phases)
        for name in (PREPARE, EXECUTE):
            rss, hwm, pss = rows[name]
            rows[name] = Memory(rss + self.device_kb, hwm + self.device_kb, pss)
        return rows | {"PEAK": Memory(*map(max, *rows.values()))}

    def run_lines(self) -> Iterator[str]:
        for kind, times in (("warmup", self.warmups), ("run", self.runs)):
            for number, milliseconds in enumerate(times, 1):
                yield f"... {kind} {number} takes {round(milliseconds, 3):g} ms"

    def table(self) -> Iterator[str]:
        geomean = math.exp(math.fsum(math.log(max(run, 1e-6)) for run in self.runs) / len(self.runs))
        figures = {"MEAN": self.phases[EXECUTE], "MAX": max(self.runs), "MIN": min(self.runs)}
        yield RULE
        for name in PHASES:
            yield f"{name:<12} takes {self.phases[name]:.3f} ms"
        for name, milliseconds in (figures | {"GEOMEAN": geomean}).items():
            yield f"- {name:<9}:  {milliseconds:.3f} ms"
        yield RULE
        if self._poller is None:
            return
        rows = self.memory()
        for kind in Memory._fields:
            yield kind.upper()
            yield from (f"- {name:<12} takes {getattr(row, kind)} kb" for name, row in rows.items())
            yield RULE
        before, after = self._poller.before.hwm, rows["PEAK"].hwm
        yield f"Used Peak Memory : {after - before} kb"
        yield f"- HWM after run  : {after} kb"
        yield f"- HWM before init: {before} kb"
        yield RULE

    def csv(self, model: str, backend: str) -> bytes:
        import csv

        times = self.phases[LOAD], self.phases[PREPARE], min(self.runs), max(self.runs), self.phases[EXECUTE]
        memory = [kb for column in zip(*self.memory().values(), strict=True) for kb in column]
        row = [_as_text(model), _as_text(backend), *(f"{milliseconds:g}" for milliseconds in times), *memory]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([CSV_HEADER, row])
        return text.getvalue().encode()


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return ("'" if name.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(name)


def _repeat(
    session: Session,
    inputs: Sequence[np.ndarray],
    count: int,
    times: list[float],
    progress: ProgressBar,
    delay_us: int = 0,
) -> list[np.ndarray]:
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
