"""What happens to a tile of sums while it is still in registers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from neurun.backend.cpu.codegen.evaluation import VectorPoint
from neurun.backend.cpu.codegen.kernel import CpuKernel, Frame
from neurun.backend.cpu.codegen.loops import power_of_two
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Pointer, Value, joined
from neurun.backend.cpu.primitives import Gemm, Stencil, ungated
from neurun.ir.expr import Expr, accumulator
from neurun.ir.operations import Op
from neurun.ir.tensor import Tensor
from neurun.ir.view import View

S = TypeVar("S", Gemm, Stencil)
Row = tuple[Index, list[Value]]  # Its place in the tile, and its sums.
SIDE_BY_SIDE = 16  # Floats. Four of Arm's vectors hide the latency of a multiply-add.


def peel_bias(primitive: S, correction: np.ndarray) -> S:
    """Adds the correction to what the sums start from, and the epilogue's first term if it is constant."""
    users = [e for e in primitive.expressions() if any(arg.op is Op.ACCUMULATOR for arg in e.args)]
    start = correction + primitive.bias.compact().array() if primitive.bias else correction
    if (
        len(users) == 1
        and users[0].op is Op.ADD
        and all(s.value.op is not Op.ACCUMULATOR for s in primitive.stores)
    ):
        term = users[0].args[users[0].args[0].op is Op.ACCUMULATOR]
        values = _by_column(term)
        # All the pixels of a stencil's tile start alike.
        if values is not None and (isinstance(primitive, Gemm) or math.prod(values.shape[:-1]) == 1):
            start = start + values
            primitive = primitive.with_values(lambda e: accumulator(e.dtype) if e is users[0] else e)
    bias = View.of(Tensor.constant(start.astype(primitive.dtype))).broadcast_to(primitive.shape)
    return replace(primitive, bias=bias if start.any() else None)


def _by_column(term: Expr) -> np.ndarray | None:
    if term.op is Op.CONST:
        return np.asarray(term.value)
    if (
        term.op is not Op.LOAD
        or term.value.tensor.data is None
        or term.value.distinct > term.value.shape[-1] * 64
    ):
        return None
    return term.value.compact().array()


def _waits_for_terms(kernel: CpuKernel) -> bool:
    """On Arm a polynomial takes several vectors side by side, and the registers that the tile would hold."""
    terms = sum(expr.op is Op.FMA for expr in kernel.primitive.expressions())
    return kernel.target.is_aarch64 and terms > 3


def finish_tile(
    frame: Frame, kernel: CpuKernel, origin: Sequence[Index], sums: list[list[Value]], width: int
) -> None:
    """Performs the stores for `sums[row][vector]`. Rows lie on the last axis but one."""
    is_crowded = _waits_for_terms(kernel) and width >= SIDE_BY_SIDE
    most = 0 if is_crowded else frame.target.unrolling.epilogue_cycles * kernel.likelihood
    unrolled = len(sums) == 1 or kernel.length * len(sums) * len(sums[0]) <= most
    finish_rows(frame, kernel, origin, enumerate(sums) if unrolled else _in_a_loop(frame.f, sums), width)


def _in_a_loop(f: Function, sums: list[list[Value]]) -> Iterator[Row]:
    lanes = sums[0][0].lanes
    pitch = len(sums[0]) * lanes
    spilled = f.local(sums[0][0].dtype, len(sums) * pitch)
    for place, total in enumerate(total for vectors in sums for total in vectors):
        spilled.at(place * lanes).store(total)
    return stored_rows(spilled, len(sums), pitch, lanes)


def stored_rows(start: Pointer, count: int, pitch: int, lanes: int) -> Iterator[Row]:
    for row in start.function.loop(count):
        yield row, [start.at(row * pitch).at(column).load(lanes) for column in range(0, pitch, lanes)]


def finish_rows(
    frame: Frame, kernel: CpuKernel, origin: Sequence[Index], rows: Iterable[Row], width: int
) -> None:
    stores = ungated(kernel.primitive)
    leaves = [expr for expr in kernel.primitive.expressions() if expr.op is Op.ACCUMULATOR]
    most = 4 // min(4, min(store.view.dtype.itemsize for store in stores))
    waits = _waits_for_terms(kernel)
    for row, vectors in rows:
        done, lanes = 0, vectors[0].lanes
        while done < len(vectors):
            count = min(SIDE_BY_SIDE // lanes if waits else most, power_of_two(len(vectors) - done + 1) // 2)
            active = min(count * lanes, width - done * lanes)
            total = joined(vectors[done : done + count]).resized(power_of_two(active))
            shift = [*[0] * (len(origin) - 2), row, done * lanes]
            VectorPoint(frame, origin, shift, active, dict.fromkeys(leaves, total)).perform(stores)
            done += count
