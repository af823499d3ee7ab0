"""Every element of a product answers to its own terms, for each family of data and of weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from neurun import Session
from neurun.backend.cpu.host import host_target, host_targets
from neurun.frontend.circle import write_model
from neurun.ir.tensor import F32, I16, U8
from neurun.ops.base.common import Padding
from neurun.ops.linear.convolution import Conv2D, Conv3D, DepthwiseConv2D
from neurun.ops.linear.matmul import BatchMatMul, FullyConnected
from neurun.ops.linear.transposed_convolution import TransposeConv
from neurun.ops.movement.padding import Pad
from neurun.ops.recurrent.rnn import Rnn
from neurun.ops.reduction.reduce import ReduceSum
from tests.support.models import Builder, constant, single_op_model, tensor
from tests.support.opencl import opencl_backend
from tests.support.own_terms import (
    breach,
    convolution_sums,
    data_families,
    drifting_data,
    drifting_weights,
    matrix_sums,
    transposed_sums,
    truth_of,
    weight_families,
)

WINOGRAD, PAIRED = "winograd input", "paired product"


class Layer(NamedTuple):
    data: tuple[int, ...]
    weights: tuple[int, ...]  # (channels, *taps, depth)
    sums: Callable
    add: Callable  # Takes the builder, the input, the weights and the bias.
    fast: str = ""  # The kernel that cpu should choose for dense weights.
    has_bias: bool = True
    state: int = 0  # How much of the data's depth is given as state.
    fed: bool = False  # Whether the weights are inputs.


def fully_connected(rows, depth, channels, fast=""):
    def add(b, x, weights, bias):
        return b.add(FullyConnected(), x, weights, bias)

    return Layer((rows, depth), (channels, depth), matrix_sums, add, fast)


def batch_matmul(data, channels, fast="", fed=False):
    def add(b, x, weights, bias):
        return b.add(BatchMatMul(adj_y=True), x, weights)

    return Layer(data, (channels, data[-1]), matrix_sums, add, fast, has_bias=False, fed=fed)


def convolution(side, taps, depth, channels, fast="", stride=1, dilation=1, groups=1, fed=False):
    def add(b, x, weights, bias):
        steps = {"dilation_h_factor": dilation, "dilation_w_factor": dilation}
        return b.add(Conv2D(stride_h=stride, stride_w=stride, **steps), x, weights, bias)

    sums = partial(convolution_sums, stride=stride, dilation=dilation)
    return Layer((1, side, side, depth), (channels, *taps, depth // groups), sums, add, fast, fed=fed)


def depthwise(side, taps, depth, multiplier=1, stride=1):
    def add(b, x, weights, bias):
        return b.add(DepthwiseConv2D(stride_h=stride, stride_w=stride), x, weights.swapaxes(0, 3), bias)

    sums = partial(convolution_sums, stride=stride)
    return Layer((1, side, side, depth), (depth * multiplier, *taps, 1), sums, add)


def volumetric(extents, depth, channels):
    def add(b, x, weights, bias):
        return b.add(Conv3D(stride_d=1, stride_h=1, stride_w=1), x, np.moveaxis(weights, 0, -1), bias)

    return Layer((1, *extents, depth), (channels, 3, 3, 3, depth), convolution_sums, add)


def transposed(side, taps, depth, channels, stride, fast=""):
    def add(b, x, weights, bias):
        shape = [1, side * stride, side * stride, channels]
        return b.add(TransposeConv(stride_h=stride, stride_w=stride), shape, weights, x, bias)

    sums = partial(transposed_sums, stride=stride)
    return Layer((1, side, side, depth), (channels, *taps, depth), sums, add, fast)


def recurrent(batch, depth, units, fast=""):
    """The input and the state, side by side, are the data."""

    def add(b, x, weights, bias):
        state = tensor((batch, units), variable=True, name=f"state{len(b.nodes)}")
        return b.add(Rnn(), x, weights[:, :depth], weights[:, depth:], bias, state)

    return Layer((batch, depth + units), (units, depth + units), matrix_sums, add, fast, state=units)


LAYERS = {
    "fully connected": fully_connected(48, 256, 192, PAIRED),
    "fully connected, deep": fully_connected(36, 2048, 192, PAIRED),
    "fully connected, narrow": fully_connected(41, 37, 3),
    "fully connected, one row": fully_connected(1, 301, 10),
    "batch matmul": batch_matmul((2, 30, 192), 192, PAIRED),
    "batch matmul of two inputs": batch_matmul((2, 21, 67), 35, fed=True),
    "recurrent": recurrent(48, 128, 192, PAIRED),
    "1x1": convolution(10, (1, 1), 96, 192, PAIRED),
    "3x3": convolution(20, (3, 3), 32, 32, WINOGRAD),
    "3x3 deep": convolution(12, (3, 3), 128, 64, WINOGRAD),
    "3x3 of an image": convolution(32, (3, 3), 3, 32),
    "3x3 to an image": convolution(17, (3, 3), 7, 3),
    "3x3 of two inputs": convolution(9, (3, 3), 8, 16, fed=True),
    "3x3 strided": convolution(33, (3, 3), 32, 64, WINOGRAD, stride=2),
    "3x3 dilated": convolution(24, (3, 3), 32, 32, WINOGRAD, dilation=2),
    "3x3 grouped": convolution(16, (3, 3), 64, 64, WINOGRAD, groups=2),
    "5x5": convolution(20, (5, 5), 16, 32, WINOGRAD),
    "1x7": convolution(17, (1, 7), 64, 64, WINOGRAD),
    "7x1": convolution(17, (7, 1), 64, 64, WINOGRAD),
    "9x9 to an image": convolution(30, (9, 9), 16, 3, WINOGRAD),
    "11x11 strided, of an image": convolution(67, (11, 11), 3, 48, WINOGRAD, stride=4),
    "7x7 strided, of an image": convolution(49, (7, 7), 3, 64, WINOGRAD, stride=2),
    "3x3x3": volumetric((3, 8, 8), 16, 32),
    "transposed 4x4": transposed(12, (4, 4), 64, 32, 2),
    "transposed 3x3": transposed(16, (3, 3), 32, 32, 1, WINOGRAD),
    "depthwise 3x3": depthwise(14, (3, 3), 24),
    "depthwise 5x5 strided": depthwise(15, (5, 5), 10, multiplier=2, stride=2),
    "depthwise 1x19": depthwise(20, (1, 19), 8),
}
LONG_LAYERS = {
    "fully connected": fully_connected(9, 6000, 17),
    "fully connected, of a prime depth": fully_connected(2, 700_001, 2),
    "batch matmul of two inputs": batch_matmul((2, 5, 10_007), 16, fed=True),
    "fully connected, of many rows": fully_connected(36, 4099, 96),
    "batch matmul of two inputs, not so long": batch_matmul((1, 5, 2000), 16, fed=True),
    "recurrent": recurrent(3, 9000, 16),
    "3x3": convolution(5, (3, 3), 1024, 16),
    "3x3 grouped": convolution(4, (3, 3), 2000, 32, groups=2),
    "41x41 strided": convolution(50, (41, 41), 1, 16, stride=20),
    "depthwise 41x41 strided": depthwise(50, (41, 41), 4, stride=20),
}
TARGETS = {
    **{f"cpu {target.isa}": ("cpu", {"NEURUN_ISA": target.isa}) for target in host_targets()},
    "srcn": ("srcn", {"NCNN_LAYOUT": "NCHW"}),
    "opencl": ("opencl", {}),
    "reference": ("reference", {}),
}


class Trial:
    """One model holds the layer once for each family of weights, so that it is compiled only once."""

    def __init__(self, layer, data_families=data_families, weight_families=weight_families):
        rng, b = np.random.default_rng(0), Builder()
        self.layer = layer
        self.data, self.weights = data_families(rng, layer.data), weight_families(rng, layer.weights)
        x = b.input((*layer.data[:-1], layer.data[-1] - layer.state))
        outputs = [
            layer.add(b, x, b.input(weights.shape) if layer.fed else weights, bias)
            for weights, bias in self.weights.values()
        ]
        self.file = write_model(b.model(*outputs))
        self.truths = {
            name: [truth_of(layer.sums, data, w, bias * layer.has_bias) for w, bias in self.weights.values()]
            for name, data in self.data.items()
        }

    def run(self, session, data):
        given, state = np.split(data, [data.shape[-1] - self.layer.state], -1)
        session.restore_state(dict.fromkeys(session.save_state(), state))
        return session.run([given, *(weights for weights, _ in self.weights.values() if self.layer.fed)])


@pytest.fixture(scope="module", params=LAYERS)
def trial(request):
    return Trial(LAYERS[request.param])


@pytest.fixture(scope="module", params=LONG_LAYERS)
def long_trial(request):
    return Trial(LONG_LAYERS[request.param], drifting_data, drifting_weights)


@pytest.mark.parametrize("target", TARGETS)
def test_each_element_answers_to_its_own_terms(trial, target):
    check(trial, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_sum_does_not_drift(long_trial, target):
    check(long_trial, target)


def check(trial, target):
    backend, settings = TARGETS[target]
    if backend == "opencl":
        opencl_backend()
    if backend == "srcn" and len(trial.layer.data) != 4:
        pytest.skip("srcn runs only operators on images")
    with Session(trial.file, backend=backend, strict=True, threads=1, settings=settings) as session:
        breaches = [
            f"{name} data, {family} weights: {found}"
            for name, data in trial.data.items()
            for family, actual, truth in zip(
                trial.weights, trial.run(session, data), trial.truths[name], strict=True
            )
            if (found := breach(actual, truth))
        ]
        assert {segment.backend for segment in session.segments} == {backend}
    assert not breaches, "\n".join(breaches)


@pytest.mark.parametrize("target", ["cpu", "opencl", "reference"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((40, 8000, 16), [1]), ((1, 8000, 3), [1]), ((2, 1_000_003), [1]), ((3, 2, 20_000, 16), [0, 2])],
)
def test_a_long_reduction_does_not_drift(shape, axes, target):
    if target == "opencl":
        opencl_backend()
    model = single_op_model(ReduceSum(), tensor(shape), axes)
    with Session(model, backend=target, strict=True) as session:
        for data in drifting_data(np.random.default_rng(0), shape).values():
            assert not breach(*session.run([data]), truth_of(lambda x, _: x.sum(tuple(axes)), data, 1))


@pytest.mark.parametrize("backend", ["cpu", "srcn", "reference"])
def test_zeros_that_the_model_pads_with_are_terms(backend):
    b, weights = Builder(), np.ones((2, 3, 3, 2), F32)
    weights[0, 0, 0, 0] = np.inf
    x = b.add(Pad(), b.input((1, 4, 4, 2)), [[0, 0], [1, 1], [1, 1], [0, 0]])
    model = b.model(b.add(Conv2D(padding=Padding.VALID, stride_h=1, stride_w=1), x, weights))
    data = np.ones((1, 4, 4, 2), F32)
    with Session(model, backend=backend) as session:
        (actual,) = session.run([data])
        assert session.segments[-1].backend == backend
    padded = np.pad(data, [(0, 0), (1, 1), (1, 1), (0, 0)])
    assert not breach(actual, truth_of(lambda x, w: convolution_sums(x, w)[:, 1:-1, 1:-1], padded, weights))


@pytest.mark.parametrize(("rows", "depth"), [(1, 256), (3, 3000), (6, 256)])
@pytest.mark.parametrize(("dtype", "zero_point"), [(U8, 120), (I16, 0)])
def test_the_scale_of_integer_weights_belongs_to_each_term(rows, depth, dtype, zero_point):
    rng, scale = np.random.default_rng(0), F32.type(1e-4)
    stored = rng.integers(0, 250, (24, depth), dtype)
    weights = constant(stored, scale=scale, zero_point=zero_point)
    model = single_op_model(FullyConnected(), tensor((rows, depth)), weights)
    with Session(model, backend="cpu", strict=True) as session:
        for name, data in data_families(rng, (rows, depth)).items():
            truth = truth_of(matrix_sums, data, (stored.astype(F32) - zero_point) * scale)
            assert not breach(*session.run([data]), truth), name


def test_the_thread_count_changes_no_byte(trial):
    with (
        Session(trial.file, backend="cpu", strict=True, threads=1) as alone,
        Session(trial.file, backend="cpu", strict=True, threads=3) as shared,
    ):
        for name, data in trial.data.items():
            one, several = ([each.tobytes() for each in trial.run(s, data)] for s in (alone, shared))
            assert one == several, name


def test_dense_weights_take_the_fast_algorithm(trial):
    with Session(trial.file, backend="cpu", strict=True, threads=1) as session:
        (segment,) = session.segments
        target = host_target(session.settings.get("NEURUN_ISA"))
    if not trial.layer.fast or (
        trial.layer.fast == PAIRED and not (target.has_masks and target.core.spare_adders)
    ):
        pytest.skip("no fast algorithm is expected of this layer on this processor")
    for operator in (0, 1):
        assert trial.layer.fast in [each.name for each in segment.kernels if operator in each.operators]
