"""Floats times integer weights are at least as close to the float result as LiteRT's default is."""

import numpy as np
import pytest

from neurun.ir.tensor import F32, I8
from neurun.ops.linear.convolution import Conv2D, DepthwiseConv2D
from neurun.ops.linear.matmul import BatchMatMul, FullyConnected
from neurun.ops.recurrent.rnn import UnidirectionalSequenceRnn
from tests.support.agreement import BACKEND
from tests.support.arithmetic import dequantized, in_float64, run_on
from tests.support.draw import Draw
from tests.support.litert import run_litert
from tests.support.models import constant, random_array, single_op_model, tensor

UNIT = {"stride_h": 1, "stride_w": 1}

pytestmark = pytest.mark.parametrize("backend", ["reference", BACKEND])


def rectified(rng, shape):
    """As after a RELU, where a zero point gains a bit, and in rows of differing sizes."""
    return np.abs(random_array(rng, shape)) * np.exp(random_array(rng, (*shape[:-1], 1)))


def error_ratio(backend, model, inputs, exact):
    """Our error over LiteRT's."""
    results = run_on(backend, model, inputs), run_litert(model, inputs, "default")
    ours, theirs = (np.linalg.norm(each[0] - exact[0]) for each in results)
    return ours / theirs


@pytest.mark.parametrize(
    ("op", "kind", "source", "weights", "axis"),
    [
        (FullyConnected(), "hybrid", (40, 96), (70, 96), 0),
        (FullyConnected(), "hybrid_tensor", (1, 96), (70, 96), 0),
        (FullyConnected(), "hybrid_int4", (40, 96), (70, 96), 0),
        (FullyConnected(), "hybrid_block", (40, 96), (70, 96), 0),
        (Conv2D(**UNIT), "hybrid", (2, 9, 9, 16), (24, 3, 3, 16), 0),
        (Conv2D(**UNIT), "hybrid_tensor", (2, 9, 9, 16), (24, 3, 3, 16), 0),
        (Conv2D(**UNIT), "hybrid", (2, 9, 9, 16), (24, 1, 1, 16), 0),
        (Conv2D(stride_h=2, stride_w=2), "hybrid", (2, 9, 9, 16), (24, 1, 1, 16), 0),
        (DepthwiseConv2D(depth_multiplier=1, **UNIT), "hybrid", (2, 9, 9, 16), (1, 3, 3, 16), 3),
        (BatchMatMul(), "hybrid_tensor", (2, 20, 96), (2, 96, 70), 2),
    ],
)
def test_products(rng, backend, op, kind, source, weights, axis):
    operands = Draw(rng, kind).weights(weights, axis, tensor(source))
    model = single_op_model(op, tensor(source), *operands[: 1 if isinstance(op, BatchMatMul) else 2])
    inputs = [rectified(rng, source)]
    assert error_ratio(backend, model, inputs, in_float64(model, inputs)) < 1.001


@pytest.mark.parametrize(
    ("op", "source", "weights"),
    [
        (FullyConnected(asymmetric_quantize_inputs=True), (40, 96), (70, 96)),
        (BatchMatMul(asymmetric_quantize_inputs=True), (2, 20, 96), (2, 96, 70)),
        (BatchMatMul(adj_y=True, asymmetric_quantize_inputs=True), (2, 20, 96), (70, 96)),
    ],
)
def test_weights_that_are_inputs(rng, backend, op, source, weights):
    model = single_op_model(op, tensor(source), tensor(weights, I8, 0.01))
    inputs = [rectified(rng, source), random_array(rng, weights, I8).clip(-127)]
    assert error_ratio(backend, model, inputs, in_float64(model, inputs)) < 1.001


def test_a_recurrent_layer_has_a_zero_point_that_its_file_does_not_ask_for(rng, backend):
    def layer(weights):
        state = tensor((8, 48), variable=True)
        op = UnidirectionalSequenceRnn(fused_activation_function=1)
        return single_op_model(op, tensor((8, 5, 48)), *weights, np.zeros(48, F32), state)

    weights = [constant(random_array(rng, (48, 48), I8).clip(-127), I8, 0.001) for _ in range(2)]
    floats = [dequantized(each, each.data).astype(F32) for each in weights]
    inputs = [rectified(rng, (8, 5, 48))]
    assert error_ratio(backend, layer(weights), inputs, run_litert(layer(floats), inputs)) < 0.6
