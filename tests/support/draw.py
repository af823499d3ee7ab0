"""Draws the shapes, scales, values and weights of one random model."""

import math

import numpy as np

from neurun.ir.tensor import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16
from neurun.ops.base.common import Activation, Padding
from tests.support.models import Builder, constant, random_array, tensor

CHANNELS = (1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 48, 65)  # Around every vector width.
CLAMPS = (Activation.NONE, Activation.NONE, Activation.RELU, Activation.RELU6, Activation.RELU_N1_TO_1)
QUANTIZED = {"int8": I8, "uint8": U8, "int16": I16, "uint16": U16}
PLAIN = {"f32": F32, "f16": F16, "f64": F64, "i8": I8, "i16": I16, "i32": I32, "i64": I64, "bool": BOOL}
# A kind of weights: the kind of the activations, then the weights' type, and what has a scale.
WEIGHTS = {
    "f32": ("f32", F32, None),
    "int8": ("int8", I8, "channel"),
    "int8_tensor": ("int8", I8, "tensor"),
    "int8_int4": ("int8", "int4", "channel"),
    "uint8": ("uint8", U8, "tensor"),
    "uint8_channel": ("uint8", U8, "channel"),
    "int16": ("int16", I8, "channel"),
    "int16_bias32": ("int16", I8, "channel"),
    "int16_int16": ("int16", I16, "channel"),
    "uint16": ("uint16", I8, "channel"),
    "hybrid": ("f32", I8, "channel"),
    "hybrid_tensor": ("f32", I8, "tensor"),
    "hybrid_int4": ("f32", "int4", "channel"),
    "weights_int16": ("f32", I16, "channel"),
    "weights_f16": ("f32", F16, None),
    "hybrid_block": ("f32", "int4", "block"),
}


class Draw:
    """Builds one model. Values span about `reach` on each side of zero, whatever their type."""

    def __init__(self, rng, kind):
        self.rng, self.kind, self.builder, self.arrays = rng, kind, Builder(), []
        self.activations = WEIGHTS.get(kind, (kind,))[0]
        self.dtype = (QUANTIZED | PLAIN)[self.activations]
        self.quantized = self.activations in QUANTIZED

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def flag(self):
        return self.pick(False, True)

    def activation(self):
        """A hybrid result is judged against its largest value, which a tight clamp would hide."""
        return Activation.NONE if self.kind.startswith("hybrid") else self.pick(*CLAMPS)

    def shape(self, rank=None):
        rank = self.between(1, 5) if rank is None else rank
        return (*(self.between(1, 5) for _ in range(rank - 1)), self.pick(*CHANNELS))

    def image(self, channels=None, rank=4):
        sides = [self.between(1, 12 if rank == 4 else 5) for _ in range(rank - 2)]
        return (self.pick(1, 1, 2), *sides, channels or self.pick(*CHANNELS))

    def steps(self, reach=4.0, positive=False):
        """The arguments of `tensor` and `constant` that quantise it."""
        if not self.quantized:
            return {}
        limits = np.iinfo(self.dtype)
        zero_point = limits.min if positive else limits.min + (self.between(64, 191) << (limits.bits - 8))
        scale = reach * self.rng.uniform(0.5, 2) / (1 << (limits.bits - 1))
        return {"scale": scale, "zero_point": 0 if self.dtype == I16 else zero_point}

    def output(self, reach=4.0):
        return tensor((), self.dtype, **self.steps(reach))

    def values(self, shape, steps, positive=False):
        array = random_array(self.rng, shape, self.dtype)
        if not positive:
            return array
        if self.dtype.kind == "f":
            return np.asarray(np.abs(array) + 0.125)
        return np.asarray(np.maximum(array, steps.get("zero_point", 0) + 1))

    def input(self, shape, reach=4.0, positive=False, steps=None, fixed=False):
        steps = steps or self.steps(reach, positive)
        array = self.values(shape, steps, positive)
        if fixed:
            return constant(array, **steps)
        self.arrays.append(array)
        return self.builder.input(shape, self.dtype, **steps)

    def broadcasting(self, shape):
        """The same shape half of the time."""
        if self.flag():
            return shape
        return tuple(self.pick(extent, 1) for extent in shape[self.between(0, len(shape)) :])

    def weights(self, shape, axis, source, biased=True):
        """Weights that keep the output near the source's size, and a bias."""
        _, dtype, scaled = WEIGHTS[self.kind]
        channels, gain = shape[axis], math.sqrt(shape[axis] / math.prod(shape))
        floats = random_array(self.rng, channels) if biased else None
        if not scaled:
            return constant(random_array(self.rng, shape) * gain, dtype), floats
        narrow = isinstance(dtype, str)
        limits = np.iinfo(I8 if narrow else dtype)
        top = 7 if narrow else limits.max
        count = {"tensor": 1, "channel": channels, "block": (channels, shape[-1] // 32)}[scaled]
        scales = (self.rng.uniform(1, 2, count) * gain / top).astype(F16 if scaled == "block" else F32)
        zero_points = self.rng.integers(96, 160, count) if limits.min == 0 else 0
        values = self.rng.integers(limits.min and -top, top, shape, limits.dtype, endpoint=True)
        weights = constant(values, None, scales, zero_points, axis)
        weights.storage = dtype if narrow else ""
        if scaled == "block":
            weights.quantization = weights.quantization.of(scales, block=32)
        if not (self.quantized and biased):
            return weights, floats
        scales = weights.quantization.scales * source.quantization.scale
        wide = self.dtype.itemsize == 2 and self.kind != "int16_bias32"
        return weights, constant(np.rint(floats / scales), I64 if wide else I32, scales)

    def window(self, dilated=True, axes="hw"):
        options = {f"stride_{axis}": self.pick(1, 1, 2, 3) for axis in axes}
        if dilated:
            options |= {f"dilation_{axis}_factor": self.pick(1, 1, 2, 3) for axis in axes}
        return options | {"padding": self.pick(*Padding), "fused_activation_function": self.activation()}
