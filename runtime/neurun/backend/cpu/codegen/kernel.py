"""What all kernels share: their calling convention, and how they tell the scheduler what they touch."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from neurun.backend.cpu.codegen.loops import WorkGrid
from neurun.backend.cpu.codegen.selection import select_instructions
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.primitives import Traits
from neurun.backend.cpu.runtime.records import REGION_BITS, Region
from neurun.backend.cpu.target import Core, Target
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive
from neurun.ir.signature import arguments, signature
from neurun.ir.tensor import I64, Shape, Tensor
from neurun.ir.view import View

P = TypeVar("P", bound=Primitive)


def _cycles_per_vector(primitive: Primitive, core: Core) -> float:
    cycles = {
        Op.CONST: 0.0,
        Op.ACCUMULATOR: 0.0,
        Op.LOAD: 1 / core.loads_per_cycle,
        Op.DIV: core.divide_cycles,
        Op.SQRT: core.sqrt_cycles,
        Op.LOOKUP: core.gather_cycles,
        Op.MULTIPLY_HIGH: core.multiply_high_cycles,
    }
    return sum(cycles.get(e.op, core.operation_cycles) for e in primitive.expressions()) + len(
        primitive.stores
    )


class AccessRange(NamedTuple):
    """For each unit of rows, the addresses [low, high) in a tensor that one view touches."""

    tensor: Tensor
    low: np.ndarray
    high: np.ndarray


class ByteSpan(NamedTuple):
    """Bytes of a tensor."""

    tensor: Tensor
    start: int
    size: int


class CpuKernel(ABC, Generic[P]):
    """A primitive cut into units two ways. A call does a range of `rows` by a range of `columns`.

    Rows follow the activations and columns the weights. No result depends on how the ranges are chosen.
    """

    name: str  # For people only.
    rows: WorkGrid
    columns: WorkGrid
    cycles: float  # An estimate, for the whole.
    likelihood = 1.0  # The share of its work that a run is expected to do.
    occupancy = 1.0  # The share of its rows, from the first on, that a mask is expected to keep.
    shared_bytes: int = 0  # Read again by every unit of rows.
    columns_read_apart = False  # Whether most units of columns read different activations.
    is_fill = False  # Whether it stores one constant, as padding does.
    prefetches = False  # Whether its code awaits `plan_prefetching`, and so the schedule.
    prefetch_slots = 0  # How often its inner loop could prefetch a line for later calls, at least.
    fetches_ahead = False  # Whether two more arguments give the start and the size of bytes to prefetch.
    fetches_next = False  # The same for the weights that its thread reads next.

    def __init__(self, primitive: P, target: Target) -> None:
        self.primitive = select_instructions(primitive, target)
        self.target, self.traits = target, primitive if isinstance(primitive, Traits) else Traits()
        self.flops = primitive.flops
        self.rows = self.columns = WorkGrid(primitive.shape, {})
        self.length = _cycles_per_vector(self.primitive, target.core)
        """Cycles to perform the stores for one vector."""
        self.cycles = (
            self.length * math.prod(primitive.shape[:-1]) * math.ceil(primitive.shape[-1] / target.lanes)
        )

    @abstractmethod
    def emit(self, frame: Frame) -> None: ...

    def plan_prefetching(self, row_units: int, ahead: bool, threads: int) -> None:
        """Told a typical call's units of rows, and whether any call fetches for later ones."""
        self.fetches_ahead = ahead

    def weights_of(self, columns: tuple[int, int]) -> ByteSpan | None:
        """The part of `shared_bytes` that these units read."""
        return None

    @cached_property
    def _starts(self) -> dict[Tensor, int]:
        """Many views of one tensor, as in a Winograd transform, share a pointer."""
        offsets: dict[Tensor, set[int]] = {}
        for view in self.primitive.reads() + self.primitive.writes():
            offsets.setdefault(view.tensor, set()).add(view.offset)
        return {tensor: min(starts) for tensor, starts in offsets.items() if len(starts) > 2}

    def running(self, primitive: P) -> Self:
        """The same kernel on other tensors."""
        twin = copy.copy(self)
        twin.primitive = primitive
        for name in ("_starts", "arguments", "written", "key"):
            vars(twin).pop(name, None)
        return twin

    def start(self, view: View) -> int:
        return self._starts.get(view.tensor, view.offset)

    @cached_property
    def arguments(self) -> list[tuple[Tensor, int]]:
        return arguments(self.primitive, self.start)

    @cached_property
    def written(self) -> set[Tensor]:
        return {view.tensor for view in self.primitive.writes()}

    @cached_property
    def key(self) -> Hashable:
        """Equal for kernels whose code is the same."""
        written = [tensor in self.written for tensor, _ in self.arguments]
        return (
            self.name,
            signature(self.primitive, self.start),
            *written,
            self.fetches_ahead,
            self.fetches_next,
            *self._variant(),
        )

    def _variant(self) -> tuple:
        """The choices that were made from the values of constants, which a signature leaves out."""
        return ()

    def function(self, name: str) -> Function:
        frame = Frame(self, Function(name, self.target, 2, 4, has_blanks=self.target.is_x86))
        self.emit(frame)
        return frame.f

    def source_box(self, first: np.ndarray, last: np.ndarray, view: View) -> tuple[np.ndarray, np.ndarray]:
        """The part of an operand that each box of rows reads. Its further axes are read whole."""
        extra = view.shape[first.shape[1] :]
        zeros = np.zeros((len(first), len(extra)), int)
        return np.hstack([first, zeros]), np.hstack([last, zeros + np.array(extra, int) - 1])

    def access_ranges(self) -> tuple[list[AccessRange], list[AccessRange]]:
        """What each unit of rows reads, constants aside, and what it writes."""
        box = self.rows.boxes()

        def access(view: View, first: np.ndarray, last: np.ndarray, spread: int = 0) -> AccessRange:
            low, high = first @ view.strides, last @ view.strides
            if min(view.strides) < 0:
                backwards = (last - first) @ np.minimum(view.strides, 0)
                low, high = low + backwards, high - backwards
            return AccessRange(view.tensor, low + view.offset, high + (view.offset + spread + 1))

        def together(views: list[View]) -> list[AccessRange]:
            """Those that differ only in their offsets, as in a Winograd transform, make one range."""
            offsets: dict[tuple[Tensor, Shape, Shape], list[int]] = {}
            for view in views:
                offsets.setdefault(view[:3], []).append(view.offset)
            return [access(View(*key, min(at)), *box, max(at) - min(at)) for key, at in offsets.items()]

        operands = [view for view in self.primitive.operands.values() if view.tensor.data is None]
        reads = [access(view, *self.source_box(*box, view)) for view in operands]
        loads = [
            e for e in self.primitive.expressions() if type(e.value) is View and e.value.tensor.data is None
        ]
        reads += together([expr.value for expr in loads if expr.op is not Op.LOOKUP])
        for tensor in (expr.value.tensor for expr in loads if expr.op is Op.LOOKUP):
            reads.append(
                AccessRange(tensor, np.zeros(self.rows.count, int), np.full(self.rows.count, tensor.size))
            )
        return reads, together(self.primitive.writes())


class Frame:
    """A kernel's function while it is being written."""

    def __init__(self, kernel: CpuKernel, f: Function) -> None:
        self.f = f
        self.target = kernel.target
        self._kernel = kernel
        self.factors: dict[float, tuple[Value, int]] = {}  # Constants that lie in a lane of a register.
        table, regions = (
            each.of(dtype)._replace(constant=True)
            for each, dtype in zip(f.pointers, (I64, f.index), strict=True)
        )
        self.first_row, self.end_row, self.first_column, self.end_column = f.indices
        self.fault = regions.at(Region.FAULT).load_pointer()
        self.overwrites = not set(kernel.primitive.writes()).isdisjoint(kernel.primitive.reads())

        def pointer(slot: int, constant: bool) -> Pointer:
            code = table.at(slot).load()
            base = regions.at(code & (1 << REGION_BITS) - 1).load_pointer(constant)
            return base.at(code >> REGION_BITS)

        self._pointers = {
            argument: pointer(slot, argument[0] not in kernel.written)
            for slot, argument in enumerate(kernel.arguments)
        }
        self._table = table
        self._located: dict[tuple[Tensor, int], Pointer] = {}

        def span(slot: int) -> tuple[Pointer, Value]:
            return pointer(slot, True), table.at(slot + 1).load().cast(f.index)

        if kernel.fetches_ahead:
            self.ahead, self.ahead_bytes = span(len(kernel.arguments))
        if kernel.fetches_next:
            self.next_weights, self.next_bytes = span(len(kernel.arguments) + 2 * kernel.fetches_ahead)

    def pointer(self, view: View) -> Pointer:
        if (pointer := self._located.get(place := (view.tensor, view.offset))) is None:
            start = self._kernel.start(view)
            pointer = self._pointers[view.tensor, start].of(view.dtype).at(view.offset - start)
            self._located[place] = pointer
        return pointer

    def is_shared(self, view: View) -> Value:
        """Whether, in this call, it lies where other threads reach it, and not in scratch memory."""
        slot = self._kernel.arguments.index((view.tensor, self._kernel.start(view)))
        return (self._table.at(slot).load() & (1 << REGION_BITS) - 1).differs(Region.SCRATCH)

    def row_units(self) -> Iterator[Index]:
        return self.f.loop(self.end_row, self.first_row) if self._kernel.rows.count > 1 else iter([0])

    def column_units(self) -> Iterator[Index]:
        return (
            self.f.loop(self.end_column, self.first_column) if self._kernel.columns.count > 1 else iter([0])
        )
