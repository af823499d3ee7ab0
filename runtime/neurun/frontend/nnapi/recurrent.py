"""Translations of the recurrent operations, whose states are plain inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurun.frontend.nnapi.builder import GraphBuilder, blank, integers
from neurun.ir.tensor import F32, I8, I16, U8, Quantization, Tensor
from neurun.ops.base.common import Activation, scale_of
from neurun.ops.base.operator import require
from neurun.ops.recurrent.lstm import KernelType, Lstm


def rnn(builder: GraphBuilder, outputs: list[Tensor], x: Tensor, operands: list[Tensor], fuse: int) -> None:
    builder.add("RNN", [x, *operands], outputs[::-1], fused_activation_function=fuse)


def lstm(
    builder: GraphBuilder,
    outputs: list[Tensor],
    x: Tensor,
    operands: list[Tensor],
    fuse: int,
    norms: Sequence[Tensor] = (),
    **clips: float,
) -> None:
    scratch, hidden, cell, output = outputs
    builder.add(
        "LSTM", [x, *operands, *norms], [output, hidden, cell], fused_activation_function=fuse, **clips
    )
    # The contents of the scratch buffer are unspecified, but not its shape: a row of cells for each gate.
    gates = sum(bool(weights.size) for weights in operands[:4])
    builder.add("TILE", [builder.apply("ZEROS_LIKE", cell), integers([1, gates])], [scratch])


def bidirectional_lstm(
    builder: GraphBuilder,
    outputs: list[Tensor],
    x: Tensor,
    operands: list[Tensor],
    norms: list[Tensor],
    fuse: int,
    **options: Any,
) -> None:
    inputs = [x, *operands, *(norms if any(each.size for each in norms) else [])]
    builder.add("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, outputs, fused_activation_function=fuse, **options)


def quantized_lstm(
    builder: GraphBuilder,
    outputs: list[Tensor],
    gate_scales: list[float],
    hidden_zero_point: int,
    hidden_scale: float,
    cell_clip: float,
    proj_clip: float,
    **tensors: Any,
) -> None:
    op = Lstm(fused_activation_function=Activation.TANH, cell_clip=cell_clip, proj_clip=proj_clip)
    op.intermediates = (
        *(Tensor((0,), I16, quantization=Quantization.of(scale)) for scale in gate_scales),
        Tensor((0,), I8, quantization=Quantization.of(hidden_scale, hidden_zero_point)),
    )
    inputs = [each for value in tensors.values() for each in (value if isinstance(value, list) else [value])]
    builder.add(op, inputs, [outputs[2], *outputs[:2]])


def quantized_16bit_lstm(
    builder: GraphBuilder,
    outputs: list[Tensor],
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    cell: Tensor,
    hidden: Tensor,
) -> None:
    """circle's basic kernel, which takes one matrix and one bias, with the cell gate second.

    Android puts the recurrent weights in the first columns, though the input comes first in the product.
    """
    order = (0, 2, 1, 3)
    rows = [builder.apply("CONCATENATION", weights[4 + gate], weights[gate], axis=1) for gate in order]
    matrix = builder.apply("CONCATENATION", *rows)
    bias = builder.apply("CONCATENATION", *(biases[gate] for gate in order))
    require(x.dtype == U8, "it takes only TENSOR_QUANT8_ASYMM")
    bias.quantization = Quantization.of(scale_of(x) * scale_of(matrix))
    results = [outputs[1], outputs[0], blank(x), Tensor((), I16, quantization=Quantization.of(2**-12))]
    op = Lstm(fused_activation_function=Activation.TANH, kernel_type=KernelType.BASIC)
    builder.add(op, [x, hidden, matrix, bias, cell], results)


def svdf(
    builder: GraphBuilder,
    outputs: list[Tensor],
    x: Tensor,
    weights: list[Tensor],
    bias: Tensor,
    state: Tensor,
    rank: int,
    fuse: int,
) -> None:
    """NNAPI shifts each filter's memory after the step, leaving a zero; circle shifts it before."""
    filters, memory = (builder.extent(weights[1], axis) for axis in (0, 1))
    slots = np.arange(filters * memory).reshape(filters, memory)
    before = builder.apply("GATHER", state, integers(np.roll(slots, 1, 1).ravel()), axis=1)
    after = Tensor((), F32)
    builder.add(
        "SVDF", [x, *weights, bias, before], [outputs[1], after], rank=rank, fused_activation_function=fuse
    )
    shifted = builder.apply("GATHER", after, integers(np.roll(slots, -1, 1).ravel()), axis=1)
    kept = Tensor.constant((slots % memory < memory - 1).ravel())
    builder.add("SELECT_V2", [kept, shifted, Tensor.constant(np.zeros((), F32))], outputs[:1])
