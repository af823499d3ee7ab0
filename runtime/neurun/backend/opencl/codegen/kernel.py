"""A kernel under construction: the builder, with loads, stores and expressions over views."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.code import CodeBuilder, Guard, Index
from neurun.backend.opencl.target import OpenclTarget
from neurun.ir.expr import Expr, walk
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, Store
from neurun.ir.tensor import F16, F32, Shape, Tensor
from neurun.ir.view import POSITIONS, View
from neurun.records import KernelInfo

QUAD = 4  # Elements that one aligned access moves.
OCTET = 8  # The same, of the float16 operands of tensor cores.
MAX_ADDITIONS = 512  # To one running float32 sum. Each may lose 2^-24 of it, and 5e-5 may be lost in all.
MAX_BRANCHES = MAX_ADDITIONS // 2  # The same, where running sums are added to another.
STREAMED_BYTES = 64 << 10  # Larger constants are the first to leave the cache, so that the code stays in it.
POISONABLE = (F16, F32)

Argument = tuple[Tensor, int] | int
"""A place in a tensor, in bytes, or a plain number."""

Steps = dict[Argument, Shape]
"""How many bytes each place moves from one slice to the next, along each axis of the slices."""


class LocalTensor(Tensor):
    """Each work-group has one of its own, in local memory."""

    __slots__ = ()


class TileTask(NamedTuple):
    """Tiles that work-groups run in any order. Tasks with equal `source` share compiled code."""

    info: KernelInfo
    source: str
    arguments: list[Argument]  # The source calls them p0, p1...
    tiles: int
    slots: int  # The most work-groups that should work on it at once.
    scratch_bytes: int
    microseconds: float  # An estimate.
    writes: tuple[View, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [argument[0] for argument in self.arguments if isinstance(argument, tuple)]


Stage = list[TileTask]
"""Tasks that may run at once."""


class Point(NamedTuple):
    """A position in a primitive's shape: for each group of axes, a row-major index over them."""

    parts: tuple[tuple[Sequence[int], Index], ...]
    guard: Guard = ()  # False at the stand-ins that fill the last tile; those compute, but do not store.
    known: Mapping[Expr, str] = {}  # The names of the reductions' results.
    accumulator: str = ""


def quad_width(extent: int) -> int:
    return 1 if extent % QUAD else QUAD


def _is_aligned(address: Index, lanes: int = QUAD) -> bool:
    return not any(factor % lanes for factor in address.terms.values())


def _is_vector(addresses: Sequence[Index], lanes: int = QUAD) -> bool:
    first = addresses[0]
    expected = [(first.terms, first.constant // lanes * lanes + lane) for lane in range(lanes)]
    return _is_aligned(first, lanes) and [(each.terms, each.constant) for each in addresses] == expected


def _misalignment(view: View) -> int:
    """How far a view starts past the pointer that kernels are given for it."""
    return view.offset % (OCTET if view.dtype == F16 else QUAD)


def _may_be_poisoned(tensor: Tensor) -> bool:
    return tensor.dtype in POISONABLE and tensor.data is None and not isinstance(tensor, LocalTensor)


def pointer_of(view: View) -> Argument:
    return view.tensor, (view.offset - _misalignment(view)) * view.dtype.itemsize


class KernelBuilder(CodeBuilder):
    def __init__(self, target: OpenclTarget, tiles: int) -> None:
        super().__init__(target.group, tiles)
        self.target = target
        self._arguments: dict[Argument, int] = {}
        self._writes: dict[View, None] = {}

    def task(
        self, name: str, primitive: Primitive, microseconds: float, flops: int | None = None
    ) -> TileTask:
        work = primitive.flops if flops is None else flops
        info = KernelInfo(name, tuple(sorted(primitive.operators)), work)
        source, tiles = "\n".join(self.lines), self.counts["tile"]
        slots, writes = self.target.slots, tuple(self._writes)
        return TileTask(
            info, source, list(self._arguments), tiles, slots, self.scratch_bytes, microseconds, writes
        )

    def ctype(self, dtype: np.dtype) -> str:
        return scalars.value_type(dtype, self.target)

    def literal(self, value: np.generic) -> str:
        return scalars.literal(value, self.target)

    def _argument(self, argument: Argument) -> str:
        return f"p{self._arguments.setdefault(argument, len(self._arguments))}"

    def _place(self, view: View, address: Index, ctype: str, lanes: int = 1) -> str:
        """The element, or the vector that holds it."""
        start = self._argument(pointer_of(view))
        space, buffer = ("global", "arena") if view.tensor.data is None else ("global const", "weights")
        if isinstance(view.tensor, LocalTensor):
            space, buffer = "local", "(local char*)scratch"
        pointer = f"({space} {scalars.stored_type(view.dtype, self.target)}*)({buffer} + {start})"
        return f"(({space} {ctype}*)({pointer} + {address.variable}))[{address.constant // lanes}]"

    def start(self, view: View) -> Index:
        """The address of a view's first element."""
        return self.zero + _misalignment(view)

    def address(self, view: View, point: Point) -> Index:
        axes = view.axes
        return sum((index.offset([axes[a] for a in group]) for group, index in point.parts), self.start(view))

    def vector_type(self, dtype: np.dtype, lanes: int = QUAD) -> str:
        """Halves and bytes stay packed in words, as tensor cores take them."""
        if dtype == F16 or dtype.itemsize == 1:
            return f"uint{lanes // 2}" if dtype == F16 else "uint"
        return f"{scalars.stored_type(dtype, self.target)}{lanes}"

    def lane(self, dtype: np.dtype, quad: str, lane: int) -> str:
        if dtype == F16:
            return f"from_half({quad}.s{lane // 2} >> {lane % 2 * 16})"
        return f"({self.ctype(dtype)})({quad} >> {lane * 8})" if dtype.itemsize == 1 else f"{quad}.s{lane}"

    def _fetch(self, view: View, address: Index, guard: Guard, fill: str, lanes: int) -> str:
        ctype = (
            self.vector_type(view.dtype, lanes) if lanes > 1 else scalars.stored_type(view.dtype, self.target)
        )
        place = self._place(view, address, ctype, lanes)
        is_large_constant = view.tensor.data is not None and view.tensor.nbytes > STREAMED_BYTES
        if is_large_constant and self.target.ptx and ctype in ("uint4", "float4"):
            place = f"as_{ctype}(load_once(&{place}))"
        fill = self._joined(view.dtype, [fill], lanes) if lanes > 1 else f"({ctype})({fill})"
        return self.let(ctype, f"{' && '.join(guard)} ? {place} : {fill}" if guard else place)

    def load(self, view: View, address: Index, guard: Guard = (), fill: str = "0") -> str:
        """One element, or `fill` where the guard fails. Aligned neighbours share one access."""
        if _is_aligned(address):
            value = self.lane(
                view.dtype, self._fetch(view, address, guard, fill, QUAD), address.constant % QUAD
            )
        else:
            value = self._fetch(view, address, guard, fill, 1)
            value = f"from_half({value})" if view.dtype == F16 else value
        return self.let("float", value) if view.dtype == F16 else value

    def distrust_nan(self, value: str) -> None:
        """Every float that another task stored must reach a value that is passed here. See `poison.py`."""
        if self.target.reaches_host:
            self.let("bool", f"doubt |= isnan({value})")

    def load_vector(self, view: View, places: Sequence[tuple[Index, Guard]], fill: str = "0") -> str:
        """Elements as they are stored, in one value of `vector_type`."""
        lanes = len(places)
        if _is_vector([address for address, _ in places], lanes) and len({guard for _, guard in places}) == 1:
            return self._fetch(view, *places[0], fill, lanes)
        values = [self._fetch(view, address, guard, fill, 1) for address, guard in places]
        return self._joined(view.dtype, values, lanes)

    def _joined(self, dtype: np.dtype, values: list[str], lanes: int = QUAD) -> str:
        ctype = scalars.stored_type(dtype, self.target)
        elements = ", ".join(f"({ctype})({value})" for value in values)
        return f"as_{self.vector_type(dtype, lanes)}(({ctype}{lanes})({elements}))"

    def preload(self, stores: Sequence[Store], points: Sequence[Point], constant: bool) -> None:
        """Starts the loads that stores will need, of constants or of the rest, well before their use."""
        for expr in walk(value for _, value in stores):
            if expr.op is Op.LOAD and (expr.value.tensor.data is not None) == constant:
                for point in points:
                    self.value(expr, point)

    def value(self, root: Expr, point: Point) -> str:
        names = dict(point.known)
        for expr in walk([root], point.known):
            text = self._operation(expr, [names[arg] for arg in expr.args], point)
            names[expr] = self.let(self.ctype(expr.dtype), text)
            if isinstance(expr.value, View) and _may_be_poisoned(expr.value.tensor):
                self.distrust_nan(names[expr])
        return names[root]

    def _operation(self, expr: Expr, args: list[str], point: Point) -> str:
        view = expr.value
        match expr.op:
            case Op.ACCUMULATOR:
                return point.accumulator
            case Op.LOAD if view.tensor is POSITIONS:
                return str(self.address(view, point) + (view.offset - _misalignment(view)))
            case Op.LOAD:
                return self.load(view, self.address(view, point))
            case Op.LOOKUP:
                return self.load(view, self.address(view, point) + Index(self, {args[0]: 1}))
            case Op.CHECKED:
                limit, operator = expr.value
                inside = scalars.is_below(args[0], expr.dtype, limit)
                return f"checked({inside}, FAULT, {self._argument(operator)}) ? {args[0]} : 0"
        return scalars.render(expr, args, self.target)

    def store(self, stores: Sequence[Store], points: Sequence[Point]) -> None:
        """Computes every value before it writes any, so that no load waits behind a store."""
        writes: dict[tuple[Guard, View], list[tuple[Index, str]]] = {}
        for point in points:
            for view, expr in stores:
                is_rounding = expr.op is Op.CAST and (expr.args[0].dtype, expr.dtype) == (F32, F16)
                value = self.value(expr.args[0] if is_rounding else expr, point)
                bits = f"to_half({value})" if view.dtype == F16 else value
                writes.setdefault((point.guard, view), []).append((self.address(view, point), bits))
        if self.target.ptx and any(guard for guard, _ in writes):
            # Or the compiler would move each value's loads under its guard, and they would run in turn.
            for _, value in chain(*writes.values()):
                self.emit(f'asm volatile("" : : "f"((float){value}));')
        for (guard, view), pending in writes.items():
            with self.when(guard):
                while pending:
                    lanes = QUAD if _is_vector([address for address, _ in pending[:QUAD]]) else 1
                    self._write(view, pending[0][0], [value for _, value in pending[:lanes]])
                    del pending[:lanes]

    def scatter(self, store: Store, point: Point) -> None:
        value, distance, wanted = (self.value(expr, point) for expr in store.value.args)
        with self.when((wanted,)):
            address = self.address(store.view, point) + Index(self, {distance: 1})
            self._write(store.view, address, [f"to_half({value})" if store.view.dtype == F16 else value])

    def _write(self, view: View, address: Index, values: list[str]) -> None:
        self._writes[view] = None
        if len(values) == 1:
            place = self._place(view, address, scalars.stored_type(view.dtype, self.target))
            self.emit(f"{place} = {values[0]};")
        else:
            place = self._place(view, address, self.vector_type(view.dtype), QUAD)
            self.emit(f"{place} = {self._joined(view.dtype, values)};")
