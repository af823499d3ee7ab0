"""Turns nodes into primitives, and checks that every access stays inside its tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from neurun.compiling import checkpoint
from neurun.errors import ModelError
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import NotConstantError
from neurun.ops.base.operator import NoLoweringError, OperandError

MAX_ELEMENTS = 2**31 - 1  # Kernels index with int32.

_lowered: ContextVar[dict[Node, list[Primitive]]] = ContextVar("lowered")


@contextmanager
def lowering_once() -> Iterator[None]:
    """Inside, the primitives that placing a node looks at are kept for compiling it."""
    token = _lowered.set({})
    try:
        yield
    finally:
        _lowered.reset(token)


def lower(node: Node, last_use: bool = False) -> list[Primitive]:
    """Raises `NoLoweringError`, with the reason, if the node has no form that a generated backend takes."""
    checkpoint()
    kept = _lowered.get({})
    if node not in kept:
        kept[node] = _checked_primitives(node)
    return kept.pop(node) if last_use else kept[node]


def _checked_primitives(node: Node) -> list[Primitive]:
    if all(tensor.size == 0 for tensor in node.outputs):
        raise NoLoweringError("its outputs are empty")
    try:
        primitives = [each for each in node.op.lower(node) if math.prod(each.shape) or _reduces(each)]
    except NotConstantError as error:
        raise NoLoweringError(f"its input {error}") from None
    except OperandError as error:
        raise ModelError(f"{node}: {error}") from error
    for primitive in primitives:
        checkpoint()
        for view in primitive.reads() + primitive.writes():
            if view.dtype.kind not in "biuf":
                raise NoLoweringError(f"generated kernels have no {view.dtype} type")
            if not view.size or view.tensor.size > MAX_ELEMENTS:
                raise NoLoweringError("an operand is empty or too large")
            low, high = view.span
            if low < 0 or high > view.tensor.size:
                raise NoLoweringError(f"it would reach outside {view.tensor}")
    return [primitive.with_operators(frozenset({node.index})) for primitive in primitives]


def _reduces(primitive: Primitive) -> bool:
    """An empty reduction still writes its identity, so it cannot be dropped as other empty work is."""
    return bool(getattr(primitive, "axes", ()))
