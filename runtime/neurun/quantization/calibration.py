"""Finds the range of each tensor, from samples or from a recording."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from neurun.errors import ConfigError, InputError
from neurun.executor import minmax
from neurun.executor.arrays import convert_input
from neurun.executor.minmax import Ranges
from neurun.ir.graph import Graph
from neurun.ir.tensor import Tensor
from neurun.quantization.rounding import InputMoments
from neurun.quantization.rules import WEIGHTED, embedding_table, is_dense, memory_of
from neurun.quantization.schemes import Scheme
from neurun.session import Session

REMEDY = "give samples (--load or --minmax_runs), or first run the float model with MINMAX_DUMP=1"


class Calibration(NamedTuple):
    ranges: dict[Tensor, tuple[float, float]]
    means: dict[Tensor, np.ndarray]  # Over the samples, of what weights multiply. A recording has none.
    moments: dict[tuple, list[InputMoments]]  # Of the same, by the weights' memory.


def measured(
    session: Session, graph: Graph, plain: Graph, samples: Iterable[Sequence[np.ndarray]], scheme: Scheme
) -> Calibration:
    """`plain` is `graph` with its constants expanded."""
    weighted = [node for node in graph.nodes if node.op.name in WEIGHTED and scheme.corrects_biases]
    sources = {node.inputs[WEIGHTED[node.op.name].source] for node in weighted}
    runs, sums, counts = [], dict[Tensor, np.ndarray](), Counter[Tensor]()
    moments, by_weights = _empty_moments(plain) if scheme.compensates else ({}, {})
    for number, sample in enumerate(samples):
        found = session.intermediates(sample)
        if session.save_state():
            session.run(sample)  # The samples are a sequence, and `intermediates` leaves the state alone.
        inputs = [convert_input(array, info) for array, info in zip(sample, session.inputs, strict=True)]
        values = dict(zip(graph.inputs, inputs, strict=True))
        values.update((graph.nodes[each.operator].outputs[each.position], each.value) for each in found)
        outputs = ([values[each] for each in node.outputs if each in values] for node in graph.nodes)
        runs.append(Ranges.of(inputs, outputs))
        if scheme.activations and not np.isfinite(runs[-1].inputs).all():
            raise InputError(f"calibration sample {number} holds NaN or infinity", "leave it out")
        for tensor in sources & values.keys():
            value = values[tensor]
            if sums.setdefault(tensor, np.zeros_like(value)).shape == value.shape:
                sums[tensor] += value
                counts[tensor] += 1
        for (tensor, *_), each in moments.items():
            if tensor in values:
                each.add(values[tensor])
    if not runs:
        raise InputError("there are no samples to calibrate on", REMEDY)
    means = {tensor: sums[tensor] / counts[tensor] for tensor in sums}
    return Calibration(_ranges(graph, runs), means, by_weights)


def assumed(graph: Graph, scheme: Scheme) -> Calibration:
    """For weights alone. Upstream's schemes then round to nearest."""
    moments, by_weights = _empty_moments(graph) if scheme.dynamic else ({}, {})
    for each in moments.values():
        each.assume()
    return Calibration({}, {}, by_weights)


def _empty_moments(graph: Graph) -> tuple[dict[tuple, InputMoments], dict[tuple, list[InputMoments]]]:
    """By source and window, and again by weights. Weights that are also looked up are rounded to nearest."""
    tables = {memory_of(table) for node in graph.nodes if (table := embedding_table(node))}
    by_source: dict[tuple, InputMoments] = {}
    by_weights: dict[tuple, list[InputMoments]] = {}
    for node in filter(is_dense, graph.nodes):
        source, weights = node.inputs[:2]
        if memory_of(weights) not in tables:
            window = weights.shape[1:], getattr(node.op, "dilations", ())
            moments = by_source.setdefault((source, *window), InputMoments(*window))
            by_weights.setdefault(memory_of(weights), []).append(moments)
    return by_source, by_weights


def recorded(session: Session, graph: Graph) -> Calibration:
    """The file may also hold the runs of other models, which have other counts."""
    path = os.path.join(session.settings.workspace, minmax.FILE_NAME)
    if not os.path.isfile(path):
        raise ConfigError(f"there are no samples to calibrate on, and no {path}", REMEDY)
    counts = [len(graph.nodes), len(graph.inputs)]
    if not (runs := [run for run in minmax.read_runs(path) if list(map(len, run)) == counts]):
        raise ConfigError(f"{path} holds no run of this model", REMEDY)
    return Calibration(_ranges(graph, runs), {}, {})


def _ranges(graph: Graph, runs: Sequence[Ranges]) -> dict[Tensor, tuple[float, float]]:
    """The 1st percentile of the runs' minima, and the 99th of their maxima."""
    rows = np.array([np.concatenate(run) for run in runs], float)
    with np.errstate(invalid="ignore"):  # A range with an infinity becomes NaN: no range at all.
        lows, highs = np.percentile(rows[..., 0], 1, axis=0), np.percentile(rows[..., 1], 99, axis=0)
    groups = [node.outputs for node in graph.nodes] + [[each] for each in graph.inputs]
    return {each: (low, high) for group, low, high in zip(groups, lows, highs, strict=True) for each in group}
