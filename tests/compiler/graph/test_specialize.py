"""Shapes, folding and odd graphs, through a session."""

import sys

import numpy as np
import pytest

import neurun
from neurun import Session
from neurun.analysis import verify
from neurun.compiler.graph.specialize import specialize
from neurun.frontend.circle import write_model
from neurun.ir.tensor import BOOL, F16, F32, I32, I64
from tests.support.litert import run_litert
from tests.support.models import assert_same, constant, tensor
from tests.support.networks import SAME, Net, chain, normal

X = normal(2, 3)
backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def run(model, inputs, **options):
    """Twice, through a file: the second run may take the short path."""
    session = Session(write_model(model), **options)
    outputs = session.run(inputs)
    assert_same(session.run(inputs), outputs)
    return outputs


def test_shape_chains_and_weights_fold_and_unused_nodes_go():
    net = Net()
    x = net.input((2, 3))
    net("EXP", x)
    flipped = net("RESHAPE", x, net("REVERSE_V2", net("SHAPE", x, output=I32), [0]))
    graph = net.graph(net("ADD", flipped, net("DEQUANTIZE", np.ones(1, F16), output=F32)))
    static = specialize(graph, [(5, 7)])
    assert [(node.index, node.output.shape) for node in static.nodes] == [(3, (7, 5)), (5, (7, 5))]
    assert x.shape == (2, 3) and len(graph.nodes) == 6


def test_a_large_fill_is_not_made_a_constant():
    net = Net()
    graph = net.graph(net("FILL", [4, 4], np.float32(1)), net("FILL", [4096, 4096], np.float32(1)))
    assert [node.index for node in specialize(graph).nodes] == [1]


@backends
def test_graphs_with_no_work(backend):
    net = Net()
    x, unused = net.input((2, 3)), net.input((1,))
    assert_same(run(net.model(x, constant([7]), x), [X, X[0, :1]], backend=backend), [X, np.int32([7]), X])
    assert unused in net.inputs
    net = Net()
    assert_same(run(net.model(net("NEG", X)), [], backend=backend), [-X])


@backends
def test_a_tensor_that_is_listed_twice_or_would_be_fused_away_is_still_written(backend):
    net = Net()
    product = net("FULLY_CONNECTED", net.input((2, 3)), normal(4, 3), None)
    rectified = net("RELU", product)
    outputs = run(net.model(rectified, product, rectified), [X], backend=backend)
    expected = X @ normal(4, 3).T
    assert_same(outputs, [expected.clip(0), expected, expected.clip(0)], 1e-5)
    assert not np.shares_memory(outputs[0], outputs[2])


def test_a_shared_constant_is_unchanged_by_folding_and_packing():
    net, weights = Net(), constant(normal(3, 1, 1, 3))
    image = net.input((3, 1, 1, 3))
    convolved = net("CONV_2D", image, weights, np.zeros(3, F32), **SAME)
    model = net.model(net("SUB", convolved, weights), net("MUL", weights, weights), weights)
    matrix, given = weights.data.reshape(3, 3), normal(3, 1, 1, 3, seed=1)
    expected = [given @ matrix.T - weights.data, weights.data**2, normal(3, 1, 1, 3)]
    assert_same(run(model, [given], op_backends={"SUB": "reference"}), expected, 1e-5)


@pytest.mark.parametrize("stored", [(), (9, 9, 9)])
def test_a_stale_output_shape_is_inferred(stored):
    model = chain(1, (2, 3))
    model.graphs[0].outputs[0].shape = stored
    assert_same(run(model, [X]), [X + 1])


@backends
def test_empty_tensors(backend):
    (result,) = run(chain(2, (0, 3)), [np.zeros((0, 3), F32)], backend=backend, strict=True)
    assert result.shape == (0, 3)


def positives():
    """The positive elements, doubled, beside an output whose shape is fixed."""
    net = Net()
    x = net.input((6,))
    places = net("WHERE", net("GREATER", x, np.float32(0), output=BOOL), output=I64)
    picked = net("GATHER_ND", x, places, infer=False)
    return net.model(net("MUL", picked, np.float32(2)), net("NEG", x))


@pytest.mark.parametrize("backend", [None, "cpu", "reference"])
def test_shapes_that_depend_on_data(backend):
    session = Session(positives(), backend=backend)
    for seed in range(6):
        x = normal(6, seed=seed) - 9 * (seed == 3)
        assert_same(session.run([x]), [x[x > 0] * 2, -x])
    assert session.outputs[1].shape == (6,)
    chosen = backend or "cpu"
    assert [each.backend for each in session.placement] == [chosen, "reference", chosen, chosen, chosen]


def test_heavy_work_after_a_shape_from_data_is_compiled():
    net = Net()
    rows = net("RESHAPE", net.input((256 * 256,)), net.input((2,), I32))
    model = net.model(net("FULLY_CONNECTED", rows, normal(256, 256), None, infer=False))
    session, x = Session(model), normal(256, 256, seed=1)
    assert_same(session.run([x.ravel(), [256, 256]]), [x @ normal(256, 256).T], 1e-5)
    assert session.placement[1].backend == "cpu"
    with pytest.raises(neurun.RunError, match=r"operator 0 \(RESHAPE\)"):
        session.run([x.ravel(), [3, 3]])


def test_a_long_chain_of_shapes_from_data():
    net = Net()
    value, shape = net.input((2, 3)), net.input((2,), I32)
    for _ in range(401):
        value = net("NEG", net("RESHAPE", value, shape))
    assert_same(Session(net.model(value)).run([X, [3, 2]]), [-X.reshape(3, 2)])


def test_a_model_that_contradicts_itself_names_the_operator():
    net = Net()
    model = net.model(net("ADD", net("NEG", net.input((2,))), normal(3), infer=False))
    with pytest.raises(neurun.ModelError, match=r"operator 1 \(ADD\)"):
        Session(model).prepare()


def test_tensors_that_fit_alone_but_not_together_are_refused():
    net = Net()
    rows = neurun.limits.available_memory() // (3 * 4096)
    value = net.input((1,))
    filled = [net("BROADCAST_TO", value, [rows, 1024], output=tensor()) for _ in range(4)]
    with pytest.raises(neurun.LimitError, match="running the model needs"):
        Session(net.model(*filled)).prepare()


def test_work_grows_linearly_with_the_operators():
    """Counts calls, which unlike seconds do not depend on the machine's load."""

    def calls(length):
        model, count = chain(length), [0]
        mapped = dict.fromkeys(range(0, length, length // 10), "cpu")
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            Session(model, backend="reference", op_backends=mapped).prepare()
        finally:
            sys.setprofile(None)
        return count[0]

    calls(10)
    small, medium, large = calls(100), calls(400), calls(1600)
    assert large - medium < 4.2 * (medium - small)


def test_a_heavy_operator_is_compiled_for_each_size_that_it_is_given():
    net = Net()
    image, shape = net.input((1, 4, 4, 3)), net.input((4,), I32)
    grown = net("TRANSPOSE_CONV", shape, normal(2, 3, 3, 3), image, **SAME | {"stride_w": 2, "stride_h": 2})
    model = net.model(net("RELU", grown, infer=False), net("NEG", shape))
    session, sizes = Session(write_model(model)), np.int32([1, 0, 0, 2])
    for side in (8, 7, 8):
        sizes[1:3] = side
        inputs = [normal(1, 4, 4, 3, seed=side), sizes]
        assert_same(session.run(inputs), run_litert(model, inputs), 1e-5)
        assert {each.backend for each in session.placement} == {"cpu"}
    verdict = verify(model, inputs)
    assert verdict.kernels and not verdict.fault
    sizes[1] = -1
    with pytest.raises(neurun.RunError, match="TRANSPOSE_CONV"):
        session.run(inputs)
