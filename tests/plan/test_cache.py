"""The cache of compiled plans."""

import mmap
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.config import Settings
from neurun.frontend.circle import write_model
from neurun.plan import cache
from tests.support.models import assert_same
from tests.support.networks import chain, eight_operators, growing_loop, normal

RUN = """
import sys, numpy, neurun
session = neurun.Session(sys.argv[1])
outputs = session.run([numpy.ones(each.shape, each.dtype) for each in session.inputs])
print(outputs[0].tobytes().hex(), *sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.circle").write_bytes(write_model(eight_operators()))
    return tmp_path / "m.circle"


def start(script, *arguments):
    return subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, text=True)


def words(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return output.split()


def is_warm(model, **options):
    session = Session(model, **options)
    session.prepare()
    return "driver" not in vars(session._loader)


def test_eight_processes_share_a_cold_cache_and_a_warm_one_imports_no_compiler(model):
    cold = [words(process)[0] for process in [start(RUN, model) for _ in range(8)]]
    result, *modules = words(start(RUN, model))
    assert set(cold) == {result}
    assert neurun.cache_usage()[0] == 2
    heavy = ("llvmlite", "flatbuffers", "pyopencl", "neurun.ops", "neurun.compiler", "neurun.frontend.circle")
    assert not [name for name in modules if name.startswith(heavy)]


def test_the_key_is_the_content_and_the_settings_that_change_code(model, tmp_path):
    assert not is_warm(model)
    assert is_warm(model.read_bytes())
    assert not is_warm(model, threads=99)
    assert not is_warm(model, backend="reference")
    assert not is_warm(model, settings={"FP16_ENABLE": 1})
    assert not is_warm(model, settings={"NEURUN_CACHE": 0})
    times = model.stat()
    model.write_bytes(write_model(chain(1)))
    os.utime(model, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not is_warm(model)


def test_the_same_sources_installed_again_hit_and_edited_ones_miss(model, tmp_path, monkeypatch):
    def compiles(installation):
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / installation))
        return "neurun.compiler" in words(start(RUN, model))

    for installation in ("first", "second"):
        shutil.copytree(neurun.__path__[0], tmp_path / installation / "neurun", copy_function=shutil.copy)
    assert [compiles("first"), compiles("second")] == [True, False]

    source = tmp_path / "second/neurun/errors.py"
    times = source.stat()
    source.write_text(source.read_text().replace("The errors", "All errors"))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [compiles("second"), compiles("first")] == [True, False]


def test_a_warm_start_reads_no_source(model, monkeypatch):
    monkeypatch.setattr(cache.Cache, "_code", "")
    assert not is_warm(model)
    monkeypatch.setattr(cache.Cache, "_code", "")
    monkeypatch.delattr(cache, "_source_digest")
    assert is_warm(model)


def test_plans_that_hold_graphs_survive_the_cache():
    content, inputs = write_model(growing_loop()), [np.float32([3, 4]), np.int32(2)]
    assert not is_warm(content)
    assert is_warm(content)
    assert Session(content).run(inputs)[0].tolist() == [3, 4, 6, 6]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:10],
        lambda data: data[:-1],
        lambda data: data[:20] + b"\xff" + data[21:],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    ],
)
def test_a_damaged_entry_is_rebuilt(model, folder, damage):
    inputs = [normal(1, 6, 6, 3)]
    expected = Session(model).run(inputs)
    for entry in folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert not is_warm(model)
    assert is_warm(model)
    assert_same(Session(model).run(inputs), expected)


def test_an_entry_under_another_name_or_writable_by_others_is_not_used(folder):
    store = cache.Cache(Settings({}, {}))
    store.store("a", 1)
    (entry,) = folder.glob("*-plan")
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    os.link(entry, folder / (store.name("b") + ".neurun-plan"))
    assert (store.load("a"), store.load("b")) == (1, None)
    entry.chmod(0o666)
    assert store.load("a") is None


def test_large_arrays_are_mapped_and_aligned():
    store = cache.Cache(Settings({}, {}))
    store.store("key", [np.arange(3, dtype=np.uint8), np.arange(5.0), np.arange(10_000)])
    _, small, large = store.load("key")
    assert (small.ctypes.data % 64, large.ctypes.data % mmap.PAGESIZE) == (0, 0)
    assert not large.flags.writeable
    assert_same([large], [np.arange(10_000)])


def test_the_least_recently_used_entries_make_room(folder):
    store = cache.Cache(Settings({"NEURUN_CACHE_MB": 1}, {}))
    store.store("too large", bytes(2 << 20))
    for age, key in enumerate("abc"):
        store.store(key, bytes(300_000))
        os.utime(folder / (store.name(key) + ".neurun-plan"), (age, age))
    (folder / "notes.txt").write_text("not ours")
    store.load("a")
    store.store("d", bytes(300_000))
    assert [key for key in ["too large", *"abcd"] if store.load(key)] == ["a", "c", "d"]
    neurun.clear_cache()
    assert [each.name for each in folder.iterdir()] == ["notes.txt"]


def test_a_folder_that_cannot_be_written_only_costs_time(model, folder):
    folder.write_text("a file, where the folder should be")
    assert not is_warm(model)
    assert not is_warm(model)


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_during_a_write_leaves_the_old_entry(folder, killed):
    store = cache.Cache(Settings({}, {}))
    store.store("key", "old")
    writer = start(
        "import resource, signal\n"
        "from neurun import config\nfrom neurun.plan import cache\n"
        f"signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if killed else 'SIG_IGN'})\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
        "cache.Cache(config.Settings({}, {})).store('key', bytes(100_000))"
    )
    writer.communicate()
    assert (writer.returncode != 0, store.load("key")) == (killed, "old")
    for leftover in folder.glob("*-part"):
        os.utime(leftover, (0, 0))
    assert neurun.cache_usage()[0] == 1 + killed
    store.store("key", "new")
    assert neurun.cache_usage()[0] == 1
