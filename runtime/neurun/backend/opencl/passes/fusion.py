"""Rewrites that pay only on a GPU, where stages are dear and arithmetic and work-items are plentiful."""

from __future__ import annotations

import math
from typing import TypeGuard

from neurun.backend.opencl.codegen.maps import MAX_UNROLLED_TAPS, has_padding
from neurun.backend.opencl.passes.halving import with_halved_operands
from neurun.backend.opencl.passes.narrow import widened
from neurun.backend.opencl.target import OpenclTarget
from neurun.compiler.primitives.fusion import loads_of, merge_all, with_results
from neurun.compiler.primitives.pipeline import primitives_of
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.reindex import follow
from neurun.compiler.primitives.unfolding import as_reduction
from neurun.ir.graph import Graph
from neurun.ir.primitives import Map, Primitive, Reduction, Window


def gpu_primitives(graph: Graph, target: OpenclTarget) -> list[Primitive]:
    program = Program(primitives_of(graph), graph.inputs + graph.outputs)
    merge_all(program, _recompute, backwards=False)
    primitives = [as_reduction(each) if _is_large_window(each) else each for each in program.primitives()]
    if not target.tensor_cores:
        return primitives
    if target.reduced_precision:
        primitives = with_halved_operands(primitives, program.external)
    return [each for primitive in primitives for each in widened(primitive, target)]


def _is_large_window(primitive: Primitive) -> TypeGuard[Window]:
    """As a reduction, many work-items share its taps. It must stay inside its source."""
    return (
        isinstance(primitive, Window)
        and math.prod(primitive.taps) > MAX_UNROLLED_TAPS
        and not has_padding(primitive)
    )


def _recompute(producer: Primitive, user: Primitive) -> Primitive | None:
    """The user, computing a value that it broadcasts: a whole instance norm ends up as one reduction."""
    made = producer.stores[0].view
    if not isinstance(user, Map | Reduction) or len(loads := loads_of(user, made)) != 1:
        return None
    (view,), axes = loads, user.axes if isinstance(user, Reduction) else ()
    if isinstance(producer, Reduction) and made == view and axes in ((), producer.axes):
        axes = producer.axes
    elif isinstance(producer, Map) and not any(e.op.elementary for e in producer.expressions()):
        producer = producer.reindexed(lambda each: follow(view, made, each))
    else:
        return None
    return with_results(user, {view: producer.stores[0].value}, axes)
