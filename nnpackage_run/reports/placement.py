"""Where a session's operators ran, as text for `--plan` and with the times for `--json`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nnpackage_run.measure.phases import LOAD, PREPARE, Measurements
from nnpackage_run.terminal import counted, table

if TYPE_CHECKING:
    from neurun import Session
    from nnpackage_run.reports.profile import Profile
    from nnpackage_run.tensors.compare import Comparison


def operator_list(indices: Sequence[int], kinds: Mapping[int, str], most: int = 4) -> str:
    named = [f"@{index} {kinds[index]}" for index in indices[:most]]
    return ", ".join(named) + (f" and {len(indices) - most} more" if len(indices) > most else "")


def operator_kinds(session: Session) -> dict[int, str]:
    return {placed.index: placed.op for placed in session.placement}


def plan_lines(session: Session) -> Iterator[str]:
    rows = []
    for placed in session.placement:
        remarks = [placed.reason, placed.origin, "" if placed.ran else "needs no kernel"]
        rows.append((placed.index, placed.op, placed.backend, "; ".join(filter(None, remarks))))
    yield from table(("index", "operator", "backend", "why"), rows)
    kinds = operator_kinds(session)
    for number, segment in enumerate(session.segments):
        yield ""
        work = f"{counted(len(segment.operators), 'operator')} in {counted(len(segment.kernels), 'kernel')}"
        yield f"segment {number} on {segment.backend}: {work}"
        for kernel in segment.kernels:
            yield f"  {kernel.name}: {operator_list(kernel.operators, kinds)}".rstrip(": ")
    if session.transfers:
        yield ""
        yield from table(("transferred tensor", "bytes", "from", "to"), session.transfers)


def json_report(
    session: Session, measured: Measurements, profile: Profile | None, comparison: Comparison | None
) -> bytes:
    report: dict[str, Any] = {
        "model_load_ms": measured.phases[LOAD],
        "prepare_ms": measured.phases[PREPARE],
        "warmup_ms": measured.warmups,
        "execute_ms": measured.runs,
        "threads": session.threads,
        "devices": session.devices,
        "device_bytes": session.device_bytes,
        "operators": [placed._asdict() for placed in session.placement],
        "segments": [
            segment._asdict() | {"kernels": [kernel._asdict() for kernel in segment.kernels]}
            for segment in session.segments
        ],
        "transfers": [transfer._asdict() for transfer in session.transfers],
    }
    if (memory := measured.memory())["PEAK"].rss:
        report["memory_kb"] = {phase.lower(): row._asdict() for phase, row in memory.items()}
    if profile:
        report["profile"] = profile.as_json()
    if comparison:
        report["comparison"] = comparison.as_json()
    return f"{json.dumps(report, indent=2)}\n".encode()
