import numpy as np
import pytest

from neurun.ir.tensor import BOOL, F32, I8, I32, I64, STRING
from neurun.ops.movement import patterns as ops
from tests.support.agreement import agreed, refused
from tests.support.models import random_array, tensor


@pytest.mark.parametrize("dtype", [F32, I8, I64, BOOL])
def test_fill(dtype):
    agreed(ops.Fill(), np.int64([2, 3]), tensor((), dtype))


@pytest.mark.parametrize("dtype", [F32, I32, I64])
def test_zeros_like(dtype):
    agreed(ops.ZerosLike(), tensor((2, 3), dtype))


def test_fill_with_a_string():
    agreed(ops.Fill(), [2, 3], np.array(b"ab", STRING), lowers=False)


@pytest.mark.parametrize(
    "operands", [(0, 10, 3), (10, -3, -4), (2, 2, 1), (0.0, 7.0, 0.1), (1.0, -1.0, -0.3)]
)
def test_range(operands):
    agreed(ops.Range(), *operands, lowers=False)


@pytest.mark.parametrize("constants", [{}, {0: 20}, {1: -5}, {2: -2}, {0: 9, 1: 2}])
def test_random_range_operands_are_valid(constants):
    operands = [constants.get(position, tensor((), I32)) for position in range(3)]
    assert agreed(ops.Range(), *operands, lowers=False)[0].size > 1


@pytest.mark.parametrize("axis", [-1, 0, 1])
@pytest.mark.parametrize(("index", "dtype"), [(I32, F32), (I64, I8), (I32, BOOL)])
def test_one_hot_leaves_indices_outside_its_depth_off(axis, index, dtype):
    on, off = np.array(3, dtype), np.array(0, dtype)
    inputs = [np.array([[0, 3, -1], [4, 1, 1]], index)]
    agreed(ops.OneHot(axis=axis), tensor((2, 3), index), 4, on, off, inputs=inputs)


@pytest.mark.parametrize("shape", [(3, 3), (2, 2, 5), (2, 5, 2)])
def test_diagonals(shape):
    agreed(ops.MatrixDiag(), tensor(shape))
    agreed(ops.MatrixSetDiag(), tensor(shape, I32), tensor((*shape[:-2], min(shape[-2:])), I32))


@pytest.mark.parametrize(("below", "above"), [(0, 0), (1, -1), (-1, 2), (2, 1)])
def test_matrix_band_part(below, above):
    source = random_array(np.random.default_rng(0), (2, 4, 5))
    band = np.tril(np.triu(source, -below if below >= 0 else -9), above if above >= 0 else 9)
    operands = tensor(source.shape), tensor((), I64), np.int64(above)
    agreed(ops.MatrixBandPart(), *operands, inputs=[source, np.int64(below)], expected=[band])


def test_refusals():
    refused("do not lead", ops.Range(), 0, 5, 0)
    refused("never end", ops.Range(), 0.0, np.inf, 1.0)
    refused("negative", ops.Fill(), [2, -1], 1.0)
    refused("not the diagonal", ops.MatrixSetDiag(), tensor((2, 3)), tensor((3,)))
