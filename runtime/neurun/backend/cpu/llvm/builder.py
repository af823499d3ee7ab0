"""A small typed builder of LLVM IR: a function, with its loops, branches and calls.

No optimisation pass runs afterwards, so the builder keeps values in registers itself (loops carry them
through phi nodes) and reuses any value that it has already computed.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from neurun.backend.cpu.llvm.values import Index, Pointer, Value, mangled, type_name
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import BOOL, I32, U8


def _literal(number: float, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return f"0x{struct.pack('>d', float(dtype.type(number))).hex()}"
    return str(int(number))


@dataclass
class _Loop:
    index: Value | None
    scales_index: bool = False  # Whether it computes addresses that take more than the index.


class Function:
    """Takes some pointers and then some indices, and may give an int32 status, which is 0 by default."""

    def __init__(
        self, name: str, target: Target, pointers: int, indices: int = 0, gives_status: bool = False
    ) -> None:
        self.name = name
        self.masks = target.has_masks  # Whether a part of a vector is loaded or stored in one instruction.
        self.float_extremes = target.is_aarch64  # Whether its minimum and maximum can pass NaN on, or over.
        self.is_x86, self.is_armv7 = target.is_x86, target.is_armv7
        self.index = np.dtype(f"i{target.pointer_bytes}")
        self.pointers = [Pointer(self, f"%p{position}", U8) for position in range(pointers)]
        self.indices = [Value(self, f"%i{position}", self.index) for position in range(indices)]
        self.null = Pointer(self, "null", U8)
        self._vector_constraint = "v" if target.is_x86 else "w"
        self._gives_status = gives_status
        self.declarations: set[str] = set()
        self._declared: set[str] = set()
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._known: dict[str, Value] = {}
        self._names = 0
        self._block = "entry"
        self._loop = _Loop(None)  # The latest that was begun.

    def __str__(self) -> str:
        result, end = ("i32", "ret i32 0") if self._gives_status else ("void", "ret void")
        return self._definition(result, [*self.pointers, *self.indices], end)

    @property
    def line_count(self) -> int:
        return len(self._lines)

    def discard(self) -> None:
        """Frees its text now. Its values refer back to it, so that would otherwise await a collection."""
        self._lines.clear()
        self._known.clear()

    def _definition(self, result: str, parameters: Sequence[Value | Pointer], end: str) -> str:
        header = f"define hidden {result} @{self.name}({', '.join(map(str, parameters))}) #0 {{"
        return "\n".join([header, "entry:", *self._entry, *self._lines, end, "}"])

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def effect(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Value:
        self._names += 1
        name = f"%{self._names}"  # LLVM keeps no table of names that are numbers.
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    def pure(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Value:
        known = self._known.get(instruction)
        if known is None:
            known = self._known[instruction] = self.effect(instruction, dtype, lanes)
        return known if known.dtype is dtype else Value(self, known.text, dtype, lanes)

    def address_at(self, base: str, dtype: np.dtype, distance: Value) -> str:
        """On x86 it is frozen, which changes nothing but that LLVM does not retrace it for each access."""
        address = self.pure(f"getelementptr {type_name(dtype)}, ptr {base}, {distance}", U8).text
        if not self.is_x86 or distance is self._loop.index:
            return address
        self._loop.scales_index = True
        return self.pure(f"freeze ptr {address}", U8).text

    def constant(self, number: float, dtype: np.dtype | None = None, lanes: int = 1) -> Value:
        dtype = self.index if dtype is None else dtype
        text = _literal(number, dtype)
        return Value(self, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes, number)

    def vector(self, numbers: Sequence[float], dtype: np.dtype) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        elements = ", ".join(f"{type_name(dtype)} {_literal(number, dtype)}" for number in numbers)
        return Value(self, f"<{elements}>", dtype, len(numbers))

    def loaded_constant(self, number: float, dtype: np.dtype, lanes: int) -> Value:
        """Read from memory each time, into a register of its own."""
        value = self.constant(number, dtype, lanes)
        name = f"@{mangled(value)}.{np.array(number, dtype).tobytes().hex()}"
        self.declarations.add(f"{name} = private constant {value}, align 16")
        return self.effect(f"load volatile {value.type}, ptr {name}, align 16", dtype, lanes)

    def first_lanes(self, active: int, lanes: int) -> Value:
        return self.vector([lane < active for lane in range(lanes)], BOOL)

    def alike(self, *operands: Index | float, lanes: int = 1) -> list[Value]:
        """The operands as values of one type and width."""
        dtype = self.index
        for operand in reversed(operands):
            if isinstance(operand, Value):
                dtype, lanes = operand.dtype, max(lanes, operand.lanes)
        return [x.spread(lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes) for x in operands]

    def _invocation(self, name: str, result: str, arguments: Sequence[Value | Pointer]) -> str:
        if name not in self._declared:
            self._declared.add(name)
            types = ", ".join(each.type if isinstance(each, Value) else "ptr" for each in arguments)
            self.declarations.add(f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(
        self, name: str, dtype: np.dtype, lanes: int, *arguments: Value | Pointer, pure: bool = True
    ) -> Value:
        invocation = self._invocation(name, type_name(dtype, lanes), arguments)
        return (self.pure if pure else self.effect)(invocation, dtype, lanes)

    def perform(self, name: str, *arguments: Value | Pointer) -> None:
        self.line(self._invocation(name, "void", arguments))

    def generic(self, name: str, *operands: Index | float) -> Value:
        """One of LLVM's intrinsics whose operands and result have one type."""
        values = self.alike(*operands)
        return self.call(f"llvm.{name}.{mangled(values[0])}", values[0].dtype, values[0].lanes, *values)

    def invoke(self, function: Pointer, *arguments: Value | Pointer) -> Value:
        """Calls through a pointer. The result means something only if the function gives a status."""
        return self.effect(f"call i32 {function.text}({', '.join(map(str, arguments))})", I32)

    def exit(self, status: Value | int, condition: Value | bool = True) -> None:
        for _ in self.when(condition):
            self.line(f"ret {status if isinstance(status, Value) else self.constant(status, I32)}")
            self._start(self._name())

    def local(self, dtype: np.dtype, count: int) -> Pointer:
        name = f"%{self._name()}"
        self._entry.append(f"{name} = alloca i8, i64 {count * dtype.itemsize}, align 64")
        return Pointer(self, name, dtype)

    def _start(self, block: str) -> None:
        self._block = block
        self.line(f"{block}:")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        """What is computed inside does not dominate what follows, so it is forgotten."""
        before = len(self._known)
        yield
        while len(self._known) > before:
            self._known.popitem()

    def when(self, condition: Value | bool) -> Iterator[None]:
        """`for _ in when(condition):` is an `if`."""
        if isinstance(condition, bool):
            if condition:
                yield None
            return
        body, after = self._name(), self._name()
        self.line(f"br {condition}, label %{body}, label %{after}")
        self._start(body)
        with self._scope():
            yield
        self.line(f"br label %{after}")
        self._start(after)

    def branches(self, condition: Value, carry: list[Value]) -> Iterator[bool]:
        """An `if` and its `else`. Each may replace the items of `carry`."""
        blocks, after, before, ends = (self._name(), self._name()), self._name(), list(carry), []
        self.line(f"br {condition}, label %{blocks[0]}, label %{blocks[1]}")
        for holds, block in zip((True, False), blocks, strict=True):
            self._start(block)
            carry[:] = before
            with self._scope():
                yield holds
            ends.append([f"[{value.text}, %{self._block}]" for value in carry])
            self.line(f"br label %{after}")
        self._start(after)
        carry[:] = [
            self.effect(f"phi {value.type} {', '.join(sources)}", value.dtype, value.lanes)
            for value, *sources in zip(before, *ends, strict=True)
        ]

    def replaced(self, value: Value, condition: Value, compute: Callable[[], Value]) -> Value:
        """The value, or under the condition another, which is computed only then."""
        arrivals = [f"[{value.text}, %{self._block}]"]
        for _ in self.when(condition):
            arrivals.append(f"[{compute().text}, %{self._block}]")
        return self.effect(f"phi {value.type} {', '.join(arrivals)}", value.dtype, value.lanes)

    def forever(self) -> Iterator[str]:
        """An endless loop. It yields the label that `leave` takes."""
        body, after = self._name(), self._name()
        self.line(f"br label %{body}")
        self._start(body)
        with self._scope():
            yield after
        self.line(f"br label %{body}")
        self._start(after)

    def once(self) -> Iterator[str]:
        """A block that `leave` can cut short."""
        for end in self.forever():
            yield end
            self.leave(end, self.constant(True, BOOL))

    def leave(self, label: str, condition: Value) -> None:
        rest = self._name()
        self.line(f"br {condition}, label %{label}, label %{rest}")
        self._start(rest)

    def keep_order(self, vectors: Sequence[Value], registers: Sequence[int] = ()) -> None:
        """Makes later loads wait until these vectors are computed. `registers` are of aarch64."""
        places = [f"{{q{number}}}" for number in registers] or [self._vector_constraint] * len(vectors)
        constraints = ",".join([*places, "~{memory}"])
        self.line(f'call void asm sideeffect "", "{constraints}"({", ".join(map(str, vectors))})')

    def delayed(self, vector: Value) -> Value:
        """The same vector, but what uses it stays behind the last `keep_order`."""
        call = f'call {vector.type} asm sideeffect "", "={self._vector_constraint},0"({vector})'
        return self.effect(call, vector.dtype, vector.lanes)

    def _opaque(self, index: Value) -> Value:
        """On Arm, spares a loop that does not sum LLVM's strength reduction."""
        return self.effect(f'call {index.type} asm "", "=r,0"({index}) nounwind memory(none)', index.dtype)

    def each(self, stop: Index, start: Index = 0) -> Iterator[Index]:
        """A `loop` that may be empty."""
        for _ in self.when(stop > start):
            yield from self.loop(stop, start)

    def loop(
        self, stop: Index, start: Index = 0, step: int = 1, carry: list[Value] | None = None, unroll: int = 1
    ) -> Iterator[Index]:
        """Like `range`, but it must run at least once if a bound is not constant.

        The body may replace the items of `carry`. A loop of at most `unroll` rounds is written out.

        LLVM's strength reduction would be a third of its time. On x86, where an address may hold an index,
        it pays only in an innermost loop that sums and scales its index; a `freeze` hides the others from it.
        """
        if isinstance(start, int) and isinstance(stop, int) and len(range(start, stop, step)) <= unroll:
            yield from range(start, stop, step)
            return
        carried = [] if carry is None else carry
        initial = [*self.alike(start), *carried]
        before, body, after = self._block, self._name(), self._name()
        self.line(f"br label %{body}")
        self._start(body)
        first_phi = len(self._lines)
        index, *carried[:] = [self.effect("phi", value.dtype, value.lanes) for value in initial]
        this = self._loop = _Loop(index)
        with self._scope():
            yield index if carried or self.is_x86 else self._opaque(index)
            following = index + step
            if self.is_x86 and not (carried and this is self._loop and this.scales_index):
                following = self.effect(f"freeze {following}", following.dtype)
            self.line(f"br {following < stop}, label %{body}, label %{after}")
        for line, (first, last) in enumerate(zip(initial, [following, *carried], strict=True), first_phi):
            self._lines[line] += f" {first.type} [{first.text}, %{before}], [{last.text}, %{self._block}]"
        self._start(after)
