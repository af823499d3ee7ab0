"""Maps, scatters and windows: each work-item computes a few outputs on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.code import Guard, Index
from neurun.backend.opencl.codegen.kernel import (
    MAX_BRANCHES,
    KernelBuilder,
    Point,
    TileTask,
    quad_width,
)
from neurun.backend.opencl.costs import LOAD, QUAD_ACCESS, QUAD_ARITHMETIC, QUAD_DIVISION
from neurun.backend.opencl.target import OpenclTarget
from neurun.compiler.primitives.copies import has_finite_weights
from neurun.ir.evaluate import reduction_identity
from neurun.ir.operations import Op
from neurun.ir.primitives import Primitive, Scatter, Sliding, Window
from neurun.ir.tensor import F32
from neurun.ir.view import View, ceil_div

MAX_UNROLLED_NODES = 640  # Of expressions, over all the elements that one pass of a loop computes.
MAX_UNROLLED_TAPS = 49
TAPS_AT_ONCE = 16  # Of a window that has more.
MAX_MAP_ITERATIONS = 4
MAX_SPAN = 4  # More neighbours would save fewer loads than fetching their code costs.


def unroll_limit(primitive: Primitive, width: int, most: int) -> int:
    """How many iterations of `width` elements are worth writing out."""
    nodes = sum(expr.op is not Op.CONST for expr in primitive.expressions()) or 1
    return max(1, min(most, MAX_UNROLLED_NODES // (nodes * width)))


def map_task(primitive: Primitive, target: OpenclTarget) -> TileTask:
    size = math.prod(primitive.shape)
    axes = primitive.stores[0].view.memory_order()
    width = quad_width(size)
    items = size // width
    iterations = min(
        ceil_div(items, target.group * target.slots), unroll_limit(primitive, width, MAX_MAP_ITERATIONS)
    )
    kernel = KernelBuilder(target, ceil_div(items, target.group * iterations))
    points = []
    for iteration in range(iterations):
        item, guard = ((kernel.tile * iterations + iteration) * target.group + kernel.thread).clamped(items)
        points += [Point(((axes, item * width + lane),), guard) for lane in range(width)]
    kernel.await_inputs()
    kernel.store(primitive.stores, points)
    return kernel.task("map", primitive, map_time(primitive, target))


def scatter_task(scatter: Scatter, target: OpenclTarget) -> TileTask:
    """A work-item goes through the ordered axes for one position on the others."""
    axes = [axis for axis in scatter.stores[0].view.memory_order() if axis >= scatter.ordered]
    items = math.prod(scatter.shape[scatter.ordered :])
    kernel = KernelBuilder(target, ceil_div(items, target.group))
    item, guard = (kernel.tile * target.group + kernel.thread).clamped(items)
    kernel.await_inputs()
    with kernel.when(guard), kernel.loop(scatter.turns) as turn:
        kernel.scatter(scatter.stores[0], Point(((range(scatter.ordered), turn), (axes, item))))
    return kernel.task("scatter", scatter, map_time(scatter, target) + scatter.turns * LOAD)


def tap_guard(primitive: Sliding, outputs: Sequence[Index], taps: Sequence[Index]) -> Guard:
    """Whether a tap of an output position, both given axis by axis, lies inside the source."""
    guard: Guard = ()
    extents = primitive.source.shape[primitive.batch_rank : -1]
    for geometry, extent, output, tap in zip(primitive.geometries, extents, outputs, taps, strict=True):
        guard += (output * geometry.stride + tap * geometry.dilation + -geometry.leading_pad).within(extent)
    return guard


def has_padding(primitive: Sliding) -> bool:
    """Whether taps may lie outside the source."""
    return any(
        geometry.leading_pad or geometry.reach(primitive.shape[axis]) > primitive.source.shape[axis]
        for axis, geometry in enumerate(primitive.geometries, primitive.batch_rank)
    )


def _window_work(window: Window, target: OpenclTarget) -> tuple[int, int]:
    """How many neighbours in a row a work-item takes, and the tiles that this makes.

    Neighbours share loads, but only as many are joined as leaves the device full.
    """
    *outer, length, channels = window.shape
    others = math.prod(outer) * channels // quad_width(channels)

    def tiles(span: int) -> int:
        return ceil_div(others * ceil_div(length, span), target.group)

    spans = range(1, min(length, MAX_SPAN) + 1)
    span = min(spans, key=lambda n: ceil_div(tiles(n), target.slots) * _window_tile_time(window, n))
    return span, tiles(span)


def _window_tile_time(window: Window, span: int) -> float:
    taps, row = math.prod(window.taps), window.geometries[-1]
    loads = taps // row.taps * min(row.reach(span), span * row.taps) + (taps if window.weights else 0)
    divisions = sum(expr.op is Op.DIV for expr in window.expressions())
    return (
        LOAD + (loads + 2 * span) * QUAD_ACCESS + span * (taps * QUAD_ARITHMETIC + divisions * QUAD_DIVISION)
    )


def window_time(window: Window, target: OpenclTarget) -> float:
    span, tiles = _window_work(window, target)
    return ceil_div(tiles, target.slots) * _window_tile_time(window, span)


def map_time(primitive: Primitive, target: OpenclTarget) -> float:
    size = math.prod(primitive.shape)
    iterations = ceil_div(size // quad_width(size), target.group * target.slots)
    accesses = len(primitive.reads()) + len(primitive.stores)
    return ceil_div(iterations, MAX_MAP_ITERATIONS) * LOAD + iterations * accesses * QUAD_ACCESS


def window_task(window: Window, target: OpenclTarget) -> TileTask:
    *outer, row_length, channels = window.shape
    width = quad_width(channels)
    span, tiles = _window_work(window, target)
    extents = (math.prod(outer), ceil_div(row_length, span), channels // width)
    kernel = KernelBuilder(target, tiles)
    item, guard = (kernel.tile * target.group + kernel.thread).clamped(math.prod(extents))
    row, first, quad = item.digits(extents)
    outputs = [(first * span + each, quad * width + lane) for each in range(span) for lane in range(width)]
    identity = kernel.literal(reduction_identity(window.combine, window.dtype))
    position, tap_count = row.digits(outer), math.prod(window.taps)
    finite = has_finite_weights(window)

    def combined(first_tap: Index, count: int) -> list[str]:
        """Parts are combined before they join the total, which keeps long float sums accurate."""
        totals = [kernel.declare(kernel.ctype(window.dtype), identity) for _ in outputs]
        if count > MAX_UNROLLED_TAPS:
            size = TAPS_AT_ONCE
            while size * MAX_BRANCHES < count:
                size *= MAX_BRANCHES
            with kernel.loop(ceil_div(count, size)) as turn:
                for total, part in zip(totals, combined(first_tap + turn * size, size), strict=True):
                    joined = scalars.combine(window.combine, window.dtype, total, part, target)
                    kernel.emit(f"{total} = {joined};")
            return totals
        # All the loads come first, so that they are in flight together.
        updates = [
            (total, _with_tap(kernel, window, [*position, column, channel], first_tap + tap, total, finite))
            for tap in range(count)
            for total, (column, channel) in zip(totals, outputs, strict=True)
        ]
        for total, value in updates:
            kernel.emit(f"{total} = {value};")
        return totals

    if (
        window.weights
        and window.weights.tensor.data is not None
        and finite
        and tap_count <= MAX_UNROLLED_TAPS
    ):
        for tap, (_, channel) in product(range(tap_count), outputs[:width]):
            _weight(kernel, window.weights, kernel.zero + tap, channel)
    kernel.await_inputs()
    totals = combined(kernel.zero, tap_count)
    for total in totals if window.dtype.kind == "f" else ():
        kernel.distrust_nan(total)

    last, points = len(outer), []
    for total, (wanted, channel) in zip(totals, outputs, strict=True):
        column, in_row = wanted.clamped(row_length)
        parts = ((range(last), row), ([last], column), ([last + 1], channel))
        points.append(Point(parts, guard + in_row, accumulator=total))
    kernel.store(window.stores, points)
    name = "depthwise" if window.weights else f"{window.combine} pool"
    return kernel.task(name, window, window_time(window, target))


def _weight(kernel: KernelBuilder, weights: View, tap: Index, channel: Index, guard: Guard = ()) -> str:
    address = kernel.start(weights) + tap.offset(weights.axes[:-1]) + channel * weights.strides[-1]
    return kernel.load(weights, address, guard)


def _with_tap(
    kernel: KernelBuilder, window: Window, output: list[Index], tap: Index, total: str, finite: bool
) -> str:
    """The running total with one more tap in it. `finite` is what is known of the weights."""
    source, dtype, target = window.source, window.dtype, kernel.target
    tap, exists = tap.clamped(math.prod(window.taps))
    taps, position = tap.digits(window.taps), list(output)
    for axis, (geometry, each) in enumerate(zip(window.geometries, taps, strict=True), window.batch_rank):
        position[axis] = output[axis] * geometry.stride + each * geometry.dilation + -geometry.leading_pad
    inside = exists + tap_guard(window, output[window.batch_rank : -1], taps)
    address, ctype = kernel.start(source) + kernel.dot(position, source.strides), kernel.ctype(dtype)
    if window.combine == "max" and source.dtype == F32 and not window.weights:
        # Filling in for absent taps leaves no branch between the loads.
        return scalars.combine("max", dtype, total, kernel.load(source, address, inside, "-INFINITY"), target)
    term = (
        f"(({ctype}){kernel.load(source, address, inside, str(window.source_zero))} - {window.source_zero})"
    )
    if weights := window.weights:
        # The zero that stands in for an absent tap must not meet an infinite weight.
        weight = f"({ctype}){_weight(kernel, weights, tap, output[-1], () if finite else inside)}"
        if window.combine == "add":
            return scalars.multiply_add(dtype, term, weight, total, target)
        term = f"({term} * {weight})"
    joined = scalars.combine(window.combine, dtype, total, term, target)
    return f"{' && '.join(inside)} ? ({joined}) : {total}" if inside and window.combine == "max" else joined
