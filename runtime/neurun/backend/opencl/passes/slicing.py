"""Cuts consecutive primitives into equal slices, so that each work-group takes one slice through them all.

Attention is cut by heads and queries; a product, a depthwise convolution and a mean are cut by channels.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from neurun.backend.opencl.codegen.kernel import OCTET, LocalTensor, Steps, pointer_of
from neurun.compiler.primitives.copies import has_finite_weights
from neurun.compiler.primitives.reindex import NotAffineError, follow
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive, Reduction, Scatter, Sliding, Window, WindowGeometry
from neurun.ir.tensor import Shape, Tensor
from neurun.ir.view import POSITIONS, View

MAX_CUT_AXES = 3

SharedAxis = tuple[int, ...]
"""For each primitive of a run, the axis along which it meets the same elements as the others."""


class JointMember(NamedTuple):
    primitive: Primitive  # The first slice.
    steps: Steps


def _operand_axes(primitive: Primitive, axis: int) -> dict[str, int] | None:
    """The operands' axes that go with one of the output's. None if a slice would need its neighbours."""
    if not isinstance(primitive, Sliding):
        return None if isinstance(primitive, Reduction) and axis in primitive.axes else {}
    is_product, rank = isinstance(primitive, Contraction), primitive.batch_rank
    if axis == len(primitive.shape) - 1:
        return {
            name: len(view.shape) - 1
            for name, view in primitive.operands.items()
            if name == "weights" or not is_product
        }
    if axis < rank:
        return {"source": axis, "weights": axis} if is_product else {"source": axis}
    is_one_to_one = primitive.geometries[axis - rank] == WindowGeometry()
    return (
        {"source": axis} if is_one_to_one and primitive.source.shape[axis] >= primitive.shape[axis] else None
    )


def _moves(primitive: Primitive, axis: int) -> Iterator[tuple[View, int]]:
    """Each view, and how far it moves along an axis of the output."""
    axes = _operand_axes(primitive, axis) or {}
    for name, view in primitive.operands.items():
        yield view, view.strides[axes[name]] if name in axes else 0
    loaded = (expr.value for expr in primitive.expressions() if isinstance(expr.value, View))
    for view in itertools.chain(loaded, primitive.writes()):
        yield view, view.strides[axis]


def _is_sliceable(primitive: Primitive) -> bool:
    """What a kernel learns of the first slice must hold for all."""
    if isinstance(primitive, Scatter) or "scales" in primitive.operands or len(primitive.stores) > 1:
        return False
    if isinstance(primitive, Window) and not has_finite_weights(primitive):
        return False
    exprs = primitive.expressions()
    return not any(
        expr.op is Op.LOOKUP or (expr.op is Op.LOAD and expr.value.tensor is POSITIONS) for expr in exprs
    )


def shared_axes(run: list[Primitive]) -> list[SharedAxis]:
    """None unless each primitive reads the one before it, and no result is read before it is made."""
    made = [primitive.writes()[0] for primitive in run]
    touched: set[Tensor] = set()
    for at, primitive in enumerate(run):
        read = {view.tensor for view in primitive.reads()}
        touched |= read
        follows = not at or made[at - 1].tensor in read
        if not (follows and _is_sliceable(primitive)) or made[at].tensor in touched:
            return []
        touched.add(made[at].tensor)
    shared: list[SharedAxis] = [()]
    for primitive in run:
        axes = [
            axis
            for axis, n in enumerate(primitive.shape)
            if n > 1 and _operand_axes(primitive, axis) is not None
        ]
        shared = [
            (*common, axis) for common in shared for axis in axes if _continues(made, common, primitive, axis)
        ]
    return sorted(shared, key=lambda common: run[0].shape[common[0]])[-MAX_CUT_AXES:]


def _continues(made: list[View], common: SharedAxis, primitive: Primitive, axis: int) -> bool:
    earlier = {view.tensor: view.axes[each] for view, each in zip(made, common, strict=False)}
    moves = ((view.tensor, (primitive.shape[axis], step)) for view, step in _moves(primitive, axis))
    return all(earlier.get(tensor, move) == move for tensor, move in moves)


def divisions(run: list[Primitive], shared: list[SharedAxis], most: int) -> list[Shape]:
    """Into how many slices each shared axis may be cut, those whose slices touch least memory first."""
    options = []
    for common in shared:
        extent = run[0].shape[common[0]]
        steps = math.gcd(
            *(step for each, axis in zip(run, common, strict=True) for _, step in _moves(each, axis))
        )
        divisors = (count for count in range(2, min(extent, most) + 1) if extent % count == 0)
        options.append([1, *(count for count in divisors if extent // count * steps % OCTET == 0)])
    found = (counts for counts in itertools.product(*options) if math.prod(counts) <= most)
    views = [
        (moves[0][0].distinct, [bool(step) for _, step in moves])
        for at, primitive in enumerate(run)
        for moves in zip(*(_moves(primitive, common[at]) for common in shared), strict=True)
    ]
    return sorted(
        found, key=lambda counts: sum(n / math.prod(itertools.compress(counts, cut)) for n, cut in views)
    )


def _slice(primitive: Primitive, axes: list[int], counts: Shape) -> JointMember:
    sizes = [primitive.shape[axis] // count for axis, count in zip(axes, counts, strict=True)]
    steps: Steps = {}
    for moves in zip(*(_moves(primitive, axis) for axis in axes), strict=True):
        view = moves[0][0]
        own = tuple(step * size * view.dtype.itemsize for (_, step), size in zip(moves, sizes, strict=True))
        if steps.setdefault(pointer_of(view), own) != own:
            raise NotAffineError
    for axis, size in zip(axes, sizes, strict=True):
        part, views = slice(size), primitive.operands
        operands = {
            name: views[name].along(at, part) for name, at in (_operand_axes(primitive, axis) or {}).items()
        }
        primitive = primitive.reindexed(lambda view: view.along(axis, part), **operands)  # noqa: B023
    return JointMember(primitive, steps)


def slices_of(
    run: list[Primitive], shared: list[SharedAxis], counts: Shape, private: set[Tensor]
) -> list[JointMember]:
    """`private` results move to local memory. Raises `NotAffineError` if a slice reads another's."""
    slices = []
    homes: dict[Tensor, tuple[View, View]] = {}

    def moved(view: View) -> View:
        return follow(view, *homes[view.tensor]) if view.tensor in homes else view

    for at, whole in enumerate(run):
        primitive, steps = _slice(whole, [common[at] for common in shared], counts)
        home = made = primitive.writes()[0].compact()
        if made.tensor in private:
            order = made.memory_order()
            local = View.of(LocalTensor(tuple(made.shape[axis] for axis in order), made.dtype))
            home = local.transpose([order.index(axis) for axis in range(len(order))])
        homes[made.tensor] = made, home
        slices.append(JointMember(primitive.with_views(moved), steps))
    return slices
