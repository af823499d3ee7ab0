"""Each quantised function, over its whole input range at many scales, equals LiteRT's reference kernel.

`RANDOM_MODELS=2000 pytest tests/ops/elementwise/test_quantized_functions.py` searches further.
"""

import os

import numpy as np
import pytest

from neurun.formulas.tables import every_value
from neurun.ir.tensor import I8, I16, U8
from neurun.ops.elementwise import activations, unary
from neurun.ops.reduction import softmax
from neurun.ops.table import OPERATORS
from tests.support.agreement import agreed
from tests.support.litert import run_litert
from tests.support.models import assert_same, run_reference, single_op_model, tensor

COUNT = int(os.environ.get("RANDOM_MODELS", 24))
EVERY_TYPE = "LOGISTIC TANH LEAKY_RELU RELU RELU6 SOFTMAX QUANTIZE"
BYTES = "HARD_SWISH GELU RELU_N1_TO_1 RELU_0_TO_1 LOG_SOFTMAX"
SIGNED = "EXP LOG SQRT RSQRT ABS"
FUNCTIONS = {
    I8: f"{EVERY_TYPE} {BYTES} {SIGNED} ELU",
    U8: f"{EVERY_TYPE} {BYTES}",
    I16: f"{EVERY_TYPE} {SIGNED}",
}


def random_steps(rng, dtype, largest):
    """Round scales are the hard ones: they put results on ties."""
    scale, limits = 2 ** rng.uniform(-10, largest), np.iinfo(dtype)
    scale = rng.choice([scale, 2 ** np.rint(np.log2(scale)), float(f"{scale:.1g}")])
    if dtype == I16:
        return scale / 256, 0
    return scale, rng.choice([limits.min, limits.min + 128, rng.integers(limits.min, limits.max)])


def random_case(rng, name, dtype):
    limits, values = np.iinfo(dtype), every_value(dtype)
    # Where the exponential of an int16 leaves float32, LiteRT's table wraps.
    source = random_steps(rng, dtype, -1 if (name, dtype) == ("EXP", I16) else 1)
    output_type = [I8, I16 if dtype == I16 else U8][rng.integers(2)] if name == "QUANTIZE" else dtype
    output = random_steps(rng, output_type, 0)
    if name in ("LOGISTIC", "SOFTMAX") or (name, dtype) == ("TANH", I16):
        output = (2**-15, 0) if dtype == I16 else (2**-8, limits.min)
    elif name == "LOG_SOFTMAX":
        output = 1 / 16, limits.max
    elif name == "HARD_SWISH":
        output = max(output[0], source[0] / 64), output[1]  # LiteRT refuses much finer ones.
    if name.endswith("SQRT"):
        values = values[values >= source[1]]
    elif name.endswith("SOFTMAX"):
        values = rng.permutation(np.resize(values, max(values.size, 8192))).reshape(-1, 2 ** rng.integers(9))
    options = {
        "GELU": {"approximate": bool(rng.integers(2))},
        "LEAKY_RELU": {"alpha": rng.integers(-64, 128) / 64},
        "SOFTMAX": {"beta": rng.integers(1, 12) / 4},
    }
    op = OPERATORS[name](**options.get(name, {}))
    return op, tensor(values.shape, dtype, *source), tensor((), output_type, *output), values


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for dtype, names in FUNCTIONS.items() for name in names.split()]
)
def test_every_value_at_many_scales(rng, name, dtype):
    for _ in range(COUNT // 8 if dtype == I16 else COUNT):
        op, source, output, values = random_case(rng, name, dtype)
        model = single_op_model(op, source, output=output)
        assert_same(run_reference(model, [values]), run_litert(model, [values]))


@pytest.mark.parametrize(
    ("op", "dtype", "source", "output"),
    [
        (activations.Logistic(), I8, (2**-8, 0), (2**-8, -128)),
        (activations.Logistic(), U8, (0.041947536170482635, 128), (2**-8, 0)),
        (activations.Gelu(), I8, (0.2, 5), (0.4, -61)),
        (activations.Gelu(approximate=True), U8, (0.5, 34), (0.08, 128)),
        (activations.HardSwish(), I8, (2**-10, -128), (1.0, 0)),
        (activations.LeakyRelu(alpha=-0.75), I8, (0.001, 94), (0.002, -89)),
        (unary.Rsqrt(), I16, (0.0027130257536771354, 0), (0.00010047311933396609, 0)),
        (softmax.LogSoftmax(), I8, (1 / 16, -128), (1 / 16, 127)),
        (softmax.LogSoftmax(), U8, (0.002, 0), (1 / 16, 255)),
    ],
)
def test_ties_and_cut_offs_in_generated_code(op, dtype, source, output):
    values = every_value(dtype)
    values = values[values >= 0] if dtype == I16 else np.stack([values, values // 2, values | 7])
    agreed(op, tensor(values.shape, dtype, *source), inputs=[values], output=tensor((), dtype, *output))


def test_an_int16_exponential_saturates_past_the_largest_float():
    values, output = np.arange(2**11, 2**15).astype(I16), tensor((), I16, 1e-4)
    expected = np.full(values.shape, 2**15 - 1, I16)
    agreed(unary.Exp(), tensor(values.shape, I16, 2**-8), inputs=[values], expected=[expected], output=output)
