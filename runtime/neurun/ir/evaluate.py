"""Computes expressions in NumPy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from neurun.errors import RangeFault
from neurun.ir.composites import COMPOSITES, expand
from neurun.ir.expr import Expr, rewrite, walk
from neurun.ir.operations import Combiner, Op
from neurun.ir.tensor import F64, I32, I64, Tensor
from neurun.ir.view import POSITIONS, View

Disturb = Callable[[Expr, list[np.ndarray], np.ndarray], np.ndarray]
"""Given a node, its arguments' values and its own, it gives the value to go on with."""


def reduction_identity(combine: Combiner, dtype: np.dtype) -> np.generic:
    """The value that a reduction starts from."""
    if combine in ("add", "mul"):
        return dtype.type(combine == "mul")
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if combine == "max" else np.iinfo(dtype).max)
    if dtype.kind == "b":
        return np.bool_(combine == "min")
    return dtype.type(-np.inf if combine == "max" else np.inf)


_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def addresses(view: View) -> np.ndarray:
    indices = np.indices(view.shape, sparse=True)
    return np.asarray(view.offset + sum(i * step for i, step in zip(indices, view.strides, strict=True)))


def evaluate(
    root: Expr,
    values: Mapping[Tensor, np.ndarray] | None = None,
    axes: tuple[int, ...] = (),
    accumulated: np.ndarray | None = None,
    disturb: Disturb | None = None,
) -> np.ndarray:
    """Computes an expression over whole arrays. Tensors that are not in `values` must be constant.

    Reductions run over `axes` and keep them.
    """
    known = values or {}

    def contents(view: View) -> np.ndarray:
        return view.tensor.value if view.tensor.data is not None else known[view.tensor]

    def compute(expr: Expr, *args: np.ndarray) -> Any:
        if expr.op.compute:
            return expr.op.compute(*args)
        match expr.op:
            case Op.REDUCE:
                working = F64 if expr.dtype.kind == "f" else expr.dtype
                start = reduction_identity(expr.value, expr.dtype)
                return _COMBINERS[expr.value].reduce(args[0], axes, working, keepdims=True, initial=start)
            case Op.CONST:
                return expr.value
            case Op.ACCUMULATOR:
                return accumulated
            case Op.LOAD if expr.value.tensor is POSITIONS:
                return addresses(expr.value)
            case Op.LOAD:
                return expr.value.array(contents(expr.value))
            case Op.LOOKUP:
                return contents(expr.value).reshape(-1)[addresses(expr.value) + args[0]]
            case Op.CHECKED:
                limit, operator = expr.value
                if ((args[0] < 0) | (args[0] >= limit)).any():
                    raise RangeFault(operator)
                return args[0]
            case Op.BITCAST:
                return args[0].view(expr.dtype)
            case Op.MULTIPLY_HIGH:
                return ((args[0].astype(I64) * args[1] + args[2]) >> expr.value).astype(I32)
        raise NotImplementedError(expr.op)

    order = walk([root])
    if any(expr.op in COMPOSITES for expr in order):
        order = walk(rewrite([root], expand))
    uses = Counter(arg for expr in order for arg in expr.args)
    results: dict[Expr, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for expr in order:
            args = [results[arg] for arg in expr.args]
            result = np.asarray(compute(expr, *args)).astype(expr.dtype, copy=False)
            results[expr] = disturb(expr, args, result) if disturb else result
            for arg in expr.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del results[arg]
    return results[order[-1]]
