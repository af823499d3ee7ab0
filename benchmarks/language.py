"""A language model's prefill, its tokens and its memory, beside LiteRT's CompiledModel."""

import statistics
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import language_worker
from benchmarks.contenders import LITERT, NEURUN, Worker
from benchmarks.race import Pace
from benchmarks.tables import milliseconds, print_head, print_row, times

EARLY_POSITION = 160
ROUGHNESS = 0.1  # Of the logits' root mean square: each runtime rounds hybrid products in its own way.
OURS, THEIRS = (replace(each, script=language_worker.__file__) for each in (NEURUN, LITERT))


def read_seconds(size: int, threads: int) -> float:
    """For so many threads to do nothing but read as many bytes, again and again."""
    parts = np.array_split(np.ones(size // 8, np.uint64), threads)
    with ThreadPoolExecutor(threads) as pool:
        return statistics.median(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=25))


def _row(path: Path, threads: int, pace: Pace) -> bool:
    with Worker(OURS, path, Path(), threads) as cold:  # It fills the cache, so that compiling is no part.
        cold.receive()
    with ExitStack() as stack:
        ours, theirs = workers = [
            stack.enter_context(Worker(each, path, Path(), threads)) for each in (OURS, THEIRS)
        ]
        (actual,), (expected,) = ours.ready(), theirs.ready()
        if not np.linalg.norm(actual - expected) <= ROUGHNESS * np.linalg.norm(expected):
            print_row(path.stem, "the logits differ from LiteRT's")
            return False

        def measured(worker: Worker, prefill: bool, start: int, seconds: float) -> list[float]:
            worker.send(prefill=prefill, start=start, seconds=seconds)
            return worker.receive()

        capacity, chunk = ours.note["capacity"], ours.note["chunk"]
        for worker in workers:  # A cache of zeros would be one page.
            for start in range(0, capacity - chunk + 1, chunk):
                measured(worker, True, start, 0)
        cells: list[object] = []
        for job in ((True, 0), (False, min(EARLY_POSITION, capacity // 2)), (False, capacity - 1)):
            rounds = np.array(
                [[measured(each, *job, pace.seconds) for each in workers] for _ in range(pace.rounds)]
            )
            own, other = np.median(rounds[..., 0], 0)
            cells += [milliseconds(own), milliseconds(other), times(other / own)]
            if len(cells) == 6:
                cells.append(f"{read_seconds(path.stat().st_size, threads) / own:.0%}")
    print_row(path.stem, *cells, *(round(each) for each in rounds[-1, :, 1]))
    return True


def compare_language(paths: Sequence[Path], threads: int, pace: Pace) -> bool:
    print_head(
        f"Milliseconds and megabytes, on {threads} thread{'s' * (threads > 1)}",
        *("Model", "Prefill", "LiteRT", "Ratio", "Early token", "LiteRT", "Ratio", "Of bandwidth"),
        *("Last token", "LiteRT", "Ratio", "Peak MB", "LiteRT"),
    )
    passed = [_row(path, threads, pace) for path in paths]
    return all(passed)
