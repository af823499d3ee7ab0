"""The last tiles along an axis may hang over the edge of a convolution's result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from neurun.ir.expr import Expr, position
from neurun.ir.primitives import Contraction
from neurun.ir.tensor import Shape


def is_output(conv: Contraction, shape: Shape, outputs: Shape, corner: Sequence[int] = ()) -> Expr | None:
    """Whether a place in a tile lies in the result; None if it always does.

    `shape` is (*batch, *tiles, ...). The place is the corner, or else runs along the axes after the tiles'.
    """
    conditions = []
    for n, size in enumerate(outputs):
        axis = conv.batch_rank + n
        if (shape[axis] - 1) * size + (corner[n] if corner else size - 1) >= conv.shape[axis]:
            place = corner[n] if corner else position(shape, axis + len(outputs))
            conditions.append(position(shape, axis) * size < conv.shape[axis] - place)
    return reduce(Expr.__and__, conditions) if conditions else None
