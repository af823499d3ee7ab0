"""The samples of a tensor file, an image, or a folder of either. They are read one at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from neurun import InputError, TensorInfo
from nnpackage_run.errors import FileError, UsageError
from nnpackage_run.tensors.files import INPUT_FILE, TensorFile, read_packaged, read_samples, read_tensors
from nnpackage_run.tensors.inputs import Shapes, loaded_inputs, session_inputs
from nnpackage_run.terminal import ProgressBar, counted, notify

if TYPE_CHECKING:
    from nnpackage_run.sessions import AnySession

if TYPE_CHECKING:
    from nnpackage_run.tensors.images import Numbers

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")
TENSOR_SUFFIXES = (".h5", ".hdf5", ".npy", ".npz")


class DataSet:
    """`others` are files of the same command, which a folder may hold and which are no samples."""

    def __init__(
        self,
        path: str,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        others: Iterable[str | None] = (),
        with_names: bool = False,
    ) -> None:
        self.path = path
        self._with_names = with_names
        self._mean, self._std = mean, std
        self._is_folder = os.path.isdir(path)
        self.paths = _sample_files(path, others) if self._is_folder else [path]
        self._has_images = self.paths[0].lower().endswith(IMAGE_SUFFIXES)
        self._declared: TensorInfo | None = None
        self._says_range = mean is None and std is None
        if (mean or std) and not self._has_images:
            raise UsageError(f"--mean and --std are for images, and {path} holds tensors", "leave them out")

    @staticmethod
    def of(
        path: str | None, mean: Numbers | None, std: Numbers | None, others: Iterable[str | None] = ()
    ) -> DataSet | None:
        """What `--load`, `--mean` and `--std` ask for."""
        if path is None and (mean or std):
            raise UsageError("--mean and --std are for images", "name some with --load")
        return DataSet(path, mean, std, others) if path else None

    @cached_property
    def _first(self) -> TensorFile:
        return next(read_samples(self.path, self._with_names))

    @cached_property
    def names(self) -> Sequence[str]:
        """Paths from the folder, or keys in the file."""
        if self._is_folder:
            return [os.path.relpath(each, self.path) for each in self.paths]
        return (not self._has_images and self._first.sample_keys) or [os.path.basename(self.path)]

    def __len__(self) -> int:
        return len(self.names)

    def tensor_files(self) -> Iterator[TensorFile]:
        if self._is_folder or self._has_images:
            return (read_tensors(each, self._with_names) for each in self.paths)
        return iter([self._first]) if len(self) == 1 else read_samples(self.path, self._with_names)

    def require_count(self, count: int, other: str) -> None:
        if len(self) != count:
            raise FileError(
                f"{self.path} holds {counted(len(self), 'sample')}, but {other} has {count:,}",
                "they are compared in order, one for one",
            )

    def inputs(self, session: AnySession, shapes: Shapes, label: str) -> Iterator[list[np.ndarray]]:
        """Each sample as the session takes it. `label` is that of the progress bar."""
        if self._has_images:
            samples = self._images(session, shapes)
        else:
            samples = (loaded_inputs(session, file, shapes) for file in self.tensor_files())
        progress = ProgressBar(label)
        try:
            for done, sample in enumerate(samples, 1):
                yield sample
                progress(done, len(self))
        finally:
            progress.close()

    def _images(self, session: AnySession, shapes: Shapes) -> Iterator[list[np.ndarray]]:
        from nnpackage_run.tensors.images import image_input, takes_bytes

        if len(session.inputs) != 1:
            raise InputError(
                f"an image is one input, but the model takes {len(session.inputs)}",
                "give each sample as an .npz or .h5 file",
            )
        self._declared = self._declared or session.inputs[0]  # Preparing changes the session's shape.
        info = session.inputs[0]._replace(shape=self._declared.shape)
        for path in self.paths:
            array = image_input(path, info, shapes.get(0), self._mean, self._std)
            if self._says_range and not takes_bytes(info):
                self._says_range = False
                notify("note: pixels go in from 0 to 255; most models need --mean and --std")
            yield [array]


def given_or_default(
    session: AnySession, samples: DataSet | None, seed: int, label: str
) -> Iterable[list[np.ndarray]]:
    """Without samples, one: the package's, or else a random one."""
    if samples:
        return samples.inputs(session, {}, label)
    packaged = read_packaged(session.package, INPUT_FILE) if session.package else None
    return [session_inputs(session, packaged, seed)]


def _sample_files(folder: str, others: Iterable[str | None]) -> list[str]:
    def refuse(error: OSError) -> None:
        raise FileError(f"cannot read {error.filename}: {error.strerror}")

    excluded = {os.path.realpath(each) for each in others if each}
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            each
            for each in sorted(folders)
            if not each.startswith(".") and os.path.realpath(os.path.join(parent, each)) not in visited
        ]
        paths = (os.path.join(parent, name) for name in names if not name.startswith("."))
        found += [path for path in paths if os.path.realpath(path) not in excluded]
    found.sort(key=_natural_order)
    for suffixes in (IMAGE_SUFFIXES, TENSOR_SUFFIXES):
        if samples := [path for path in found if path.lower().endswith(suffixes)]:
            if strays := [path for path in found if not path.lower().endswith(suffixes)]:
                notify(f"note: left out {counted(len(strays), 'file')} of another kind, such as {strays[0]}")
            return samples
    kinds = ", ".join(IMAGE_SUFFIXES + TENSOR_SUFFIXES)
    raise UsageError(f"{folder} holds no samples", f"they are files that end in {kinds}")


def _natural_order(path: str) -> tuple[list[str | int], str]:
    """2.png comes before 10.png."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], path
