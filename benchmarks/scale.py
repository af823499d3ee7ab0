"""How loading and preparing grow with a model's size: `python -m benchmarks.scale`."""

import os
import re
import subprocess
import sys
import tempfile
from multiprocessing import Process
from pathlib import Path

import numpy as np

from neurun.frontend.circle import write_model
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import F32, Tensor
from neurun.ops.table import OPERATORS


def residual_stack(blocks: int, width: int) -> Model:
    """Each block is four operators: FULLY_CONNECTED with weights of its own, TANH, ADD and SOFTMAX."""
    rng = np.random.default_rng(0)
    nodes: list[Node] = []

    def add(name: str, *inputs: Tensor, **options: float) -> Tensor:
        nodes.append(Node(OPERATORS[name](**options), list(inputs), [Tensor((1, width), F32)], len(nodes)))
        return nodes[-1].output

    first = value = Tensor((1, width), F32, "input")
    for _ in range(blocks):
        weights = Tensor.constant(rng.random((width, width), F32) - 0.5)
        value = add(
            "SOFTMAX", add("ADD", add("TANH", add("FULLY_CONNECTED", value, weights)), value), beta=1.0
        )
    return Model([Graph([first], [value], nodes)])


def save(path: Path, blocks: int, width: int) -> None:
    path.write_bytes(write_model(residual_stack(blocks, width)))


def measure(path: Path) -> list[str]:
    """MODEL_LOAD and PREPARE in milliseconds, and the process's peak memory in megabytes."""
    command = [Path(sys.executable).with_name("nnpackage_run"), path]
    environment = os.environ | {"NEURUN_CACHE_DIR": str(path.with_suffix(".cache"))}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        table = process.stdout.read() if process.stdout else ""
        _, _, usage = os.wait4(process.pid, 0)
    load, prepare = map(float, re.findall(r"(?:MODEL_LOAD|PREPARE) +takes ([\d.]+) ms", table))
    return [f"{figure:,.0f}" for figure in (load, prepare, usage.ru_maxrss / 1000)]


def main() -> None:
    print("| Model | Cache | MODEL_LOAD, ms | PREPARE, ms | Peak memory, MB |\n|---|---|---|---|---|")
    for name, blocks, width in (
        ("1,000 operators", 250, 64),
        ("10,000 operators", 2500, 64),
        ("1 GB", 16, 4096),
    ):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.circle")
            # Made elsewhere, since a child starts with its parent's peak memory.
            producer = Process(target=save, args=(path, blocks, width))
            producer.start()
            producer.join()
            for cache in ("cold", "warm"):
                print(f"| {' | '.join([name, cache, *measure(path)])} |", flush=True)


if __name__ == "__main__":
    main()
