"""Reads and writes tensors as HDF5 in upstream's layout, or as NumPy files."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from neurun import NeurunError, limits
from neurun.system import MIB, require_room
from nnpackage_run.errors import FileError, UsageError
from nnpackage_run.files import ErrorHoldingFile, new_file, write_file
from nnpackage_run.terminal import printable

if TYPE_CHECKING:
    import h5py

    from neurun import Package

INPUT_FILE = "metadata/tc/input.h5"
EXPECTED_FILE = "metadata/tc/expected.h5"

_HDF5_BYTES = 8 * MIB, 12 * MIB  # Of data and of code. It crashes when it cannot allocate.


class TensorFile(NamedTuple):
    """A key is a position, such as "0"; in an .npz file it may be a tensor's name instead."""

    path: str
    arrays: dict[str, np.ndarray]
    names: dict[str, str]
    allowances: Mapping[str, np.ndarray] = {}  # In goldens: how far rounding can move each element.
    sample_keys: Sequence[str] = ()  # Of all the samples, in a file with the layout for several.

    def by_position(self, names: Sequence[str]) -> TensorFile:
        """Turns the keys that are among these tensor names into their positions."""
        if all(key.isdecimal() for key in self.arrays):
            return self
        if len(names) == len(self.arrays) == 1:
            return self._replace(arrays={"0": next(iter(self.arrays.values()))})
        placed = {str(i): self.arrays[name] for i, name in enumerate(names) if name in self.arrays}
        others = self.arrays.keys() - names
        return self._replace(arrays=placed | {key: self.arrays[key] for key in sorted(others)})


def key_order(key: str) -> tuple[bool, int, str]:
    """Sorts positions as numbers, before any names."""
    return not key.isdecimal(), len(key) if key.isdecimal() else 0, key


def read_tensors(path: str, with_names: bool = False, contents: bytes | None = None) -> TensorFile:
    first = next(read_samples(path, with_names, contents))
    if len(first.sample_keys) > 1:
        raise FileError(
            f"{path} holds several samples, as /value/<sample>/<tensor>", "this file must hold one"
        )
    return first


def read_packaged(package: Package, name: str) -> TensorFile | None:
    contents = package.read(name)
    if contents is None:
        return None
    return read_tensors(f"{package.path.rstrip('/')}/{name}", contents=bytes(contents))


def read_samples(path: str, with_names: bool = False, contents: bytes | None = None) -> Iterator[TensorFile]:
    """One set of tensors, or one for each sample in the layout <sample>/<tensor>."""
    try:
        with open(path, "rb") if contents is None else io.BytesIO(contents) as file:
            magic = file.read(4)
            file.seek(0)
            if magic in (b"\x93NUM", b"PK\x03\x04", b"PK\x05\x06"):
                yield from _read_numpy(path, file)
            else:
                yield from _read_hdf5(path, path if contents is None else file, with_names)
    except (NeurunError, MemoryError):
        raise
    except Exception as error:  # HDF5, zipfile and NumPy report damage with a dozen different types.
        raise FileError(f"cannot read {path} as HDF5, .npy or .npz: {error}") from error


def _read_numpy(path: str, file: io.BufferedIOBase) -> Iterator[TensorFile]:
    stored = np.load(file, allow_pickle=False)
    if isinstance(stored, np.ndarray):
        yield TensorFile(path, {"0": _native(stored)}, {})
        return
    limits.check_bytes(path, sum(member.file_size for member in stored.zip.infolist()))
    if not stored.files or not all(re.fullmatch(r"\d+/\d+", key) for key in stored.files):
        arrays = {re.sub(r"^arr_(?=\d+$)", "", key): _native(stored[key]) for key in stored.files}
        yield TensorFile(path, arrays, {})
        return
    positions: dict[str, list[str]] = {}
    for sample, position in (key.split("/") for key in stored.files):
        positions.setdefault(sample, []).append(position)
    keys = sorted(positions, key=key_order)
    for key in keys:
        arrays = {position: _native(stored[f"{key}/{position}"]) for position in positions[key]}
        yield TensorFile(f"{path}:{key}", arrays, {}, sample_keys=keys)


def _read_hdf5(path: str, source: str | io.BufferedIOBase, with_names: bool) -> Iterator[TensorFile]:
    require_room(*_HDF5_BYTES)
    import h5py

    def member(group: h5py.Group, key: str) -> h5py.HLObject:
        # A soft link can pass through an external one, so neither is followed.
        if not isinstance(group.get(key, getlink=True), h5py.HardLink):
            raise FileError(
                f"{path}: {key!r} is a soft or external link", "store the data in the file itself"
            )
        return group[key]

    def members(group: h5py.Group) -> Iterator[tuple[str, h5py.HLObject]]:
        return ((key, member(group, key)) for key in sorted(group, key=key_order))

    def read(group: h5py.Group) -> dict[str, np.ndarray]:
        datasets = dict(members(group))
        for dataset in datasets.values():
            if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
                raise FileError(f"{path}: {dataset.name} is not a tensor", layout)
            if dataset.external or dataset.is_virtual:
                raise FileError(
                    f"{path}: {dataset.name} uses external storage or is virtual",
                    "store the data in the file itself",
                )
        # A file of a few kB can declare terabytes of zeros.
        limits.check_bytes(path, sum(dataset.nbytes for dataset in datasets.values()))
        return {key: _native(dataset[...]) for key, dataset in datasets.items()}

    layout = "tensors belong in the datasets /value/0, /value/1 and so on"
    with h5py.File(source, "r", locking=False) as file:
        top = list(file)
        if not top:
            yield TensorFile(path, {}, {})
            return
        if "value" not in top or not isinstance(values := member(file, "value"), h5py.Group):
            raise FileError(f"{path} has no group /value", layout)
        names = {}
        if with_names and "name" in top:
            attributes = member(file, "name").attrs.items()
            names = {k: v.decode(errors="replace") if isinstance(v, bytes) else str(v) for k, v in attributes}
        if len(values) and all(isinstance(item, h5py.Group) for _, item in members(values)):
            keys = sorted(values, key=key_order)
            for key, sample in members(values):
                yield TensorFile(f"{path}:/value/{key}", read(sample), names, sample_keys=keys)
        else:
            arrays = read(values)
            group = member(file, "allowance") if "allowance" in top else None
            allowances = read(group) if isinstance(group, h5py.Group) else {}
            _check_allowances(path, arrays, allowances)
            yield TensorFile(path, arrays, names, allowances)


def _check_allowances(path: str, arrays: dict[str, np.ndarray], allowances: dict[str, np.ndarray]) -> None:
    for key, allowance in allowances.items():
        fits = key in arrays and allowance.shape == arrays[key].shape and allowance.dtype.kind == "f"
        if not fits or not (allowance >= 0).all():
            raise FileError(
                f"{path}: /allowance/{key} does not fit /value/{key}",
                "it needs a float of 0 or more for each element; nnpkg test --update writes both",
            )


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "U":
        array = np.char.encode(array)
    if array.dtype.kind == "S":
        return array.astype(object)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def check_capacity(path: str | None, count: int) -> None:
    if path and path.lower().endswith(".npy") and count != 1:
        raise UsageError(f"{path} can hold one tensor, not {count}", "use .npz or .h5")


def write_samples(path: str, samples: Sequence[Sequence[np.ndarray]]) -> None:
    """One sample is written with no level for samples."""
    if len(samples) == 1:
        write_tensors(path, samples[0])
        return
    keys = [f"{number}/{position}" for number, each in enumerate(samples) for position in range(len(each))]
    write_tensors(path, [array for each in samples for array in each], keys=keys)


def write_tensors(
    path: str, arrays: Sequence[np.ndarray], names: Sequence[str] = (), keys: Sequence[str] = ()
) -> None:
    """The extension picks the format; any but .npz and .npy means HDF5. `keys` replace the positions."""
    extension = path.lower()[-4:]
    if extension not in (".npz", ".npy"):
        with new_file(path) as file:
            write_hdf5(file, arrays, names, keys=keys)
        return
    plain = [array.astype("S") if array.dtype.kind == "O" else array for array in arrays]
    if extension == ".npz":
        members = keys or [f"{at} {name}" for at, name in enumerate(names)] or map(str, range(len(plain)))
        _write_npz(path, dict(zip(map(printable, members), plain, strict=True)))
        return
    check_capacity(path, len(plain))
    np.save(buffer := io.BytesIO(), plain[0])  # Given a file, it would not say why a write failed.
    write_file(path, buffer.getbuffer())


def _write_npz(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """As `np.savez`, whose older versions leave the archive open when the disk is full."""
    import zipfile

    with new_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def hdf5_bytes(
    arrays: Sequence[np.ndarray], names: Sequence[str] = (), allowances: Mapping[str, np.ndarray] = {}
) -> memoryview:
    write_hdf5(buffer := io.BytesIO(), arrays, names, allowances)
    return buffer.getbuffer()


def write_hdf5(
    destination: BinaryIO,
    arrays: Sequence[np.ndarray],
    names: Sequence[str] = (),
    allowances: Mapping[str, np.ndarray] = {},
    keys: Sequence[str] = (),
) -> None:
    require_room(*_HDF5_BYTES)
    import h5py

    unsigned = {"b": h5py.h5t.STD_U8LE, "u": h5py.h5t.STD_U8BE}  # NumPy cannot give a byte an order.
    # HDF5 does not recover from a full disk.
    with ErrorHoldingFile(destination) as holding, h5py.File(holding, "w") as file:
        values = file.create_group("value")
        for key, array in zip(keys or map(str, range(len(arrays))), arrays, strict=True):
            holding.check()
            if array.dtype.kind == "O":
                array = array.astype("S")
            elif array.dtype == np.float32:
                array = array.astype(">f4")
            if array.dtype in (np.bool_, np.uint8):
                stored_type = h5py.Datatype(unsigned[array.dtype.kind])
                values.create_dataset(key, data=array.view(np.uint8), dtype=stored_type)
            else:
                values.create_dataset(key, data=array)
        for key, allowance in allowances.items():
            file[f"allowance/{key}"] = allowance
        if names:
            # Tracking the order also gives the attributes an index, which keeps thousands of them linear.
            properties = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
            properties.set_attr_creation_order(h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED)
            properties.set_obj_track_times(False)  # The `create_group` of h5py 3.11 stores the time of day.
            attributes = h5py.Group(h5py.h5g.create(file.id, b"name", gcpl=properties)).attrs
            for position, name in enumerate(names):
                attributes[str(position)] = printable(name)
