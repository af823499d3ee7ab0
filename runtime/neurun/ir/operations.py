"""The scalar operations that an `Expr` is made of, each with its traits and its meaning in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from neurun.ir.error_function import erf
from neurun.ir.tensor import F64

Combiner = Literal["add", "mul", "max", "min"]
"""How a reduction or a window joins its terms."""


@dataclass(eq=False, repr=False)
class Operation:
    """Declared as an attribute of a class, which names it. A backend declares its own in the same way."""

    compute: Callable[..., Any] | None = None  # Where the arguments' values alone decide the result.
    rounds: bool = False  # A float result may be rounded.
    exact_on_whole: bool = False  # But not if it comes from whole numbers, and fits the mantissa.
    elementary: bool = False  # Backends approximate it, so their last bits differ.

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name.lower()

    def __repr__(self) -> str:
        return self.name


def _arithmetic(compute: Callable[..., Any] | None = None) -> Operation:
    return Operation(compute, rounds=True, exact_on_whole=True)


def _elementary(compute: Callable[..., Any] | None = None) -> Operation:
    return Operation(compute, rounds=True, elementary=True)


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    if dividend.dtype.kind not in "iu":
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


def _round_product(integer: np.ndarray, factor: np.ndarray) -> np.ndarray:
    product = np.clip(integer * factor, -(2.0**30), 2.0**30)
    return np.trunc(product + np.copysign(np.nextafter(0.5, 0), product))


class Op:
    """Those that every backend takes. A remark says what the node's `value` holds."""

    CONST = Operation()  # The number.
    LOAD = Operation()  # A view.
    LOOKUP = Operation()  # A view.
    PLACED = Operation()  # Only as the value of a `Scatter`'s store.
    CHECKED = Operation()  # The limit, and the operator to blame.
    ACCUMULATOR = _arithmetic()
    REDUCE = _arithmetic()  # A `Combiner`.

    ADD = _arithmetic(np.add)
    SUB = _arithmetic(np.subtract)
    MUL = _arithmetic(np.multiply)
    FMA = _arithmetic(lambda left, right, addend: left.astype(F64) * right + addend)
    DIV = Operation(_divide, rounds=True)
    SQRT = Operation(np.sqrt, rounds=True)
    MAX = Operation(lambda first, second: np.where(second > first, second, first))
    MIN = Operation(lambda first, second: np.where(second < first, second, first))
    NEG, ABS = Operation(np.negative), Operation(np.abs)
    FLOOR, CEIL, ROUND_EVEN = Operation(np.floor), Operation(np.ceil), Operation(np.rint)
    AND, OR, XOR = Operation(np.bitwise_and), Operation(np.bitwise_or), Operation(np.bitwise_xor)
    SHL, SHR = Operation(np.left_shift), Operation(np.right_shift)
    LT, LE, EQ = Operation(np.less), Operation(np.less_equal), Operation(np.equal)
    SELECT = Operation(np.where)
    CAST, BITCAST = Operation(np.asarray), Operation()
    MULTIPLY_HIGH = Operation()  # The bits to drop.
    ROUND_PRODUCT = Operation(_round_product)

    EXP, FAST_EXP, LOG = _elementary(np.exp), _elementary(np.exp), _elementary(np.log)
    SIN, COS, TANH = _elementary(np.sin), _elementary(np.cos), _elementary(np.tanh)
    ERF = _elementary(erf)
    POW = _elementary(np.power)

    # `ir.composites` defines these by the others. They stay whole for a backend that has a better way.
    LOGISTIC, GELU = _elementary(), _elementary()
    REQUANTIZE, REQUANTIZE_ONCE = Operation(), Operation()  # An `OutputRange`.


COMBINING: dict[Combiner, Operation] = {"add": Op.ADD, "mul": Op.MUL, "max": Op.MAX, "min": Op.MIN}
