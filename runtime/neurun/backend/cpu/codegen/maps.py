"""Elementwise kernels."""

from __future__ import annotations

from collections.abc import Iterator

from neurun.backend.cpu.codegen import neon
from neurun.backend.cpu.codegen.evaluation import MAX_SHUFFLED_STRIDE, VectorPoint
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import WorkGrid, nest, store_views, vectors
from neurun.backend.cpu.llvm.values import Index, Value, joined
from neurun.backend.cpu.operations import CpuOp
from neurun.backend.cpu.primitives import gate_of, is_table, ungated
from neurun.backend.cpu.target import Target
from neurun.ir.expr import Expr, varying_along, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Map
from neurun.ir.tensor import F16, F32
from neurun.ir.view import ceil_div, join_axes, regrouped

MAX_HELD_FACTORS = 32
UNIT_SPAN = 2048  # Elements. A unit that lay across many rows of an image would hinder depth-first tiling.


def vector_lanes(kernel: CpuKernel) -> int:
    """How many elements to take at once: several registers' worth, so that the narrowest type fills one."""
    sizes = [view.dtype.itemsize for view in store_views(kernel.primitive) if view.strides[-1]]
    registers = max(4 // min(sizes, default=4), 32 // kernel.target.vector_bytes, 1)
    if kernel.target.is_aarch64 and kernel.length < kernel.target.unrolling.map_cycles / 4:
        registers = 4  # Its addresses take instructions of their own.
    widest = max(expr.dtype.itemsize for expr in kernel.primitive.expressions())
    if all(expr.dtype == F16 for expr in varying_along(kernel.primitive.expressions(), [-1])):
        widest = F16.itemsize
    is_short = kernel.length < kernel.target.unrolling.map_cycles
    packs_bytes = kernel.target.is_aarch64 and 1 in sizes and widest <= 4  # It narrows whole registers best.
    return kernel.target.lanes * (registers if is_short or packs_bytes else max(1, 4 // widest))


def in_memory_order(primitive: Map) -> Map:
    views = store_views(primitive)
    groups = join_axes(views, views[0].memory_order()) or [[]]
    if (gate := gate_of(primitive)) is not None and regrouped(gate.value, groups).strides[-1]:
        groups.append([])  # All lanes must go the same way.
    return primitive.reindexed(lambda view: regrouped(view, groups))


class MapKernel(CpuKernel[Map]):
    def __init__(self, primitive: Map, target: Target) -> None:
        super().__init__(in_memory_order(primitive), target)
        values = [store.value.op for store in primitive.stores]
        self.is_fill = values == [Op.CONST]
        plain = "fill" if self.is_fill else "copy" if values == [Op.LOAD] else "elementwise"
        self.name = self.traits.label or plain
        self.lanes = vector_lanes(self)
        shape = self.primitive.shape
        if self._transposed_loads():
            self.lanes = target.lanes
            self.rows = WorkGrid(shape, dict.fromkeys(range(len(shape) - 1), 1) | {self._across: self.lanes})
            return
        # A unit is whole inner axes, and a part of the next one.
        room = max(1, int(target.overheads.map_unit / self.length) * target.lanes // self.lanes)
        self._cut, step = len(shape) - 1, room * self.lanes
        while self._cut and step >= shape[self._cut] and self._span(self._cut) <= UNIT_SPAN:
            room //= ceil_div(shape[-1], self.lanes) if self._cut == len(shape) - 1 else shape[self._cut]
            self._cut, step = self._cut - 1, max(room, 1)
        if self._cut < len(shape) - 1:
            step = max(1, min(step, UNIT_SPAN // abs(self.primitive.stores[0].view.strides[self._cut])))
        self.rows = WorkGrid(shape, dict.fromkeys(range(self._cut), 1) | {self._cut: step})

    def _span(self, axis: int) -> int:
        return self.primitive.shape[axis] * abs(self.primitive.stores[0].view.strides[axis])

    def _transposed_loads(self) -> list[Expr]:
        """Loads that run along another axis than the stores do. They are read in squares and transposed."""
        loads = [
            e
            for e in self.primitive.expressions()
            if e.op is Op.LOAD and abs(e.value.strides[-1]) > MAX_SHUFFLED_STRIDE
        ]
        loads = [expr for expr in loads if 1 in expr.value.strides and expr.value.tensor.shape]
        if not loads or self.length > self.target.unrolling.map_cycles or gate_of(self.primitive) is not None:
            return []
        self._across = loads[0].value.strides.index(1)
        return [expr for expr in loads if expr.value.strides[self._across] == 1]

    def emit(self, frame: Frame) -> None:
        transposed = self._transposed_loads()
        walker = self._pixels if transposed and self._interleaves(transposed) else self._squares
        if self.target.is_aarch64:
            self._hold_table(frame)
            self._hold_factors(frame)
        for unit in frame.row_units():
            origin = self.rows.origin(unit)
            for point in walker(frame, origin, transposed) if transposed else self._points(frame, origin):
                point.perform(ungated(self.primitive))

    def _hold_table(self, frame: Frame) -> None:
        """Loads one table of bytes, which fills half the registers, ahead of all loops."""
        views = [e.value for e in self.primitive.expressions() if e.op is Op.LOOKUP and e.dtype.itemsize == 1]
        if len(views) == 1 and is_table(views[0]):
            neon.table_registers(frame.pointer(views[0]))

    def _hold_factors(self, frame: Frame) -> None:
        """Four to a register. A transform has too many for one each, so LLVM would keep remaking them."""
        products = [e for e in self.primitive.expressions() if e.op in (Op.MUL, Op.FMA) and e.dtype == F32]
        factors = (arg for each in products for arg in each.args[:2] if arg.op is Op.CONST)
        numbers, lanes = (
            sorted({float(each.value) for each in factors if abs(each.value) > 0}),
            self.target.lanes,
        )
        if lanes <= len(numbers) <= MAX_HELD_FACTORS:
            for first in range(0, len(numbers), lanes):
                held = numbers[first : first + lanes]
                register = frame.f.delayed(frame.f.vector((held * lanes)[:lanes], F32))
                frame.factors |= {number: (register, lane) for lane, number in enumerate(held)}

    def _vectors(self, frame: Frame, length: int) -> Iterator[tuple[Index, int]]:
        return vectors(frame.f, length, self.lanes, unroll=2 if self.length < 8 else 1)

    def _points(self, frame: Frame, origin: list[Index]) -> Iterator[VectorPoint]:
        f, shape, cut = frame.f, self.primitive.shape, self._cut
        outer: list[Index] = [0] * cut
        if cut == len(shape) - 1:
            for length in self.rows.sizes(f, cut, origin[cut]):
                yield from self._along_row(frame, origin, outer, length)
            return
        left, step = shape[cut] - origin[cut], self.rows.box[cut]
        for index in f.loop(left.minimum(step) if isinstance(left, Value) and shape[cut] % step else step):
            for inner in nest(f, shape[cut + 1 : -1]):
                yield from self._along_row(frame, origin, [*outer, index, *inner], shape[-1])

    def _along_row(
        self, frame: Frame, origin: list[Index], shift: list[Index], length: int
    ) -> Iterator[VectorPoint]:
        head = VectorPoint(frame, origin, shift, 1)
        gate = gate_of(self.primitive)
        for _ in frame.f.when(True if gate is None else head.value(gate)):
            head.compute(self._constant_in_row())
            for start, active in self._vectors(frame, length):
                yield VectorPoint(frame, origin, [*shift, start], active, head.known)

    def _constant_in_row(self) -> list[Expr]:
        """What need not be computed again for each vector, and is safe to compute regardless."""
        nodes = walk(store.value for store in ungated(self.primitive))
        if any(expr.op is CpuOp.PREDICATED for expr in nodes):
            return []
        varying = varying_along(nodes, [-1])
        return [expr for expr in nodes if expr not in varying]

    def _interleaves(self, loads: list[Expr]) -> bool:
        """Whether a few planes become the channels of pixels that all other views find end to end."""
        *outer, channels = self.primitive.shape
        others = set(store_views(self.primitive)).difference(expr.value for expr in loads)
        is_dense = all(view.strides[-2:] in ((0, 0), (channels, 1)) for view in others)
        return channels <= MAX_SHUFFLED_STRIDE and self._across == len(outer) - 1 and is_dense

    def _pixels(self, frame: Frame, origin: list[Index], loads: list[Expr]) -> Iterator[VectorPoint]:
        for count in self.rows.sizes(frame.f, self._across, origin[self._across]):
            point = VectorPoint(frame, origin, [], count * self.primitive.shape[-1])
            for expr in loads:
                start, (channels, stride), lanes = point.pointer(expr.value), expr.value.axes[-1], self.lanes
                planes = joined([start.at(n * stride).load(lanes, count) for n in range(channels)])
                order = [n * lanes + pixel for pixel in range(count) for n in range(channels)]
                point.known[expr] = planes.pick(order).resized(point.lanes)
            yield point

    def _squares(self, frame: Frame, origin: list[Index], loads: list[Expr]) -> Iterator[VectorPoint]:
        rank, across = len(self.primitive.shape), self._across
        for height in self.rows.sizes(frame.f, across, origin[across]):
            for start, active in self._vectors(frame, self.primitive.shape[-1]):
                corner = VectorPoint(frame, origin, [*[0] * (rank - 1), start], active)
                transposed = {expr: corner.load_transposed(expr.value, height) for expr in loads}
                for row in range(height):
                    shift: list[Index] = [row if axis == across else 0 for axis in range(rank - 1)]
                    known = {expr: rows[row] for expr, rows in transposed.items()}
                    yield VectorPoint(frame, origin, [*shift, start], active, known)
