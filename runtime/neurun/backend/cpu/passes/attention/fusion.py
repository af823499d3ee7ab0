"""Replaces each attention by one primitive."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from neurun.backend.cpu.codegen.attention.tiling import key_block, query_tile
from neurun.backend.cpu.codegen.loops import store_views
from neurun.backend.cpu.passes.attention.masks import Masks, without_uniform_constants
from neurun.backend.cpu.passes.attention.matching import find_attention
from neurun.backend.cpu.passes.attention.packing import pack_operands
from neurun.backend.cpu.passes.attention.sources import MODEST_SCALES, read_past_apart, through_copies
from neurun.backend.cpu.primitives import FusedAttention
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.reindex import NotAffineError
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive
from neurun.ir.tensor import Tensor
from neurun.ir.view import join_axes, regrouped


def fuse_attention(
    primitives: list[Primitive], external: Sequence[Tensor], target: Target
) -> list[Primitive]:
    if not any(isinstance(each, Contraction) and each.weights.tensor.data is None for each in primitives):
        return primitives
    program = Program(primitives, external)
    masks, before = Masks(program, target), {}
    for slot in program.slots():
        try:
            attention = find_attention(program, slot)
        except NotAffineError:
            continue
        if attention:
            attention = through_copies(program, slot, attention)
            attention = _with_query_axis(_with_scale_in_beta(without_uniform_constants(attention)))
            attention = replace(attention, key_block=key_block(attention, target))
            before[slot], attention = masks.prepared(attention, slot)
            program[slot] = replace(attention, query_tile=query_tile(attention, target))
    # What only the masks' new primitives read must stay.
    program.external |= {view.tensor for made in before.values() for each in made for view in each.reads()}
    program.drop_unused()
    for slot in program.slots():
        if isinstance(fused := program[slot], FusedAttention):
            with suppress(NotAffineError):
                read_past_apart(program, slot, fused)
    primitives = [each for slot in program.slots() for each in (*before.get(slot, ()), program[slot])]
    return [part for each in primitives for part in pack_operands(each, target)]


def _with_scale_in_beta(attention: FusedAttention) -> FusedAttention:
    """The softmax multiplies anyway, so a score that is only a multiple of the product need not."""
    score = attention.score
    if score.op not in (Op.MUL, Op.DIV) or [each.op for each in score.args] != [Op.ACCUMULATOR, Op.CONST]:
        return attention
    if not MODEST_SCALES[0] <= (factor := float(score.args[1].value)) <= MODEST_SCALES[1]:
        return attention
    beta = attention.beta * (factor if score.op is Op.MUL else 1 / factor)
    return replace(attention.with_score(score.args[0]), beta=beta)


def _with_query_axis(attention: FusedAttention) -> FusedAttention:
    """The queries become the most rows that share keys and values: for one token, a group of heads."""
    rank, shared = len(attention.shape), (attention.keys, attention.values)
    moving = [axis for axis in range(rank - 2) if any(view.strides[axis] for view in shared)]
    views = [attention.queries, *shared, *store_views(attention)]
    groups = join_axes(views, [axis for axis in range(rank - 2) if axis not in moving]) or [[]]
    groups.sort(key=lambda group: math.prod(attention.shape[axis] for axis in group))
    axes = [*join_axes(views, moving), *groups, [rank - 2], [rank - 1]]
    return attention.over_rows(lambda view: regrouped(view, axes))
