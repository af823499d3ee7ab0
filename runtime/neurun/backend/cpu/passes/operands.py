"""What several passes ask of an operand: a copy in another form, or its real values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr
from neurun.ir.primitives import Contraction, Primitive, assign
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View


def materialized(view: View, value: Expr, order: Sequence[int] | None = None) -> tuple[list[Primitive], View]:
    """A new tensor to use in place of the view. `value` is an expression over `view.compact()`."""
    shape = view.compact().shape
    order = range(len(shape)) if order is None else order
    copy = View.laid_out(shape, value.dtype, order)
    if view.tensor.data is None:
        return [assign(copy, value)], copy.broadcast_to(view.shape)
    copy.tensor.data = np.ascontiguousarray(np.broadcast_to(evaluate(value), shape).transpose(order))
    return [], copy.broadcast_to(view.shape)


def vector_axis(view: View) -> int:
    """The axis along which its elements lie closest."""
    return view.memory_order()[-1]


def real_weights(contraction: Contraction) -> View:
    """Float weights, with their scales applied."""
    weights, scales = contraction.weights, contraction.scales
    if contraction.dtype != F32 or (weights.dtype == F32 and not scales):
        return weights
    values = weights.compact().array().astype(F32)
    if scales:
        values *= scales.array().repeat(contraction.k_per_tap // scales.shape[0], 0)
    return View.of(Tensor.constant(values)).broadcast_to(weights.shape)


def distinct_weights(contraction: Contraction) -> np.ndarray:
    """`real_weights`, with extent 1 on the batch axes that share them."""
    return real_weights(contraction).compact(contraction.batch_rank).array()
