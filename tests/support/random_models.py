"""Seeded random models of the arithmetic operators, for checking `reference` and any backend.

for case in cases("CONV_2D", "int8", count=5):
    outputs = Session(case.model, backend="cpu").run(case.inputs)

`RECIPES` lists each operator with the kinds of operand that it is drawn with.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np

from neurun.ir.graph import Model
from neurun.ir.tensor import BOOL, F32, I16, I32, I64
from neurun.ops.base.operator import OperandError
from neurun.ops.table import OPERATORS
from tests.support.draw import CHANNELS, PLAIN, QUANTIZED, WEIGHTS, Draw
from tests.support.models import constant, random_array, tensor

RECIPES = {}


class Case(NamedTuple):
    model: Model
    inputs: list


def recipe(names, *kinds):
    """Registers a function that adds operators of the given class to a `Draw`, and gives the output."""

    def register(function):
        RECIPES.update(dict.fromkeys(names.split(), (function, kinds)))
        return function

    return register


def cases(name, kind, count, seed=0):
    rng = np.random.default_rng([zlib.crc32(f"{name} {kind}".encode()), seed])
    while count:
        draw = Draw(rng, kind)
        try:
            output = RECIPES[name][0](draw, OPERATORS.get(name))
        except OperandError as error:
            if "window does not fit" not in str(error):
                raise
            continue
        count -= 1
        yield Case(draw.builder.model(output), draw.arrays)


def every_recipe():
    return [(name, kind) for name, (_, kinds) in RECIPES.items() for kind in kinds]


REAL = ("f32", *QUANTIZED)
NUMBER = (*REAL, "i32", "i64")


@recipe("ABS NEG SIGN SQUARE RELU RELU6", *REAL, "f16", "i32")
@recipe("SIN COS EXP FLOOR CEIL ROUND ELU HARD_SWISH RELU_N1_TO_1 RELU_0_TO_1 Erf", *REAL, "f16")
def unary(draw, op):
    return draw.builder.add(op(), draw.input(draw.shape()), output=draw.output())


@recipe("SQRT RSQRT LOG", *REAL, "f16")
def of_positives(draw, op):
    return draw.builder.add(op(), draw.input(draw.shape(), positive=True), output=draw.output())


@recipe("GELU LEAKY_RELU", *REAL)
def unary_with_option(draw, op):
    options = (
        {"approximate": draw.flag()} if op.name == "GELU" else {"alpha": draw.pick(0.125, 0.25, 1.5, -0.5)}
    )
    return draw.builder.add(op(**options), draw.input(draw.shape()), output=draw.output())


def fixed_range(draw, low, high, dtype=None):
    """An output whose scale and zero point LiteRT prescribes."""
    dtype = dtype or draw.dtype
    if not draw.quantized or dtype == I16 == draw.dtype:
        return tensor((), dtype, max(-low, high) / 2**15 if draw.quantized else None)
    limits = np.iinfo(dtype)
    scale = (high - low) / (1 << limits.bits)
    return tensor((), dtype, scale, min(limits.min - round(low / scale), limits.max))


@recipe("LOGISTIC TANH L2_NORMALIZATION", *REAL, "f16")
def bounded(draw, op):
    source = draw.input(draw.shape(draw.between(1, 4)), draw.pick(1, 4, 16))
    return draw.builder.add(op(), source, output=fixed_range(draw, -(op.name != "LOGISTIC"), 1))


@recipe("SOFTMAX", *REAL, "f16")
def softmax(draw, op):
    source = draw.input(draw.shape(), draw.pick(1, 8, 40))
    output = fixed_range(draw, 0, 1, draw.pick(None, None, I16) if draw.quantized else None)
    return draw.builder.add(op(beta=draw.pick(1.0, 0.5, 2.0)), source, output=output)


@recipe("LOG_SOFTMAX", *REAL)
def log_softmax(draw, op):
    return draw.builder.add(op(), draw.input(draw.shape(), draw.pick(1, 8)), output=fixed_range(draw, -16, 0))


def operand_pair(draw, positive=(False, False), steps=None):
    shape = draw.shape()
    shapes = draw.pick(
        (shape, draw.broadcasting(shape)), (draw.broadcasting(shape), draw.broadcasting(shape))
    )
    first = draw.input(shapes[0], positive=positive[0], steps=steps)
    return first, draw.input(shapes[1], positive=positive[1], steps=steps, fixed=draw.flag())


@recipe("ADD SUB MUL DIV", *NUMBER, "f16", "i16")
def arithmetic(draw, op):
    operands = operand_pair(draw, (False, op.name == "DIV"))
    return draw.builder.add(op(fused_activation_function=draw.activation()), *operands, output=draw.output())


@recipe("SQUARED_DIFFERENCE", *REAL, "i32")
@recipe("BITWISE_XOR", "i8", "i16", "i32")
@recipe("LOGICAL_AND LOGICAL_OR", "bool")
def binary(draw, op):
    return draw.builder.add(op(), *operand_pair(draw), output=draw.output(16))


@recipe("ATAN2", "f32", "f64")
@recipe("STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM", "f32", "i32")
@recipe("STABLEHLO_AND", "i32", "bool")
def of_equal_shapes(draw, op):
    shape = draw.shape()
    return draw.builder.add(op(), draw.input(shape), draw.input(shape))


@recipe("PRELU", *REAL)
def prelu(draw, op):
    source, slopes = (
        draw.input(draw.shape(draw.between(1, 4))),
        Draw(draw.rng, "int8") if draw.dtype == I16 else draw,
    )
    slope = slopes.input(draw.broadcasting(source.shape), 1, fixed=True)
    return draw.builder.add(op(), source, slope, output=draw.output())


@recipe("FLOOR_DIV FLOOR_MOD", "f32", "i8", "i16", "i32", "i64")
def floor_division(draw, op):
    dividend, divisor = operand_pair(draw, (False, True))
    return draw.builder.add(
        op(), dividend, constant(-divisor.data - 1) if divisor.data is not None else divisor
    )


@recipe("POW", "f32", "i32")
@recipe("RIGHT_SHIFT", "i8", "i16", "i32")
def small_right_operand(draw, op):
    source = draw.input(draw.shape(), positive=draw.dtype == F32)
    counts = draw.rng.uniform(0, 4.5, draw.broadcasting(source.shape))
    return draw.builder.add(op(), source, constant(counts, draw.dtype))


@recipe("MAXIMUM MINIMUM", *NUMBER, "f16")
def extremum(draw, op):
    return draw.builder.add(op(), *operand_pair(draw, steps=draw.steps()))


@recipe("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", *NUMBER)
def comparison(draw, op):
    steps = draw.steps() if draw.dtype == I16 or draw.flag() else None  # LiteRT orders int16 as it is stored.
    return draw.builder.add(op(), *operand_pair(draw, steps=steps), output=BOOL)


@recipe("ADD_N", "f32", "i32")
def add_n(draw, op):
    shape = draw.shape()
    return draw.builder.add(op(), *(draw.input(shape) for _ in range(draw.between(2, 5))))


@recipe("SELECT SELECT_V2", *NUMBER, "bool")
def selection(draw, op):
    shape, steps = draw.shape(draw.between(1, 4)), draw.steps()
    shapes = [draw.pick(shape, shape[:1], ()), shape, shape]
    if op.name == "SELECT_V2":
        shapes = [draw.broadcasting(shape) for _ in range(3)]
    condition = random_array(draw.rng, shapes[0], BOOL)
    return draw.builder.add(op(), condition, *(draw.input(each, steps=steps) for each in shapes[1:]))


@recipe("CAST", *PLAIN)
def cast(draw, op):
    return draw.builder.add(op(), draw.input(draw.shape()), output=draw.pick(*PLAIN.values()))


@recipe("QUANTIZE", *REAL)
def quantize(draw, op):
    targets = {"int16": ("int8", "int16"), "uint16": QUANTIZED}
    target = Draw(draw.rng, draw.pick(*targets.get(draw.kind, ("int8", "uint8", "int16"))))
    return draw.builder.add(op(), draw.input(draw.shape()), output=target.output(draw.pick(1, 4)))


@recipe("DEQUANTIZE", *QUANTIZED, "f16")
def dequantize(draw, op):
    return draw.builder.add(op(), draw.input(draw.shape()), output=F32)


@recipe("FAKE_QUANT", "f32")
def fake_quant(draw, op):
    low, high = (float(F32.type(each)) for each in (draw.rng.uniform(-2, 0.2), draw.rng.uniform(0.5, 2)))
    return draw.builder.add(op(min=low, max=high, num_bits=draw.pick(4, 8, 16)), draw.input(draw.shape()))


@recipe("MEAN SUM REDUCE_PROD", *NUMBER)
@recipe("REDUCE_MAX REDUCE_MIN", *NUMBER, "bool")
@recipe("REDUCE_ANY REDUCE_ALL", "bool")
def reduce(draw, op):
    shape = (draw.between(1, 3), 2, 2) if op.name == "REDUCE_PROD" else draw.shape()
    axes = np.int32(draw.rng.integers(-len(shape), len(shape), draw.between(0, len(shape))))
    output = draw.pick(None, draw.output()) if op.name in ("MEAN", "SUM", "REDUCE_PROD") else None
    return draw.builder.add(op(keep_dims=draw.flag()), draw.input(shape), axes, output=output)


@recipe("ARG_MAX ARG_MIN", "f32", "int8", "uint8", "i32", "bool")
def arg_extremum(draw, op):
    source, wide = draw.input(draw.shape()), draw.flag()
    axis = [draw.between(-source.rank, source.rank - 1)]
    return draw.builder.add(op(output_type=4 if wide else 2), source, axis, output=I64 if wide else I32)


@recipe("CUMSUM", "f32", "i32", "i64")
def cumsum(draw, op):
    source = draw.input(draw.shape(draw.between(1, 3)))
    axis = draw.between(-source.rank, source.rank - 1)
    return draw.builder.add(op(exclusive=draw.flag(), reverse=draw.flag()), source, axis)


@recipe("LOCAL_RESPONSE_NORMALIZATION", "f32")
def local_response(draw, op):
    options = {
        "radius": draw.pick(0, 2, 5, 20),
        "bias": 1.0,
        "alpha": 0.25,
        "beta": draw.pick(0.5, 0.75, 1.25),
    }
    return draw.builder.add(op(**options), draw.input(draw.image()))


@recipe("INSTANCE_NORM RMS_NORM", *REAL)
def normalization(draw, op):
    source = draw.input(draw.image())
    coefficients = [
        draw.input(draw.pick(source.shape[-1:], (1,)), 1, fixed=True) for _ in range(op.inputs - 1)
    ]
    return draw.builder.add(op(epsilon=draw.pick(0.0, 0.125)), source, *coefficients, output=draw.output())


@recipe("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", *REAL)
def resize(draw, op):
    source, factor = draw.input(draw.image()), draw.between(1, 3)
    size = draw.pick(
        [side * factor for side in source.shape[1:3]], [draw.between(1, 20), draw.between(1, 20)]
    )
    return draw.builder.add(
        op(**draw.pick({}, {"align_corners": True}, {"half_pixel_centers": True})), source, size
    )


@recipe("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", *REAL)
def pool(draw, op):
    sizes = {"filter_height": draw.pick(1, 2, 3, 7), "filter_width": draw.pick(1, 2, 3, 30)}
    return draw.builder.add(op(**draw.window(dilated=False), **sizes), draw.input(draw.image()))


CONVOLUTION = tuple(kind for kind in WEIGHTS if kind != "hybrid_block")


@recipe("CONV_2D", *CONVOLUTION)
def convolution(draw, op, source=None):
    groups = 1 if source or draw.kind == "hybrid_tensor" else draw.pick(1, 1, 1, 2, 3)
    source = source or draw.input(draw.image(groups * draw.pick(*CHANNELS)))
    taps = draw.pick((1, 1), (3, 3), (draw.between(1, 5), draw.between(1, 5)))
    shape = (groups * draw.pick(*CHANNELS), *taps, source.shape[-1] // groups)
    return draw.builder.add(
        op(**draw.window()), source, *draw.weights(shape, 0, source), output=draw.output()
    )


@recipe("DEPTHWISE_CONV_2D", *CONVOLUTION)
def depthwise(draw, op, source=None):
    source, multiplier = source or draw.input(draw.image()), draw.pick(1, 1, 2, 8)
    taps = draw.pick((3, 3), (draw.between(1, 5), draw.between(1, 5)))
    weights = draw.weights((1, *taps, source.shape[-1] * multiplier), 3, source)
    return draw.builder.add(
        op(depth_multiplier=multiplier, **draw.window()), source, *weights, output=draw.output()
    )


@recipe("CONV_3D", "f32")
def convolution_3d(draw, op):
    source = draw.input(draw.image(rank=5))
    shape = (*(draw.between(1, 3) for _ in range(3)), source.shape[-1], draw.pick(*CHANNELS))
    return draw.builder.add(op(**draw.window(axes="dhw")), source, *draw.weights(shape, 4, source))


@recipe("TRANSPOSE_CONV", *CONVOLUTION)
@recipe("CONV_3D_TRANSPOSE", "f32")
def transposed(draw, op):
    axes, channels = "dhw" if "3D" in op.name else "hw", draw.pick(*CHANNELS)
    op = op(**draw.window(len(axes) == 3, axes))
    shape, taps = draw.image(channels, len(axes) + 2), tuple(draw.between(1, 4) for _ in axes)
    source = draw.input((shape[0], *op.positions(shape[1:-1], taps), draw.pick(*CHANNELS)))
    layout = (*taps, channels) if len(axes) == 3 else (channels, *taps)
    weights, bias = draw.weights((*layout, source.shape[-1]), 3 if len(axes) == 3 else 0, source, draw.flag())
    return draw.builder.add(
        op, shape, weights, source, *([] if bias is None else [bias]), output=draw.output()
    )


@recipe("FULLY_CONNECTED", *WEIGHTS)
def fully_connected(draw, op, source=None):
    depth = draw.pick(32, 64, 160) if draw.kind.endswith(("block", "int4")) else draw.pick(*CHANNELS, 700)
    source = source or draw.input((*draw.shape(draw.between(2, 3))[:-1], depth))
    weights = draw.weights((draw.pick(*CHANNELS), source.shape[-1]), 0, source, draw.pick(True, True, False))
    options = {"keep_num_dims": draw.flag(), "asymmetric_quantize_inputs": draw.flag()}
    op = op(fused_activation_function=draw.activation(), **options)
    return draw.builder.add(op, source, *weights, output=draw.output())


@recipe("BATCH_MATMUL", *REAL, "hybrid_tensor")
def batch_matmul(draw, op):
    op = op(adj_x=draw.flag(), adj_y=draw.flag(), asymmetric_quantize_inputs=draw.flag())
    batch, (rows, depth, columns) = (
        draw.shape(draw.between(1, 4))[:-1],
        (draw.pick(*CHANNELS) for _ in range(3)),
    )
    if draw.kind == "hybrid_tensor":
        batch = batch[:1]  # With more axes, LiteRT's kernel mixes up the rows' scales.
    left = draw.input(
        (batch if draw.kind == "hybrid_tensor" else draw.broadcasting(batch))
        + ((depth, rows) if op.adj_x else (rows, depth))
    )
    shape = draw.broadcasting(batch) + ((columns, depth) if op.adj_y else (depth, columns))
    if draw.kind == "hybrid_tensor":
        right, _ = draw.weights(shape, 0, left)
    else:
        right = draw.input(shape, 2 / math.sqrt(depth), fixed=draw.flag())
    return draw.builder.add(op, left, right, output=draw.output())


@recipe("chain", "f32", "int8", "uint8", "int16")
def chain(draw, _):
    """A few image operators in a row, with the residuals and gates that backends fuse."""
    add, value = draw.builder.add, draw.input(draw.image(draw.pick(3, 8, 17)))
    for _ in range(draw.between(2, 5)):
        name = draw.pick(
            "CONV_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "MUL", "RELU6", "MAX_POOL_2D", "MEAN"
        )
        op = OPERATORS[name]
        if name.endswith("CONV_2D"):
            value = RECIPES[name][0](draw, op, value)
        elif name == "MAX_POOL_2D":
            value = add(op(stride_h=2, stride_w=2, filter_height=3, filter_width=3), value)
        elif name == "MEAN":
            mean = add(op(keep_dims=True), value, draw.pick([1, 2], [3]), output=draw.output())
            value = add(OPERATORS["SUB"](), value, mean, output=draw.output())
        elif name == "RELU6":
            value = add(op(), value, output=draw.output())
        else:
            other = draw.pick(value, None) or draw.input(draw.broadcasting(value.shape), 1, fixed=draw.flag())
            value = add(op(fused_activation_function=draw.activation()), value, other, output=draw.output())
    return value
