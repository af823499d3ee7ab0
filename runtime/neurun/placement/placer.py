"""Chooses a backend for each node, and says why."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum

from neurun.config import OP_PREFIX
from neurun.errors import ConfigError
from neurun.ir.graph import GLUE, Node
from neurun.placement.backends import REFERENCE
from neurun.placement.decision import Decision, Policy, Rejection
from neurun.placement.keys import demands_by_operator
from neurun.placement.requests import Demand, Requests
from neurun.plan.backend import Backend
from neurun.records import Placed


class Undecided(Enum):
    """Why an operator has no decision when its model is prepared, in the words that users see."""

    CONTROL_FLOW = "control flow, which the runtime performs"
    STATE = "state, which the runtime keeps"
    DEFERRED = "its shapes depend on data, so the run may place it elsewhere"
    FOLDED = "folded into a constant, or unused"


def refusal_of(backend: Backend, node: Node) -> str | None:
    if node.is_dynamic and backend.name != REFERENCE:
        return "the shape of its output depends on data"
    return backend.refusal(node)


class Placer:
    def __init__(self, requests: Requests, backends: Mapping[str, Backend]) -> None:
        self.requests = requests
        self.backends = backends
        self._keyed = demands_by_operator(requests.keyed) if requests.keyed else {}
        self._order = {requests.all_operators: Policy.ALL_OPERATORS} if requests.all_operators else {}
        for name in requests.preferences or (REFERENCE,):
            self._order.setdefault(name, Policy.LISTED if requests.listed else Policy.DEFAULT)
        self._order.setdefault(REFERENCE, Policy.FALLBACK)

    def demand(self, node: Node) -> Demand | None:
        if node.index == GLUE:
            return None
        return self.requests.mapped.get(node.index) or self._keyed.get(node.op.name)

    def _candidates(self, node: Node) -> dict[str, Policy | Demand]:
        """The backends to try, in order, each with the cause for trying it."""
        first = {demand.backend: demand} if (demand := self.demand(node)) else {}
        return {**first, **{name: rule for name, rule in self._order.items() if name not in first}}

    def place(self, nodes: list[Node], light: bool) -> dict[Node, Decision]:
        """Advice replaces the order of preference, but not a demand. `light` work is not worth compiling."""
        static = [node for node in nodes if not node.is_dynamic]
        advice = dict.fromkeys(static, Decision(REFERENCE, Policy.LIGHT)) if light else self.advise(static)
        return {
            node: advice[node] if node in advice and not self.demand(node) else self._first_able(node)
            for node in nodes
        }

    def advise(self, nodes: list[Node]) -> Mapping[Node, Decision]:
        return {}

    def undecided(self, index: int, node: Node, deferred: bool, origin: str) -> Placed:
        """What users are told of an operator as the file has it, unless a plan decides about it."""
        if node.op.control_flow or node.op.resource:
            why = Undecided.CONTROL_FLOW if node.op.control_flow else Undecided.STATE
        else:
            why = Undecided.DEFERRED if deferred else Undecided.FOLDED
        backend = next(iter(self._candidates(replace(node, index=index))))
        return Placed(index, node.op.name, backend, why.value, why is Undecided.DEFERRED, origin)

    def _first_able(self, node: Node) -> Decision:
        rejections: list[Rejection] = []
        for backend, cause in self._candidates(node).items():
            if (refusal := refusal_of(self.backends[backend], node)) is None:
                return Decision(backend, cause, tuple(rejections))
            if self.requests.strict and node.index != GLUE:
                raise self._no_fallback(node, Rejection(backend, cause, str(node), refusal))
            rejections.append(Rejection(backend, cause, node.op.name, refusal))
        raise AssertionError("reference runs everything")

    def _no_fallback(self, node: Node, rejection: Rejection) -> ConfigError:
        able = [name for name, backend in self.backends.items() if refusal_of(backend, node) is None]
        choices = f"it can run on {', '.join(able)}"
        if isinstance(rejection.cause, Demand):
            return ConfigError(str(rejection), choices)
        return ConfigError(
            f"{rejection.backend} cannot run {node}: {rejection.why}",
            f"strict mode allows no fallback, so place it with {OP_PREFIX}{node.op.name}; {choices}",
        )
