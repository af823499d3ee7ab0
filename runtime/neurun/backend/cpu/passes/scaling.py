"""Faster forms of a product. Those of floats first scale its rows, columns and depth to like size.

Paired: a0*b0 + a1*b1 = (a0 + b1)(a1 + b0) - a0*a1 - b0*b1, and the last two terms sum to one number for
each row and one for each column. That moves a third of the work onto adders that would stand idle. In floats
it is accurate only while those sums stay small, so the depth also gets random signs; and a row that a few
elements carry takes the plain sum (see `conditioning`). In int16 it is exact, wherever a0 + b1 fits.

Rounded, only if reduced precision is allowed: both sides become int16, which multiplies twice as fast.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from neurun.backend.cpu.codegen.dots import has_vnni
from neurun.backend.cpu.codegen.gemm.kernel import FEW_ROWS, problem_of
from neurun.backend.cpu.codegen.gemm.tiles import DIVIDED_ROWS, GemmProblem, choose_tile
from neurun.backend.cpu.passes.conditioning import (
    TOLERANCE,
    Conditioning,
    balance,
    has_whole_column,
    norms,
    sum_of_squares,
)
from neurun.backend.cpu.passes.sliding import with_joined_axes
from neurun.backend.cpu.primitives import Gemm, RowTerms, ScaledRows, gate_of
from neurun.backend.cpu.target import Target
from neurun.formulas.floating import total
from neurun.ir.expr import Expr, accumulator, constant, fma, load, maximum, minimum, round_even, select, sqrt
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, Store, store
from neurun.ir.tensor import F32, F64, I16, I32, I64, Shape, Tensor
from neurun.ir.view import View, ceil_div
from neurun.plan.weights import Derived, remembered

ERROR_SPREAD = 3.0  # The largest rounding error met in pairs, over the depth, for operands of size 1.
MAX_ROW_SCALE = 2.0**64  # For a row whose squares overflow.
ROUNDED_LENGTH = 32000  # Of each row and column as a vector, so that no sum can leave int32.
PAIRED_WEIGHT_LIMIT = 8000  # What a rounded row leaves of int16, if it is paired.
WORTH = 0.95
MIN_CYCLES = 20_000
MAX_DEPTH = 8192  # Errors grow faster with the depth than a plain sum's do.
_TINY = float(np.finfo(F32).smallest_normal)


def _can_pair(problem: GemmProblem, target: Target, group: int) -> bool:
    divides = problem.k_extent % 2 == problem.k % (2 * group) == 0
    return (
        target.core.spare_adders and target.registers >= 32 and divides and (group == 1 or has_vnni(target))
    )


def _scaled_cycles(problem: GemmProblem, target: Target, paired: bool) -> float:
    depth, rows, group = problem.k, problem.batch * problem.rows, 1 + target.reduced
    possible = _can_pair(problem, target, group) if paired else target.reduced
    if not possible or depth > MAX_DEPTH or (rows if problem.k_outer > 1 else problem.rows) <= FEW_ROWS:
        return math.inf
    scaled = problem._replace(
        k_outer=1,
        k_extent=depth,
        aliased=False,
        group=group,
        paired=paired,
        can_split_k=problem.can_split_k and not paired,
    )
    if problem.k_outer > 1:  # Copying the taps out also joins the image's rows.
        scaled = scaled._replace(batch=1, rows=rows)
    vectors = 2 * problem.k_outer * ceil_div(problem.k_extent, 2 * target.lanes)
    return (
        choose_tile(scaled, target).cycles
        + rows * (target.overheads.scaled_row + vectors * target.core.scaling_cycles)
    ) / WORTH


def paired_words_cycles(problem: GemmProblem, target: Target) -> float:
    """Not for few rows, which wait for their weights anyway."""
    suits = problem.group == 2 and problem.k_outer == 1 and problem.rows >= DIVIDED_ROWS
    if not (suits and _can_pair(problem, target, 2)):
        return math.inf
    terms = problem.batch * problem.rows * (target.overheads.scaled_row / 2 + problem.k_extent / target.lanes)
    return choose_tile(problem._replace(can_split_k=False, paired=True), target).cycles + terms


def best_cycles(problem: GemmProblem, target: Target) -> float:
    """For a float product, in whichever form it will take."""
    return min(
        choose_tile(problem, target).cycles,
        *(_scaled_cycles(problem, target, paired) for paired in (False, True)),
    )


class Scaling(NamedTuple):
    """All that a scaled product needs to know of its weights, except their values."""

    depth_scales: np.ndarray
    column_scales: np.ndarray
    column_terms: np.ndarray | None  # If it is paired.
    conditioning: Conditioning | None  # If it is guarded.


def _scaled_weights(product: Gemm, reduced: bool, paired: bool) -> tuple[Scaling, np.ndarray] | None:
    """None if they must be summed plainly."""
    matrix = product.matrix().reshape(*_weights_shape(product)[:-1], 1, -1)
    if (balanced := balance(matrix)) is None:
        return None
    conditioning, depth = None, matrix.shape[-1]
    if not (reduced or product.transformed):
        conditioning = Conditioning.of(balanced)
        if has_whole_column(matrix) or not conditioning.suits(depth, _least_terms(depth)):
            return None
    signs = np.random.default_rng(0).choice(np.array([-1, 1], F32), depth)
    weights, column_scales, terms = balanced.weights[..., 0, :], balanced.column_scales, None
    weights *= signs
    if reduced:
        steps = np.maximum(np.linalg.norm(weights, axis=-1), 1e-15) / ROUNDED_LENGTH
        steps = np.maximum(steps, np.abs(weights).max(-1) / PAIRED_WEIGHT_LIMIT) if paired else steps
        weights, column_scales = np.rint(weights / steps[..., None]).astype(I16), column_scales * steps
    if paired:
        weights, terms = _in_pairs(product, weights)
    return Scaling(balanced.depth_scales * signs, column_scales, terms, conditioning), weights


def _weights_shape(product: Gemm) -> Shape:
    """(*batch, 1, columns, K)"""
    return (
        *product.distinct_weights.shape[: len(product.shape) - 2],
        1,
        product.shape[-1],
        math.prod(product.k_shape),
    )


def _rows_like(source: View, rank: int, length: int, dtype: np.dtype) -> View:
    """A new row of `length` for each of the source's, which lie on its first axes, in the same order."""
    order = sorted(range(rank), key=lambda axis: -abs(source.strides[axis]))
    return View.laid_out((*source.shape[:rank], length), dtype, [*order, rank])


def _halves(view: View) -> list[View]:
    return [view.split(-1, (2, view.shape[-1] // 2)).at(-2, n) for n in (0, 1)]


def _balanced_parts(product: Gemm, source: View, scaling: Scaling, halved: bool) -> list[Expr]:
    factors = View.of(Tensor.constant(scaling.depth_scales)).split(-1, product.k_shape)
    pairs = zip(_halves(source), _halves(factors), strict=True) if halved else [(source, factors)]
    return [load(part) * load(factor) for part, factor in pairs]


def _halves_stored(product: Gemm, copy: View, values: list[Expr]) -> tuple[Store, ...]:
    """A row is copied as the first halves of its runs, then the second."""
    halves = [half.split(-1, (*product.k_shape[:-1], product.k_shape[-1] // 2)) for half in _halves(copy)]
    return tuple(map(Store, halves, values))


def _in_pairs(product: Gemm, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights of (*batch, 1, columns, depth) as steps from each half in turn, and the columns' terms."""
    leading, dtype = weights.shape[:-1], F32 if weights.dtype == F32 else I32
    halves = (
        weights.reshape(*leading, -1, 2, product.k_shape[-1] // 2).swapaxes(-2, -3).reshape(*leading, 2, -1)
    )
    sums = np.einsum(
        "...k,...k->...", halves[..., 0, :], halves[..., 1, :], dtype=F64 if dtype == F32 else I64
    )
    words = np.ascontiguousarray(halves).view(I32)  # A step is one word.
    steps = np.stack([words[..., 0, :], words[..., 1, :]], -1).view(weights.dtype).reshape(weights.shape)
    return steps, (-sums).astype(dtype)


def _terms(product: Gemm, by_row: View, by_column: np.ndarray | None) -> dict[str, Any]:
    assert by_column is not None
    terms = {"row_terms": by_row, "column_terms": View.of(Tensor.constant(by_column))}
    return {name: view.broadcast_to(product.shape) for name, view in terms.items()}


def _word_term(first: Expr, second: Expr) -> Expr:
    return (first.cast(I32) * second.cast(I32)).reduce("add")


def _paired(
    product: Gemm, source: View, scaling: Scaling, weights: Tensor, target: Target
) -> list[Primitive]:
    """Each row's term and scale lie behind its copy. The term is NaN for a row that fails the guard."""
    rank, depth = len(product.shape) - 1, math.prod(product.k_shape)
    lines = _rows_like(source, rank, depth + target.lanes, F32)
    copy, term, scale = (
        lines.along(-1, part) for part in np.s_[:depth, depth : depth + 1, depth + 1 : depth + 2]
    )
    parts, conditioning = _balanced_parts(product, source, scaling, halved=True), scaling.conditioning
    magnitude, energy = norms(parts)
    energy = energy if conditioning else sum_of_squares(parts)
    size = minimum(sqrt(energy * (1 / depth)), MAX_ROW_SCALE)
    first, second = (part * (1 / maximum(size, _TINY)) for part in parts)
    row_term = (first * second).reduce("add")
    if conditioning:
        trusted = conditioning.is_enough(
            conditioning.sure_magnitude(magnitude, energy), energy, _least_terms(depth)
        )
        row_term = select(trusted, row_term, np.nan)
    stores = _halves_stored(product, copy, [first, second])
    stores += product.store_per_row(term, row_term) + product.store_per_row(scale, size)
    fields = _terms(product, term, scaling.column_terms)
    return _finished(product, stores, copy, scale, weights, scaling.column_scales, **fields)


def _least_terms(depth: int) -> float:
    """What a row of unit energy needs, for pairs to round it within the tolerance."""
    return ERROR_SPREAD * math.sqrt(depth) / TOLERANCE


def _rounded(
    product: Gemm, source: View, scaling: Scaling, weights: Tensor, target: Target, paired: bool
) -> list[Primitive]:
    rank, depth = len(product.shape) - 1, math.prod(product.k_shape)
    copy = _rows_like(source, rank, depth + 2 * target.lanes, I16).along(-1, slice(depth))
    scale = _rows_like(source, rank, 1, F32)
    parts, room = _balanced_parts(product, source, scaling, paired), PAIRED_WEIGHT_LIMIT * paired
    length = sqrt(total([x * x for x in parts]).reduce("add")) * (1 / (ROUNDED_LENGTH - room))
    rounded = [round_even(x * (1 / maximum(length, 1e-22))).cast(I32) for x in parts]
    fields: dict[str, Any] = {"dtype": I32, "dot": "int16"}
    if paired:
        term = _rows_like(source, rank, 1, I32)
        stores = _halves_stored(product, copy, [x.cast(I16) for x in rounded])
        stores += product.store_per_row(term, _word_term(*rounded))
        fields |= _terms(product, term, scaling.column_terms)
    else:
        stores = store(copy.split(-1, product.k_shape), rounded[0].cast(I16))
    stores += product.store_per_row(scale, length)
    return _finished(product, stores, copy, scale, weights, scaling.column_scales, **fields)


def _finished(
    product: Gemm,
    stores: tuple[Store, ...],
    copy: View,
    scale: View,
    weights: Tensor,
    column_scales: np.ndarray,
    **fields: Any,
) -> list[Primitive]:
    """The kernel that copies the rows, and the product of the copies, whose stores undo the scaling."""
    rank, by_column = len(product.shape) - 1, constant(column_scales.astype(F32))
    scaled, by_row = accumulator(fields.get("dtype", F32)).cast(F32) * by_column, load(scale)

    def rule(expr: Expr) -> Expr:
        if expr.op is Op.ACCUMULATOR:
            return scaled * by_row
        if expr.op is Op.ADD and expr.args[0].op is Op.MUL and expr.args[0].args[1] is by_row:
            return fma(scaled, by_row, expr.args[1])
        return expr

    source = copy.insert_axis(rank, product.shape[-1])
    fields |= {"source": source, "weights": View.of(weights).broadcast_to(source.shape)}
    rows = ScaledRows(stores[0].view.shape, stores, tuple(range(rank, rank + len(product.k_shape))))
    return [rows, with_joined_axes(replace(product.with_values(rule), **fields))]


def scale_product(product: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(product, Gemm) or product.weights.tensor.data is None:
        return [product]
    if gate_of(product) is not None:
        return [product]
    if not product.source.dtype == product.weights.dtype == F32 or product.source.strides[-1] != 1:
        return [product]
    problem, rank = problem_of(product, target).for_packing(target), len(product.shape)
    cycles, paired = min((_scaled_cycles(problem, target, each), each) for each in (False, True))
    if not MIN_CYCLES < cycles < choose_tile(problem, target).cycles:
        return [product]
    recipe = product.recipe("scaled", target.reduced, paired, product.transformed)
    found: Callable[[], Any] = cache(partial(_scaled_weights, product, target.reduced, paired))
    if (scaling := remembered(recipe, lambda: found() and found()[0])) is None:
        return [product]
    shape = _weights_shape(product)  # Its axes of extent 1 follow the activations' rank.
    scaling = scaling._replace(
        depth_scales=scaling.depth_scales.reshape(*shape[:-2], -1),
        column_scales=scaling.column_scales.reshape(shape[:-1]),
        column_terms=scaling.column_terms.reshape(shape[:-1]) if paired else None,
    )
    weights = Derived(shape, I16 if target.reduced else F32, recipe, lambda: [found()[1]])
    operands = (product, product.source.at(rank - 1, 0), scaling, weights, target)
    return _rounded(*operands, paired) if target.reduced else _paired(*operands)


def pair_words(product: Primitive, target: Target) -> list[Primitive]:
    """An int16 product is paired where it lies, if its source is known to leave room for the weights."""
    if not isinstance(product, Gemm) or product.source_limit is None:
        return [product]
    problem, rank = problem_of(product, target).for_packing(target), len(product.shape) - 1
    if paired_words_cycles(problem, target) >= choose_tile(problem, target).cycles:
        return [product]
    matrix = product.matrix()
    if product.source_limit + max(int(matrix.max()), -int(matrix.min())) > np.iinfo(I16).max:
        return [product]
    source = product.source.at(rank, 0)
    term, halves = _rows_like(source, rank, 1, I32), _halves(source)
    weights, by_column = _in_pairs(product, np.expand_dims(matrix, rank - 1))
    rows = RowTerms(halves[0].shape, store(term, _word_term(*map(load, halves))), (rank,))
    arranged = View.of(Tensor.constant(weights)).broadcast_to(product.source.shape)
    return [rows, replace(product, weights=arranged, **_terms(product, term, by_column))]
