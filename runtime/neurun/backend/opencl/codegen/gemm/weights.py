"""A product's constant weights: their order in memory, and which checks they make needless."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from neurun.backend.opencl.codegen.gemm.tensor_cores import SMALLEST_SPLIT
from neurun.backend.opencl.codegen.gemm.tiling import Problem
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View, ceil_div


class Weights(NamedTuple):
    view: View
    finite: bool = False  # So padding may take part as zeros.
    ordinary: bool = False  # Apart from zeros, none is tiny or a whole number: true of most trained layers.


Packings = dict[tuple, Weights]
"""Weights that are already packed, so that the time steps of a sequence share them."""


def pack(weights: View, problem: Problem, width: int, k: int, dtype: np.dtype) -> Weights:
    """As (group, tile, K iteration, column, K within the iteration), padded with zeros: the order of use."""
    across, k_step = ceil_div(problem.columns, width), problem.engine.k
    padded = np.zeros((problem.groups, k, across * width), dtype)
    with np.errstate(over="ignore"):
        padded[:, : problem.k, : problem.columns] = weights.array().reshape(problem.groups, problem.k, -1)
    blocks = padded.reshape(problem.groups, k // k_step, k_step, across, width)
    packed = View.of(Tensor.constant(blocks.transpose(0, 3, 1, 4, 2)))
    finite = bool(np.isfinite(padded).all())
    return Weights(packed, finite, finite and dtype == F32 and _is_ordinary(padded))


def _is_ordinary(values: np.ndarray) -> bool:
    sizes = np.abs(values)
    return not sizes[(sizes < SMALLEST_SPLIT) | (sizes == np.rint(sizes))].any()
