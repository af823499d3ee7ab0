"""Control flow, state and packages of several models."""

import json

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.runtime.segment import CpuRunner
from neurun.frontend.circle import write_model
from neurun.ir.graph import Model, Signature
from neurun.ir.tensor import BOOL, F32, I8, I32, I64, STRING, U8
from neurun.limits import MAX_SUBGRAPH_DEPTH
from tests.support.litert import invoke, open_litert
from tests.support.models import assert_same, constant, tensor
from tests.support.networks import Net, accumulator, chain, growing_loop, loop, normal

X = np.float32([1, -2, 3, 4])
backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def matches_litert(model, runs, **options):
    session, oracle = Session(write_model(model), **options), open_litert(model)
    for inputs in runs:
        inputs = [np.asarray(each) for each in inputs]
        assert_same(session.run(inputs), invoke(oracle, inputs), 1e-5)
    return session


def step_kinds(session):
    return [step.kind for step in session._context.current.prepared.plan.steps]


def branching(condition=None):
    """Negates a vector, or doubles its length."""
    net, then, otherwise = Net(), Net(), Net()
    x = net.input((4,))
    chosen = net.input((), BOOL) if condition is None else np.bool_(condition)
    (result,) = net.call("IF", chosen, x, like=[x], then_subgraph_index=1, else_subgraph_index=2)
    graphs = [
        then.graph(then("NEG", *then.like(x))),
        otherwise.graph(otherwise("TILE", *otherwise.like(x), [2])),
    ]
    return Model([net.graph(net("ABS", result), result), *graphs])


@backends
def test_branches_may_differ_in_shape(backend):
    session = matches_litert(branching(), [[X, True], [X, False], [X, True]], backend=backend)
    assert [(each.op, each.origin, each.ran) for each in session.placement] == [
        ("IF", "", False),
        ("ABS", "", True),
        ("NEG", "subgraph 1, operator 0", True),
        ("TILE", "subgraph 2, operator 0", True),
    ]
    assert {each.backend for each in session.placement} == {backend}


def test_a_decided_branch_is_inlined():
    assert step_kinds(matches_litert(branching(False), [[X]])) == ["segment"]


def recurrent(steps, counted):
    """An RNN as TensorFlow's converter writes it, which splices each state into a list."""
    net = Net()
    sequence = net.input((steps, 1, 4))
    limit = constant(steps) if counted else net.input((), I32)

    def body(step, at, rows, state, results, weights):
        state = step(
            "TANH", step("ADD", step("FULLY_CONNECTED", state, weights, None), step("GATHER", rows, at))
        )
        size = step("CONCATENATION", step("EXPAND_DIMS", at, 0), [-1, -1])
        resume = step("CONCATENATION", step("EXPAND_DIMS", step("ADD", at, 1), 0), [0, 0])
        head, tail = step("SLICE", results, [0, 0, 0], size), step("SLICE", results, resume, [-1, -1, -1])
        row = step("EXPAND_DIMS", state, 0)
        return [rows, state, step("CONCATENATION", head, row, tail, infer=False), weights]

    start = [
        sequence,
        constant(np.zeros((1, 4), F32)),
        constant(normal(steps, 1, 4)),
        constant(normal(4, 4) / 3),
    ]
    (_, state, results, _), graphs = loop(net, start, limit, body)
    return Model([net.graph(state, results), *graphs])


@backends
def test_a_counted_loop_is_one_segment(backend):
    session = matches_litert(recurrent(9, True), [[normal(9, 1, 4, seed=1)]], backend=backend, strict=True)
    assert step_kinds(session) == ["segment"]
    assert not any(each.ran for each in session.placement if each.op == "SLICE")


@backends
def test_a_loop_whose_count_is_data_is_one_segment_a_step(backend):
    runs = [[normal(9, 1, 4, seed=1), np.int32(count)] for count in (9, 0, 1, 4)]
    session = matches_litert(recurrent(9, False), runs, backend=backend, strict=True)
    assert step_kinds(session) == ["segment", "loop"]
    assert len(session.segments) == 2
    with pytest.raises(neurun.RunError, match=r"GATHER|CONCATENATION"):
        session.run([runs[0][0], 10])


def test_a_long_loop_whose_count_is_data_leaves_python(monkeypatch):
    runs = [[normal(500, 1, 4, seed=1), np.int32(count)] for count in (500, 1, 0, 333)]
    session = matches_litert(recurrent(500, False), runs, backend="cpu", strict=True)
    calls, run = [], CpuRunner.run
    monkeypatch.setattr(CpuRunner, "run", lambda runner: calls.append(run(runner)))
    session.run(runs[0])
    assert len(calls) == 1  # The first condition.
    with pytest.raises(neurun.RunError, match=r"GATHER|CONCATENATION"):
        session.run([runs[0][0], 2**31 - 1])


@backends
@pytest.mark.parametrize(("steps", "kinds"), [(600, ["loop"]), (601, ["segment", "loop"])])
def test_a_long_counted_loop_takes_many_steps_in_one_call(backend, steps, kinds):
    runs = [[normal(steps, 1, 4, seed=seed)] for seed in (1, 2)]
    session = matches_litert(recurrent(steps, True), runs, backend=backend, strict=True)
    assert step_kinds(session) == kinds
    assert 1 < sum(each.name == "transfer" for each in session.profile(runs[0])) < steps / 16
    (block,) = session.specialized().nodes[-1].op.graphs
    assert sum(node.output.size == 4 * steps for node in block.nodes) == 1  # The list is copied once.


@backends
def test_a_loop_may_give_one_value_twice_and_leaves_its_inputs_alone(backend):
    net, given = Net(), [X.copy(), X * X]
    start = [net.input((4,)), net.input((4,))]
    results, graphs = loop(net, start, net.input((), I32), lambda step, _, a, b: [step("ADD", b, a)] * 2)
    matches_litert(Model([net.graph(*results), *graphs]), [[*given, np.int32(3)]] * 2, backend=backend)
    assert_same(given, [X, X * X])


def test_a_loop_may_swap_its_values():
    net = Net()
    start = [net.input((4,)), net.input((4,))]
    results, graphs = loop(net, start, net.input((), I32), lambda step, _, a, b: [b, step("ADD", a, b)])
    matches_litert(Model([net.graph(*results), *graphs]), [[X, X * X, np.int32(count)] for count in range(5)])


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_a_growing_loop_is_not_compiled_for_each_size(backend, monkeypatch):
    session = Session(growing_loop(), backend=backend)
    session.prepare()
    monkeypatch.setattr(CpuBackend, "compile", None)
    for count in (100, 0, 3):
        assert session.run([X[:2], count])[0].tolist() == [1, -2] + [2] * count


@backends
def test_a_streaming_model_is_one_segment(backend):
    assert step_kinds(matches_litert(accumulator(), [[X[:2]]] * 3, backend=backend)) == ["segment"]


@backends
def test_variables_are_reached_from_loops_and_read_in_order(backend):
    def body(step, counter, handle):
        step.assign(handle, step("ADD", step.read(handle, (2,)), step("CAST", counter, output=F32)))
        return [handle]

    net = Net()
    net("CALL_ONCE", outputs=0, infer=False, init_subgraph_index=3)
    handle = net.variable("sum")
    before = net.read(handle, (2,))
    (passed,), graphs = loop(net, [handle], net.input((), I32), body)
    model = Model([net.graph(before, net.read(passed, (2,))), *graphs, accumulator().graphs[1]])
    session = Session(model, backend=backend)
    results = [[each.tolist() for each in session.run([count])] for count in (4, 0, 3)]
    assert results == [[[10, 20], [16, 26]], [[16, 26], [16, 26]], [[16, 26], [19, 29]]]


def test_a_branch_may_assign_a_variable_and_change_its_shape():
    net, then = Net(), Net()
    net("CALL_ONCE", outputs=0, infer=False, init_subgraph_index=3)
    net.call("IF", net.input((), BOOL), like=[], then_subgraph_index=1, else_subgraph_index=2)
    handle = then.variable("sum")
    then.assign(handle, then("CONCATENATION", then.read(handle, (2,)), [1.0]))
    graphs = [
        net.graph(net.read(net.variable("sum"), (2,))),
        then.graph(),
        Net().graph(),
        accumulator().graphs[1],
    ]
    session = Session(Model(graphs))
    assert [len(session.run([chosen])[0]) for chosen in (False, True, True, False)] == [2, 3, 4, 4]


def test_a_variable_that_is_only_read_is_a_constant():
    net = Net()
    net("CALL_ONCE", outputs=0, infer=False, init_subgraph_index=1)
    product = net("MUL", net.input((2,)), net.read(net.variable("sum"), (2,)))
    assert matches_litert(Model([net.graph(product), accumulator().graphs[1]]), [[X[:2]]]).save_state() == {}


@backends
@pytest.mark.parametrize("in_loop", [False, True])
def test_a_variable_tensor_carries_between_runs_or_between_steps_of_its_loop(backend, in_loop):
    def cell(net, x):
        state = tensor((1, 4), variable=True)
        return net(
            "RNN", x, normal(4, 4), normal(4, 4, seed=1), normal(4), state, fused_activation_function=4
        )

    net, extra = Net(), []
    x = net.input((1, 4))
    if in_loop:
        (result,), extra = loop(net, [x], net.input((), I32), lambda step, _, value: [cell(step, value)])
    else:
        result = cell(net, x)
    inputs = [X[None], np.int32(2)][: 1 + in_loop]
    session = matches_litert(Model([net.graph(result), *extra]), [inputs] * 3, backend=backend)
    session.reset()
    first = session.run(inputs)
    session.profile(inputs)
    second = session.run(inputs)
    session.reset()
    assert_same(session.run(inputs) + session.run(inputs), first + second)
    assert np.array_equal(first, second) == in_loop


def test_hash_tables():
    def table(net):
        handle = tensor((1,), I32, storage="resource")
        return net("HASHTABLE", output=handle, infer=False, table_id=3, key_dtype=5, value_dtype=4)

    net, init = Net(), Net()
    for values in ([1, 2, 3], [7, 8, 9]):
        init("HASHTABLE_IMPORT", table(init), [b"b", b"a", b"b"], np.int64(values), outputs=0, infer=False)
    net("CALL_ONCE", outputs=0, infer=False, init_subgraph_index=1)
    found = net(
        "HASHTABLE_FIND", table(net), net.input((3,), STRING), np.int64([-1]), output=I64, infer=False
    )
    size = net("HASHTABLE_SIZE", table(net), output=I64, infer=False)
    session = Session(write_model(Model([net.graph(found, size), init.graph()])))
    assert [each.tolist() for each in session.run([["a", "z", "b"]])] == [[2, -1, 1], [2]]


def calling(*targets, calls=1, like=None):
    """Graph k calls graph `targets[k]`; the graph after the last adds 1."""
    graphs = []
    for target in targets:
        net = Net()
        value = net.input((4,))
        for _ in range(calls):
            (value,) = net.call("CALL", value, like=[like or value], subgraph=target)
        graphs.append(net.graph(value))
    return Model(graphs + chain(1).graphs)


def test_calls_are_inlined():
    session = Session(write_model(calling(1, 2, calls=2)))
    assert_same(session.run([X]), [X + 4])
    assert step_kinds(session) == ["segment"]


def test_a_call_passes_bytes_whatever_their_quantization():
    net, inner = Net(), Net()
    (result,) = net.call("CALL", net.input((1,), I8, scale=1.0), like=[tensor((1,))], subgraph=1)
    real = inner("DEQUANTIZE", inner.input((1,), I8, scale=0.25), output=F32)
    assert Session(Model([net.graph(result), inner.graph(real)])).run([[8]])[0].tolist() == [2]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (calling(1, 0), "call itself"),
        (calling(9), "names subgraph 9"),
        (calling(1, like=tensor((4,), I32)), "a float32 value arrives"),
        (calling(*range(1, MAX_SUBGRAPH_DEPTH + 2)), "depth of subgraphs"),
        (calling(*range(1, 30), calls=2), "once calls are inlined is [0-9,]{11}"),
    ],
)
def test_unsound_calls_are_refused(model, message):
    with pytest.raises(neurun.ModelError, match=message):
        Session(model)


def package(folder, models, inputs, outputs, edges):
    (folder / "metadata").mkdir()
    for number, model in enumerate(models):
        (folder / f"{number}.circle").write_bytes(write_model(model))
    manifest = {
        "models": [f"{number}.circle" for number in range(len(models))],
        "pkg-inputs": inputs,
        "pkg-outputs": outputs,
        "model-connect": [{"from": source, "to": targets} for source, targets in edges.items()],
    }
    (folder / "metadata/MANIFEST").write_text(json.dumps(manifest))
    return folder


def test_models_are_merged_and_quantized_across_edges(tmp_path):
    net = Net()
    models = [chain(1), net.model(net.input((4,), U8, scale=0.5, zero_point=128)), chain(2)]
    edges = {"0:0:0": ["1:0:0"], "1:0:0": ["2:0:0"]}
    session = Session(package(tmp_path, models, ["0:0:0"], ["2:0:0", "1:0:0"], edges))
    assert_same(session.run([X]), [X + 3, np.uint8([132, 126, 136, 138])])
    assert step_kinds(session) == ["segment"]
    assert session.placement[2].origin == "model 2, subgraph 0, operator 1"


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["0:0:0"], ["1:0:0"], "nothing feeds input 1:0:0"),
        (["0:0:0", "1:0:0", "1:0:1"], ["1:0:0"], "input 1:0:1"),
        (["0:0:0", "1:0:0"], ["1:0:5"], "output 1:0:5"),
    ],
)
def test_unsound_wiring_is_refused(tmp_path, inputs, outputs, message):
    with pytest.raises(neurun.ModelError, match=message):
        Session(package(tmp_path, [chain(1), chain(1)], inputs, outputs, {}))


@backends
def test_signatures_share_their_variables(backend):
    reading, writing, unrelated = Net(), Net(), chain(1).graphs[0]
    writing.assign(writing.variable("sum"), writing.input((2,)))
    scaled = reading("MUL", reading.read(reading.variable("sum"), (2,)), reading.input((2,)))
    adding, initializer = accumulator().graphs
    graphs = [adding, initializer, reading.graph(scaled), writing.graph(), unrelated]
    entries = {"add": 0, "scale": 2, "set": 3, "other": 4}
    model = Model(graphs, {key: Signature(graph, {"x": 0}, {}) for key, graph in entries.items()})
    scale = Session(write_model(model), signature="scale", backend=backend)
    add, assign, other = map(scale.with_signature, ["add", "set", "other"])
    ones = [np.ones(2, F32)]
    for step in range(3):
        assert scale.run(ones)[0].tolist() == [10 + step, 20 + step]
        other.run([X])
        add.run(ones)
    assign.run([np.float32([1, 2])])
    assert add.run(ones)[0].tolist() == scale.run(ones)[0].tolist() == [2, 3]
    other.reset()
    add.close()
    assert scale.run(ones)[0].tolist() == [10, 20]
