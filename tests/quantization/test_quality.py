"""`keep_float`, `min_snr`, and the floor under which a model is refused."""

import math
from pathlib import Path

import h5py
import numpy as np
import pytest

import neurun
from benchmarks.wide.net import Net
from neurun.frontend.circle import write_model
from neurun.ir.tensor import F32, I8
from neurun.quantization import quantization_error, quantize, sensitivity
from tests.support.commands import error_of, run
from tests.support.litert import run_litert

WIDTH, FRAGILE = 32, 3


def chain(outlier=1.0):
    """Six layers. Each row of one has a weight so large that it swamps the rest, on an input that is zero."""
    net, rng = Net(), np.random.default_rng(0)
    x = net.input(8, WIDTH)
    for index in range(6):
        weights = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH)))[0]
        if index == FRAGILE - 1:
            weights[0] = 0
        if index == FRAGILE:
            weights[:, 0] *= outlier
        x = net.op("FULLY_CONNECTED", x, np.float32(weights))
        x.name = f"block{index}/dense,out"
    return net.model(net.op("MUL", x, 0.5))


def samples(count, seed=0):
    return [[each] for each in np.random.default_rng(seed).standard_normal((count, 8, WIDTH), np.float32)]


def quantized(model, scheme, given, **options):
    return quantize(model, scheme, given, backend="reference", **options)


def on_new_samples(model, result):
    (error,) = quantization_error(model, result.to_bytes(), samples(32, seed=1), backend="reference")
    return error.signal_to_noise_db


@pytest.mark.parametrize("scheme", ["int8", "dynamic_int8"])
@pytest.mark.parametrize(
    ("selectors", "indices"),
    [
        (3, [3]),
        (["0", 4], [0, 4]),
        ("1-2, 5", [1, 2, 5]),
        (["block1/dense,out"], [1]),
        ("block2,block4", [2, 4]),
        ("block[01]*", [0, 1]),
        ("fully_connected", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_keep_float(scheme, selectors, indices):
    result = quantized(chain(), scheme, samples(2), keep_float=selectors)
    assert result.left_in_float == [(index, "FULLY_CONNECTED") for index in indices]
    layers = [node for node in result.model.graphs[0].nodes if node.op.name == "FULLY_CONNECTED"]
    assert [at for at, node in enumerate(layers) if node.inputs[1].dtype == F32] == indices
    assert result.errors[0].signal_to_noise_db > 28


def test_edges_that_only_kept_operators_touch_stay_in_float():
    for kept, types in [(0, (F32, I8)), ("MUL", (I8, F32))]:
        (graph,) = quantized(chain(), "int8", samples(2), keep_float=kept).model.graphs
        assert (graph.inputs[0].dtype, graph.outputs[0].dtype) == types


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_float": "CONV_2D"}, "one of FULLY_CONNECTED, MUL"),
        ({"keep_float": "1,"}, "matches ''"),
        ({"keep_float": 7}, "from 0 to 6"),
        ({"keep_float": -1}, "from 0 to 6"),
        ({"min_snr": math.nan}, "not a bound"),
        ({"min_snr": 20}, "needs real samples"),
    ],
)
def test_wrong_requests(options, message):
    with pytest.raises(neurun.ConfigError, match=message):
        quantized(chain(), "dynamic_int8", None, **options)


@pytest.mark.parametrize("probes", [80, 6])
@pytest.mark.parametrize("scheme", ["int8", "uint8", "int8_wo", "dynamic_int8", "int4"])
def test_a_ruined_model_is_refused_and_its_worst_layer_named(scheme, probes, monkeypatch):
    monkeypatch.setattr(sensitivity, "MOST_PROBES", probes)
    model = chain(outlier=1e4)
    with pytest.raises(
        neurun.AccuracyError, match=rf"are operator {FRAGILE} .*block3.*min_snr.*keep_float 3"
    ):
        quantized(model, scheme, samples(4))
    assert on_new_samples(model, quantized(model, scheme, samples(4), keep_float=FRAGILE)) > 10
    assert quantized(model, scheme, samples(4), min_snr=-math.inf).errors[0].signal_to_noise_db < 10


@pytest.mark.parametrize("scheme", ["int8", "int8_wo", "dynamic_int8", "int4"])
def test_min_snr_gives_up_only_the_fragile_layer(scheme):
    model = chain(outlier=1e4)
    result = quantized(model, scheme, samples(16), min_snr=25)
    assert on_new_samples(model, result) >= 25
    assert sorted(result.mix) == [0, 1, 2, 4, 5]
    assert result.held_out == 4


@pytest.mark.parametrize(("scheme", "bound"), [("int4", 16), ("int8", 22)])
def test_a_mix_keeps_part_of_the_scheme(scheme, bound):
    model, given = chain(), samples(16)
    if scheme == "int8":  # One scale for all the input's rows loses the others.
        for (array,) in given:
            array[0, 0] = 100
        model.graphs[0].nodes[0].inputs[1].data[:, 0] = 0
    result = quantized(model, scheme, given, min_snr=bound)
    assert set(result.mix.values()) == {scheme, "dynamic_int8"}
    assert on_new_samples(model, result) >= bound


def test_a_variance_that_would_vanish_stays_in_float():
    net = Net()
    x = net.input(8, WIDTH)
    variance = net.op("ADD", net.mean(net.op("SQUARED_DIFFERENCE", x, 0.0), 1), 1e-6)
    model = net.model(net.op("RSQRT", variance))
    assert quantized(model, "int8", samples(4)).left_in_float == [(3, "RSQRT")]
    uneven = [[array * np.float32([[20]] + [[1]] * 7)] for (array,) in samples(4)]
    result = quantized(model, "int8", uneven)
    assert len(result.left_in_float) == 4
    assert result.errors[0].signal_to_noise_db > 25


def test_noisy_activations_leave_the_weights_in_eight_bits():
    model, given = chain(), samples(16)
    for (array,) in given:
        array[:, 0] = 300
    model.graphs[0].nodes[0].inputs[1].data[:, 0] = 0
    result = quantized(model, "dynamic_int8", given, min_snr=25)
    assert result.mix == {0: "int8_wo"} | dict.fromkeys(range(1, 6), "dynamic_int8")


def test_held_out_samples_do_not_calibrate():
    given = samples(8)
    given[1][0] *= 50
    result = quantized(chain(), "int8", iter(given), min_snr=-100)
    assert result.model.graphs[0].inputs[0].quantization.scale < 0.05
    assert result.errors[0].signal_to_noise_db < 3


def test_bounds_that_cannot_be_met_or_checked():
    with pytest.raises(neurun.AccuracyError, match="no mix reaches 90 dB"):
        quantized(chain(), "dynamic_int8", samples(4), min_snr=90)
    with pytest.raises(neurun.InputError, match="the only one calibrates"):
        quantized(chain(), "int8", samples(1), min_snr=20)
    assert quantized(chain(), "int8", samples(1), min_snr=5).held_out == 0


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(write_model(chain(outlier=1e4), b"TFL3"))
    with h5py.File("s.h5", "w") as file:
        for number, (array,) in enumerate(samples(8)):
            file[f"value/{number}/0"] = array
    command = ("nnpackage_run", "m.tflite", "-q", "dynamic_int8")
    target = Path("m_quantized_qd8.tflite")

    assert "operator 3 (FULLY_CONNECTED)" in error_of(*command, "--load", "s.h5")
    assert "--load" in error_of(*command, "--min_snr", 20, "--minmax_runs", 4, status=1)
    assert "--quantize" in error_of("nnpackage_run", "m.tflite", "--min_snr", 20, status=1)
    assert not target.exists()
    assert "2 samples that did not calibrate" in run(*command, "--load", "s.h5", "--min_snr", 20).stderr
    assert run_litert(target.read_bytes(), samples(1)[0], "default")[0].shape == (8, WIDTH)
    assert "left in float: 2 operators" in run(*command, "--load", "s.h5", "--keep_float", "3,block0").stderr
    run("nnpackage_run", "m.tflite", "-q", "int8", "--minmax_runs", 2, "--qpath", "noise.tflite")
    assert Path("noise.tflite").read_bytes()[4:8] == b"TFL3"
