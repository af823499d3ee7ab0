"""Which operators each `OP_BACKEND_` key names."""

from collections.abc import Sequence
from difflib import get_close_matches

from neurun.config import OP_PREFIX
from neurun.errors import ConfigError
from neurun.ops.base.operator import Operator
from neurun.ops.table import OPERATORS
from neurun.placement.requests import Demand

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


def spellings(kind: type[Operator]) -> list[str]:
    """What may follow `OP_BACKEND_` to name this operator alone."""
    declared = OPERATORS.get(kind.name, kind)
    others = [name for name in (declared.__name__, *declared.keys) if name != declared.family]
    return list(dict.fromkeys([declared.name, *others]))


def demands_by_operator(demands: Sequence[Demand]) -> dict[str, Demand]:
    """The demand that holds for each operator name. An operator's own key beats that of its family."""
    by_suffix = {demand.key.removeprefix(OP_PREFIX): demand for demand in demands}
    valid = set(INERT_KEYS)
    found: dict[str, Demand] = {}
    for name, kind in OPERATORS.items():
        own, family = spellings(kind), [kind.family] if kind.family else []
        valid.update(own, family)
        naming = [demand for suffix, demand in by_suffix.items() if suffix in own]
        for demand in naming or [by_suffix[suffix] for suffix in family if suffix in by_suffix]:
            first = found.setdefault(name, demand)
            if demand.rank == first.rank and demand.backend != first.backend:
                raise ConfigError(
                    f"{first.key} asks for {first.backend} and {demand.key} for {demand.backend}, "
                    f"but both name {name}",
                    "keep one of them",
                )
    for suffix, demand in by_suffix.items():
        if suffix not in valid:
            raise ConfigError(f"{demand.key} names no operator", _suggestion(suffix, valid))
    return found


def _suggestion(suffix: str, valid: set[str]) -> str:
    by_folded = {key.lower(): key for key in sorted(valid | {"ALLOPS", "MAP"})}
    close = get_close_matches(suffix.lower(), by_folded, n=1, cutoff=0.5)
    if close:
        return f"did you mean {OP_PREFIX}{by_folded[close[0]]}?"
    return f"use an operator's name, as in {OP_PREFIX}CONV_2D"
