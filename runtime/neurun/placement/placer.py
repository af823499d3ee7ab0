"""Chooses a backend for each node, and says why."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches

from neurun.compiler.graph.linked import GLUE, DynamicTensor
from neurun.config import OP_PREFIX
from neurun.errors import ConfigError
from neurun.ir.graph import Node
from neurun.ops.base.operator import Operator
from neurun.ops.table import OPERATORS
from neurun.plan.backend import Backend
from neurun.plan.compiled import Requests

REFERENCE = "reference"

INERT_KEYS = (
    "BCQFullyConnected",
    "BCQGather",
    "BCQUnembedding",
    "BCQ_FULLY_CONNECTED",
    "BCQ_GATHER",
    "Bulk",
    "ConvertFp16ToFp32",
    "ConvertFp32ToFp16",
    "Custom",
    "Loss",
    "Permute",
)
"""Upstream's keys that are valid although no built-in operator answers to them."""

Decision = tuple[str, str]
"""A backend and the reason."""


def spellings(kind: type[Operator]) -> list[str]:
    """What may follow `OP_BACKEND_` to name this operator alone."""
    declared = OPERATORS.get(kind.name, kind)
    others = [name for name in (declared.__name__, *declared.keys) if name != declared.family]
    return list(dict.fromkeys([declared.name, *others]))


class Placer:
    def __init__(self, requests: Requests, backends: Mapping[str, Backend]) -> None:
        self.requests = requests
        self._backends = backends
        listed = "BACKENDS" if requests.listed else "the default"
        order = dict.fromkeys(requests.preferences, listed) or {REFERENCE: listed}
        if requests.all_operators:
            order = {requests.all_operators: "", **order} | {requests.all_operators: f"{OP_PREFIX}ALLOPS"}
        self._order = list((order | {REFERENCE: order.get(REFERENCE, "")}).items())
        self._keyed = self._resolve_keys() if requests.keyed else {}

    def _resolve_keys(self) -> dict[str, Decision]:
        """The demand that holds for each operator name."""
        valid = set(INERT_KEYS)
        demands = {}
        for name, kind in OPERATORS.items():
            own = spellings(kind)
            valid.update(own, filter(None, [kind.family]))
            keys = [key for key in self.requests.keyed if key[1] in own]
            keys = keys or [key for key in self.requests.keyed if kind.family and key[1] == kind.family]
            if not keys:
                continue
            rank, suffix, backend = keys[0]
            for other_rank, other_suffix, other in keys:
                if other_rank == rank and other != backend:
                    raise ConfigError(
                        f"{OP_PREFIX}{suffix} asks for {backend} and {OP_PREFIX}{other_suffix} for {other}, "
                        f"but both name {name}",
                        "keep one of them",
                    )
            demands[name] = (backend, OP_PREFIX + suffix)
        for _, suffix, _ in self.requests.keyed:
            if suffix not in valid:
                raise ConfigError(f"{OP_PREFIX}{suffix} names no operator", _suggestion(suffix, valid))
        return demands

    def demand(self, index: int, name: str) -> Decision | None:
        if index == GLUE:
            return None
        if index in self.requests.mapped:
            return self.requests.mapped[index], f"{OP_PREFIX}MAP"
        return self._keyed.get(name)

    def first_choice(self, index: int, name: str) -> Decision:
        return self.demand(index, name) or self._order[0]

    def refusal(self, backend: str, node: Node) -> str | None:
        if backend != REFERENCE and any(isinstance(tensor, DynamicTensor) for tensor in node.outputs):
            return "the shape of its output depends on data"
        return self._backends[backend].refusal(node)

    def place(self, node: Node, advice: Decision | None = None) -> Decision:
        """`advice` replaces the order of preference, but not a demand."""
        refusals: list[str] = []
        if demand := self.demand(node.index, node.op.name):
            backend, key = demand
            if (refusal := self.refusal(backend, node)) is None:
                return demand
            if self.requests.strict:
                raise ConfigError(
                    f"{key} asks for {backend}, which cannot run {node}: {refusal}", self._choices(node)
                )
            refusals.append(f"{key} asks for {backend}, which cannot run {node.op.name}: {refusal}")
        elif advice:
            return advice
        for backend, reason in self._order:
            if demand and backend == demand[0]:
                continue
            refusal = self.refusal(backend, node)
            if refusal is None:
                return backend, "; ".join(refusals) or reason
            if self.requests.strict and node.index != GLUE:
                raise ConfigError(
                    f"{backend} cannot run {node}: {refusal}",
                    f"strict mode allows no fallback, so place it with {OP_PREFIX}{node.op.name}; "
                    + self._choices(node),
                )
            refusals.append(f"not on {backend}: {refusal}")
        raise AssertionError("reference runs everything")

    def _choices(self, node: Node) -> str:
        able = [name for name in self._backends if self.refusal(name, node) is None]
        return f"it can run on {', '.join(able)}"


def _suggestion(suffix: str, valid: set[str]) -> str:
    by_folded = {key.lower(): key for key in sorted(valid | {"ALLOPS", "MAP"})}
    close = get_close_matches(suffix.lower(), by_folded, n=1, cutoff=0.5)
    if close:
        return f"did you mean {OP_PREFIX}{by_folded[close[0]]}?"
    return f"use an operator's name, as in {OP_PREFIX}CONV_2D"
