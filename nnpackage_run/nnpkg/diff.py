from typing import Any

import click

from nnpackage_run import files, flags
from nnpackage_run.errors import MISMATCH
from nnpackage_run.tensors.compare import OutputComparison, Tolerance, compare_files, join_samples
from nnpackage_run.tensors.data_set import DataSet
from nnpackage_run.tensors.files import TensorFile
from nnpackage_run.tensors.layer_dumps import compare_layer_dumps, layers_of
from nnpackage_run.terminal import show, show_json


@click.command()
@click.argument("actual")
@click.argument("expected")
@flags.tolerance_options
@flags.json_flag
@click.option("--html", metavar="FILE", help="Write the comparison, with histograms, as one page.")
def diff(actual: str, expected: str, as_json: bool, html: str | None, **tolerance: Any) -> int:
    """Compare two tensor files (.h5, .npz or .npy), or two folders of them."""
    files.require(actual, expected)
    ours, theirs = (DataSet(path, with_names=True) for path in (actual, expected))
    files.check_destinations([html], [*ours.paths, *theirs.paths])
    theirs.require_count(len(ours), actual)
    pairs = zip(ours.tensor_files(), theirs.tensor_files(), strict=True)
    comparison = join_samples([_compared(*pair, Tolerance(**tolerance)) for pair in pairs], ours.names)
    if html:
        from nnpackage_run.reports.page import html_page

        files.write_file(html, html_page(f"{actual} against {expected}", None, comparison))
    if as_json:
        show_json(comparison.as_json())
    else:
        show(*comparison.lines())
    return 0 if comparison.matches else MISMATCH


def _compared(actual: TensorFile, expected: TensorFile, tolerance: Tolerance) -> OutputComparison:
    of_layers = layers_of(actual) and layers_of(expected)
    return (compare_layer_dumps if of_layers else compare_files)(actual, expected, tolerance)
