"""Replaces arithmetic on a single byte by a table, where a table of bytes fits in registers."""

from __future__ import annotations

from neurun.backend.cpu.codegen.arithmetic import has_byte_tables
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.simplify import with_tables
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import I8, U8


def tabulate_bytes(primitive: Primitive, target: Target) -> list[Primitive]:
    has_bytes = any(expr.dtype in (I8, U8) for expr in primitive.expressions())
    return [
        with_tables(primitive, target.core.table_operations)
        if has_bytes and has_byte_tables(target)
        else primitive
    ]
