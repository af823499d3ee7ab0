"""The schemes whose activations stay in float32, embedding tables, and the files that LiteRT gets."""

import numpy as np
import pytest

import neurun
from benchmarks.cases import random_samples
from benchmarks.wide.net import Net
from neurun.frontend.circle import read_model, write_model
from neurun.ir.graph import Graph, Model, Node, Signature
from neurun.ir.tensor import F32, I8, I32, I64, Tensor
from neurun.ops.table import OPERATORS
from neurun.quantization import SCHEMES, quantization_error, quantize, quantized_path
from tests.support.litert import run_litert
from tests.support.models import assert_same


def layers():
    """As a tflite file, with every kind of weights, and a depth that blocks do not divide."""
    net = Net()
    x = net.transpose_conv(net.depthwise(net.conv(net.input(1, 4, 4, 3), 8, 3)), 8, 2)
    x = net.dense(net.dense(net.reshape(x, 8, 64), 24), 32)
    return write_model(net.model(net.op("BATCH_MATMUL", x, net.random(32, 6))), b"TFL3")


def lookup(name, index_type=I32, row=64):
    """Rows of very different sizes, which one scale would ruin."""
    rng = np.random.default_rng(0)
    table = Tensor.constant(np.float32(rng.random((200, row)) * np.logspace(-2, 2, 200)[:, None]), "table")
    indices = Tensor((2, 3) if name == "GATHER" else (6,), index_type, "indices")
    output = Tensor((*indices.shape, row), F32, "rows")
    node = Node(OPERATORS[name](), [table, indices] if name == "GATHER" else [indices, table], [output])
    sample = [np.array([0, 5, 60, 120, 180, 199], index_type).reshape(indices.shape)]
    return write_model(Model([Graph([indices], [output], [node])]), b"TFL3"), sample


def decibels(expected, actual, axis=None):
    return 10 * np.log10(np.square(expected).sum(axis) / np.square(expected - actual).sum(axis))


@pytest.mark.parametrize("kernels", ["default", "builtin"])
@pytest.mark.parametrize(("scheme", "least"), [("dynamic_int8", 32), ("int4", 19)])
def test_litert_runs_the_dynamic_schemes(scheme, least, kernels):
    source = layers()
    quantized = quantize(source, scheme)
    first_dense = 4
    assert quantized.mix == {
        **dict.fromkeys((1, 2, 6), "int8_wo"),
        **dict.fromkeys((0, 5), "dynamic_int8"),
        first_dense: scheme,
    }
    (inputs,) = random_samples(source, 1)
    (exact,), data = neurun.Session(source).run(inputs), quantized.to_bytes()
    assert decibels(exact, run_litert(data, inputs, kernels)[0]) > least
    assert decibels(exact, neurun.Session(data).run(inputs)[0]) > least
    (blocked,) = {
        each.quantization.block
        for node in read_model(data).graphs[0].nodes
        for each in node.inputs[1:2]
        if each.shape == (24, 64)
    }
    assert blocked == SCHEMES[scheme].block


def test_weights_only_means_the_same_in_both_formats_and_in_litert():
    source = layers()
    quantized, (inputs,) = quantize(source, "int8_wo"), random_samples(source, 1)
    expected = neurun.Session(quantized.to_bytes()).run(inputs)
    for kernels in ("default", "builtin"):
        assert_same(run_litert(quantized.to_bytes("tflite"), inputs, kernels), expected, 1e-5)
    assert_same(neurun.Session(quantized.to_bytes("tflite")).run(inputs), expected, 1e-5)


def test_formats(tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(layers())
    samples = random_samples(path, 2)
    for scheme in SCHEMES:
        new = scheme in ("dynamic_int8", "int4")
        data = quantize(path, scheme, samples, backend="reference").to_bytes()
        assert data[4:8] == (b"TFL3" if new else b"CIR0")
        assert quantized_path(path, scheme).endswith(".tflite" if new else ".circle")
    circle = write_model(read_model(layers()))
    assert quantize(circle, "int4").to_bytes()[4:8] == b"CIR0"
    for source, scheme in [(circle, "int4"), (path, "int16_wo")]:
        with pytest.raises(neurun.ConfigError, match="choose circle"):
            quantize(source, scheme).to_bytes("tflite")


@pytest.mark.parametrize("scheme", ["dynamic_int8", "int8_wo", "int4"])
@pytest.mark.parametrize(
    ("name", "index_type"), [("EMBEDDING_LOOKUP", I32), ("GATHER", I32), ("GATHER", I64)]
)
def test_each_row_of_a_table_has_its_own_scale(name, index_type, scheme):
    source, sample = lookup(name, index_type)
    data, in_blocks = (
        quantize(source, scheme).to_bytes("tflite"),
        (name, scheme) == ("EMBEDDING_LOOKUP", "int4"),
    )
    assert len(data) < len(source) * (0.2 if in_blocks else 0.36)
    actual = neurun.Session(data).run(sample)
    assert decibels(neurun.Session(source).run(sample)[0], actual[0], -1).min() > (20 if in_blocks else 45)
    assert_same(run_litert(data, sample, "default"), actual, 1e-6)


@pytest.mark.parametrize("scheme", ["uint8", "int8", "int16", "int16_wo"])
def test_the_other_schemes_quantise_tables_too(scheme):
    source, sample = lookup("EMBEDDING_LOOKUP")
    quantized = quantize(source, scheme, [sample])
    assert len(quantized.to_bytes()) < len(source) * (0.6 if "16" in scheme else 0.36)
    assert quantized.errors[0].signal_to_noise_db > 40


def test_narrow_tables_stay_exact():
    source, sample = lookup("GATHER", row=4)
    assert quantize(source, "dynamic_int8", [sample]).errors[0].largest_error == 0


@pytest.mark.parametrize("scheme", ["int8_wo", "dynamic_int8", "int4"])
def test_signatures_still_share_their_weights(scheme):
    weights, graphs = np.random.default_rng(0).standard_normal((256, 256), np.float32), []
    for rows in (1, 4):
        net = Net()
        graphs += net.model(net.op("FULLY_CONNECTED", net.input(rows, 256), Tensor.constant(weights))).graphs
    signatures = {name: Signature(at, {"x": 0}, {"y": 0}) for at, name in enumerate("ab")}
    model = Model(graphs, signatures)
    samples = [[np.ones((4, 256), F32)]]
    data = quantize(model, scheme, samples, signature="b").to_bytes()
    assert len(data) < weights.size * (0.7 if scheme == "int4" else 1.2)
    assert [graph.nodes[0].inputs[1].dtype for graph in read_model(data).graphs] == [I8, I8]


@pytest.mark.parametrize(("scheme", "shape"), [("int4", (64, 576)), ("int8_wo", (1, 12, 12, 8))])
def test_samples_steer_the_rounding(scheme, shape):
    net, rng = Net(), np.random.default_rng(0)
    x = net.input(*shape)
    model = net.model(net.dense(x, 16) if len(shape) == 2 else net.conv(x, 16, 3))
    samples = [[np.float32(rng.standard_normal(shape).cumsum(1))] for _ in range(24)]  # Neighbours are alike.
    steered, nearest = (
        quantization_error(model, quantize(model, scheme, given).model, samples[16:])[0].signal_to_noise_db
        for given in (samples[:16], None)
    )
    assert steered > nearest + 2


@pytest.mark.parametrize("size", [0, 1e-9, 1e9])
def test_weights_that_float16_scales_cannot_hold_get_eight_bits(size):
    net = Net()
    model = net.model(net.op("FULLY_CONNECTED", net.input(2, 32), net.random(4, 32).value * np.float32(size)))
    assert quantize(model, "int4").mix == {0: "dynamic_int8"}
