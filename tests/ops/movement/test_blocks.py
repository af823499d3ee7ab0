import pytest

from neurun.ir.tensor import F32, I8, I32
from neurun.ops.movement import blocks as ops
from tests.support.agreement import agreed, refused
from tests.support.models import tensor


@pytest.mark.parametrize("block", [1, 2, 3])
def test_depth_blocks(block):
    agreed(ops.SpaceToDepth(block_size=block), tensor((2, 6, 12, 5)))
    agreed(ops.DepthToSpace(block_size=block), tensor((2, 3, 2, 36), I8))


@pytest.mark.parametrize(("dtype", "scale"), [(F32, None), (I8, 0.5)])
@pytest.mark.parametrize(
    ("shape", "block", "margins"),
    [
        ((2, 4, 6, 3), [2, 3], [[0, 0], [0, 0]]),
        ((2, 5, 3, 2), [3, 2], [[1, 0], [1, 2]]),
        ((1, 7, 4), [4], [[2, 3]]),
    ],
)
def test_batch_blocks(shape, block, margins, dtype, scale):
    (batch,) = agreed(ops.SpaceToBatchND(), tensor(shape, dtype, scale, -7), block, margins)
    assert (
        agreed(ops.BatchToSpaceND(), tensor(batch.shape, dtype, scale, -7), block, margins)[0].shape == shape
    )


def test_random_margins_complete_the_blocks():
    agreed(ops.SpaceToBatchND(), tensor((1, 5, 4, 1)), [2, 3], tensor((2, 2), I32), lowers=False)


def test_refusals():
    refused("positive", ops.SpaceToDepth(), tensor((1, 2, 2, 1)))
    refused("do not divide", ops.SpaceToDepth(block_size=2), tensor((1, 3, 2, 1)))
    refused("do not make blocks", ops.DepthToSpace(block_size=2), tensor((1, 2, 2, 6)))
    refused("do not divide", ops.SpaceToBatchND(), tensor((1, 3, 1)), [2], [[0, 0]])
    refused("larger than the image", ops.BatchToSpaceND(), tensor((2, 1, 1)), [2], [[2, 1]])
