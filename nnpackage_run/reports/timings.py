"""The times and the memory of a run, as upstream's table and CSV."""

import io
import math
from collections.abc import Iterator

from nnpackage_run.measure.memory import Memory
from nnpackage_run.measure.phases import EXECUTE, LOAD, PHASES, PREPARE, Measurements
from nnpackage_run.terminal import printable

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


def run_lines(measured: Measurements) -> Iterator[str]:
    for kind, times in (("warmup", measured.warmups), ("run", measured.runs)):
        for number, milliseconds in enumerate(times, 1):
            yield f"... {kind} {number} takes {round(milliseconds, 3):g} ms"


def table_lines(measured: Measurements) -> Iterator[str]:
    geomean = math.exp(math.fsum(math.log(max(run, 1e-6)) for run in measured.runs) / len(measured.runs))
    figures = {"MEAN": measured.phases[EXECUTE], "MAX": max(measured.runs), "MIN": min(measured.runs)}
    yield RULE
    for name in PHASES:
        yield f"{name:<12} takes {measured.phases[name]:.3f} ms"
    for name, milliseconds in (figures | {"GEOMEAN": geomean}).items():
        yield f"- {name:<9}:  {milliseconds:.3f} ms"
    yield RULE
    if measured.poller is None:
        return
    rows = measured.memory()
    for kind in Memory._fields:
        yield kind.upper()
        yield from (f"- {name:<12} takes {getattr(row, kind)} kb" for name, row in rows.items())
        yield RULE
    before, after = measured.poller.before.hwm, rows["PEAK"].hwm
    yield f"Used Peak Memory : {after - before} kb"
    yield f"- HWM after run  : {after} kb"
    yield f"- HWM before init: {before} kb"
    yield RULE


def csv_report(measured: Measurements, model: str, backend: str) -> bytes:
    import csv

    phases, runs = measured.phases, measured.runs
    times = phases[LOAD], phases[PREPARE], min(runs), max(runs), phases[EXECUTE]
    memory = [kb for column in zip(*measured.memory().values(), strict=True) for kb in column]
    row = [_as_text(model), _as_text(backend), *(f"{milliseconds:g}" for milliseconds in times), *memory]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([CSV_HEADER, row])
    return text.getvalue().encode()


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return ("'" if name.lstrip().startswith(("=", "+", "-", "@")) else "") + printable(name)
