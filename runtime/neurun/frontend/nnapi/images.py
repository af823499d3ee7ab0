"""Translations of convolution, pooling and resizing: explicit padding, groups, and mixed signedness."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from neurun.frontend.nnapi.builder import GraphBuilder, blank, filled, integers
from neurun.frontend.nnapi.general import Translate
from neurun.ir.tensor import ABSENT, F32, I8, U8, Quantization, Tensor
from neurun.ops.base.common import Activation, Padding, quantization_of, scale_of, zero_of
from neurun.ops.base.operator import require

Margins = tuple[tuple[int, int], tuple[int, int]]  # Above and below, then left and right.


def _padding(
    builder: GraphBuilder, x: Tensor, spans: Sequence[int], options: dict[str, Any]
) -> tuple[Padding, Margins | None]:
    """Takes the padding out of the options: one of circle's schemes, and margins where neither is enough."""
    if "padding" in options:
        return options.pop("padding"), None
    left, right, top, bottom = options.pop("margins")
    margins = ((top, bottom), (left, right))
    if not any((left, right, top, bottom)):
        return Padding.VALID, None
    if x not in builder.unshaped:
        strides = (options["stride_h"], options["stride_w"])
        totals = [
            max(span - (builder.extent(x, axis) % stride or stride), 0)
            for axis, span, stride in zip((1, 2), spans, strides, strict=True)
        ]
        if margins == tuple((total // 2, total - total // 2) for total in totals):
            return Padding.SAME, None
    return Padding.VALID, margins


def _padded(builder: GraphBuilder, x: Tensor, margins: Margins | None, value: float | None = None) -> Tensor:
    if margins is None:
        return x
    amounts = integers([(0, 0), *margins, (0, 0)])
    return (
        builder.apply("PAD", x, amounts)
        if value is None
        else builder.apply("PADV2", x, amounts, filled(value, x))
    )


@contextmanager
def _signed_like(
    builder: GraphBuilder, weights: Tensor, x: Tensor, output: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """The input and output to use. circle has no uint8 operators with int8 weights, so those shift by 128."""
    if (x.dtype, weights.dtype) != (U8, I8):
        yield x, output
        return
    before, after = (Quantization.of(scale_of(each), zero_of(each) - 128) for each in (x, output))
    signed = Tensor((), I8, quantization=after)
    yield builder.converted(x, I8, before), signed
    builder.add("QUANTIZE", [signed], [output])


def _scaled_bias(bias: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """NNAPI implies a bias's scale, and circle stores it. Each use of a constant bias may have its own."""
    if not x.quantization or bias.data is None:
        return bias
    return Tensor.constant(
        bias.data, bias.name, Quantization.of(scale_of(x) * quantization_of(weights).scales)
    )


def _on_symmetric_grid(builder: GraphBuilder, x: Tensor, depth: int) -> Tensor:
    """Each row rounded to 127 steps on either side of zero."""
    rows = builder.apply("RESHAPE", x, integers([-1, depth]))
    largest = builder.apply("REDUCE_MAX", builder.apply("ABS", rows), integers([1]), keep_dims=True)
    step = builder.apply("MAXIMUM", builder.apply("DIV", largest, filled(127, x)), filled(1e-36, x))
    return builder.apply("MUL", builder.apply("ROUND", builder.apply("DIV", rows, step)), step)


def fully_connected(
    builder: GraphBuilder, outputs: list[Tensor], x: Tensor, weights: Tensor, bias: Tensor, fuse: Activation
) -> None:
    if x.dtype == F32 and weights.dtype == I8 and weights.quantization:
        # The conformance cases hold onert's rounding, which has no zero point, unlike the operator's own.
        x = _on_symmetric_grid(builder, x, builder.extent(weights, 1))
        weights.quantization = replace(weights.quantization, weights_only=True)
    with _signed_like(builder, weights, x, outputs[0]) as (x, output):
        inputs = [x, weights, _scaled_bias(bias, x, weights)]
        builder.add("FULLY_CONNECTED", inputs, [output], fused_activation_function=fuse)


def convolution(target: str) -> Translate:
    def translate(
        builder: GraphBuilder,
        outputs: list[Tensor],
        x: Tensor,
        filter: Tensor,
        bias: Tensor,
        fuse: Activation,
        dilation: Sequence[int] = (1, 1),
        groups: int | None = None,
        **options: Any,
    ) -> None:
        if target == "CONV_2D" and builder.unshaped.isdisjoint((x, filter)):
            channels, wanted = builder.extent(x, 3), builder.extent(filter, 3) * (groups or 1)
            require(channels == wanted, f"its input has {channels} channels, and its filter takes {wanted}")
        spans = [(builder.extent(filter, axis) - 1) * dilation[2 - axis] + 1 for axis in (1, 2)]
        padding, margins = _padding(builder, x, spans, options)
        options |= {"padding": padding, "dilation_w_factor": dilation[0], "dilation_h_factor": dilation[1]}
        with _signed_like(builder, filter, x, outputs[0]) as (x, output):
            inputs = [_padded(builder, x, margins), filter, _scaled_bias(bias, x, filter)]
            builder.add(target, inputs, [output], fused_activation_function=fuse, **options)

    return translate


def transposed_convolution(
    builder: GraphBuilder,
    outputs: list[Tensor],
    x: Tensor,
    filter: Tensor,
    bias: Tensor = ABSENT,
    output_shape: Tensor = ABSENT,
    margins: Sequence[int] = (0, 0, 0, 0),
    padding: Padding = Padding.VALID,
    fuse: Activation = Activation.NONE,
    **strides: int,
) -> None:
    """Explicit padding is cut from the edges of the whole result."""
    left, right, top, bottom = margins
    if output_shape is ABSENT:
        height, width = (
            (builder.extent(x, axis) - 1) * strides[name] + builder.extent(filter, axis)
            for axis, name in ((1, "stride_h"), (2, "stride_w"))
        )
        require(top + bottom < height and left + right < width, "its padding leaves no output")
        batch = builder.apply("GATHER", builder.apply("SHAPE", x, like=integers(0)), integers([0]))
        sizes = integers([height, width, builder.extent(filter, 0)])
        output_shape = builder.apply("CONCATENATION", batch, sizes)
    whole = blank(outputs[0]) if any(margins) else outputs[0]
    with _signed_like(builder, filter, x, whole) as (x, output):
        inputs = [output_shape, filter, x, *([] if bias is ABSENT else [_scaled_bias(bias, x, filter)])]
        builder.add(
            "TRANSPOSE_CONV", inputs, [output], padding=padding, fused_activation_function=fuse, **strides
        )
    if any(margins):
        kept = integers([-1, height - top - bottom, width - left - right, -1])
        builder.add("SLICE", [whole, integers([0, top, left, 0]), kept], outputs)


def pooling(target: str) -> Translate:
    """Cells in the padding take no part: they never win a maximum, and do not count in a mean."""

    def translate(
        builder: GraphBuilder, outputs: list[Tensor], x: Tensor, fuse: Activation, **options: Any
    ) -> None:
        padding, margins = _padding(builder, x, (options["filter_height"], options["filter_width"]), options)
        options["padding"] = padding
        if margins is None or target == "MAX_POOL_2D":
            padded = _padded(builder, x, margins, -np.inf if x.dtype == F32 else np.iinfo(x.dtype).min)
            return builder.add(target, [padded], outputs, fused_activation_function=fuse, **options)
        ones = Tensor.constant(np.ones((1, builder.extent(x, 1), builder.extent(x, 2), 1), F32))
        diluted, share = (
            builder.apply(target, _padded(builder, each, margins), **options)
            for each in (builder.real(x), ones)
        )
        require(share.value.all(), "one of its windows lies wholly in the padding")
        with builder.through_float(outputs[0]) as result:
            builder.add("DIV", [diluted, share], [result], fused_activation_function=fuse)

    return translate


def resize(target: str) -> Translate:
    """Integers give the new size, and floats give factors."""

    def translate(
        builder: GraphBuilder, outputs: list[Tensor], x: Tensor, width: float, height: float, **options: bool
    ) -> None:
        if isinstance(width, float):
            height, width = (
                np.floor(np.float32(f) * builder.extent(x, a)) for a, f in ((1, height), (2, width))
            )
        require(0 < height < 2**31 and 0 < width < 2**31, f"it cannot resize to {width} by {height}")
        builder.add(target, [x, integers([height, width])], outputs, **options)

    return translate


def batch_to_space(builder: GraphBuilder, outputs: list[Tensor], x: Tensor, block: Tensor) -> None:
    builder.add("BATCH_TO_SPACE_ND", [x, block, integers(np.zeros((builder.extent(block, 0), 2)))], outputs)
