"""Quantises a tflite file with ai-edge-quantizer. Arguments: source, recipe, samples (.npz) and target."""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe


def main(source: str, recipe_name: str, samples: str, target: str) -> None:
    tool = quantizer.Quantizer(source)
    tool.load_quantization_recipe(getattr(recipe, recipe_name)())
    ranges = None
    if tool.need_calibration:
        (key, signature), *_ = Interpreter(source).get_signature_list().items()
        rows = zip(*np.load(samples).values(), strict=True)
        ranges = tool.calibrate({key: [dict(zip(signature["inputs"], row, strict=True)) for row in rows]})
    Path(target).write_bytes(tool.quantize(ranges).quantized_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
