"""Turns nodes into primitives, and checks that every access stays inside its tensor."""

from __future__ import annotations

import math
from dataclasses import replace

from neurun.compiling import check_cancelled
from neurun.ir.graph import Node
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import NotConstantError
from neurun.ops.base.operator import NoLoweringError

MAX_ELEMENTS = 2**31 - 1  # Kernels index with int32.


def lower(node: Node) -> list[Primitive]:
    """Raises `NoLoweringError`, with the reason, if the node has no form that a generated backend takes."""
    check_cancelled()
    if all(tensor.size == 0 for tensor in node.outputs):
        raise NoLoweringError("its outputs are empty")
    try:
        primitives = [each for each in node.op.lower(node) if math.prod(each.shape) or _reduces(each)]
    except NotConstantError as error:
        raise NoLoweringError(f"its input {error}") from None
    for primitive in primitives:
        check_cancelled()
        for view in primitive.reads() + primitive.writes():
            if view.dtype.kind not in "biuf":
                raise NoLoweringError(f"generated kernels have no {view.dtype} type")
            if not view.size or view.tensor.size > MAX_ELEMENTS:
                raise NoLoweringError("an operand is empty or too large")
            low, high = view.span
            if low < 0 or high > view.tensor.size:
                raise NoLoweringError(f"it would reach outside {view.tensor}")
    return [replace(primitive, operators=frozenset({node.index})) for primitive in primitives]


def _reduces(primitive: Primitive) -> bool:
    """An empty reduction still writes its identity, so it cannot be dropped as other empty work is."""
    return bool(getattr(primitive, "axes", ()))
