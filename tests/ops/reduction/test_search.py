import numpy as np
import pytest

from neurun.ir.tensor import BOOL, F32, F64, I8, I16, I32, I64, U8
from neurun.ops.reduction import search as ops
from tests.support.agreement import agreed, refused
from tests.support.models import tensor


@pytest.mark.parametrize("dtype", [BOOL, F32, I8])
def test_where(dtype):
    agreed(ops.Where(), tensor((3, 4, 2), dtype), output=I64, lowers=False)
    agreed(ops.Where(), tensor((3,), dtype), output=I64, inputs=[np.zeros(3, dtype)], lowers=False)


@pytest.mark.parametrize(("dtype", "index", "code"), [(I8, I32, 2), (I64, I64, 4), (F32, I32, 2)])
def test_unique(dtype, index, code):
    agreed(ops.Unique(idx_out_type=code), tensor((90,), dtype), outputs=[None, index], lowers=False)


@pytest.mark.parametrize("dtype", [F32, I8, U8, I32])
@pytest.mark.parametrize(
    ("shape", "count"), [((3, 300), 40), ((2, 900), 20), ((2, 3, 333), 7), ((5,), 5), ((2, 4), 0)]
)
def test_top_k_prefers_the_earlier_of_equals(shape, count, dtype):
    agreed(
        ops.TopKV2(), tensor(shape, dtype), count, outputs=[None, I32], lowers=0 < count <= ops.MOST_ROUNDS
    )


def test_top_k_ranks_nan_last():
    expected = [np.float32([2, 1, np.nan, -np.inf]), np.int32([3, 1, 0, 2])]
    inputs = [np.float32([np.nan, 1, -np.inf, 2])]
    agreed(ops.TopKV2(), tensor((4,)), 4, outputs=[None, I32], inputs=inputs, expected=expected)


def test_top_k_with_narrow_indices():
    agreed(ops.TopKV2(), tensor((2, 9)), np.int16(3), outputs=[None, I16], lowers=False)


@pytest.mark.parametrize("dtype", [F32, F64, I32, I64])
def test_bucketize(dtype):
    inputs = [np.array([[-5, 0, 1], [10, 11, 200]], dtype)]
    agreed(ops.Bucketize(boundaries=(0, 0.5, 10, 10, 100)), tensor((2, 3), dtype), output=I32, inputs=inputs)


def test_refusals():
    refused("no top 4", ops.TopKV2(), tensor((3,)), 4, outputs=[None, I32])
    refused("sorted", ops.Bucketize(boundaries=(2, 1)), tensor((3,)), output=I32)
