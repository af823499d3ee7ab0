"""Passes that merge primitives, so that what passes between them never reaches memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from neurun.compiler.primitives.program import Program, with_provenance
from neurun.compiler.primitives.reindex import NotAffineError, follow
from neurun.ir.composites import COMPOSITES
from neurun.ir.expr import Expr, rewrite
from neurun.ir.operations import Op
from neurun.ir.primitives import Map, Primitive, Reduction, Scatter, Sliding, Store
from neurun.ir.view import View, dense_strides

MAX_EXPRESSION = 160  # Nodes. Bounds the time to compile a kernel, and keeps long chains linear.
COMPOSITE_NODES = 7  # About as many as one expands to.
MAX_STRIDED_ROWS = 1 << 15  # Elements. Passes over columns are merged only while they stay in cache.

Merge = Callable[[Primitive, Primitive], Primitive | None]


def fuse_maps(program: Program) -> None:
    """Chains of elementwise work become one map."""
    merge_all(
        program, lambda producer, user: pull(producer, user) if type(producer) is type(user) is Map else None
    )


def fuse_epilogues(program: Program) -> None:
    """Elementwise work on the result of a convolution, product or pool happens while it is in registers."""
    merge_all(
        program, lambda producer, user: _push(producer, user) if isinstance(producer, Sliding) else None
    )


def fuse_rows(program: Program) -> None:
    """Reductions and maps over the same rows become one kernel: any spelling of a norm or a softmax."""

    def merge(producer: Primitive, user: Primitive) -> Primitive | None:
        if isinstance(producer, Sliding) or isinstance(user, Sliding):
            return None
        if isinstance(producer, Reduction):
            return _push(producer, user) or pull(producer, user)
        return pull(producer, user) or _pull_row_values(program, producer, user)

    # The second sweep meets maps whose readers the first one has joined.
    for _ in range(2):
        merge_all(program, merge, backwards=False)


def merge_all(program: Program, merge: Merge, backwards: bool = True) -> None:
    """Offers `merge` each primitive with each producer that only it reads, for as long as it takes any."""
    for slot in program.slots(backwards):
        while _merge_one(program, slot, merge):
            pass


def _merge_one(program: Program, slot: int, merge: Merge) -> bool:
    user = program[slot]
    producers = {program.producer(view.tensor) for view in user.reads()}
    for source in sorted(
        (producer for producer in producers if producer is not None and producer < slot), reverse=True
    ):
        producer = program[source]
        if len(producer.stores) != 1 or program.readers[producer.stores[0].view.tensor] != {slot}:
            continue
        if _length(producer) + _length(user) > MAX_EXPRESSION or not program.can_delay(source, slot):
            continue
        try:
            merged = merge(producer, user)
        except NotAffineError:
            continue
        if merged is not None:
            del program[source]
            program[slot] = with_provenance(with_provenance(merged, producer), user)
            return True
    return False


def _length(primitive: Primitive) -> int:
    return sum([COMPOSITE_NODES if expr.op in COMPOSITES else 1 for expr in primitive.expressions()])


def loads_of(user: Primitive, made: View) -> list[View]:
    """The distinct views through which a result is loaded; none if it is also looked up."""
    uses = [
        expr
        for expr in user.expressions()
        if isinstance(expr.value, View) and expr.value.tensor is made.tensor
    ]
    return (
        [] if any(expr.op is Op.LOOKUP for expr in uses) else list(dict.fromkeys(expr.value for expr in uses))
    )


def _carried(value: Expr, outer: View, inner: View) -> Expr:
    return rewrite([value], lambda expr: expr.with_view(lambda view: follow(outer, inner, view)))[0]


def _push(producer: Primitive, user: Primitive) -> Primitive | None:
    """Moves a map that uses each of the producer's results once into the producer's loops."""
    ((made, result),) = producer.stores
    loads = loads_of(user, made)
    if (
        not isinstance(user, Map)
        or len(loads) != 1
        or not loads[0].size == loads[0].distinct == made.distinct
    ):
        return None

    def rule(expr: Expr) -> Expr:
        if isinstance(expr.value, View) and expr.value.tensor is made.tensor:
            return result
        return expr.with_view(lambda view: follow(made, loads[0], view))

    targets = [follow(made, loads[0], view) for view in user.writes()]
    if isinstance(producer, Sliding) and any(made.strides[-1] == 1 != view.strides[-1] for view in targets):
        return None
    values = rewrite((value for _, value in user.stores), rule)
    return replace(producer, stores=tuple(map(Store, targets, values)))


def pull(producer: Primitive, user: Primitive) -> Primitive | None:
    """Computes the producer's results where they are loaded, unless that would repeat work."""
    ((made, result),) = producer.stores
    loads = loads_of(user, made)
    if not loads or (isinstance(user, Scatter) and not _suits_scatter(producer, user, loads)):
        return None
    axes = user.axes if isinstance(user, Reduction) else ()
    if isinstance(producer, Reduction) and axes and made.moves_along(producer.axes):
        if not all(_reads_whole_rows(producer, view, axes) for view in loads):
            return None
        inner, outers = made, loads
    elif isinstance(producer, Reduction):
        axes = axes or _broadcast_axes(loads[0])
        if not _same_rows(producer, user, axes, loads):
            return None
        inner, outers = _with_columns(made, producer.axes), [_with_columns(view, axes) for view in loads]
    else:
        inner, outers = made, loads
    if sum(_evaluations(view, axes) for view in loads) > made.distinct:
        return None
    results = {view: _carried(result, outer, inner) for view, outer in zip(loads, outers, strict=True)}
    return with_results(user, results, axes)


def _pull_row_values(program: Program, producer: Primitive, user: Primitive) -> Primitive | None:
    """In `x * scale + shift`, the shift reads the scale too, and so keeps its reduction from joining them."""
    if not (type(producer) is type(user) is Map):
        return None
    shared = {view.tensor for view in producer.reads()}
    for view in user.reads():
        slot = program.producer(view.tensor) if view.tensor in shared else None
        if slot is not None and isinstance(rows := program[slot], Reduction) and len(rows.stores) == 1:
            both = pull(producer, Reduction(user.shape, user.stores, _broadcast_axes(view)))
            if both and pull(rows, both):
                return Map(both.shape, both.stores)
    return None


def _broadcast_axes(view: View) -> tuple[int, ...]:
    return tuple(axis for axis, (extent, stride) in enumerate(view.axes) if extent > 1 and not stride)


def _suits_scatter(producer: Primitive, user: Scatter, loads: list[View]) -> bool:
    """It takes in only a map that makes its values, and that would not be held to its order."""
    return isinstance(producer, Map) and not user.ordered and all(any(view.strides) for view in loads)


def with_results(user: Primitive, results: dict[View, Expr], axes: tuple[int, ...]) -> Primitive:
    """A map, a scatter or a reduction, computing what it loaded through these views."""
    values = rewrite(
        (value for _, value in user.stores),
        lambda expr: results.get(expr.value, expr) if expr.op is Op.LOAD else expr,
    )
    stores = tuple(map(Store, user.writes(), values))
    if isinstance(user, Scatter):
        return replace(user, stores=stores)
    return Reduction(user.shape, stores, axes) if axes else Map(user.shape, stores)


def _evaluations(view: View, axes: tuple[int, ...]) -> int:
    """How often a kernel computes a value that it uses through this view."""
    return view.size // (1 if view.moves_along(axes) else math.prod(view.shape[axis] for axis in axes))


def _same_rows(producer: Reduction, user: Primitive, axes: tuple[int, ...], loads: list[View]) -> bool:
    length = math.prod(producer.shape[axis] for axis in producer.axes)
    if length == 1 or length != math.prod(user.shape[axis] for axis in axes):
        return False
    if producer.stores[0].view.moves_along(producer.axes) or any(view.moves_along(axes) for view in loads):
        return False
    widest = max(producer.reads(), key=lambda view: view.distinct, default=loads[0])
    return widest.size <= MAX_STRIDED_ROWS or any(widest.strides[axis] == 1 for axis in producer.axes)


def _reads_whole_rows(producer: Reduction, view: View, axes: tuple[int, ...]) -> bool:
    """Whether each row of a load is one row of the elements that the producer stores."""
    made = producer.stores[0].view
    row_shape = tuple(1 if axis in producer.axes else extent for axis, extent in enumerate(made.shape))
    numbers = View(made.tensor, row_shape, dense_strides(row_shape)).broadcast_to(made.shape)
    length = math.prod(view.shape[axis] for axis in axes)
    is_whole = view.size == view.distinct and length * numbers.distinct == made.size
    return is_whole and not follow(view, made, numbers).moves_along(axes)


def _with_columns(view: View, axes: tuple[int, ...]) -> View:
    """Addresses in an imaginary tensor that has a whole row for each element of a per-row view."""
    extents = tuple(view.shape[axis] for axis in sorted(axes))
    columns = dict(zip(sorted(axes), dense_strides(extents), strict=True))
    length = math.prod(extents)
    strides = tuple(columns.get(axis, step * length) for axis, step in enumerate(view.strides))
    return View(view.tensor, view.shape, strides, view.offset * length)
