"""A model's file is truncated, saved over or replaced under a session."""

import json
import os
import zipfile

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.frontend import stored
from neurun.frontend.circle import write_model
from neurun.ir.tensor import BOOL, I64
from tests.support.models import assert_same, constant
from tests.support.networks import Net

ROWS, WIDTH = 6, 4096


def content(value):
    """Its table is read by a kernel and after a shape that depends on data, and is itself an output."""
    net, table = Net(), constant(np.full((ROWS, WIDTH), value, np.float32))
    indices = net("WHERE", net.input((ROWS,), BOOL), output=I64)
    scaled = net("MUL", net.input((1, 1, 1), signature=(-1, 1, 1)), table)
    return write_model(net.model(net("GATHER", table, indices), scaled, table))


OLD, NEW = content(1), content(2)


def assert_gives(session, value, rows=2, batch=1):
    outputs = session.run([np.arange(ROWS) < rows, np.ones((batch, 1, 1), np.float32)])
    shapes = [(rows, 1, WIDTH), (batch, ROWS, WIDTH), (ROWS, WIDTH)]
    assert_same(outputs, [np.full(shape, value, np.float32) for shape in shapes])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "m.circle").write_bytes(OLD)
    return tmp_path / "m.circle"


def packed(file, form):
    """What to open, and the file that holds the model."""
    manifest = json.dumps({"models": [file.name]})
    if form == "folder":
        (file.parent / "metadata").mkdir()
        (file.parent / "metadata/MANIFEST").write_text(manifest)
        return file.parent, file
    if form == "zip":
        with zipfile.ZipFile(path := file.with_suffix(".zip"), "w") as archive:
            archive.writestr("metadata/MANIFEST", manifest)
            archive.write(file, file.name)
        return path, path
    return file, file


@pytest.mark.parametrize("later", [b"", NEW], ids=["truncated", "saved over"])
@pytest.mark.parametrize(
    ("form", "backend", "cached"),
    [("file", "cpu", 1), ("file", "reference", 0), ("folder", "reference", 1), ("zip", "reference", 1)],
)
def test_a_session_that_has_read_its_model_keeps_it(file, form, backend, cached, later):
    path, holder = packed(file, form)
    session = Session(path, backend=backend, settings={"NEURUN_CACHE": cached})
    holder.write_bytes(later)
    assert_gives(session, 1)
    assert_gives(session, 1, rows=3, batch=2)
    assert_gives(Session(OLD, backend=backend), 1, batch=2)


@pytest.mark.parametrize("later", [b"", NEW, OLD[:-1]], ids=["truncated", "saved over", "shortened"])
def test_a_warm_session_runs_its_cached_plans_and_refuses_to_compile_others(file, later):
    assert_gives(Session(file, backend="reference"), 1)
    session, times = Session(file, backend="reference"), file.stat()
    file.write_bytes(later)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_gives(session, 1, rows=4)
    for call in (lambda: assert_gives(session, 1, batch=2), lambda: session.models):
        with pytest.raises(neurun.ModelError, match=r"^\S+m.circle was overwritten.*open a new session"):
            call()
    assert_gives(session, 1)
    assert_gives(Session(OLD, backend="reference"), 1, batch=2)
    assert_gives(Session(NEW, backend="reference"), 2, batch=2)


@pytest.mark.parametrize("later", [None, b"", NEW], ids=["unchanged", "truncated", "saved over"])
def test_the_kernels_copy_of_a_large_file_counts_only_if_it_has_the_same_hash(file, monkeypatch, later):
    monkeypatch.setattr(stored, "_WORTH_A_THREAD", 1)
    send, sent = os.sendfile, []

    def write_then_send(*arguments):
        if later is not None:
            file.write_bytes(later)
        sent.append(send(*arguments))
        return sent[-1]

    monkeypatch.setattr(os, "sendfile", write_then_send)
    if later is None:
        session = Session(file, backend="reference")
        file.write_bytes(NEW)
        assert_gives(session, 1)
    else:
        with pytest.raises(neurun.ModelError, match="overwritten"):
            Session(file, backend="reference")
    assert sent


def test_a_large_file_is_read_where_the_kernel_cannot_copy_it(file, monkeypatch):
    monkeypatch.setattr(stored, "_WORTH_A_THREAD", 1)
    monkeypatch.delattr(os, "sendfile")
    assert_gives(Session(file, backend="reference"), 1)
    assert not [*file.parent.glob("cache/*-part")]


def test_a_file_that_is_renamed_over_or_saved_unchanged_still_serves(file):
    Session(file, backend="reference")
    session = Session(file, backend="reference")
    file.write_bytes(OLD)
    file.with_suffix(".new").write_bytes(NEW)
    file.with_suffix(".new").replace(file)
    assert_gives(session, 1)


def test_a_large_sparse_file_reads_and_hashes_as_its_bytes_do(tmp_path):
    with open(path := tmp_path / "large", "wb") as file:
        for megabytes in (3, 9):
            file.seek(megabytes << 20)
            file.write(np.random.default_rng(0).bytes(1_500_001))
        file.truncate(stored._WORTH_A_THREAD + 5)
    on_disk, data = stored.OnDisk(str(path)), path.read_bytes()
    assert on_disk.digest() == stored.Held(data).digest() != stored.Held(data[:-1]).digest()
    assert bytes(on_disk.read()) == data


@pytest.mark.parametrize("cached", [0, 1])
@pytest.mark.parametrize("later", [b"", NEW], ids=["truncated", "saved over"])
def test_a_write_in_the_middle_of_reading_is_an_error(file, monkeypatch, cached, later):
    os.utime(file, (0, 0))
    read = os.preadv

    def read_then_write(*arguments):
        count = read(*arguments)
        file.write_bytes(later)
        return count

    monkeypatch.setattr(stored, "_CHUNK", len(OLD) // 2)
    monkeypatch.setattr(os, "preadv", read_then_write)
    with pytest.raises(neurun.ModelError, match="overwritten"):
        Session(file, settings={"NEURUN_CACHE": cached})
    assert neurun.cache_usage()[0] == 0
