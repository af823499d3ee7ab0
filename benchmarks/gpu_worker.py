"""One contender of `benchmarks.gpu`, holding one model. It is run as a script, like `worker`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import neurun
from benchmarks import worker
from benchmarks.worker import Arrays, Infer

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch

    Model = Callable[..., list[torch.Tensor]]


def load_opencl(path: str, inputs: Arrays, _threads: int) -> tuple[Infer, str]:
    session = neurun.Session(path, backend="opencl", strict=True)
    return lambda: session.run(inputs), ""


def load_torch(path: str, inputs: Arrays, _threads: int, precision: str, style: str) -> tuple[Infer, str]:
    import torch
    from torch._inductor import config
    from torch.fx.experimental.proxy_tensor import make_fx

    from benchmarks.gpu_torch import STYLES, Translation

    sys.setrecursionlimit(20000)  # The translation follows the graph back from its outputs.
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    config.freezing = True
    config.layout_optimization = config.force_layout_optimization = STYLES[style].channels_last
    graph = neurun.Session(path, backend="reference").specialized()
    translation = Translation(graph, STYLES[style], getattr(torch, precision), "cuda")
    examples = [torch.from_numpy(each).to("cuda") for each in inputs]
    translation(examples)  # Makes its constants, so that the trace holds them as weights.
    traced = make_fx(lambda *given: translation(given))(*examples)
    torch.backends.cudnn.benchmark = True
    return captured(torch.compile(traced, fullgraph=True, dynamic=False), inputs), ""


def captured(model: Model, inputs: Arrays) -> Infer:
    """One CUDA graph holds the model and both copies, which use pinned memory."""
    import torch

    sent = [torch.from_numpy(each).pin_memory() for each in inputs]

    def forward() -> list[torch.Tensor]:
        return model(*(each.to("cuda", non_blocking=True) for each in sent))

    stream, replayable = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        received = [each.cpu().pin_memory() for each in forward()]
        with torch.cuda.graph(replayable, stream=stream):
            for target, result in zip(received, forward(), strict=True):
                target.copy_(result, non_blocking=True)
    sent_arrays, received_arrays = [each.numpy() for each in sent], [each.numpy() for each in received]
    current = torch.cuda.current_stream()

    def infer(_weights: Model = model) -> Arrays:
        for target, array in zip(sent_arrays, inputs, strict=True):
            target[...] = array
        replayable.replay()
        current.synchronize()
        return [each.copy() for each in received_arrays]

    return infer


if __name__ == "__main__":
    worker.serve({"opencl": load_opencl, "torch": load_torch})
