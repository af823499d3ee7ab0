"""Builds a float32 graph layer by layer."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import ABSENT, F16, F32, I8, I32, Quantization, Tensor
from neurun.ops.base.common import Activation, Padding
from neurun.ops.table import OPERATORS

NONE, RELU, RELU6 = Activation.NONE, Activation.RELU, Activation.RELU6
SAME, VALID = Padding.SAME, Padding.VALID


def _operand(value: Any) -> Tensor:
    if value is None or isinstance(value, Tensor):
        return value or ABSENT
    array = np.asarray(value)
    return Tensor.constant(array.astype(I32 if array.dtype.kind == "i" else F32))


class Net:
    """An operand is a tensor, None for an absent one, or the values of a constant."""

    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._nodes: list[Node] = []
        self._rng = np.random.default_rng(0)

    def model(self, *outputs: Tensor) -> Model:
        return Model([Graph(self._inputs, list(outputs), self._nodes, "main")])

    def input(self, *shape: int, dtype: np.dtype = F32) -> Tensor:
        self._inputs.append(Tensor(shape, dtype, f"input{len(self._inputs)}"))
        return self._inputs[-1]

    def random(self, *shape: int, deviation: float = 0.1, mean: float = 0.0) -> Tensor:
        return _operand(self._rng.standard_normal(shape, F32) * deviation + mean)

    def weights(self, *shape: int, fan_in: int) -> Tensor:
        """Sized to keep activations near 1 through many layers."""
        return self.random(*shape, deviation=math.sqrt(1.5 / fan_in))

    def narrow_weights(self, rows: int, depth: int, bits: int, block: int = 0) -> Tensor:
        limit = 2 ** (bits - 1) - 1
        values = self._rng.integers(-limit, limit, (rows, depth), I8, endpoint=True)
        scales = self._rng.uniform(1, 2, (rows, depth // block) if block else rows) / (
            limit * math.sqrt(depth)
        )
        quantization = Quantization.of(scales.astype(F16), block=block) if block else Quantization.of(scales)
        return replace(Tensor.constant(values, "", quantization), storage="int4" if bits == 4 else "")

    def ops(self, name: str, *operands: Any, dtypes: tuple[np.dtype, ...], **options: Any) -> list[Tensor]:
        index = len(self._nodes)
        outputs = [Tensor((), dtype, f"{name.lower()}{index}_{at}") for at, dtype in enumerate(dtypes)]
        node = Node(OPERATORS[name](**options), list(map(_operand, operands)), outputs, index)
        for position, operand in enumerate(node.inputs):  # OpenVINO tells tensors apart by name.
            operand.name = operand.name or f"constant{index}_{position}"
        for output, shape in zip(outputs, node.op.infer(node), strict=True):
            output.shape = tuple(shape)
        self._nodes.append(node)
        return outputs

    def op(self, name: str, *operands: Any, dtype: np.dtype = F32, **options: Any) -> Tensor:
        return self.ops(name, *operands, dtypes=(dtype,), **options)[0]

    def conv(
        self, x: Tensor, channels: int, size: int = 1, stride: int = 1, act: Activation = RELU, **options: Any
    ) -> Tensor:
        weights = self.weights(channels, size, size, x.shape[3], fan_in=size * size * x.shape[3])
        options = _sliding(stride, act) | options
        return self.op("CONV_2D", x, weights, self.random(channels), **options)

    def depthwise(
        self, x: Tensor, size: int = 3, stride: int = 1, act: Activation = NONE, **options: Any
    ) -> Tensor:
        weights = self.weights(1, size, size, x.shape[3], fan_in=size * size)
        options = _sliding(stride, act) | options
        return self.op(
            "DEPTHWISE_CONV_2D", x, weights, self.random(x.shape[3]), depth_multiplier=1, **options
        )

    def transpose_conv(self, x: Tensor, channels: int, size: int, stride: int = 2) -> Tensor:
        batch, height, width, depth = x.shape
        weights = self.weights(channels, size, size, depth, fan_in=size * size * depth // stride**2)
        shape = [batch, height * stride, width * stride, channels]
        return self.op("TRANSPOSE_CONV", shape, weights, x, self.random(channels), **_sliding(stride, NONE))

    def pool(self, kind: str, x: Tensor, size: int, stride: int, padding: Padding = SAME) -> Tensor:
        options = _sliding(stride, NONE, padding)
        return self.op(f"{kind}_POOL_2D", x, filter_height=size, filter_width=size, **options)

    def dense(self, x: Tensor, units: int, act: Activation = NONE, bits: int = 0, block: int = 0) -> Tensor:
        """With `bits`, the weights are integers and there is no bias, as in language models."""
        depth = x.shape[-1]
        weights = (
            self.narrow_weights(units, depth, bits, block)
            if bits
            else self.weights(units, depth, fan_in=depth)
        )
        bias = None if bits else self.random(units)
        options: dict[str, Any] = {"keep_num_dims": True, "asymmetric_quantize_inputs": True}
        return self.op("FULLY_CONNECTED", x, weights, bias, fused_activation_function=act, **options)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self.op("RESHAPE", x, shape)

    def transpose(self, x: Tensor, *order: int) -> Tensor:
        return self.op("TRANSPOSE", x, order)

    def concat(self, *parts: Tensor, axis: int = -1) -> Tensor:
        return self.op("CONCATENATION", *parts, axis=axis)

    def split(self, x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
        return self.ops("SPLIT", axis, x, dtypes=(F32,) * count, num_splits=count)

    def pad(self, x: Tensor, width: int) -> Tensor:
        return self.op("PAD", x, [[0, 0], [width, width], [width, width], [0, 0]])

    def mean(self, x: Tensor, *axes: int, keep_dims: bool = True) -> Tensor:
        return self.op("MEAN", x, axes, keep_dims=keep_dims)

    def softmax(self, x: Tensor) -> Tensor:
        return self.op("SOFTMAX", x, beta=1.0)

    def silu(self, x: Tensor) -> Tensor:
        return self.op("MUL", x, self.op("LOGISTIC", x))

    def batch_norm(self, x: Tensor, act: Activation = RELU) -> Tensor:
        """One that follows no convolution, so the converter could not fold it."""
        scaled = self.op("MUL", x, self.random(x.shape[-1], mean=1))
        return self.op("ADD", scaled, self.random(x.shape[-1]), fused_activation_function=act)

    def layer_norm(self, x: Tensor) -> Tensor:
        mean = self.mean(x, -1)
        variance = self.mean(self.op("SQUARED_DIFFERENCE", x, mean), -1)
        gain = self.op(
            "MUL", self.op("RSQRT", self.op("ADD", variance, 1e-6)), self.random(x.shape[-1], mean=1)
        )
        shift = self.op("SUB", self.random(x.shape[-1]), self.op("MUL", mean, gain))
        return self.op("ADD", self.op("MUL", x, gain), shift)

    def rms_norm(self, x: Tensor) -> Tensor:
        power = self.op("MUL", self.op("SUM", self.op("MUL", x, x), [-1], keep_dims=True), 1 / x.shape[-1])
        normed = self.op("MUL", x, self.op("RSQRT", self.op("ADD", power, 1e-6)))
        return self.op("MUL", normed, self.random(x.shape[-1], mean=1))

    def lstm(self, x: Tensor, units: int) -> Tensor:
        from_input, recurrent = (
            [self.weights(units, depth, fan_in=depth) for _ in range(4)] for depth in (x.shape[-1], units)
        )
        biases = [self.random(units) for _ in range(4)]
        state = [Tensor((x.shape[0], units), F32, variable=True) for _ in range(2)]
        operands = [x, *from_input, *recurrent, *[None] * 3, *biases, None, None, *state, *[None] * 4]
        return self.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, fused_activation_function=Activation.TANH)

    def classify(self, x: Tensor, classes: int = 1000) -> Model:
        return self.model(self.dense(self.mean(x, 1, 2, keep_dims=False), classes))


def _sliding(stride: int, act: Activation, padding: Padding = SAME) -> dict[str, Any]:
    return {"stride_h": stride, "stride_w": stride, "padding": padding, "fused_activation_function": act}
