"""The weights and the output ranges that the quantiser knows. Each operator's `scale_rule` says the rest."""

from __future__ import annotations

from typing import NamedTuple

from neurun.ir.tensor import I8, I16, U8


class Weighted(NamedTuple):
    """Positions among an operator's inputs, and the weights' axis of output channels."""

    source: int = 0
    weights: int = 1
    bias: int = 2
    axis: int = 0


WEIGHTS_ONLY = {"CONV_2D": Weighted(), "DEPTHWISE_CONV_2D": Weighted(axis=3), "FULLY_CONNECTED": Weighted()}
WEIGHTED = WEIGHTS_ONLY | {"TRANSPOSE_CONV": Weighted(source=2, bias=3)}

FIXED = {
    "LOGISTIC": {U8: (1 / 256, 0), I8: (1 / 256, -128), I16: (1 / 32768, 0)},
    "TANH": {U8: (1 / 128, 128), I8: (1 / 128, 0), I16: (1 / 32768, 0)},
    "L2_NORMALIZATION": {U8: (1 / 128, 128), I8: (1 / 128, 0), I16: (1 / 32768, 0)},
    "SOFTMAX": {U8: (1 / 255, 0), I8: (1 / 256, -128), I16: (1 / 32767, 0)},
}
"""The scale and zero point of an output whose range is known."""
