"""Packed weights: shared by shapes, sessions and processes, and made with little memory."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.backend.cpu.codegen.gemm import weights as gemm_weights
from neurun.backend.cpu.passes import scaled_weights
from neurun.backend.cpu.passes.winograd import guard, transforms
from neurun.frontend.circle import read_model, write_model
from neurun.ir.tensor import I8, I32, Quantization, Tensor
from neurun.loader import Source
from neurun.plan import spool, weights
from neurun.plan.cache import Cache
from neurun.plan.packer import Packer
from tests.support.models import assert_same
from tests.support.networks import SAME, Net, normal

PEAK = """
import sys, numpy, neurun
def peak():
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))
peaks = []
for path in sys.argv[1:]:
    session = neurun.Session(path, threads=1)
    session.prepare()
    session.run([numpy.ones(each.shape, each.dtype) for each in session.inputs])
    peaks.append(peak())
print(peaks[-1] - peaks[0])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path / "cache"))
    gc.collect()
    return tmp_path / "cache"


def dense(layers=2, width=512, signature=(-1, 512)):
    net = Net()
    value = net.input((1, width), signature=signature)
    for seed in range(layers):
        value = net("FULLY_CONNECTED", value, normal(width, width, seed=seed) / width**0.5, normal(width))
    return write_model(net.model(value))


def four_bit(layers, width):
    net, random = Net(), np.random.default_rng(0)
    value = net.input((1, width))
    for _ in range(layers):
        values = random.integers(-8, 8, (width, width), I8)
        matrix = Tensor(values.shape, I8, "", Quantization.of(0.2 / width**0.5), values, storage="int4")
        value = net("FULLY_CONNECTED", value, matrix, normal(width))
    return write_model(net.model(value))


def convolutional():
    net = Net()
    image = net.input((1, 8, 8, 96), signature=(1, -1, -1, 96))
    return write_model(net.model(net("CONV_2D", image, normal(96, 3, 3, 96) / 30, normal(96), **SAME)))


def embedding(rows=1024):
    net = Net()
    return write_model(net.model(net("GATHER", normal(rows, 512), net.input((3,), I32, signature=(-1,)))))


CASES = {
    "dense": (dense, [normal(rows, 512) for rows in (1, 3, 17, 130)]),
    "convolution": (convolutional, [normal(1, *sides, 96) for sides in [(8, 8), (2, 3), (1, 9), (33, 20)]]),
    "table": (embedding, [np.arange(count, dtype=I32) for count in (3, 1, 40)]),
}


def pack_bytes(folder):
    return sum(each.stat().st_size for each in folder.glob("*-weights"))


def mapped_bytes():
    return sum(map(len, weights._OPEN_PACKS.values()))


@pytest.mark.parametrize("cached", [0, 1])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_further_shapes_sessions_and_thread_counts_add_no_weights(folder, case, backend, cached):
    build, (first, *others) = CASES[case]
    content, before = build(), mapped_bytes()
    options = {"backend": backend, "strict": True, "settings": {"NEURUN_CACHE": cached}}
    sessions = [Session(content, threads=threads, **options) for threads in (1, 2)]
    sessions[0].run([first])
    once = mapped_bytes() - before
    assert once > 0.9 * len(content)
    oracle = Session(neurun.Session(content).models[0], backend="reference")
    for turn, array in enumerate(others):
        np.testing.assert_allclose(sessions[turn % 2].run([array])[0], oracle.run([array])[0], atol=2e-4)
    assert (mapped_bytes() - before, pack_bytes(folder)) == (once, once * cached)
    for session in sessions:
        session.close()
    gc.collect()
    assert mapped_bytes() == before


@pytest.mark.parametrize("case", ["dense", "convolution"])
def test_a_later_shape_computes_no_weights_and_gives_the_bytes_of_a_first(monkeypatch, case):
    build, (first, *_, last) = CASES[case]
    with Session(content := build(), settings={"NEURUN_CACHE": 0}) as session:
        expected = session.run([last])
    with Session(content) as session:
        session.run([first])
    gc.collect()
    for module, name in (
        (gemm_weights, "pack"),
        (scaled_weights, "balance"),
        (guard, "balance"),
        (transforms, "distinct_weights"),
    ):
        monkeypatch.delattr(module, name)
    assert_same(Session(content).run([last]), expected)


def test_integer_weights_are_summed_once_for_all_shapes(monkeypatch):
    summed, einsum = [], np.einsum
    monkeypatch.setattr(np, "einsum", lambda *given, **how: summed.append(given) or einsum(*given, **how))
    session = Session(four_bit(3, 512), strict=True)
    for rows in (1, 9):
        session.prepare([(rows, 512)])
    assert len(summed) == 3


@pytest.mark.parametrize("damage", ["removed", "truncated", "changed"])
def test_a_lost_or_damaged_pack_is_made_again(folder, damage):
    content, inputs = dense(), [normal(1, 512)]
    earlier = Session(content)  # It keeps the pack mapped.
    expected = earlier.run(inputs)
    (pack,) = folder.glob("*-weights")
    sound = pack.read_bytes()
    if damage == "removed":
        pack.unlink()
        assert_same(earlier.run(inputs), expected)
    else:
        pack.write_bytes(sound[:4096] if damage == "truncated" else bytes(4096) + sound[4096:])
        os.utime(pack, (0, 0))
    assert_same(Session(content).run(inputs), expected)
    assert pack.read_bytes() == sound


@pytest.mark.parametrize("obstacle", ["small cache", "no folder", "full disk"])
def test_weights_that_cannot_be_cached_are_still_shared(folder, monkeypatch, obstacle):
    content, inputs, write = dense(5), [normal(2, 512)], os.pwrite
    with Session(content, settings={"NEURUN_CACHE": 0}) as session:
        expected = session.run(inputs)
    gc.collect()
    if obstacle == "small cache":
        monkeypatch.setenv("NEURUN_CACHE_MB", "1")
    elif obstacle == "no folder":
        folder.write_text("a file, where the folder should be")
    else:
        monkeypatch.setattr(os, "pwrite", lambda to, data, at: write(to, data[:9] if at else data, at))
    before, session = mapped_bytes(), Session(content)
    session.run([normal(1, 512)])
    assert_same(session.run(inputs), expected)
    assert len(content) * 0.9 < mapped_bytes() - before < len(content) * 1.1
    assert not folder.is_dir() or not [*folder.glob("*-weights"), *folder.glob("*-part")]


def test_a_spool_keeps_zeros_as_holes(tmp_path):
    data = bytes(2 * spool.CHUNK) + b"middle" + bytes(3 * spool.CHUNK - 6)
    with spool.Spool(str(tmp_path)) as file:
        file.write(data)
        assert file.mapped()[:] == data
        assert os.stat(file.path).st_blocks * 512 < 2 * spool.CHUNK


def test_the_blob_holds_each_constant_at_its_offset_whichever_block_it_lies_in():
    old, new = ([Tensor.constant(normal(n, 300, seed=seed)) for n in (300, 1, 5)] for seed in (0, 1))
    with weights.WeightStore(Cache(None)):
        for tensors in old, [new[0], old[2], old[0], new[1]]:
            with Packer() as packer:
                offsets = [packer.add(each) for each in tensors]
                packed = packer.finish()
    assert len(packed.blocks) == 2
    for tensor, offset in zip(tensors, offsets, strict=True):
        assert packed.blob()[offset : offset + tensor.nbytes].tobytes() == tensor.value.tobytes()


def test_weights_that_are_unpacked_into_a_file_keep_their_values(tmp_path):
    contents, path = four_bit(9, 1402), tmp_path / "model.circle"
    path.write_bytes(contents)
    source = Source(path)
    for ours, plain in zip(
        source.models[0].graphs[0].nodes, read_model(contents).graphs[0].nodes, strict=True
    ):
        np.testing.assert_array_equal(ours.inputs[1].value, plain.inputs[1].value)
        assert np.shares_memory(ours.inputs[1].value, np.frombuffer(source.buffers()[-1][1], I8))


@pytest.mark.parametrize(
    ("small", "large", "share"),
    [
        (lambda: embedding(8), lambda: embedding(48 << 10), 0.2),
        (dense, lambda: dense(24, 1024, None), 1.3),
        (dense, lambda: dense(1, 5000, None), 1.3),
        (lambda: four_bit(1, 512), lambda: four_bit(64, 1024), 2.6),
    ],
    ids=["table", "many layers", "one layer", "4 bits, which are read as bytes"],
)
def test_a_large_model_adds_little_more_to_the_peak_than_a_run_reads(tmp_path, small, large, share):
    paths = [tmp_path / "small.circle", tmp_path / "large.circle"]
    for path, build in zip(paths, (small, large), strict=True):
        path.write_bytes(build())
    for _ in ("cold", "warm"):
        growth = int(subprocess.check_output([sys.executable, "-c", PEAK, *paths]))
        assert growth < share * paths[1].stat().st_size
    neurun.clear_cache()
    paths[1].unlink()
