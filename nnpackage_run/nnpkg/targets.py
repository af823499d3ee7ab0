import click

from neurun.export import list_targets
from nnpackage_run import flags
from nnpackage_run.terminal import show, show_json, table


@click.command()
@flags.json_flag
def targets(as_json: bool) -> None:
    """List the processors that models can be exported for."""
    listed = list_targets()
    if as_json:
        show_json([target._asdict() for target in listed])
        return
    rows = [(name, architecture, " ".join(features)) for name, architecture, features in listed]
    show(*table(("target", "architecture", "needs"), rows))
    show("", "On armv7, NEON takes floats below 1.2e-38 in size (denormals) for zero.")
