"""Splits long reductions, so that threads can share them and long sums lose less."""

from __future__ import annotations

import math
from functools import partial

from neurun.backend.cpu.codegen.loops import even_step
from neurun.backend.cpu.codegen.reductions import in_row_order
from neurun.backend.cpu.target import Target
from neurun.ir.expr import Expr, load, rewrite, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import LONGEST_SUM, Map, Primitive, Reduction, Store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View, ceil_div

PART_ELEMENTS = 1 << 13
LONGEST_WHOLE_ROW = 1 << 14
ENOUGH_ROWS = 32
SUMS_IN_A_ROW = 16  # Vectors that run along a row keep at least about so many sums apart.


def split_reduction(primitive: Primitive, target: Target) -> list[Primitive]:
    if not isinstance(primitive, Reduction):
        return [primitive]
    if not any(expr.op is Op.REDUCE for expr in primitive.expressions()) and all(
        v.distinct == v.size for v in primitive.writes()
    ):
        return [Map(primitive.shape, primitive.stores)]
    whole = in_row_order(primitive)
    shape, axis = whole.shape, whole.axes[0]
    inner, rows = math.prod(shape[axis + 1 :]), math.prod(shape[:axis])
    length = math.prod(shape[each] for each in whole.axes)
    part_size = shape[axis]
    if (
        shape[axis] * inner >= 4 * PART_ELEMENTS
        and length >= 64
        and (rows < ENOUGH_ROWS or length > LONGEST_WHOLE_ROW)
    ):
        part_size = even_step(shape[axis], max(PART_ELEMENTS // inner, ceil_div(32 * shape[axis], length)))
        part_size = next(
            (size for size in range(part_size, 2 * part_size) if shape[axis] % size == 0), part_size
        )
        part_size = part_size if 2 * part_size <= shape[axis] else shape[axis]
    part_size = min(part_size, _accurate_size(whole))
    if part_size == shape[axis]:
        return [primitive]
    stages: list[Primitive] = []
    while innermost := [
        e
        for e in whole.expressions()
        if e.op is Op.REDUCE and not any(x.op is Op.REDUCE for x in walk(e.args))
    ]:
        parts, results = _in_parts(whole, innermost, part_size)
        stages += [each for part in parts for each in _split_again(part, target)]
        whole = whole.with_values(partial(_replaced, results))
    return [*stages, *_remaining_maps(whole)]


def _accurate_size(whole: Reduction) -> int:
    """How much of the first reduced axis keeps each float sum's chain of additions short."""
    extent = whole.shape[whole.axes[0]]
    if not any(
        expr.op is Op.REDUCE and expr.value == "add" and expr.dtype == F32 for expr in whole.expressions()
    ):
        return extent
    along_row = whole.axes[-1] == len(whole.shape) - 1
    longest = LONGEST_SUM * (min(whole.shape[-1], SUMS_IN_A_ROW) if along_row else 1)
    return even_step(extent, longest // math.prod(whole.shape[axis] for axis in whole.axes[1:]))


def _split_again(part: Reduction, target: Target) -> list[Primitive]:
    ordered = in_row_order(part)
    return (
        split_reduction(part, target) if _accurate_size(ordered) < ordered.shape[ordered.axes[0]] else [part]
    )


def _replaced(results: dict[Expr, Expr], expr: Expr) -> Expr:
    return results.get(expr, expr)


def _first_of_row(view: View, axes: tuple[int, ...]) -> View:
    return view.with_axes(
        [(1 if axis in axes else extent, stride) for axis, (extent, stride) in enumerate(view.axes)]
    )


def _in_parts(
    whole: Reduction, reductions: list[Expr], part_size: int
) -> tuple[list[Reduction], dict[Expr, Expr]]:
    """Reduces parts along the first reduced axis, then their results. Gives a load of each total."""
    axes, axis = whole.axes, whole.axes[0]
    count, rest = divmod(whole.shape[axis], part_size)
    row_shape = tuple(1 if each in axes else extent for each, extent in enumerate(whole.shape))
    part_shape = (*row_shape[:axis], count + bool(rest), *row_shape[axis + 1 :])
    parts = [View.of(Tensor(part_shape, each.dtype)) for each in reductions]
    stages: list[Reduction] = []
    for first, number, size in [(0, count, part_size), *([(count, 1, rest)] if rest else [])]:

        def cut(expr: Expr, first: int = first, number: int = number, size: int = size) -> Expr:
            stretch = slice(first * part_size, first * part_size + number * size)
            return expr.with_view(lambda seen: seen.along(axis, stretch).split(axis, (number, size)))

        targets = [view.along(axis, slice(first, first + number)).insert_axis(axis + 1) for view in parts]
        shape = (*whole.shape[:axis], number, size, *whole.shape[axis + 1 :])
        stages.append(
            Reduction(
                shape, tuple(map(Store, targets, rewrite(reductions, cut))), tuple(each + 1 for each in axes)
            )
        )
    totals = [View.of(Tensor(row_shape, each.dtype)) for each in reductions]
    sums = [load(view).reduce(each.value) for each, view in zip(reductions, parts, strict=True)]
    stages.append(Reduction(part_shape, tuple(map(Store, totals, sums)), (axis,)))
    return stages, dict(zip(reductions, map(load, totals), strict=True))


def _remaining_maps(whole: Reduction) -> list[Primitive]:
    """With no reduction left, the stores for each row and for each element are two maps."""
    per_element, per_row = map(tuple, whole.split_stores())
    rows = (
        [Map(whole.shape, per_row).reindexed(lambda view: _first_of_row(view, whole.axes))] if per_row else []
    )
    return [*([Map(whole.shape, per_element)] if per_element else []), *rows]
