"""Times one runtime over inputs of changing shapes: RUNTIME MODEL THREADS INPUTS.pickle RESULT.pickle.

The clock runs from before the runtime is imported to the last output.
"""

import pickle
import sys
import time
from pathlib import Path

import numpy as np

Arrays = list[np.ndarray]


def on_neurun(model: str, threads: int, runs: list[Arrays]) -> list[Arrays]:
    import neurun

    session = neurun.Session(model, threads=threads)
    return [session.run(inputs) for inputs in runs]


def on_litert(model: str, threads: int, runs: list[Arrays]) -> list[Arrays]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter, outputs = Interpreter(model, num_threads=threads), []
    feeds = [each["index"] for each in interpreter.get_input_details()]
    results = [each["index"] for each in interpreter.get_output_details()]
    for inputs in runs:
        for index, array in zip(feeds, inputs, strict=True):
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in zip(feeds, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        outputs.append([interpreter.get_tensor(index) for index in results])
    return outputs


if __name__ == "__main__":
    runtime, model, threads, source, target = sys.argv[1:]
    runs = pickle.loads(Path(source).read_bytes())
    start = time.perf_counter()
    outputs = {"neurun": on_neurun, "litert": on_litert}[runtime](model, int(threads), runs)
    Path(target).write_bytes(pickle.dumps((time.perf_counter() - start, outputs)))
