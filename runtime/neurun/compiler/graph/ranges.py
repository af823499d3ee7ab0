"""Finds the values that each integer input may hold, by following its uses forward."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neurun.compiler.graph.linked import Branch, Nesting
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import Tensor
from neurun.records import Range

_SAME_ORDER = {"CAST", "EXPAND_DIMS", "IDENTITY", "RESHAPE", "SQUEEZE"}
_JOINING = {"CONCATENATION", "PACK"}
_MOVING = {
    "BROADCAST_TO": (0,),
    "GATHER": (0,),
    "GATHER_ND": (0,),
    "MAXIMUM": (0, 1),
    "MINIMUM": (0, 1),
    "MIRROR_PAD": (0,),
    "PAD": (0,),
    "PADV2": (0, 2),
    "REDUCE_MAX": (0,),
    "REDUCE_MIN": (0,),
    "REVERSE_V2": (0,),
    "SELECT": (1, 2),
    "SELECT_V2": (1, 2),
    "SLICE": (0,),
    "SPLIT": (1,),
    "SPLIT_V": (0,),
    "STRIDED_SLICE": (0,),
    "TILE": (0,),
    "TRANSPOSE": (0,),
    "UNPACK": (0,),
}
"""Operators whose outputs hold elements of these inputs, in other places."""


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
    try:
        np.broadcast_to(np.add(*limits), tensor.shape)
    except ValueError:
        return False
    return True


def _carried_back(node: Node, position: int, output: Tensor, limits: Range) -> Range | None:
    name, tensor = node.op.name, node.inputs[position]
    per_element = np.ndim(limits[0]) or np.ndim(limits[1])
    if name in _SAME_ORDER and position == 0 and tensor.size == output.size:
        return _elements(limits, output, tensor, 0) if per_element else limits
    if name in _JOINING and per_element and output.rank == 1:
        start = sum(each.size for each in node.inputs[:position])
        return _elements(limits, output, tensor, start) if start + tensor.size <= output.size else None
    low, high = np.max(limits[0]), np.min(limits[1])
    if name in _JOINING or (name in _SAME_ORDER and position == 0) or position in _MOVING.get(name, ()):
        return low, high
    if name in ("ADD", "SUB", "MUL") and tensor.dtype.kind != "f" and tensor.quantization is None:
        other = node.inputs[1 - position].data
        if other is not None and other.size:
            return _undone(name, position, int(other.min()), int(other.max()), int(low), int(high))
    return None


def _elements(limits: Range, output: Tensor, tensor: Tensor, start: int) -> Range:
    low, high = (np.broadcast_to(each, output.shape).flat[start : start + tensor.size] for each in limits)
    return low.reshape(tensor.shape), high.reshape(tensor.shape)


def _undone(name: str, position: int, least: int, most: int, low: int, high: int) -> Range | None:
    """The range of x that keeps x + c, x - c, c - x or x * c within limits, for any c from least to most."""
    if name == "ADD":
        return low - least, high - most
    if name == "SUB":
        return (low + most, high + least) if position == 0 else (most - high, least - low)
    return (max(0, -(-low // least)), high // most) if least > 0 else None


def _plain(limits: Range) -> Range:
    low, high = (each.item() if np.ndim(each) == 0 else each for each in map(np.asarray, limits))
    return low, high
