"""Prepares what an attention's scores take besides their products, once for all the layers that share it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from neurun.backend.cpu.codegen.attention.tiling import has_few_queries
from neurun.backend.cpu.primitives import FusedAttention
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.program import Program
from neurun.ir.expr import Expr, load, maximum, rewrite, scalar, walk
from neurun.ir.interpreter import interpret
from neurun.ir.operations import Op
from neurun.ir.primitives import Map, Primitive, Reduction, store
from neurun.ir.signature import arguments, signature
from neurun.ir.tensor import BOOL, F32, Shape, Tensor
from neurun.ir.view import POSITIONS, View, ceil_div

P = TypeVar("P", bound=Primitive)

HIDING_GAP = 1e30  # A key whose mask is so far below the row's greatest has no share, whatever its product.
_GENTLE = (Op.ACCUMULATOR, Op.ADD, Op.SUB, Op.NEG, Op.MAX, Op.MIN, Op.SELECT, Op.TANH)


def without_uniform_constants(primitive: P) -> P:
    """Converters write a mask that hides nothing as zeros, and may repeat heads by a product with ones."""

    def rule(expr: Expr) -> Expr:
        if expr.op is Op.LOAD and expr.value.tensor.data is not None:
            values = expr.value.compact().array()
            return scalar(values.flat[0], expr.dtype) if (values == values.flat[0]).all() else expr
        return expr.args[0] + expr.args[1] if expr.op is Op.ADD else expr

    return primitive.with_values(rule)


def _views(value: Expr) -> list[View]:
    return [expr.value for expr in walk([value]) if isinstance(expr.value, View)]


def _extents(value: Expr, shape: Shape) -> Shape:
    """The shape, with 1 on the axes along which the value stays the same."""
    views = _views(value)
    return tuple(n if any(view.strides[axis] for view in views) else 1 for axis, n in enumerate(shape))


def _within(value: Expr, shape: Shape) -> Expr:
    def cut(view: View) -> View:
        return view.with_axes(list(zip(shape, view.strides, strict=True)))

    return rewrite([value], lambda expr: expr.with_view(cut))[0]


def _from_product(score: Expr) -> set[Expr]:
    found: set[Expr] = set()
    for expr in walk([score]):
        if expr.op is Op.ACCUMULATOR or not found.isdisjoint(expr.args):
            found.add(expr)
    return found


def _mask_of(score: Expr) -> Expr | None:
    """The score of a product of zero, if other products move it only in proportion."""
    for expr in _from_product(score):
        factors = expr.args if expr.op is Op.MUL else expr.args[1:] if expr.op is Op.DIV else ()
        if expr.op not in _GENTLE and all(each.op is not Op.CONST for each in factors):
            return None
    return rewrite([score], lambda expr: scalar(0, F32) if expr.op is Op.ACCUMULATOR else expr)[0]


class Masks:
    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._target = program, target
        self._known: dict[Hashable, Tensor] = {}
        self._added: list[Primitive] = []
        self._slot = 0

    def prepared(self, attention: FusedAttention, slot: int) -> tuple[list[Primitive], FusedAttention]:
        """The attention, and the primitives that must come before it."""
        self._added, self._slot = [], slot
        mask = _mask_of(attention.score)
        if mask is not None and attention.key_block < _extents(mask, attention.shape)[-2]:
            attention = replace(attention, visible=self._visible(mask, attention))
        varying = _from_product(attention.score)
        terms = [arg for expr in walk([attention.score]) if expr in varying for arg in expr.args]
        laid_out = {
            term: self._laid_out(term, attention)
            for term in terms or [attention.score]
            if term not in varying and _views(term)
        }
        attention = _with_terms(attention, laid_out)
        return [replace(each, operators=attention.operators) for each in self._added], attention

    def _made(self, primitives: list[Primitive]) -> Tensor:
        """The tensor that these write: a constant if it can be, or one that an earlier layer has made."""
        result = primitives[0].stores[0].view.tensor
        read = {view.tensor for each in primitives for view in each.reads()}
        key: Hashable = tuple(
            (signature(each), *((tensor is result or tensor, start) for tensor, start in arguments(each)))
            for each in primitives
        )
        if any(self._program.last_writer(tensor) >= self._slot for tensor in read):
            key = result  # A later layer would read other values.
        if self._known.setdefault(key, result) is result:
            checks = any(expr.op is Op.CHECKED for each in primitives for expr in each.expressions())
            if checks or any(tensor.data is None for tensor in read):
                self._added += primitives
            else:
                result.data = interpret(primitives, {})[result]
        return self._known[key]

    def _laid_out(self, term: Expr, attention: FusedAttention) -> Expr:
        """A term of the score, as one load whose elements lie side by side as the kernel's lanes do."""
        rank = len(attention.shape)
        along = rank - 2 if has_few_queries(attention, self._target) else rank - 3
        if term.op is Op.LOAD and term.value.tensor is not POSITIONS and term.value.strides[along] in (0, 1):
            return term
        shape = _extents(term, attention.shape)
        view = View.laid_out(shape, term.dtype, sorted(range(rank), key=lambda axis: axis == along))
        tensor = self._made([Map(shape, store(view, _within(term, shape)))])
        return load(view._replace(tensor=tensor).broadcast_to(attention.shape))

    def _visible(self, mask: Expr, attention: FusedAttention) -> View | None:
        """Whether each query sees any key of each block. A NaN hides nothing."""
        shape = _extents(mask, attention.shape)
        *rows, keys, _ = shape
        axis, size, mask = len(rows), attention.key_block, _within(mask, shape)
        greatest = Tensor((*rows, 1, 1), F32)
        finite = maximum(mask.reduce("max"), np.finfo(F32).min)
        greatest = self._made([Reduction(shape, store(greatest, finite), (axis,))])
        gap = (mask - load(View.of(greatest).broadcast_to(shape))) * attention.beta
        order = [*range(axis - 1), axis, axis - 1, axis + 1]
        flags = View.laid_out((*rows, ceil_div(keys, size), 1), BOOL, order)
        whole, rest = divmod(keys, size)
        parts = [(0, whole, size), (whole, 1, rest)] if rest else [(0, whole, size)]
        tensor = self._made([_any_in_blocks(~(gap < -HIDING_GAP), flags, size, *part) for part in parts])
        if tensor.data is not None and tensor.data.all():
            return None
        return flags._replace(tensor=tensor).broadcast_to((*attention.shape[:-2], *flags.shape[-2:]))


def _any_in_blocks(seen: Expr, flags: View, spacing: int, first: int, count: int, length: int) -> Primitive:
    def blocks(view: View) -> View:
        *rows, (_, stride), _ = view.axes
        return view.with_axes([*rows, (count, spacing * stride), (length, stride)], first * spacing * stride)

    (value,) = rewrite([seen], lambda expr: expr.with_view(blocks))
    shape = (*flags.shape[:-2], count, length)
    target = flags.along(-2, slice(first, first + count))
    return Reduction(shape, store(target, value.reduce("max")), (len(shape) - 1,))


def _with_terms(attention: FusedAttention, terms: dict[Expr, Expr]) -> FusedAttention:
    new = dict(terms)
    for expr in walk((value for _, value in attention.stores), terms):
        new[expr] = Expr(expr.op, expr.dtype, tuple(new[arg] for arg in expr.args), expr.value)
    return replace(attention, stores=tuple(each._replace(value=new[each.value]) for each in attention.stores))
