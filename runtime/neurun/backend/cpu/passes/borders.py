"""Keeps infinite weights away from padding. Kernels read zeros there, and infinity times zero is NaN."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import and_

import numpy as np

from neurun.compiler.primitives.copies import has_finite_weights
from neurun.compiler.primitives.program import credited
from neurun.compiler.primitives.unfolding import as_reduction, padded
from neurun.ir.expr import Expr, load
from neurun.ir.primitives import Contraction, Primitive, Slide, Sliding
from neurun.ir.tensor import Tensor
from neurun.ir.view import View, ceil_div


def _interior(slide: Slide, outputs: int, extent: int) -> range:
    """The positions whose taps all lie inside the source."""
    first = min(ceil_div(slide.before, slide.stride), outputs)
    end = (extent + slide.before - slide.reach(1)) // slide.stride + 1
    return range(first, min(max(end, first), outputs))


def split_borders(primitive: Primitive) -> list[Primitive]:
    """Where a weight may not be finite, the positions that reach the padding leave those taps out."""
    if not isinstance(primitive, Sliding):
        return [primitive]
    interiors = {
        axis: _interior(slide, primitive.shape[axis], primitive.source.shape[axis])
        for axis, slide in enumerate(primitive.slides, primitive.batch_rank)
    }
    if all(len(each) == primitive.shape[axis] for axis, each in interiors.items()):
        return [primitive]
    if has_finite_weights(primitive):
        return [primitive]
    steps, rest = padded(primitive, 0)
    box = {axis: range(primitive.shape[axis]) for axis in interiors}
    for axis, interior in interiors.items():
        for border in filter(None, (range(interior.start), range(interior.stop, primitive.shape[axis]))):
            part = box | {axis: border}
            steps.append(as_reduction(_within(rest, part), reduce(and_, _inside(primitive, part))))
        if not interior:
            break
        box[axis] = interior
    else:
        steps.append(_within(rest, box))
    return [credited(step, primitive) for step in steps]


def _within(primitive: Sliding, box: dict[int, range]) -> Sliding:
    """Some of the positions of a primitive with no padding."""
    source = primitive.source
    for slide, (axis, positions) in zip(primitive.slides, box.items(), strict=True):
        source = source.along(axis, slice(positions.start * slide.stride, slide.reach(positions.stop)))

    def cut(view: View) -> View:
        for axis, positions in box.items():
            view = view.along(axis, slice(positions.start, positions.stop))
        return view

    return primitive.reindexed(cut, source=source)


def _inside(primitive: Sliding, box: dict[int, range]) -> Iterator[Expr]:
    """For each spatial axis, whether a position's tap meets the source, on the axes of `as_reduction`."""
    count = len(primitive.slides)
    rank = len(primitive.shape) + count + isinstance(primitive, Contraction)
    for slide, (axis, positions) in zip(primitive.slides, box.items(), strict=True):
        reached = np.arange(positions.start * slide.stride, slide.reach(positions.stop)) - slide.before
        flags = Tensor.constant((reached >= 0) & (reached < primitive.source.shape[axis]))
        axes = [(1, 0)] * rank
        axes[axis], axes[axis + count] = (len(positions), slide.stride), (slide.taps, slide.dilation)
        yield load(View.of(flags).with_axes(axes))
