"""The complete operator table. Importing a module of this package declares its operators."""

from __future__ import annotations

import importlib
import pkgutil

from neurun import ops
from neurun.ir.graph import Node
from neurun.ir.tensor import ABSENT
from neurun.ops.base.operator import OPERATORS, OperandError

__all__ = ["OPERATORS", "check_node"]

for _family in pkgutil.walk_packages(ops.__path__, "neurun.ops."):
    importlib.import_module(_family.name)


def _check_arity(what: str, count: int, declared: int | tuple[int, int | None]) -> None:
    least, most = (declared, declared) if isinstance(declared, int) else declared
    if count < least or (most is not None and count > most):
        allowed = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
        raise OperandError(f"it has {count} {what}, and takes {allowed}")


def check_node(node: Node) -> None:
    """Checks what an operator declares: its arity, which inputs may be absent, and its types."""
    op = node.op
    _check_arity("inputs", len(node.inputs), op.inputs)
    _check_arity("outputs", len(node.outputs), op.outputs)
    for position, tensor in enumerate(node.inputs):
        if tensor is ABSENT and position not in op.optional:
            raise OperandError(f"its input {position} is missing")
    if op.types and (main := node.optional(op.main)) and main.dtype not in op.types:
        raise OperandError(f"it takes {', '.join(map(str, op.types))}, not {main.dtype}")
