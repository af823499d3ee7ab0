from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import neurun
from nnpackage_run import files, flags
from nnpackage_run.errors import FileError, UsageError
from nnpackage_run.plugins import load_plugins
from nnpackage_run.suite.building import Files, manifest_file, write_folder, write_zip
from nnpackage_run.suite.goldens import case_files, measured_allowances
from nnpackage_run.tensors.files import read_tensors
from nnpackage_run.tensors.inputs import session_inputs
from nnpackage_run.terminal import show, show_json


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1)
@click.option("--models", "-m", "flagged", multiple=True, metavar="MODEL", help="A model, as model2nnpkg.")
@click.option("--outdir", "-o", default=".", metavar="DIR", help="Where the package goes; default: here.")
@click.option("--name", "-p", metavar="NAME", help="The package's name; default: the first model's.")
@click.option("--config", "-c", "configs", multiple=True, metavar="FILE", help="A config file to include.")
@click.option("--io-info", "-i", multiple=True, metavar="FILE", help="How each model was cut from one graph.")
@click.option("--zip", "zipped", is_flag=True, help="Write one file, NAME.nnpkg, instead of a folder.")
@click.option("--goldens", is_flag=True, help="Add a test case, with the outputs of the reference backend.")
@click.option("--load", "-l", metavar="FILE", help="The test case's inputs; default: random.")
@click.option("--expect", metavar="FILE", help="The test case's outputs, from an oracle of your own.")
@flags.optional("--signature", metavar="KEY", help="The entry point of the test case.")
@flags.seed_option
@flags.plugin_option
@click.option("--force", "-f", is_flag=True, help="Write over a package that exists.")
@flags.json_flag
def pack(
    models: tuple[str, ...],
    flagged: tuple[str, ...],
    outdir: str,
    name: str | None,
    configs: tuple[str, ...],
    io_info: tuple[str, ...],
    zipped: bool,
    goldens: bool,
    load: str | None,
    expect: str | None,
    signature: str | None,
    seed: int,
    plugins: tuple[str, ...],
    force: bool,
    as_json: bool,
) -> None:
    """Make an nnpackage from .circle or .tflite files."""
    models = flagged + models
    sources = (*models, *configs, *io_info, load, expect)
    files.require(*sources)
    if not models:
        raise UsageError("no model was given", "see nnpkg pack --help")
    if len(io_info) != len(models) and (io_info or len(models) > 1):
        raise UsageError("several models need one --io-info file each, to say how they connect")
    if expect and not load:
        raise UsageError("--expect needs --load, for the inputs that gave those outputs")
    if signature and not (goldens or load):
        raise UsageError("--signature chooses the entry point of a test case", "add --goldens or --load")
    name = name or Path(models[0]).stem
    path = os.path.join(outdir, f"{name.removesuffix('.nnpkg')}.nnpkg" if zipped else name)
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} exists", "pass --force to write over it")

    contents = _contents(models, configs, io_info)
    if goldens or load:
        load_plugins(plugins)
        contents |= _goldens(contents, load, expect, signature, seed)
    if zipped:
        os.makedirs(outdir, exist_ok=True)
        files.check_destinations([path], sources)
        write_zip(path, contents)
    else:
        write_folder(path, contents)
    if as_json:
        show_json({"package": path, "files": list(contents)})
    else:
        show(path)


def _contents(
    models: Sequence[str], configs: Sequence[str], io_info: Sequence[str]
) -> dict[str, bytes | memoryview]:
    for model in models:
        if Path(model).suffix.lower() not in (".circle", ".tflite", ".tvn"):
            raise UsageError(f"{model} has no model's extension", "name it .circle or .tflite")
    model_names, config_names = ([Path(path).name for path in paths] for paths in (models, configs))
    contents = dict(manifest_file(model_names, config_names, _wiring(io_info) if io_info else None))
    inside = model_names + [f"metadata/{name}" for name in config_names]
    for name, source in zip(inside, (*models, *configs), strict=True):
        data = Path(source).read_bytes()
        if contents.setdefault(name, data) != data:
            raise UsageError(f"two different files would become {name}", "rename one")
    return contents


def _goldens(
    contents: Files, load: str | None, expect: str | None, signature: str | None, seed: int
) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        write_folder(folder, contents)

        with neurun.Session(
            folder, backend="reference", inherit_placement=False, signature=signature
        ) as session:
            inputs = session_inputs(session, read_tensors(load) if load else None, seed)
            if expect is None:
                outputs = session.run(inputs)
                allowances = measured_allowances(folder, inputs, outputs, signature)
                return case_files(session, inputs, outputs, allowances, signature)
            stored = read_tensors(expect).by_position([info.name for info in session.outputs]).arrays
            keys = [str(position) for position in range(len(session.outputs))]
            if set(keys) != stored.keys():
                raise FileError(f"{expect} holds {list(stored)}, and the model's outputs are {keys}")
            return case_files(session, inputs, [stored[key] for key in keys], {}, signature)


def _wiring(paths: Sequence[str]) -> dict[str, Any]:
    """The three keys of MANIFEST 1.3, from files that relate each part's tensors to the original graph's."""
    ends: dict[str, dict[int, str]] = {"inputs": {}, "outputs": {}}
    counts = {}
    producers: dict[int, str] = {}
    consumers: dict[str, list[str]] = {}
    for model, path in enumerate(paths):
        try:
            info = json.loads(Path(path).read_bytes())
            whole, part = info["org-model-io"], info["new-model-io"]
            for side, found in ends.items():
                counts[side] = len(whole[side]["new-indices"])
                for position, index in enumerate(whole[side]["new-indices"]):
                    if index in part[side]["new-indices"]:
                        found[position] = f"{model}:0:{part[side]['new-indices'].index(index)}"
            for position, original in enumerate(part["inputs"]["org-indices"]):
                if original in producers:
                    consumers.setdefault(producers[original], []).append(f"{model}:0:{position}")
            for position, original in enumerate(part["outputs"]["org-indices"]):
                if original != -1:
                    producers[original] = f"{model}:0:{position}"
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise FileError(f"{path} is not an io-info file: {type(error).__name__}: {error}") from error
    wiring: dict[str, Any] = {}
    for side, found in ends.items():
        if sorted(found) != list(range(counts[side])):
            raise FileError(f"the io-info files do not place all of the original model's {side}")
        wiring[f"pkg-{side}"] = [found[position] for position in sorted(found)]
    return wiring | {"model-connect": [{"from": source, "to": to} for source, to in consumers.items()]}
