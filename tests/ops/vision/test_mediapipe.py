import itertools

import numpy as np
import pytest

from neurun.frontend.circle.options import read_custom
from neurun.ir.tensor import F32
from neurun.ops.base.common import Padding
from neurun.ops.base.operator import OperandError
from neurun.ops.vision import mediapipe
from tests.support.agreement import agreed
from tests.support.litert import run_litert
from tests.support.models import random_array, random_inputs, single_op_model, tensor


def window(size, stride, padding=Padding.SAME):
    return {
        "filter_height": size,
        "filter_width": size,
        "stride_h": stride,
        "stride_w": stride,
        "padding": padding,
    }


@pytest.mark.parametrize(("taps", "padding"), [(2, Padding.SAME), (3, Padding.SAME), (4, Padding.VALID)])
def test_transposed_convolution(taps, padding):
    rng = np.random.default_rng(0)
    op = mediapipe.Convolution2DTransposeBias(padding=padding, stride_h=2, stride_w=2)
    operands = tensor((1, 5, 6, 3)), random_array(rng, (17, taps, taps, 3)), random_array(rng, 17)
    model = single_op_model(op, *operands)
    inputs = random_inputs(model, rng)
    agreed(op, *operands, inputs=inputs, expected=run_litert(model, inputs, "default"), tolerance=1e-5)


def test_the_stored_shape_may_ask_for_mediapipes_own_cropping():
    op = mediapipe.Convolution2DTransposeBias(stride_h=2, stride_w=2)
    operands = tensor((1, 5, 6, 1)), np.ones((1, 3, 3, 1), F32), [0.0]
    assert single_op_model(op, *operands, output=tensor((1, 9, 12, 1))).graphs[0].outputs[0].shape == (
        1,
        9,
        12,
        1,
    )


@pytest.mark.parametrize(("size", "stride", "before"), [(2, 2, 0), (3, 2, 1), (3, 1, 1)])
def test_pooling_gives_the_first_greatest_tap(size, stride, before):
    values = np.random.default_rng(0).integers(-4, 0, (2, 5, 7, 3)).astype(F32)
    padded = np.pad(values, [(0, 0), (before, 1), (before, 1), (0, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
    taps = windows.reshape(*windows.shape[:4], -1)
    expected = [taps.max(-1), F32.type(taps.argmax(-1) + 0.1)]
    op = mediapipe.MaxPoolingWithArgmax2D(**window(size, stride))
    agreed(op, tensor(values.shape), inputs=[values], expected=expected, outputs=2)


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2)])
def test_unpooling(size, stride):
    rng = np.random.default_rng(0)
    values, taps = random_array(rng, (1, 3, 4, 17)), rng.integers(0, size * size, (1, 3, 4, 17))
    expected = np.zeros((1, 3 * size, 4 * size, 17), F32)
    for y, x, channel in itertools.product(range(3), range(4), range(17)):
        row, column = divmod(taps[0, y, x, channel], size)
        expected[0, y * stride + row, x * stride + column, channel] = values[0, y, x, channel]
    op, inputs = mediapipe.MaxUnpooling2D(**window(size, stride)), [values, F32.type(taps + 0.1)]
    agreed(op, tensor(values.shape), tensor(values.shape), inputs=inputs, expected=[expected])


def test_options_are_a_c_struct():
    op = read_custom(mediapipe.MaxUnpooling2D, np.int32([2, 3, 4, 5, 6, 0, 0, 0, 0, 0]).tobytes())
    assert (op.padding, op.strides, op.filter_height, op.filter_width) == (Padding.VALID, (4, 3), 6, 5)
    for damaged in b"\1\0", bytes(40):
        with pytest.raises(OperandError, match="damaged"):
            read_custom(mediapipe.MaxUnpooling2D, damaged)
