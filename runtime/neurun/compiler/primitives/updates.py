"""Updates tensors where they lie, if nothing needs their old values."""

from __future__ import annotations

from dataclasses import replace

from neurun.compiler.primitives.copies import copied_view, move_tensor
from neurun.compiler.primitives.program import Program, with_provenance
from neurun.ir.graph import Graph
from neurun.ir.primitives import Primitive, Scatter
from neurun.ir.tensor import Tensor
from neurun.ir.view import View, dense_strides


def update_in_place(primitives: list[Primitive], graph: Graph) -> tuple[list[Primitive], Graph]:
    """Drops the copy that a `Scatter` starts from, by making its source and its target one tensor.

    Where an input so becomes an output, the graph that is returned has that tensor in both its lists.
    """
    scattered = {each.stores[0].view.tensor for each in primitives if isinstance(each, Scatter)}
    if not scattered:
        return primitives, graph
    program = Program(primitives, graph.inputs + graph.outputs)
    outputs = set(graph.outputs)
    became: dict[Tensor, Tensor] = {}
    for slot in program.slots(backwards=True):
        copy = program[slot]
        target = copy.stores[0].view.tensor
        if target not in scattered or (source := _last_copied(program, slot)) is None or source in outputs:
            continue
        if source in program.external:  # The caller's array is written only as an output.
            if target not in outputs or source.shape != target.shape:
                continue
            became[source] = target
        del program[slot]
        update = min(program.writers[target])
        move_tensor(program, View.of(source), View.of(target, source.shape))
        program[update] = with_provenance(program[update], copy)
    return program.primitives(), replace(graph, inputs=[became.get(each, each) for each in graph.inputs])


def _last_copied(program: Program, slot: int) -> Tensor | None:
    """The tensor whose last use is to be copied here, byte for byte, into one that nothing has used yet."""
    source, target = copied_view(program[slot]), program[slot].stores[0].view
    if source is None or source.tensor.data is not None or source.tensor.variable or target.tensor.variable:
        return None
    if any(
        each.size != each.tensor.size or each.strides != dense_strides(each.shape)
        for each in (source, target)
    ):
        return None
    is_last = max(program.readers[source.tensor] | program.writers[source.tensor]) == slot
    is_first = min(program.readers[target.tensor] | program.writers[target.tensor]) == slot
    return source.tensor if is_last and is_first else None
