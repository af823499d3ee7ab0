"""Inputs whose unknown dimensions change from run to run, from an empty cache and from a warm one."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import neurun
from benchmarks.cases import Case
from benchmarks.contenders import WorkerError
from benchmarks.tables import milliseconds, print_head, print_row, times
from benchmarks.worker import Arrays
from nnpackage_run.tensors.inputs import random_inputs
from nnpackage_run.tensors.random_stream import RandomStream

# How many of 200 English sentences have each number of tokens.
SENTENCES = {
    **dict(enumerate([1, 1, 7, 6, 6, 4, 8, 11, 6, 5, 7, 9, 8, 12, 3, 13, 7, 8, 7, 1, 7, 7, 2, 4, 1, 1], 7)),
    **dict(enumerate([4, 4, 4, 3, 2, 0, 3, 3, 3, 1, 1, 1, 2, 0, 2, 2, 1, 0, 3, 1, 0, 0, 1, 3, 1], 33)),
    **{64: 1, 65: 1, 90: 1},
}
BATCHES = dict.fromkeys(range(1, 9), 5)


def _runs(case: Case) -> list[Arrays]:
    """Sentences if a later axis is unknown, or else batches. Other unknown axes keep their stored size."""
    infos = case.description.inputs
    later = any(-1 in info.signature[1:] for info in infos)
    counts = SENTENCES if later else BATCHES

    def shapes(size: int) -> list[list[int]]:
        return [
            [
                size if info.signature[axis : axis + 1] == (-1,) and bool(axis) == later else stored
                for axis, stored in enumerate(info.shape)
            ]
            for info in infos
        ]

    with neurun.Session(case.path, backend="reference") as session:
        session.prepare(shapes(max(counts)))
        largest = [
            np.ones_like(array) if array.dtype.kind == "i" and array.itemsize > 2 and not limits else array
            for array, limits in zip(
                random_inputs(session, RandomStream()), session.input_ranges(), strict=True
            )
        ]  # An integer that indexes nothing is taken for a mask.
    sizes = np.random.default_rng(0).permutation(np.repeat(list(counts), list(counts.values())))
    return [
        [array[tuple(map(slice, shape))].copy() for array, shape in zip(largest, shapes(size), strict=True)]
        for size in sizes
    ]


def _measure(runtime: str, case: Case, threads: int, folder: Path, cache: str) -> tuple[float, list[Arrays]]:
    script, result = Path(__file__).with_name("lengths_script.py"), folder / "result"
    command = [sys.executable, "-P", script, runtime, case.path, threads, folder / "inputs", result]
    environment = os.environ | {"NEURUN_CACHE": "1", "NEURUN_CACHE_DIR": cache}
    done = subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise WorkerError(done.stderr.strip().rpartition("\n")[2])
    return pickle.loads(result.read_bytes())


def _round(case: Case, threads: int, folder: Path) -> list[float]:
    """Our seconds from an empty cache and a warm one, LiteRT's, and the cache's bytes."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        results = [_measure(each, case, threads, folder, cache) for each in ("neurun", "neurun", "litert")]
        size = sum(each.stat().st_size for each in Path(cache).iterdir())
    for *ours, theirs in zip(*(outputs for _, outputs in results), strict=True):
        if problem := max(case.difference(each, theirs) for each in ours):
            raise WorkerError(problem)
    return [*(seconds for seconds, _ in results), size]


def compare_lengths(cases: Sequence[Case], threads: int, rounds: int) -> bool:
    print_head(
        f"Milliseconds to load a model and run it at changing sizes; threads: {threads}.",
        *("Model", "Runs", "Empty cache", "Warm cache", "LiteRT", "LiteRT / warm", "Cache / model"),
    )
    passed = []
    for case in (each for each in cases if any(-1 in info.signature for info in each.description.inputs)):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "inputs").write_bytes(pickle.dumps(runs := _runs(case)))
            try:
                measured = [_round(case, threads, Path(folder)) for _ in range(rounds)]
            except WorkerError as error:
                print_row(case.name, len(runs), None, None, None, None, error)
                passed.append(False)
                continue
        cold, warm, theirs, size = map(statistics.median, zip(*measured, strict=True))
        ratios = theirs / warm, size / case.path.stat().st_size
        print_row(case.name, len(runs), *map(milliseconds, (cold, warm, theirs)), *map(times, ratios))
        passed.append(True)
    return bool(passed) and all(passed)
