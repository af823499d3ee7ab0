"""Measures what quantising each operator alone does to the model's outputs.

An operator's own error misleads: a norm or a softmax further on may swallow it, or magnify it. So one model
computes every operator both ways, and an extra input chooses which result goes on. It compiles only once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from neurun.ir.graph import Model, Node
from neurun.ir.tensor import BOOL, I32, Tensor
from neurun.ops.table import OPERATORS
from neurun.quantization.mixing import Mix, Mixer, Twin
from neurun.quantization.report import FloatResults
from neurun.quantization.rules import is_real

MOST_PROBES = 80  # With more operators than this, neighbours are measured together, and the worst then apart.


class Harm(NamedTuple):
    nodes: list[Node]
    snr_db: float  # Of the worst output, with only these quantised.


def harms(mixer: Mixer, mix: Mix, results: FloatResults) -> list[Harm]:
    """The worst comes first."""
    if not (twins := list(mixer.twins(mix))):
        return []
    with mixer.open(_switchable(mixer, twins)) as session:

        def probe(start: int, stop: int) -> float:
            switches = np.zeros(len(twins), BOOL)
            switches[start:stop] = True
            return results.deviation(session, switches).worst_db()

        count = len(twins) if len(twins) <= MOST_PROBES else MOST_PROBES // 2
        measured = {
            span: probe(*span) for span in pairwise(at * len(twins) // count for at in range(count + 1))
        }
        for _ in range((MOST_PROBES - count) // 2):
            if divisible := [(start, stop) for start, stop in measured if stop - start > 1]:
                start, stop = min(divisible, key=measured.__getitem__)
                del measured[start, stop]
                measured |= {span: probe(*span) for span in pairwise((start, (start + stop) // 2, stop))}
    found = [Harm([each.original for each in twins[slice(*span)]], snr) for span, snr in measured.items()]
    return sorted(found, key=lambda harm: harm.snr_db)


def _switchable(mixer: Mixer, twins: Sequence[Twin]) -> Model:
    """The float model, with a last input that says for each twin whether it stands in."""
    switches, nodes = Tensor((len(twins),), BOOL, "switches"), []
    positions = {twin.original: position for position, twin in enumerate(twins)}
    for node in mixer.graph.nodes:
        if node not in positions:
            nodes.append(node)
            continue
        twin, switch = twins[positions[node]], Tensor((), BOOL)
        exact = [replace(each) if is_real(each) else each for each in node.outputs]
        position = Tensor.constant(np.array(positions[node], I32))
        nodes += [
            replace(node, outputs=exact),
            *twin.nodes,
            Node(OPERATORS["GATHER"](), [switches, position], [switch]),
        ]
        nodes += [
            Node(OPERATORS["SELECT_V2"](), [switch, rough, plain], [output])
            for rough, plain, output in zip(twin.outputs, exact, node.outputs, strict=True)
            if is_real(output)
        ]
    graphs = list(mixer.source.graphs)
    graphs[mixer.entry] = replace(
        mixer.graph,
        inputs=[*mixer.graph.inputs, switches],
        nodes=[replace(node, index=index) for index, node in enumerate(nodes)],
    )
    return replace(mixer.source, graphs=graphs)
