import numpy as np
import pytest

from neurun.ir.tensor import BOOL, F32, I8, I32, I64
from neurun.ops.movement import scatter as ops
from tests.support.agreement import agreed, refused
from tests.support.models import tensor


@pytest.mark.parametrize("dtype", [F32, I8, I64, BOOL])
@pytest.mark.parametrize(("indices", "updates"), [((9, 1), (9, 3)), ((2, 5, 2), (2, 5))])
def test_scatter_nd_adds_what_collides(indices, updates, dtype):
    agreed(ops.ScatterNd(), tensor(indices, I32), tensor(updates, dtype), [4, 3])


@pytest.mark.parametrize(
    ("indices", "shape", "values"),
    [((), [5], ()), ((3,), [5], (3,)), ((4, 3), [2, 3, 4], ()), ((4, 2), [3, 3], (4,))],
)
def test_sparse_to_dense(indices, shape, values):
    agreed(ops.SparseToDense(), tensor(indices, I32), shape, tensor(values), tensor(()))


@pytest.mark.parametrize("dtype", [F32, I32])
def test_segment_sum(dtype):
    agreed(ops.SegmentSum(), tensor((5, 2), dtype), [0, 0, 1, 2, 2])
    (sums,) = agreed(
        ops.SegmentSum(), tensor((5, 2), dtype), tensor((5,), I32), output=tensor((3, 2), dtype), lowers=False
    )
    assert sums.shape == (3, 2)


@pytest.mark.parametrize("dtype", [F32, I32])
@pytest.mark.parametrize("kind", ops.UnsortedSegment.__subclasses__())
def test_unsorted_segments_with_dropped_rows_and_empty_segments(kind, dtype):
    agreed(kind(), tensor((5, 3), dtype), [2, -1, 0, 2, 2], 4)
    agreed(kind(), tensor((2, 2, 3), dtype), tensor((2, 2), I32), 3)


def test_refusals():
    values = [np.zeros(2, F32)]
    refused("index 4 is outside", ops.ScatterNd(), [[0], [4]], tensor((2,)), [4], inputs=values)
    refused("does not fit", ops.ScatterNd(), [[0], [1]], tensor((3,)), [4])
    refused("index -1 is outside", ops.SparseToDense(), [0, -1], [4], tensor((2,)), 0.0, inputs=values)
    refused("must rise", ops.SegmentSum(), tensor((2,)), [1, 0])
    refused("index 2 is outside", ops.UnsortedSegmentSum(), tensor((2,)), [0, 2], 2, inputs=values)
