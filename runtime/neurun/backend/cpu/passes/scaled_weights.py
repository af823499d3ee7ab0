"""The weights of a scaled GEMM: balanced, given random signs, and then rounded or paired."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from neurun.backend.cpu.passes.conditioning import (
    Conditioning,
    balance,
    has_whole_column,
)
from neurun.backend.cpu.passes.pairing import pair_in_place
from neurun.backend.cpu.primitives import ROUNDED_LENGTH, TOLERANCE, Gemm
from neurun.ir.tensor import F32, I16, Shape, Tensor
from neurun.plan.packer import Derived, remembered

ERROR_SPREAD = 3.0  # The largest rounding error met in pairs, over K, for operands of size 1.
PAIRED_WEIGHT_LIMIT = 8000  # What a rounded row leaves of int16, if it is paired.


class Scaling(NamedTuple):
    """All that a scaled GEMM needs to know of its weights, except their values."""

    k_scales: np.ndarray
    column_scales: np.ndarray
    column_terms: np.ndarray | None  # If it is paired.
    guard: Conditioning | None


def least_terms(k: int) -> float:
    """What a row of unit energy needs, for pairs to round it within the tolerance."""
    return ERROR_SPREAD * math.sqrt(k) / TOLERANCE


def scaled_weights(gemm: Gemm, reduced: bool, paired: bool) -> tuple[Scaling, Tensor] | None:
    """None if they must be summed plainly. They are worked out only if no other plan has done so."""
    shape = (*gemm.distinct_weights.shape[: len(gemm.shape) - 2], 1, gemm.shape[-1], math.prod(gemm.k_shape))
    recipe = gemm.recipe("scaled", reduced, paired, gemm.transformed)
    found: Callable[[], Any] = cache(partial(_scaled, gemm, shape, reduced, paired))
    if (scaling := remembered(recipe, lambda: found() and found()[0])) is None:
        return None
    scaling = scaling._replace(  # The axes of extent 1 follow the activations' rank.
        k_scales=scaling.k_scales.reshape(*shape[:-2], -1),
        column_scales=scaling.column_scales.reshape(shape[:-1]),
        column_terms=scaling.column_terms.reshape(shape[:-1]) if paired else None,
    )
    return scaling, Derived(shape, I16 if reduced else F32, recipe, lambda: [found()[1]])


@lru_cache(64)
def _random_signs(count: int) -> np.ndarray:
    """Not from `numpy.random`, which is slow to import."""
    bits = np.unpackbits(np.frombuffer(random.Random(0).randbytes(count // 8 + 1), np.uint8), count=count)
    return np.array([-1, 1], F32)[bits]


def _scaled(gemm: Gemm, shape: Shape, reduced: bool, paired: bool) -> tuple[Scaling, np.ndarray] | None:
    view, k, own = gemm.distinct_weights, shape[-1], None
    if gemm.transformed and isinstance(view.tensor, Derived) and view.size == view.tensor.size:
        own = view.tensor.computed()  # The largest array of a compile, so it is scaled where it lies.
    matrix = view.array(own).reshape(*shape[:-1], 1, -1)
    signs = _random_signs(k)
    if (balanced := balance(matrix, signs, overwrite=own is not None)) is None:
        return None
    guard = None if reduced or gemm.transformed else Conditioning.of(balanced)
    if guard and (has_whole_column(matrix) or not guard.suits(k, least_terms(k))):
        return None
    weights, column_scales, terms = balanced.weights[..., 0, :], balanced.column_scales, None
    if reduced:
        units = np.maximum(np.linalg.norm(weights, axis=-1), 1e-15) / ROUNDED_LENGTH
        units = np.maximum(units, np.abs(weights).max(-1) / PAIRED_WEIGHT_LIMIT) if paired else units
        weights, column_scales = np.rint(weights / units[..., None]).astype(I16), column_scales * units
    if paired:
        terms = pair_in_place(gemm, weights)
    return Scaling(balanced.depth_scales * signs, column_scales, terms, guard), weights
