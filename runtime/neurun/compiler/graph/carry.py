"""Turns outputs that feed the next run's inputs into state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from neurun.compiler.graph.linked import blank, same_quantization, zeros_of
from neurun.errors import ConfigError
from neurun.ir.graph import Graph, Model
from neurun.ir.tensor import Tensor

Carry = bool | Mapping[str, str]
"""The input that each output feeds, by name; or true, for each output that has an input's name."""


class NamedPorts(NamedTuple):
    """An entry point, with the positions of its inputs and outputs by name."""

    graph: Graph
    inputs: dict[str, int]
    outputs: dict[str, int]


def named_ports(graph: Graph, model: Model | None = None, index: int = 0) -> NamedPorts:
    """By a signature's names, if the graph stands for one of a model's that has a signature."""
    for signature in model.signatures.values() if model else ():
        if signature.graph == index:
            return NamedPorts(graph, signature.inputs, signature.outputs)
    inputs, outputs = (
        {each.name: at for at, each in enumerate(side)} for side in (graph.inputs, graph.outputs)
    )
    return NamedPorts(graph, inputs, outputs)


def carried_pairs(carry: Carry, entries: list[NamedPorts]) -> dict[str, str]:
    """The input for each carried output, over all of a model's entry points."""
    if not isinstance(carry, Mapping):
        pairs = {name: name for each in entries for name in each.inputs if name and name in each.outputs}
        if not pairs:
            raise ConfigError("no output has the name of an input", "say which output feeds which input")
        return pairs
    for side, names in (("outputs", carry.keys()), ("inputs", carry.values())):
        known = dict.fromkeys(name for each in entries for name in getattr(each, side))
        if missing := [name for name in names if name not in known]:
            listed = ", ".join(map(repr, list(known)[:20]))
            raise ConfigError(f"cannot carry {missing[0]!r}", f"the model's {side} include {listed}")
    return dict(carry)


def attach_carried(
    own: NamedPorts, entries: list[NamedPorts], pairs: dict[str, str]
) -> dict[str, np.ndarray]:
    """Moves the carried tensors to the ends of the graph's lists, and gives their initial values.

    Every entry point holds them all, in one order, so that they can share them.
    """
    graph = own.graph
    made = {name: own.outputs[output] for output, name in pairs.items() if output in own.outputs}
    if len(made) < len(pairs.keys() & own.outputs.keys()):
        raise ConfigError("two outputs are carried to one input", "give each input one output")
    state, olds, news = {}, [], []
    for name in sorted(set(pairs.values())):
        like = next(each.graph.inputs[each.inputs[name]] for each in [own, *entries] if name in each.inputs)
        old = like if name in own.inputs else blank(like)
        new = graph.outputs[made[name]] if name in made else old
        if old.dtype != new.dtype or not same_quantization(old, new):
            raise ConfigError(f"cannot carry {new} to {old}", "they must have one type and quantisation")
        state[name] = np.broadcast_to(zeros_of(blank(old, ())), old.shape)
        olds.append(old)
        news.append(new)
    graph.inputs = _without(graph.inputs, {own.inputs.get(name) for name in state}) + olds
    graph.outputs = _without(graph.outputs, set(made.values())) + news
    return state


def _without(tensors: list[Tensor], positions: set[int | None] | set[int]) -> list[Tensor]:
    return [each for at, each in enumerate(tensors) if at not in positions]
