"""A product's constant weights: their order in memory, and which checks they make needless."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from neurun.backend.opencl.codegen.gemm.tensor_cores import SMALLEST_SPLIT
from neurun.backend.opencl.codegen.gemm.tiling import Problem
from neurun.backend.opencl.codegen.kernel import Steps, pointer_of
from neurun.ir.tensor import F32, Shape, Tensor
from neurun.ir.view import View, ceil_div, dense_strides


class Weights(NamedTuple):
    view: View
    finite: bool = False  # So padding may take part as zeros.
    ordinary: bool = False  # Apart from zeros, none is tiny or a whole number: true of most trained layers.


class Packings:
    """Weights that are already packed, so that the time steps of a sequence share them."""

    def __init__(self) -> None:
        self._packed: dict[tuple, Weights] = {}

    def packed(self, weights: View, problem: Problem, width: int, k: int, dtype: np.dtype) -> Weights:
        if (key := (weights, problem, width, k, dtype)) not in self._packed:
            self._packed[key] = _pack(*key)
        return self._packed[key]


class SlicePackings(Packings):
    """Given the weights of a first slice, it packs those of all, and adds their place to `steps`."""

    def __init__(self, counts: Shape, steps: Steps, shared: Packings) -> None:
        self._counts, self._steps, self._shared = counts, steps, shared

    def packed(self, weights: View, problem: Problem, width: int, k: int, dtype: np.dtype) -> Weights:
        moves = zip(self._counts, self._steps[pointer_of(weights)], strict=True)
        axes = [(count if step else 1, step // weights.dtype.itemsize) for count, step in moves]
        counts = tuple(count for count, _ in axes)
        problem = problem._replace(groups=problem.groups * math.prod(counts))
        found = self._shared.packed(weights.with_axes([*axes, *weights.axes]), problem, width, k, dtype)
        size = found.view.tensor.nbytes // math.prod(counts)
        self._steps[pointer_of(found.view)] = tuple(size * each for each in dense_strides(counts))
        return found


def _pack(weights: View, problem: Problem, width: int, k: int, dtype: np.dtype) -> Weights:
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
