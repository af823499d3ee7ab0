"""Runs cases on a Dask cluster whose machines see the packages at the same paths as this one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from neurun import ConfigError
from nnpackage_run.suite.cases import FAILED, Case, Result
from nnpackage_run.suite.workers import Setup, run_isolated

CONNECT_SECONDS = 20


def run_on_cluster(cases: Sequence[Case], setup: Setup, address: str) -> Iterator[tuple[Case, Result]]:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise ConfigError("--scheduler needs Dask", "install this package's `distributed` extra") from error
    try:
        client = Client(address, timeout=CONNECT_SECONDS)
        client.wait_for_workers(1, timeout=CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot use the Dask scheduler at {address}: {error}") from error
    with client:
        # Not pure: Dask must not answer with the result of an earlier run of the same case.
        futures = client.map(run_isolated, cases, setup=setup, pure=False)
        by_key = {future.key: case for future, case in zip(futures, cases, strict=True)}
        for future in as_completed(futures):
            try:
                result = future.result()
            except Exception as error:  # Dask has already retried the cases of a worker that was lost.
                result = Result(FAILED, [f"the cluster could not run it: {type(error).__name__}: {error}"])
            yield by_key[future.key], result
