"""Plans prefetching, once the schedule says how each kernel is called.

Within a GEMM, row tiles fetch the next panel that their thread reads. In a chain, GEMMs also fetch the
large tensors that later calls read and write, since light kernels would do nothing but wait for them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median_low

from neurun.backend.cpu.codegen.kernel import ByteSpan, CpuKernel
from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.backend.cpu.schedule.footprint import Footprint
from neurun.backend.cpu.schedule.tasks import KernelCall, ParallelStep
from neurun.backend.cpu.target import Target
from neurun.compiling import checkpoint
from neurun.ir.tensor import Tensor

ENOUGH_TILES = 12


def weight_rate(kernels: Sequence[CpuKernel], target: Target) -> float:
    """The bytes a cycle at which one core can read this model's weights."""
    size = sum({k.primitive.operands.get("weights"): k.shared_bytes for k in kernels}.values())
    rates = target.transfers
    if size < target.caches.l2_chain_bytes:
        return rates.l2_bytes_per_cycle
    return (
        rates.l3_bytes_per_cycle if size < target.caches.l3_weight_bytes else rates.prefetched_bytes_per_cycle
    )


def _with_spans(call: KernelCall, spans: Sequence[ByteSpan]) -> list[KernelCall]:
    """A call fetches one span, so it is cut into a part for each."""
    by_columns = call.columns[1] - call.columns[0] >= len(spans)
    first, end = call.columns if by_columns else call.rows
    sizes = list(accumulate((each.size for each in spans), initial=0))
    cuts = [first + round((end - first) * size / sizes[-1]) for size in sizes]
    return [
        call._replace(columns=span, ahead=fetched) if by_columns else call._replace(rows=span, ahead=fetched)
        for span, fetched in zip(pairwise(cuts), spans, strict=True)
        if span[0] < span[1]
    ]


def _take(wanted: list[ByteSpan], room: int) -> Iterator[ByteSpan]:
    """Removes up to so many bytes from the end of the list, and of each span."""
    while wanted and room >= CACHE_LINE:
        tensor, start, size = wanted.pop()
        left = max(0, size - room)
        if left:
            wanted.append(ByteSpan(tensor, start, left))
        room -= size - left
        yield ByteSpan(tensor, start + left, size - left)


def _newly_touched(call: KernelCall, footprint: Footprint, cold: set[Tensor]) -> Iterator[ByteSpan]:
    first, end = call.rows
    for tensor, (ahead, behind) in [*footprint.reads.items(), *footprint.writes.items()]:
        start, stop = int(max(ahead[0], behind[first])), int(min(behind[end], tensor.size))
        if tensor in cold and start < stop:
            yield ByteSpan(tensor, start * tensor.dtype.itemsize, (stop - start) * tensor.dtype.itemsize)


def _room(call: KernelCall) -> int:
    """The bytes that a call can fetch beside its own weights."""
    kernel, (first, end) = call.kernel, call.rows
    spare = kernel.target.transfers.prefetched_bytes_per_cycle * kernel.cycles - kernel.shared_bytes
    return int((end - first) / kernel.rows.count * min(spare, CACHE_LINE * kernel.prefetch_slots))


def _fetch_for_chain(step: ParallelStep, threads: int) -> None:
    """Goes backwards through each thread's bands, so that a want falls to the latest GEMM with room."""
    touched = {tensor for kernel in step.kernels for tensor, _ in kernel.arguments if tensor.data is None}
    least = step.kernels[0].target.caches.cold_bytes
    cold = {tensor for tensor in touched - step.private if tensor.nbytes >= least}
    if not cold:
        return
    certain = [kernel for kernel in step.kernels if kernel.likelihood == 1]
    footprints = {k: Footprint.of(k) for k in certain if any(t in cold for t, _ in k.arguments)}
    for thread in range(threads):
        wanted: list[ByteSpan] = []
        for task in step.share(thread, threads)[::-1]:
            for place in reversed(range(task.preparing, len(task.calls))):
                call = task.calls[place]
                if spans := list(_take(wanted, _room(call))):
                    task.calls[place : place + 1] = _with_spans(call, spans)
                if call.kernel in footprints:
                    wanted += _newly_touched(call, footprints[call.kernel], cold)


def _follow_weights(steps: Sequence[ParallelStep], thread: int, threads: int) -> None:
    """Goes backwards through a thread's calls, and tells each which weights follow its own."""
    checkpoint()
    current = following = None
    for task in [task for step in steps for task in step.share(thread, threads)][::-1]:
        for place, call in reversed([*enumerate(task.calls)]):
            if span := call.kernel.weights_of(call.columns):
                if span != current:
                    current, following = span, current
                if call.kernel.fetches_next:
                    task.calls[place] = call._replace(next_weights=following)


def plan_fetching(steps: Sequence[ParallelStep], threads: int) -> None:
    for step in steps:
        checkpoint()
        gemms = [kernel for kernel in step.kernels if kernel.prefetches]
        if gemms and step.private and not step.is_sliced:
            _fetch_for_chain(step, threads)
        for kernel in gemms:
            calls = [c for task in step.tasks for c in task.calls[task.preparing :] if c.kernel is kernel]
            tiles = median_low(call.rows[1] - call.rows[0] for call in calls)
            kernel.plan_prefetching(min(tiles, ENOUGH_TILES), any(call.ahead for call in calls), threads)
    for thread in range(threads) if any(k.fetches_next for step in steps for k in step.kernels) else ():
        _follow_weights(steps, thread, threads)
