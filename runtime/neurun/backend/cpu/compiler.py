"""From fused primitives to machine code: the CPU's own passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from neurun.backend.cpu.assembly import lay_out, pack_weights
from neurun.backend.cpu.codegen.attention.kernel import AttentionKernel
from neurun.backend.cpu.codegen.byte_windows import ByteWindowKernel, suits_bytes
from neurun.backend.cpu.codegen.gemm.fallback import FallbackKernel
from neurun.backend.cpu.codegen.gemm.kernel import GemmKernel
from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.codegen.machine_code import MachineCode
from neurun.backend.cpu.codegen.maps import MapKernel
from neurun.backend.cpu.codegen.reductions import ReductionKernel
from neurun.backend.cpu.codegen.scatters import ScatterKernel
from neurun.backend.cpu.codegen.windows import WindowKernel
from neurun.backend.cpu.passes.attention.fusion import fuse_attention
from neurun.backend.cpu.passes.borders import split_borders
from neurun.backend.cpu.passes.half_precision import store_halves, sum_in_halves
from neurun.backend.cpu.passes.k_blocks import cut_deep_product
from neurun.backend.cpu.passes.long_sums import split_long_sums
from neurun.backend.cpu.passes.offsets import sum_rows_apart
from neurun.backend.cpu.passes.pairing import pair_words
from neurun.backend.cpu.passes.prologues import single_use_inputs, with_prologues
from neurun.backend.cpu.passes.reductions import split_reduction
from neurun.backend.cpu.passes.repeats import Repeats
from neurun.backend.cpu.passes.scaling import scale_gemm
from neurun.backend.cpu.passes.sliding import lower_contraction, lower_window, prepare_contraction
from neurun.backend.cpu.passes.storage import flip_signs, spread_pixels
from neurun.backend.cpu.passes.tables import tabulate_bytes
from neurun.backend.cpu.passes.winograd.convolution import winograd
from neurun.backend.cpu.primitives import FusedAttention, Gemm, gate_of
from neurun.backend.cpu.runtime.segment import CpuSegment
from neurun.backend.cpu.schedule.merging import merge_independent
from neurun.backend.cpu.schedule.planner import schedule
from neurun.backend.cpu.schedule.prefetching import plan_fetching, weight_rate
from neurun.backend.cpu.schedule.tasks import Machine
from neurun.backend.cpu.target import Target
from neurun.compiler.primitives.copies import write_in_place
from neurun.compiler.primitives.lowering import lower
from neurun.compiler.primitives.program import Program
from neurun.compiler.primitives.updates import update_in_place
from neurun.config import Tuning
from neurun.ir.graph import Graph, Node
from neurun.ir.primitives import Map, Primitive, Reduction, Scatter, Window
from neurun.ir.tensor import F16, F64, Tensor
from neurun.ops.base.operator import NoLoweringError
from neurun.plan.backend import Progress

Rewrite = Callable[[Primitive, Target], list[Primitive]]
SHAPING_PASSES: list[Rewrite] = [
    tabulate_bytes,
    lower_window,
    winograd,
    sum_in_halves,
    prepare_contraction,
    cut_deep_product,
]
STORAGE_PASSES = [flip_signs, spread_pixels, store_halves]
LOWERING_PASSES: list[Rewrite] = [lower_contraction, split_reduction, scale_gemm, pair_words, sum_rows_apart]


def refusal(node: Node, target: Target) -> str | None:
    try:
        primitives = lower(node)
    except NoLoweringError as error:
        return str(error)
    for primitive in primitives:
        if any(expr.op.elementary and expr.dtype == F64 for expr in primitive.expressions()):
            return "generated kernels have no elementary functions in float64"
        if not target.has_fma and any(expr.dtype == F16 for expr in primitive.expressions()):
            return f"{target.isa} has no float16 instructions"
    return None


def rewritten(
    primitives: Iterable[Primitive], rewrites: Iterable[Rewrite], target: Target
) -> Iterator[Primitive]:
    """One at a time, so that few copies of weights exist at once. Each part keeps its operators."""
    rewrite, *later = rewrites
    for primitive in primitives:
        parts = [
            part if part.operators else part.with_operators(primitive.operators)
            for part in rewrite(primitive, target)
        ]
        yield from rewritten(parts, later, target) if later else parts


def kernel_of(primitive: Primitive, target: Target) -> CpuKernel:
    match primitive:
        case Gemm() if gate_of(primitive) is not None:
            return FallbackKernel(primitive, target)
        case Gemm():
            return GemmKernel(primitive, target)
        case FusedAttention():
            return AttentionKernel(primitive, target)
        case Window() if suits_bytes(primitive, target):
            return ByteWindowKernel(primitive, target)
        case Window():
            return WindowKernel(primitive, target)
        case Reduction():
            return ReductionKernel(primitive, target)
        case Scatter():
            return ScatterKernel(primitive, target)
    assert isinstance(primitive, Map)
    return MapKernel(primitive, target)


def _kernels(program: Program, target: Target, code: MachineCode) -> Iterator[CpuKernel]:
    repeats = Repeats(
        program.primitives(),
        lambda one: [kernel_of(each, target) for each in rewritten([one], LOWERING_PASSES, target)],
    )
    sources = single_use_inputs(program)
    kernels = (kernel for primitive in program.drain() for kernel in repeats.kernels(primitive))
    for kernel in with_prologues(kernels, sources):
        if not kernel.prefetches:
            code.add(kernel)
        yield kernel


def _shaped(primitives: list[Primitive], graph: Graph, target: Target) -> tuple[Program, Graph, set[Tensor]]:
    """Also gives the graph with its updates in place, and the tensors that change."""
    primitives = fuse_attention(primitives, graph.inputs + graph.outputs, target)
    primitives, graph = update_in_place(primitives, graph)
    primitives = [
        part for each in primitives for side in split_borders(each) for part in split_long_sums(side)
    ]
    program = Program(primitives, graph.inputs + graph.outputs)
    # Elements of these are written more than once, so they must stay where they are and in their order.
    changing = {
        each for each, slots in program.writers.items() if slots and not program.is_written_once(each)
    }
    program = Program(rewritten(primitives, SHAPING_PASSES, target), program.external | changing)
    write_in_place(program)
    for storage_pass in STORAGE_PASSES:
        storage_pass(program, target)
    return program, graph, changing


def compile_primitives(
    primitives: list[Primitive], graph: Graph, target: Target, tuning: Tuning, progress: Progress | None
) -> CpuSegment:
    with MachineCode(target) as code:  # It compiles the driver beside the passes.
        program, graph, changing = _shaped(primitives, graph, target)
        kernels, weights, offsets = pack_weights(_kernels(program, target, code))
        code.submit()
        machine = Machine(target, tuning.threads, weight_rate(kernels, target))
        steps, threads = schedule(kernels, program.external, changing, machine)
        plan_fetching(steps, threads)
        steps = merge_independent(steps, threads)
        return lay_out(graph, steps, weights, offsets, threads, target, code, progress)
