import numpy as np
import pytest

from neurun.ir.tensor import F32, I8, I32, I64, U8
from neurun.ops.movement import padding as ops
from tests.support.agreement import agreed, refused
from tests.support.models import constant, tensor


@pytest.mark.parametrize("seed", range(15))
def test_random_margins(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 6, seed % 5 + 1)
    dtype = (F32, I32, I64)[seed % 3]
    margins = rng.integers(0, 3, (len(shape), 2), (I32, I64)[seed % 2])
    agreed(ops.Pad(), tensor(shape.tolist(), dtype), margins)
    agreed(ops.PadV2(), tensor(shape.tolist(), dtype), margins, tensor((1,), dtype))
    for mode in ops.MirrorMode:
        mirrored = rng.integers(0, shape[:, None] + mode, (len(shape), 2), I32)
        agreed(ops.MirrorPad(mode=mode), tensor(shape.tolist(), dtype), mirrored)


@pytest.mark.parametrize("dtype", [I8, U8])
def test_a_quantised_border_is_the_zero_point(dtype):
    assert agreed(ops.Pad(), tensor((2, 3), dtype, 0.5, 9), [[1, 0], [2, 1]])[0][0, 0] == 9
    agreed(ops.PadV2(), tensor((2, 3), dtype, 0.5, 9), [[1, 0], [2, 1]], constant([4], dtype, 0.5, 9))


def test_padding_an_empty_tensor():
    agreed(ops.Pad(), tensor((0, 2)), [[1, 1], [0, 1]], expected=[np.zeros((2, 3), F32)])


def test_random_margins_give_the_shape_in_the_file():
    (output,) = agreed(ops.Pad(), tensor((2, 3)), tensor((2, 2), I32), output=tensor((5, 3)), lowers=False)
    assert output.shape == (5, 3)


def test_refusals():
    refused("negative", ops.Pad(), tensor((3,)), [[-1, 0]])
    refused("4 elements", ops.Pad(), tensor((3, 3)), [[1, 0]])
    refused("too small", ops.MirrorPad(), tensor((3,)), [[3, 0]])
