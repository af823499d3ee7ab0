"""Scalar expressions: the arithmetic that formulas are written in.

A formula is a Python function over `Expr`. Backends render the resulting graph, and `evaluate` gives
each operation's exact meaning. Operands must have one type; Python numbers take the other operand's.
Integers wrap, and nothing is reassociated or contracted.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from neurun.ir.operations import Combiner, Op, Operation
from neurun.ir.tensor import BOOL, I32, I64, Shape, Tensor
from neurun.ir.view import POSITIONS, View


class Expr:
    __slots__ = ("args", "dtype", "op", "value")
    __array_ufunc__ = None  # Makes `np.float32(2) * expr` come here.

    def __init__(
        self, op: Operation, dtype: np.dtype, args: tuple[Expr, ...] = (), value: Any = None
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.value = value

    def __repr__(self) -> str:
        parts = [*map(repr, self.args), *([] if self.value is None else [str(self.value)])]
        return f"{self.op}({', '.join(parts)})"

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value before the run; use select()")

    def with_view(self, change: Callable[[View], View]) -> Expr:
        """A load or a lookup through a changed view; any other node as it is."""
        if not isinstance(self.value, View) or (view := change(self.value)) is self.value:
            return self
        return Expr(self.op, self.dtype, self.args, view)

    def cast(self, dtype: np.dtype) -> Expr:
        """As in C. A float must fit the integer type that it is truncated to: clamp it first."""
        return self if dtype == self.dtype else Expr(Op.CAST, dtype, (self,))

    def bitcast(self, dtype: np.dtype) -> Expr:
        return Expr(Op.BITCAST, dtype, (self,))

    def __add__(self, other: Operand) -> Expr:
        return self if self._is_neutral(other, 0) else apply(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> Expr:
        return self if self._is_neutral(other, 0) else apply(Op.SUB, self, other)

    def __mul__(self, other: Operand) -> Expr:
        return self if self._is_neutral(other, 1) else apply(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> Expr:
        """Integers truncate, as in C; a zero divisor gives 0."""
        return self if self._is_neutral(other, 1) else apply(Op.DIV, self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return self if self._is_neutral(other, 0) else apply(Op.SHL, self, other)

    def __rshift__(self, other: Operand) -> Expr:
        """Counts, here and in `<<`, must be below the type's width."""
        return self if self._is_neutral(other, 0) else apply(Op.SHR, self, other)

    def __radd__(self, other: Operand) -> Expr:
        return self + other

    def __rmul__(self, other: Operand) -> Expr:
        return self * other

    def __rsub__(self, other: Operand) -> Expr:
        return apply(Op.SUB, other, self)

    def __rtruediv__(self, other: Operand) -> Expr:
        return apply(Op.DIV, other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Expr:
        return apply(Op.XOR, self, other)

    def __invert__(self) -> Expr:
        return self ^ ~self.dtype.type(0)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)

    def __abs__(self) -> Expr:
        return apply(Op.ABS, self)

    def __lt__(self, other: Operand) -> Expr:
        return apply(Op.LT, self, other, result=BOOL)

    def __le__(self, other: Operand) -> Expr:
        return apply(Op.LE, self, other, result=BOOL)

    def __gt__(self, other: Operand) -> Expr:
        return apply(Op.LT, other, self, result=BOOL)

    def __ge__(self, other: Operand) -> Expr:
        return apply(Op.LE, other, self, result=BOOL)

    def equals(self, other: Operand) -> Expr:
        return apply(Op.EQ, self, other, result=BOOL)

    def reduce(self, combine: Combiner) -> Expr:
        """Combines the values along a `Reduction`'s axes."""
        return Expr(Op.REDUCE, self.dtype, (self,), combine)

    def _is_neutral(self, other: Operand, neutral: int) -> bool:
        if isinstance(other, Expr):
            return other.op is Op.CONST and other.dtype == self.dtype and other.value == neutral
        return bool(other == neutral)


Operand = Expr | float | int | np.generic


def scalar(value: Operand, dtype: np.dtype) -> Expr:
    return value if isinstance(value, Expr) else Expr(Op.CONST, dtype, value=dtype.type(value))


def apply(op: Operation, *operands: Operand, result: np.dtype | None = None) -> Expr:
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    (dtype,) = set(dtypes)
    args: Any = operands if len(dtypes) == len(operands) else tuple([scalar(x, dtype) for x in operands])
    return Expr(op, dtype if result is None else result, args)


def load(source: View | Tensor) -> Expr:
    """The element at the current position. It broadcasts to the primitive's shape, as in NumPy."""
    view = source if isinstance(source, View) else View.of(source)
    if view.tensor.data is not None and not any(view.strides) and view.size:
        return scalar(view.tensor.value.flat[view.offset], view.dtype)
    return Expr(Op.LOAD, view.dtype, value=view)


def constant(values: np.ndarray | np.generic) -> Expr:
    return load(Tensor.constant(np.asarray(values)))


def position(shape: Shape, axis: int) -> Expr:
    """The int32 loop index along one axis of a shape."""
    axis %= len(shape)
    axes = [(extent, int(each == axis)) for each, extent in enumerate(shape)]
    return load(View(POSITIONS, (), ()).with_axes(axes))


def lookup(view: View, distance: Expr) -> Expr:
    """The element that lies an int32 `distance` past the view's own. It must be inside the tensor."""
    return Expr(Op.LOOKUP, view.dtype, (distance,), view)


def checked(index: Expr, limit: int, operator: int) -> Expr:
    """The index if it is in [0, limit). Otherwise 0, and the run fails, naming the operator."""
    return Expr(Op.CHECKED, index.dtype, (index,), (limit, operator))


def accumulator(dtype: np.dtype) -> Expr:
    """The sum (or maximum) that a `Contraction` or `Window` has formed for the current position."""
    return Expr(Op.ACCUMULATOR, dtype)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    branches = apply(Op.SELECT, chosen, otherwise)
    return Expr(Op.SELECT, branches.dtype, (condition, *branches.args))


def maximum(first: Operand, second: Operand) -> Expr:
    """The first operand if either is NaN, as in C++; so also `minimum`."""
    return apply(Op.MAX, first, second)


def minimum(first: Operand, second: Operand) -> Expr:
    return apply(Op.MIN, first, second)


def fma(left: Operand, right: Operand, addend: Operand) -> Expr:
    """left * right + addend, rounded once or twice as the device prefers."""
    return apply(Op.FMA, left, right, addend)


def multiply_high(left: Expr, right: Expr, addend: Operand, bits: int) -> Expr:
    """int32((left * right + addend) >> bits) for int32 factors and an int64 addend; bits is 31 or 32."""
    return Expr(Op.MULTIPLY_HIGH, I32, (left, right, scalar(addend, I64)), bits)


def round_product(integer: Expr, factor: Expr) -> Expr:
    """An int32 times a positive float64 constant, in float64; rounded half away and limited to +-2**30.

    It is one operation so that a device without float64 can do it in integers.
    """
    return Expr(Op.ROUND_PRODUCT, I32, (integer, factor))


def _unary(op: Operation) -> Callable[[Expr], Expr]:
    return lambda operand: apply(op, operand)


floor, ceil, round_even, sqrt = map(_unary, (Op.FLOOR, Op.CEIL, Op.ROUND_EVEN, Op.SQRT))
exp, log, tanh, erf, sin, cos = map(_unary, (Op.EXP, Op.LOG, Op.TANH, Op.ERF, Op.SIN, Op.COS))


def fast_exp(operand: Expr) -> Expr:
    """An exponential that may be as far off as rounding its operand once more would put it."""
    return apply(Op.FAST_EXP, operand)


def power(base: Operand, exponent: Operand) -> Expr:
    return apply(Op.POW, base, exponent)


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """Each distinct node once, after its arguments, not entering those that are known."""
    done: dict[Expr, None] = {}
    for root in roots:
        path = [] if root in known else [root]
        while path:
            for arg in path[-1].args:
                if arg not in done and arg not in known:
                    if arg.args:
                        path.append(arg)
                        break
                    done[arg] = None
            else:
                done[path.pop()] = None
    return list(done)


def varying_along(nodes: Iterable[Expr], axes: Sequence[int]) -> set[Expr]:
    """Those of a `walk`'s nodes whose values change along the axes. A reduction's does not."""
    varying: set[Expr] = set()
    for expr in nodes:
        moves = isinstance(expr.value, View) and expr.value.moves_along(axes)
        if expr.op is not Op.REDUCE and (moves or not varying.isdisjoint(expr.args)):
            varying.add(expr)
    return varying


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr], nodes: Sequence[Expr] = ()) -> list[Expr]:
    """Applies a rule to every node, arguments first. Shared nodes stay shared. `nodes` spares the `walk`."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    renewed = new.__getitem__
    for expr in nodes or walk(roots):
        args = expr.args and tuple(map(renewed, expr.args))
        new[expr] = rule(expr if args == expr.args else Expr(expr.op, expr.dtype, args, expr.value))
    return [new[root] for root in roots]
