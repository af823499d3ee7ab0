"""The passes between a segment's graph and a generated backend, in order."""

from __future__ import annotations

from neurun.compiler.primitives.copies import fold_padding, read_through_copies, write_in_place
from neurun.compiler.primitives.fusion import fuse_epilogues, fuse_maps, fuse_rows
from neurun.compiler.primitives.lowering import lower
from neurun.compiler.primitives.nesting import nest_concatenations
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.simplify import extend_tables, share_results
from neurun.compiler.primitives.unused_pixels import skip_unread_pixels
from neurun.compiler.primitives.unused_rows import skip_unread_rows
from neurun.ir.graph import Graph
from neurun.ir.primitives import Primitive

PASSES = (
    read_through_copies,
    fold_padding,
    skip_unread_rows,
    fuse_maps,
    fuse_epilogues,
    share_results,
    fuse_rows,
    extend_tables,
    skip_unread_pixels,
    write_in_place,
)


def primitives_of(graph: Graph) -> list[Primitive]:
    lowered = (each for node in nest_concatenations(graph.nodes) for each in lower(node, last_use=True))
    program = Program(lowered, graph.inputs + graph.outputs)
    for rewrite in PASSES:
        rewrite(program)
    return program.primitives()
