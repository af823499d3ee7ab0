"""Writes packages and their test cases, as folders or zips."""

from __future__ import annotations

import copy
import io
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnpackage_run.errors import FileError
from nnpackage_run.files import write_file
from nnpackage_run.tensors.files import EXPECTED_FILE, INPUT_FILE, hdf5_bytes

MANIFEST = "metadata/MANIFEST"

Files = Mapping[str, bytes | memoryview]


def manifest_file(
    models: Sequence[str], configs: Sequence[str] = (), wiring: Mapping[str, Any] | None = None
) -> Files:
    fields = {
        "major-version": "1",
        "minor-version": "3" if wiring else "2",
        "patch-version": "0",
        "configs": configs,
        "models": models,
        "model-types": [os.path.splitext(name)[1][1:].lower() for name in models],
        **(wiring or {}),
    }
    return {MANIFEST: f"{json.dumps(fields, indent=2)}\n".encode()}


def golden_files(
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    allowances: Mapping[str, np.ndarray] = {},
) -> dict[str, memoryview]:
    return {
        INPUT_FILE: hdf5_bytes(inputs, input_names),
        EXPECTED_FILE: hdf5_bytes(outputs, output_names, allowances),
    }


def write_folder(path: str, files: Files) -> None:
    """The MANIFEST comes last, so that an unfinished folder is not a package."""
    root = os.path.realpath(path)
    for name in sorted(files, key=MANIFEST.__eq__):
        target = os.path.join(path, name)
        if os.path.commonpath([root, os.path.realpath(target)]) != root:
            raise FileError(f"{target} leads outside the package", "remove the symbolic link")
        try:
            os.makedirs(os.path.dirname(target), exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot make {os.path.dirname(target)}: {error.strerror}") from error
        write_file(target, files[name])


def write_zip(path: str, files: Files) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        _add_members(archive, files)
    write_file(path, buffer.getbuffer())


def update_zip(path: str, files: Files) -> None:
    """Adds or replaces files of a zipped package. Its other members are copied a block at a time."""
    buffer = io.BytesIO()
    try:
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(buffer, "w") as new:
            members = {member.filename.replace("\\", "/"): member for member in old.infolist()}
            root = min((name for name in members if name.endswith(MANIFEST)), key=len).removesuffix(MANIFEST)
            for name, member in members.items():
                if name.removeprefix(root) not in files:
                    with old.open(member) as source, new.open(copy.copy(member), "w") as target:
                        shutil.copyfileobj(source, target)
            _add_members(new, {root + name: contents for name, contents in files.items()})
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise FileError(f"cannot update {path}: {error}") from error
    write_file(path, buffer.getbuffer())


def _add_members(archive: zipfile.ZipFile, files: Files) -> None:
    for name, contents in files.items():
        member = zipfile.ZipInfo(name)  # With no date, so that equal packages are equal files.
        member.external_attr = 0o644 << 16
        archive.writestr(member, contents, zipfile.ZIP_DEFLATED)
