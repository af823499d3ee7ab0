"""Reductions over windows along any axes, which JAX and PyTorch exporters leave for unusual pools."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neurun.ir.expr import apply, load
from neurun.ir.graph import Graph, Node
from neurun.ir.operations import COMBINING, Combiner
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import BOOL, F16, F32, I32, Shape, Tensor
from neurun.ir.view import View
from neurun.limits import check_shape
from neurun.ops.base.common import NUMBERS, narrowed, require_same_type
from neurun.ops.base.formula import Formula
from neurun.ops.base.movement import counted, element, require_single
from neurun.ops.base.operator import option, require
from neurun.ops.movement.stablehlo_indexing import StablehloPad, combiner_of
from neurun.ops.reduction.reduce import reduced, reduction


class WindowReduction(Formula, types=(*NUMBERS, BOOL)):
    """Input 1 is the value that each reduction starts from."""

    @property
    def combiner(self) -> str:
        raise NotImplementedError

    def windows(self, node: Node) -> Sequence[Sequence[int]]:
        """Their sizes, strides and dilations."""
        raise NotImplementedError

    def padding_node(self, node: Node) -> Node | None:
        return None

    def source(self, node: Node) -> Tensor:
        padding = self.padding_node(node)
        return padding.output if padding else node.inputs[0]

    def infer(self, node: Node) -> list[Shape]:
        require_same_type(*node.inputs[:2], node.output)
        require_single(node.inputs[1])
        require(self.combiner != "replace", "it has no function to reduce by")
        require(node.output.dtype == BOOL or self.combiner not in ("and", "or"), "its function takes bool")
        source, lists = self.source(node), self.windows(node)
        fits = source.rank and all(len(each) == source.rank and min(each) > 0 for each in lists)
        require(fits, f"it needs a positive size, stride and dilation for each axis of {source}")
        axes = zip(source.shape, *lists, strict=True)
        return [
            tuple(max((extent - (size - 1) * gap - 1) // stride + 1, 0) for extent, size, stride, gap in axes)
        ]

    def definition(self, node: Node, values: np.ndarray, start: np.ndarray, *_: Any) -> np.ndarray:
        if padding := self.padding_node(node):
            values = np.asarray(padding.op.reference(padding, values, start))
        sizes, strides, dilations = self.windows(node)
        spans = tuple((size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True))
        windows = sliding_window_view(values, spans)[tuple(np.s_[::each] for each in (*strides, *dilations))]
        results = reduced(windows, self.combiner, tuple(range(-values.ndim, 0)))
        if self.combiner in ("max", "min"):
            return (np.fmax if self.combiner == "max" else np.fmin)(results, start.item())
        return results + start.item() if self.combiner == "add" else results * start.item()

    def lower(self, node: Node) -> Iterable[Primitive]:
        padding, output = self.padding_node(node), node.output
        if padding:
            yield from padding.op.lower(padding)
        source, (sizes, strides, dilations) = (
            View.of(padding.output if padding else node.inputs[0]),
            self.windows(node),
        )
        taps, places = (
            [(count, distance * unit) for count, distance, unit in zip(*lists, source.strides, strict=True)]
            for lists in ((sizes, dilations), (output.shape, strides))
        )
        windows, combiner = source.with_axes(taps + places), cast(Combiner, self.combiner)
        if output.dtype == BOOL:
            combiner = "min" if self.combiner in ("and", "mul", "min") else "max"
        working = {BOOL: I32, F16: F32}.get(output.dtype, output.dtype)
        first, value = (load(each).cast(working) for each in (element(node.inputs[1]), windows))
        result = apply(COMBINING[combiner], first, value.reduce(combiner))
        result = result > 0 if output.dtype == BOOL else narrowed(result.cast(output.dtype), output)
        yield reduction(windows.shape, tuple(range(len(taps))), output, result)


class StablehloReduceWindow(WindowReduction, name="STABLEHLO_REDUCE_WINDOW", code=198, tag2=13, inputs=2):
    window_dimensions: tuple[int, ...] = option(0, "int64[]", default=())
    window_strides: tuple[int, ...] = option(1, "int64[]", default=())
    base_dilations: tuple[int, ...] = option(2, "int64[]", default=())
    window_dilations: tuple[int, ...] = option(3, "int64[]", default=())
    padding: tuple[int, ...] = option(4, "int64[]", default=())
    body_subgraph_index: int = option(5, "int32", default=0)
    combiner = "replace"

    def link(self, graphs: list[Graph]) -> None:
        self.combiner = combiner_of(graphs, self.body_subgraph_index)

    def windows(self, node: Node) -> Sequence[Sequence[int]]:
        ones = (1,) * node.inputs[0].rank
        return self.window_dimensions, self.window_strides or ones, self.window_dilations or ones

    def padding_node(self, node: Node) -> Node | None:
        source = node.inputs[0]
        margins = self.padding or (0,) * 2 * source.rank
        gaps = tuple(each - 1 for each in self.base_dilations) or (0,) * source.rank
        if not any(margins + gaps):
            return None
        op = StablehloPad(
            edge_padding_low=margins[::2], edge_padding_high=margins[1::2], interior_padding=gaps
        )
        padding = Node(op, node.inputs, [Tensor((), source.dtype)], node.index)
        (padding.output.shape,) = op.infer(padding)
        check_shape(f"the padded input of {node}", padding.output.shape, source.dtype.itemsize)
        return padding


class ReduceWindow(WindowReduction, name="REDUCE_WINDOW", code=205, tag2=20, inputs=5, parameters=(2, 3, 4)):
    reduce_function: int = option(0, "int32", default=0)

    @property
    def combiner(self) -> str:
        return dict(enumerate(("add", "mul", "min", "max", "and", "or"), 1)).get(
            self.reduce_function, "replace"
        )

    def windows(self, node: Node) -> Sequence[Sequence[int]]:
        return [counted(each, node.inputs[0].rank) for each in node.inputs[2:]]

    def input_range(self, node: Node, position: int) -> tuple[int, int] | None:
        return (1, 2) if position >= 2 else None
