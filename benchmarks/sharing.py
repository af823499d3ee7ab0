"""What threads gain by sharing one session, with one core each."""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import neurun
from benchmarks.cases import Case
from benchmarks.race import Pace
from benchmarks.tables import mean_ratio, print_head, print_row, times


def _runs_per_second(session: neurun.Session, case: Case, callers: int, seconds: float) -> float:
    def call(_: int) -> float:
        runs, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            session.run(case.inputs)
            runs += 1
        return runs / elapsed

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(call, range(callers)))


def compare_sharing(cases: Sequence[Case], callers: int, pace: Pace) -> bool:
    print_head(
        f"Runs a second of one session with threads=1, called by one thread and by {callers}.",
        *("Model", "Alone", "Together", "Gain"),
    )
    gains = []
    for case in cases:
        with neurun.Session(case.path, threads=1) as session, ThreadPoolExecutor(callers) as pool:
            results = pool.map(session.run, [case.inputs] * 2 * callers)
            if problem := max(map(case.mismatch, results)):
                print_row(case.name, None, None, problem)
                continue
            rounds = [
                [_runs_per_second(session, case, count, pace.seconds) for count in (1, callers)]
                for _ in range(pace.rounds)
            ]
        alone, together = map(statistics.median, zip(*rounds, strict=True))
        gains.append(together / alone)
        print_row(case.name, f"{alone:.1f}", f"{together:.1f}", times(gains[-1]))
    print_row("**Geometric mean**", "", "", mean_ratio(gains))
    return len(gains) == len(cases)
