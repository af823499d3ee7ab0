"""Convolutions and matrix products: rounding edges, odd labels and formats, and refusals."""

import numpy as np
import pytest

from neurun.ir.tensor import F16, F32, I8, I16, I32, U8
from neurun.ops.base.common import Padding
from neurun.ops.elementwise import convert
from neurun.ops.linear import matmul
from neurun.ops.linear.convolution import Conv2D, DepthwiseConv2D
from neurun.ops.linear.transposed_convolution import TransposeConv
from tests.support.agreement import BACKEND, agreed, refused
from tests.support.arithmetic import in_float64, run_on
from tests.support.litert import run_litert
from tests.support.models import (
    Builder,
    assert_same,
    constant,
    random_array,
    random_inputs,
    run_reference,
    single_op_model,
    tensor,
)

UNIT = {"stride_h": 1, "stride_w": 1}


@pytest.mark.parametrize("dtype", [I8, U8])
@pytest.mark.parametrize(
    "op", [Conv2D(**UNIT), DepthwiseConv2D(**UNIT), TransposeConv(**UNIT), matmul.FullyConnected()]
)
def test_sums_at_the_edges_of_rounding(op, dtype):
    """Zero weights leave the biases, which lie where the multiplier's last bits decide."""
    scales = np.float32([0.0123457, 0.00731, 770.3]).tolist()
    edges = (np.arange(-50, 50) + 0.5) * scales[2] / (scales[0] * scales[1])
    bias = constant(np.add.outer(edges, np.arange(-80, 80, 16)).ravel(), I32, scales[0] * scales[1])
    shape = {"DEPTHWISE_CONV_2D": (1, 1, 1, bias.size), "FULLY_CONNECTED": (bias.size, 1)}.get(
        op.name, (bias.size, 1, 1, 1)
    )
    source, weights = tensor((1,) * len(shape), dtype, scales[0]), constant(np.zeros(shape), dtype, scales[1])
    operands = ([1, 1, 1, bias.size], weights, source) if op.main else (source, weights)
    agreed(op, *operands, bias, output=tensor((), dtype, scales[2], np.iinfo(dtype).min + 128))


def test_the_largest_products_do_not_saturate():
    weights = constant(np.full((17, 3, 3, 64), -127), I8, 1.0)
    for dtype, scale in (I8, 2e5), (I16, 1e5):
        values = np.full((1, 3, 3, 64), np.iinfo(dtype).min, dtype)
        source = tensor(values.shape, dtype, 1.0, 127 * (dtype == I8))
        bias = constant(np.zeros(17), I32 if dtype == I8 else np.int64, 1.0)
        agreed(Conv2D(**UNIT), source, weights, bias, inputs=[values], output=tensor((), dtype, scale))


@pytest.mark.parametrize("filters", [16, 32])
def test_unequal_dilations(rng, filters):
    op = Conv2D(dilation_h_factor=2, dilation_w_factor=1, **UNIT)
    agreed(
        op,
        tensor((1, 9, 9, 8)),
        random_array(rng, (filters, 3, 3, 8)),
        random_array(rng, filters),
        tolerance=1e-5,
    )


def test_uint8_weights_with_a_zero_point_for_each_channel():
    weights = constant([[10, 20], [200, 190]], U8, [0.5, 0.25], [10, 200])
    operands = tensor((1, 2), U8, 1.0, 1), weights
    inputs, output = [np.uint8([[3, 5]])], tensor((), U8, 1.0, 100)
    agreed(matmul.FullyConnected(), *operands, inputs=inputs, expected=[np.uint8([[120, 90]])], output=output)


def test_float16_weights_behind_dequantize(rng):
    builder = Builder()
    weights = builder.add(convert.Dequantize(), random_array(rng, (17, 3, 3, 5), F16), output=F32)
    model = builder.model(
        builder.add(Conv2D(**UNIT), builder.input((1, 6, 7, 5)), weights, random_array(rng, 17))
    )
    inputs = random_inputs(model, rng)
    assert_same(run_on(BACKEND, model, inputs), run_litert(model, inputs), 1e-5)


def test_int8_weights_that_are_labelled_uint8(rng):
    weights = constant(random_array(rng, (5, 32), U8).clip(129), U8, 0.01)
    agreed(matmul.FullyConnected(asymmetric_quantize_inputs=True), tensor((3, 32)), weights, tolerance=1e-3)


def test_weights_that_are_inputs():
    agreed(Conv2D(**UNIT), tensor((1, 5, 5, 3)), tensor((17, 3, 3, 3)), tensor((17,)), tolerance=1e-5)
    agreed(
        DepthwiseConv2D(**UNIT), tensor((1, 5, 5, 17)), tensor((1, 3, 3, 17)), tensor((17,)), tolerance=1e-5
    )
    operands = tensor((3, 9), U8, 0.1, 120), tensor((17, 9), U8, 0.01, 99), tensor((17,), I32, 0.001)
    agreed(matmul.FullyConnected(), *operands, output=tensor((), U8, 0.3, 128))


@pytest.mark.parametrize("bias_type", [0, 2, 4])
def test_with_no_bias_an_option_gives_the_width_of_a_sum(rng, bias_type):
    weights = constant(random_array(rng, (17, 3, 3, 8), I8), I8, 0.01)
    op, source = TransposeConv(quantized_bias_type=bias_type, **UNIT), tensor((1, 9, 9, 8), I16, 1e-3)
    agreed(op, [1, 9, 9, 17], weights, source, output=tensor((), I16, 0.0137))


def test_a_hybrid_row_of_zeros(rng):
    weights, values = constant(random_array(rng, (4, 8), I8), I8, 0.01), np.float32([[0] * 8, [1] * 8])
    for asymmetric in False, True:
        op = matmul.FullyConnected(asymmetric_quantize_inputs=asymmetric)
        agreed(op, tensor((2, 8)), weights, np.ones(4, F32), inputs=[values], tolerance=1e-5)


@pytest.mark.parametrize("rows", [1, 20])
def test_blockwise_weights_meet_quantised_rows_as_in_litert(rng, rows):
    weights = constant(rng.integers(-8, 8, (24, 96), I8), I8, 1.0)
    weights.quantization = weights.quantization.of(rng.uniform(1, 2, (24, 3)).astype(F16), block=32)
    weights.storage = "int4"
    model = single_op_model(matmul.FullyConnected(), tensor((rows, 96)), weights, random_array(rng, 24))
    inputs = [random_array(rng, (rows, 96)) + 1]
    expected = run_litert(model, inputs, "builtin")
    assert_same(run_reference(model, inputs), expected, 1e-5)
    assert_same(run_on(BACKEND, model, inputs), expected, 1e-5)


def test_shuffled_weights(rng):
    values, weights = random_array(rng, (2, 5)), random_array(rng, (32, 5))
    shuffled = weights.reshape(2, 16, 5).swapaxes(1, 2).reshape(32, 5)
    op = matmul.FullyConnected(weights_format=matmul.WeightsFormat.SHUFFLED16x1FLOAT32)
    agreed(op, tensor((2, 5)), shuffled, inputs=[values], expected=[values @ weights.T], tolerance=1e-5)

    op = matmul.FullyConnected(weights_format=matmul.WeightsFormat.SHUFFLED4x16INT8)
    weights = constant(random_array(rng, (8, 32), U8), U8, 2**-7, 128)
    operands = tensor((4, 32), U8, 2**-7, 128), weights, constant(random_array(rng, 8, I32), I32, 2**-14)
    model = single_op_model(op, *operands, outputs=[tensor((), I16, 2**-11), U8])
    inputs = random_inputs(model, rng)
    assert_same(run_reference(model, inputs)[:1], run_litert(model, inputs)[:1], steps=1)


def test_a_matrix_product_with_an_int32_result():
    agreed(matmul.BatchMatMul(), tensor((2, 3, 40), I8, 0.1), tensor((40, 17), I8, 0.1), output=I32)


def test_a_matrix_product_with_a_scale_for_each_column(rng):
    """LiteRT gives zeros here."""
    right = constant(random_array(rng, (40, 3), I8), I8, [1e-3, 2e-3, 4e-3], axis=1)
    model = single_op_model(
        matmul.BatchMatMul(), tensor((5, 40), I16, 1e-4), right, output=tensor((), I16, 1e-3)
    )
    inputs = random_inputs(model, rng)
    assert_same(run_on(BACKEND, model, inputs), in_float64(model, inputs), steps=1)


def test_custom_matrix_product(rng):
    left, right = random_array(rng, (2, 4, 3)), random_array(rng, (5, 4))
    op = matmul.BatchMatMulV2(adj_x=True, adj_y=True)
    agreed(op, tensor(left.shape), right, inputs=[left], expected=[left.mT @ right.T], tolerance=1e-5)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("ik,kj->ij", (3, 4), (4, 17)),
        ("ik,kj", (3, 4), (4, 5)),
        ("bfnd,ndh->bfh", (2, 3, 4, 5), (4, 5, 6)),
        ("btnh,bfnh->bnft", (2, 3, 4, 5), (2, 6, 4, 5)),
        ("...ij,...jk->...ki", (2, 1, 3, 4), (5, 4, 2)),
        ("ii,jk->j", (3, 3), (2, 4)),
        ("i,->i", (3,), ()),
    ],
)
def test_einsum(rng, equation, left, right):
    inputs = [random_array(rng, left), random_array(rng, right)]
    expected = [np.einsum(equation, *inputs)]
    agreed(
        matmul.Einsum(equation=equation),
        tensor(left),
        tensor(right),
        inputs=inputs,
        expected=expected,
        tolerance=1e-5,
    )


def test_empty_operands():
    bias = np.float32([1, 2])
    agreed(
        matmul.FullyConnected(),
        tensor((3, 0)),
        tensor((2, 0)),
        bias,
        expected=[np.tile(bias, (3, 1))],
        lowers=False,
    )
    agreed(Conv2D(**UNIT), tensor((0, 4, 4, 3)), np.ones((2, 3, 3, 3), F32), bias, lowers=False)
    agreed(
        matmul.BatchMatMul(), tensor((3, 0)), tensor((0, 2)), expected=[np.zeros((3, 2), F32)], lowers=False
    )


def test_a_huge_dilation_costs_no_memory():
    op = Conv2D(dilation_h_factor=2**30, dilation_w_factor=2**30, **UNIT)
    values = np.float32([1, 2, 3, 4]).reshape(1, 2, 2, 1)
    agreed(
        op, tensor(values.shape), np.ones((1, 3, 3, 1), F32), inputs=[values], expected=[values], lowers=False
    )


def test_refusals():
    image, weights = tensor((1, 4, 4, 3)), np.ones((2, 3, 3, 3), F32)
    refused("strides .* must be positive", Conv2D(), image, weights)
    refused("channels, which do not fit", Conv2D(**UNIT), tensor((1, 4, 4, 5)), weights)
    refused("must have 2 elements", Conv2D(**UNIT), image, weights, np.ones(3, F32))
    refused("window does not fit", Conv2D(padding=Padding.VALID, **UNIT), tensor((1, 2, 4, 3)), weights)
    refused("must be quantised", Conv2D(**UNIT), tensor(image.shape, I8, 1.0), weights)
    refused("output shape", TransposeConv(**UNIT), [1, 4, 4, 9], weights, image)
    refused("does not divide", matmul.FullyConnected(), tensor((2, 5)), np.ones((2, 4), F32))
    refused("cannot multiply", matmul.BatchMatMul(), tensor((2, 5)), tensor((4, 2)))
    refused("not an equation", matmul.Einsum(equation="i,j,k"), tensor((2,)), tensor((2,)))
    refused("unknown output", matmul.Einsum(equation="i,j->k"), tensor((2,)), tensor((2,)))
