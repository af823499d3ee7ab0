"""One runtime holding one model, driven by lines of JSON.

This file is run as a script, also by onert's own interpreter, so it imports nothing of ours until asked.
"""

import importlib.util
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping

import numpy as np

Arrays = list[np.ndarray]
Infer = Callable[[], Arrays]
"""Takes the inputs from host arrays, runs, and gives host arrays: the same job in every runtime."""


def load_neurun(path: str, inputs: Arrays, threads: int) -> tuple[Infer, str]:
    import neurun

    session = neurun.Session(path, threads=threads)
    session.prepare()
    slow = sorted({each.op for each in session.placement if each.backend == "reference"})
    return lambda: session.run(inputs), f"on reference: {', '.join(slow)}" if slow else ""


def load_litert(path: str, inputs: Arrays, threads: int) -> tuple[Infer, str]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=threads)
    interpreter.allocate_tensors()
    feeds = [(each["index"], x) for each, x in zip(interpreter.get_input_details(), inputs, strict=True)]
    results = [each["index"] for each in interpreter.get_output_details()]

    def infer() -> Arrays:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return infer, ""


def load_openvino(path: str, inputs: Arrays, threads: int, **hints: str) -> tuple[Infer, str]:
    if importlib.util.find_spec("openvino_telemetry"):
        raise RuntimeError("importing it would report usage; run `pip uninstall openvino-telemetry`")
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if model.is_dynamic():
        model.reshape({position: list(array.shape) for position, array in enumerate(inputs)})
    # Pinned threads of several processes would all sit on the same first cores.
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    request = core.compile_model(model, "CPU", config | hints).create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()), ""


def load_onert(path: str, inputs: Arrays, threads: int) -> tuple[Infer, str]:
    os.environ["NUM_THREADS"] = str(threads)
    import onert

    session = onert.infer.session(path)
    return lambda: session.infer(inputs), ""


LOADERS: dict[str, Callable[..., tuple[Infer, str]]] = {
    "neurun": load_neurun,
    "litert": load_litert,
    "openvino": load_openvino,
    "onert": load_onert,
}


def read_arrays(path: str | os.PathLike) -> Arrays:
    with np.load(path) as archive:
        return [archive[name] for name in archive.files]


def median_seconds(infer: Infer, seconds: float) -> float:
    """Runs at least once. The first run refills the caches that the others emptied, so it rarely counts."""
    times: list[float] = []
    last = start = time.perf_counter()
    while last - start < seconds:
        infer()
        now = time.perf_counter()
        times.append(now - last)
        last = now
    return statistics.median_low(times)


def serve(loaders: Mapping[str, Callable[..., tuple[Infer, str]]]) -> None:
    # Runtimes print to stdout, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    job = json.loads(sys.stdin.readline())
    load = loaders[job["runtime"]]
    infer, note = load(job["model"], read_arrays(job["inputs"]), job["threads"], **job["options"])
    np.savez(job["outputs"], *infer())
    print(json.dumps(note), file=replies)
    for line in sys.stdin:
        request = json.loads(line)
        for _ in range(request.get("runs", 0)):
            infer()
        reply = median_seconds(infer, request["seconds"]) if "seconds" in request else None
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    serve(LOADERS)
