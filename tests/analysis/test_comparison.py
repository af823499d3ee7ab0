import math
import sys
import tracemalloc

import numpy as np
import pytest

from benchmarks.blame import spoiled
from neurun import ConfigError, InputError, ModelError, RunError, analysis
from neurun.ir.graph import Model
from neurun.ir.tensor import BOOL, F32, I8
from neurun.loader import Source
from neurun.ops.base.common import Activation
from neurun.ops.table import OPERATORS
from tests.support.commands import SAMPLE, negation, op
from tests.support.corpus import corpus_path
from tests.support.models import Builder, constant, random_inputs, single_op_model, tensor

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 4, 16)).astype(F32)
WEIGHTS = RNG.standard_normal((3, 16, 16)).astype(F32)
SAMPLES = [[each] for each in X]


def trained(name):
    return corpus_path(f"tflite/trained/{name}.tflite")


def dense(builder, x, weights, **options):
    return builder.add(op("FULLY_CONNECTED", **options), x, weights, None)


def chain(weights):
    b = Builder()
    x = b.input((4, 16))
    for each in weights:
        x = dense(b, x, each)
    return b.model(x)


def decibels(expected, actual):
    return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def test_error_so_far_and_own_error_are_those_of_numpy():
    changed = WEIGHTS + np.float32([0.01, 0.5, 0])[:, None, None]

    found = analysis.compare(chain(WEIGHTS), chain(changed), iter(SAMPLES))

    exact = rough = X
    for layer, ours, theirs in zip(found.layers[:2], WEIGHTS, changed, strict=False):
        own, exact, rough = exact @ theirs.T, exact @ ours.T, rough @ theirs.T
        assert layer.snr_db == pytest.approx(decibels(exact, rough), abs=0.01)
        assert layer.own_snr_db == pytest.approx(decibels(exact, own), abs=0.01)
    assert [each.index for each in found.worst_first()] == [1, 0, 2]
    assert found.layers[2].own_snr_db > 100
    assert found.outputs[0].snr_db == pytest.approx(found.layers[2].snr_db)
    assert (found.samples, found.below()[0].index) == (3, 1)


def test_clipping_and_range_use_and_who_is_blamed_for_them():
    a, b = Builder(), Builder()
    first = a.model(a.add(op("NEG"), a.add(op("RESHAPE"), a.add(op("ABS"), a.input((4,))), [2, 2])))
    x = b.add(op("QUANTIZE"), b.input((4,)), output=tensor((), I8, scale=0.1))
    x = b.add(op("RESHAPE"), b.add(op("ABS"), x, output=tensor((), I8, scale=0.01)), [2, 2])
    second = b.model(b.add(op("NEG"), b.add(op("DEQUANTIZE"), x, output=F32)))

    clipping, moving, in_float = analysis.compare(first, second, [[np.float32([0, 0.5, -1, 5])]]).layers

    assert (clipping.index, clipping.index_b, clipping.clipped) == (0, 1, 0.25)
    assert clipping.range_used == pytest.approx(127 / 255)
    assert clipping.own_snr_db == pytest.approx(in_float.snr_db) and clipping.own_snr_db < 3
    assert (moving.own_snr_db, in_float.own_snr_db, in_float.clipped) == (math.inf, math.inf, None)


def test_branches_pair_by_their_weights_when_order_and_names_mislead():
    def branches(order):
        b = Builder()
        x = b.input((4, 16))
        made = {at: dense(b, x, WEIGHTS[at]) for at in order}
        for each in made.values():
            each.name += str(order)
        return b.model(b.add(op("CONCATENATION"), made[0], made[1], made[2]))

    found = analysis.compare(branches([0, 1, 2]), branches([2, 0, 1]), SAMPLES)

    assert [(each.index, each.index_b) for each in found.layers] == [(2, 0), (0, 1), (1, 2), (3, 3)]
    assert not found.below()


@pytest.mark.parametrize("swap", [False, True])
def test_a_fused_activation_and_an_extra_operator_keep_the_rest_paired(swap):
    a, b = Builder(), Builder()
    apart = a.add(op("RELU"), dense(a, a.input((4, 16)), WEIGHTS[0]))
    fused = b.add(
        op("MUL"), dense(b, b.input((4, 16)), WEIGHTS[0], fused_activation_function=Activation.RELU), [1.0]
    )
    models = [a.model(dense(a, apart, WEIGHTS[1])), b.model(dense(b, fused, WEIGHTS[1]))]

    found = analysis.compare(*(models[::-1] if swap else models), SAMPLES)

    assert [each.own_snr_db > 100 for each in found.layers] == [True, True]
    assert (found.only_in_a if swap else found.only_in_b) == [(1, "MUL")]


def test_masks_hide_no_error_and_a_nan_is_the_worst():
    def masked(*offsets):
        return single_op_model(op("ADD"), tensor((3,)), np.float32(offsets))

    ones = [[np.ones(3, F32)]]
    (layer,) = analysis.compare(masked(-3e38, -np.inf, 0), masked(-100, -100, 0.1), ones).layers
    assert layer.snr_db == pytest.approx(20)
    assert analysis.compare(masked(0, 0, 0), masked(0, 0, np.nan), ones).layers[0].snr_db == -math.inf


def test_samples_may_differ_in_shape_and_a_quantised_a_takes_its_integers():
    a = single_op_model(op("ABS"), tensor((2,), I8, scale=0.5, zero_point=3))
    found = analysis.compare(
        a, single_op_model(op("ABS"), tensor((2,))), [[np.int8([1, 9])], [np.int8([-7])]]
    )
    assert (found.samples, found.outputs[0].snr_db, found.layers[0].own_snr_db) == (2, math.inf, math.inf)


def test_memory_does_not_grow_with_the_samples():
    used = []

    def samples():
        for _ in range(30):
            used.append(tracemalloc.get_traced_memory()[0])
            yield [np.ones(1 << 16, F32)]

    tracemalloc.start()
    try:
        analysis.compare(negation((1 << 16,)), negation((1 << 16,)), samples(), backend="reference")
    finally:
        tracemalloc.stop()
    assert used[-1] - used[5] < 1 << 18


def test_refusals():
    with pytest.raises(InputError, match="no samples"):
        analysis.compare(negation(), negation(), [])
    with pytest.raises(ModelError, match="number of inputs: 1 and 2"):
        analysis.compare(negation(), single_op_model(op("ADD"), tensor((2, 3)), tensor((2, 3))), SAMPLES)


def test_a_spoiled_layer_of_a_converters_twin_ranks_first_and_the_healthy_twin_passes():
    original, twin = trained("resnet8_float"), Source(trained("resnet8_int8")).models[0]
    samples = [[np.kron(RNG.uniform(0, 255, (1, 8, 8, 3)), np.ones((1, 4, 4, 1)))] for _ in range(2)]

    healthy = analysis.compare(original, twin, samples, backend="reference")
    assert (len(healthy.layers), healthy.below()) == (16, [])
    for seed in range(10):
        faulty, index, _ = spoiled(twin, seed)
        assert (
            analysis.compare(original, faulty, samples, backend="reference").worst_first()[0].index == index
        )


@pytest.mark.parametrize("name", ["resnet8_float", "kws_float32", "kws_int8", "trained_lstm_int8"])
def test_healthy_models_agree_with_litert(name):
    samples = [random_inputs(Source(trained(name)).models[0], np.random.default_rng(seed)) for seed in (0, 1)]
    comparison, disagreement = analysis.compare_with_litert(trained(name), samples, backend="reference")
    assert disagreement is None
    assert comparison.layers and comparison.outputs[0].snr_db > 20


def test_the_first_operator_that_differs_from_litert_is_named(monkeypatch):
    b = Builder()
    x = b.add(op("ABS"), dense(b, b.input((4, 16)), constant(WEIGHTS[0])))
    model = b.model(b.add(op("ABS"), b.add(op("NEG"), x)))

    def one_element_off(self, node, array):
        return np.abs(array) + np.float32(0.01) * (np.arange(64).reshape(4, 16) == 5)

    monkeypatch.setattr(OPERATORS["ABS"], "reference", one_element_off)
    _, found = analysis.compare_with_litert(model, SAMPLES, backend="reference")

    assert (found.index, found.op, found.sample) == (1, "ABS", 0)
    assert "1 of 64 elements; at [0, 5]" in found.problem


def test_what_litert_cannot_do_is_explained(monkeypatch):
    inputs = random_inputs(Source(SAMPLE).models[0], RNG)
    with pytest.raises((RunError, ModelError), match=r"LiteRT|tflite"):
        analysis.compare_with_litert(SAMPLE, [inputs], backend="reference")
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(ConfigError, match="pip install ai-edge-litert"):
        analysis.compare_with_litert(SAMPLE, [inputs])


def test_a_loop_is_one_layer_with_no_error_of_its_own():
    def halving(factor):
        condition, body, main = Builder(), Builder(), Builder()
        loop = op("WHILE", cond_subgraph_index=1, body_subgraph_index=2)
        result = main.add(loop, main.input((1,)), output=tensor((1,), name="small"), infer=False)
        test = condition.add(op("GREATER"), condition.input((1,)), [1.0], output=BOOL)
        step = body.add(op("MUL"), body.input((1,)), [factor])
        return Model([main.graph(main.add(op("NEG"), result)), condition.graph(test), body.graph(step)])

    samples = [[np.float32([2])]]
    loop, after = analysis.compare(halving(0.5), halving(0.45), samples).layers

    assert (loop.op, loop.name, loop.snr_db, loop.own_snr_db) == ("WHILE", "small", pytest.approx(20), None)
    assert after.own_snr_db == math.inf
    assert analysis.compare_with_litert(halving(0.5), samples)[1] is None
