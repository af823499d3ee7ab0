"""The Python API."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.context import PLANS
from neurun.frontend.circle import write_model
from neurun.ir.graph import Model, Signature
from neurun.ir.tensor import BOOL, F32, I8, I32, STRING, U8
from neurun.plan.backend import LARGE_ARRAY
from tests.support.litert import run_litert
from tests.support.models import assert_same, constant, random_array, tensor
from tests.support.networks import SAME, Net, accumulator, chain, eight_operators, normal

X = np.float32([1, 2, 3, 4])


def test_loads_from_a_path_and_from_bytes(tmp_path):
    content = write_model(chain(2))
    (tmp_path / "m.circle").write_bytes(content)
    for source in (tmp_path / "m.circle", str(tmp_path / "m.circle"), content, bytearray(content)):
        with Session(source) as session:
            assert_same(session.run([X]), [X + 2])
            assert [(each.name, each.shape, each.dtype) for each in session.inputs] == [("x", (4,), F32)]


@pytest.mark.parametrize(
    "given",
    [
        (X,),
        {"x": X},
        {0: X},
        [X.tolist()],
        [X.astype(">f4")],
        [X.astype(np.float64)],
        [X.astype(np.int64)],
        [np.repeat(X, 2)[::2]],
        [X[::-1].copy()[::-1]],
    ],
)
def test_takes_inputs_as_they_come(given):
    session = Session(chain(1))
    for _ in range(2):  # The second run may take the short path.
        assert_same(session.run(given), [X + 1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "takes 1 inputs, not 0"),
        ([X, X], "takes 1 inputs, not 2"),
        (X, "list or a dict"),
        ({"y": X}, "no input 'y'.*0: 'x'"),
        ({}, "'x' is missing"),
        ([["a"] * 4], "takes float32"),
        ([[[1], [1, 2]]], "not an array"),
        ([X + 1j], "not complex"),
    ],
)
def test_refuses_bad_inputs_and_still_works(given, message):
    session = Session(chain(1))
    session.run([X])
    with pytest.raises(neurun.InputError, match=message):
        session.run(given)
    assert_same(session.run([X]), [X + 1])


def test_refuses_values_that_would_change():
    net = Net()
    session = Session(net.model(net.input((1,), I32), net.input((1,), U8, scale=0.5), net.input((1,), BOOL)))
    assert_same(session.run([[7], [255], [1]]), [np.int32([7]), np.uint8([255]), np.bool_([1])])
    with pytest.raises(neurun.InputError, match="values from 4294967296"):
        session.run([[2**32], [0], [0]])
    with pytest.raises(neurun.InputError, match="--force_float"):
        session.run([[0], [0.5], [0]])
    with pytest.raises(neurun.InputError, match="takes bool"):
        session.run([[0], [0], [2]])


def test_strings_arrive_as_bytes():
    net = Net()
    (result,) = Session(net.model(net.input((2,), STRING))).run([["é", b"a\0"]])
    assert result.tolist() == ["é".encode(), b"a\0"]


@pytest.mark.parametrize("model", [7, b"", b"no model at all, just text", "no/such/file"])
def test_what_is_no_model_is_a_model_error(model):
    with pytest.raises(neurun.ModelError):
        Session(model)


def test_results_are_the_callers_own():
    session, given = Session(chain(1)), X.copy()
    results = [session.run([given * n])[0] for n in range(3)]
    session.close()
    assert_same(results, [X * n + 1 for n in range(3)])
    assert_same([given], [X])
    with pytest.raises(neurun.RunError, match="closed"):
        session.run([X])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_large_arrays_are_neither_written_nor_shared(backend):
    net, size = Net(), LARGE_ARRAY
    first, second = net.input((size,)), net.input((size,))
    difference = net("SUB", second, first)
    session = Session(net.model(net("NEG", difference), difference, difference), backend=backend)
    x, y = normal(size), normal(size, seed=1)
    unaligned = np.frombuffer(b"\0" + y.tobytes(), F32, offset=1)
    runs = [session.run([x, other]) for other in (y, y, unaligned, np.repeat(y, 2)[::2])]
    for outputs in runs:
        assert_same(outputs, [-(y - x), y - x, y - x])
    assert not any(np.shares_memory(*pair) for pair in combinations([x, y, *runs[1], *runs[2]], 2))
    assert_same([x, y], [normal(size), normal(size, seed=1)])


def test_out_reuses_buffers():
    session, out = Session(chain(1)), [np.zeros(4, F32)]
    for scale in range(3):
        assert session.run([X * scale], out=out)[0] is out[0]
        assert_same(out, [X * scale + 1])
    for bad in ([], [np.zeros(5, F32)], [np.zeros(4)], [np.broadcast_to(X, 4)]):
        with pytest.raises(neurun.InputError, match="out"):
            session.run([X], out=bad)


def test_out_may_be_the_inputs():
    net = Net()
    first, second = net.input((4,)), net.input((4,))
    buffers = [X.copy(), X * 2]
    Session(net.model(second, first)).run(buffers, out=buffers)
    assert_same(buffers, [X * 2, X])


def test_state_is_saved_restored_and_reset():
    session, ones = Session(accumulator()), [np.ones(2, F32)]
    session.run(ones)
    saved = session.save_state()
    session.profile(ones)
    session.intermediates(ones)
    assert session.run(ones)[0].tolist() == [12, 22]
    session.restore_state(saved)
    assert session.run(ones)[0].tolist() == [12, 22]
    session.reset()
    assert session.run(ones)[0].tolist() == [11, 21]
    with pytest.raises(neurun.InputError, match="not of this model"):
        session.restore_state({})


def test_threads_share_a_session_or_have_their_own():
    content = write_model(eight_operators())
    shared, images = Session(content), [normal(1, 6, 6, 3, seed=seed) for seed in range(4)]
    expected = [shared.run([image]) for image in images]

    def work(number):
        session = shared if number % 2 else Session(content)
        for _ in range(50):
            assert_same(session.run([images[number]]), expected[number])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_signatures_choose_the_entry_and_name_its_tensors():
    signatures = {"one": Signature(0, {"a": 0}, {"b": 0}), "three": Signature(1, {"c": 0}, {"d": 0})}
    content = write_model(Model(chain(1).graphs + chain(3).graphs, signatures))
    session = Session(content, signature="three")
    assert (session.inputs[0].name, session.outputs[0].name, len(session.placement)) == ("c", "d", 3)
    assert_same(session.run({"c": X}), [X + 3])
    assert_same(Session(content).run({"a": X}), [X + 1])
    with pytest.raises(neurun.ConfigError, match="choose from 'one', 'three'"):
        Session(content, signature="two")


def quantized_network():
    net, rng = Net(), np.random.default_rng(0)
    image = net.input((1, 8, 8, 3), I8, scale=0.05, zero_point=-3)
    weights, bias = constant(random_array(rng, (4, 3, 3, 3), I8), scale=0.01), constant([9] * 4, scale=5e-4)
    features = net("CONV_2D", image, weights, bias, output=tensor((), I8, 0.2, 5), **SAME)
    return net.model(net("RESHAPE", features, [1, -1]))


def test_force_float_converts_at_the_edges():
    model, image = quantized_network(), random_array(np.random.default_rng(1), (1, 8, 8, 3), I8)
    session = Session(model, force_float=True)
    assert {(each.dtype, each.quantization) for each in session.inputs + session.outputs} == {(F32, None)}
    expected = (run_litert(model, [image])[0].astype(F32) - 5) * np.float32(0.2)
    assert_same(session.run([(image.astype(F32) + 3) * 0.05]), [expected], 1e-6)
    assert [each.op for each in session.placement] == ["CONV_2D", "RESHAPE"]


def test_force_float_leaves_integers_with_a_scale_of_zero():
    net = Net()
    model = net.model(net("CAST", net.input((3,), F32), output=tensor((3,), U8, 0.0, 0)))
    (result,) = Session(model, force_float=True).run([np.array([1, 2, 200], F32)])
    assert (result.dtype, result.tolist()) == (U8, [1, 2, 200])


def test_a_quantized_network_runs_at_another_size():
    model, image = quantized_network(), random_array(np.random.default_rng(2), (1, 11, 5, 3), I8)
    session = Session(model)
    assert_same(session.run([image]), run_litert(model, [image]))
    assert session.outputs[0].shape == (1, 220)
    assert session.notices == ["input 'input0' is declared as [1, 8, 8, 3]; running at [1, 11, 5, 3]"]


def test_an_unknown_batch_needs_no_notice():
    net = Net()
    session = Session(
        net.model(net("FULLY_CONNECTED", net.input((1, 4), signature=(-1, 4)), normal(3, 4), None))
    )
    assert_same(session.run([normal(10, 4)]), [normal(10, 4) @ normal(3, 4).T], 1e-5)
    assert not session.notices


def test_each_shape_runs_as_in_a_fresh_session():
    net = Net()
    model = net.model(net("SOFTMAX", net.input((2, 6)), beta=1.0))
    session = Session(model)
    for shape in [(2, 6), (3, 4), (2, 6), *((1, n) for n in range(1, PLANS + 2)), (3, 4)]:
        assert_same(session.run([normal(*shape)]), Session(model).run([normal(*shape)]))
    assert len(session._context.instances.items) == PLANS


def test_a_shape_that_the_graph_cannot_take_is_explained():
    session = Session(eight_operators())
    with pytest.raises(neurun.InputError, match=r"\[1, 3, 6, 6\].*: operator .*NCHW"):
        session.run([normal(1, 3, 6, 6)])
    with pytest.raises(neurun.InputError, match="no shape"):
        session.prepare([[1, -6, 6, 3]])
    assert session.inputs[0].shape == (1, 6, 6, 3)


def test_a_shape_past_memory_is_refused_before_allocating():
    with pytest.raises(neurun.LimitError, match="MiB"):
        Session(chain(1)).prepare({"x": (2**20, 2**20, 2**10)})


def test_profile_and_intermediates_cover_every_operator():
    session, image = Session(eight_operators()), normal(1, 6, 6, 3)
    timings = session.profile([image])
    assert {index for each in timings for index in each.operators} == set(range(8))
    assert all(0 <= each.start_ns <= each.end_ns for each in timings)
    tensors = session.intermediates([image])
    assert [each.operator for each in tensors] == list(range(8))
    assert_same([tensors[7].value, tensors[6].value], session.run([image]), 1e-5)


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_runs_and_sessions_leak_nothing(tmp_path):
    path = tmp_path / "m.circle"
    path.write_bytes(write_model(accumulator()))
    ones = [np.ones(2, F32)]

    def exercise(sessions, runs):
        for _ in range(sessions):
            with Session(path) as session:
                session.run(ones)
        with Session(path) as session:
            for _ in range(runs):
                session.run(ones)
        return resident_bytes(), threading.active_count(), len(os.listdir("/proc/self/fd"))

    memory, *handles = exercise(50, 1000)
    later, *later_handles = exercise(1000, 100_000)
    assert later - memory < 2 << 20
    assert later_handles == handles


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_repeated_calls_take_dicts_and_out(backend):
    net = Net()
    session = Session(
        net.model(net("SUB", net.input((2,), name="a"), net.input((2,), name="b"))), backend=backend
    )
    one, three, out = np.ones(2, np.float32), np.full(2, 3, np.float32), [np.zeros(2, np.float32)]
    for inputs in [{"b": one, "a": three}, {"a": three, "b": one}, {1: one, 0: three}] * 2:
        out[0][...] = 0
        assert session.run(inputs, out=out)[0] is out[0]
        assert out[0].tolist() == session.run(inputs)[0].tolist() == [2, 2]
    with pytest.raises(neurun.InputError, match="no input 'c'"):
        session.run({0: one, 1: one, "c": one})
    with pytest.raises(neurun.InputError, match=r"out\[0\]"):
        session.run([one, one], out=[np.zeros(3, np.float32)])
