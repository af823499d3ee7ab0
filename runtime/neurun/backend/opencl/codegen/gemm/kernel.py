"""Convolutions and matrix products, as a product of (rows, K) by (K, columns).

The main loop has no barrier: operands go from global memory to registers.
Sums then meet in local memory, where the slices of K are added in a fixed order.
Before that, a float sum that the main loop cannot answer for is formed again, term by term.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.code import Index
from neurun.backend.opencl.codegen.gemm.operands import Round, SourceLoader, WeightLoader
from neurun.backend.opencl.codegen.gemm.tensor_cores import engine_for
from neurun.backend.opencl.codegen.gemm.tile import TileBuilder, matrix_axes
from neurun.backend.opencl.codegen.gemm.tiling import Problem, choose_tiling
from neurun.backend.opencl.codegen.gemm.weights import Packings
from neurun.backend.opencl.codegen.kernel import QUAD, TileTask
from neurun.backend.opencl.codegen.maps import has_padding, unroll_limit
from neurun.backend.opencl.codegen.reduction import reduction_tasks
from neurun.backend.opencl.target import OpenclTarget
from neurun.compiler.primitives.unfolding import reduced_into
from neurun.ir.expr import accumulator, load
from neurun.ir.primitives import Contraction, Store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View


def problem_of(contraction: Contraction, target: OpenclTarget) -> Problem:
    shape, source = contraction.shape, contraction.source
    groups, rows = (math.prod(shape[axis] for axis in axes) for axes in matrix_axes(contraction))
    k = math.prod(contraction.taps) * contraction.k_per_tap
    gathered = source.strides[-1] != 1 or contraction.k_per_tap % QUAD != 0
    padded = any(geometry.leading_pad > 0 for geometry in contraction.geometries)
    engine, dtype = engine_for(contraction, target), contraction.dtype
    sizes = (groups, rows, shape[-1], k, dtype.itemsize)
    return Problem(engine.name, *sizes, gathered, padded, dtype == F32, math.prod(contraction.taps))


def contraction_time(contraction: Contraction, target: OpenclTarget) -> float:
    return choose_tiling(problem_of(contraction, target), target)[1]


def contraction_tasks(contraction: Contraction, target: OpenclTarget, packings: Packings) -> list[TileTask]:
    problem = problem_of(contraction, target)
    tiling, time = choose_tiling(problem, target)
    stores, finish = contraction.stores, []
    if tiling.splits > 1:
        partials = View.of(Tensor((tiling.splits, *contraction.shape), contraction.dtype))
        last = len(contraction.shape)
        split_last = partials.transpose([*range(1, last + 1), 0])
        stores = (Store(split_last, accumulator(contraction.dtype)),)
        total = load(partials.transpose([*range(1, last), 0, last])).reduce("add")
        added = reduction_tasks(reduced_into(contraction, total, (tiling.splits,)), target)
        finish = [task._replace(info=task.info._replace(name="sum of splits", flops=0)) for task in added]
    kernel = TileBuilder(contraction, problem, tiling, target)
    _write(kernel, stores, packings)
    kind = "convolution" if math.prod(contraction.taps) > 1 else "product"
    name = f"{kind} {tiling.height(problem)}x{tiling.width(problem)} {problem.engine.name}"
    return [kernel.task(name, contraction, time), *finish]


def _pairwise_sum(terms: list[str]) -> str:
    """Its additions overlap, where those of a running sum would wait for each other."""
    half = len(terms) // 2
    return f"({_pairwise_sum(terms[:half])} + {_pairwise_sum(terms[half:])})" if half else terms[0]


def _write(tile: TileBuilder, stores: tuple[Store, ...], packings: Packings) -> None:
    contraction, tiling, problem = tile.contraction, tile.tiling, tile.problem
    weights = WeightLoader(tile, packings)
    engine = problem.engine(tile, contraction, tiling.rows, tiling.columns, weights.ordinary)
    unroll = unroll_limit(contraction, tile.lanes, 4)
    early_passes = range(tile.passes if tile.passes <= unroll else 0)
    early_points = [point for each in early_passes for point in tile.outputs(tile.zero + each)[1]]
    source = SourceLoader(tile)

    with _rounds(source, weights, partial(tile.preload, stores, early_points)) as (turn, lefts, rights):
        for iteration, left, right in zip(tile.iterations(turn), lefts, rights, strict=True):
            columns = zip(right, weights.lines, strict=True)
            engine.multiply(
                [source.widened(quad) for quad in left],
                [weights.scaled(quad, iteration, tile.k_lane, column) for quad, column in columns],
            )

    results = engine.results()
    total = _pairwise_sum([*chain(*results.values())])
    if contraction.dtype.kind == "f":
        tile.distrust_nan(total)
    for (row, block), values in results.items():
        place = tile.sums(tile.slice, tile.row(row), tile.first_sum(block), len(values))
        tile.emit(f"{place} = ({tile.sum_type(len(values))})({', '.join(values)});")
    # The zero that stands in for an absent tap makes NaN of an infinite weight.
    if engine.gives_up or (problem.rounded and not weights.finite and has_padding(contraction)):
        with tile.block(f"if (!isfinite({total}))"):
            _repair(source, weights)
    tile.barrier()
    with tile.batches(tile.passes, unroll) as batch:
        tile.store(stores, [point for each in batch for point in tile.summed_outputs(each)])


@contextmanager
def _rounds(
    source: SourceLoader, weights: WeightLoader, preload: Callable[..., None]
) -> Iterator[tuple[Index, Round, Round]]:
    """The main loop, with each round's operands. An engine may have them loaded a round ahead."""
    tile = source.tile
    if not tile.problem.engine.loads_ahead:
        tile.await_inputs()
        with tile.loop(tile.rounds) as turn:
            yield turn, source.load_round(turn), weights.load_round(turn)
        return
    preload(constant=True)
    early_weights = weights.load_round(tile.zero) if weights.view.tensor.data is not None else []
    tile.await_inputs()
    weights_ahead = weights.hold(early_weights or weights.load_round(tile.zero))
    source_ahead = source.hold(source.load_round(tile.zero))
    preload(constant=False)
    with tile.loop(tile.rounds) as turn:
        held = source.hold(source_ahead), weights.hold(weights_ahead)
        if tile.rounds > 1:
            with tile.when((turn + 1).within(tile.rounds)):
                following = tile.index(str(turn + 1), tile.rounds)
                loaded = source.load_round(following) + weights.load_round(following)
                for name, quad in zip(chain(*source_ahead, *weights_ahead), chain(*loaded), strict=True):
                    tile.emit(f"{name} = {quad};")
        yield turn, *held


def _repair(source: SourceLoader, weights: WeightLoader) -> None:
    """Forms each of this work-item's sums that is not finite again, as a plain sum of its own terms."""
    tile, tiling, engine = source.tile, source.tile.tiling, source.tile.problem.engine

    def add_terms(total: str, iteration: Index, k_lane: Index, row: Index, column: Index) -> None:
        places = source.places(iteration, k_lane, source.matrix_row(row))
        left = source.widened(tile.load_vector(source.view, places))
        quad = tile.load_vector(weights.view, weights.places(iteration, k_lane, column))
        right = weights.scaled(quad, iteration, k_lane, column)
        for (_, inside), value, weight in zip(places, left.values, right.values, strict=True):
            with tile.when(inside):
                tile.emit(f"{total} = {scalars.multiply_add(F32, value, weight, total, tile.target)};")

    extents = (tiling.rows, tiling.columns, engine.abreast)
    with tile.loop(math.prod(extents)) as each:
        row_block, column_block, beside = each.digits(extents)
        row, column = tile.row(row_block), tile.first_sum(column_block) + beside
        place = tile.sums(tile.slice, row, column, 1)
        with tile.block(f"if (!isfinite({place}))"):
            total = tile.declare("float", "0")
            with tile.loop(tile.rounds) as turn:
                subtotal = tile.declare("float", "0")
                with tile.loop(tiling.unroll * engine.k // engine.depth) as quad:
                    iteration, k_lane = divmod(quad, engine.k // engine.depth)
                    add_terms(subtotal, tile.iterations(turn)[0] + iteration, k_lane, row, column)
                tile.emit(f"{total} += {subtotal};")
            tile.emit(f"{place} = {total};")
