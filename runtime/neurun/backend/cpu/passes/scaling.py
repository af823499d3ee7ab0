"""Faster forms of a product. Those of floats first scale its rows, columns and depth to like size.

Paired: a0*b0 + a1*b1 = (a0 + b1)(a1 + b0) - a0*a1 - b0*b1, and the last two terms sum to one number for
each row and one for each column. That moves a third of the work onto adders that would stand idle. In floats
it is accurate only while those sums stay small, so the depth also gets random signs; and a row that a few
elements carry takes the plain sum (see `conditioning`). In int16 it is exact, wherever a0 + b1 fits.

Rounded, only if reduced precision is allowed: both sides become int16, which multiplies twice as fast.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from neurun.backend.cpu.codegen.dots import has_vnni
from neurun.backend.cpu.codegen.gemm.kernel import FEW_ROWS, problem_of
from neurun.backend.cpu.codegen.gemm.tiles import DIVIDED_ROWS, GemmProblem, choose_tile
from neurun.backend.cpu.passes.conditioning import (
    TOLERANCE,
    Balanced,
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
from neurun.ir.tensor import F32, F64, I16, I32, I64, Tensor
from neurun.ir.view import View, ceil_div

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


def _with_random_signs(balanced: Balanced) -> Balanced:
    signs = np.random.default_rng(0).choice(np.array([-1, 1], F32), balanced.depth_scales.shape[-1])
    balanced.weights[...] *= signs
    return balanced._replace(depth_scales=balanced.depth_scales * signs)


def _rows_like(source: View, rank: int, length: int, dtype: np.dtype) -> View:
    """A new row of `length` for each of the source's, which lie on its first axes, in the same order."""
    order = sorted(range(rank), key=lambda axis: -abs(source.strides[axis]))
    return View.laid_out((*source.shape[:rank], length), dtype, [*order, rank])


def _halves(view: View) -> list[View]:
    return [view.split(-1, (2, view.shape[-1] // 2)).at(-2, n) for n in (0, 1)]


def _balanced_parts(product: Gemm, source: View, balanced: Balanced, halved: bool) -> list[Expr]:
    factors = View.of(Tensor.constant(balanced.depth_scales)).split(-1, product.k_shape)
    pairs = zip(_halves(source), _halves(factors), strict=True) if halved else [(source, factors)]
    return [load(part) * load(factor) for part, factor in pairs]


def _halves_stored(product: Gemm, copy: View, values: list[Expr]) -> tuple[Store, ...]:
    """A row is copied as the first halves of its runs, then the second."""
    halves = [half.split(-1, (*product.k_shape[:-1], product.k_shape[-1] // 2)) for half in _halves(copy)]
    return tuple(map(Store, halves, values))


def _in_pairs(product: Gemm, weights: np.ndarray, row_terms: View) -> tuple[np.ndarray, dict[str, Any]]:
    """Weights of (*batch, 1, columns, depth) as steps from each half in turn, and the product's terms."""
    leading, dtype = weights.shape[:-1], row_terms.dtype
    halves = (
        weights.reshape(*leading, -1, 2, product.k_shape[-1] // 2).swapaxes(-2, -3).reshape(*leading, 2, -1)
    )
    sums = np.einsum(
        "...k,...k->...", halves[..., 0, :], halves[..., 1, :], dtype=F64 if dtype == F32 else I64
    )
    terms = {"row_terms": row_terms, "column_terms": View.of(Tensor.constant((-sums).astype(dtype)))}
    words = np.ascontiguousarray(halves).view(I32)  # A step is one word.
    steps = np.stack([words[..., 0, :], words[..., 1, :]], -1).view(weights.dtype).reshape(weights.shape)
    return steps, {name: view.broadcast_to(product.shape) for name, view in terms.items()}


def _word_term(first: Expr, second: Expr) -> Expr:
    return (first.cast(I32) * second.cast(I32)).reduce("add")


def _paired(
    product: Gemm, source: View, balanced: Balanced, target: Target, conditioning: Conditioning | None
) -> list[Primitive]:
    """Each row's term and scale lie behind its copy. The term is NaN for a row that fails the guard."""
    rank, depth = len(product.shape) - 1, math.prod(product.k_shape)
    lines = _rows_like(source, rank, depth + target.lanes, F32)
    copy, term, scale = (
        lines.along(-1, part) for part in np.s_[:depth, depth : depth + 1, depth + 1 : depth + 2]
    )
    parts = _balanced_parts(product, source, balanced, halved=True)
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
    weights, fields = _in_pairs(product, balanced.weights[..., 0, :], term)
    return _finished(product, stores, copy, scale, weights, balanced.column_scales, **fields)


def _least_terms(depth: int) -> float:
    """What a row of unit energy needs, for pairs to round it within the tolerance."""
    return ERROR_SPREAD * math.sqrt(depth) / TOLERANCE


def _rounded(
    product: Gemm, source: View, balanced: Balanced, target: Target, paired: bool
) -> list[Primitive]:
    rank, depth = len(product.shape) - 1, math.prod(product.k_shape)
    copy = _rows_like(source, rank, depth + 2 * target.lanes, I16).along(-1, slice(depth))
    scale = _rows_like(source, rank, 1, F32)
    parts, room = _balanced_parts(product, source, balanced, paired), PAIRED_WEIGHT_LIMIT * paired
    length = sqrt(total([x * x for x in parts]).reduce("add")) * (1 / (ROUNDED_LENGTH - room))
    rounded = [round_even(x * (1 / maximum(length, 1e-22))).cast(I32) for x in parts]
    matrix = balanced.weights[..., 0, :]
    steps = np.maximum(np.linalg.norm(matrix, axis=-1), 1e-15) / ROUNDED_LENGTH
    steps = np.maximum(steps, np.abs(matrix).max(-1) / room) if room else steps
    weights, fields = np.rint(matrix / steps[..., None]).astype(I16), dict[str, Any]()
    if paired:
        term = _rows_like(source, rank, 1, I32)
        stores = _halves_stored(product, copy, [x.cast(I16) for x in rounded])
        stores += product.store_per_row(term, _word_term(*rounded))
        weights, fields = _in_pairs(product, weights, term)
    else:
        stores = store(copy.split(-1, product.k_shape), rounded[0].cast(I16))
    stores += product.store_per_row(scale, length)
    fields |= {"dtype": I32, "dot": "int16"}
    return _finished(product, stores, copy, scale, weights, balanced.column_scales * steps, **fields)


def _finished(
    product: Gemm,
    stores: tuple[Store, ...],
    copy: View,
    scale: View,
    weights: np.ndarray,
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
    fields |= {"source": source, "weights": View.of(Tensor.constant(weights)).broadcast_to(source.shape)}
    rows = ScaledRows(stores[0].view.shape, stores, tuple(range(rank, rank + len(product.k_shape))))
    return [rows, with_joined_axes(replace(product.with_values(rule), **fields))]


def scale_product(product: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(product, Gemm) or product.weights.tensor.data is None:
        return [product]
    if gate_of(product) is not None:
        return [product]
    if not product.source.dtype == product.weights.dtype == F32 or product.source.strides[-1] != 1:
        return [product]
    problem, rank = problem_of(product, target), len(product.shape)
    cycles, paired = min((_scaled_cycles(problem, target, each), each) for each in (False, True))
    if not MIN_CYCLES < cycles < choose_tile(problem, target).cycles:
        return [product]
    matrix = product.matrix()
    matrix = matrix.reshape(*matrix.shape[: rank - 2], 1, product.shape[-1], 1, -1)
    if (balanced := balance(matrix)) is None:
        return [product]
    conditioning, depth = None, matrix.shape[-1]
    if not (target.reduced or product.transformed):
        conditioning = Conditioning.of(balanced)
        if has_whole_column(matrix) or not conditioning.suits(depth, _least_terms(depth)):
            return [product]
    operands = (product, product.source.at(rank - 1, 0), _with_random_signs(balanced), target)
    return _rounded(*operands, paired) if target.reduced else _paired(*operands, conditioning)


def pair_words(product: Primitive, target: Target) -> list[Primitive]:
    """An int16 product is paired where it lies, if its source is known to leave room for the weights."""
    if not isinstance(product, Gemm) or product.source_limit is None:
        return [product]
    problem, rank, matrix = problem_of(product, target), len(product.shape) - 1, product.matrix()
    if paired_words_cycles(problem, target) >= choose_tile(problem, target).cycles:
        return [product]
    if product.source_limit + max(int(matrix.max()), -int(matrix.min())) > np.iinfo(I16).max:
        return [product]
    source = product.source.at(rank, 0)
    term, halves = _rows_like(source, rank, 1, I32), _halves(source)
    weights, fields = _in_pairs(product, np.expand_dims(matrix, rank - 1), term)
    rows = RowTerms(halves[0].shape, store(term, _word_term(*map(load, halves))), (rank,))
    arranged = View.of(Tensor.constant(weights)).broadcast_to(product.source.shape)
    return [rows, replace(product, weights=arranged, **fields)]
