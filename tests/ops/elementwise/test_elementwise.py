"""What random models seldom reach: every stored value, the ends of ranges, rare types and refusals."""

import math

import numpy as np
import pytest

from neurun import RunError, Session
from neurun.compiler.primitives.lowering import lower
from neurun.formulas.tables import every_value
from neurun.ir.operations import Op
from neurun.ir.tensor import BOOL, C64, C128, F32, F64, I8, I16, I32, I64, STRING, U8, U32
from neurun.ops.base.common import Activation
from neurun.ops.elementwise import (
    activations,
    binary,
    bitwise,
    comparison,
    convert,
    division,
    power,
    stablehlo,
    unary,
)
from neurun.ops.table import OPERATORS
from tests.support.agreement import BACKEND, agreed, refused
from tests.support.arithmetic import run_on
from tests.support.models import Builder, assert_same, constant, run_reference, single_op_model, tensor


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, I16) for name in ("ABS", "RELU", "RELU6", "EXP", "LOG", "SQRT", "RSQRT", "TANH", "LOGISTIC")]
    + [(name, I8) for name in ("HARD_SWISH", "ELU", "GELU", "RSQRT", "SQRT", "LOG", "RELU_0_TO_1")],
)
def test_every_stored_value(name, dtype):
    values, unit = every_value(dtype), 1 / (np.iinfo(dtype).max + 1)
    values = values[values >= 0] if name.endswith("SQRT") else values
    output = tensor((), dtype, unit if name in ("TANH", "LOGISTIC") else 3.3 * unit)
    agreed(OPERATORS[name](), tensor(values.shape, dtype, 7.7 * unit), inputs=[values], output=output)


@pytest.mark.parametrize("op", [binary.Add(), binary.Sub(fused_activation_function=Activation.RELU6)])
@pytest.mark.parametrize("dtype", [I8, U8])
@pytest.mark.parametrize(
    "scales", [(0.0213, 0.0477, 0.0511), (0.5, 0.25, 0.5), (0.03, 0.03, 0.06), (9, 0.1, 1e-3)]
)
def test_every_pair_of_bytes_sums_as_in_litert(op, dtype, scales):
    values, middle = every_value(dtype), np.iinfo(dtype).min + 128
    left, right = (
        tensor((256, 1), dtype, scales[0], middle - 9),
        tensor((256,), dtype, scales[1], middle + 70),
    )
    agreed(op, left, right, inputs=[values[:, None], values], output=tensor((), dtype, scales[2], middle + 3))


def test_a_large_8_bit_sum_needs_no_wide_product():
    operands = tensor((1 << 14,), I8, 0.0213, -9), tensor((1 << 14,), I8, 0.0477, 70)
    model = single_op_model(binary.Add(), *operands, output=tensor((), I8, 0.0511, 3))
    (primitive,) = lower(model.graphs[0].nodes[0])
    assert not {Op.MULTIPLY_HIGH, Op.REQUANTIZE} & {each.op for each in primitive.expressions()}


@pytest.mark.parametrize("op", [binary.Add(), binary.Sub()])
def test_int16_scales_that_are_powers_of_two(op):
    agreed(op, tensor((999,), I16, 2**-11), tensor((999,), I16, 2**-14), output=tensor((), I16, 2**-11))


def test_a_comparison_cast_to_a_number_is_1():
    for dtype in (F32, I32, U8, I64):
        builder = Builder()
        model = builder.model(
            builder.add(
                convert.Cast(),
                builder.add(comparison.Less(), builder.input((67,)), 0.0, output=BOOL),
                output=dtype,
            )
        )
        values = np.linspace(-1, 1, 67, dtype=F32)
        assert_same(run_on(BACKEND, model, [values]), [(values < 0).astype(dtype)])


def test_a_last_dimension_of_1_broadcasts_to_16():
    agreed(binary.Mul(), tensor((3, 5, 1)), tensor((3, 5, 16)))
    agreed(binary.Sub(), tensor((3, 5, 16), I8, 0.1), tensor((3, 5, 1), I8, 0.2, 3))


def test_rank_7_broadcasts():
    left, right = (
        np.arange(24, dtype=F32).reshape(2, 1, 3, 1, 2, 1, 2),
        np.float32([[[1]], [[-2]]])[..., None],
    )
    agreed(binary.Sub(), tensor(left.shape), right, inputs=[left], expected=[left - right])


@pytest.mark.parametrize("gain", [1e-6, 1, 1e4])
def test_activations_keep_their_digits(gain):
    values = np.linspace(-3, 3, 41) * gain
    for op, expected in [
        (activations.Elu(), np.where(values < 0, np.expm1(np.minimum(values, 0)), values)),
        (activations.Tanh(), np.tanh(values)),
        (unary.Erf(), np.array([math.erf(each) for each in values])),
    ]:
        agreed(op, tensor((41,)), inputs=[F32.type(values)], expected=[F32.type(expected)], tolerance=5e-6)


@pytest.mark.parametrize("dtype", [I8, U8, I32, I64, U32])
def test_a_cast_saturates(dtype):
    values, limits = np.float32([np.nan, -np.inf, np.inf, 1e30, 2.9, 0.99]), np.iinfo(dtype)
    expected = np.array([0, limits.min, limits.max, limits.max, 2, 0], dtype)
    agreed(convert.Cast(), tensor((6,)), inputs=[values], expected=[expected], output=dtype)


@pytest.mark.parametrize(
    ("dtype", "storage", "expected"), [(F32, "bfloat16", [1, 1 + 2**-6, -300]), (I8, "int4", [1, 1, -8])]
)
def test_a_cast_to_a_narrow_type(dtype, storage, expected):
    values, output = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -300.5]), tensor((), dtype, storage=storage)
    agreed(convert.Cast(), tensor((3,)), inputs=[values], expected=[np.array(expected, dtype)], output=output)


def test_quantize_rounds_halves_away_from_zero():
    values = np.float32([0.25, 0.75, -0.25, -1.25, 0.24999999, 1e9, -np.inf])
    expected = np.int8([4, 5, 2, 0, 3, 127, -128])
    agreed(
        convert.Quantize(), tensor((7,)), inputs=[values], expected=[expected], output=tensor((), I8, 0.5, 3)
    )


def test_scales_for_each_channel():
    steps = ([0.01, 0.02, 0.5], [1, -7, 0], 1)
    agreed(convert.Quantize(), tensor((2, 3, 5)), output=tensor((), I8, *steps))
    agreed(convert.Dequantize(), tensor((2, 3, 5), I8, *steps), output=F32)


def test_requantizing_to_and_from_int32():
    agreed(convert.Quantize(), tensor((99,), I16, 0.01), output=tensor((), I32, 0.003))
    agreed(convert.Quantize(), tensor((99,), I32, 0.01), output=tensor((), I8, 0.007, 5))


def test_complex_numbers():
    agreed(binary.Mul(), tensor((2, 3), C64), tensor((3,), C64), lowers=False, tolerance=1e-6)
    agreed(convert.Cast(), tensor((5,), C64), output=F32, lowers=False)
    agreed(convert.Cast(), tensor((5,), I32), output=C64, lowers=False)
    for op in unary.Real(), unary.Imag(), unary.ComplexAbs():
        agreed(op, tensor((5,), C64), output=F32, lowers=False, tolerance=1e-6)
        agreed(op, tensor((5,), C128), output=F64, lowers=False, tolerance=1e-14)


@pytest.mark.parametrize("op", [comparison.Equal(), comparison.NotEqual()])
def test_strings_compare(op):
    words = np.array([b"a", b"", b"ab"], STRING)
    agreed(
        op,
        tensor((3,), STRING),
        constant(words[::-1, None].copy()),
        inputs=[words],
        output=BOOL,
        lowers=False,
    )


def test_signs_in_integer_division():
    dividends, divisors = np.int32([7, -7, 7, -7, 6, -(2**31)]), np.int32([2, 2, -2, -2, -3, 1])
    for op in division.Div(), division.FloorDiv(), division.FloorMod():
        agreed(op, tensor((6,), I32), tensor((6,), I32), inputs=[dividends, divisors])


@pytest.mark.parametrize("backend", ["reference", BACKEND])
@pytest.mark.parametrize(("op", "bad"), [(division.Div(), 0), (division.FloorMod(), 0), (power.Pow(), -1)])
def test_an_impossible_integer_operand_fails_the_run(backend, op, bad):
    with Session(single_op_model(op, tensor((40,), I32), tensor((40,), I32)), backend=backend) as session:
        right = np.full(40, 2, I32)
        session.run([right, right])
        right[33] = bad
        with pytest.raises(RunError, match=rf"operator 0 \({op.name}\)"):
            session.run([right, right])


def test_shifts_past_the_width():
    values, counts = np.int32([-8, 8, 3, 1]), np.int32([40, 32, 1, 31])
    agreed(bitwise.RightShift(), tensor((4,), I32), counts, inputs=[values])
    expected = np.int32([0, 0, 6, -(2**31)])
    agreed(stablehlo.StablehloShiftLeft(), tensor((4,), I32), counts, inputs=[values], expected=[expected])


def test_custom_add():
    values = np.float32([-3, 1, 9])
    op = binary.AddV2(fused_activation_function=Activation.RELU6)
    agreed(op, tensor((3,)), 1.0, inputs=[values], expected=[np.float32([0, 2, 6])])


@pytest.mark.parametrize(
    ("activation", "function"), [(Activation.TANH, np.tanh), (Activation.SIGN_BIT, np.signbit)]
)
def test_fused_activations_that_litert_ignores(activation, function):
    values, op = np.float32([-3, -0.5, 0.25, 9]), binary.Mul(fused_activation_function=activation)
    agreed(op, tensor((4,)), 2.0, inputs=[values], expected=[F32.type(function(values * 2))], tolerance=1e-6)


def test_a_fused_tanh_with_a_quantised_output():
    values, op = every_value(I16), binary.Mul(fused_activation_function=Activation.TANH)
    operands = tensor(values.shape, I16, 2**-12), constant([1], I16, 1.0)
    model = single_op_model(op, *operands, output=tensor((), I16, 2**-15))
    outputs = run_reference(model, [values])
    assert_same(outputs, [np.rint(np.tanh(values / 2**12) * 2**15).clip(-32768, 32767).astype(I16)], steps=1)
    assert_same(run_on(BACKEND, model, [values]), outputs)


def test_empty_operands():
    agreed(binary.Add(), tensor((0, 3)), tensor((3,)), lowers=False)
    agreed(activations.Logistic(), tensor((2, 0), I8, 0.1), output=tensor((), I8, 2**-8, -128), lowers=False)


def test_refusals():
    refused("do not broadcast", binary.Add(), tensor((2, 3)), tensor((2,)))
    refused("one type", binary.Add(), tensor((2,)), tensor((2,), I32))
    refused("scale and zero point", unary.Exp(), tensor((2,), I8))
    refused("cannot fuse TANH", binary.Add(fused_activation_function=Activation.TANH), [1], tensor((1,), I32))
    refused("do not fit its shape", convert.Dequantize(), tensor((2,), I8, [1, 2, 3]), output=F32)
    refused("zero point outside", activations.ReLU(), tensor((2,), I8, 1.0, 128))
    refused("must be bool", comparison.SelectV2(), tensor((2,)), tensor((2,)), tensor((2,)))
    refused("num_bits", convert.FakeQuant(min=0.0, max=1.0, num_bits=40), tensor((2,)))
