"""Places operators from the times in `exec_time.json`, and from what it costs to change backend."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

from neurun.ir.graph import Node
from neurun.ir.tensor import Tensor
from neurun.placement.backends import REFERENCE
from neurun.placement.decision import Decision, Policy
from neurun.placement.exec_times import ExecTimes, key_of
from neurun.placement.placer import Placer, refusal_of
from neurun.placement.requests import Requests
from neurun.plan.backend import Backend

# The times come from whole runs on one backend. A cut loses fusion and warm caches, which they cannot show,
# so each cut is charged a share of the run, and a mixed placement must promise a clear gain.
_CUT_SHARE = 0.03
_CLEAR_GAIN = 0.85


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


class Scheduler(Placer):
    def __init__(self, requests: Requests, backends: Mapping[str, Backend], times: ExecTimes) -> None:
        super().__init__(requests, backends)
        self._times = times
        self._eligible = list(dict.fromkeys([*requests.preferences, REFERENCE]))

    def advise(self, nodes: list[Node]) -> Mapping[Node, Decision]:
        """Nodes that no backend has a time for are left to the usual order."""
        costs = {node: known for node in nodes if (known := self._costs(node))}
        if not costs:
            return {}
        across, options = _bytes_across(list(costs)), list(costs.values())
        singles = [
            [backend if backend in known else min(known, key=known.__getitem__) for known in options]
            for backend in self._eligible
        ]
        best = min(singles, key=lambda path: self._total(path, options, across))
        time = self._total(best, options, across)
        mixed = self._cheapest(options, across, _CUT_SHARE * time)
        if self._total(mixed, options, across) < _CLEAR_GAIN * time:
            best = mixed
        return {node: Decision(backend, Policy.SCHEDULED) for node, backend in zip(costs, best, strict=True)}

    def _costs(self, node: Node) -> dict[str, float]:
        demand = self.demand(node)
        candidates = [demand.backend] if demand else self._eligible
        times = {backend: self._times.estimate(backend, key_of(node)) for backend in candidates}
        return {
            backend: time
            for backend, time in times.items()
            if time < math.inf and refusal_of(self.backends[backend], node) is None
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
