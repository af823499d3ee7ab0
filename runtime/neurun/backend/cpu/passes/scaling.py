"""Faster forms of a float GEMM, which first scale its rows, columns and K to like size.

Paired: it is accurate only while the terms of `pairing` stay small, so K also gets random signs; and a row
that a few elements carry takes the plain sum (see `conditioning`).

Rounded, only if reduced precision is allowed: both sides become int16, which multiplies twice as fast.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.gemm.kernel import problem_of
from neurun.backend.cpu.codegen.gemm.tiles import GemmProblem, choose_tile
from neurun.backend.cpu.passes.conditioning import (
    norms,
    sum_of_squares,
)
from neurun.backend.cpu.passes.implicit_gemm import with_joined_axes
from neurun.backend.cpu.passes.pairing import can_pair, halves, new_rows, with_terms, word_term
from neurun.backend.cpu.passes.scaled_weights import (
    PAIRED_WEIGHT_LIMIT,
    Scaling,
    least_terms,
    scaled_weights,
)
from neurun.backend.cpu.primitives import LEAST_ROUNDED_UNIT, ROUNDED_LENGTH, Gemm, ScaledRows, gate_of
from neurun.backend.cpu.target import Target
from neurun.formulas.floating import total
from neurun.ir.expr import Expr, accumulator, constant, fma, load, maximum, minimum, round_even, select, sqrt
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, Store, store
from neurun.ir.tensor import F32, I16, I32, Tensor
from neurun.ir.view import View, ceil_div

MAX_ROW_SCALE = 2.0**64  # For a row whose squares overflow.
MAX_K = 8192  # Errors grow faster with K than a plain sum's do.
_TINY = float(np.finfo(F32).smallest_normal)


def scale_gemm(gemm: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(gemm, Gemm) or gemm.weights.tensor.data is None or gate_of(gemm) is not None:
        return [gemm]
    if not gemm.source.dtype == gemm.weights.dtype == F32 or gemm.source.strides[-1] != 1:
        return [gemm]
    problem = problem_of(gemm, target).for_packing(target)
    cycles, paired = min((_scaled_cycles(problem, target, each), each) for each in (False, True))
    if not target.overheads.rewrite < cycles < choose_tile(problem, target).cycles:
        return [gemm]
    if (found := scaled_weights(gemm, target.rounds_to_words, paired)) is None:
        return [gemm]
    return (_rounded if target.rounds_to_words else _paired)(gemm, *found, target)


def best_cycles(problem: GemmProblem, target: Target) -> float:
    """For a float GEMM, in whichever form it will take."""
    scaled = (_scaled_cycles(problem, target, paired) for paired in (False, True))
    return min(choose_tile(problem, target).cycles, *scaled)


def _scaled_cycles(problem: GemmProblem, target: Target, paired: bool) -> float:
    rows, group = problem.batch * problem.rows, 1 + target.rounds_to_words
    scaled = problem._replace(k_outer=1, k_extent=problem.k, aliased=False, group=group, paired=paired)
    if problem.k_outer > 1:  # Copying the taps out also joins the image's rows.
        scaled = scaled._replace(batch=1, rows=rows)
    possible = can_pair(problem, target, group) if paired else target.rounds_to_words
    if not possible or problem.k > MAX_K or scaled.rows <= target.transfers.few_rows:
        return math.inf
    vectors = 2 * problem.k_outer * ceil_div(problem.k_extent, 2 * target.lanes)
    copying = rows * (target.overheads.scaled_row + vectors * target.core.scaling_cycles)
    tile = choose_tile(scaled._replace(can_split_k=problem.can_split_k and not paired), target)
    return (tile.cycles + copying) / target.core.scaling_worth


def _balanced_parts(gemm: Gemm, scaling: Scaling, halved: bool) -> list[Expr]:
    source, factors = gemm.source_rows, View.of(Tensor.constant(scaling.k_scales)).split(-1, gemm.k_shape)
    pairs = zip(halves(source), halves(factors), strict=True) if halved else [(source, factors)]
    return [load(part) * load(factor) for part, factor in pairs]


def _halves_stored(gemm: Gemm, copy: View, values: list[Expr]) -> tuple[Store, ...]:
    """A row is copied as the first halves of its K extents, then the second."""
    views = [half.split(-1, (*gemm.k_shape[:-1], gemm.k_shape[-1] // 2)) for half in halves(copy)]
    return tuple(map(Store, views, values))


def _paired(gemm: Gemm, scaling: Scaling, weights: Tensor, target: Target) -> list[Primitive]:
    """Each row's term and scale lie behind its copy. The term is NaN for a row that fails the guard."""
    k, guard = math.prod(gemm.k_shape), scaling.guard
    rows = new_rows(gemm, k + target.lanes, F32)
    copy, term, scale = (rows.along(-1, part) for part in np.s_[:k, k : k + 1, k + 1 : k + 2])
    parts = _balanced_parts(gemm, scaling, halved=True)
    magnitude, energy = norms(parts)
    energy = energy if guard else sum_of_squares(parts)
    size = minimum(sqrt(energy * (1 / k)), MAX_ROW_SCALE)
    first, second = (part * (1 / maximum(size, _TINY)) for part in parts)
    row_term = (first * second).reduce("add")
    if guard:
        trusted = guard.is_enough(guard.sure_magnitude(magnitude, energy), energy, least_terms(k))
        row_term = select(trusted, row_term, np.nan)
    # Partners lie side by side, as the hardware prefetches one stream for each row far better than two.
    pairs = copy.split(-1, (*gemm.k_shape[:-1], gemm.k_shape[-1] // 2, 2))
    stores = store(pairs.at(-1, 0), first) + store(pairs.at(-1, 1), second)
    stores += gemm.store_per_row(term, row_term) + gemm.store_per_row(scale, size)
    gemm = with_terms(gemm, term, scaling.column_terms)
    return _on_copies(_unscaled(gemm, scale, scaling.column_scales), stores, copy, weights)


def _rounded(gemm: Gemm, scaling: Scaling, weights: Tensor, target: Target) -> list[Primitive]:
    k, paired = math.prod(gemm.k_shape), scaling.column_terms is not None
    copy, scale = new_rows(gemm, k + 2 * target.lanes, I16).along(-1, slice(k)), new_rows(gemm, 1, F32)
    parts, room = _balanced_parts(gemm, scaling, paired), PAIRED_WEIGHT_LIMIT if paired else 0
    unit = sqrt(total([x * x for x in parts]).reduce("add")) * (1 / (ROUNDED_LENGTH - room))
    rounded = [round_even(x * (1 / maximum(unit, LEAST_ROUNDED_UNIT))).cast(I32) for x in parts]
    if paired:
        term = new_rows(gemm, 1, I32)
        stores = _halves_stored(gemm, copy, [x.cast(I16) for x in rounded])
        stores += gemm.store_per_row(term, word_term(*rounded))
        gemm = with_terms(gemm, term, scaling.column_terms)
    else:
        stores = store(copy.split(-1, gemm.k_shape), rounded[0].cast(I16))
    gemm = _unscaled(replace(gemm, dtype=I32, dot="int16"), scale, scaling.column_scales)
    return _on_copies(gemm, stores + gemm.store_per_row(scale, unit), copy, weights)


def _unscaled(gemm: Gemm, row_scales: View, column_scales: np.ndarray) -> Gemm:
    """Its stores undo the scaling."""
    scaled, by_row = accumulator(gemm.dtype).cast(F32) * constant(column_scales.astype(F32)), load(row_scales)

    def rule(expr: Expr) -> Expr:
        if expr.op is Op.ACCUMULATOR:
            return scaled * by_row
        if expr.op is Op.ADD and expr.args[0].op is Op.MUL and expr.args[0].args[1] is by_row:
            return fma(scaled, by_row, expr.args[1])
        return expr

    return gemm.with_values(rule)


def _on_copies(gemm: Gemm, stores: tuple[Store, ...], copy: View, weights: Tensor) -> list[Primitive]:
    """The kernel that copies the rows by these stores, and the GEMM of the copies."""
    rank = len(gemm.shape) - 1
    rows = ScaledRows(stores[0].view.shape, stores, tuple(range(rank, rank + len(gemm.k_shape))))
    source = copy.insert_axis(rank, gemm.shape[-1])
    arranged = View.of(weights).broadcast_to(source.shape)
    return [rows, with_joined_axes(replace(gemm, source=source, weights=arranged))]
