"""Turns scheduled steps into a segment: code, weights, an arena and the driver's tables."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress

import numpy as np

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.codegen.machine_code import MachineCode
from neurun.backend.cpu.runtime import abi
from neurun.backend.cpu.runtime.records import CACHE_LINE, PAGE, REGION_BITS, Region
from neurun.backend.cpu.runtime.segment import CpuSegment, Image, Tables
from neurun.backend.cpu.schedule.tasks import KernelCall, ParallelStep
from neurun.backend.cpu.target import Target
from neurun.compiler.memory import plan_arena, updated_ports
from neurun.compiling import checkpoint
from neurun.ir.graph import Graph
from neurun.ir.operations import Op
from neurun.ir.tensor import Tensor
from neurun.plan.backend import LARGE_ARRAY, Progress
from neurun.plan.packer import Packer
from neurun.plan.weights import PackedWeights
from neurun.records import KernelInfo

SPARE_BYTES = 24 << 20
LARGE_TABLE = 1 << 20


def _aligned(size: int, alignment: int = CACHE_LINE) -> int:
    return size + -size % alignment


def pack_weights(kernels: Iterable[CpuKernel]) -> tuple[list[CpuKernel], PackedWeights, dict[Tensor, int]]:
    """Takes each kernel's constants as it is made, so that few are in memory at once.

    They lie in the order of their use, so that reading on past one kernel's weights prefetches the next's.
    Those of which a run reads little come last, and take memory only where it does.
    """
    made, seldom_read = [], []
    with Packer() as packer:
        for kernel in kernels:
            made.append(kernel)
            indexed = {e.value.tensor for e in kernel.primitive.expressions() if e.op is Op.LOOKUP}
            constants = (tensor for tensor, _ in kernel.arguments if tensor.data is not None)
            for tensor in sorted(constants, key=lambda tensor: tensor.nbytes):
                if kernel.likelihood < 1 or (tensor in indexed and tensor.nbytes >= LARGE_TABLE):
                    seldom_read.append(tensor)
                else:
                    packer.add(tensor)
        streamed = packer.size
        for tensor in seldom_read:
            packer.add(tensor)
        return made, packer.finish(streamed), packer.offsets


def lay_out(
    graph: Graph,
    steps: Sequence[ParallelStep],
    weights: PackedWeights,
    weight_offsets: dict[Tensor, int],
    threads: int,
    target: Target,
    compiler: MachineCode,
    progress: Progress | None,
) -> CpuSegment:
    kernels = [kernel for step in steps for kernel in step.kernels]
    for kernel in kernels:
        compiler.add(kernel)
    compiler.submit()
    touched = [
        [t for kernel in step.kernels for t, _ in kernel.arguments if t not in step.private] for step in steps
    ]
    arena = plan_arena(graph, touched, CACHE_LINE, SPARE_BYTES * (threads > 1))
    code, entries = compiler.finish(progress)
    edges = graph.inputs + graph.outputs
    updated = updated_ports(graph)
    large = dict.fromkeys(
        [*(graph.outputs[at] for at in updated), *(t for t in edges if t.nbytes >= LARGE_ARRAY)]
    )
    own_regions = dict(zip(large, range(Region.PORTS, 1 << REGION_BITS), strict=False))
    identities = {kernel: (entries[kernel.key], number) for number, kernel in enumerate(kernels)}
    pointer_lists: dict[Hashable, int] = {}
    arguments: list[int] = []
    relocations: list[tuple[int, int]] = []

    def add_pointer(call: KernelCall, tensor: Tensor, start: int) -> None:
        """`start` is in bytes."""
        region: int
        if tensor in own_regions:
            region, offset = own_regions[tensor], 0
        elif tensor in call.scratch:
            region, offset = Region.SCRATCH, call.scratch[tensor]
        elif tensor.data is not None:
            region, offset = Region.WEIGHTS, weight_offsets[tensor]
            relocations.append((len(arguments), offset))
        else:
            region, offset = Region.ARENA, arena.offsets[tensor]
        arguments.append((offset + start) << REGION_BITS | region)

    def record(call: KernelCall) -> tuple[int, ...]:
        kernel = call.kernel
        spans = tuple(compress((call.ahead, call.next_weights), (kernel.fetches_ahead, kernel.fetches_next)))
        key = kernel, spans, *(call.scratch.get(tensor) for tensor, _ in kernel.arguments if call.scratch)
        if key not in pointer_lists:
            pointer_lists[key] = len(arguments)
            for tensor, start in kernel.arguments:
                add_pointer(call, tensor, start * tensor.dtype.itemsize)
            for span in spans:
                if span:
                    add_pointer(call, span.tensor, span.start)
                arguments.extend([span.size] if span else [Region.FAULT, 0])
        function, number = identities[kernel]
        return function, pointer_lists[key], *call.rows, *call.columns, number

    calls: list[tuple[int, ...]] = []
    tasks = []
    for task in (task for step in steps for task in step.tasks):
        checkpoint()
        tasks.append((len(calls), len(calls) + task.preparing, len(calls) + len(task.calls)))
        calls += map(record, task.calls)
    width = target.pointer_bytes
    tables = Tables(
        np.cumsum([0, *(len(step.tasks) for step in steps)], dtype=f"i{width}"),
        np.array(tasks, abi.TASK.dtype(width)),
        np.array(calls, abi.CALL.dtype(width)),
        np.array(arguments, np.int64),
        np.array([(arena.offsets[t], t.nbytes, own_regions.get(t, 0)) for t in edges], abi.PORT.dtype(width)),
    )
    driver = compiler.driver.result()
    image = Image(
        (driver.image, driver.entries),
        code,
        weights,
        np.array(relocations, np.int64).reshape(-1, 2),
        tables,
        threads,
        _aligned(abi.header_bytes(threads, len(edges), width), PAGE),
        _aligned(arena.size, PAGE),
        _aligned(max(step.scratch_bytes for step in steps), PAGE),
        len(graph.inputs),
        [(t.shape, t.dtype.str) for t in edges],
        updated,
    )
    infos = [KernelInfo(k.name, tuple(sorted(k.primitive.operators)), k.flops) for k in kernels]
    return CpuSegment(infos, image)
