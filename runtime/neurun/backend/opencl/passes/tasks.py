"""The tasks of a primitive, or of a run that is joined, and their estimated times."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from neurun.backend.opencl.codegen.gemm.kernel import contraction_tasks, contraction_time
from neurun.backend.opencl.codegen.gemm.weights import Packings, SlicePackings
from neurun.backend.opencl.codegen.joint import joint_task
from neurun.backend.opencl.codegen.kernel import LocalTensor, TileTask
from neurun.backend.opencl.codegen.maps import map_task, map_time, scatter_task, window_task, window_time
from neurun.backend.opencl.codegen.reduction import reduction_tasks
from neurun.backend.opencl.codegen.row_division import reduction_time
from neurun.backend.opencl.costs import HANDOVER, JOINED_PRODUCT, LOAD
from neurun.backend.opencl.passes.slicing import JointMember, divisions, shared_axes, slices_of
from neurun.backend.opencl.target import LINE_BYTES, OpenclTarget
from neurun.compiler.primitives.reindex import NotAffineError
from neurun.ir.primitives import Contraction, Primitive, Reduction, Scatter, Window
from neurun.ir.tensor import Shape, Tensor
from neurun.ir.view import View

MAX_DIVISIONS = 2  # That are priced for one run.
MAX_HELD_BYTES = 20 << 10  # Of local memory, for what passes between a run's primitives.


def tasks_of(primitive: Primitive, target: OpenclTarget, packings: Packings) -> list[TileTask]:
    if isinstance(primitive, Contraction):
        return contraction_tasks(primitive, target, packings)
    if isinstance(primitive, Reduction):
        return reduction_tasks(primitive, target)
    if isinstance(primitive, Scatter):
        return [scatter_task(primitive, target)]
    return [window_task(primitive, target) if isinstance(primitive, Window) else map_task(primitive, target)]


def time_of(primitive: Primitive, target: OpenclTarget) -> float:
    if isinstance(primitive, Contraction):
        return contraction_time(primitive, target)
    if isinstance(primitive, Reduction):
        return reduction_time(primitive, target)
    return window_time(primitive, target) if isinstance(primitive, Window) else map_time(primitive, target)


class Joint(NamedTuple):
    """A run of primitives that one stage does, slice by slice."""

    run: list[Primitive]
    slices: list[JointMember]
    counts: Shape
    target: OpenclTarget  # As one work-group sees it.
    time: float
    saving: float

    def task(self, target: OpenclTarget, packings: Packings) -> TileTask | None:
        """None if a sum is too long for one work-group to keep accurate."""
        members = []
        for primitive, steps in self.slices:
            task, *others = tasks_of(primitive, self.target, SlicePackings(self.counts, steps, packings))
            if others:
                return None
            members.append((task, steps))
        pairs = zip(self.run, self.slices, strict=True)
        writes = [whole.writes()[0] for whole, part in pairs if not _is_local(part.primitive.writes()[0])]
        return joint_task(members, self.counts, writes, target, self.time)


def _is_local(view: View) -> bool:
    return isinstance(view.tensor, LocalTensor)


def _joined_time(primitive: Primitive, target: OpenclTarget) -> float:
    time = time_of(primitive, target) * (JOINED_PRODUCT if isinstance(primitive, Contraction) else 1)
    return time - LOAD * any(map(_is_local, primitive.reads()))


def joined(
    run: list[Primitive], users: Mapping[Tensor, set[Primitive | None]], target: OpenclTarget
) -> Joint | None:
    """The way to join the run that saves most time, if any. None in `users` stands for the caller."""
    if target.local_bytes < 2 * MAX_HELD_BYTES or not (shared := shared_axes(run)):
        return None
    private = {view.tensor for each in run[:-1] for view in each.writes() if users[view.tensor] <= {*run}}
    apart = sum(time_of(each, target) for each in run) + HANDOVER * (len(run) - 1)
    found = []
    for counts in divisions(run, shared, target.slots)[:MAX_DIVISIONS]:
        held = sum(tensor.nbytes // math.prod(counts) + LINE_BYTES for tensor in private) + LINE_BYTES
        if held > MAX_HELD_BYTES:
            break
        with suppress(NotAffineError):
            slices = slices_of(run, shared, counts, private)
            alone = target._replace(slots=1, local_bytes=target.local_bytes - MAX_HELD_BYTES)
            time = sum(_joined_time(each.primitive, alone) for each in slices)
            found.append(Joint(run, slices, counts, alone, time, apart - time))
    return max((each for each in found if each.saving > 0), key=lambda each: each.saving, default=None)
