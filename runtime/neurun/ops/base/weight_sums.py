"""The sum of each channel's constant integer weights, which a source's zero point multiplies."""

from __future__ import annotations

import math

import numpy as np

from neurun.ir.tensor import I32, I64
from neurun.ir.view import View
from neurun.plan.packer import fingerprint, remembered


def weight_sums(weights: View, summed: int, scales: View | None = None) -> np.ndarray:
    """Over so many last axes. With `scales` of (blocks, channels), those are the blocks and their elements.

    A lowering and its kernel both ask, for each signature and shape, and the weights are read once.
    """
    kept = weights.shape[: len(weights.shape) - summed]

    def find() -> np.ndarray:
        fits = weights.shape[-1] << 8 * weights.dtype.itemsize < 2**31  # Narrow sums take half the time.
        # `sum` is slow along a short axis.
        sums = np.einsum("...k->...", weights.array(), dtype=I32 if fits else I64).astype(I64)
        sums = sums.reshape(*kept, -1)
        return (sums * scales.array().T if scales else sums).sum(-1)

    return remembered(fingerprint(weights, math.prod(kept), scales, "sums"), find).reshape(kept)
