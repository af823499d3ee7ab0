"""How often `compare` ranks a layer with spoiled weights first, and whether it lets healthy twins be.

python -m benchmarks.blame FLOAT_MODEL TWIN SAMPLES [--cases N] [--seed N]
"""

from __future__ import annotations

import time
from dataclasses import replace
from itertools import islice

import click
import numpy as np

from neurun import Session, analysis
from neurun.ir.graph import Graph, Model
from neurun.loader import Source
from nnpackage_run.tensors.data_set import DataSet

WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
FAULTS = ("noise", "halved", "channels zeroed", "channels reversed", "signs flipped")


def spoiled(model: Model, seed: int) -> tuple[Model, int, str]:
    """A copy with one fault, the index of the operator that has it, and the kind of fault."""
    rng, graph = np.random.default_rng(seed), model.graphs[0]
    candidates = [
        node for node in graph.nodes if node.op.name in WEIGHTED and node.inputs[1].data is not None
    ]
    node, fault = candidates[rng.integers(len(candidates))], FAULTS[seed % len(FAULTS)]
    weights = node.inputs[1]
    values = weights.value.astype(np.float32)
    channels = values.swapaxes(0, -1) if node.op.name == "DEPTHWISE_CONV_2D" else values
    if fault == "noise":
        values += 0.5 * values.std() * rng.standard_normal(values.shape, np.float32)
    elif fault == "halved":
        values /= 2
    elif fault == "channels zeroed":
        channels[rng.permutation(len(channels))[: -(-len(channels) // 4)]] = 0
    elif fault == "channels reversed":
        channels[...] = channels[::-1].copy()
    else:
        values[rng.random(values.shape) < 0.1] *= -1
    if weights.dtype.kind != "f":
        values = np.rint(values).clip(-127, 127)
    inputs = [node.inputs[0], replace(weights, data=values.astype(weights.dtype)), *node.inputs[2:]]
    nodes = [replace(each, inputs=inputs) if each is node else each for each in graph.nodes]
    return Model([Graph(graph.inputs, graph.outputs, nodes), *model.graphs[1:]]), node.index, fault


@click.command(help=__doc__)
@click.argument("original")
@click.argument("twin")
@click.argument("samples")
@click.option("--cases", default=100)
@click.option("--seed", default=0, help="Of the first case.")
@click.option("--backend", help="`reference` spares each case its compiling.")
def main(original: str, twin: str, samples: str, cases: int, seed: int, backend: str | None) -> None:
    with Session(original) as session:
        given = list(islice(DataSet(samples).inputs(session, {}, "reading"), 4))
    start = time.process_time()
    healthy = analysis.compare(original, twin, given, backend=backend)
    worst = healthy.worst_first()[0]
    print(f"healthy: {len(healthy.below())} alarms, worst layer {worst.own_snr_db:.1f} dB", end=", ")
    print(f"{time.process_time() - start:.1f} s of CPU for {len(given)} samples", flush=True)
    model, first, alarms = Source(twin).models[0], 0, 0
    for case in range(seed, seed + cases):
        faulty, index, fault = spoiled(model, case)
        found = analysis.compare(original, faulty, given[:1], backend=backend)
        rank = [each.index_b for each in found.worst_first()].index(index) + 1
        first, alarms = first + (rank == 1), alarms + bool(found.below())
        own = found.worst_first()[rank - 1].own_snr_db
        print(f"case {case}: operator {index}, {fault}: rank {rank}, {own:.1f} dB", flush=True)
    print(f"ranked first in {first} of {cases} cases, with an alarm in {alarms}")


if __name__ == "__main__":
    main()
