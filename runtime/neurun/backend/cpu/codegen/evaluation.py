"""Evaluates a primitive's expressions at one position, for a vector of neighbours along the last axis."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from neurun.backend.cpu.codegen import neon
from neurun.backend.cpu.codegen.arithmetic import has_byte_tables, permute_bytes, render
from neurun.backend.cpu.codegen.kernel import Frame
from neurun.backend.cpu.codegen.loops import power_of_two
from neurun.backend.cpu.llvm.values import Index, Pointer, Value, joined, mangled
from neurun.backend.cpu.operations import CpuOp
from neurun.backend.cpu.primitives import is_table
from neurun.ir.expr import Expr, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Store
from neurun.ir.tensor import BOOL, F32, I32, I64, U8, U64
from neurun.ir.view import POSITIONS, View

MAX_SHUFFLED_STRIDE = 4  # Up to here, loading the whole stretch beats loading each element.


def locate(base: Pointer, strides: Sequence[int], *positions: Sequence[Index]) -> Pointer:
    """The element at the sum of the positions. Outer axes go first, so that their part is shared."""
    f, address, dtype, offset, constant = base
    for position in positions:
        for index, stride in zip(position, strides, strict=False):
            if isinstance(index, int):
                offset += index * stride * dtype.itemsize
            elif stride:
                address = f.address_at(address, dtype, index, stride)
    return Pointer(f, address, dtype, offset, constant)


def _steps(pointer: Pointer, stride: int, lanes: int) -> Value:
    return pointer.function.vector([lane * stride for lane in range(lanes)], I32)


def gather(pointer: Pointer, distances: Value, active: int) -> Value:
    f, lanes = pointer.function, distances.lanes
    zeros = f.constant(0, U8 if pointer.dtype == BOOL else pointer.dtype, lanes)
    addresses = f.pure(f"getelementptr {zeros.pick([0]).type}, {pointer}, {distances}", I64)
    if lanes == 1:
        return Pointer(f, addresses.text, pointer.dtype).load()
    mask, name = f.first_lanes(active, lanes), f"llvm.masked.gather.{mangled(zeros)}.v{lanes}p0"
    f.declarations.add(f"declare {zeros.type} @{name}(<{lanes} x ptr>, {mask.type}, {zeros.type})")
    call = f"call {zeros.type} @{name}(<{lanes} x ptr> {addresses.text}, {mask}, {zeros})"
    return f.effect(call, zeros.dtype, lanes).cast(pointer.dtype)


def load_strided(pointer: Pointer, stride: int, lanes: int, active: int) -> Value:
    if stride == 1 or active == 1:
        return pointer.load(lanes, active)
    if abs(stride) > MAX_SHUFFLED_STRIDE:
        return gather(pointer, _steps(pointer, stride, lanes), active)
    low, span = min(0, (active - 1) * stride), (active - 1) * abs(stride) + 1
    stretch = pointer.at(low).load(power_of_two(span), span)
    return stretch.pick([lane * stride - low if lane < active else -1 for lane in range(lanes)])


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Deals the elements of a power of two of vectors out to as many, like cards."""
    result, lanes = list(vectors), vectors[0].lanes
    for _ in range(len(result).bit_length() - 1):
        pairs = list(zip(result[::2], result[1::2], strict=True))
        result = [
            first.pick(range(parity, 2 * lanes, 2), second) for parity in (0, 1) for first, second in pairs
        ]
    return result


def _words_from_registers(table: Pointer, indices: Value) -> Value:
    """Looks 16 words up among 256: in each 32, and then by the upper bits. A gather takes longer."""
    f, parts = indices.function, [table.of(I32).at(start).load(16) for start in range(0, 256, 16)]
    name = "llvm.x86.avx512.vpermi2var.d.512"
    found = [f.call(name, I32, 16, parts[n], indices, parts[n + 1]) for n in range(0, 16, 2)]
    for bit in (32, 64, 128):
        found = [(indices & bit).equals(0).choose(*found[n : n + 2]) for n in range(0, len(found), 2)]
    return found[0].bitcast(table.dtype)


def _alternate(stores: Sequence[Store]) -> bool:
    """Whether they are two, which write the even and the odd elements of one stretch."""
    if len(stores) != 2 or any(value.op is CpuOp.PREDICATED for _, value in stores):
        return False
    even, odd = (view for view, _ in stores)
    return even.strides[-1] == 2 and odd == even._replace(offset=even.offset + 1)


class VectorPoint:
    """A value that is the same in all lanes stays a scalar until it meets a vector."""

    def __init__(
        self,
        frame: Frame,
        origin: Sequence[Index],
        shift: Sequence[Index],
        active: int,
        known: Mapping[Expr, Value] | None = None,
    ) -> None:
        self.frame = frame
        self.positions = (origin, shift)
        self.active = active
        self.lanes = power_of_two(active)
        self.known = dict(known or {})

    def value(self, expr: Expr) -> Value:
        if expr not in self.known:
            self.compute([expr])
        return self.known[expr]

    def compute(self, roots: Iterable[Expr]) -> None:
        known = self.known
        for expr in walk(roots, known):
            known[expr] = self._render(expr, *map(known.__getitem__, expr.args))

    def perform(self, stores: Sequence[Store]) -> None:
        """A store may overwrite what another one loads, so then all values come first."""
        if self.frame.overwrites:
            self.compute(store.value for store in stores)
        if self.active > 1 and _alternate(stores):
            first, second = (self.value(expr).spread(self.lanes) for _, expr in stores)
            order = [lane // 2 + lane % 2 * self.lanes for lane in range(2 * self.lanes)]
            self.pointer(stores[0].view).store(first.pick(order, second), 2 * self.active)
            return
        for view, expr in stores:
            if expr.op is not CpuOp.PREDICATED:
                self.store(view, self.value(expr))
                continue
            shared, condition, value = expr.args
            self.compute([shared])
            for _ in self.frame.f.when(self.value(condition)):
                self.store(
                    view, VectorPoint(self.frame, *self.positions, self.active, self.known).value(value)
                )

    def pointer(self, view: View) -> Pointer:
        return locate(self.frame.pointer(view), view.strides, *self.positions)

    def load(self, view: View) -> Value:
        if view.tensor is POSITIONS:
            return self._position(view)
        pointer, stride = self.pointer(view), view.strides[-1]
        return load_strided(pointer, stride, self.lanes, self.active) if stride else pointer.load()

    def load_transposed(self, view: View, count: int) -> list[Value]:
        """What `load` gives here and at the next positions along the view's contiguous axis."""
        width, pointer = power_of_two(count), self.pointer(view)
        rows = [
            pointer.at(min(n, self.active - 1) * view.strides[-1]).load(width, count)
            for n in range(self.lanes)
        ]
        if width > self.lanes:
            return [
                row
                for part in zip(*(row.pieces(self.lanes) for row in rows), strict=True)
                for row in _transposed(part)
            ]
        each = self.lanes // width
        return _transposed([joined(rows[n : n + each]) for n in range(0, self.lanes, each)])

    def store(self, view: View, value: Value, distance: Value | None = None) -> None:
        pointer, stride = self.pointer(view), view.strides[-1]
        if distance is not None:
            pointer = pointer.at(distance.cast(I64))
        if stride == 0 or self.active == 1:
            pointer.store(value.pick([0]))
        elif stride == 1:
            pointer.store(value.spread(self.lanes), self.active)
        else:
            for lane in range(self.active):
                pointer.at(lane * stride).store(value.spread(self.lanes).pick([lane]))

    def masked(self, value: Value, filler: float) -> Value:
        """The value in every lane, with the filler in those past the end."""
        value = value.spread(self.lanes)
        if self.active == self.lanes:
            return value
        return self.frame.f.first_lanes(self.active, self.lanes).choose(value, filler)

    def _render(self, expr: Expr, *args: Value) -> Value:
        match expr.op:
            case Op.CONST:
                return self.frame.f.constant(expr.value, expr.dtype)
            case Op.LOAD:
                return self.load(expr.value)
            case Op.LOOKUP:
                return self._lookup(expr.value, args[0])
            case Op.CHECKED:
                return self._checked(args[0], *expr.value)
            case Op.MUL | Op.FMA if self.frame.factors and expr.dtype == F32:
                lanes = max(arg.lanes for arg in args)
                args = (*(self._by_lane(factor, lanes) for factor in args[:2]), *args[2:])
        return render(self.frame.target, expr, *args)

    def _by_lane(self, factor: Value, lanes: int) -> Value:
        if factor.number is None or factor.number not in self.frame.factors:
            return factor
        register, lane = self.frame.factors[factor.number]
        return register.pick([lane] * lanes)

    def _position(self, view: View) -> Value:
        f = self.frame.f
        terms = (
            i * step
            for position in self.positions
            for i, step in zip(position, view.strides, strict=False)
            if step
        )
        first = sum(terms, f.constant(view.offset))
        assert isinstance(first, Value)
        steps = [lane * view.strides[-1] for lane in range(self.lanes)]
        return first.cast(I32) + f.vector(steps, I32) if any(steps) else first.cast(I32)

    def _lookup(self, view: View, distance: Value) -> Value:
        pointer, stride = self.pointer(view), view.strides[-1]
        if distance.lanes == 1 and stride in (0, 1):
            return pointer.at(distance.cast(I64)).load(*((self.lanes, self.active) if stride else ()))
        if is_table(view) and view.dtype.itemsize == 1 and has_byte_tables(self.frame.target):
            return self._from_registers(pointer, distance.cast(U8))
        if (
            is_table(view)
            and view.dtype.itemsize == 4
            and self.frame.target.has_masks
            and distance.lanes >= 16
        ):
            return joined([_words_from_registers(pointer, part) for part in distance.pieces(16)])
        return gather(pointer, distance + _steps(pointer, stride, self.lanes), self.active)

    def _from_registers(self, table: Pointer, indices: Value) -> Value:
        if self.frame.target.is_aarch64:
            return neon.look_up_bytes(table, indices.spread(self.lanes)).cast(table.dtype)
        quarters = [table.of(U8).at(64 * n).load(64) for n in range(4)]
        parts = []
        for part in indices.resized(max(64, self.lanes)).pieces(64):
            low, high = (permute_bytes(quarters[n], quarters[n + 1], part) for n in (0, 2))
            parts.append((part < 128).choose(low, high))
        return joined(parts).resized(self.lanes).cast(table.dtype)

    def _checked(self, index: Value, limit: int, operator: int) -> Value:
        f = self.frame.f
        outside = index.cast(I64).cast(U64) >= limit
        faulty = outside
        if index.lanes > 1:
            faulty = f.call(f"llvm.vector.reduce.or.{mangled(outside)}", BOOL, 1, self.masked(outside, False))
        for _ in f.when(faulty):
            # The earliest operator is the cause of any later fault.
            f.effect(f"atomicrmw umax {self.frame.fault}, i32 {-1 - operator} monotonic", I32)
        return outside.choose(0, index)
