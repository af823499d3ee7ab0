"""Weights are transformed and packed a piece at a time, and the size of the pieces does not show."""

import numpy as np
import pytest

from neurun import Session
from neurun.backend.cpu.codegen.gemm import packing
from tests.support.models import run_reference
from tests.support.networks import SAME, Net, normal


@pytest.mark.parametrize("shape", [(1, 1, 5), (1, 70, 9), (7, 3, 2), (3, 50, 40)])
def test_pieces_cover_the_columns_in_order_and_keep_panels_whole(monkeypatch, shape):
    monkeypatch.setattr(packing, "PIECE_BYTES", 200)
    weights = np.arange(np.prod(shape)).reshape(shape)
    cuts = list(packing.pieces(weights, panel=4))
    assert np.concatenate([weights[at].ravel() for at in cuts]).tolist() == list(range(weights.size))
    assert all(columns.start % 4 == 0 for _, columns in cuts)


def test_small_pieces_give_the_right_sums(monkeypatch):
    monkeypatch.setattr(packing, "PIECE_BYTES", 1000)
    net = Net()
    value = net("CONV_2D", net.input((1, 28, 28, 64)), normal(200, 3, 3, 64), normal(200), **SAME)
    model = net.model(net("CONV_2D", value, normal(150, 1, 1, 200), normal(150), **SAME))
    inputs = [normal(1, 28, 28, 64)]
    (expected,), (found,) = run_reference(model, inputs), Session(model).run(inputs)
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())
