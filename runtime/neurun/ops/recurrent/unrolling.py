"""Builds the primitives of a recurrence: joined weights, matrix products, and one step repeated in time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from neurun.compiling import checkpoint
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import Expr, accumulator, constant, load
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Primitive, Store, WindowGeometry, assign, store
from neurun.ir.tensor import F32, I8, I32, Tensor
from neurun.ir.view import View
from neurun.ops.base.dynamic_quantization import quantize_rows
from neurun.ops.recurrent.values import is_hybrid, row_scales


def _signed(weights: Tensor) -> Expr:
    """Early converters labelled the int8 weights of hybrid operators as uint8."""
    return load(weights) if weights.dtype == I8 else load(weights).bitcast(I8)


def real(weights: Tensor) -> Expr:
    """The values of float32 or hybrid weights."""
    if weights.dtype == F32:
        return load(weights)
    scales = row_scales(weights).reshape(-1, *[1] * (weights.rank - 1))
    return _signed(weights).cast(F32) * load(Tensor.constant(scales))


def product(
    source: View, weights: Tensor, stores: tuple[Store, ...], dtype: np.dtype = F32, zero: int = 0
) -> Contraction:
    """Rows of `source` times weights of (channels, depth). The stores see the result as the accumulator."""
    columns = View.of(weights).transpose((1, 0)).insert_axis(0)
    shape = (source.shape[0], weights.shape[0])
    return Contraction(shape, stores, source, (WindowGeometry(),), dtype, columns, source_zero=zero)


def rows(tensor: Tensor) -> View:
    return View.of(tensor, (math.prod(tensor.shape[:-1]), tensor.shape[-1]))


class Unroller:
    def __init__(self) -> None:
        self.primitives: list[Primitive] = []

    def add(self, *primitives: Primitive) -> None:
        self.primitives += primitives

    def join(self, parts: Sequence[Tensor], element: Callable[[Tensor], Expr] = load) -> Tensor:
        """Tensors of one shape, end to end. Constants are joined now, and others during the run."""
        values = [element(part) for part in parts]
        if len(parts) == 1 and values[0].op is Op.LOAD:
            return parts[0]
        shape = parts[0].shape
        if all(part.data is not None for part in parts):
            return Tensor.constant(np.concatenate([np.broadcast_to(evaluate(v), shape) for v in values]))
        joined = Tensor((len(parts) * shape[0], *shape[1:]), values[0].dtype)
        slots = View.of(joined, (len(parts), *shape))
        self.add(*(assign(slots.at(0, index), value) for index, value in enumerate(values)))
        return joined

    def float_product(
        self, source: View, parts: Sequence[Tensor], target: View, finish: Callable[[Expr], Expr]
    ) -> list[Primitive]:
        """The primitives that store a finished product with joined float or hybrid weights."""
        if not is_hybrid(parts):
            return [product(source, self.join(parts, real), store(target, finish(accumulator(F32))))]
        weights = self.join(parts, _signed)
        quantizing, quantized, scales, zeros = quantize_rows(source, 1)
        total = accumulator(I32) - load(zeros).cast(I32) * constant(weights.value.sum(1, I32))
        factor = load(scales) * constant(np.concatenate([row_scales(part) for part in parts]))
        return [
            quantizing,
            product(View.of(quantized), weights, store(target, finish(total.cast(F32) * factor)), I32),
        ]

    def recur(
        self, step: Callable[[View, View, View], list[Primitive]], inputs: View, initial: View, outputs: View
    ) -> View:
        """Repeats `step(input, previous output, output)` along axis 0, and gives the last output.

        The step is built once and then moved, so that all its copies share their constants.
        """
        previous = Tensor(initial.shape, initial.dtype)
        template = step(inputs.at(0, 0), View.of(previous), outputs.at(0, 0))
        strides = {view.tensor: view.strides[0] for view in (inputs, outputs)}

        def move(time: int, latest: View, view: View) -> View:
            if view.tensor is previous:
                return latest
            if view.tensor in strides:
                return view._replace(offset=view.offset + time * strides[view.tensor])
            return view

        latest = initial
        for time in range(inputs.shape[0]):
            checkpoint()
            self.add(*(primitive.with_views(partial(move, time, latest)) for primitive in template))
            latest = outputs.at(0, time)
        return latest
