"""Rewrites that pay only on a GPU, where stages are dear and arithmetic and work-items are plentiful."""

from __future__ import annotations

import math

from neurun.backend.opencl.codegen.maps import MAX_UNROLLED_TAPS, has_padding
from neurun.backend.opencl.codegen.reduction import accumulated_by
from neurun.compiler.primitives.fusion import MAX_EXPRESSION
from neurun.compiler.primitives.pipeline import primitives_of
from neurun.compiler.primitives.program import Program, with_provenance
from neurun.compiler.primitives.reindex import NotAffineError, follow
from neurun.ir.expr import load
from neurun.ir.graph import Graph
from neurun.ir.operations import Op
from neurun.ir.primitives import Map, Primitive, Reduction, Window
from neurun.ir.view import View


def gpu_primitives(graph: Graph) -> list[Primitive]:
    program = Program(primitives_of(graph), graph.inputs + graph.outputs)
    for slot in program.slots():
        while _absorb_a_producer(program, slot):
            pass
    return [_spread(each) if isinstance(each, Window) else each for each in program.primitives()]


def _spread(window: Window) -> Primitive:
    """A large window that stays inside its source becomes a reduction, whose taps many work-items share."""
    source, first = window.source, window.batch_rank
    if math.prod(window.taps) <= MAX_UNROLLED_TAPS or has_padding(window):
        return window
    taps, outputs = [], list(zip(window.shape, source.strides, strict=True))
    for axis, geometry in enumerate(window.geometries, first):
        taps.append((geometry.taps, source.strides[axis] * geometry.dilation))
        outputs[axis] = (window.shape[axis], source.strides[axis] * geometry.stride)
    terms = load(source.with_axes(taps + outputs)).cast(window.dtype) - window.source_zero
    if weights := window.weights:
        *by_tap, by_channel = weights.axes
        terms *= load(weights.with_axes([*by_tap, *[(1, 0)] * (len(outputs) - 1), by_channel])).cast(
            window.dtype
        )
    return accumulated_by(window, terms, window.taps, window.combine)


def _absorb_a_producer(program: Program, slot: int) -> bool:
    user = program[slot]
    for view in user.reads():
        source = program.producer(view.tensor)
        if source is None or source >= slot or program.readers[view.tensor] != {slot}:
            continue
        producer = program[source]
        if (
            len(producer.stores) == 1
            and program.can_delay(source, slot)
            and (merged := _merged(producer, user, view))
        ):
            del program[source]
            program[slot] = with_provenance(with_provenance(merged, producer), user)
            return True
    return False


def _merged(producer: Primitive, user: Primitive, view: View) -> Primitive | None:
    """The user, computing a value that it broadcasts: a whole instance norm ends up as one reduction."""
    uses = [e for e in user.expressions() if isinstance(e.value, View) and e.value.tensor is view.tensor]
    if not isinstance(user, Map | Reduction) or any((e.op, e.value) != (Op.LOAD, view) for e in uses):
        return None
    if len([*producer.expressions(), *user.expressions()]) > MAX_EXPRESSION:
        return None
    made, axes = producer.stores[0].view, user.axes if isinstance(user, Reduction) else ()
    if isinstance(producer, Reduction) and made == view and axes in ((), producer.axes):
        axes = producer.axes
    elif isinstance(producer, Map) and not any(e.op.elementary for e in producer.expressions()):
        try:
            producer = producer.reindexed(lambda each: follow(view, made, each))
        except NotAffineError:
            return None
    else:
        return None
    stores = user.with_values(lambda expr: producer.stores[0].value if expr in uses else expr).stores
    return Reduction(user.shape, stores, axes) if axes else Map(user.shape, stores)
