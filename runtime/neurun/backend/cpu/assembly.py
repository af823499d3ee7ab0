"""Turns scheduled steps into a segment: code, weights, an arena and the driver's tables."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.codegen.machine_code import MachineCode
from neurun.backend.cpu.runtime.driver import driver_code
from neurun.backend.cpu.runtime.pool import pages
from neurun.backend.cpu.runtime.records import CACHE_LINE, PAGE, REGION_BITS, Region
from neurun.backend.cpu.runtime.segment import CpuSegment, Image, Port, Tables
from neurun.backend.cpu.schedule.tasks import KernelCall, ParallelStep
from neurun.backend.cpu.target import Target
from neurun.compiler.memory import plan_arena
from neurun.compiling import check_cancelled
from neurun.ir.graph import Graph
from neurun.ir.operations import Op
from neurun.ir.tensor import Tensor
from neurun.plan.backend import LARGE_ARRAY, Progress
from neurun.records import KernelInfo

SPARE_BYTES = 24 << 20
LARGE_TABLE = 1 << 20


def _aligned(size: int, alignment: int = CACHE_LINE) -> int:
    return size + -size % alignment


def pack_weights(kernels: Sequence[CpuKernel]) -> tuple[np.ndarray, dict[Tensor, int]]:
    """In the order of their use, so that reading on past one kernel's weights prefetches the next's."""
    offsets, size = {}, 0
    for kernel in sorted(kernels, key=lambda kernel: -kernel.likelihood):
        check_cancelled()
        for tensor in sorted((tensor for tensor, _ in kernel.arguments), key=lambda tensor: tensor.nbytes):
            if tensor.data is not None and tensor not in offsets:
                offsets[tensor], size = size, _aligned(size + tensor.nbytes)
    block = pages(size)
    for tensor, offset in offsets.items():
        check_cancelled()
        block[offset : offset + tensor.nbytes] = tensor.value.reshape(-1).view(np.uint8)
    return block, offsets


def _streamed(kernels: Sequence[CpuKernel], offsets: dict[Tensor, int]) -> list[slice]:
    """The stretches of the weights between the large tables that are indexed."""
    indexed = {e.value.tensor for k in kernels for e in k.primitive.expressions() if e.op is Op.LOOKUP}
    tables = sorted((offsets[t], t.nbytes) for t in indexed if t in offsets and t.nbytes >= LARGE_TABLE)
    starts = [0, *(offset + size for offset, size in tables)]
    return list(map(slice, starts, [*(offset for offset, _ in tables), None]))


def lay_out(
    graph: Graph,
    steps: Sequence[ParallelStep],
    threads: int,
    target: Target,
    compiler: MachineCode,
    progress: Progress | None,
) -> CpuSegment:
    kernels = [kernel for step in steps for kernel in step.kernels]
    for kernel in kernels:
        compiler.add(kernel)
    compiler.submit()
    weights, weight_offsets = pack_weights(kernels)
    touched = [
        [t for kernel in step.kernels for t, _ in kernel.arguments if t not in step.private] for step in steps
    ]
    arena = plan_arena(graph, touched, CACHE_LINE, SPARE_BYTES * (threads > 1))
    code, entries = compiler.finish(progress)
    large = [t for t in graph.inputs + graph.outputs if t.nbytes >= LARGE_ARRAY and not t.variable]
    own_regions = dict(zip(large, range(Region.PORTS, 1 << REGION_BITS), strict=False))
    identities = {kernel: (entries[kernel.key], number) for number, kernel in enumerate(kernels)}
    pointer_lists: dict[tuple[int, ...], int] = {}
    arguments: list[int] = []

    def pointer(call: KernelCall, tensor: Tensor, start: int) -> int:
        """`start` is in bytes."""
        region: int
        if tensor in own_regions:
            region, offset = own_regions[tensor], 0
        elif tensor in call.scratch:
            region, offset = Region.SCRATCH, call.scratch[tensor]
        elif tensor.data is not None:
            region, offset = Region.WEIGHTS, weight_offsets[tensor]
        else:
            region, offset = Region.ARENA, arena.offsets[tensor]
        return (offset + start) << REGION_BITS | region

    def record(call: KernelCall) -> list[int]:
        pointers = tuple(pointer(call, t, start * t.dtype.itemsize) for t, start in call.kernel.arguments)
        if call.kernel.fetches_ahead:
            pointers += (pointer(call, *call.ahead[:2]), call.ahead.size) if call.ahead else (Region.FAULT, 0)
        if pointers not in pointer_lists:
            pointer_lists[pointers] = len(arguments)
            arguments.extend(pointers)
        function, number = identities[call.kernel]
        return [function, pointer_lists[pointers], *call.rows, *call.columns, number]

    calls: list[list[int]] = []
    tasks = []
    for task in (task for step in steps for task in step.tasks):
        check_cancelled()
        tasks.append([len(calls), len(calls) + task.preparing, len(calls) + len(task.calls)])
        calls += map(record, task.calls)
    firsts = np.cumsum([0, *(len(step.tasks) for step in steps)])

    def ports(tensors: list[Tensor]) -> list[Port]:
        return [Port(arena.offsets[t], t.shape, t.dtype.str, own_regions.get(t, 0)) for t in tensors]

    driver = driver_code(target)
    image = Image(
        (driver.image, driver.entries["run"], driver.entries["worker"], driver.entries["repeat"]),
        code,
        weights,
        _streamed(kernels, weight_offsets),
        Tables(*(np.array(table, np.int64) for table in (firsts, tasks, calls, arguments))),
        threads,
        _aligned(arena.size, PAGE),
        _aligned(max(step.scratch_bytes for step in steps), PAGE),
        ports(graph.inputs),
        ports(graph.outputs),
        any(expr.op is Op.CHECKED for kernel in kernels for expr in kernel.primitive.expressions()),
    )
    infos = [KernelInfo(k.name, tuple(sorted(k.primitive.operators)), k.flops) for k in kernels]
    return CpuSegment(infos, image)
