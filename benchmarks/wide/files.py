"""Writes the models, and quantised variants of some, as tflite files."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import random_samples
from benchmarks.wide.net import Net
from benchmarks.wide.networks import NETWORKS
from benchmarks.wide.operators import OPERATORS, SIZES
from neurun.frontend.circle import write_model
from neurun.ir.graph import Model
from neurun.quantization import SCHEMES, quantize

# LiteRT's uint8 kernels take one scale for all of a layer's weights.
VARIANTS = {"int8": SCHEMES["int8"], "uint8": SCHEMES["uint8"]._replace(per_channel=False)}
VARIANTS["dr8"] = SCHEMES["dynamic_int8"]

_CORE_LAYERS = ("conv_1x1", "conv_3x3", "depthwise_3x3", "dense_rows", "max_pool", "add", "mean_image")
_OTHER_LAYERS = (
    *("conv_3x3_stride2", "depthwise_5x5_stride2", "transpose_conv", "dense_vector", "batch_matmul"),
    *(
        "average_pool",
        "mul_channels",
        "logistic",
        "hard_swish",
        "softmax",
        "resize_bilinear",
        "concatenation",
    ),
)
_QUANTIZED_NETWORKS = {
    "int8": ("densenet", "unet", "xception_odd", "efficientnet", "mobilenet_v1_batch8", "super_resolution"),
    "uint8": ("mobilenet_v1", "xception_odd", "resnet18_pytorch"),
    "dr8": ("vision_transformer", "mobilenet_v1"),
}
_QUANTIZED_LAYERS = {"int8": _CORE_LAYERS + _OTHER_LAYERS, "uint8": _CORE_LAYERS, "dr8": ("dense_vector",)}


class Recipe(NamedTuple):
    build: Callable[[Net], Model]
    variant: str = ""

    def to_bytes(self) -> bytes:
        model = self.build(Net())
        if self.variant:
            model = quantize(
                model,
                VARIANTS[self.variant],
                random_samples(model, 2),
                min_snr=-math.inf,
                backend="reference",
            ).model
        return write_model(model, identifier=b"TFL3")


def recipes() -> Iterator[tuple[str, Recipe]]:
    """By path inside the output folder, without the extension."""
    yield from ((f"networks/{name}", Recipe(build)) for name, build in NETWORKS.items())
    yield from ((f"operators/{name}", Recipe(build)) for name, build in OPERATORS.items())
    for variant in VARIANTS:
        for name in _QUANTIZED_NETWORKS[variant]:
            yield f"networks/{name}_{variant}", Recipe(NETWORKS[name], variant)
        for name in (f"{layer}_{size}" for layer in _QUANTIZED_LAYERS[variant] for size in SIZES):
            yield f"operators/{name}_{variant}", Recipe(OPERATORS[name], variant)


def write_models(folder: Path, match: str = "") -> Iterator[Path]:
    for name, recipe in recipes():
        if match in name:
            path = folder / f"{name}.tflite"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(recipe.to_bytes())
            yield path
