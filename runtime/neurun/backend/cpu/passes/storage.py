"""Changes how the tensors between kernels are stored, to suit the kernels that read them."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from neurun.backend.cpu.codegen.dots import DOTS, byte_dot
from neurun.backend.cpu.codegen.signs import flipped, fold_flips, shift_of
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.copies import move_tensor
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.reindex import NotAffineError
from neurun.ir.expr import Expr, rewrite
from neurun.ir.primitives import Primitive, Sliding, Store, Window
from neurun.ir.tensor import F32, I8, U8, Tensor
from neurun.ir.view import View

MAX_GROWTH = 1.35


def _is_internal(program: Program, tensor: Tensor) -> bool:
    return tensor not in program.external and bool(program.writers[tensor])


def _better_pitch(pitch: int, target: Target) -> int:
    """In floats: whole vectors if that wastes little, and a line more if pixels would evict each other."""
    whole = pitch + -pitch % target.lanes
    if whole > pitch * MAX_GROWTH:
        return pitch
    return whole + CACHE_LINE // F32.itemsize * (whole * F32.itemsize % target.caches.l1_aliasing_bytes == 0)


def spread_pixels(program: Program, target: Target) -> None:
    """Leaves gaps between the pixels that a window reads and writes."""
    for slot in program.slots():
        for side in (0, 1):
            if not isinstance(window := program[slot], Window):
                break
            view = window.stores[0].view if side else window.source
            tensor, pitch = view.tensor, view.strides[-2]
            if pitch <= 0 or tensor.size % pitch or tensor.dtype != F32 or not _is_internal(program, tensor):
                continue
            if (better := _better_pitch(pitch, target)) != pitch:
                wider = View.of(Tensor((tensor.size // pitch, better), F32)).along(1, slice(pitch))
                with suppress(NotAffineError):
                    move_tensor(program, View.of(tensor, wider.shape), wider)


def flip_signs(program: Program, target: Target) -> None:
    """Bytes are stored with the signedness that the dot product takes, which spares its inner loop a flip."""
    if (dot := byte_dot(target)) is None:
        return
    wanted, sources, fixed = DOTS[dot].source, [], set()
    for each in program.primitives():
        if weights := each.operands.get("weights"):
            sources.append(each.operands["source"].tensor)
            if weights.tensor.data is None:  # Nothing could make up for another zero point.
                fixed |= {sources[-1], weights.tensor}
    twins = {
        tensor: replace(tensor, dtype=wanted)
        for tensor in sources
        if wanted
        and wanted != tensor.dtype in (I8, U8)
        and _is_internal(program, tensor)
        and tensor not in fixed
    }
    for slot in {slot for tensor in twins for slot in program.readers[tensor] | program.writers[tensor]}:
        program[slot] = _on_twins(program[slot], twins)


def _on_twins(primitive: Primitive, twins: dict[Tensor, Tensor]) -> Primitive:
    def twin(view: View) -> View:
        return view._replace(tensor=twins[view.tensor])

    def rule(expr: Expr) -> Expr:
        if isinstance(expr.value, View) and expr.value.tensor in twins:
            return flipped(Expr(expr.op, twin(expr.value).dtype, expr.args, twin(expr.value)))
        return fold_flips(expr)

    values = rewrite((each.value for each in primitive.stores), rule)
    stores = tuple(
        Store(twin(view), flipped(value)) if view.tensor in twins else Store(view, value)
        for view, value in zip(primitive.writes(), values, strict=True)
    )
    if isinstance(primitive, Sliding) and primitive.source.tensor in twins:
        zero = primitive.source_zero + shift_of(primitive.source.dtype)
        return replace(primitive, stores=stores, source=twin(primitive.source), source_zero=zero)
    return replace(primitive, stores=stores)
