import numpy as np

import neurun
from benchmarks.cases import random_samples
from benchmarks.wide.net import Net
from neurun.analysis import Refusal, describe
from neurun.frontend.circle import write_model
from neurun.ir.graph import Signature
from neurun.ir.tensor import BOOL, I64
from neurun.ops.custom import Custom
from neurun.quantization import quantize


def test_counts_and_work():
    net = Net()
    x = net.depthwise(net.conv(net.conv(net.input(1, 8, 8, 3), 4, 3), 4))
    model = net.model(net.dense(x, 5, bits=4))
    model.signatures["serve"] = Signature(0, {"image": 0}, {"scores": 0})
    description = describe(model)
    assert [each.shape for each in description.inputs + description.outputs] == [(1, 8, 8, 3), (1, 8, 8, 5)]
    assert description.signatures == {"serve": {"inputs": ["image"], "outputs": ["scores"]}}
    assert list(description.operators.items()) == [
        ("CONV_2D", 2),
        ("DEPTHWISE_CONV_2D", 1),
        ("FULLY_CONNECTED", 1),
    ]
    assert description.multiply_adds == 64 * (108 + 16 + 36 + 20)
    assert description.weight_bytes == 4 * (108 + 16 + 36 + 3 * 4) + 20 // 2
    assert not description.backends[0].refusals


def test_each_signature_counts_its_own_operators_and_weights():
    first, second = Net(), Net()
    model = first.model(first.conv(first.conv(first.input(1, 8, 8, 3), 4), 4))
    model.graphs += second.model(second.dense(second.input(2, 8), 4)).graphs
    model.signatures.update(encode=Signature(0, {"x": 0}, {"y": 0}), decode=Signature(1, {"x": 0}, {"y": 0}))
    decode = describe(model, signature="decode")
    assert decode.operators == {"FULLY_CONNECTED": 1}
    assert (decode.multiply_adds, decode.weight_bytes) == (64, 4 * (32 + 4))
    assert describe(model, signature="encode").operators == describe(model).operators == {"CONV_2D": 2}


def test_quantised_work_is_on_integers():
    net = Net()
    model = net.model(net.dense(net.input(2, 8), 4))
    description = describe(quantize(model, "int8", random_samples(model, 1)).model)
    assert (describe(model).integer_multiply_adds, description.integer_multiply_adds) == (0, 64)
    assert description.inputs[0].quantization.scale > 0


def test_what_each_backend_cannot_run():
    net = Net()
    mask = net.op("LESS", net.input(4), 0.0, dtype=BOOL)
    mask.data = np.zeros(4, BOOL)  # Only for inferring a stored shape.
    model = net.model(net.op("WHERE", mask, dtype=I64))
    mask.data = None
    support = {each.backend: each for each in describe(model).backends}
    assert list(support) == [each.name for each in neurun.list_backends()]
    assert support["cpu"].refusals == [Refusal(1, "WHERE", "the shape of its output depends on data")]
    assert support["reference"].refusals == []


def test_unsupported_operators_are_described():
    net = Net()
    model = net.model(net.dense(net.conv(net.input(1, 8, 8, 3), 4), 5))
    model.graphs[0].nodes[0].op = type("Flex", (Custom,), {"name": "FlexErf"})()
    description = describe(write_model(model))
    assert description.operators == {"FlexErf": 1, "FULLY_CONNECTED": 1}
    assert description.multiply_adds == 64 * 20
    for support in description.backends:
        assert support.problem or support.refusals[0] == Refusal(0, "FlexErf", "it is not implemented")
