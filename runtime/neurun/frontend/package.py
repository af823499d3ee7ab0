"""Opens an nnpackage, as a folder or a zip; a bundle; or a bare model file. A warm start imports this."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from neurun.errors import ModelError, UnsupportedError
from neurun.frontend.archive import MANIFEST, Archive, Folder, Zip
from neurun.frontend.stored import Contents, OnDisk

MAX_TEXT_BYTES = 256 << 10  # For the MANIFEST and for the config file.


class ModelFile(NamedTuple):
    name: str
    contents: Contents

    @property
    def data(self) -> memoryview:
        return memoryview(self.contents.read())


class Triple(NamedTuple):
    """A position in the input list or in the output list of one model's subgraph."""

    model: int
    subgraph: int
    position: int

    def __str__(self) -> str:
        return ":".join(map(str, self))


class Edge(NamedTuple):
    source: Triple  # An output...
    target: Triple  # ...and an input of a later model.


class Package(NamedTuple):
    """With one model, `inputs`, `outputs` and `edges` are empty and the model's own lists apply.

    With several, each triple names subgraph 0 of an existing model, and no input is fed twice.
    """

    path: str
    models: Sequence[ModelFile]
    config: dict[str, str]
    inputs: Sequence[Triple] = ()
    outputs: Sequence[Triple] = ()
    edges: Sequence[Edge] = ()
    notices: Sequence[str] = ()
    archive: Archive | None = None  # None for a bare model file, and for a bundle.
    bundle: Mapping[str, Contents] = {}  # The parts of a .litertlm or .task file: see `frontend.bundle`.

    @property
    def files(self) -> list[str]:
        """What has been read from the file system for it."""
        return [self.path, *(self.archive.opened if self.archive else ())]

    def read(self, name: str) -> bytes | None:
        """Another file of the package, such as "metadata/tc/input.h5"; None if there is none."""
        contents = self.archive.read(name) if self.archive else None
        return None if contents is None else bytes(contents.read())


def open_package(path: str | os.PathLike[str]) -> Package:
    path = os.fspath(path)
    if os.path.isdir(path):
        return _read_package(Folder(path))
    contents = OnDisk(path)
    # MediaPipe's bundler aligns the first member by starting its zip with zeros.
    archive = Zip(path) if contents.head.lstrip(b"\0").startswith(b"PK\x03\x04") else None
    if archive or contents.head == b"LITERTLM":
        from neurun.frontend.bundle import MODEL, litertlm_parts, task_parts

        parts = task_parts(archive, contents) if archive else litertlm_parts(path, contents)
        if archive and not parts:
            return _read_package(archive)
        return Package(path, [ModelFile(os.path.basename(path), parts[MODEL])], {}, bundle=parts)
    _check_type(path, None)
    return Package(path, [ModelFile(os.path.basename(path), contents)], {})


def parse_config(text: str) -> dict[str, str]:
    config = {}
    for line in text.splitlines():
        key, _, value = (part.strip() for part in line.partition("#")[0].partition("="))
        if len(value) >= 2 and value[0] == value[-1] and value[0] in "\"'":
            value = value[1:-1]
        if key and value:
            config[_usual_case(key)] = value
    return config


def _usual_case(key: str) -> str:
    """Keys are in capitals, but for an operator's name, whose case tells its spellings apart."""
    operator = re.fullmatch(r"OP_BACKEND_(?!ALLOPS$|MAP$)(.*)", key, re.IGNORECASE)
    return f"OP_BACKEND_{operator[1]}" if operator else key.upper()


def _read_package(archive: Archive) -> Package:
    text = _read_text(archive, MANIFEST)
    if text is None:
        raise ModelError(f"{archive.path} has no {MANIFEST}", "name a package, or a .circle or .tflite file")
    manifest = _Manifest(os.path.join(archive.path, MANIFEST), text)
    names = manifest.strings("models")
    if not names:
        raise manifest.error('"models" names no model')
    notices = []
    inputs, outputs, edges = manifest.wiring(len(names)) if len(names) > 1 else ([], [], [])
    if len(names) > 1 and not outputs:
        notices.append(f'{manifest.where} has no "pkg-outputs", so only {names[0]!r} runs')
        names = names[:1]

    types = dict(enumerate(manifest.strings("model-types")))
    for position, name in enumerate(names):
        _check_type(name, types.get(position))
    files = {name: archive.read(name) for name in dict.fromkeys(names)}
    models = []
    for name in names:
        if (data := files[name]) is None:
            raise manifest.error(f"the package has no file {name!r}")
        models.append(ModelFile(name, data))

    config = {}
    if config_name := next(iter(manifest.strings("configs")), ""):
        if (text := _read_text(archive, f"metadata/{config_name}")) is None:
            notices.append(f"{manifest.where} lists {config_name!r}, which is not in metadata/; ignored")
        else:
            config = parse_config(text)
    return Package(archive.path, models, config, inputs, outputs, edges, notices, archive)


def _read_text(archive: Archive, name: str) -> str | None:
    import json  # A bare model file needs none.

    contents = archive.read(name, MAX_TEXT_BYTES)
    if contents is None:
        return None
    raw = bytes(contents.read())
    return raw.decode(json.detect_encoding(raw), errors="replace")


def _check_type(name: str, declared: str | None) -> None:
    """One reader takes both formats, so an extension matters only where it names a third."""
    kind = (declared or os.path.splitext(name)[1][1:]).strip().lower()
    if kind == "tvn":
        raise UnsupportedError(
            f"{name!r} is compiled for Samsung's NPU (tvn)", "run the circle model that it was made from"
        )
    if declared and kind not in ("circle", "tflite"):
        raise UnsupportedError(f"{name!r} has model type {declared!r}", "the types are circle and tflite")


class _Manifest:
    """The version keys are never read: upstream's own packer labels 1.3 packages as 1.2."""

    def __init__(self, where: str, text: str) -> None:
        self.where = where
        try:
            fields = self._parse(text)
        except RecursionError:
            raise self.error("it is nested too deeply") from None
        if not isinstance(fields, dict):
            raise self.error("it must hold one JSON object")
        self._fields: dict[str, Any] = fields

    def _parse(self, text: str) -> object:
        import json

        try:
            return json.loads(text)
        except ValueError:
            # Comments and trailing commas are legal, but their parser costs more than a small model's run.
            import json5

        try:
            return json5.loads(text)
        except ValueError as error:
            place = re.match(r"<string>:(\d+) (.*)", str(error), re.DOTALL)
            if place is None:
                raise self.error(f"it is not valid JSON: {error}") from None
            number = int(place[1])
            line = "".join(text.split("\n")[number - 1 : number]).strip()[:80]
            raise ModelError(
                f"{self.where}: line {number} is not valid JSON ({place[2]}): {line}",
                "look for a missing comma, quote or bracket there or just before",
            ) from None

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.where}: {problem}")

    def strings(self, key: str, fields: dict[str, Any] | None = None) -> list[str]:
        value = (self._fields if fields is None else fields).get(key)
        items = [] if value is None else [value] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise self.error(f'"{key}" must be a list of strings')
        return items

    def wiring(self, models: int) -> tuple[list[Triple], list[Triple], list[Edge]]:
        inputs, outputs = self._triples("pkg-inputs", models), self._triples("pkg-outputs", models)
        connections = self._fields.get("model-connect") or []
        if not isinstance(connections, list):
            raise self.error('"model-connect" must be a list')
        edges = [edge for connection in connections for edge in self._edges(connection, models)]
        if (inputs or edges) and not outputs:
            raise self.error('a package that joins models needs "pkg-outputs"')
        for triple, count in Counter(inputs + [edge.target for edge in edges]).items():
            if count > 1:
                raise self.error(f'input {triple} is fed {count} times by "pkg-inputs" and "model-connect"')
        return inputs, outputs, edges

    def _edges(self, connection: object, models: int) -> list[Edge]:
        if not isinstance(connection, dict) or not isinstance(connection.get("from"), str):
            raise self.error('each entry of "model-connect" must be like {"from": "0:0:0", "to": ["1:0:0"]}')
        (source,) = self._triples("from", models, connection)
        edges = [Edge(source, target) for target in self._triples("to", models, connection)]
        for edge in edges:
            if edge.target.model <= source.model:
                raise self.error(f"the edge from {source} to {edge.target} must lead to a later model")
        return edges

    def _triples(self, key: str, models: int, fields: dict[str, Any] | None = None) -> list[Triple]:
        triples = []
        for text in self.strings(key, fields):
            parts = re.fullmatch(r"(\d{1,9}):(\d{1,9}):(\d{1,9})", "".join(text.split()))
            if parts is None:
                raise self.error(f'"{key}" holds {text!r}, which is not "model:subgraph:position"')
            triple = Triple(*map(int, parts.groups()))
            if triple.model >= models:
                raise self.error(f'"{key}" holds {triple}, but there are only {models} models')
            if triple.subgraph != 0:
                raise self.error(f'"{key}" holds {triple}, but only subgraph 0 can be connected')
            triples.append(triple)
        return triples
