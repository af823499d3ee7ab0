import pytest

from neurun.ir.tensor import C64
from neurun.ops.features import spectral as ops
from tests.support.agreement import agreed, refused
from tests.support.models import tensor


@pytest.mark.parametrize("lengths", [[4, 8], [2, 4], [8, 16], [1, 8]])
def test_rfft2d_crops_and_pads(lengths):
    agreed(ops.Rfft2d(), tensor((2, 4, 7)), lengths, output=C64, lowers=False, tolerance=1e-6)


def test_refusals():
    refused("positive", ops.Rfft2d(), tensor((4, 4)), [0, 4], output=C64)
