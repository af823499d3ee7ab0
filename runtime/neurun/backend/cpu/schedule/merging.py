"""Joins neighbouring steps that do not depend on each other, as attention's three projections do not.

That spares a barrier, and a thread that is early in one kernel can be late in the next.
"""

from __future__ import annotations

from collections.abc import Sequence

from neurun.backend.cpu.runtime.records import MAX_TASKS
from neurun.backend.cpu.schedule.tasks import ParallelStep, ThreadTask
from neurun.ir.tensor import Tensor
from neurun.ir.view import ceil_div

MAX_MERGED = 8  # The sources of all of them take memory until the last is done.


def _joined(steps: Sequence[ParallelStep], threads: int) -> ParallelStep:
    """Each thread keeps its own tasks. Empty ones make the shares equal, as the driver expects."""
    if len(steps) == 1:
        return steps[0]
    shares = [[task for step in steps for task in step.share(thread, threads)] for thread in range(threads)]
    longest = max(map(len, shares))
    return ParallelStep(
        [kernel for step in steps for kernel in step.kernels],
        [task for share in shares for task in share + [ThreadTask([])] * (longest - len(share))],
        max(step.scratch_bytes for step in steps),
        set().union(*(step.private for step in steps)),
    )


def merge_independent(steps: Sequence[ParallelStep], threads: int) -> list[ParallelStep]:
    if threads == 1:
        return list(steps)
    groups: list[list[ParallelStep]] = []
    touched: set[Tensor] = set()  # By the last group.
    written: set[Tensor] = set()
    for step in steps:
        touches = {tensor for kernel in step.kernels for tensor, _ in kernel.arguments}
        writes = {tensor for kernel in step.kernels for tensor in kernel.written}
        group = [*groups[-1], step] if groups else [step]
        if (
            1 < len(group) <= MAX_MERGED
            and not (touches & written or writes & touched)
            and any(len(each.tasks) > 1 for each in group)  # The leader needs no barrier between its own.
            and sum(ceil_div(len(each.tasks), threads) for each in group) * threads <= MAX_TASKS
        ):
            groups[-1], touched, written = group, touched | touches, written | writes
        else:
            groups.append([step])
            touched, written = touches, writes
    return [_joined(group, threads) for group in groups]
