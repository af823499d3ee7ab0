"""Binds a caller's arrays to a plan that is one segment, so that a run is one native call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from neurun.executor.executable import Executable, Values
from neurun.plan.backend import LARGE_ARRAY

ALIGNMENT = 64  # Kernels write large outputs in place, and store whole cache lines fastest.

Entry = Callable[[Any, Any], Values | None]
"""Runs on a caller's inputs and `out`. Gives None, having done nothing, if any needs converting."""


def bound_entry(executable: Executable, input_count: int, output_count: int, state: Values) -> Entry | None:
    """The segment must read every input, write every output and keep the state's shapes."""
    if (action := executable.only_segment()) is None:
        return None
    runner, step, slots = action.runner, action.step, executable.plan.outputs
    fed, made = dict(action.feeds), dict(action.results)
    if fed.keys() != set(range(input_count + len(state))) or not made.keys() >= set(slots):
        return None
    if len(slots) != output_count + len(state):  # It exposes intermediates.
        return None
    carried = [(fed[slot], made[new]) for slot, new in enumerate(slots[output_count:], input_count)]
    if any(old.shape != new.shape for old, new in carried):
        return None
    reading = {slot: port for port, slot in enumerate(step.inputs)}
    writing = {slot: port for port, slot in enumerate(step.outputs, len(step.inputs))}
    native = runner.bind([*(reading[slot] for slot in range(len(fed))), *(writing[slot] for slot in slots)])
    if native is None:
        return None
    new_outputs = [_allocator(made[slot]) for slot in slots[:output_count]]
    # A variable stays in the runner's own array.
    new_state = [repeat(old).__next__ if old is new else _allocator(new) for old, new in carried]

    def run(inputs: Any, out: Any) -> Values | None:
        if type(inputs) is not list:
            return None
        if out is None:
            # A loop over one output would be a tenth of a tiny model's time.
            outputs = [new_outputs[0]()] if output_count == 1 else [new() for new in new_outputs]
        elif (type(out) is list or type(out) is tuple) and len(out) == output_count:
            outputs = [*out]
        else:
            return None
        if state:
            updated = []
            for new in new_state:
                updated.append(new())
            if not (status := native((*inputs, *state, *outputs, *updated))):
                state[:] = updated
        else:
            status = native((*inputs, *outputs))
        if status:
            runner.check(status)
            return None
        return outputs

    return run


def _allocator(like: np.ndarray) -> Callable[[], np.ndarray]:
    if like.nbytes < LARGE_ARRAY:
        # Copying a few bytes is quicker than parsing a shape.
        return like.copy if like.nbytes <= ALIGNMENT * 16 else partial(np.empty, like.shape, like.dtype)

    def aligned() -> np.ndarray:
        block = np.empty(like.nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(like.shape, like.dtype, block, -block.ctypes.data % ALIGNMENT)

    return aligned
