"""Binds a caller's arrays to a plan that is one segment, so that a run is one native call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from neurun.executor.executable import Executable, Values
from neurun.executor.state import State
from neurun.plan.backend import LARGE_ARRAY, UNFIT_ARRAYS

ALIGNMENT = 64  # Kernels write large outputs in place, and store whole cache lines fastest.

Entry = Callable[[Any, Any], Values | None]
"""Runs on a caller's inputs and `out`. Gives None, having done nothing, if any needs converting."""


def bound_entry(executable: Executable, input_count: int, output_count: int, state: State) -> Entry | None:
    """The segment must read every input, write every output and keep the state's shapes."""
    if (action := executable.only_segment()) is None:
        return None
    runner, step, slots = action.runner, action.step, executable.plan.outputs
    fed, made = dict(action.feeds), dict(action.results)
    if len(slots) != output_count + len(state):  # It exposes intermediates.
        return None
    olds, news = range(input_count, input_count + len(state)), slots[output_count:]
    read = [at for at, old in enumerate(olds) if old in fed]
    written = [at for at, new in enumerate(news) if new != olds[at] or new in made]
    sources, results = (
        [*range(input_count), *(olds[at] for at in read)],
        [*slots[:output_count], *(news[at] for at in written)],
    )
    if fed.keys() != set(sources) or not made.keys() >= set(results):
        return None
    if any(state[at].shape != made[news[at]].shape for at in written):
        return None
    reading = {slot: port for port, slot in enumerate(step.inputs)}
    writing = {slot: port for port, slot in enumerate(step.outputs, len(step.inputs))}
    native = runner.bind([*map(reading.__getitem__, sources), *map(writing.__getitem__, results)])
    if native is None:
        return None
    new_outputs = [_allocator(made[slot]) for slot in slots[:output_count]]
    # The rest of the state is updated where it lies.
    renewed = [(at, _allocator(made[news[at]])) for at in written if made[news[at]] is not fed.get(olds[at])]
    unread = [(at, state[at].shape) for at, old in enumerate(olds) if old not in fed]

    def run_with_state(inputs: Values, outputs: Values) -> int:
        if state.holders:
            state.fetch()
        updated = state.copy()
        for at, new in renewed:
            updated[at] = new()
        if not unread and len(written) == len(state):
            status = native((*inputs, *state, *outputs, *updated))
        elif any(state[at].shape != shape for at, shape in unread):
            return UNFIT_ARRAYS
        else:
            status = native(
                (*inputs, *[state[at] for at in read], *outputs, *[updated[at] for at in written])
            )
        if not status:
            state[:] = updated
        return status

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
        if status := run_with_state(inputs, outputs) if state else native((*inputs, *outputs)):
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
