"""How a range of real values becomes a scale and a zero point."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neurun.errors import ConfigError
from neurun.ir.tensor import I8, I16, I32, I64, U8, Quantization, Tensor


def rounded(values: np.ndarray) -> np.ndarray:
    """To nearest, halves away from zero."""
    return np.trunc(values + np.copysign(0.5, values))


class Grid(NamedTuple):
    """An integer type, and whether its zero point is always 0."""

    dtype: np.dtype
    symmetric: bool
    storage: str = ""  # As in `Tensor`.

    @property
    def limits(self) -> tuple[int, int]:
        if self.storage == "int4":
            return -8, 7
        info = np.iinfo(self.dtype)
        return -info.max if self.symmetric else info.min, info.max

    def fit(self, low: object, high: object, axis: int = 0, least_scale: object = 0.0) -> Quantization:
        """Parameters that cover zero and each range from `low` to `high`."""
        below, above = -np.minimum(np.asarray(low, float), 0), np.maximum(np.asarray(high, float), 0)
        first, last = self.limits
        if self.symmetric:
            scales = np.maximum(np.maximum(below, above) / last, 1e-8)
        else:
            scales = np.maximum((below + above) / (last - first), 1e-5)
        scales = np.maximum(scales, np.asarray(least_scale))
        return Quantization.of(scales, 0 if self.symmetric else first + rounded(below / scales), axis)

    def encode(self, constant: Tensor, quantization: Quantization) -> Tensor:
        scales, zero_points = quantization.spread(max(constant.rank, 1))
        steps = rounded(constant.value.astype(float) / scales) + zero_points
        stored = steps.clip(*self.limits).astype(self.dtype).reshape(constant.shape)
        return self.tensor(stored, constant.name, quantization)

    def tensor(self, stored: np.ndarray, name: str, quantization: Quantization) -> Tensor:
        return replace(Tensor.constant(stored, name, quantization), storage=self.storage)


class Scheme(NamedTuple):
    name: str
    tag: str  # In the default file name.
    weights: Grid
    activations: Grid | None = None  # None if they are stored in float32.
    biases: Grid = Grid(I32, symmetric=True)
    per_channel: bool = True
    corrects_biases: bool = False  # For the mean error of the rounded weights. Upstream's schemes do not.
    compensates: bool = False  # Samples decide which way each weight is rounded.
    dynamic: bool = False  # Products quantise their float inputs during the run.
    block: int = 0  # How many weights of a row share a scale, if not all.
    fallback: str = ""  # The scheme of the operators that this one harms too much; by default, float32.
    formats: tuple[str, ...] = ("circle",)  # Those whose runtimes run it. A tflite source gets the first.


_UINT8, _INT8, _INT16 = Grid(U8, symmetric=False), Grid(I8, symmetric=True), Grid(I16, symmetric=True)

INT8_WO = Scheme("int8_wo", "q8wo", _INT8, compensates=True, formats=("circle", "tflite"))
DYNAMIC_INT8 = Scheme(
    "dynamic_int8", "qd8", _INT8, compensates=True, dynamic=True, formats=("tflite", "circle")
)
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("uint8", "q8", _UINT8, _UINT8, fallback=DYNAMIC_INT8.name),
        INT8_WO._replace(
            name="int8",
            tag="qi8",
            activations=Grid(I8, symmetric=False),
            corrects_biases=True,
            fallback=DYNAMIC_INT8.name,
        ),
        Scheme("int16", "q16", _INT16, _INT16, Grid(I64, symmetric=True)),
        INT8_WO,
        Scheme("int16_wo", "q16wo", _INT16),
        DYNAMIC_INT8,
        DYNAMIC_INT8._replace(
            name="int4", tag="q4", weights=Grid(I8, True, "int4"), block=32, fallback=DYNAMIC_INT8.name
        ),
    )
}


def scheme_named(scheme: str | Scheme) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if scheme not in SCHEMES:
        raise ConfigError(f"{scheme!r} is not a quantisation scheme", f"choose from {', '.join(SCHEMES)}")
    return SCHEMES[scheme]
