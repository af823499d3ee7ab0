"""A small typed builder of LLVM IR: a function, with its loops, branches and calls.

No optimisation pass runs afterwards, so the builder keeps values in registers itself (loops carry them
through phi nodes) and reuses any value that it has already computed.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from neurun.backend.cpu.llvm.templates import LARGEST_INDEX, blank
from neurun.backend.cpu.llvm.values import Index, Pointer, Value, mangled, type_name
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import BOOL, F16, F32, I16, I32, U8

# Smaller numbers make shorter or faster instructions, and follow from the form of a kernel.
_LEAST_BLANK, _LEAST_BLANK_OFFSET = 2, 256
_LEAST_BLANK_STEPS = {"add": 65, "mul": 1025}  # For what changes in each round of a loop.
_ROUNDED_LOCALS = range(1024, 16385)
_STAGGER = 320  # Bytes, so that neighbours on the stack do not lie whole pages apart.
_INFINITY_BITS = 0x7F800000
_TAKING_BLANKS = {"add", "sub", "mul", "icmp slt", "icmp sle", "icmp sgt", "icmp sge"}


def _literal(number: float, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return f"0x{struct.pack('>d', number if type(number) is dtype.type else dtype.type(number)).hex()}"
    return str(int(number))


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", F32.type(number)), "little")


@dataclass
class _OpenLoop:
    index: Value | None
    stepping: set[str]  # If it sums: its index, and what is computed from that.
    is_innermost: bool = True
    scales_index: bool = False  # Whether it computes addresses that take more than the index.


class Function:
    """Takes some pointers and then some indices, and may give an int32 status, which is 0 by default."""

    def __init__(
        self,
        name: str,
        target: Target,
        pointers: int,
        indices: int = 0,
        gives_status: bool = False,
        has_blanks: bool = False,
    ) -> None:
        self.name = name
        self.has_blanks = has_blanks  # Whether its sizes and its scalar floats are left for `templates`.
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
        self._locals: dict[str, int] = {}  # Their bytes.
        self._lines: list[str] = []
        self._known: dict[Hashable, Value] = {}
        self._names = 0
        self._block = "entry"
        self._loop = _OpenLoop(None, set())  # The innermost that is open.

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
        stack = (f"{name} = alloca i8, i64 {size}, align 64" for name, size in self._locals.items())
        return "\n".join([header, "entry:", *stack, *self._lines, end, "}"])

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

    def index_operation(self, instruction: str, left: Value, right: Index | float, result: np.dtype) -> Value:
        """Notes what changes with the loop, and leaves a blank for a number that may differ."""
        stepping = self._loop.stepping
        if isinstance(right, Value):
            operand, steps = right.text, left.text in stepping or right.text in stepping
        else:
            steps = left.text in stepping
            least = _LEAST_BLANK_STEPS.get(instruction, _LEAST_BLANK) if steps else _LEAST_BLANK
            operand = self._index(right, least) if instruction in _TAKING_BLANKS else str(int(right))
        value = self.pure(f"{instruction} {left.type} {left.text}, {operand}", result)
        if steps:
            stepping.add(value.text)
        return value

    def size(self, number: int) -> Value:
        """An index that may differ among the functions of one template."""
        return Value(self, self._index(number, _LEAST_BLANK), self.index)

    def _index(self, number: float, least: int) -> str:
        is_blank = self.has_blanks and least <= abs(number) <= LARGEST_INDEX
        return blank(int(number), "i64") if is_blank else str(int(number))

    def address_at(self, base: str, dtype: np.dtype, index: Value, stride: int) -> str:
        """On x86 it is frozen, which changes nothing but that LLVM does not retrace it for each access."""
        key, loop = (base, dtype, index.text, stride), self._loop
        if (address := self._known.get(key)) is None:
            distance = index * stride
            element = type_name(U8 if dtype == BOOL else dtype)
            address = self.effect(f"getelementptr {element}, ptr {base}, {distance}", U8)
            if self.is_x86 and distance is not loop.index:
                loop.scales_index |= distance.text in loop.stepping
                address = self.effect(f"freeze ptr {address.text}", U8)
            self._known[key] = address
        return address.text

    def address_past(self, base: str, offset: int) -> str:
        """A blank ends up inside an instruction only if it is added in that instruction's block."""
        key = base, offset, self.has_blanks and self._block
        if (address := self._known.get(key)) is None:
            distance = offset if base in self._locals else self._index(offset, _LEAST_BLANK_OFFSET)
            address = self._known[key] = self.effect(f"getelementptr i8, ptr {base}, i64 {distance}", U8)
        return address.text

    def load(self, pointer: Pointer, dtype: np.dtype, lanes: int, alignment: int) -> Value:
        """A constant is loaded once, though its address may be spelled anew in each block."""
        key = pointer.base, pointer.offset, dtype, lanes
        if not pointer.constant or (value := self._known.get(key)) is None:
            instruction = f"load {type_name(dtype, lanes)}, ptr {pointer.text}, align {alignment}"
            value = self.effect(instruction, dtype, lanes)
            if pointer.constant:
                self._known[key] = value
        return value

    def constant(self, number: float, dtype: np.dtype | None = None, lanes: int = 1) -> Value:
        dtype = self.index if dtype is None else dtype
        if lanes > 1:
            return Value(self, f"splat ({type_name(dtype)} {_literal(number, dtype)})", dtype, lanes, number)
        if self.has_blanks and dtype == F32 and 0 < (bits := _bits(number)) < _INFINITY_BITS:
            return Value(self, f"bitcast (i32 {blank(bits, 'i32')} to float)", dtype, 1, number)
        return Value(self, _literal(number, dtype), dtype, 1, number)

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
                dtype = operand.dtype
                if operand.lanes > lanes:
                    lanes = operand.lanes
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
        first, *_ = values = self.alike(*operands)
        invocation = self._invocation(f"llvm.{name}.{mangled(first)}", first.type, values)
        return self.pure(invocation, first.dtype, first.lanes)

    def invoke(self, function: Pointer, *arguments: Value | Pointer) -> Value:
        """Calls through a pointer. The result means something only if the function gives a status."""
        return self.effect(f"call i32 {function.text}({', '.join(map(str, arguments))})", I32)

    def exit(self, status: Value | int, condition: Value | bool = True) -> None:
        for _ in self.when(condition):
            self.line(f"ret {status if isinstance(status, Value) else self.constant(status, I32)}")
            self._start(self._name())

    def local(self, dtype: np.dtype, count: int) -> Pointer:
        name = f"%{self._name()}"
        size = count * dtype.itemsize
        if self.has_blanks and size in _ROUNDED_LOCALS:  # A template's frame must suit other sizes too.
            size = (1 << (size - 1).bit_length()) + _STAGGER
        self._locals[name] = size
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
        if self.is_armv7 and vector.dtype == F16:  # LLVM has no registers for them, and would abort.
            return self.delayed(vector.bitcast(I16)).bitcast(F16)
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
        outer, this = self._loop, _OpenLoop(index, {index.text} if carried else set())
        outer.is_innermost, self._loop = False, this
        with self._scope():
            yield index if carried or self.is_x86 else self._opaque(index)
            following, self._loop = (
                self.effect(f"add {index}, {self._index(step, _LEAST_BLANK_STEPS['add'])}", index.dtype),
                outer,
            )
            if self.is_x86 and not (this.is_innermost and this.scales_index):
                following = self.effect(f"freeze {following}", following.dtype)
            self.line(f"br {following < stop}, label %{body}, label %{after}")
        for line, (first, last) in enumerate(zip(initial, [following, *carried], strict=True), first_phi):
            self._lines[line] += f" {first.type} [{first.text}, %{before}], [{last.text}, %{self._block}]"
        self._start(after)
