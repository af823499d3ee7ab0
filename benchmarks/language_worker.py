"""One runtime holding a prefill and decode model with its caches updated in place. See `worker.py`."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Inputs = dict[str, tuple[tuple[int, ...], np.dtype]]
Signature = tuple[Inputs, Callable[[dict[str, np.ndarray]], Any]]
"""The inputs that are no caches, and a function that runs on them. That of `decode` gives the logits."""


def _prefill_key(keys: Any) -> str:
    return min(key for key in keys if key.startswith("prefill"))


def load_neurun(path: str, threads: int) -> tuple[Signature, Signature, int]:
    from neurun.generation import Decoder

    decoder = Decoder(path, threads=threads)
    decode = decoder.session

    def signature(session: Any) -> Signature:
        session.prepare()
        return {each.name: (each.shape, each.dtype) for each in session.inputs}, session.run

    return (
        signature(decode.with_signature(_prefill_key(decode.signatures))),
        signature(decode),
        decoder.capacity,
    )


def load_litert(path: str, threads: int) -> tuple[Signature, Signature, int]:
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.options import CpuOptions, Options

    model = CompiledModel.from_file(path, options=Options(cpu_options=CpuOptions(num_threads=threads)))
    listed, caches = model.get_signature_list(), {}
    for name, each in model.get_input_tensor_details("decode").items():
        if name in listed["decode"]["outputs"]:
            caches[name] = model.create_input_buffer_by_name("decode", name)
            caches[name].write(np.zeros(each["shape"], each["dtype"]))
    words = model.get_output_tensor_details("decode")["logits"]["shape"][-1]

    def signature(key: str) -> Signature:
        details = {n: each for n, each in model.get_input_tensor_details(key).items() if n not in caches}
        given = caches | {name: model.create_input_buffer_by_name(key, name) for name in details}
        others = (name for name in listed[key]["outputs"] if name not in caches)
        taken = caches | {name: model.create_output_buffer_by_name(key, name) for name in others}

        def run(feed: dict[str, np.ndarray]) -> Any:
            for name, array in feed.items():
                given[name].write(array)
            model.run_by_name(key, given, taken)
            return [taken["logits"].read(words, np.float32)] if key == "decode" else []

        return {name: (tuple(each["shape"]), np.dtype(each["dtype"])) for name, each in details.items()}, run

    return signature(_prefill_key(listed)), signature("decode"), 0


def feed_of(inputs: Inputs, start: int) -> dict[str, np.ndarray]:
    positions = start + np.arange(inputs["tokens"][0][-1])
    feed = {"tokens": (positions * 37 + 5) % 250, "input_pos": positions}
    if "mask" in inputs:
        feed["mask"] = np.where(np.arange(inputs["mask"][0][-1]) <= positions[:, None], 0, -np.inf)
    return {name: feed[name].astype(dtype).reshape(shape) for name, (shape, dtype) in inputs.items()}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    job = json.loads(sys.stdin.readline())
    prefill, decode, capacity = {"neurun": load_neurun, "litert": load_litert}[job["runtime"]](
        job["model"], job["threads"]
    )
    np.savez(job["outputs"], np.ravel(decode[1](feed_of(decode[0], 0))[0]))
    print(json.dumps({"capacity": capacity, "chunk": prefill[0]["tokens"][0][-1]}), file=replies)
    for line in sys.stdin:
        request = json.loads(line)
        inputs, run = prefill if request["prefill"] else decode
        feed, times = feed_of(inputs, request["start"]), list[float]()
        while not times or sum(times) < request["seconds"]:
            began = time.perf_counter()
            run(feed)
            times.append(time.perf_counter() - began)
        peak_mb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
        print(json.dumps([statistics.median_low(times), peak_mb]), file=replies)


if __name__ == "__main__":
    main()
