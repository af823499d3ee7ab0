from __future__ import annotations

from typing import Any

import click

import neurun
from neurun import analysis
from nnpackage_run import files, flags
from nnpackage_run.errors import MISMATCH, UsageError
from nnpackage_run.plugins import load_plugins
from nnpackage_run.reports.layers import LayerReport
from nnpackage_run.tensors.data_set import DataSet, given_or_default
from nnpackage_run.terminal import ProgressBar, notify, show, show_json


@click.command()
@click.argument("a")
@click.argument("b", required=False)
@click.option(
    "--against",
    type=click.Choice(["litert"], case_sensitive=False),
    help="In place of B: name the first operator that differs from LiteRT's reference kernels.",
)
@flags.samples_options
@flags.seed_option
@click.option(
    "--min_snr",
    type=flags.Bounded(click.FLOAT, -1000, 1000),
    metavar="DB",
    help="The bound for each output and each layer's own error. Default: 10, or 40 for two float models.",
)
@click.option("--backend", metavar="NAME", help="The backend to run on, as OP_BACKEND_ALLOPS.")
@flags.signature_option
@flags.plugin_option
@flags.json_flag
@click.option("--html", metavar="FILE", help="Write a page that plots the error along the network.")
def compare(
    a: str,
    b: str | None,
    against: str | None,
    load: str | None,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    seed: int,
    min_snr: float | None,
    plugins: tuple[str, ...],
    as_json: bool,
    html: str | None,
    **options: Any,
) -> int:
    """Find the layers in which model B departs from model A.

    A is the original, and B its quantised or converted twin. Layers are listed by the error that each adds
    when it is fed A's values, worst first. Exit status 3 means that one, or an output, is under the bound.
    """
    if (b is None) == (against is None):
        raise UsageError("give either a second model or --against litert")
    if against and (min_snr is not None or options["signature"]):
        raise UsageError("--against takes neither --min_snr nor --signature", "leave it out")
    files.require(a, b, load)
    samples = DataSet.of(load, mean, std)
    load_plugins(plugins)
    options["progress"] = ProgressBar("compiling")
    with neurun.Session(a, **options) as session, neurun.Session(b or a, **options) as twin:
        models = [path for each in (session, twin) if each.package for path in each.package.files]
        files.check_destinations([html], [*models, *plugins, *(samples.paths if samples else ())])
        given = given_or_default(session, samples, seed, "comparing")
        if b is None:
            comparison, disagreement = analysis.compare_with_litert(a, given, **options)
            report = LayerReport(comparison, None, disagreement)
        else:
            comparison = analysis.compare(a, b, given, **options)
            report = LayerReport(comparison, comparison.usual_bound_db if min_snr is None else min_snr)
        notify(*(f"note: {notice}" for notice in dict.fromkeys(session.notices + twin.notices)))
    if b and not samples:
        notify("note: a quantised model is only as good as its samples are real; give some with --load")
    if html:
        from nnpackage_run.reports.layers_page import layers_page

        title = f"{b} (B) against {a} (A)" if b else f"{a} (B) against LiteRT (A)"
        files.write_file(html, layers_page(title, report))
    if as_json:
        show_json(report.as_json())
    else:
        show(*report.lines())
    return 0 if report.matches else MISMATCH
