"""Places operators from the times in `exec_time.json`, and from what it costs to change backend."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from neurun.errors import ConfigError
from neurun.ir.graph import Node
from neurun.ir.tensor import U8, Tensor
from neurun.ops.table import OPERATORS
from neurun.placement.placer import REFERENCE, Decision, Placer
from neurun.plan.compiled import EXEC_TIME_FILE

PERMUTE = "Permute"  # Upstream's name for a copy between backends.

_BYTES_PER_MICROSECOND = 400  # Of a copy that was never measured.
_SEGMENT_MICROSECONDS = 5
# The times come from whole runs on one backend. A cut loses fusion and warm caches, which they cannot show,
# so each cut is charged a share of the run, and a mixed placement must promise a clear gain.
_CUT_SHARE = 0.03
_CLEAR_GAIN = 0.85

Key = tuple[str, str, int]
"""An operator's name, "1" if it has a quantised uint8 input, and the bytes of its operands."""


def key_of(node: Node) -> Key:
    quantized = any(tensor.dtype == U8 and tensor.quantization for tensor in node.inputs)
    kind = OPERATORS.get(node.op.name, type(node.op))
    name = (*kind.keys, kind.__name__)[0]
    return name, str(int(quantized)), sum(tensor.nbytes for tensor in node.inputs + node.outputs)


class ExecTimes:
    """Microseconds by backend, operator, quantisation and size."""

    def __init__(self, text: bytes | None) -> None:
        self._times: dict[tuple[str, str, str], dict[int, float]] = {}
        try:
            for backend, operators in json.loads(text or "{}").items():
                for name, kinds in operators.items():
                    for quantized, pairs in kinds.items():
                        for size, time in pairs:
                            self.record(backend, (name, quantized, int(size)), int(time))
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            raise ConfigError(
                f"{EXEC_TIME_FILE} is malformed", "remove it and run once with PROFILING_MODE=1"
            ) from None

    def record(self, backend: str, key: Key, microseconds: float) -> None:
        self._times.setdefault((backend, *key[:2]), {})[key[2]] = max(microseconds, 0)

    def estimate(self, backend: str, key: Key) -> float:
        """Interpolates between the measured sizes, and scales past them. Infinite if there are none."""
        measured, size = self._times.get((backend, *key[:2])), key[2]
        if not measured:
            return math.inf
        if size in measured:
            return measured[size]
        sizes, times = zip(*sorted(measured.items()), strict=True)
        return float(np.interp(size, sizes, times)) * max(1, size / max(sizes[-1], 1))

    def crossing(self, backend: str, nbytes: int) -> float:
        """The time for this many bytes to enter or to leave a segment."""
        both_ways = self.estimate(backend, (PERMUTE, "0", 2 * nbytes))
        return _SEGMENT_MICROSECONDS + (
            both_ways / 2 if both_ways < math.inf else nbytes / _BYTES_PER_MICROSECOND
        )

    def save(self) -> None:
        tree: dict[str, dict[str, dict[str, list[tuple[int, int]]]]] = {}
        for (backend, name, quantized), measured in self._times.items():
            pairs = [(size, round(time)) for size, time in sorted(measured.items())]
            tree.setdefault(backend, {}).setdefault(name, {})[quantized] = pairs
        unfinished = f"{EXEC_TIME_FILE}.{os.urandom(4).hex()}"
        with open(unfinished, "w") as file:
            json.dump(tree, file)
        os.replace(unfinished, EXEC_TIME_FILE)


def _bytes_across(nodes: Sequence[Node]) -> list[int]:
    """The bytes that are live before each node, and after the last."""
    born: dict[Tensor, int] = {}
    last: dict[Tensor, int] = {}
    for position, node in enumerate(nodes):
        for tensor in node.inputs:
            if tensor.data is None:
                born.setdefault(tensor, 0)
                last[tensor] = position
        for tensor in node.outputs:
            born[tensor], last[tensor] = position + 1, len(nodes)
    changes = [0] * (len(nodes) + 2)
    for tensor, start in born.items():
        changes[start] += tensor.nbytes
        changes[last[tensor] + 1] -= tensor.nbytes
    return list(accumulate(changes[:-1]))


class Scheduler:
    def __init__(self, times: ExecTimes, placer: Placer) -> None:
        self._times = times
        self._placer = placer
        self._backends = list(dict.fromkeys([*placer.requests.preferences, REFERENCE]))

    def advise(self, nodes: list[Node]) -> Mapping[Node, Decision]:
        """Nodes that no backend has a time for are left to the usual order."""
        costs = {node: known for node in nodes if (known := self._costs(node))}
        if not costs:
            return {}
        across, options = _bytes_across(list(costs)), list(costs.values())
        singles = [
            [backend if backend in known else min(known, key=known.__getitem__) for known in options]
            for backend in self._backends
        ]
        best = min(singles, key=lambda path: self._total(path, options, across))
        time = self._total(best, options, across)
        mixed = self._cheapest(options, across, _CUT_SHARE * time)
        if self._total(mixed, options, across) < _CLEAR_GAIN * time:
            best = mixed
        return {node: (backend, "USE_SCHEDULER") for node, backend in zip(costs, best, strict=True)}

    def _costs(self, node: Node) -> dict[str, float]:
        demand = self._placer.demand(node.index, node.op.name)
        candidates = [demand[0]] if demand else self._backends
        times = {backend: self._times.estimate(backend, key_of(node)) for backend in candidates}
        return {
            backend: time
            for backend, time in times.items()
            if time < math.inf and self._placer.refusal(backend, node) is None
        }

    def _switch(self, source: str, target: str, nbytes: int) -> float:
        """An empty name stands for the caller."""
        return (
            0
            if source == target
            else sum(self._times.crossing(each, nbytes) for each in (source, target) if each)
        )

    def _total(self, path: list[str], options: list[dict[str, float]], across: list[int]) -> float:
        switches = map(self._switch, ["", *path], [*path, ""], across)
        return sum(switches) + sum(known[backend] for backend, known in zip(path, options, strict=True))

    def _cheapest(self, options: list[dict[str, float]], across: list[int], penalty: float) -> list[str]:
        """The shortest path through the nodes in their order, one backend for each."""
        totals = {"": 0.0}
        previous: list[dict[str, str]] = []
        for known, nbytes in zip([*options, {"": 0.0}], across, strict=True):
            arrivals = {
                target: min(
                    (total + self._switch(source, target, nbytes) + penalty * (source != target), source)
                    for source, total in totals.items()
                )
                for target in known
            }
            totals = {target: arrivals[target][0] + known[target] for target in known}
            previous.append({target: source for target, (_, source) in arrivals.items()})
        path = [""]
        for sources in reversed(previous[1:]):
            path.append(sources[path[-1]])
        return path[:0:-1]
