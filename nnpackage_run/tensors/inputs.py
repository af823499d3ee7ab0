"""Finds a session's inputs: in a tensor file, in raw files or in the random stream."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

import neurun
from neurun import limits
from nnpackage_run.errors import FileError
from nnpackage_run.tensors.files import TensorFile
from nnpackage_run.tensors.random_stream import RandomStream
from nnpackage_run.terminal import counted

if TYPE_CHECKING:
    from nnpackage_run.sessions import AnySession

Shapes = Mapping[int, tuple[int, ...]]


def session_inputs(session: AnySession, file: TensorFile | None, seed: int = 1) -> list[np.ndarray]:
    if file is not None:
        return loaded_inputs(session, file, {})
    session.prepare()
    return random_inputs(session, RandomStream(seed))


def loaded_inputs(session: AnySession, file: TensorFile, shapes: Shapes) -> list[np.ndarray]:
    """The file's tensors in the model's order and types. `shapes` reshapes some of them."""
    infos = session.inputs
    stored = file.by_position([info.name for info in infos]).arrays
    inputs = []
    for position, info in enumerate(infos):
        array = stored.get(str(position))
        if array is None:
            raise neurun.InputError(
                f"{file.path} has no tensor for input {position} ({info.name!r})",
                f"it holds {', '.join(map(repr, list(stored)[:12])) or 'none'}, "
                f"and the model takes {counted(len(infos), 'input')}",
            )
        if (shape := shapes.get(position, array.shape)) != array.shape:
            what = f"input {position} in {file.path}"
            session.notices.append(f"{what} has shape {list(array.shape)}; reading it as {list(shape)}")
            array = reshaped(array, shape, what)
        try:
            inputs.append(neurun.convert_input(array, info))
        except neurun.InputError as error:
            raise neurun.InputError(f"{file.path}: {error.message}", error.hint) from error
    if len(stored) > len(infos):
        raise neurun.InputError(
            f"{file.path} holds {counted(len(stored), 'tensor')}, "
            f"but the model takes {counted(len(infos), 'input')}",
            "check that the file is for this model and signature, or remove the others",
        )
    return inputs


def reshaped(array: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    limits.check_shape(what, shape, array.itemsize)
    if math.prod(shape) != array.size:
        raise neurun.InputError(f"{what} has shape {list(array.shape)}, which cannot become {list(shape)}")
    return array.reshape(shape)


def raw_paths(prefix: str | None, count: int) -> list[str]:
    return [f"{prefix}.{position}" for position in range(count)] if prefix else []


def raw_inputs(session: AnySession, prefix: str) -> list[np.ndarray]:
    inputs = []
    paths = raw_paths(prefix, len(session.inputs))
    for position, (path, info) in enumerate(zip(paths, session.inputs, strict=True)):
        if info.dtype.kind == "O":
            raise FileError(f"input {position} holds strings, which a raw file cannot", "use --load")
        expected, found = math.prod(info.shape) * info.dtype.itemsize, os.path.getsize(path)
        if found != expected:
            raise FileError(
                f"Input {position} size does not match: {expected} expected, but {found} provided.",
                f"{path} must hold {info.dtype}{list(info.shape)}",
            )
        # A boolean byte other than 0 or 1 would reach the kernels as it is.
        stored = np.fromfile(path, np.uint8 if info.dtype.kind == "b" else info.dtype)
        inputs.append(stored.astype(info.dtype, copy=False).reshape(info.shape))
    return inputs


def random_inputs(session: AnySession, stream: RandomStream) -> list[np.ndarray]:
    """Upstream's values, but for those that the model cannot take, which wrap into the valid range."""
    inputs = [stream.tensor(info.shape, info.dtype) for info in session.inputs]
    for position, bounds in enumerate(session.input_ranges()):
        if bounds is not None:
            values, (low, high) = inputs[position], bounds
            wrapped = low + values.astype(np.int64) % np.maximum(np.subtract(high, low) + 1, 1)
            valid = (low <= values) & (values <= high)
            inputs[position] = np.where(valid, values, wrapped).astype(values.dtype)
    return inputs
