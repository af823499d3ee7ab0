"""Passes that remove copies by changing where their neighbours read and write."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from neurun.compiler.primitives.program import Program, with_provenance
from neurun.compiler.primitives.reindex import NotAffineError, follow
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Map, Primitive, Scatter, Sliding, Window, WindowGeometry
from neurun.ir.view import POSITIONS, View, dense_strides


def copied_view(primitive: Primitive) -> View | None:
    """The source of a primitive that only copies."""
    if type(primitive) is not Map or len(primitive.stores) != 1:
        return None
    value = primitive.stores[0].value
    return value.value if value.op is Op.LOAD and value.value.tensor is not POSITIONS else None


def moved(primitive: Primitive, old: View, new: View, keep_channels: bool = True) -> Primitive:
    """The primitive, using the elements of `new` wherever it used those of `old`."""
    shifted = old.strides == new.strides and old.size == old.tensor.size
    indexed = [expr.value for expr in primitive.expressions() if expr.op is Op.LOOKUP]
    if isinstance(primitive, Scatter):
        indexed += primitive.writes()
    if not shifted and any(view.tensor is old.tensor for view in indexed):
        raise NotAffineError

    def change(view: View) -> View:
        if view.tensor is not old.tensor:
            return view
        if shifted:
            return View(new.tensor, view.shape, view.strides, view.offset - old.offset + new.offset)
        return follow(view, old, new)

    result = primitive.with_views(change)
    if keep_channels and isinstance(primitive, Sliding) and isinstance(result, Sliding):
        # Their kernels want channels side by side far more than they mind a copy.
        pairs = zip([primitive.source, *primitive.writes()], [result.source, *result.writes()], strict=True)
        if any(before.strides[-1] == 1 != after.strides[-1] for before, after in pairs):
            raise NotAffineError
    return result


def move_tensor(program: Program, old: View, new: View, keep_channels: bool = True, but: int = -1) -> None:
    """Moves every use of a tensor, or raises `NotAffineError` and moves none."""
    readers, writers, changed = program.readers[old.tensor], program.writers[old.tensor], {}
    # Each of a tensor's many writers may ask in turn, so the user that refused last is asked first.
    for slot in chain([program.last_asked.get(old.tensor, but)], readers, writers):
        if slot != but and slot not in changed and (slot in readers or slot in writers):
            program.last_asked[old.tensor] = slot
            changed[slot] = moved(program[slot], old, new, keep_channels)
    for slot, primitive in changed.items():
        program[slot] = primitive


def read_through_copies(program: Program) -> None:
    """Readers of a reshape, slice or transpose read its source, so that transposes cancel in pairs."""
    for slot in program.slots():
        if (source := copied_view(program[slot])) is not None:
            _forward(program, slot, source)
        else:
            _adopt_source_order(program, slot)
    program.drop_unused()


def _forward(program: Program, slot: int, source: View) -> None:
    copy = program[slot]
    target = copy.stores[0].view
    if program.producer(target.tensor) is None:
        _adopt_source_order(program, slot)
        return
    for reader in list(program.readers[target.tensor]):
        if program.can_delay(slot, reader):
            with suppress(NotAffineError):
                program[reader] = with_provenance(moved(program[reader], target, source), copy)


def _adopt_source_order(program: Program, slot: int) -> None:
    """Lays a result out like the operand that it is made from, so that both are walked in order."""
    primitive = program[slot]
    target = primitive.stores[0].view
    tensor = target.tensor
    loads = [expr.value for expr in primitive.expressions() if expr.op is Op.LOAD]
    sources = [view for view in loads if view.distinct == view.size and view.tensor is not tensor]
    if isinstance(primitive, Sliding) or not sources or tensor in program.external:
        return
    dense = dense_strides(tensor.shape)
    if len(dense) != len(target.shape) or any(
        step not in (0, d) for step, d in zip(target.strides, dense, strict=True)
    ):
        return
    walked = [axis for axis, step in enumerate(target.strides) if step]
    by_source = iter(sorted(walked, key=lambda axis: -abs(sources[0].strides[axis])))
    order = [next(by_source) if axis in walked else axis for axis in range(tensor.rank)]
    if order != sorted(order):
        with suppress(NotAffineError):
            move_tensor(
                program, View.of(tensor), View.laid_out(tensor.shape, tensor.dtype, order, tensor.name)
            )


def fold_padding(program: Program) -> None:
    """A convolution that reads zeros padded around a tensor reads the tensor, and skips those taps."""
    for slot in program.slots():
        reader = program[slot]
        if not (isinstance(reader, Contraction) or (isinstance(reader, Window) and reader.combine == "add")):
            continue
        padded = reader.source.tensor
        writers = program.writers[padded]
        others = (program[each] for each in writers if not _fills(program[each], reader.source_zero))
        copies = list(islice(others, 2))
        if len(copies) != 1 or len(writers) == 1 or (source := copied_view(copies[0])) is None:
            continue
        interior = copies[0].stores[0].view
        if not program.is_written_once(padded) or program.last_writer(source.tensor) > min(writers):
            continue
        # Zeros that the model wrote are terms, and an infinite weight makes them NaN.
        if (before := _margins(reader, interior)) is not None and has_finite_weights(reader):
            geometries = tuple(
                s._replace(leading_pad=s.leading_pad + n)
                for s, n in zip(reader.geometries, before, strict=True)
            )
            if "weights" not in reader.operands:
                sizes = (each[reader.batch_rank : -1] for each in (reader.shape, source.shape))
                geometries = tuple(map(WindowGeometry.trimmed, geometries, *sizes))
            program[slot] = with_provenance(replace(reader, source=source, geometries=geometries), copies[0])
    program.drop_unused()


def has_finite_weights(primitive: Sliding) -> bool:
    """Whether that is known when compiling."""
    weights = primitive.operands.get("weights")
    if weights is None or weights.dtype.kind != "f":
        return True
    return weights.tensor.data is not None and bool(np.isfinite(weights.compact().array()).all())


def _fills(primitive: Primitive, number: int) -> bool:
    return isinstance(primitive, Map) and all(
        v.op is Op.CONST and v.value == number for _, v in primitive.stores
    )


def _margins(reader: Sliding, interior: View) -> list[int] | None:
    """Where a box starts on each spatial axis of the reader's source, if it spans all its other axes."""
    whole = reader.source
    if len(whole.shape) != len(interior.shape) or whole.offset or whole.size != whole.tensor.size:
        return None
    if any(step not in (0, full) for step, full in zip(interior.strides, whole.strides, strict=True)):
        return None
    spatial = range(reader.batch_rank, len(whole.shape) - 1)
    if any(n != whole.shape[axis] for axis, n in enumerate(interior.shape) if axis not in spatial):
        return None
    return [interior.offset // step % n if step else 0 for n, step in (whole.axes[axis] for axis in spatial)]


def write_in_place(program: Program) -> None:
    """A tensor that is copied whole into another, as by CONCATENATION or PAD, is made there instead."""
    for slot in program.slots(backwards=True):
        copy = program[slot]
        if (source := copied_view(copy)) is None:
            continue
        tensor, target = source.tensor, copy.stores[0].view
        producer = program.last_writer(tensor)
        if tensor in program.external or tensor is target.tensor or not 0 <= producer <= slot:
            continue
        if not source.size == source.distinct == tensor.size or not program.is_written_once(target.tensor):
            continue
        with suppress(NotAffineError):
            move_tensor(program, source, target, but=slot)
            del program[slot]
            program[producer] = with_provenance(program[producer], copy)
