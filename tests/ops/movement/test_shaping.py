import numpy as np
import pytest

from neurun.ir.tensor import BOOL, C64, F16, F32, I8, I16, I32, I64, STRING, U8, U32
from neurun.ops.movement import shaping as ops
from tests.support.agreement import agreed, refused
from tests.support.models import tensor


@pytest.mark.parametrize("dtype", [F32, F16, I8, U8, I16, I32, I64, BOOL, C64, STRING])
def test_reshape_keeps_any_type(dtype):
    agreed(ops.Reshape(), tensor((2, 3, 4), dtype), [4, -1], lowers=dtype not in (C64, STRING))


def test_reshape_takes_its_shape_from_the_options_of_old_converters():
    agreed(ops.Reshape(new_shape=(-1, 2)), tensor((2, 3)))
    agreed(ops.Reshape(new_shape=(6,)), tensor((2, 3)), np.int32([[3], [2]]))
    assert agreed(ops.Reshape(new_shape=(0,)), tensor((1,)))[0].shape == ()


@pytest.mark.parametrize(("shape", "requested"), [((0, 4), [-1, 2]), ((0, 6), [0, -1, 2]), ((3, 0), [0, 5])])
def test_reshape_of_an_empty_tensor(shape, requested):
    agreed(ops.Reshape(), tensor(shape), requested, lowers=False)


@pytest.mark.parametrize("requested", [[4], [-1, -1], [-2, -3], [-1, 4], [0, -1]])
def test_reshape_refuses_a_shape_of_another_size(requested):
    refused("cannot take the shape", ops.Reshape(), tensor((2, 3)), requested)


def test_squeeze_and_expand_dims():
    agreed(ops.Squeeze(), tensor((1, 3, 1, 2)))
    agreed(ops.Squeeze(squeeze_dims=(-2, 2)), tensor((1, 3, 1, 2)))
    for axis in (0, 2, -1, -3):
        agreed(ops.ExpandDims(), tensor((3, 2)), axis)
    refused("not all 1", ops.Squeeze(squeeze_dims=(1,)), tensor((1, 3)))


@pytest.mark.parametrize("seed", range(12))
def test_transpose_reverse_tile_and_broadcast(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 5, seed % 6 + 1).tolist())
    dtype = (F32, I8, I64, BOOL)[seed % 4]
    agreed(
        ops.Transpose(), tensor(shape, dtype), np.int32(rng.permutation(len(shape)) - seed % 2 * len(shape))
    )
    agreed(ops.Reverse(), tensor(shape, dtype), np.arange(seed % len(shape), len(shape), dtype=I32)[:2])
    agreed(ops.Tile(), tensor(shape, dtype), rng.integers(1, 3, len(shape)))
    agreed(ops.BroadcastTo(), tensor(shape, dtype), [2, *(size if size > 1 else 3 for size in shape)])


def test_tile_of_strings_and_by_zero():
    agreed(ops.Tile(), tensor((2, 2), STRING), [2, 1], lowers=False)
    agreed(ops.Tile(), tensor((2, 2)), [0, 3], lowers=False)


def test_custom_broadcast_to():
    values = np.float32([1, 2])
    agreed(ops.CustomBroadcastTo(), tensor((2,)), [3, 2], inputs=[values], expected=[np.stack([values] * 3)])


@pytest.mark.parametrize(
    ("op", "shape", "operand", "result"),
    [
        (ops.Reshape(), (2, 6), (2,), (3, 4)),
        (ops.ExpandDims(), (2, 6), (), (2, 1, 6)),
        (ops.Transpose(), (2, 3, 4), (3,), (3, 4, 2)),
        (ops.Tile(), (2, 3), (2,), (4, 9)),
        (ops.BroadcastTo(), (1, 3), (3,), (2, 5, 3)),
        (ops.Reverse(), (2, 3), (1,), (2, 3)),
    ],
)
def test_random_operands_give_the_shape_in_the_file(op, shape, operand, result):
    (output,) = agreed(op, tensor(shape), tensor(operand, I32), output=tensor(result), lowers=False)
    assert output.shape == result


def test_bitcast():
    agreed(ops.Bitcast(), tensor((3, 2)), output=U32)
    agreed(ops.Bitcast(), tensor((3,), I32), output=U8, lowers=False)
    agreed(ops.Bitcast(), tensor((3, 2), I16), output=I32, lowers=False)
    refused("last axis", ops.Bitcast(), tensor((3,), I16), output=I32)


def test_shape_rank_and_broadcast_args():
    agreed(ops.ShapeOf(out_type=4), tensor((3, 0, 2)), output=I64, lowers=False)
    agreed(ops.ShapeOf(out_type=2), tensor(()), output=I32, lowers=False)
    agreed(ops.Rank(), tensor((3, 2)), output=I32, lowers=False)
    shapes = [np.int32([3, 1, 2]), np.int32([5, 1])]
    agreed(ops.BroadcastArgs(), tensor((3,), I32), tensor((2,), I32), inputs=shapes, lowers=False)


def test_refusals():
    refused("not an order", ops.Transpose(), tensor((2, 3)), [0, 0])
    refused("one type", ops.Transpose(), tensor((2, 3)), [1, 0], output=I32)
    refused("broadcast", ops.BroadcastTo(), tensor((2, 3)), [1, 3])
    refused("negative", ops.Tile(), tensor((2,)), [-1])
    refused("repeat", ops.Reverse(), tensor((2, 3)), [1, -1])
    refused("must hold integers", ops.Reverse(), tensor((2, 3)), tensor((1,)))
