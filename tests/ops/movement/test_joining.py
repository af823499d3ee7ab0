import numpy as np
import pytest

from neurun.ir.tensor import BOOL, F32, I8, I16, I32, I64, U8
from neurun.ops.base.common import Activation
from neurun.ops.movement import joining as ops
from tests.support.agreement import agreed, refused
from tests.support.models import tensor


@pytest.mark.parametrize("dtype", [F32, I8, I16, I32, I64, BOOL])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenation_with_an_empty_part(dtype, axis):
    shapes = np.full((4, 3), 2)
    shapes[:, axis] = 3, 0, 1, 17
    agreed(ops.Concatenation(axis=axis), *(tensor(shape.tolist(), dtype) for shape in shapes))


def test_concatenation_of_scalars():
    agreed(ops.Concatenation(), tensor((), I32), 5, inputs=[np.int32(7)], expected=[np.int32([7, 5])])


def test_concatenation_rescales_uint8():
    parts = [
        tensor((1, 256), U8, scale, zero) for scale, zero in ((0.1, 3), (0.37, 128), (0.25, 100), (0.125, 7))
    ]
    inputs = [np.arange(256, dtype=U8)[None]] * 4
    agreed(ops.Concatenation(), *parts, output=tensor((), U8, 0.25, 100), inputs=inputs)


def test_concatenation_applies_its_activation():
    op = ops.Concatenation(fused_activation_function=Activation.RELU6)
    agreed(op, tensor((2,)), [7.0], inputs=[np.float32([-1, 2])], expected=[np.float32([0, 2, 6])])
    agreed(op, tensor((3,), I8, 0.5, -3), inputs=[np.int8([-9, 2, 90])], expected=[np.int8([-3, 2, 9])])


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_pack_unpack_and_split(axis):
    agreed(ops.Pack(values_count=3, axis=axis), *(tensor((2, 5)) for _ in range(3)))
    agreed(ops.Unpack(num=3, axis=axis), tensor((3, 3, 3), I8), outputs=3)
    agreed(ops.Split(num_splits=2), axis, tensor((2, 4, 6)), outputs=2)
    agreed(ops.SplitV(num_splits=4), tensor((5, 5, 5), I32), [1, -1, 0, 2], axis, outputs=4)


def test_pack_and_unpack_scalars():
    agreed(ops.Pack(values_count=2), tensor((), I32), 4)
    agreed(ops.Unpack(num=2), tensor((2,)), outputs=2)


def test_random_axes_and_lengths_follow_the_shapes_in_the_file():
    halves = [tensor((4, 3)), tensor((4, 3))]
    outputs = agreed(ops.Split(num_splits=2), tensor((), I32), tensor((4, 6)), outputs=halves, lowers=False)
    assert outputs[0].shape == (4, 3)
    operands, parts = [tensor((4, 6)), tensor((2,), I32), tensor((), I32)], [tensor((4, 2)), tensor((4, 4))]
    assert agreed(ops.SplitV(num_splits=2), *operands, outputs=parts, lowers=False)[1].shape == (4, 4)


def test_refusals():
    refused("differ only along axis 0", ops.Concatenation(), tensor((2, 3)), tensor((2, 4)))
    refused("one shape", ops.Pack(), tensor((2,)), tensor((3,)))
    refused("2 parts", ops.Unpack(), tensor((3,)), outputs=2)
    refused("equal parts", ops.Split(), 0, tensor((3,)), outputs=2)
    refused("does not divide", ops.SplitV(), tensor((3,)), [-1, -1], 0, outputs=2)
