"""The opencl backend beside torch.compile under CUDA graphs: python -m benchmarks.gpu MODEL...

Each contender has a process of its own. All run at batch 1 from NumPy arrays to new NumPy arrays, in turns.
"""

from __future__ import annotations

import importlib.metadata
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

import neurun
from benchmarks import gpu_worker
from benchmarks.cases import random_samples
from benchmarks.contenders import Contender, Worker, WorkerError
from benchmarks.gpu_torch import styles_for
from benchmarks.tables import mean_ratio, milliseconds, print_head, print_row, times
from benchmarks.worker import Arrays

TOLERANCES = {"float32": 5e-5, "float16": 2e-2}  # As a share of the largest output.


class Entry(NamedTuple):
    runtime: str
    precision: str
    style: str = ""


class Outcome(NamedTuple):
    seconds: float
    error: float


class Contest:
    """One model and its contenders."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._stack = path, stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (self._inputs,) = random_samples(path, 1)
        np.savez(self._folder / "inputs.npz", *self._inputs)
        self._workers: dict[Entry, Worker] = {}
        self._outputs: dict[Entry, Arrays] = {}
        self._errors: dict[Entry, float] = {}

    def _start(self, entry: Entry) -> None:
        environment = {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # The contenders fill the cores already.
        }
        options = {"precision": entry.precision, "style": entry.style} if entry.style else {}
        if entry.runtime == "opencl":
            environment["NEURUN_CACHE_DIR"] = str(self._folder / "cache")
            environment["CUDA_CACHE_DISABLE"] = "1"
            environment["FP16_ENABLE"] = str(int(entry.precision == "float16"))
        contender = Contender(entry.runtime, entry.runtime, environment, options, gpu_worker.__file__)
        worker = Worker(contender, self.path, self._folder / "inputs.npz", 1)
        self._workers[entry] = self._stack.enter_context(worker)

    def _leave_out(self, entry: Entry, reason: object) -> None:
        click.echo(f"{self.path.stem}: {' '.join(entry).strip()} is left out: {reason}", err=True)
        del self._workers[entry]

    def _await_outputs(self) -> None:
        for entry in self._workers.keys() - self._outputs.keys():
            try:
                self._outputs[entry] = self._workers[entry].ready()
            except WorkerError as error:
                self._leave_out(entry, error)

    def start_cold(self) -> float | None:
        """The seconds from starting our process to its first result, with both caches empty."""
        began = time.perf_counter()
        self._start(Entry("opencl", "float32"))
        self._await_outputs()
        return time.perf_counter() - began if self._outputs else None

    def start_others(self) -> None:
        self._start(Entry("opencl", "float16"))
        for style in styles_for(neurun.Session(self.path, backend="reference").specialized()):
            for precision in TOLERANCES:
                self._start(Entry("torch", precision, style))

    def check(self) -> None:
        expected = neurun.Session(self.path, backend="reference").run(self._inputs)
        self._await_outputs()
        for entry, outputs in self._outputs.items():
            pairs = zip(outputs, expected, strict=True)
            error = float(
                np.max([np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs])
            )
            self._errors[entry] = error
            if not error <= TOLERANCES[entry.precision]:
                self._leave_out(entry, f"it is off by {error:.1e}")

    def race(self, rounds: int, seconds: float) -> dict[Entry, Outcome]:
        """Each runtime at each precision, in its fastest style."""
        turns = [{entry: each.time(seconds) for entry, each in self._workers.items()} for _ in range(rounds)]
        best: dict[Entry, Outcome] = {}
        for entry in self._workers:
            outcome = Outcome(statistics.median(turn[entry] for turn in turns), self._errors[entry])
            key = entry._replace(style="")
            best[key] = min(best.get(key, outcome), outcome)
        return best


def print_table(contests: list[Contest], colds: list[float | None], rounds: int, seconds: float) -> None:
    device = next(each.device for each in neurun.list_backends() if each.name == "opencl")
    print_head(
        f"Milliseconds on {device}, beside torch.compile of PyTorch {importlib.metadata.version('torch')}",
        *("Model", "Ours", "PyTorch f32", "Speed-up", "Ours, FP16", "PyTorch f16", "Speed-up"),
        *("Our error", "PyTorch's", "Ours, FP16", "PyTorch's", "Our first result, s"),
    )
    ratios: dict[str, list[float | None]] = {precision: [] for precision in TOLERANCES}
    for contest, cold in zip(contests, colds, strict=True):
        outcomes, speeds, errors = contest.race(rounds, seconds), [], []
        for precision, column in ratios.items():
            ours, theirs = pair = [outcomes.get(Entry(runtime, precision)) for runtime in ("opencl", "torch")]
            column.append(theirs.seconds / ours.seconds if ours and theirs else None)
            speeds += [*(milliseconds(each.seconds) if each else None for each in pair), times(column[-1])]
            errors += [f"{each.error:.0e}" if each else None for each in pair]
        print_row(contest.path.stem, *speeds, *errors, cold and f"{cold:.1f}")
    exact, half = map(mean_ratio, ratios.values())
    print_row("Geometric mean", "", "", exact, "", "", half, *[""] * 5)


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=5, help="Turns that each contender gets.")
@click.option("--seconds", default=0.04, help="The length of a turn.")
def main(models: tuple[Path, ...], rounds: int, seconds: float) -> None:
    with ExitStack() as stack:
        contests = [Contest(path, stack) for path in models]
        colds = [contest.start_cold() for contest in contests]  # One at a time, on an idle machine.
        for contest in contests:
            contest.start_others()
        for contest in contests:
            contest.check()
        print_table(contests, colds, rounds, seconds)


if __name__ == "__main__":
    main()
