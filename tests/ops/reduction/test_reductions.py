"""Pools, reductions and normalisations: long rows, large means, padding, and operators that LiteRT lacks."""

import numpy as np
import pytest

from neurun.frontend.circle import read_model, write_model
from neurun.ir.tensor import BOOL, F32, I8, I16, I32, U8
from neurun.ops.base.common import Padding
from neurun.ops.movement.padding import Pad
from neurun.ops.reduction import normalization, reduce, reduce_window, softmax
from neurun.ops.reduction.pooling import AvgPool2D, MaxPool2D
from neurun.ops.table import OPERATORS
from neurun.ops.vision import resize
from tests.support.agreement import BACKEND, agreed, refused
from tests.support.arithmetic import in_float64, run_on
from tests.support.litert import run_litert
from tests.support.models import (
    Builder,
    assert_same,
    random_array,
    random_inputs,
    run_reference,
    single_op_model,
    tensor,
)

UNIT = {"stride_h": 1, "stride_w": 1}


def within_a_step(op, *operands, inputs=None, **keywords):
    model = single_op_model(op, *operands, **keywords)
    inputs = inputs or random_inputs(model, np.random.default_rng(0))
    outputs = run_reference(model, inputs)
    assert_same(outputs, in_float64(model, inputs), steps=1)
    assert_same(run_on(BACKEND, model, inputs), outputs)


@pytest.mark.parametrize("backend", ["reference", BACKEND])
def test_the_zeros_of_a_pad_count_in_a_pool(backend):
    builder, values = Builder(), np.full((1, 4, 4, 17), -1, F32)
    padded = builder.add(Pad(), builder.input(values.shape), [[0, 0], [1, 1], [1, 1], [0, 0]])
    pool = MaxPool2D(padding=Padding.VALID, filter_height=3, filter_width=3, **UNIT)
    expected = np.pad(values[:, 1:3, 1:3], [(0, 0), (1, 1), (1, 1), (0, 0)])
    assert_same(run_on(backend, builder.model(builder.add(pool, padded)), [values]), [expected])


def test_a_window_far_larger_than_its_image(rng):
    values = random_array(rng, (1, 3, 4, 2))
    expected = np.broadcast_to(values.mean((1, 2), keepdims=True), values.shape)
    op = AvgPool2D(filter_height=2**31 - 1, filter_width=2**30, **UNIT)
    agreed(op, tensor(values.shape), inputs=[values], expected=[expected], tolerance=1e-6)


@pytest.mark.parametrize("kind", [AvgPool2D, MaxPool2D])
def test_a_pool_into_other_steps(kind):
    op = kind(filter_height=3, filter_width=2, **UNIT)
    within_a_step(op, tensor((1, 5, 6, 9), U8, 0.1, 100), output=tensor((), U8, 0.07, 31))


@pytest.mark.parametrize("kind", [AvgPool2D, MaxPool2D])
def test_a_pool_of_plain_bytes(kind):
    agreed(kind(filter_height=3, filter_width=2, **UNIT), tensor((1, 5, 6, 9), U8))


def test_resizing_into_other_steps():
    for op in resize.ResizeBilinear(), resize.ResizeNearestNeighbor():
        within_a_step(op, tensor((1, 3, 4, 5), I8, 0.1, 7), [5, 9], output=tensor((), I8, 0.07, -3))


def test_the_local_response_has_a_symmetric_window():
    op = normalization.LocalResponseNormalization(radius=1, bias=0.0, alpha=1.0, beta=1.0)
    values, sums = np.float32([[[[1, 2, 3, 4]]]]), np.float32([5, 14, 29, 25])
    agreed(op, tensor(values.shape), inputs=[values], expected=[values / sums], tolerance=1e-6)


def standardized(values, axes, epsilon):
    wide = values.astype(np.float64)
    return (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("mean", [0, 50])
def test_instance_norm(rng, mean):
    values, gain, offset = (
        random_array(rng, (2, 9, 7, 17)) + mean,
        random_array(rng, 17),
        random_array(rng, 17),
    )
    expected = F32.type(standardized(values, (1, 2), 1e-5) * gain + offset)
    op = normalization.InstanceNorm()
    agreed(op, tensor(values.shape), gain, offset, inputs=[values], expected=[expected], tolerance=2e-5)


def test_rms_norm(rng):
    values, gain = random_array(rng, (2, 3, 33)) * 1e-3, random_array(rng, 33)
    expected = values * gain / np.sqrt((values**2).mean(-1, keepdims=True) + 1e-6)
    agreed(
        normalization.RmsNorm(),
        tensor(values.shape),
        gain,
        inputs=[values],
        expected=[expected],
        tolerance=1e-5,
    )


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("training", [False, True])
def test_fused_batch_norm(rng, layout, training):
    values = random_array(rng, (2, 3, 4, 5))
    gain, offset, mean, variance = np.abs(random_array(rng, (4, 5)))
    normal = standardized(values, (0, 1, 2), 0.25) if training else (values - mean) / np.sqrt(variance + 0.25)
    order = (0, 3, 1, 2) if layout == "NCHW" else range(4)
    values, expected = (F32.type(each.transpose(order)).copy() for each in (values, normal * gain + offset))
    op = normalization.FusedBatchNorm(is_training=training, epsilon=0.25, data_format=layout)
    agreed(
        op,
        tensor(values.shape),
        gain,
        offset,
        mean,
        variance,
        inputs=[values],
        expected=[expected],
        tolerance=1e-5,
    )


def test_softmax_of_large_and_masked_logits():
    values = np.float32([[1e4, 1e4 - 1, -np.inf], [-1e30, -1e30, -1e30]])
    agreed(softmax.Softmax(beta=1.0), tensor((2, 3)), inputs=[values], tolerance=1e-6)


@pytest.mark.parametrize(("dtype", "scale"), [(U8, 1 / 255), (I8, 0.01)])
def test_softmax_into_another_range(dtype, scale):
    within_a_step(softmax.Softmax(beta=1.0), tensor((9, 7), dtype, 0.02), output=tensor((), dtype, scale))


def test_int16_softmax_on_many_rows():
    agreed(softmax.Softmax(beta=0.5), tensor((9000, 3), I16, 3e-4), output=tensor((), I16, 2**-15))


def test_rows_whose_sums_pass_int32():
    op, values = softmax.Softmax(beta=1.0), np.zeros((1, 9000), I8)
    within_a_step(op, tensor(values.shape, I8, 0.1), inputs=[values], output=tensor((), I8, 2**-8, -128))
    values = np.full(200_000, 30_000, I16)
    within_a_step(reduce.Mean(), tensor(values.shape, I16, 0.1), [0], inputs=[values])


def test_the_first_extreme_wins_and_nan_never_does():
    values = np.float32([[1, 3, np.nan, 3, -2, -2], [-np.inf] * 6])
    agreed(reduce.ArgMax(), tensor((2, 6)), [1], inputs=[values], expected=[np.int32([1, 0])], output=I32)
    agreed(reduce.ArgMin(), tensor((2, 6)), [1], inputs=[values], expected=[np.int32([4, 0])], output=I32)


def test_axes_that_are_inputs():
    agreed(reduce.ReduceSum(), tensor((3, 4, 5), I32), tensor((2,), I32), lowers=False)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
def test_a_running_sum_of_wide_rows(reverse, exclusive):
    agreed(reduce.Cumsum(reverse=reverse, exclusive=exclusive), tensor((2, 90, 33)), 1)


def test_a_long_running_sum():
    agreed(reduce.Cumsum(reverse=True, exclusive=True), tensor((2, 5000), I32), 1, lowers=False)


def test_a_long_running_sum_of_floats_does_not_drift():
    values = np.full(100_000, 0.1, np.float32)
    exact = (np.arange(1, values.size + 1) * float(values[0])).astype(np.float32)
    agreed(reduce.Cumsum(), tensor(values.shape), 0, inputs=[values], expected=[exact], lowers=False)


def test_custom_all():
    values = np.array([[True, False], [True, True]])
    agreed(
        reduce.All(keep_dims=True),
        tensor((2, 2), BOOL),
        [1],
        inputs=[values],
        expected=[values.all(1, keepdims=True)],
    )


@pytest.mark.parametrize(
    ("name", "dtype"), [("SUM", F32), ("REDUCE_PROD", I32), ("REDUCE_ALL", BOOL), ("REDUCE_MAX", I32)]
)
def test_an_empty_axis_gives_the_identity(name, dtype):
    agreed(OPERATORS[name](), tensor((2, 0), dtype), [1], lowers=False)


@pytest.mark.parametrize(("body", "start"), [("ADD", 0.5), ("MAXIMUM", -1.0), ("STABLEHLO_MULTIPLY", 1.0)])
def test_stablehlo_windows(rng, body, start):
    windows = {"window_dimensions": (2, 3), "window_strides": (2, 1), "window_dilations": (1, 2)}
    op = reduce_window.StablehloReduceWindow(
        base_dilations=(2, 1), padding=(1, 0, -1, 2), body_subgraph_index=1, **windows
    )
    model, inner = single_op_model(op, tensor((5, 19)), start, infer=False), Builder()
    model.graphs.append(inner.graph(inner.add(OPERATORS[body](), inner.input(()), inner.input(()))))
    data, inputs = write_model(model, b"TFL3"), [random_array(rng, (5, 19))]
    expected = run_litert(data, inputs)
    assert_same(run_reference(read_model(data), inputs), expected, 1e-6)
    assert_same(run_on(BACKEND, data, inputs), expected, 1e-6)


@pytest.mark.parametrize(("function", "start"), [(1, 3), (2, 1), (3, 50), (4, -50), (5, True), (6, False)])
def test_windows(function, start):
    source = tensor((7, 9), BOOL if isinstance(start, bool) else I32)
    agreed(
        reduce_window.ReduceWindow(reduce_function=function),
        source,
        start,
        *np.int64([[2, 2], [2, 1], [1, 3]]),
    )


def test_refusals():
    refused("axis 2 is outside", reduce.Mean(), tensor((2, 3)), [2])
    refused("is empty", reduce.ArgMax(), tensor((2, 0)), [1], output=I32)
    refused("window sizes .* must be positive", MaxPool2D(**UNIT), tensor((1, 2, 2, 1)))
    refused("must have 3 elements, or one", normalization.RmsNorm(), tensor((2, 3)), [1.0, 2.0])
    refused("cannot resize", resize.ResizeBilinear(), tensor((1, 2, 2, 1)), [0, 3])
    refused("must have an axis", softmax.Softmax(), tensor(()))
