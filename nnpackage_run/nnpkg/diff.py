from typing import Any

import click

from nnpackage_run import files, flags
from nnpackage_run.errors import MISMATCH
from nnpackage_run.tensors.compare import Tolerance, compare_files
from nnpackage_run.tensors.files import read_tensors
from nnpackage_run.terminal import show, show_json


@click.command()
@click.argument("actual")
@click.argument("expected")
@flags.tolerance_options
@flags.json_flag
@click.option("--html", metavar="FILE", help="Write the comparison, with histograms, as one page.")
def diff(actual: str, expected: str, as_json: bool, html: str | None, **tolerance: Any) -> int:
    """Compare two tensor files: .h5, .npz or .npy."""
    files.require(actual, expected)
    files.check_destinations([html], [actual, expected])
    ours, theirs = (read_tensors(path, with_names=True) for path in (actual, expected))
    comparison = compare_files(ours, theirs, Tolerance(**tolerance))
    if html:
        from nnpackage_run.reports.page import html_page

        files.write_file(html, html_page(f"{actual} against {expected}", None, comparison))
    if as_json:
        show_json(comparison.as_json())
    else:
        show(*comparison.lines())
    return 0 if comparison.matches else MISMATCH
