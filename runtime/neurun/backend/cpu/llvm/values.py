"""Typed scalars, vectors and pointers, whose operators write LLVM instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neurun.ir.tensor import BOOL, F32, I32, U8

if TYPE_CHECKING:
    from neurun.backend.cpu.llvm.builder import Function

_FLOAT_NAMES = {2: "half", 4: "float", 8: "double"}


@cache
def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = _FLOAT_NAMES[dtype.itemsize]
    else:
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def _mask(order: tuple[int, ...]) -> str:
    lanes = ", ".join(f"i32 {lane if lane >= 0 else 'poison'}" for lane in order)
    return f"<{len(order)} x i32> {f'<{lanes}>' if any(order) else 'zeroinitializer'}"


@cache
def _repeated(period: int, lanes: int) -> tuple[int, ...]:
    return tuple(lane % period for lane in range(lanes))


class Value:
    """A scalar or a vector in registers. Its operators take Python numbers, and spread scalars to vectors."""

    __slots__ = ("dtype", "function", "lanes", "number", "text", "type")

    def __init__(
        self, function: Function, text: str, dtype: np.dtype, lanes: int = 1, number: float | None = None
    ) -> None:
        self.function = function
        self.text = text
        self.dtype = dtype
        self.lanes = lanes
        self.number = number  # Set if every lane holds this constant.
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def _by_kind(self, floating: str, signed: str, unsigned: str) -> str:
        kind = self.dtype.kind
        return floating if kind == "f" else signed if kind == "i" else unsigned

    def _binary(self, instruction: str, other: Index | float, result: np.dtype | None = None) -> Value:
        function, dtype = self.function, self.dtype if result is None else result
        if isinstance(other, Value) and other.lanes != self.lanes:
            return self.spread(other.lanes)._binary(instruction, other.spread(self.lanes), result)
        if self.lanes == 1 and self.dtype is function.index:
            return function.index_operation(instruction, self, other, dtype)
        if not isinstance(other, Value):
            other = function.constant(other, self.dtype, self.lanes)
        return function.pure(f"{instruction} {self.type} {self.text}, {other.text}", dtype, self.lanes)

    def _operand(self, other: Index | float) -> Value:
        if isinstance(other, Value):
            return other
        f = self.function
        return (
            f.size(int(other)) if self.dtype is f.index and self.lanes == 1 else f.constant(other, self.dtype)
        )

    def __add__(self, other: Index | float) -> Value:
        return self if other == 0 else self._binary(self._by_kind("fadd", "add", "add"), other)

    def __sub__(self, other: Index | float) -> Value:
        return self if other == 0 else self._binary(self._by_kind("fsub", "sub", "sub"), other)

    def __rsub__(self, other: float) -> Value:
        return self._operand(other) - self

    def __mul__(self, other: Index | float) -> Value:
        return self if other == 1 else self._binary(self._by_kind("fmul", "mul", "mul"), other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Index | float) -> Value:
        return self._binary(self._by_kind("fdiv", "sdiv", "udiv"), other)

    def __floordiv__(self, other: Index) -> Value:
        """For indices, which are never negative; so also `%`."""
        if isinstance(other, Value):  # Unless it is frozen, LLVM will not step a pointer by it.
            return self.function.pure(f"freeze {self._binary('udiv', other)}", self.dtype)
        return self if other == 1 else self._binary("udiv", other)

    def __mod__(self, other: Index) -> Value:
        return self._binary("urem", other)

    def divided(self, divisor: int, limit: int) -> tuple[Value, Value]:
        """The quotient and the remainder of an index below the limit. A multiplier can be a blank."""
        if not self.function.has_blanks or divisor * limit > 1 << 31:
            return self // divisor, self % divisor
        quotient = self * -(-(1 << 31) // divisor) >> 31
        return quotient, self - quotient * divisor

    def __and__(self, other: Index) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Index) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Index) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Index) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Index) -> Value:
        return self._binary(self._by_kind("", "ashr", "lshr"), other)

    def __lt__(self, other: Index | float) -> Value:
        return self._binary(self._by_kind("fcmp olt", "icmp slt", "icmp ult"), other, BOOL)

    def __le__(self, other: Index | float) -> Value:
        return self._binary(self._by_kind("fcmp ole", "icmp sle", "icmp ule"), other, BOOL)

    def __gt__(self, other: Index | float) -> Value:
        return self._binary(self._by_kind("fcmp ogt", "icmp sgt", "icmp ugt"), other, BOOL)

    def __ge__(self, other: Index | float) -> Value:
        return self._binary(self._by_kind("fcmp oge", "icmp sge", "icmp uge"), other, BOOL)

    def equals(self, other: Index | float) -> Value:
        return self._binary(self._by_kind("fcmp oeq", "icmp eq", "icmp eq"), other, BOOL)

    def differs(self, other: Index | float) -> Value:
        return self._binary(self._by_kind("fcmp une", "icmp ne", "icmp ne"), other, BOOL)

    def choose(self, chosen: Index | float, otherwise: Index | float) -> Value:
        left, right = self.function.alike(chosen, otherwise, lanes=self.lanes)
        return self.function.pure(f"select {self}, {left}, {right}", left.dtype, left.lanes)

    def minimum(self, other: Index | float) -> Value:
        """This value if either is NaN; so also `maximum`."""
        if self.dtype.kind == "f":
            _, bound = self.function.alike(self, other)
            if self._bounded_at_once(bound, -0.0):
                return self.function.generic("minimum", self, bound)
            return (bound < self).choose(bound, self)
        return self.function.generic(self._by_kind("", "smin", "umin"), self, self._operand(other))

    def maximum(self, other: Index | float) -> Value:
        if self.dtype.kind == "f":
            _, bound = self.function.alike(self, other)
            if self._bounded_at_once(bound, 0.0):
                return self.function.generic("maximum", self, bound)
            return (self < bound).choose(bound, self)
        return self.function.generic(self._by_kind("", "smax", "umax"), self, other)

    def _bounded_at_once(self, bound: Value, zero: float) -> bool:
        """Unlike a comparison, the instruction would give a bound that is NaN, or this zero."""
        if not self.function.float_extremes or bound.number is None or math.isnan(bound.number):
            return False
        return bound.number != 0 or np.signbit(bound.number) != np.signbit(zero)

    def running_maximum(self, term: Value) -> Value:
        """`maximum`, of a value that is not NaN."""
        if self.dtype.kind == "f" and self.function.float_extremes:
            return self.function.generic("maxnum", self, term)
        return self.maximum(term)

    def running_minimum(self, term: Value) -> Value:
        if self.dtype.kind == "f" and self.function.float_extremes:
            return self.function.generic("minnum", self, term)
        return self.minimum(term)

    def cast(self, dtype: np.dtype) -> Value:
        if dtype is self.dtype or dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        wider = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if dtype.kind == "f":
            instruction = self._by_kind("fpext" if wider else "fptrunc", "sitofp", "uitofp")
        elif self.dtype.kind == "f":
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif wider:
            instruction = self._by_kind("", "sext", "zext")
        elif dtype.itemsize < self.dtype.itemsize:
            instruction = "trunc"
        else:
            return Value(self.function, self.text, dtype, self.lanes)
        return self.function.pure(
            f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes
        )

    def bitcast(self, dtype: np.dtype) -> Value:
        """The same bits, in as many lanes of another type as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.function.pure(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def pick(self, order: Sequence[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by the other; -1 for one whose value does not matter."""
        function, count, order = self.function, len(order), tuple(order)
        if self.number is not None and other is None:
            return function.constant(self.number, self.dtype, count)
        if order == _repeated(self.lanes, self.lanes):
            return self
        if self.lanes == 1:
            lanes = max(2, count) if function.is_x86 else 2  # A shuffle that widens is slow to compile.
            vector = function.pure(
                f"insertelement {type_name(self.dtype, lanes)} poison, {self}, i32 0", self.dtype, lanes
            )
            if other is not None:
                vector = function.pure(f"insertelement {vector}, {other}, i32 1", self.dtype, lanes)
            return vector._shuffled(order, None) if count > 2 else vector.pick(order)
        if count == 1 and other is None:
            return function.pure(f"extractelement {self}, i32 {order[0]}", self.dtype)
        return self._shuffled(order, other)

    def _shuffled(self, order: tuple[int, ...], other: Value | None) -> Value:
        operands = f"{self.type} {self.text}, {self.type} {other.text if other else 'poison'}"
        return self.function.pure(f"shufflevector {operands}, {_mask(order)}", self.dtype, len(order))

    def spread(self, lanes: int) -> Value:
        """Repeats a scalar or a short vector."""
        return self if lanes <= self.lanes else self.pick(_repeated(self.lanes, lanes))

    def resized(self, lanes: int) -> Value:
        return self if lanes == self.lanes else self.pick((*range(self.lanes), *[-1] * lanes)[:lanes])

    def pieces(self, lanes: int) -> list[Value]:
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]


Index = Value | int


def joined(parts: Sequence[Value]) -> Value:
    """Equal vectors end to end, filled out to a power of two."""
    while len(parts) > 1:
        width = 2 * parts[0].lanes
        pairs = [
            first.pick(range(width), second) for first, second in zip(parts[::2], parts[1::2], strict=False)
        ]
        parts = pairs + [last.resized(width) for last in parts[2 * len(pairs) :]]
    return parts[0]


class Pointer(NamedTuple):
    """`pointer.at(n)` lies n elements on. Constant distances stay apart, to end up inside instructions."""

    function: Function
    base: str
    dtype: np.dtype
    offset: int = 0  # In bytes.
    constant: bool = False  # Nothing writes there while the function runs, so a load can be reused.

    def at(self, distance: Index) -> Pointer:
        function, base, dtype, offset, constant = self
        if isinstance(distance, int):
            return Pointer(function, base, dtype, offset + distance * dtype.itemsize, constant)
        return Pointer(function, function.address_at(base, dtype, distance, 1), dtype, offset, constant)

    def of(self, dtype: np.dtype) -> Pointer:
        return Pointer(self.function, self.base, dtype, self.offset, self.constant)

    @property
    def _stored(self) -> np.dtype:
        return U8 if self.dtype.kind == "b" else self.dtype

    @property
    def text(self) -> str:
        return self.function.address_past(self.base, self.offset) if self.offset else self.base

    def __str__(self) -> str:
        return f"ptr {self.text}"

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        chosen = self.function.pure(f"select {condition}, {self}, {otherwise}", U8)
        return Pointer(self.function, chosen.text, self.dtype)

    def is_null(self) -> Value:
        return self.function.pure(f"icmp eq {self}, null", BOOL)

    def differs(self, other: Pointer) -> Value:
        return self.function.pure(f"icmp ne {self}, {other.text}", BOOL)

    def precedes(self, other: Pointer) -> Value:
        return self.function.pure(f"icmp ult {self}, {other.text}", BOOL)

    def load_pointer(self, constant: bool = False) -> Pointer:
        emit = self.function.pure if self.constant else self.function.effect
        return Pointer(self.function, emit(f"load ptr, {self}", U8).text, U8, constant=constant)

    def store_pointer(self, pointer: Pointer) -> None:
        self.function.line(f"store {pointer}, {self}")

    def _alignment(self, lanes: int) -> int:
        """On 32-bit Arm, a float that may be unaligned would pass through an integer register."""
        return 4 if self.function.is_armv7 and lanes == 1 and self.dtype == F32 else 1

    def load(self, lanes: int = 1, active: int | None = None) -> Value:
        """Touches only the first `active` elements; the other lanes hold no particular value."""
        function, dtype = self.function, self._stored
        if active is None or active == lanes:
            value = function.load(self, dtype, lanes, self._alignment(lanes))
        elif function.masks and active & (active - 1):
            zeros = function.constant(0, dtype, lanes)
            name = f"llvm.masked.load.{mangled(zeros)}.p0"
            value = function.call(
                name, dtype, lanes, self, function.first_lanes(active, lanes), zeros, pure=self.constant
            )
        else:
            part = self.of(dtype).load(active)
            value = part.pick(
                [min(lane, active) for lane in range(lanes)], function.constant(0, dtype, active)
            )
        return value.cast(self.dtype)

    def load_again(self, lanes: int) -> Value:
        """Into a register of its own, whatever other register holds it already."""
        return self.function.effect(
            f"load volatile {type_name(self.dtype, lanes)}, {self}, align 1", self.dtype, lanes
        )

    def store(self, value: Value, active: int | None = None) -> None:
        function, value = self.function, value.cast(self._stored)
        if active is None or active == value.lanes:
            function.line(f"store {value}, {self}, align {self._alignment(value.lanes)}")
        elif function.masks and active & (active - 1):
            mask = function.first_lanes(active, value.lanes)
            function.perform(f"llvm.masked.store.{mangled(value)}.p0", value, self, mask)
        else:
            self.store(value.pick(range(active)))

    def prefetch(self, nearest: bool = False, to_write: bool = False) -> None:
        """Into the second-level cache, or the first. It may point anywhere."""
        options = (self.function.constant(n, I32) for n in (int(to_write), 2 + nearest, 1))
        self.function.perform("llvm.prefetch.p0", self, *options)


def mangled(value: Value) -> str:
    """A type as the name of an intrinsic spells it."""
    return _mangled(value.dtype, value.lanes)


@cache
def _mangled(dtype: np.dtype, lanes: int) -> str:
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_name(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"
