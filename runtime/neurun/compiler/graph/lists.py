"""Recognises how converted loops fill a list, one row in each step.

TensorFlow's converter spells `list[i] = row` as CONCATENATION(list[:i], row, list[i + 1:]). Taken at its
word, that has new shapes in every step, and copies the whole list each time.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from neurun.compiler.graph.linked import same_quantization
from neurun.formulas.floating import clamp
from neurun.ir.expr import load, lookup, position, select
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive, assign
from neurun.ir.tensor import DynamicTensor, Shape, Tensor
from neurun.ir.view import View
from neurun.ops.base.movement import element, index_from, require_inside
from neurun.ops.base.operator import Operator
from neurun.ops.elementwise.binary import Add
from neurun.ops.movement.joining import Concatenation
from neurun.ops.movement.shaping import Reshaping
from neurun.ops.movement.slicing import DynamicUpdateSlice, Slice

_DEPTH = 8  # Of the index arithmetic that is followed.
_MAX_ROWS = 1024

Term = tuple[Tensor | None, int]
"""A one-element tensor, if any, plus a constant."""


class SetRows(Operator, inputs=(3, None)):
    """Takes a list, a position, and the rows that go there and after it."""

    name = Concatenation.name

    def infer(self, node: Node) -> list[Shape]:
        return [node.inputs[0].shape]

    def reference(self, node: Node, *arrays: Any) -> np.ndarray:
        old, index, *rows = arrays
        require_inside(index, len(old) - len(rows) + 1)
        result = old.copy()
        result[index.item() : index.item() + len(rows)] = np.concatenate(rows)
        return result

    def lower(self, node: Node) -> Iterable[Primitive]:
        old, index, *rows = node.inputs
        at = position(old.shape, 0) - index_from(element(index), old.shape[0] - len(rows) + 1, node)
        if len(rows) == 1:
            yield assign(node.output, select(at.equals(0), load(rows[0]), load(old)))
            return
        joined = Tensor((len(rows), *old.shape[1:]), old.dtype, quantization=old.quantization)
        yield from Concatenation(axis=0).lower(Node(Concatenation(axis=0), rows, [joined], node.index))
        first = View.of(joined).with_axes([(old.shape[0], 0), *View.of(joined).axes[1:]])
        new = lookup(first, clamp(at, 0, len(rows) - 1) * rows[0].size)
        yield assign(node.output, select((at >= 0) & (at < len(rows)), new, load(old)))


class Lists:
    """Is shown a graph's nodes in order, before each is inferred."""

    def __init__(self) -> None:
        self._producers: dict[Tensor, Node] = {}
        self._rows: dict[Tensor, dict[int, Tensor]] = {}

    def rewrite(self, node: Node) -> None:
        """Changes a node that sets a row, if it can be said more simply."""
        self._producers.update(dict.fromkeys(node.outputs, node))
        if isinstance(node.op, SetRows):
            self._extend(node)
            return
        found = self._spliced(node) or self._updated(node)
        if found is None:
            return
        rows, row, (index, offset) = found
        if index is not None:
            node.op, node.inputs = SetRows(), [rows, index, row]
        elif 0 <= offset < rows.shape[0] <= _MAX_ROWS:
            # In an unrolled loop, the last step joins all the rows at once and the others fall unused.
            known = self._rows[node.output] = self._rows.get(rows, {}) | {offset: row}
            if len(known) == rows.shape[0]:
                node.op, node.inputs = Concatenation(axis=0), [known[at] for at in sorted(known)]

    def _extend(self, node: Node) -> None:
        """Sets the rows that directly precede this node's along with them, so the list is copied once."""
        old, index, *rows = node.inputs
        earlier = self._producers.get(old)
        if (
            earlier
            and isinstance(earlier.op, SetRows)
            and len(earlier.inputs) + len(rows) - 2 <= old.shape[0]
        ):
            base, offset = self._count(earlier.inputs[1])
            if self._count(index) == (base, offset + len(earlier.inputs) - 2):
                node.inputs = earlier.inputs + rows

    def _count(self, index: Tensor) -> Term:
        """Follows a counter back through the constants that were added to it."""
        offset = 0
        for _ in range(_MAX_ROWS):
            [(base, added)] = self._terms(index, _DEPTH) or [(index, 0)]
            offset += added
            if base is None or base is index:
                break
            index = base
        return base, offset

    def _spliced(self, node: Node) -> tuple[Tensor, Tensor, Term] | None:
        op = node.op
        if (
            not isinstance(op, Concatenation)
            or op.axis
            or op.fused_activation_function
            or len(node.inputs) != 3
        ):
            return None
        head, tail = (self._producers.get(tensor) for tensor in node.inputs[::2])
        if not (
            head and tail and type(head.op) is type(tail.op) is Slice and head.inputs[0] is tail.inputs[0]
        ):
            return None
        rows, row = head.inputs[0], node.inputs[1]
        if not _is_row(row, rows, node):
            return None
        begin, size, resume, rest = (self._terms(each, _DEPTH) for each in head.inputs[1:] + tail.inputs[1:])
        if not (begin and size and resume and rest) or (size[0][0] is not None and size[0][1]):
            return None
        index, zeros, whole = size[0], [(None, 0)] * (rows.rank - 1), [(None, -1)] * (rows.rank - 1)
        expected = [
            [(None, 0), *zeros],
            [index, *whole],
            [(index[0], index[1] + 1), *zeros],
            [(None, -1), *whole],
        ]
        return (rows, row, index) if [begin, size, resume, rest] == expected else None

    def _updated(self, node: Node) -> tuple[Tensor, Tensor, Term] | None:
        if not isinstance(node.op, DynamicUpdateSlice):
            return None
        rows, row, starts = node.inputs
        if starts.data is None or starts.size != rows.rank or not _is_row(row, rows, node):
            return None
        return (rows, row, (None, starts.data.item(0))) if starts.dtype.kind == "i" else None

    def _terms(self, tensor: Tensor, depth: int) -> list[Term] | None:
        """The elements of a short integer tensor."""
        if (
            tensor.dtype.kind != "i"
            or tensor.quantization
            or isinstance(tensor, DynamicTensor)
            or tensor.size > 16
        ):
            return None
        if tensor.data is not None:
            return [(None, value) for value in tensor.data.ravel().tolist()]
        node = self._producers.get(tensor)
        if node and depth and tensor.rank <= 1 and not getattr(node.op, "fused_activation_function", 0):
            adds = isinstance(node.op, Add)
            if isinstance(node.op, Reshaping):
                return self._terms(node.inputs[0], depth - 1)
            if (node.op.joins or adds) and len(node.inputs) <= 16:
                parts = [self._terms(each, depth - 1) for each in node.inputs]
                terms = [term for part in parts for term in part or ()]
                if not adds and len(terms) == tensor.size:
                    return terms
                # The addend is not followed further, so that `i` and `i + 1` name the same tensor.
                if adds and tensor.size == 1 and node.inputs[1].data is not None:
                    return [(node.inputs[0], node.inputs[1].data.item())]
        return [(tensor, 0)] if tensor.size == 1 else None


def _is_row(row: Tensor, rows: Tensor, node: Node) -> bool:
    return (
        rows.rank > 0
        and row.shape == (1, *rows.shape[1:])
        and not any(isinstance(each, DynamicTensor) or each.variable for each in (row, rows))
        and all(
            each.dtype == rows.dtype and same_quantization(each, rows)
            for each in (*node.inputs[:2], node.output)
        )
    )
