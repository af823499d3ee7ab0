"""Compares two files of `--dump_tensors`. Twins of a model number their operators differently."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from nnpackage_run.tensors.compare import Difference, OutputComparison, Tolerance, compare_files
from nnpackage_run.tensors.files import TensorFile, key_order

TWINS_NOTE = "the files are of two models; nnpkg compare pairs and dequantises their layers"
_LABEL = re.compile(r"(?:\d+ )?(@\d+ (\S+) (.*))", re.DOTALL)  # A key in an .npz file has the position first.


class DumpedLayer(NamedTuple):
    key: str
    label: str
    op: str
    name: str


def layer_label(index: int, op: str, name: str) -> str:
    return f"@{index} {op} {name}"


def layers_of(file: TensorFile) -> list[DumpedLayer]:
    """Nothing for any other kind of file."""
    found = {key: _LABEL.fullmatch(file.names.get(key, key)) for key in file.arrays}
    layers = [DumpedLayer(key, *match.groups()) for key, match in found.items() if match]
    layers.sort(key=lambda each: key_order(each.key.split()[0]))
    return layers if len(layers) == len(found) else []


def compare_layer_dumps(actual: TensorFile, expected: TensorFile, tolerance: Tolerance) -> OutputComparison:
    ours, theirs = layers_of(actual), layers_of(expected)
    one_model = [each.label for each in ours] == [each.label for each in theirs]
    pairs = list(zip(ours, theirs, strict=True)) if one_model else _namesakes(ours, theirs)
    keys = {layer: str(position) for position, layer in enumerate(ours)}
    names = {keys[layer]: layer.label for layer, _ in pairs}
    differences = compare_files(
        TensorFile(actual.path, {keys[a]: actual.arrays[a.key] for a, _ in pairs}, names),
        TensorFile(expected.path, {keys[a]: expected.arrays[b.key] for a, b in pairs}, {}),
        tolerance,
    ).outputs
    for side, (layers, other) in enumerate([(ours, expected), (theirs, actual)]):
        paired = {pair[side] for pair in pairs}
        differences += [
            Difference(str(position), layer.label, problem=f"{other.path} has no such tensor")
            for position, layer in enumerate(layers)
            if layer not in paired
        ]
    same_types = all(actual.arrays[a.key].dtype == expected.arrays[b.key].dtype for a, b in pairs)
    return OutputComparison(differences, [] if one_model and same_types else [TWINS_NOTE])


def _namesakes(ours: list[DumpedLayer], theirs: list[DumpedLayer]) -> list[tuple[DumpedLayer, DumpedLayer]]:
    """Those of one kind and name. A name that is repeated says nothing."""

    def unique(layers: list[DumpedLayer]) -> dict[tuple[str, str], DumpedLayer]:
        counts = Counter((each.op, each.name) for each in layers)
        return {(each.op, each.name): each for each in layers if counts[each.op, each.name] == 1}

    others = unique(theirs)
    return [(layer, others[key]) for key, layer in unique(ours).items() if key in others]
