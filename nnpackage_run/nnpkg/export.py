from __future__ import annotations

import os

import click

from neurun.export import ExportedModel
from nnpackage_run import files, flags
from nnpackage_run.errors import UsageError
from nnpackage_run.terminal import ProgressBar, show, show_json


@click.command()
@click.argument("path", metavar="PACKAGE")
@click.option("-o", "--output", "folder", required=True, metavar="DIR", help="Where to write the four files.")
@click.option(
    "--target", default="host", metavar="TARGET", help="One that `nnpkg targets` lists; by default, host."
)
@click.option(
    "--name", metavar="NAME", help="What the files and functions are called; by default, the package's."
)
@flags.optional(
    "--shape_prepare",
    "shapes",
    type=flags.IndexedList(shapes=True),
    help="Input shapes, like '[0, [1, 224, 224, 3]]'.",
)
@click.option(
    "--signature",
    "signatures",
    multiple=True,
    metavar="KEY",
    help="An entry point to export; by default, all.",
)
@click.option(
    "--threads",
    type=flags.POSITIVE,
    metavar="N",
    help="The most that it will run on; by default, the host's cores, or else 4.",
)
@flags.force_float_option
@click.option(
    "--carry", is_flag=True, help="Keep each output that has an input's name as state, such as a cache."
)
@flags.json_flag
def export(
    path: str,
    folder: str,
    target: str,
    name: str | None,
    shapes: dict[int, tuple[int, ...]] | None,
    signatures: tuple[str, ...],
    threads: int | None,
    force_float: bool,
    carry: bool,
    as_json: bool,
) -> None:
    """Compile a model to a C header, libraries and a static executable."""
    files.require(path)
    if not folder or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise UsageError(f"cannot write into {folder!r}: it is no folder", "choose another path")
    model = ExportedModel(
        path,
        target=target,
        name=name,
        shapes=shapes,
        signatures=signatures,
        threads=threads,
        force_float=force_float,
        carry=carry,
        progress=ProgressBar("compiling"),
    )
    contents = {os.path.join(folder, each): chunks for each, chunks in model.files().items()}
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {folder}: {error.strerror}", "choose another path") from error
    files.check_destinations(contents, model.package.files if model.package else ())
    for destination, chunks in contents.items():
        files.write_file(destination, *chunks, executable=destination.endswith("_run"))
    if as_json:
        show_json(list(contents))
    else:
        show(*contents)
