"""How often the guards of the fast float products trip on given inputs, and what it costs when all do."""

from __future__ import annotations

import timeit
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import neurun
from benchmarks.tables import milliseconds, print_head, print_row
from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.assembly import lay_out, pack_weights
from neurun.backend.cpu.codegen.machine_code import MachineCode
from neurun.backend.cpu.compiler import LOWERING_PASSES, SHAPING_PASSES, kernel_of, rewritten
from neurun.backend.cpu.primitives import Gemm, TileCheck
from neurun.backend.cpu.schedule.tasks import ThreadGrid, single_step
from neurun.config import Tuning
from neurun.ir.graph import Graph
from neurun.plan.backend import Control


def trips(graph: Graph, samples: np.ndarray) -> dict[str, list[np.ndarray]]:
    """For each guarded layer, whether each tile or row took the plain sum. The verdicts become outputs."""
    backend = CpuBackend(Tuning())
    primitives = list(rewritten(backend.primitives(graph), SHAPING_PASSES + LOWERING_PASSES, backend.target))
    verdicts = [each.stores[0].view for each in primitives if isinstance(each, TileCheck)]
    paired = [each for each in primitives if isinstance(each, Gemm) and not each.transformed]
    terms = [each.row_terms for each in paired if each.row_terms]
    graph = replace(graph, outputs=[view.tensor for view in verdicts + terms])
    kernels, weights, offsets = pack_weights(kernel_of(each, backend.target) for each in primitives)
    steps = [single_step(kernel, ThreadGrid(0, 1, 1)) for kernel in kernels]
    with MachineCode(backend.target) as code:
        runner = lay_out(graph, steps, weights, offsets, 1, backend.target, code, None).load(Control())
    runs = []
    for sample in samples:
        runner.inputs[0][...] = sample
        runner.run()
        runs.append([each.copy() for each in runner.outputs])
    found = [
        np.array([view.compact().array(run[place]) for run in runs])
        for place, view in enumerate(verdicts + terms)
    ]
    return {
        "tiles": [~each for each in found[: len(verdicts)]],
        "rows": [np.isnan(each) for each in found[len(verdicts) :]],
    }


def _share(layers: list[np.ndarray]) -> str | None:
    return f"{np.mean([each.mean() for each in layers]):.2%} in {len(layers)} layers" if layers else None


@click.command()
@click.argument("pairs", nargs=-1, type=click.Path(exists=True, path_type=Path))
def main(pairs: tuple[Path, ...]) -> None:
    """PAIRS are a float model of one input, then an .npy file of samples stacked on its batch axis."""
    print_head("One thread", "Model", "Winograd tiles", "Paired rows", "ms", "ms, all tripped")
    for model, file in zip(pairs[::2], pairs[1::2], strict=True):
        samples, session = np.load(file), neurun.Session(model, threads=1)
        session.prepare()
        found = trips(session.specialized(), samples)
        times = [
            min(timeit.repeat(lambda x=x, run=session.run: run([x]), number=1, repeat=30))  # type: ignore[misc]
            for x in (samples[:1], samples[:1] * np.nan)
        ]
        print_row(model.stem, _share(found["tiles"]), _share(found["rows"]), *map(milliseconds, times))


if __name__ == "__main__":
    main()
