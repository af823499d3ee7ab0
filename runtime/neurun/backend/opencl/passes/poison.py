"""Chooses the tensors that are handed from stage to stage without a fence.

A fence is a quarter of a small stage's time, and a store nearly always arrives before the signal that follows
it. So these tensors hold NaN when a run starts, and are written once. A task that meets a NaN, which may be a
store that had not arrived, has the run repeated with every fence.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from neurun.backend.opencl.codegen.kernel import POISONABLE, Stage
from neurun.ir.primitives import Primitive, Scatter
from neurun.ir.tensor import Tensor

MAX_TENSOR_BYTES = 1 << 20  # More stores than these queue up, and their signal may pass them.
MAX_TOTAL_BYTES = (
    16 << 20
)  # With the other tensors. These share no memory, and must leave the cache to the rest.


def poisoned_tensors(
    primitives: list[Primitive], stages: list[Stage], external: Container[Tensor]
) -> list[Tensor]:
    scattered = {each.stores[0].view.tensor for each in primitives if isinstance(each, Scatter)}
    written: Counter[Tensor] = Counter()
    for view in (view for stage in stages for task in stage for view in task.writes):
        written[view.tensor] += view.distinct
    chosen, room = [], MAX_TOTAL_BYTES - 2 * max((tensor.nbytes for tensor in written), default=0)
    for tensor in sorted(written, key=lambda each: each.nbytes):
        is_written_once = written[tensor] == tensor.size and tensor not in scattered
        fits = tensor.nbytes <= min(room, MAX_TENSOR_BYTES)
        if is_written_once and fits and tensor.dtype in POISONABLE and tensor not in external:
            chosen.append(tensor)
            room -= tensor.nbytes
    return chosen
