"""A token on opencl, beside PyTorch with a CUDA graph: python -m benchmarks.gpu_language MODEL...

PyTorch runs a Llama of the given sizes, with random weights. Each step goes from a token on the host to
logits on the host.
"""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch
from torch.nn import functional

from benchmarks.language import EARLY_POSITION, ROUGHNESS
from benchmarks.tables import milliseconds, print_head, print_row
from neurun.generation import Decoder


def llama(sizes: tuple[int, ...], dtype: torch.dtype, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """One step, from a token and its position, with joined projections and a static cache."""
    layers, width, hidden, heads, groups, words, capacity = sizes
    depth, columns = width // heads, torch.arange(capacity, device=device)

    def drawn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device) / shape[-1] ** 0.5

    table, gain, turns = drawn(words, width), drawn(width), drawn(capacity, 2, depth)
    shapes = (width + 2 * groups * depth, width), (width, width), (2 * hidden, width), (width, hidden)
    blocks = [[drawn(*each) for each in (*shapes, (2, groups, capacity, depth))] for _ in range(layers)]

    def normed_product(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.rms_norm(x, (width,), gain), weights)

    def step(given: torch.Tensor) -> torch.Tensor:
        x, position = table[given[:1]], given[1:]
        cos, sin = turns[position][0]
        mask = torch.where(columns <= position, 0, -torch.inf).to(dtype).view(1, 1, 1, -1)
        for joined, output, gates, down, cache in blocks:
            rotated, values = normed_product(x, joined).view(-1, depth).split([heads + groups, groups])
            queries, keys = torch.addcmul(rotated * cos, rotated.roll(depth // 2, -1), sin).split(
                [heads, groups]
            )
            cache.index_copy_(2, position, torch.stack([keys, values])[:, :, None])
            mixed = functional.scaled_dot_product_attention(
                queries.view(1, groups, -1, depth), cache[:1], cache[1:], mask
            )
            x = torch.addmm(x, mixed.reshape(1, width), output.T)
            gate, up = normed_product(x, gates).chunk(2, -1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        return normed_product(x, table).float()

    return step


def captured(sizes: tuple[int, ...], dtype: torch.dtype) -> Callable[[], object]:
    step, sent = llama(sizes, dtype, "cuda"), torch.tensor([5, EARLY_POSITION]).pin_memory()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(current := torch.cuda.current_stream())
    with torch.inference_mode(), torch.cuda.stream(stream):
        received = step(sent.cuda()).cpu().pin_memory()
        with torch.cuda.graph(graph, stream=stream):
            received.copy_(step(sent.to("cuda", non_blocking=True)), non_blocking=True)

    def run(_kept: object = (step, sent)) -> object:
        graph.replay()
        current.synchronize()
        return received.numpy().copy()

    return run


def ours(path: Path) -> Callable[[], object]:
    decoder = Decoder(path, backend="opencl", strict=True)
    actual, expected = decoder.feed([5]), Decoder(path, backend="reference").feed([5])
    if not np.linalg.norm(actual - expected) <= ROUGHNESS * np.linalg.norm(expected):
        raise click.ClickException(f"{path}: the logits differ from the reference backend's")

    def run() -> object:
        decoder.position = EARLY_POSITION
        return decoder.feed([5])

    return run


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--sizes",
    type=int,
    nargs=7,
    default=(30, 576, 1536, 9, 3, 49152, 1024),
    help="Layers, width, hidden width, heads, key heads, words and capacity; by default SmolLM2-135M's.",
)
def main(models: tuple[Path, ...], sizes: tuple[int, ...]) -> None:
    runs = {path.stem: ours(path) for path in models}
    runs |= {f"PyTorch, {name}": captured(sizes, getattr(torch, name)) for name in ("float32", "float16")}
    turns = [
        [statistics.median(timeit.repeat(run, number=1, repeat=40)) for run in runs.values()]
        for _ in range(5)
    ]
    print_head(
        f"On {torch.cuda.get_device_name()}, PyTorch {torch.__version__}", "Model", "ms", "Tokens a second"
    )
    for name, seconds in zip(runs, np.median(turns, 0).tolist(), strict=True):
        print_row(name, milliseconds(seconds), round(1 / seconds))


if __name__ == "__main__":
    main()
