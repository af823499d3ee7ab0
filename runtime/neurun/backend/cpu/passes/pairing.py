"""Paired products: a0*b0 + a1*b1 = (a0 + b1)(a1 + b0) - a0*a1 - b0*b1.

The last two terms sum to one number for each row and one for each column. That moves a third of the work onto
adders that would stand idle. In int16 it is exact, wherever a0 + b1 fits; floats need `scaling` first.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from neurun.backend.cpu.codegen.dots import has_vnni
from neurun.backend.cpu.codegen.gemm.kernel import problem_of
from neurun.backend.cpu.codegen.gemm.packing import pieces
from neurun.backend.cpu.codegen.gemm.tiles import DIVIDED_ROWS, GemmProblem, choose_tile
from neurun.backend.cpu.primitives import Gemm, RowTerms
from neurun.backend.cpu.target import Target
from neurun.ir.expr import Expr, load
from neurun.ir.primitives import Primitive, store
from neurun.ir.tensor import F32, I16, I32, Tensor
from neurun.ir.view import View


def can_pair(problem: GemmProblem, target: Target, group: int) -> bool:
    divides = problem.k_extent % 2 == problem.k % (2 * group) == 0
    has_room = target.core.spare_adders and target.registers >= 32
    return divides and has_room and (group == 1 or has_vnni(target))


def paired_words_cycles(problem: GemmProblem, target: Target) -> float:
    """Not for few rows, which wait for their weights anyway."""
    suits = problem.group == 2 and problem.k_outer == 1 and problem.rows >= DIVIDED_ROWS
    if not (suits and can_pair(problem, target, 2)):
        return math.inf
    terms = problem.batch * problem.rows * (target.overheads.scaled_row / 2 + problem.k_extent / target.lanes)
    return choose_tile(problem._replace(can_split_k=False, paired=True), target).cycles + terms


def new_rows(gemm: Gemm, length: int, dtype: np.dtype) -> View:
    """A row of this length for each of the source's, in the same order in memory."""
    rank = len(gemm.shape) - 1
    order = sorted(range(rank), key=lambda axis: -abs(gemm.source.strides[axis]))
    return View.laid_out((*gemm.shape[:rank], length), dtype, [*order, rank])


def halves(view: View) -> list[View]:
    return [view.split(-1, (2, view.shape[-1] // 2)).at(-2, n) for n in (0, 1)]


def word_term(first: Expr, second: Expr) -> Expr:
    return (first.cast(I32) * second.cast(I32)).reduce("add")


def pair_in_place(gemm: Gemm, weights: np.ndarray) -> np.ndarray:
    """Gives the columns' terms, and reorders (*batch, 1, columns, K) to a word from each half in turn."""
    rows = weights.reshape(1, -1, weights.shape[-1])
    terms = np.empty(rows.shape[:2], F32 if weights.dtype == F32 else I32)
    for at in pieces(rows):
        count = rows[at].shape[1]
        both = rows[at].reshape(count, -1, 2, gemm.k_shape[-1] // 2).transpose(2, 0, 1, 3).copy()
        first, second = both.reshape(2, count, -1)
        terms[at] = -np.einsum("ck,ck->c", first, second, dtype=terms.dtype)
        words = rows[at][0].view(I32)
        words[:, 0::2], words[:, 1::2] = first.view(I32), second.view(I32)
    return terms.reshape(weights.shape[:-1])


def with_terms(gemm: Gemm, by_row: View, by_column: np.ndarray | None) -> Gemm:
    assert by_column is not None
    column_terms = View.of(Tensor.constant(by_column)).broadcast_to(gemm.shape)
    return replace(gemm, row_terms=by_row.broadcast_to(gemm.shape), column_terms=column_terms)


def pair_words(gemm: Primitive, target: Target) -> list[Primitive]:
    """An int16 GEMM is paired where it lies, if its source is known to leave room for the weights."""
    if not isinstance(gemm, Gemm) or gemm.source_limit is None:
        return [gemm]
    problem, rank = problem_of(gemm, target).for_packing(target), len(gemm.shape) - 1
    if paired_words_cycles(problem, target) >= choose_tile(problem, target).cycles:
        return [gemm]
    matrix = gemm.matrix()
    if gemm.source_limit + max(int(matrix.max()), -int(matrix.min())) > np.iinfo(I16).max:
        return [gemm]
    term, parts = new_rows(gemm, 1, I32), halves(gemm.source_rows)
    rows = RowTerms(parts[0].shape, store(term, word_term(*map(load, parts))), (rank,))
    weights = np.expand_dims(matrix, rank - 1).copy()
    gemm = with_terms(gemm, term, pair_in_place(gemm, weights))
    return [rows, replace(gemm, weights=View.of(Tensor.constant(weights)).broadcast_to(gemm.source.shape))]
