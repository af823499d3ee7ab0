"""The meaning of each scalar operation, in NumPy."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from neurun.errors import RangeFault
from neurun.ir.expr import REDUCTIONS, Expr, walk
from neurun.ir.tensor import F64, I32, I64, Tensor
from neurun.ir.view import POSITIONS, View

Disturb = Callable[[Expr, list[np.ndarray], np.ndarray], np.ndarray]
"""Given a node, its arguments' values and its own, it gives the value to go on with."""


def reduction_identity(combine: str, dtype: np.dtype) -> np.generic:
    """The value that "add", "mul", "max" or "min" starts from."""
    if combine in ("add", "mul"):
        return dtype.type(combine == "mul")
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if combine == "max" else np.iinfo(dtype).max)
    if dtype.kind == "b":
        return np.bool_(combine == "min")
    return dtype.type(-np.inf if combine == "max" else np.inf)


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    if dividend.dtype.kind not in "iu":
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _round_product(integer: np.ndarray, factor: np.ndarray) -> np.ndarray:
    product = np.clip(integer * factor, -(2.0**30), 2.0**30)
    return np.trunc(product + np.copysign(np.nextafter(0.5, 0), product))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "fma": lambda left, right, addend: left.astype(F64) * right + addend,
    "max": lambda first, second: np.where(second > first, second, first),
    "min": lambda first, second: np.where(second < first, second, first),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "select": np.where,
    "cast": lambda value: value,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round_even": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[F64]),
    "sin": np.sin,
    "cos": np.cos,
    "pow": np.power,
    "round_product": _round_product,
}
_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _addresses(view: View) -> np.ndarray:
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
        if expr.op in REDUCTIONS:
            combine = expr.op.removeprefix("reduce_")
            working = F64 if expr.dtype.kind == "f" else expr.dtype
            start = reduction_identity(combine, expr.dtype)
            return _COMBINERS[combine].reduce(args[0], axes, working, keepdims=True, initial=start)
        match expr.op:
            case "const":
                return expr.value
            case "accumulator":
                return accumulated
            case "load" if expr.value.tensor is POSITIONS:
                return _addresses(expr.value)
            case "load":
                return expr.value.array(contents(expr.value))
            case "lookup":
                return contents(expr.value).reshape(-1)[_addresses(expr.value) + args[0]]
            case "checked":
                limit, operator = expr.value
                if ((args[0] < 0) | (args[0] >= limit)).any():
                    raise RangeFault(operator)
                return args[0]
            case "bitcast":
                return args[0].view(expr.dtype)
            case "multiply_high":
                return ((args[0].astype(I64) * args[1] + args[2]) >> expr.value).astype(I32)
        return _OPERATIONS[expr.op](*args)

    order = walk([root])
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
    return results[root]
