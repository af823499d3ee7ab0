"""The way through a plan that is one call. A tiny model runs in less time than the general way takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from numpy import ndarray

from neurun.executor.arrays import deliver
from neurun.executor.executable import Executable, SegmentAction, Values
from neurun.plan.backend import LARGE_ARRAY, Copies

Shortcut = Callable[[Any, Values, Any], Values | None]
"""Takes a caller's inputs, the state, which it updates, and `out`. Gives None if any needs conversion."""


def find_shortcut(executable: Executable, inputs: int, outputs: int, states: int) -> Shortcut | None:
    """It needs one segment that reads every input, writes every output and keeps the state's shapes."""
    if (action := executable.only_segment()) is None:
        return None
    fed, made, plan = dict(action.feeds), dict(action.results), executable.plan
    if fed.keys() != set(range(inputs + states)) or not made.keys() >= set(plan.outputs):
        return None
    feeds, results = [fed[slot] for slot in range(inputs)], [made[slot] for slot in plan.outputs[:outputs]]
    carried = [(fed[inputs + at], made[plan.outputs[outputs + at]]) for at in range(states)]
    if any(each.dtype.hasobject for each in feeds) or any(old.shape != new.shape for old, new in carried):
        return None
    has_variables = states or not fed.keys().isdisjoint(made)
    if not has_variables and any(array.nbytes >= LARGE_ARRAY for array in [*fed.values(), *results]):
        return _without_copies(action, plan.outputs)
    return _written_out(action, feeds, results, carried)


def _written_out(action: SegmentAction, feeds: Values, results: Values, carried: Copies) -> Shortcut:
    """As straight-line Python, since loops over the tensors would be a third of a tiny model's time."""
    names = {"ndarray": ndarray, "deliver": deliver, "results": results, "call": action.runner.bare_run()}
    names |= {"cancel": action.context.control.cancel, "check": action.context.check}
    lines = [f"if type(arrays) is not list or len(arrays) != {len(feeds)}: return None"]
    for n, own in enumerate(feeds):
        names |= {f"input{n}": own, f"shape{n}": own.shape, f"dtype{n}": own.dtype}
        lines += [
            f"if type(array := arrays[{n}]) is not ndarray: return None",
            f"if array.shape != shape{n} or array.dtype != dtype{n}: return None",
            f"input{n}[...] = array",
        ]
    updates = []
    for n, (old, new) in enumerate(carried):
        names |= {f"old{n}": old, f"new{n}": new}
        lines += [
            f"if state[{n}] is not old{n}:",
            f"    if state[{n}].shape != old{n}.shape: return None",
            f"    old{n}[...] = state[{n}]",
        ]
        updates.append(f"state[{n}] = new{n}" + ".copy()" * (new is not old))
    copies = ", ".join(f"results[{n}].copy()" for n in range(len(results)))
    lines += [
        "call()",
        "if cancel.value: check()",
        f"outputs = [{copies}] if out is None else deliver(results, out)",
    ]
    exec("\n    ".join(["def run(arrays, state, out):", *lines, *updates, "return outputs"]), names)
    return cast(Shortcut, names["run"])


def _without_copies(action: SegmentAction, outputs: tuple[int, ...]) -> Shortcut:
    """Lets the runner read the caller's arrays and write the results where they will stay."""
    places = [action.step.outputs.index(slot) for slot in outputs]
    picks = [(place, place in places[:position]) for position, place in enumerate(places)]

    def run(arrays: Any, _: Values, out: Any) -> Values | None:
        if out is not None or type(arrays) is not list or len(arrays) != len(action.feeds):
            return None
        ordered = []
        for slot, own in action.feeds:
            array = arrays[slot]
            if type(array) is not ndarray or array.shape != own.shape or array.dtype != own.dtype:
                return None
            ordered.append(array if array.flags.aligned else array.copy())
        results = action.runner.apply(ordered)
        action.context.check()
        return [results[place].copy() if repeated else results[place] for place, repeated in picks]

    return run
