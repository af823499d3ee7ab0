"""The placement, the times and any profile or comparison, for `--json`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from nnpackage_run.measure.phases import LOAD, PREPARE, Measurements

if TYPE_CHECKING:
    from nnpackage_run.reports.profile import Profile
    from nnpackage_run.sessions import AnySession
    from nnpackage_run.tensors.compare import OutputComparison
    from nnpackage_run.tensors.labels import Accuracy


def json_report(
    session: AnySession,
    measured: Measurements,
    profile: Profile | None,
    comparison: OutputComparison | None,
    accuracy: Accuracy | None,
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
    if accuracy:
        report["accuracy"] = accuracy.as_json()
    return f"{json.dumps(report, indent=2)}\n".encode()
