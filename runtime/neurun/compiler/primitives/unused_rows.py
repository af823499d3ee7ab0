"""Leaves out the rows that no later primitive reads, as where a classifier takes one token's result."""

from __future__ import annotations

import math
from contextlib import suppress

from neurun.compiler.primitives.copies import move_tensor, moved
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.reindex import NotAffineError, follow
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Map, Primitive, Reduction, WindowGeometry
from neurun.ir.view import View

Use = tuple[View, View]  # How a result is read, and how it was written.


def skip_unread_rows(program: Program) -> None:
    """Goes backwards, since a primitive that makes fewer rows reads fewer too."""
    for slot in program.slots(backwards=True):
        for axis in _independent_axes(program[slot]):
            if not (uses := _partial_uses(program, slot)):
                break
            with suppress(NotAffineError):
                extent, part = program[slot].shape[axis], _read_part(uses, axis)
                # A small saving is not worth kernels of another shape.
                if 2 * len(range(extent)[part]) <= extent:
                    _narrow(program, slot, axis, part)


def _independent_axes(primitive: Primitive) -> list[int]:
    """Those along which each position reads only the same position of its operands."""
    if isinstance(primitive, Contraction):
        plain = [True] * primitive.batch_rank + [each == WindowGeometry() for each in primitive.geometries]
        sizes = zip(plain, primitive.shape, primitive.source.shape, strict=False)
        return [axis for axis, (is_plain, made, read) in enumerate(sizes) if is_plain and made == read > 1]
    if not isinstance(primitive, Map | Reduction):
        return []
    summed = primitive.axes if isinstance(primitive, Reduction) else ()
    return [axis for axis, extent in enumerate(primitive.shape) if extent > 1 and axis not in summed]


def _partial_uses(program: Program, slot: int) -> list[Use]:
    """All uses of its results; but none if it must run whole."""
    uses = []
    for made in program[slot].writes():
        if program.producer(made.tensor) != slot:
            return []
        for reader in program.readers[made.tensor]:
            for view in program[reader].reads():
                if view.tensor is made.tensor:
                    if view.distinct >= made.distinct:
                        return []
                    uses.append((view, made))
    # A bad index is an error in any row.
    return [] if any(expr.op is Op.CHECKED for expr in program[slot].expressions()) else uses


def _read_part(uses: list[Use], axis: int) -> slice:
    """The least slice of the producer's axis that holds all that is read."""
    positions = [
        follow(
            read, made, View(made.tensor, made.shape, tuple(int(n == axis) for n in range(len(made.shape))))
        )
        for read, made in uses
    ]
    start, stop = min(each.span[0] for each in positions), max(each.span[1] for each in positions)
    step = math.gcd(*(n for each in positions for n in (each.offset - start, *each.strides)))
    return slice(start, stop, step or 1)


def _narrow(program: Program, slot: int, axis: int, part: slice) -> None:
    producer = program[slot]
    operands = {}
    if isinstance(producer, Contraction):
        operands["source"] = producer.source.along(axis, part)
        if axis < producer.batch_rank:
            operands["weights"] = producer.weights.along(axis, part)
    narrower = producer.reindexed(lambda view: view.along(axis, part), **operands)
    kept = [view.compact() for view in narrower.writes()]
    moves = [(old, View.laid_out(old.shape, old.dtype, old.memory_order())) for old in kept]
    for old, new in moves:  # Nothing changes unless all of them can.
        narrower = moved(narrower, old, new, keep_channels=False)
        for reader in program.readers[old.tensor]:
            moved(program[reader], old, new)
    for old, new in moves:
        move_tensor(program, old, new, but=slot)
    program[slot] = narrower
