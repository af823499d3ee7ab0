"""Finds the values that each integer input may hold, by following its uses forward."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neurun.compiler.graph.linked import Branch, Nesting
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import Tensor
from neurun.ops.base.operator import Operator
from neurun.ops.elementwise.binary import Add, Mul, Sub
from neurun.records import Range


def input_ranges(graph: Graph, outputs: Sequence[Range | None] = ()) -> list[Range | None]:
    """Takes a specialised graph, and the ranges that are asked of its outputs."""
    ranges: dict[Tensor, Range] = {}

    def narrow(tensor: Tensor, limits: Range | None) -> None:
        if limits is None or tensor.data is not None or not _fits(limits, tensor):
            return
        low, high = ranges.get(tensor, limits)
        low, high = np.maximum(low, limits[0]), np.minimum(high, limits[1])
        if np.all(low <= high):
            ranges[tensor] = low, high

    for tensor, limits in zip(graph.outputs, outputs, strict=False):
        narrow(tensor, limits)
    for node in reversed(graph.nodes):
        asked = [ranges.get(tensor) for tensor in node.outputs]
        if isinstance(node.op, Nesting):
            arguments = node.inputs[1:] if isinstance(node.op, Branch) else node.inputs
            for inner in node.op.graphs:
                for tensor, limits in zip(arguments, input_ranges(inner, asked), strict=True):
                    narrow(tensor, limits)
            continue
        for position, tensor in enumerate(node.inputs):
            if tensor.data is None and tensor.dtype.kind in "iuf":
                narrow(tensor, _own_range(node, position))
                for output, limits in zip(node.outputs, asked, strict=True):
                    narrow(tensor, limits and _carried_back(node, position, output, limits))
    return [_plain(ranges[tensor]) if tensor in ranges else None for tensor in graph.inputs]


def _own_range(node: Node, position: int) -> Range | None:
    try:
        return node.op.input_range(node, position)
    except Exception:
        return None  # A deferred node has only its stored shapes, which may be stale.


def _fits(limits: Range, tensor: Tensor) -> bool:
    """Limits for each of no elements say nothing."""
    try:
        np.broadcast_to(both := np.add(*limits), tensor.shape)
    except ValueError:
        return False
    return bool(both.size)


def _carried_back(node: Node, position: int, output: Tensor, limits: Range) -> Range | None:
    op, tensor = node.op, node.inputs[position]
    per_element = np.ndim(limits[0]) or np.ndim(limits[1])
    if op.keeps_order and position == 0 and tensor.size == output.size:
        return _elements(limits, output, tensor, 0) if per_element else limits
    if op.joins and per_element and output.rank == 1:
        start = sum(each.size for each in node.inputs[:position])
        return _elements(limits, output, tensor, start) if start + tensor.size <= output.size else None
    low, high = np.max(limits[0]), np.min(limits[1])
    if op.joins or (op.keeps_order and position == 0) or position in op.copies:
        return low, high
    if isinstance(op, Add | Sub | Mul) and tensor.dtype.kind != "f" and tensor.quantization is None:
        other = node.inputs[1 - position].data
        if other is not None and other.size:
            return _undone(op, position, int(other.min()), int(other.max()), int(low), int(high))
    return None


def _elements(limits: Range, output: Tensor, tensor: Tensor, start: int) -> Range:
    low, high = (np.broadcast_to(each, output.shape).flat[start : start + tensor.size] for each in limits)
    return low.reshape(tensor.shape), high.reshape(tensor.shape)


def _undone(op: Operator, position: int, least: int, most: int, low: int, high: int) -> Range | None:
    """The range of x that keeps x + c, x - c, c - x or x * c within limits, for any c from least to most."""
    if isinstance(op, Add):
        return low - least, high - most
    if isinstance(op, Sub):
        return (low + most, high + least) if position == 0 else (most - high, least - low)
    return (max(0, -(-low // least)), high // most) if least > 0 else None


def _plain(limits: Range) -> Range:
    low, high = (each.item() if np.ndim(each) == 0 else each for each in map(np.asarray, limits))
    return low, high
