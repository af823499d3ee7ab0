"""Leaves out the pixels that no later primitive reads."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from neurun.compiler.primitives.copies import move_tensor
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.reindex import NotAffineError
from neurun.ir.primitives import Slide, Sliding
from neurun.ir.tensor import Tensor
from neurun.ir.view import View


def _thinned(view: View, first: int, steps: list[int]) -> View:
    for axis, step in enumerate(steps, first):
        view = view.along(axis, slice(None, None, step))
    return view


def _with_strided_source(primitive: Sliding) -> Sliding:
    """An axis with one tap and a stride reads only some positions, so its view can say which."""
    steps = [slide.stride if slide.taps == 1 and not slide.before else 1 for slide in primitive.slides]
    slides = tuple(
        Slide() if step > 1 else slide for slide, step in zip(primitive.slides, steps, strict=True)
    )
    return replace(primitive, source=_thinned(primitive.source, primitive.batch_rank, steps), slides=slides)


def skip_unread_pixels(program: Program) -> None:
    """A convolution whose readers all take each n-th pixel, as strided shortcuts do, makes only those."""
    for slot in program.slots(backwards=True):
        maker = program[slot]
        if not isinstance(maker, Sliding):
            continue
        if any(slide.taps == 1 < slide.stride for slide in maker.slides):
            program[slot] = maker = _with_strided_source(maker)
        made, first = maker.stores[0].view, maker.batch_rank
        if len(maker.stores) > 1 or program.producer(made.tensor) != slot:
            continue
        uses = [
            view
            for reader in program.readers[made.tensor]
            for view in program[reader].reads()
            if view.tensor is made.tensor
        ]
        if not uses or any(len(view.shape) != len(made.shape) for view in uses):
            continue
        steps = [
            math.gcd(*(view.strides[axis] for view in uses)) // (made.strides[axis] or 1) or 1
            for axis in range(first, first + len(maker.slides))
        ]
        if max(steps) > 1:
            with suppress(NotAffineError):
                _thin(program, slot, maker, steps)


def _thin(program: Program, slot: int, maker: Sliding, steps: list[int]) -> None:
    kept = _thinned(maker.stores[0].view, maker.batch_rank, steps)
    smaller = View.of(Tensor(kept.shape, kept.dtype))
    move_tensor(program, kept, smaller, but=slot)
    slides = tuple(
        slide._replace(stride=slide.stride * step) for slide, step in zip(maker.slides, steps, strict=True)
    )
    thinner = maker.reindexed(
        lambda view: smaller if view.tensor is kept.tensor else _thinned(view, maker.batch_rank, steps),
        slides=slides,
    )
    program[slot] = _with_strided_source(thinner)
