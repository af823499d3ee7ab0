"""`prepare` touches the pages that a run needs, and changes no result."""

import resource
import subprocess
import sys

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.frontend.circle import write_model
from neurun.ir.tensor import I32
from tests.support.long_models import lstm
from tests.support.models import assert_same, run_reference
from tests.support.networks import Net, accumulator, eight_operators, normal

LOCKED = """
import ctypes, sys, numpy, neurun
if ctypes.CDLL(None).mlockall(7):  # Present and future pages, as they are touched.
    sys.exit(77)
for _ in range(2):
    print(neurun.Session(sys.argv[1], backend="reference").run([numpy.ones((1, 1024))])[0].max())
"""


def wide_layer(weights):
    net = Net()
    return write_model(net.model(net("FULLY_CONNECTED", net.input((1, weights.shape[1])), weights, None)))


def softmax_of_many_rows():
    net = Net()
    return write_model(net.model(net("MEAN", net("SOFTMAX", net.input((100, 999)), beta=1.0), [0])))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "make",
    [lambda: write_model(eight_operators()), softmax_of_many_rows, lambda: wide_layer(normal(4096, 1024))],
)
def test_the_first_run_meets_hardly_a_new_page(make):
    content = make()
    Session(content, threads=1).prepare()
    session = Session(content, threads=1)
    session.prepare()
    inputs = [np.ones(each.shape, each.dtype) for each in session.inputs]
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    session.run(inputs)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before <= 4


def test_a_large_table_that_is_indexed_is_not_touched():
    net, table = Net(), normal(1024, 512)
    rows = net("GATHER", table, net.input((1,), I32))
    session = Session(net.model(net("FULLY_CONNECTED", rows, normal(64, 512), None)), threads=1)
    session.prepare()
    image = session._context.current.prepared.plan.steps[0].work.image
    assert image.weights.streamed == image.weights.nbytes - table.nbytes


def test_a_rehearsal_leaves_no_trace_in_the_state():
    session = Session(accumulator())
    for expected in ([11, 22], [12, 24]):
        session.prepare()
        assert session.run([np.float32([1, 2])])[0].tolist() == expected
    model, inputs = lstm(3), [normal(1, 3, 8)]
    prepared, plain = Session(model), Session(model)
    prepared.prepare()
    assert_same(prepared.run(inputs), run_reference(model, inputs), 1e-5)
    plain.run(inputs)
    prepared.prepare()
    assert_same(prepared.run(inputs), plain.run(inputs))


def test_a_rehearsal_that_divides_by_zero_is_no_error():
    net = Net()
    session = Session(net.model(net("DIV", np.int32([6]), net.input((1,), I32))))
    session.prepare()
    assert session.run([np.int32([2])])[0].tolist() == [3]
    with pytest.raises(neurun.RunError, match="out of range"):
        session.run([np.int32([0])])


def test_a_process_that_has_locked_its_memory_opens_a_large_model(tmp_path):
    (path := tmp_path / "m.circle").write_bytes(wide_layer(np.ones((1024, 1024), np.float32)))
    result = subprocess.run([sys.executable, "-c", LOCKED, path], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("this user may not lock so much memory")
    assert result.stdout.split() == ["1024.0"] * 2, result.stderr
