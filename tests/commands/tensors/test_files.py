import io
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

from neurun import LimitError
from nnpackage_run.errors import FileError
from nnpackage_run.tensors.files import hdf5_bytes, read_samples, read_tensors, write_tensors
from tests.support.commands import run

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "t.h5")


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        ("float32", "IEEE_F32BE"),
        ("int32", "STD_I32LE"),
        ("int64", "STD_I64LE"),
        ("uint8", "STD_U8BE"),
        ("bool", "STD_U8LE"),
        ("int8", "STD_I8LE"),
        ("int16", "STD_I16LE"),
    ],
)
def test_dumps_have_upstreams_layout(path, dtype, stored):
    write_tensors(path, [X.astype(dtype), np.ones((), dtype)])

    with h5py.File(path) as file:
        assert list(file) == ["value"]
        assert file["value/0"].id.get_type() == getattr(h5py.h5t, stored)
        assert file["value/1"].shape == ()
        np.testing.assert_array_equal(file["value/0"], X.astype(dtype))


@pytest.mark.parametrize("name", ["t.h5", "t.NPZ"])
def test_round_trip(tmp_path, name):
    arrays = [
        X.T,
        X[:0],
        X.astype(np.complex64),
        X.astype(np.float16),
        np.array([b"a", "é".encode()], object),
    ]
    write_tensors(str(tmp_path / name), arrays)

    for found, array in zip(read_tensors(str(tmp_path / name)).arrays.values(), arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)


def test_dumps_hold_no_time_of_day():
    with h5py.File(io.BytesIO(hdf5_bytes([X], ["x"]))) as file:
        assert [h5py.h5g.get_objinfo(file.id, name).mtime for name in (b"value", b"value/0", b"name")] == [
            0
        ] * 3


def test_byte_orders_chunks_and_more_than_ten_tensors(path):
    with h5py.File(path, "w") as file:
        for i in range(12):
            file.create_dataset(f"value/{i}", data=(X + i).astype("<>"[i % 2] + "f4"), compression="gzip")

    arrays = read_tensors(path).arrays

    assert list(arrays) == [str(i) for i in range(12)]
    for i in range(12):
        np.testing.assert_array_equal(arrays[str(i)], X + i, strict=True)


def test_samples_come_in_numeric_order_and_are_not_compared(path):
    with h5py.File(path, "w") as file:
        for sample in range(11):
            file[f"value/{sample}/0"] = X + sample

    assert [sample.arrays["0"][0, 0] for sample in read_samples(path)] == list(range(11))
    with pytest.raises(FileError, match="<sample>"):
        read_tensors(path)


def test_npz_keys_are_positions_or_names(tmp_path):
    np.savez(tmp_path / "plain.npz", X, X + 1)
    np.savez(tmp_path / "named.npz", b=X + 1, a=X)

    for name in ("plain.npz", "named.npz"):
        arrays = read_tensors(str(tmp_path / name)).by_position(["a", "b"]).arrays
        assert (arrays["0"][0, 0], arrays["1"][0, 0]) == (0, 1)


def test_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "p.npy", np.array([{}], object))

    with pytest.raises(FileError, match="pickle"):
        read_tensors(str(tmp_path / "p.npy"))


@pytest.mark.parametrize("kind", ["group link", "dataset link", "soft link", "storage", "virtual"])
def test_data_in_other_files_is_refused(tmp_path, path, kind):
    other = str(tmp_path / "other.h5")
    write_tensors(other, [X])
    with h5py.File(path, "w") as file:
        if kind == "group link":
            file["value"] = h5py.ExternalLink(other, "value")
        elif kind == "dataset link":
            file["value/0"] = h5py.ExternalLink(other, "value/0")
        elif kind == "soft link":
            file["elsewhere"] = h5py.ExternalLink(other, "value")
            file["value/0"] = h5py.SoftLink("/elsewhere/0")
        elif kind == "storage":
            file.create_dataset("value/0", (4,), "u1", external=[(other, 0, 4)])
        else:
            layout = h5py.VirtualLayout(X.shape, X.dtype)
            layout[:] = h5py.VirtualSource(other, "value/0", X.shape)
            file.create_virtual_dataset("value/0", layout)

    with pytest.raises(FileError, match="store the data in the file itself"):
        read_tensors(path)


def test_a_small_file_cannot_claim_all_memory(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("value/0", (1 << 20, 1 << 20), "f4", chunks=(16, 16))

    with pytest.raises(LimitError, match="MiB"):
        read_tensors(path)


def test_other_layouts_and_damage_are_explained(tmp_path, path):
    with h5py.File(path, "w") as file:
        file["input"] = X
    with pytest.raises(FileError, match="/value/0"):
        read_tensors(path)

    (tmp_path / "t.h5").write_bytes(hdf5_bytes([X])[:900])
    with pytest.raises(FileError, match="cannot read"):
        read_tensors(path)


@pytest.mark.parametrize("name", ["t.h5", "t.npz"])
def test_writing_holds_no_copy_of_the_whole_file(name, tmp_path):
    arrays = [np.ones(1 << 18, np.float32)] * 32
    tracemalloc.start()
    write_tensors(str(tmp_path / name), arrays)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 8 << 20 < 32 << 20 < (tmp_path / name).stat().st_size


@pytest.mark.parametrize("name", ["t.h5", "t.npz"])
def test_a_disk_that_fills_at_any_point_is_one_error(name, tmp_path):
    script = (
        "import os, resource, sys, numpy as np\n"
        "from nnpackage_run.tensors.files import FileError, write_tensors\n"
        "def write(): write_tensors(sys.argv[1], [np.ones(n % 9 * 300) for n in range(200)], ['x'] * 200)\n"
        "write()\n"
        "size = os.path.getsize(sys.argv[1])\n"
        "for room in np.linspace(0, size - 1, 12, dtype=int).tolist():\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, (room, size))\n"
        "    try: write()\n"
        "    except FileError as error: print(error)"
    )
    result = run(sys.executable, "-c", script, tmp_path / name)

    assert (result.stdout.count("File too large"), result.stderr) == (12, "")
    assert [each.name for each in tmp_path.iterdir()] == [name]
    assert len(read_tensors(str(tmp_path / name)).arrays) == 200
