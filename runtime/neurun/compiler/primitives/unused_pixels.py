"""Leaves out the pixels that no later primitive reads."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from neurun.compiler.primitives.copies import move_tensor
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.reindex import NotAffineError
from neurun.ir.primitives import Sliding, WindowGeometry
from neurun.ir.tensor import Tensor
from neurun.ir.view import View


def _thinned(view: View, first: int, periods: list[int]) -> View:
    for axis, period in enumerate(periods, first):
        view = view.along(axis, slice(None, None, period))
    return view


def _with_strided_source(primitive: Sliding) -> Sliding:
    """An axis with one tap and a stride reads only some positions, so its view can say which."""
    periods = [
        geometry.stride if geometry.taps == 1 and not geometry.leading_pad else 1
        for geometry in primitive.geometries
    ]
    geometries = tuple(
        WindowGeometry() if period > 1 else geometry
        for geometry, period in zip(primitive.geometries, periods, strict=True)
    )
    return replace(
        primitive, source=_thinned(primitive.source, primitive.batch_rank, periods), geometries=geometries
    )


def skip_unread_pixels(program: Program) -> None:
    """A convolution whose readers all take each n-th pixel, as strided shortcuts do, makes only those."""
    for slot in program.slots(backwards=True):
        producer = program[slot]
        if not isinstance(producer, Sliding):
            continue
        if any(geometry.taps == 1 < geometry.stride for geometry in producer.geometries):
            program[slot] = producer = _with_strided_source(producer)
        made, first = producer.stores[0].view, producer.batch_rank
        if len(producer.stores) > 1 or program.producer(made.tensor) != slot:
            continue
        uses = [
            view
            for reader in program.readers[made.tensor]
            for view in program[reader].reads()
            if view.tensor is made.tensor
        ]
        if not uses or any(len(view.shape) != len(made.shape) for view in uses):
            continue
        periods = [
            math.gcd(*(view.strides[axis] for view in uses)) // (made.strides[axis] or 1) or 1
            for axis in range(first, first + len(producer.geometries))
        ]
        if max(periods) > 1:
            with suppress(NotAffineError):
                _thin(program, slot, producer, periods)


def _thin(program: Program, slot: int, producer: Sliding, periods: list[int]) -> None:
    kept = _thinned(producer.stores[0].view, producer.batch_rank, periods)
    smaller = View.of(Tensor(kept.shape, kept.dtype))
    move_tensor(program, kept, smaller, but=slot)
    geometries = tuple(
        geometry._replace(stride=geometry.stride * period)
        for geometry, period in zip(producer.geometries, periods, strict=True)
    )
    thinner = producer.reindexed(
        lambda view: smaller if view.tensor is kept.tensor else _thinned(view, producer.batch_rank, periods),
        geometries=geometries,
    )
    program[slot] = _with_strided_source(thinner)
