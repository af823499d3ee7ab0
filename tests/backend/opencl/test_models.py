"""Whole operators and networks through a session, on the GPU's kernels."""

import numpy as np
import pytest

from neurun import Session
from neurun.backend.opencl.passes.fusion import gpu_primitives
from neurun.frontend.circle import read_model
from neurun.ir.primitives import Reduction
from neurun.ir.tensor import F16, F32, F64
from neurun.ops.base.common import Padding
from neurun.ops.base.operator import OPERATORS
from tests.support.arithmetic import check_backend, in_float64, run_on
from tests.support.corpus import corpus_path
from tests.support.interpreter import interpret
from tests.support.models import Builder, assert_same, random_inputs, run_reference, single_op_model, tensor
from tests.support.opencl import check, opencl_backend
from tests.support.random_models import every_recipe

pytestmark = pytest.mark.usefixtures("device")

HEAVY = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
LIGHT = ("ADD", "AVERAGE_POOL_2D", "MEAN", "SOFTMAX", "QUANTIZE", "RESIZE_BILINEAR")
KINDS = ("f32", "int8", "uint8", "int16", "hybrid")


@pytest.fixture
def device():
    opencl_backend()


@pytest.mark.parametrize(
    ("name", "kind"), [each for each in every_recipe() if each[0] in HEAVY + LIGHT and each[1] in KINDS]
)
def test_operators_equal_reference(name, kind):
    check_backend("acl_cl", name, kind, 1)


def test_a_spelled_out_instance_norm_is_one_reduction(rng):
    builder = Builder()

    def add(name, *operands, **options):
        return builder.add(OPERATORS[name](**options), *operands)

    x = builder.input((1, 70, 70, 8))
    mean = add("MEAN", x, [1, 2], keep_dims=True)
    variance = add("MEAN", add("SQUARED_DIFFERENCE", x, mean), [1, 2], keep_dims=True)
    scale = add("MUL", add("RSQRT", add("ADD", variance, 1e-5)), rng.random(8, F32))
    shift = add("SUB", rng.random(8, F32), add("MUL", mean, scale))
    model = builder.model(add("ADD", add("MUL", x, scale), shift))
    assert [type(each) for each in gpu_primitives(model.graphs[0], opencl_backend().target)] == [Reduction]
    inputs = random_inputs(model, rng)
    assert_same(run_on("opencl", model, inputs), run_reference(model, inputs), 1e-5)


@pytest.mark.parametrize(
    ("name", "padding", "kernel"),
    [
        ("AVERAGE_POOL_2D", Padding.VALID, "reduction"),
        ("AVERAGE_POOL_2D", Padding.SAME, "add pool"),
        ("MAX_POOL_2D", Padding.VALID, "reduction"),
        ("DEPTHWISE_CONV_2D", Padding.VALID, "reduction"),
    ],
)
def test_large_windows_stay_accurate(rng, name, padding, kernel):
    window, operands = {"padding": padding, "stride_h": 9, "stride_w": 5}, [tensor((1, 74, 66, 4))]
    if "POOL" in name:
        window |= {"filter_height": 64, "filter_width": 60}
    else:
        operands.append(rng.random((1, 64, 60, 4), F32))
    model = single_op_model(OPERATORS[name](**window), *operands)
    inputs = [rng.standard_normal(operands[0].shape, F32) / 100 + F32.type(0.7)]
    with Session(model, backend="opencl", strict=True) as session:
        assert_same(session.run(inputs), in_float64(model, inputs), 2e-6)
        assert session.segments[0].kernels[-1].name == kernel


def test_only_what_products_round_is_kept_in_halves(rng):
    builder, steps = Builder(), {"stride_h": 1, "stride_w": 1}
    x = builder.add(OPERATORS["TANH"](), builder.input((1, 8, 8, 8)))
    x = builder.add(OPERATORS["MAX_POOL_2D"](filter_height=2, filter_width=2, **steps), x)
    x = builder.add(
        OPERATORS["CONV_2D"](**steps), x, rng.standard_normal((8, 3, 3, 8), F32), rng.random(8, F32)
    )
    graph = builder.model(builder.add(OPERATORS["SOFTMAX"](), x)).graphs[0]
    target = opencl_backend(tensor_cores=True, reduced_precision=True).target
    halved, plain = (
        gpu_primitives(graph, each) for each in (target, target._replace(reduced_precision=False))
    )
    assert [each.writes()[0].dtype for each in halved] == [F16, F16, F32, F32]
    found, expected = (
        {graph.inputs[0]: np.linspace(-2, 2, 512, dtype=F32).reshape(1, 8, 8, 8)} for _ in "ab"
    )
    check(opencl_backend(tensor_cores=False), halved[:1], rng, found, 1e-3)
    interpret(halved[1:], found)
    interpret(plain, expected)
    assert_same([found[graph.outputs[0]]], [expected[graph.outputs[0]]], 1e-2)


def test_what_the_device_cannot_take_is_refused_with_a_reason(monkeypatch):
    def refusal(backend, name, *operands):
        return backend.refusal(single_op_model(OPERATORS[name](), *operands).graphs[0].nodes[0])

    doubles = [tensor((3,), F64) for _ in range(2)]
    assert refusal(opencl_backend(float64=False), "ADD", *doubles) == "the device has no float64"
    assert refusal(opencl_backend(float64=True), "ADD", *doubles) is None
    terms = [tensor((3,)) for _ in range(300)]
    assert refusal(opencl_backend(), "ADD_N", *terms) is None  # It goes through partial sums.
    monkeypatch.setattr("neurun.backend.opencl.backend.MAX_OPERANDS", 8)
    assert "operands" in refusal(opencl_backend(), "ADD_N", *terms)


def test_a_quantised_network_is_exact_and_the_same_from_the_cache(rng):
    path = corpus_path("tflite/trained/micro_speech_quantized.tflite")
    inputs = random_inputs(read_model(path.read_bytes()), rng)
    expected = run_on("reference", path, inputs)
    assert_same(run_on("opencl", path, inputs), expected)
    compiled = []
    with Session(
        path, backend="opencl", strict=True, progress=lambda *done: compiled.append(done)
    ) as session:
        np.testing.assert_array_equal(session.run(inputs), expected)
        assert session.device_bytes > 0 and not compiled
