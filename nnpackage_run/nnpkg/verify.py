from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import click
import numpy as np

import neurun
from neurun import analysis
from nnpackage_run import files, flags
from nnpackage_run.errors import MISMATCH, UsageError
from nnpackage_run.plugins import load_plugins
from nnpackage_run.suite.building import golden_files, manifest_file, write_folder
from nnpackage_run.tensors.data_set import DataSet, given_or_default
from nnpackage_run.terminal import ProgressBar, counted, notify, show, show_json


@click.command()
@click.argument("path", metavar="PACKAGE")
@click.option("--backend", metavar="NAME", help="The backend to check, as OP_BACKEND_ALLOPS.")
@flags.samples_options
@flags.seed_option
@click.option("--save", metavar="DIR", help="Write the faulty piece as a small package, with its inputs.")
@flags.signature_option
@flags.force_float_option
@flags.plugin_option
@flags.json_flag
def verify(
    path: str,
    load: str | None,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    seed: int,
    save: str | None,
    plugins: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> int:
    """Find the first kernel that disagrees with the reference backend.

    It also finds the first NaN or infinity. It needs no goldens, and checks the placement that the
    environment and the package choose. Exit status 3 means that it found something.
    """
    files.require(path, load)
    if save and os.path.lexists(save) and (not os.path.isdir(save) or os.listdir(save)):
        raise UsageError(f"{save} exists", "--save needs a new or an empty folder")
    load_plugins(plugins)
    samples = DataSet.of(load, mean, std)
    names = samples.names if samples else [""]
    several = len(names) > 1
    with neurun.Session(path, progress=ProgressBar("compiling"), **options) as session:
        given = given_or_default(session, samples, seed, "verifying")
        verdict, last = _first_finding(path, given, None if several else ProgressBar("verifying"), options)
    notify(*(f"note: {notice}" for notice in verdict.notices))

    finding = verdict.fault or verdict.non_finite
    culprit = names[last] if finding and several else None
    if not finding and not verdict.kernels:
        raise UsageError("nothing was verified: no operator runs on a backend but reference", "see --backend")
    saved = None
    if save and finding and finding.piece:
        _save(finding.piece, saved := save)
    if as_json:
        findings = {"fault": _as_json(verdict.fault), "non_finite": _as_json(verdict.non_finite)}
        show_json(verdict._asdict() | findings | {"saved": saved, "sample": culprit})
    else:
        show(*_lines(verdict, saved))
        if several:
            show(f"The sample is {culprit}." if culprit else f"All {len(names):,} samples were checked.")
    return MISMATCH if finding else 0


def _first_finding(
    path: str, samples: Iterable[list[np.ndarray]], progress: ProgressBar | None, options: dict[str, Any]
) -> tuple[analysis.Verdict, int]:
    """The verdict on the first sample with a finding, or else on the last; and that sample's position."""
    rounding = 0.0
    for position, inputs in enumerate(samples):  # noqa: B007
        verdict = analysis.verify(path, inputs, on_piece=progress, **options)
        rounding = max(rounding, verdict.rounding)
        if verdict.fault or verdict.non_finite or not verdict.kernels:
            break
    return verdict._replace(rounding=rounding), position


def _lines(verdict: analysis.Verdict, saved: str | None) -> Iterator[object]:
    yield from filter(None, (verdict.fault, verdict.non_finite))
    if saved:
        yield f"The piece is saved in {saved}; nnpkg verify on it shows the same."
    if verdict.kernels and not verdict.fault:
        checked = f"{counted(verdict.kernels, 'kernel')} on {', '.join(verdict.backends)}"
        yield f"No fault in {checked}; rounding reaches {verdict.rounding:.1e} of the largest value."


def _as_json(finding: analysis.Fault | analysis.NonFinite | None) -> dict[str, Any] | None:
    return {key: value for key, value in finding._asdict().items() if key != "piece"} if finding else None


def _save(piece: analysis.Piece, folder: str) -> None:
    config = "".join(f"{key}={value}\n" for key, value in piece.settings.items())
    contents = {
        **manifest_file(["piece.circle"], ["placement.cfg"]),
        **golden_files(piece.inputs, piece.expected, piece.input_names, piece.output_names),
        "piece.circle": piece.to_bytes(),
        "metadata/placement.cfg": config.encode(),
    }
    write_folder(folder, contents)
