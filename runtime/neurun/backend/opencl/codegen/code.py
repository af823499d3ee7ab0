"""The builder that kernels are written with: scoped values, loops and index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from neurun.ir.tensor import Shape
from neurun.ir.view import POSITIONS, View, ceil_div, join_axes, regrouped

Guard = tuple[str, ...]
"""Conditions that must all hold. One that is known to hold is left out."""


@lru_cache(1024)
def _joined(axes: tuple[tuple[int, int], ...]) -> tuple[Shape, Shape]:
    view = View(POSITIONS, (), ()).with_axes(axes)
    view = regrouped(view, join_axes([view], range(len(axes))))
    return view.shape, view.strides


class Index:
    """An int32 as a constant plus multiples of named values whose ranges are known.

    The form tells which bounds checks are needless, and which addresses are aligned neighbours.
    """

    __slots__ = ("code", "constant", "terms")

    def __init__(self, code: CodeBuilder, terms: dict[str, int], constant: int = 0) -> None:
        self.code = code
        self.terms = {name: factor for name, factor in terms.items() if factor}
        self.constant = constant

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.code, self.terms, self.constant + other)
        terms = self.terms | {name: self.terms.get(name, 0) + f for name, f in other.terms.items()}
        return Index(self.code, terms, self.constant + other.constant)

    def __mul__(self, scale: int) -> Index:
        return Index(self.code, {name: f * scale for name, f in self.terms.items()}, self.constant * scale)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """Of an index with no negative part."""
        whole = {name: f // divisor for name, f in self.terms.items() if f % divisor == 0}
        quotient = Index(self.code, whole, self.constant // divisor)
        rest = self + quotient * -divisor
        if rest.bounds[1] < divisor:
            return quotient, rest
        # Dividing in units of the common factor lets neighbouring elements share one division.
        unit = math.gcd(divisor, *rest.terms.values())
        units = Index(self.code, {name: f // unit for name, f in rest.terms.items()}, rest.constant // unit)
        divisor //= unit
        high = self.code.index(f"(uint)({units}) / {divisor}u", units.bounds[1] // divisor + 1)
        low = self.code.index(f"(uint)({units}) % {divisor}u", divisor)
        return quotient + high, low * unit + rest.constant % unit

    def digits(self, extents: Sequence[int]) -> list[Index]:
        """The position that a row-major index stands for. The first digit takes any excess."""
        rest, found = self, []
        for extent in extents[:0:-1]:
            rest, digit = divmod(rest, extent)
            found.append(digit)
        return [rest, *found[::-1]][: len(extents)]

    def offset(self, axes: Sequence[tuple[int, int]]) -> Index:
        """How far a row-major index over (extent, stride) axes lies from their first element."""
        extents, strides = _joined(tuple(axes))
        return self.code.dot(self.digits(extents), strides)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        ends = [factor * (self.code.counts[name] - 1) for name, factor in self.terms.items()]
        return self.constant + sum(min(e, 0) for e in ends), self.constant + sum(max(e, 0) for e in ends)

    def within(self, limit: int) -> Guard:
        low, high = self.bounds
        return () if low >= 0 and high < limit else (f"(uint)({self}) < {limit}u",)

    def clamped(self, limit: int) -> tuple[Index, Guard]:
        """An index that is safe to read at, and whether it is the one asked for."""
        guard = self.within(limit)
        return (self.code.index(f"min({self}, {limit - 1})", limit) if guard else self), guard

    @property
    def variable(self) -> str:
        """All but the constant, as one name."""
        parts = [name if f == 1 else f"{name} * {f}" for name, f in sorted(self.terms.items())]
        return self.code.let("int", " + ".join(parts)) if parts else "0"

    def __str__(self) -> str:
        if not self.terms:
            return str(self.constant)
        return f"{self.variable} + {self.constant}" if self.constant else self.variable


class CodeBuilder:
    """The statements that one work-item runs for one tile.

    They may use `thread`, `tile`, `scratch` (local memory) and the macro `AWAIT`, which the launch defines.
    """

    def __init__(self, group: int, tiles: int) -> None:
        self.lines: list[str] = []
        self.counts = {"thread": group, "tile": tiles}
        self.scratch_bytes = 0
        self.zero = Index(self, {})
        self.thread = Index(self, {"thread": 1})
        self.tile = Index(self, {"tile": int(tiles > 1)})
        self._scopes: list[dict[tuple[str, str], str]] = [{}]

    def emit(self, statement: str) -> None:
        self.lines.append("  " * len(self._scopes) + statement)

    def declare(self, ctype: str, value: str) -> str:
        """A new variable. Use it for what is assigned later, or read from something that is."""
        name = f"v{len(self.lines)}"
        self.emit(f"{ctype} {name} = {value};")
        return name

    def let(self, ctype: str, value: str) -> str:
        """Names a value that never changes. Asking for it again gives the same name."""
        if value.isidentifier() and value in self.counts:
            return value
        for scope in self._scopes:
            if name := scope.get((ctype, value)):
                return name
        name = self._scopes[-1][ctype, value] = self.declare(ctype, value)
        return name

    def index(self, value: str, count: int) -> Index:
        """Names an int that lies in [0, count)."""
        if count == 1:
            return self.zero
        name = self.let("int", value)
        self.counts[name] = count
        return Index(self, {name: 1})

    def dot(self, position: Sequence[Index], strides: Shape) -> Index:
        return sum((index * stride for index, stride in zip(position, strides, strict=True)), self.zero)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(f"{header} {{")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.emit("}")

    @contextmanager
    def when(self, guard: Guard) -> Iterator[None]:
        if guard:
            with self.block(f"if ({' && '.join(guard)})"):
                yield
        else:
            yield

    @contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        if count == 1:
            yield self.zero
            return
        name = f"i{len(self.lines)}"
        self.counts[name] = count
        self.emit("#pragma unroll 1")
        with self.block(f"for (int {name} = 0; {name} < {count}; ++{name})"):
            yield Index(self, {name: 1})

    @contextmanager
    def batches(self, count: int, most: int) -> Iterator[list[Index]]:
        """A loop of several iterations at a time, so that their loads overlap. It may pass `count`."""
        rounds = ceil_div(count, most)
        size = ceil_div(count, rounds)
        with self.loop(rounds) as turn:
            yield [turn * size + each for each in range(size)]

    def local(self, ctype: str, nbytes: int) -> str:
        """The work-group's shared memory, as an array. Every call gives the same bytes."""
        self.scratch_bytes = max(self.scratch_bytes, nbytes)
        return f"((local {ctype}*)scratch)"

    def barrier(self) -> None:
        self.emit("barrier(CLK_LOCAL_MEM_FENCE);")

    def await_inputs(self) -> None:
        """Every kernel calls this once. Before it, only constants may be touched."""
        self.emit("AWAIT;")
