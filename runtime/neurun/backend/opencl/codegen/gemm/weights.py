"""A product's constant weights: their order in memory, and which checks they make needless."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from neurun.backend.opencl.codegen.gemm.engines import SMALLEST_SPLIT
from neurun.backend.opencl.codegen.gemm.tiling import Problem
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View, ceil_div


class Weights(NamedTuple):
    view: View
    finite: bool = False  # So padding may take part as zeros.
    ordinary: bool = False  # Apart from zeros, none is tiny or a whole number: true of most trained layers.


Packings = dict[tuple, Weights]
"""Weights that are already packed, so that the steps of a sequence share them."""


def pack(weights: View, problem: Problem, width: int, depth: int, dtype: np.dtype) -> Weights:
    """As (group, tile, step, column, depth in the step), padded with zeros: the order of use."""
    across, step = ceil_div(problem.columns, width), problem.engine.depth
    padded = np.zeros((problem.groups, depth, across * width), dtype)
    with np.errstate(over="ignore"):
        padded[:, : problem.depth, : problem.columns] = weights.array().reshape(
            problem.groups, problem.depth, -1
        )
    blocks = padded.reshape(problem.groups, depth // step, step, across, width)
    packed = View.of(Tensor.constant(blocks.transpose(0, 3, 1, 4, 2)))
    finite = bool(np.isfinite(padded).all())
    return Weights(packed, finite, finite and dtype == F32 and _is_ordinary(padded))


def _is_ordinary(values: np.ndarray) -> bool:
    sizes = np.abs(values)
    return not sizes[(sizes < SMALLEST_SPLIT) | (sizes == np.rint(sizes))].any()
