"""The opencl backend beside PyTorch with CUDA graphs: python -m benchmarks.gpu MODEL...

Both run at batch 1 from NumPy arrays to new NumPy arrays, in turns, in one process.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np
import torch

import neurun
from benchmarks.gpu_torch import Style, Translation, styles_for
from benchmarks.tables import mean_ratio, milliseconds, print_head, print_row, times
from neurun.ir.graph import Graph
from nnpackage_run.tensors.inputs import random_inputs
from nnpackage_run.tensors.random_stream import RandomStream

Run = Callable[[], Sequence[np.ndarray]]

TOLERANCES = {"f32": 5e-5, "tf32": 2e-2, "f16": 2e-2}  # As a share of the largest output.


def captured(graph: Graph, inputs: Sequence[np.ndarray], style: Style, precision: str) -> Run:
    """One CUDA graph holds the model and both copies, which use pinned memory."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "f32"
    model = Translation(graph, style, torch.float16 if precision == "f16" else torch.float32, "cuda")
    sent = [torch.from_numpy(each.copy()).pin_memory() for each in inputs]

    def forward() -> list[torch.Tensor]:
        return model([each.to("cuda", non_blocking=True) for each in sent])

    stream, replayable = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.inference_mode(), torch.cuda.stream(stream):
        received = [each.cpu().pin_memory() for each in forward()]
        with torch.cuda.graph(replayable, stream=stream):
            for target, result in zip(received, forward(), strict=True):
                target.copy_(result, non_blocking=True)
    sent_arrays, received_arrays = [each.numpy() for each in sent], [each.numpy() for each in received]
    current = torch.cuda.current_stream()

    def run(_weights: Translation = model) -> list[np.ndarray]:
        for target, array in zip(sent_arrays, inputs, strict=True):
            target[...] = array
        replayable.replay()
        current.synchronize()
        return [each.copy() for each in received_arrays]

    return run


def ours(path: Path, inputs: Sequence[np.ndarray], precision: str) -> Run:
    settings = {"FP16_ENABLE": str(int(precision == "f16"))}
    session = neurun.Session(path, backend="opencl", strict=True, settings=settings)
    return lambda: session.run(inputs)


def error_of(run: Run, expected: Sequence[np.ndarray]) -> float:
    pairs = zip(run(), expected, strict=True)
    return float(np.max([np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs]))


def median_time(run: Run, repeats: int) -> float:
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def race(path: Path, rounds: int, repeats: int) -> dict[tuple[str, str], tuple[float, float]]:
    """The seconds and the error of each runtime at each precision, in its fastest correct style."""
    with neurun.Session(path, backend="reference") as oracle:
        oracle.prepare()
        inputs = random_inputs(oracle, RandomStream())
        expected, graph = oracle.run(inputs), oracle.specialized()
    runs = [("ours", precision, ours(path, inputs, precision)) for precision in ("f32", "f16")]
    runs += [
        ("torch", p, captured(graph, inputs, style, p)) for p in TOLERANCES for style in styles_for(graph)
    ]
    turns = [[median_time(run, repeats) for _, _, run in runs] for _ in range(rounds)]
    results: dict[tuple[str, str], tuple[float, float]] = {}
    for (runtime, precision, run), seconds in zip(runs, np.median(turns, 0).tolist(), strict=True):
        if (error := error_of(run, expected)) <= TOLERANCES[precision]:
            results[runtime, precision] = min(
                results.get((runtime, precision), (np.inf, 0)), (seconds, error)
            )
        else:
            click.echo(
                f"{path.stem}: {runtime} at {precision} is off by {error:.1e}, and is left out", err=True
            )
    return results


@click.command()
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=5, help="Turns that each contender gets.")
@click.option("--repeats", default=40, help="Runs in one turn.")
def main(models: tuple[Path, ...], rounds: int, repeats: int) -> None:
    sys.setrecursionlimit(20000)  # The translation follows the graph back from its outputs.
    device = next(each.device for each in neurun.list_backends() if each.name == "opencl")
    print_head(
        f"Milliseconds on {device}, beside PyTorch {torch.__version__} on {torch.cuda.get_device_name()}",
        *(
            "Model",
            "Ours",
            "PyTorch f32",
            "Speed-up",
            "Ours, FP16",
            "PyTorch TF32",
            "PyTorch f16",
            "Speed-up",
        ),
        *("Our error", "PyTorch's", "Ours, FP16"),
    )
    ratios = []
    for path in models:
        results = race(path, rounds, repeats)
        keys = [("ours", "f32"), ("torch", "f32"), ("ours", "f16"), ("torch", "tf32"), ("torch", "f16")]
        exact, strict, half, *rough = (results[key][0] if key in results else None for key in keys)
        fastest = min(filter(None, rough), default=None)
        ratios.append([a / b if a and b else None for a, b in ((strict, exact), (fastest, half))])
        print_row(
            *(path.stem, milliseconds(exact), milliseconds(strict), times(ratios[-1][0])),
            *(milliseconds(half), *map(milliseconds, rough), times(ratios[-1][1])),
            *(f"{results[key][1]:.0e}" if key in results else None for key in keys[:3]),
        )
    exact_mean, half_mean = map(mean_ratio, zip(*ratios, strict=True))
    print_row("Geometric mean", "", "", exact_mean, "", "", "", half_mean, "", "", "")


if __name__ == "__main__":
    main()
