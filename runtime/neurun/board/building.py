"""Compiles a `BoardProgram`. A run that finds one in the cache does not import this."""

from __future__ import annotations

from typing import Any

import numpy as np

from neurun.backend.cpu.runtime.segment import CpuSegment
from neurun.board.program import BoardProgram, StampedSegment
from neurun.board.server import segment_steps, served_interface
from neurun.executor.views import placement_of, segment_info
from neurun.export import ExportedModel
from neurun.export.program import all_steps
from neurun.loader import Source


def build_program(source: Source, signature: str | None, **options: Any) -> BoardProgram:
    """`options` are `ExportedModel`'s."""
    exported = ExportedModel(source, name="board", signatures=[signature], **options)
    (entry,) = exported.program.entries
    plan = entry.compiled.plan
    inner = [each for step in all_steps(plan) if step.kind in ("branch", "loop") for each in step.work]
    return BoardProgram(
        [np.frombuffer(chunk, np.uint8) for chunk in exported.executable_of(served_interface)],
        exported.program.target.pointer_bytes,
        entry.inputs,
        entry.outputs,
        entry.compiled.input_ranges[: len(entry.inputs)],
        placement_of(entry.compiled, [plan, *inner]),
        [
            StampedSegment(
                segment_info(step), step.work.image.tables if isinstance(step.work, CpuSegment) else None
            )
            for step in segment_steps(entry)
        ],
    )
