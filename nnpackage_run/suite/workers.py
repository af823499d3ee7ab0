"""Runs cases in child processes, so that a crash or a hang fails one case only."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from nnpackage_run.files import abandon_unfinished
from nnpackage_run.plugins import load_plugins
from nnpackage_run.suite.cases import FAILED, Case, Result, run_case


class Setup(NamedTuple):
    """What a worker needs, on whichever machine it starts."""

    folder: str
    environment: dict[str, str]
    plugins: tuple[str, ...]
    timeout: float


class Worker:
    """A process that serves one case after another, since starting it costs more than a small case."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *setup.plugins],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=setup.folder,
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **setup.environment},
                start_new_session=True,  # Ctrl-C is for the parent, whose end ends the workers.
            )
        self._ready = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, case: Case) -> Result:
        start = time.perf_counter()
        try:
            if not self._ready:  # Its imports do not count against the first case.
                self._ready = self._connection.recv()
            self._connection.send(case)
            if self._connection.poll(self.setup.timeout):
                return self._connection.recv()
            problem = f"timed out after {self.setup.timeout:g} s"
        except (EOFError, OSError):
            status = self._process.wait()
            problem = f"crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
        self.stop()
        return Result(FAILED, [problem], time.perf_counter() - start)

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._connection.close()


_thread = threading.local()


def run_isolated(case: Case, setup: Setup) -> Result:
    """Each calling thread keeps one worker, and replaces it when it dies."""
    worker = getattr(_thread, "worker", None)
    if worker is not None and worker.alive and worker.setup != setup:
        worker.stop()
    if worker is None or not worker.alive:
        worker = _thread.worker = Worker(setup)
    return worker.run(case)


def run_locally(cases: Sequence[Case], setup: Setup, jobs: int) -> Iterator[tuple[Case, Result]]:
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(run_isolated, case, setup): case for case in cases}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _serve(connection: Connection, plugins: Sequence[str]) -> None:
    def follow_parent() -> None:
        os.read(0, 1)  # It returns when the parent is gone, however that happened.
        abandon_unfinished()
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    load_plugins(plugins)
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            connection.send(run_case(connection.recv()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2:])
