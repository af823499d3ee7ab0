from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import click

import neurun
from nnpackage_run import files, flags
from nnpackage_run.errors import FAILURE, MISMATCH, UsageError
from nnpackage_run.plugins import load_plugins
from nnpackage_run.reports.junit import junit_xml
from nnpackage_run.sessions import chosen_board
from nnpackage_run.suite.cases import DIFFERS, FAILED, PASSED, SKIPPED, UPDATED, Case, Result, find_packages
from nnpackage_run.suite.workers import Setup, run_locally
from nnpackage_run.tensors.compare import Tolerance
from nnpackage_run.terminal import ProgressBar, notify, show, show_json


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--backends", metavar="A,B", help="Run each package on each of these, ignoring OP_BACKEND_*.")
@click.option("--strict", is_flag=True, help="Fail a case if the backend lacks one of its operators.")
@click.option(
    "--jobs",
    "-j",
    type=flags.POSITIVE,
    metavar="N",
    help="Cases at once; default: the cores, or 1 on a board.",
)
@click.option(
    "--timeout", type=flags.SECONDS, default=300, metavar="SECONDS", help="For each case; default: 300."
)
@click.option("--skip", multiple=True, metavar="PATTERN", help="Skip NAME or NAME:BACKEND; * is a wildcard.")
@click.option("--skip-list", "--skip_list", metavar="FILE", help="A pattern a line, with a reason after #.")
@flags.tolerance_options
@click.option(
    "--update", is_flag=True, help="Write each expected.h5, and a random input.h5 if it is missing."
)
@click.option("--junit", metavar="FILE", help="Write the results as JUnit XML.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the cases on this Dask cluster.")
@flags.optional("--signature", metavar="KEY", help="The entry point; default: the one that each case names.")
@flags.board_options
@flags.plugin_option
@flags.json_flag
def test(
    paths: tuple[str, ...],
    backends: str | None,
    strict: bool,
    jobs: int | None,
    timeout: float,
    skip: tuple[str, ...],
    skip_list: str | None,
    update: bool,
    junit: str | None,
    scheduler: str | None,
    signature: str | None,
    target: str | None,
    launcher: str | None,
    plugins: tuple[str, ...],
    as_json: bool,
    **tolerance: Any,
) -> int:
    """Run the packages under each PATH against their goldens.

    A package's test case is metadata/tc/input.h5 and expected.h5. Finding no package is a failure, and so
    is skipping them all.
    """
    files.require(*paths, skip_list)
    board = chosen_board(target, launcher, {"--backends": backends, "--scheduler": scheduler})
    load_plugins(plugins)  # Here a broken one is one error, instead of a crash in each case.
    names: Sequence[str | None] = [None] if backends is None else _backend_names(backends, scheduler is None)
    if update and len(names) > 1:
        raise UsageError("--update writes one set of goldens", "name one backend")
    packages = _packages(paths)
    files.check_destinations([junit], [*packages, skip_list, *plugins])
    cases = [
        Case(path, name, Tolerance(**tolerance), update, strict, signature, board)
        for path in packages
        for name in names
    ]

    skips = dict.fromkeys(skip, "") | (_read_skip_list(skip_list) if skip_list else {})
    results = {case: result for case in cases if (result := _skipped(case, skips))}
    progress = ProgressBar("testing")
    pending = [case for case in cases if case not in results]
    for case, result in _run(pending, plugins, timeout, jobs, scheduler):
        results[case] = result
        progress(len(results), len(cases))
    results = {case: results[case] for case in cases}

    if junit:
        files.write_file(junit, junit_xml(results))
    counts = Counter(result.status for result in results.values())
    if as_json:
        rows = [
            {"package": case.path, "backend": case.backend, **each._asdict()}
            for case, each in results.items()
        ]
        show_json({"counts": counts, "cases": rows})
    else:
        for case, result in results.items():
            title = "  ".join([f"{result.status.upper():<8}{case.name}", *map("({})".format, result.notices)])
            show(title, *(f"{'':8}{line}" for line in result.details))
        show(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    if counts[FAILED] or counts[DIFFERS]:
        return FAILURE if counts[FAILED] else MISMATCH
    if not counts[PASSED] + counts[UPDATED]:
        raise UsageError("every case was skipped, so nothing was tested")
    return 0


def _backend_names(text: str, local: bool) -> list[str]:
    spellings: dict[str, str] = {}
    for spelling in text.replace(";", ",").split(","):
        name = neurun.canonical_backend(spelling.strip())
        if name in spellings:
            raise UsageError(f"{spellings[name]} and {spelling} are both the {name} backend", "name it once")
        spellings[name] = spelling
        if local:
            backend = neurun.describe_backend(name)
            if backend.problem:
                raise neurun.ConfigError(f"the {name} backend is unavailable: {backend.problem}")
            notify(f"note: {name} runs on {backend.device}")
    return list(spellings)


def _packages(paths: Sequence[str]) -> list[str]:
    packages: dict[str, str] = {}
    for path in paths:
        found = list(find_packages(path))
        if not found:
            raise UsageError(f"there is no package under {path}", "a package has metadata/MANIFEST")
        for package in found:
            packages.setdefault(os.path.realpath(package), package)
    return list(packages.values())


def _read_skip_list(path: str) -> dict[str, str]:
    raw = Path(path).read_bytes()
    lines = (line.partition("#") for line in raw.decode(json.detect_encoding(raw), "replace").splitlines())
    return {pattern.strip(): reason.strip() for pattern, _, reason in lines if pattern.strip()}


def _skipped(case: Case, skips: dict[str, str]) -> Result | None:
    names = [case.path, os.path.basename(os.path.abspath(case.path))]
    names += [f"{name}:{case.backend}" for name in names if case.backend]
    for pattern, reason in skips.items():
        if any(name == pattern.rstrip("/") or fnmatchcase(name, pattern) for name in names):
            return Result(SKIPPED, [reason or f"it matches {pattern!r} in the skip list"])
    return None


def _run(
    cases: Sequence[Case], plugins: tuple[str, ...], timeout: float, jobs: int | None, scheduler: str | None
) -> Iterator[tuple[Case, Result]]:
    environment = neurun.environment_settings()
    if scheduler:
        from nnpackage_run.suite.cluster import run_on_cluster

        return run_on_cluster(cases, Setup(os.getcwd(), environment, plugins, timeout), scheduler)
    if any(case.board for case in cases):  # This machine's cores say nothing of the board's.
        return run_locally(cases, Setup(os.getcwd(), environment, plugins, timeout), jobs or 1)
    cores = neurun.usable_cores()
    jobs = max(1, min(jobs or cores, len(cases)))
    environment.setdefault("NUM_THREADS", str(max(1, cores // jobs)))
    return run_locally(cases, Setup(os.getcwd(), environment, plugins, timeout), jobs)
