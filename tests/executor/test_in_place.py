"""Indexed stores, tensors that are updated where they lie, and carried state, against `reference`."""

import ctypes
import mmap
from pathlib import Path

import numpy as np
import pytest

from neurun import ConfigError, RunError, Session
from neurun.frontend.circle import write_model
from neurun.ir.graph import Model, Signature
from neurun.ir.tensor import BOOL, F32, I8, I32, I64
from neurun.ops.elementwise.binary import Add
from neurun.ops.movement import scatter
from neurun.ops.movement.gather import Gather
from neurun.ops.movement.shaping import Reshape
from neurun.ops.movement.slicing import DynamicUpdateSlice
from neurun.ops.movement.stablehlo_indexing import StablehloScatter
from neurun.ops.resources import AssignVariable, ReadVariable, VarHandle
from neurun.ops.table import OPERATORS
from tests.support.models import Builder, assert_same, random_array, tensor
from tests.support.opencl import opencl_backend


@pytest.fixture(params=["cpu", "opencl"])
def backend(request):
    if request.param == "opencl":
        opencl_backend()
    return request.param


def seeded(**counts):
    cases = [(name, seed) for name, count in counts.items() for seed in range(count)]
    return pytest.mark.parametrize(("backend", "seed"), cases, indirect=["backend"])


def kernels(session):
    return [kernel.name for segment in session.segments for kernel in segment.kernels]


def random_updates(rng):
    """A chain of updates of one tensor, whose earlier values may be read too, before or afterwards."""
    dtype = (F32, I32, I64)[rng.integers(3)]
    shape = tuple(rng.choice([1, 2, 7, 16, 33], rng.integers(1, 4)).tolist())
    b = Builder()
    versions = [b.input(shape, dtype)]
    if rng.random() < 0.3:
        versions.append(b.add(Add(), versions[0], versions[0]))
    others = []
    for _ in range(rng.integers(1, 4)):
        update = b.input([rng.integers(1, extent + 1) for extent in shape], dtype)
        if rng.random() < 0.5:
            update = b.add(Add(), update, update)
        versions.append(b.add(DynamicUpdateSlice(), versions[-1], update, b.input((len(shape),), I32)))
        if rng.random() < 0.4:
            seen = b.add(Reshape(), versions[rng.integers(len(versions))], [-1])
            others.append(b.add(Add(), seen, seen))
    if rng.random() < 0.2:
        others.append(versions[-2])
    model = b.model(versions[-1], *others)
    return model, [rng.integers(-2, 35, each.shape).astype(each.dtype) for each in b.inputs]


@seeded(cpu=24, opencl=6)
def test_updates_agree_with_reference_wherever_the_result_goes(seed, backend):
    model, inputs = random_updates(np.random.default_rng(seed))
    expected = Session(model, backend="reference").run(inputs)
    session, given = Session(model, backend=backend, strict=True, threads=2), [x.copy() for x in inputs]
    for _ in range(2):
        assert_same(session.run(given), expected)
        assert_same(session.run(given, out=[np.empty_like(each) for each in expected]), expected)
        assert_same(given, inputs)
    assert_same(session.run(given, out=[given[0], *map(np.empty_like, expected[1:])]), expected)
    assert_same(given, [expected[0], *inputs[1:]])


def random_scatter(rng):
    """Windows of any size, that move on any axes, collide and leave the operand."""
    shape = tuple(rng.choice([1, 3, 5, 18], rng.integers(1, 4)).tolist())
    inserted = tuple(axis for axis in range(len(shape)) if rng.random() < 0.4)
    moved = tuple(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
    listing = rng.integers(1, 5, rng.integers(3)).tolist()
    sizes = [int(rng.integers(1, extent + 1)) for axis, extent in enumerate(shape) if axis not in inserted]
    window = tuple(sorted(rng.permutation(len(listing) + len(sizes))[: len(sizes)].tolist()))
    updates = list(listing)
    for axis, size in zip(window, sizes, strict=True):
        updates.insert(axis, size)
    op = StablehloScatter(
        update_window_dims=window,
        inserted_window_dims=inserted,
        scatter_dims_to_operand_dims=moved,
        index_vector_dim=len(listing),
        update_computation_subgraph_index=1,
    )
    b, body = Builder(), Builder()
    model = b.model(b.add(op, b.input(shape), b.input((*listing, len(moved)), I32), b.input(updates)))
    old, new = body.input(()), body.input(())
    combiner = (None, "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM")[rng.integers(4)]
    model.graphs.append(body.graph(body.add(OPERATORS[combiner](), old, new) if combiner else new))
    inputs = [random_array(rng, each.shape) for each in b.inputs]
    inputs[1] = rng.integers(-1, 4, inputs[1].shape, I32)
    inputs[2].flat[-1] = np.nan
    return write_model(model), inputs


@seeded(cpu=20, opencl=4)
def test_any_stablehlo_scatter_agrees_with_reference(seed, backend):
    model, inputs = random_scatter(np.random.default_rng(seed))
    expected = Session(model, backend="reference").run(inputs)
    session = Session(model, backend=backend, strict=True)
    assert_same(session.run(inputs), expected)
    assert_same(session.run(inputs, out=inputs[:1]), expected)
    assert kernels(session) == ["scatter"]


@pytest.mark.parametrize("dtype", [F32, I8, BOOL])
def test_long_slices_that_collide_add_up_in_order_on_any_threads(dtype, backend):
    rng, b = np.random.default_rng(0), Builder()
    model = b.model(
        b.add(scatter.ScatterNd(), b.input((300, 1), I32), b.input((300, 2500), dtype), [5, 2500])
    )
    inputs = [rng.integers(0, 4, (300, 1), I32), random_array(rng, (300, 2500), dtype)]
    session = Session(model, backend=backend, strict=True, threads=2)
    assert_same(session.run(inputs), Session(model, backend="reference").run(inputs))
    inputs[0][7] = 5
    with pytest.raises(RunError, match="SCATTER_ND"):
        session.run(inputs)


def cache_graph(rows, names, length):
    """Writes `rows` rows into each cache, and gives the row `wanted` of the first."""
    b = Builder()
    new, start, wanted = (
        b.input((rows, 40), name="new"),
        b.input((2,), I32, name="at"),
        b.input((), I32, name="wanted"),
    )
    caches = [b.add(DynamicUpdateSlice(), b.input((length, 40), name=name), new, start) for name in names]
    graph = b.graph(*caches, b.add(Gather(), caches[0], wanted))
    inputs = {each.name: at for at, each in enumerate(b.inputs)}
    return graph, inputs, {name: at for at, name in enumerate([*names, "row"])}


def cache_model(length=900):
    entries = {
        "many": cache_graph(3, "vk", length),
        "one": cache_graph(1, "kv", length),
        "keys": cache_graph(1, "k", length),
    }
    signatures = {key: Signature(at, *entry[1:]) for at, (key, entry) in enumerate(entries.items())}
    return write_model(Model([entry[0] for entry in entries.values()], signatures))


def step(value, at, wanted, rows=1):
    return {"new": np.full((rows, 40), value, F32), "at": np.int32([at, 0]), "wanted": np.array(wanted, I32)}


def test_a_cache_in_out_is_not_touched_but_for_its_new_row():
    """A copy to anywhere and back would fault on the pages that cannot be read."""
    session = Session(cache_model(), signature="keys", backend="cpu", strict=True)
    memory = mmap.mmap(-1, 900 * 40 * 4)
    cache = np.frombuffer(memory, F32).reshape(900, 40)
    protect = ctypes.CDLL(None).mprotect
    rest = ctypes.c_void_p(cache.ctypes.data + mmap.PAGESIZE), ctypes.c_size_t(len(memory) - mmap.PAGESIZE)
    assert protect(*rest, 0) == 0
    try:
        _, row = session.run(step(5, 2, 2) | {"k": cache}, out=[cache, np.empty(40, F32)])
    finally:
        protect(*rest, mmap.PROT_READ | mmap.PROT_WRITE)
    assert (row == 5).all() and (cache[2] == 5).all() and cache.sum() == 200


def test_caches_may_be_swapped_or_be_one_array():
    session = Session(cache_model(), signature="one", backend="cpu", strict=True)
    first, second = np.full((900, 40), 1, F32), np.full((900, 40), 2, F32)
    for k, v, out in ((first, second, [second, first]), (first, first, [first, second])):
        expected = [k.copy(), v.copy()]
        for each in expected:
            each[4] = 9
        assert_same(
            session.run(step(9, 4, 0) | {"k": k, "v": v}, out=[*out, np.empty(40, F32)])[:2], expected
        )
        first += 1


@pytest.mark.parametrize("backend", ["cpu", "opencl", "reference"], indirect=True)
def test_carried_caches_are_state_that_signatures_share(backend):
    one = Session(cache_model(), signature="one", carry=True, backend=backend, strict=True)
    many, keys = one.with_signature("many"), one.with_signature("keys")
    assert [each.name for each in one.inputs + one.outputs] == ["new", "at", "wanted", "row"]
    for _ in range(2):
        assert (many.run(step(1, 0, 5, rows=3))[0] == 0).all()
        assert (one.run(step(2, 3, 1))[0] == 1).all()
        assert (keys.run(step(3, 4, 3))[0] == 2).all()
        saved = many.save_state()
        assert (one.run(step(4, 0, 4))[0] == 3).all()
        assert (many.run(step(5, 10, 0, rows=3))[0] == 4).all()
        assert saved["k"][:6, 0].tolist() == [1, 1, 1, 2, 3, 0]
        assert saved["v"][:6, 0].tolist() == [1, 1, 1, 2, 0, 0]
        keys.restore_state(saved)
        assert one.profile(step(6, 0, 0))
        assert_same(list(one.save_state().values()), list(saved.values()))
        assert (one.run(step(7, 20, 0))[0] == 1).all()
        one.reset()


def test_carried_caches_stay_on_the_device(monkeypatch):
    opencl_backend()
    import pyopencl

    one = Session(cache_model(), signature="one", carry=True, backend="opencl", strict=True)
    many, sizes, copy = one.with_signature("many"), [], pyopencl.enqueue_copy
    many.prepare()
    one.run(step(1, 0, 0))

    def watched(queue, *ends, **options):
        sizes.extend(each.nbytes for each in ends if isinstance(each, np.ndarray))
        return copy(queue, *ends, **options)

    monkeypatch.setattr(pyopencl, "enqueue_copy", watched)
    assert (many.run(step(2, 1, 0, rows=3))[0] == 1).all() and (one.run(step(3, 4, 3))[0] == 2).all()
    assert 0 < sum(sizes) < 900 * 40
    assert one.save_state()["v"][:6, 0].tolist() == [1, 2, 2, 2, 3, 0]


def test_an_output_may_feed_an_input_of_another_name():
    b = Builder()
    total = b.add(Add(), b.input((2,), name="total"), b.input((2,), name="x"), output=tensor(name="sum"))
    model = write_model(b.model(b.add(Add(), total, total, output=tensor(name="twice")), total))
    session = Session(model, carry={"sum": "total"})
    assert [session.run({"x": [1, 2]})[0].tolist() for _ in range(3)] == [[2, 4], [4, 8], [6, 12]]
    for carry, problem in (
        (True, "no output has the name of an input"),
        ({"sun": "total"}, "cannot carry 'sun'"),
        ({"sum": "total", "twice": "total"}, "two outputs"),
    ):
        with pytest.raises(ConfigError, match=problem):
            Session(model, carry=carry)


def test_carried_state_outlives_a_change_of_length_and_may_grow(backend):
    b = Builder()
    new, at = b.input((1, 4), name="new", signature=(-1, 4)), b.input((2,), I32, name="at")
    cache = b.add(DynamicUpdateSlice(), b.input((50, 4), name="cache"), new, at, output=tensor(name="cache"))
    past = b.input((1, 4), name="past", signature=(-1, 4))
    past = b.add(OPERATORS["CONCATENATION"](axis=0), past, new, output=tensor(name="past"))
    session = Session(b.model(cache, past, b.add(Add(), new, new)), carry=True, backend=backend, strict=True)
    rows = random_array(np.random.default_rng(0), (15, 4))
    for start, end in ((0, 1), (1, 6), (6, 8), (8, 15)):
        assert_same(session.run([rows[start:end], [start, 0]]), [2 * rows[start:end]])
    state = session.save_state()
    assert_same(
        [state["cache"], state["past"]], [np.pad(rows, ((0, 35), (0, 0))), np.pad(rows, ((1, 0), (0, 0)))]
    )


def test_a_loop_updates_its_value_in_place_and_leaves_the_input_alone(backend):
    main, test, body = Builder(), Builder(), Builder()
    (count, table), (turn, _), (at, rows) = ((b.input((1,), I32), b.input((9,))) for b in (main, test, body))
    following = body.add(Add(), at, [1])
    seen = body.add(Gather(), rows, at)
    updated = body.add(DynamicUpdateSlice(), rows, body.add(Add(), seen, seen), following)
    loop = OPERATORS["WHILE"](cond_subgraph_index=1, body_subgraph_index=2)
    _, result = main.add(loop, count, table, outputs=[tensor((1,), I32), tensor((9,))], infer=False)
    going = test.add(OPERATORS["LESS"](), turn, [8], output=BOOL)
    model = Model([main.graph(result), test.graph(going), body.graph(following, updated)])
    session, ones = Session(model, backend=backend, strict=True), np.ones(9, F32)
    for start in (0, 3, 0):
        assert session.run([[start], ones])[0].tolist() == [2 ** max(n - start, 0) for n in range(9)]
    assert (ones == 1).all() and "scatter" in kernels(session)


def test_a_resource_variable_is_updated_where_it_lies(backend):
    b = Builder()
    handle = b.add(VarHandle(shared_name="cache"), output=tensor((), I32, storage="resource"), infer=False)
    old = b.add(ReadVariable(), handle, output=tensor((900, 40)), infer=False)
    new = b.add(DynamicUpdateSlice(), old, b.input((1, 40), name="new"), b.input((2,), I32, name="at"))
    b.add(AssignVariable(), handle, new, outputs=0, infer=False)
    session = Session(
        b.model(b.add(Gather(), new, b.input((), I32, name="wanted"))), backend=backend, strict=True
    )
    assert [session.run(step(at + 1, at, max(at - 1, 0)))[0][0] for at in range(4)] == [1, 1, 2, 3]
    assert len(kernels(session)) == 2 and kernels(session)[0] == "scatter"
    session.reset()
    assert session.run(step(1, 0, 1))[0][0] == 0


def test_signatures_hold_one_copy_of_a_carried_cache():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    model, size = cache_model(length=200_000), 2 * 200_000 * 40 * 4
    one = Session(model, signature="one", carry=True, backend="cpu")
    many = one.with_signature("many")
    assert one.placement and many.placement
    before = resident_bytes()
    for session, rows in ((one, 1), (many, 3)):
        session.prepare()
        session.run(step(1, 0, 0, rows))
    assert 0.9 * size < resident_bytes() - before < 1.25 * size
