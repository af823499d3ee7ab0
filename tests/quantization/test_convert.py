import shutil

import numpy as np
import pytest

import neurun
from benchmarks.cases import random_samples
from benchmarks.wide.net import Net
from neurun.frontend.circle import read_model, write_model
from neurun.ir.graph import Model, Signature
from neurun.ir.tensor import F16, F32, I8, I16, I32, I64, U8, Tensor
from neurun.quantization import SCHEMES, quantization_error, quantize, quantized_path
from tests.support.agreement import BACKEND
from tests.support.arithmetic import dequantized, run_on
from tests.support.commands import SAMPLE
from tests.support.corpus import corpus_path
from tests.support.litert import run_litert
from tests.support.models import assert_same


def classifier():
    net = Net()
    x = net.conv(net.input(1, 12, 12, 3), 8, 3)
    x = net.concat(net.depthwise(x), net.pool("MAX", x, 3, 1), x)
    x = net.op("ADD", x, net.op("TANH", net.transpose_conv(net.conv(x, 4, 3, 2), 24, 2)))
    return net.model(net.softmax(net.dense(net.reshape(net.mean(x, 1, 2), 1, 24), 5)))


def written(model, scheme, samples=None):
    """The quantised graph as a reader finds it, and the worst signal-to-noise ratio."""
    samples = samples or random_samples(model, 8)
    data = quantize(model, scheme, samples, backend="reference").to_bytes()
    errors = quantization_error(model, data, samples, backend="reference")
    return read_model(data).graphs[0], min(each.signal_to_noise_db for each in errors)


def named(graph, name):
    return [node for node in graph.nodes if node.op.name == name]


def steps(tensor):
    return tensor.quantization.scale, tensor.quantization.zero_point


@pytest.mark.parametrize(
    ("scheme", "activations", "weights", "biases", "softmax", "decibels"),
    [
        ("uint8", U8, U8, I32, (1 / 255, 0), 30),
        ("int8", I8, I8, I32, (1 / 256, -128), 30),
        ("int16", I16, I16, I64, (1 / 32767, 0), 55),
        ("int8_wo", F32, I8, F32, None, 30),
        ("int16_wo", F32, I16, F32, None, 75),
    ],
)
def test_schemes(scheme, activations, weights, biases, softmax, decibels):
    model = classifier()
    graph, measured = written(model, scheme)
    assert measured > decibels
    assert {each.dtype for node in graph.nodes for each in node.outputs + graph.inputs} == {activations}
    for name, axis in {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0}.items():
        source, kernel, bias = named(graph, name)[0].inputs
        assert (kernel.dtype, bias.dtype, kernel.quantization.axis) == (weights, biases, axis)
        assert kernel.quantization.scales.size == kernel.shape[axis]
        assert kernel.quantization.zero_points.any() == (scheme == "uint8")
        if softmax:
            product = source.quantization.scale * kernel.quantization.scales
            np.testing.assert_allclose(bias.quantization.scales, product, rtol=1e-6)
    if softmax:
        assert steps(graph.outputs[0]) == pytest.approx(softmax)
    assert graph.outputs[0].name == model.graphs[0].outputs[0].name
    assert all(each.dtype in (F32, I32) for node in model.graphs[0].nodes for each in node.inputs)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_results_run_on_generated_code(scheme):
    model = classifier()
    data = quantize(model, scheme, random_samples(model, 2)).to_bytes()
    (inputs,) = random_samples(data, 1)
    actual = neurun.Session(data, backend="cpu", strict=True).run(inputs)
    assert_same(actual, neurun.Session(data, backend="reference").run(inputs), tolerance=1e-2)


@pytest.mark.parametrize("backend", ["reference", BACKEND])
@pytest.mark.parametrize("scheme", ["int8_wo", "int16_wo"])
def test_weights_only_schemes_leave_activations_in_float(scheme, backend):
    net = Net()
    model = net.model(net.dense(net.reshape(net.depthwise(net.conv(net.input(1, 6, 6, 3), 8, 3)), 4, 72), 5))
    data = quantize(model, scheme).to_bytes()
    twin = read_model(data)
    for node in twin.graphs[0].nodes:
        node.inputs = [
            Tensor.constant(dequantized(each, each.data).astype(F32)) if each.quantization else each
            for each in node.inputs
        ]
    (inputs,) = random_samples(model, 1)
    for form in (data, read_model(data)):
        assert_same(run_on(backend, form, inputs), run_on("reference", twin, inputs), 1e-5)


def test_litert_runs_int8_to_the_same_values():
    model = classifier()
    quantized = quantize(model, "int8", random_samples(model, 4), backend="reference").model
    (inputs,) = random_samples(quantized, 1)
    actual = neurun.Session(quantized, backend="reference").run(inputs)
    assert_same(actual, run_litert(quantized, inputs), steps=1)


def test_joined_and_moved_tensors_share_their_steps():
    graph, _ = written(classifier(), "uint8")
    for node in named(graph, "CONCATENATION") + named(graph, "MAX_POOL_2D") + named(graph, "RESHAPE"):
        assert {steps(each) for each in node.inputs if each.quantization} == {steps(node.output)}
    assert steps(named(graph, "DEPTHWISE_CONV_2D")[0].output) == steps(
        named(graph, "CONCATENATION")[0].output
    )
    assert steps(named(graph, "TANH")[0].output) == (1 / 128, 128)


def test_operators_with_no_integer_form_stay_in_float():
    net = Net()
    x = net.op("SIN", net.op("EXP", net.op("TANH", net.input(4, 8))))
    model = net.model(net.op("FLOOR", net.op("MUL", x, 3.0)), x)
    assert quantize(model, "int8", random_samples(model, 2)).left_in_float == [
        (1, "EXP"),
        (2, "SIN"),
        (4, "FLOOR"),
    ]
    graph, decibels = written(model, "int8")
    assert [node.op.name for node in graph.nodes][:5] == ["TANH", "DEQUANTIZE", "EXP", "SIN", "QUANTIZE"]
    assert [each.name for each in graph.outputs] == [each.name for each in model.graphs[0].outputs]
    assert graph.outputs[0].quantization.scale == 1
    assert decibels > 15


@pytest.mark.parametrize("mask", [-np.inf, -1e4])
def test_masked_logits_stay_in_float(mask):
    net = Net()
    model = net.model(net.softmax(net.op("ADD", net.input(2, 4), [0, 0, mask, 0])))
    graph, decibels = written(model, "int8")
    assert named(graph, "SOFTMAX")[0].output.dtype == F32
    assert decibels > 30


@pytest.mark.parametrize(
    "name",
    [
        "packages/if_dynamic",
        "tflite/litert/call_once_mul.tflite",
        "tflite/misc/dilated_conv.tflite",
        "tflite/quantizer/padv2_inf_max_pool_2d.tflite",
        "tflite/quantizer/single_sqrt.tflite",
        "tflite/trained/trained_lstm.tflite",
    ],
)
def test_control_flow_state_and_computed_shapes(name):
    assert written(corpus_path(name), "int8")[1] > 20


def test_a_dead_channel_keeps_its_bias():
    net = Net()
    model = net.model(net.op("FULLY_CONNECTED", net.input(1, 4), [[1e-12] * 4, [0.5] * 4], [7.0, 1.0]))
    assert written(model, "int8")[1] > 35


def test_bias_correction_removes_the_mean_error():
    net = Net()
    weights = [[1.0] + [0.4 / 127] * 63]  # All but the first round to zero.
    model = net.model(net.op("FULLY_CONNECTED", net.input(1, 64), weights, [0.0]))
    samples = [[np.float32([[first] + [1] * 63])] for first in np.linspace(0, 1, 20)]
    correcting = SCHEMES["int8"]._replace(compensates=False)
    plain = correcting._replace(corrects_biases=False)
    assert written(model, correcting, samples)[1] > written(model, plain, samples)[1] + 20


def test_float16_weights_are_quantised_and_shared_ones_stay_shared():
    net = Net()
    weights = net.op("DEQUANTIZE", Tensor.constant(net.random(8, 8).value.astype(F16)))
    model = net.model(net.op("FULLY_CONNECTED", net.op("FULLY_CONNECTED", net.input(1, 8), weights), weights))
    graph, _ = written(model, "int8_wo")
    first, second = graph.nodes
    assert first.inputs[1] is second.inputs[1]
    assert first.inputs[1].dtype == I8


def test_the_chosen_signature_is_quantised():
    graphs = [classifier().graphs[0] for _ in range(2)]
    model = Model(graphs, {"a": Signature(0, {"x": 0}, {"y": 0}), "b": Signature(1, {"x": 0}, {"y": 0})})
    result = read_model(quantize(model, "int8", random_samples(model, 2), signature="b").to_bytes())
    assert [graph.inputs[0].dtype for graph in result.graphs] == [F32, I8]
    assert result.signatures == model.signatures


def test_ranges_are_percentiles_of_the_runs(tmp_path):
    net = Net()
    model = net.model(net.op("ADD", net.input(2), 1.0))
    samples = [[np.float32([-size, 2 * size])] for size in range(101)]
    graph, _ = written(model, "uint8", samples)
    assert steps(graph.inputs[0]) == pytest.approx((297 / 255, 85))

    settings = {"WORKSPACE_DIR": tmp_path}
    with pytest.raises(neurun.ConfigError, match=r"no samples.*minmax.bin"):
        quantize(model, "uint8", settings=settings)
    other = classifier()
    neurun.Session(other, settings=settings | {"MINMAX_DUMP": 1}).run(random_samples(other, 1)[0])
    with pytest.raises(neurun.ConfigError, match="no run of this model"):
        quantize(model, "uint8", settings=settings)
    with neurun.Session(model, settings=settings | {"MINMAX_DUMP": 1}) as session:
        for sample in samples:
            session.run(sample)
    assert (
        quantize(model, "uint8", settings=settings).to_bytes() == quantize(model, "uint8", samples).to_bytes()
    )


def test_refusals():
    model = classifier()
    samples = random_samples(model, 1)
    with pytest.raises(neurun.ConfigError, match="choose from uint8"):
        quantize(model, "int3", samples)
    with pytest.raises(neurun.InputError, match="no samples"):
        quantize(model, "int8", [])
    with pytest.raises(neurun.InputError, match="sample 1 holds NaN"):
        quantize(model, "int8", [*samples, [samples[0][0] * np.nan]])
    with pytest.raises(neurun.UnsupportedError, match="already quantised"):
        quantize(quantize(model, "int8_wo").to_bytes(), "int8", samples)
    net = Net()
    broken = net.model(net.op("FULLY_CONNECTED", net.input(1, 2), [[1.0, np.nan]]))
    with pytest.raises(neurun.ModelError, match="NaN or infinity"):
        quantize(broken, "int8_wo")


def test_the_source_is_never_the_target(tmp_path):
    package = shutil.copytree(SAMPLE, tmp_path / "p")
    bare = tmp_path / "m.tflite"
    bare.write_bytes(write_model(classifier(), b"TFL3"))
    assert quantized_path(f"{package}/", "int16") == str(package / "p_quantized_q16.circle")
    assert quantized_path(bare, "int8_wo") == str(tmp_path / "m_quantized_q8wo.circle")
    (tmp_path / "link").symlink_to(bare)
    for source, target in [(bare, bare), (bare, tmp_path / "link"), (package, package / "eight_ops.circle")]:
        with pytest.raises(neurun.ConfigError, match="overwrite its source"):
            quantized_path(source, "uint8", target)


def crops(count, size, scale, seed):
    image, rng = np.load(corpus_path("inputs/grace_hopper_300.npy")), np.random.default_rng(seed)
    for side in rng.integers(100, 300, count):
        rows, columns = rng.integers(0, 301 - side, (2, 1)) + np.linspace(0, side - 1, size).astype(int)
        yield [np.float32(image[:, rows][:, :, columns] * scale)]


@pytest.mark.parametrize(("name", "size", "scale"), [("vww_96", 96, 1 / 255), ("resnet8", 32, 1.0)])
def test_noise_is_within_a_decibel_of_the_published_twin(name, size, scale):
    source, twin = (corpus_path(f"tflite/trained/{name}_{kind}.tflite") for kind in ("float", "int8"))
    calibration, unseen = list(crops(100, size, scale, seed=0)), list(crops(500, size, scale, seed=1))
    (published,) = quantization_error(source, twin, unseen)
    for scheme in ("int8", "uint8"):
        (ours,) = quantization_error(source, quantize(source, scheme, calibration).to_bytes(), unseen)
        print(name, scheme, ours.signal_to_noise_db, "published", published.signal_to_noise_db)
        assert ours.signal_to_noise_db > published.signal_to_noise_db - 1
