"""Orders primitives into stages of independent work, and turns each into tasks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile, zip_longest

import numpy as np

from neurun.backend.opencl.codegen.gemm.weights import Packings
from neurun.backend.opencl.codegen.kernel import Stage
from neurun.backend.opencl.passes.tasks import joined, tasks_of, time_of
from neurun.backend.opencl.target import OpenclTarget
from neurun.compiling import checkpoint
from neurun.ir.composites import expand
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import Tensor
from neurun.ir.view import View

MAX_SIBLINGS = 12  # In one stage. More would each get too little of the device, and hold too much memory.
MAX_JOINED = 4  # Primitives in one task.
MAX_LEAD = 8  # Stages by which work may start ahead of its place in the model, keeping its result alive.


def _overlap(first: View, second: View) -> bool:
    """Whether two views of one tensor may share an element. NumPy solves this from addresses alone."""
    anchor = np.zeros(1, np.uint8)

    def addresses(view: View) -> np.ndarray:
        shifted = np.lib.stride_tricks.as_strided(anchor, (2, *view.shape), (view.offset, *view.strides))
        return shifted[1, ...]

    try:
        return np.shares_memory(addresses(first), addresses(second), max_work=1000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def independent_groups(primitives: list[Primitive]) -> list[list[Primitive]]:
    """Puts each primitive in the earliest group after all that it depends on."""
    groups: list[list[Primitive]] = []
    last_read: dict[Tensor, int] = defaultdict(lambda: -1)
    last_written: dict[Tensor, int] = defaultdict(lambda: -1)
    for primitive in primitives:
        reads, writes = primitive.reads(), primitive.writes()
        place = max(
            0,
            len(groups) - MAX_LEAD,
            *(last_written[view.tensor] + 1 for view in reads),
            *(max(last_read[view.tensor] + 1, last_written[view.tensor]) for view in writes),
        )
        while place < len(groups) and not _can_join(groups[place], writes):
            place += 1
        if place == len(groups):
            groups.append([])
        groups[place].append(primitive)
        for latest, views in ((last_read, reads), (last_written, writes)):
            for view in views:
                latest[view.tensor] = max(latest[view.tensor], place)
    return groups


def _can_join(group: list[Primitive], writes: list[View]) -> bool:
    taken = [view for primitive in group for view in primitive.writes()]
    clashes = (new.tensor is old.tensor and _overlap(new, old) for new in writes for old in taken)
    return len(group) < MAX_SIBLINGS and not any(clashes)


def _shares(group: list[Primitive], target: OpenclTarget) -> list[int]:
    """Deals out the device's slots, a few at a time, to whichever sibling would finish last."""
    if len(group) == 1:
        return [target.slots]
    shares = [1] * len(group)
    times = [time_of(primitive, target._replace(slots=1)) for primitive in group]
    while (spare := target.slots - sum(shares)) > 0:
        last = times.index(max(times))
        shares[last] += min(spare, 1 + shares[last] // 16)
        times[last] = time_of(group[last], target._replace(slots=shares[last]))
    return shares


def stages_of(
    primitives: list[Primitive], external: Iterable[Tensor], target: OpenclTarget
) -> Iterator[Stage]:
    """The tasks of one stage may run at once, and divide the device among them."""
    packings = Packings()
    primitives = [each.with_values(expand) for each in primitives]
    users: dict[Tensor, set[Primitive | None]] = defaultdict(set, {tensor: {None} for tensor in external})
    for primitive in primitives:
        for view in primitive.reads() + primitive.writes():
            users[view.tensor].add(primitive)
    groups = independent_groups(primitives) if target.chained else [[each] for each in primitives]
    at = 0
    while at < len(groups):
        checkpoint()
        lone = [group[0] for group in takewhile(lambda each: len(each) == 1, groups[at : at + MAX_JOINED])]
        joints = (joined(lone[:end], users, target) for end in range(2, len(lone) + 1) if target.chained)
        joint = max(filter(None, joints), key=lambda each: each.saving, default=None)
        if joint and (whole := joint.task(target, packings)):
            yield [whole]
            at += len(joint.run)
            continue
        shares = zip(groups[at], _shares(groups[at], target), strict=True)
        phases = [tasks_of(primitive, target._replace(slots=share), packings) for primitive, share in shares]
        for stage in zip_longest(*phases):
            yield [task for task in stage if task is not None]
        at += 1
