"""A model's static executable beside `nnpackage_run`: its bytes, its speed, its start and its size."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.race import Pace
from benchmarks.startup import LAUNCHER
from benchmarks.tables import mean_ratio, milliseconds, print_head, print_row, times
from neurun.backend.cpu.runtime.segment import CpuSegment
from neurun.export import ExportedModel
from neurun.export.program import all_steps
from neurun.export.storage import JoinedWeights

STARTS = 21


def _output(threads: int, *command: object) -> str:
    environment = os.environ | {"NUM_THREADS": str(threads)}
    return subprocess.run(
        list(map(str, command)), env=environment, capture_output=True, text=True, check=True
    ).stdout


def _least_seconds(table: str) -> float:
    return float(re.findall(r"MIN\s*:\s*([\d.]+)", table)[0]) / 1e3


def _bytes_around(exported: ExportedModel) -> int:
    """All of the executable but the model's own weights, kernels and their tables."""
    steps = (step for entry in exported.program.entries for step in all_steps(entry.compiled.plan))
    images = [step.work.image for step in steps if isinstance(step.work, CpuSegment)]
    own = sum(len(image.code) + sum(table.nbytes for table in image.tables) for image in images)
    return sum(map(len, exported.executable)) - own - JoinedWeights(images).nbytes


def _compare(case: Case, threads: int, pace: Pace, folder: Path) -> tuple[bool, float]:
    exported = ExportedModel(case.path, threads=threads)
    with open(program := folder / "run", "wb") as file:
        file.writelines(exported.executable)
    program.chmod(0o700)
    for position, array in enumerate(case.inputs):
        array.tofile(folder / f"in.{position}")
    commands = {
        name: [*words, "--load:raw", folder / "in", "--dump:raw", folder / name]
        for name, words in (
            ("native", [program]),
            ("python", [Path(sys.executable).with_name("nnpackage_run"), case.path]),
        )
    }
    first, _ = (_least_seconds(_output(threads, *command)) for command in commands.values())
    is_same = all(
        (folder / f"native.{at}").read_bytes() == (folder / f"python.{at}").read_bytes()
        for at in range(len(exported.outputs))
    )
    runs = max(3, round(pace.seconds / max(first, 1e-5)))
    rounds = [
        [_least_seconds(_output(threads, *command, "-w", 2, "-r", runs)) for command in commands.values()]
        for _ in range(pace.rounds)
    ]
    native, python = map(min, zip(*rounds, strict=True))
    launch = sys.executable, "-S", "-c", LAUNCHER, program, "--load:raw", folder / "in"
    start = min(float(_output(threads, *launch).split()[-2]) for _ in range(STARTS))
    figures = *map(milliseconds, (native, python)), times(native / python), milliseconds(start)
    print_row(case.name, "same" if is_same else "DIFFERENT", *figures, f"{_bytes_around(exported) / 1e3:.0f}")
    return is_same, native / python


def compare_exported(cases: Sequence[Case], threads: int, pace: Pace) -> bool:
    print_head(
        f"The exported executable beside nnpackage_run, on {threads} thread(s).",
        *("Model", "Bytes", "Exported, ms", "nnpackage_run", "Ratio", "Whole process", "KB beyond the model"),
    )
    with tempfile.TemporaryDirectory() as folder:
        results = [_compare(case, threads, pace, Path(folder)) for case in cases]
    print_row("**Geometric mean**", "", "", "", mean_ratio(ratio for _, ratio in results), "", "")
    return all(is_same for is_same, _ in results)
