"""Translations of the operations that keep their meaning in circle, or nearly so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurun.frontend.nnapi.builder import GraphBuilder, blank, filled, integers
from neurun.ir.tensor import ABSENT, F32, I32, U8, Quantization, Tensor
from neurun.ops.base.common import Activation
from neurun.ops.base.operator import Operator, require

Translate = Callable[..., None]
"""Called with the builder, the list of outputs, and each input under its name in the table."""


def direct(target: str | type[Operator], order: str = "", **fixed: Any) -> Translate:
    """One operator. Tensors are its inputs, in NNAPI's order or in `order`; constants are its options."""

    def translate(builder: GraphBuilder, outputs: list[Tensor], **values: Any) -> None:
        names = order.split() or [name for name, value in values.items() if isinstance(value, Tensor | list)]
        groups = [values.pop(name, ABSENT) for name in names]
        inputs = [each for group in groups for each in (group if isinstance(group, list) else [group])]
        options = fixed | values
        if "fuse" in options:
            options["fused_activation_function"] = options.pop("fuse")
        if isinstance(target, str):
            builder.add(target, inputs, outputs, **options)
        else:
            builder.add(target(**options), inputs, outputs)

    return translate


def rescaling(inner: Translate) -> Translate:
    """circle's copying operators need inputs that are quantised as the output is, and NNAPI's do not."""

    def translate(builder: GraphBuilder, outputs: list[Tensor], **values: Any) -> None:
        def matched(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(matched, value))
            quantized = isinstance(value, Tensor) and value.quantization
            return builder.converted(value, value.dtype, outputs[0].quantization) if quantized else value

        inner(builder, outputs, **{name: matched(value) for name, value in values.items()})

    return translate


def along_axis(inner: Translate) -> Translate:
    """circle's operator works along the last axis, so `axis` is swapped there and back."""

    def translate(
        builder: GraphBuilder, outputs: list[Tensor], x: Tensor, axis: int = -1, **values: Any
    ) -> None:
        if axis == -1 or builder.axis(x, axis) == builder.axis(x, -1):
            return inner(builder, outputs, x=x, **values)
        order = list(range(len(builder.shape(x))))
        order[axis], order[-1] = order[-1], order[axis]
        result = blank(outputs[0])
        inner(builder, [result], x=builder.transposed(x, order), **values)
        outputs[0].quantization = result.quantization
        builder.add("TRANSPOSE", [result, integers(order)], outputs)

    return translate


def _number(value: float) -> Tensor:
    return Tensor.constant(np.array([value], F32))


def cast(builder: GraphBuilder, outputs: list[Tensor], x: Tensor) -> None:
    """Scales play no part, and a cast to uint8 saturates."""
    if outputs[0].dtype == U8 and x.dtype in (F32, I32):
        x = builder.apply("MINIMUM", builder.apply("MAXIMUM", x, filled(0, x)), filled(255, x))
    builder.add("CAST", [x], outputs)


def divide(builder: GraphBuilder, outputs: list[Tensor], x: Tensor, other: Tensor, fuse: Activation) -> None:
    """NNAPI floors the quotient of integers."""
    if x.dtype != I32:
        return builder.add("DIV", [x, other], outputs, fused_activation_function=fuse)
    quotient = builder.apply("FLOOR_DIV", x, other)
    builder.add("ADD", [quotient, integers(0)], outputs, fused_activation_function=fuse)


def elu(builder: GraphBuilder, outputs: list[Tensor], x: Tensor, alpha: float) -> None:
    if alpha == 1:
        return builder.add("ELU", [x], outputs)
    lower = builder.apply("ELU", builder.apply("MINIMUM", x, filled(0, x)))
    builder.add("ADD", [builder.apply("RELU", x), builder.apply("MUL", lower, filled(alpha, x))], outputs)


def log_softmax(builder: GraphBuilder, outputs: list[Tensor], x: Tensor, beta: float) -> None:
    if beta == 1:
        return builder.add("LOG_SOFTMAX", [x], outputs)
    with builder.through_float(outputs[0]) as result:
        builder.add("LOG_SOFTMAX", [builder.apply("MUL", builder.real(x), _number(beta))], [result])


def l2_normalization(builder: GraphBuilder, outputs: list[Tensor], x: Tensor) -> None:
    """NNAPI fixes the quantisation of the result, whatever its operand declares."""
    if x.quantization:
        outputs[0].quantization = Quantization.of(1 / 128, 128 if x.dtype == U8 else 0)
    builder.add("L2_NORMALIZATION", [x], outputs)


def instance_norm(
    builder: GraphBuilder, outputs: list[Tensor], x: Tensor, gamma: float, beta: float, epsilon: float
) -> None:
    # In circle, an epsilon of 0 stands for the default.
    builder.add("INSTANCE_NORM", [x, _number(gamma), _number(beta)], outputs, epsilon=epsilon or 1e-37)


def batch_norm(
    builder: GraphBuilder,
    outputs: list[Tensor],
    x: Tensor,
    moments: list[Tensor],
    layout: Tensor,
    **options: Any,
) -> None:
    data_format = "NCHW" if _text("data format", layout) == "NCHW" else "NHWC"
    builder.add("FusedBatchNormV3", [x, *moments], outputs, data_format=data_format, **options)


def einsum(builder: GraphBuilder, outputs: list[Tensor], x: list[Tensor], equation: Tensor) -> None:
    builder.add("Einsum", x, outputs, equation=_text("equation", equation))


def _known(role: str, tensor: Tensor) -> np.ndarray:
    require(tensor.data is not None, f"its {role} must be a constant")
    return tensor.value


def _text(role: str, tensor: Tensor) -> str:
    return _known(role, tensor).tobytes().rstrip(b"\0").decode("latin-1")


def squeeze(builder: GraphBuilder, outputs: list[Tensor], x: Tensor, axes: Tensor = ABSENT) -> None:
    builder.add("SQUEEZE", [x], outputs, squeeze_dims=tuple(_known("axes", axes).ravel().tolist()))


def transpose(builder: GraphBuilder, outputs: list[Tensor], x: Tensor, order: Tensor = ABSENT) -> None:
    if order is ABSENT:
        order = integers(range(len(builder.shape(x)))[::-1])
    builder.add("TRANSPOSE", [x, order], outputs)


def pad(
    builder: GraphBuilder, outputs: list[Tensor], x: Tensor, paddings: Tensor, value: Tensor = ABSENT
) -> None:
    if value is ABSENT:
        return builder.add("PAD", [x, paddings], outputs)
    if x.quantization:
        raw, limits = _known("value", value), np.iinfo(x.dtype)
        require(raw.dtype == I32 and limits.min <= raw.min() <= limits.max, f"its value must fit {x.dtype}")
        value = filled(raw, x)
    builder.add("PADV2", [x, paddings, value], outputs)


def channel_shuffle(builder: GraphBuilder, outputs: list[Tensor], x: Tensor, groups: int, axis: int) -> None:
    channels = builder.extent(x, axis)
    require(channels % groups == 0, f"{groups} groups do not divide {channels} channels")
    order = np.arange(channels).reshape(groups, -1).T.ravel()
    builder.add("GATHER", [x, integers(order)], outputs, axis=builder.axis(x, axis))


def pack(builder: GraphBuilder, outputs: list[Tensor], x: list[Tensor], axis: int, count: int = 0) -> None:
    require(count in (0, len(x)), f"its count is {count}, but it has {len(x)} tensors")
    builder.add("PACK", x, outputs, values_count=len(x), axis=axis)


def split_v(
    builder: GraphBuilder, outputs: list[Tensor], x: Tensor, sizes: Tensor, axis: Tensor, num_splits: int
) -> None:
    """As upstream, the outputs' declared dimensions settle sizes that are not constant."""
    declared = [each.signature or (-1,) for each in outputs]
    if (
        sizes.data is None
        and x not in builder.unshaped
        and all(len(s) == x.rank and -1 not in s for s in declared)
    ):
        for cut in np.flatnonzero(np.not_equal(declared[0], x.shape))[:1]:
            sizes, axis = integers([shape[cut] for shape in declared]), integers(cut)
    builder.add("SPLIT_V", [x, sizes, axis], outputs, num_splits=num_splits)


def multinomial(
    builder: GraphBuilder, outputs: list[Tensor], x: Tensor, samples: Tensor, seeds: Tensor
) -> None:
    require(seeds.size == 2, "it needs two seeds")
    seed, seed2 = _known("seeds", seeds).ravel().tolist()
    builder.add("MULTINOMIAL", [x, samples], outputs, seed=seed, seed2=seed2)


def lsh_projection(
    builder: GraphBuilder, outputs: list[Tensor], x: Tensor, items: Tensor, weights: Tensor, kind: int
) -> None:
    """Kind 3 is circle's sparse projection; kind 1 lacks the offset that sets each hash function apart."""
    require(kind <= 3, f"its kind must be 1, 2 or 3, not {kind}")
    inputs = [x, items] if weights is ABSENT else [x, items, weights]
    if kind != 1:
        return builder.add("LSH_PROJECTION", inputs, outputs, type=2 if kind == 2 else 1)
    buckets = builder.apply("LSH_PROJECTION", *inputs, like=outputs[0], type=1)
    offsets = np.arange(builder.extent(x, 0)) << builder.extent(x, 1)
    builder.add("SUB", [buckets, integers(offsets)], outputs)


def detection_postprocessing(
    builder: GraphBuilder,
    outputs: Sequence[Tensor],
    x: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    background_has_label: bool,
    **options: Any,
) -> None:
    scores, boxes, classes, count = outputs
    float_classes, float_count = Tensor((), F32), Tensor((), F32)
    options["num_classes"] = builder.extent(x, 2) - 1
    results = [boxes, float_classes, scores, float_count]
    builder.add("TFLite_Detection_PostProcess", [deltas, x, anchors], results, **options)
    if background_has_label:
        float_classes = builder.apply("ADD", float_classes, _number(1))
    builder.add("CAST", [float_classes], [classes])
    builder.add("CAST", [float_count], [count])
