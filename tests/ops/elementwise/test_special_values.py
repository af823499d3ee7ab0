"""Float elementwise operators on infinities, NaN, signed zeros, denormals and huge numbers, against NumPy."""

import math

import numpy as np
import pytest

from neurun.ir.tensor import F32, F64
from neurun.ops.table import OPERATORS
from tests.support.agreement import BACKEND
from tests.support.arithmetic import UNLOWERED, run_on
from tests.support.models import single_op_model, tensor

SIZES = np.float32([0, 1e-45, 1e-40, 1e-20, 0.1, 0.5, 1, 2, 2.5, 3, 20, 87, 89, 104, 2e19, 3.4e38, np.inf])
VALUES = np.concatenate([SIZES, -SIZES, [np.nan]], dtype=F32)

UNARY = {
    "ABS": np.abs,
    "NEG": np.negative,
    "SIGN": np.sign,
    "SQUARE": np.square,
    "SQRT": np.sqrt,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "EXP": np.exp,
    "LOG": np.log,
    "SIN": np.sin,
    "COS": np.cos,
    "Erf": np.vectorize(math.erf),
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "ROUND": np.rint,
    "RELU": lambda x: np.where(x < 0, 0, x),
    "RELU6": lambda x: np.where(x < 0, 0, np.minimum(x, 6)),
    "RELU_N1_TO_1": lambda x: x.clip(-1, 1),
    "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
    "GELU": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "TANH": np.tanh,
    "HARD_SWISH": lambda x: x * (x + 3).clip(0, 6) / 6,
}
BINARY = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "POW": np.power,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "ATAN2": np.arctan2,
    "SQUARED_DIFFERENCE": lambda x, y: (x - y) ** 2,
    "PRELU": lambda x, slope: np.where(x >= 0, x, x * slope),
    # Beside a NaN, LiteRT gives the second operand.
    "MAXIMUM": lambda x, y: np.where(x > y, x, y),
    "MINIMUM": lambda x, y: np.where(x < y, x, y),
}
TAILS = {"GELU": 1e-6, "LOGISTIC": 1e-38}  # These approach zero with an absolute error.

pytestmark = pytest.mark.parametrize("backend", ["reference", BACKEND])


def check(backend, name, inputs, constants=(), tolerance=1e-5):
    model = single_op_model(OPERATORS[name](), *(tensor(each.shape) for each in inputs), *constants)
    (actual,) = run_on("reference" if (name, "f32") in UNLOWERED else backend, model, inputs)
    operands = (each.astype(F64) for each in np.broadcast_arrays(*inputs, *constants))
    with np.errstate(all="ignore"):
        expected = (UNARY | BINARY)[name](*operands).astype(F32)
    np.testing.assert_allclose(actual, expected, tolerance, TAILS.get(name, 3e-45))
    signed = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[signed]), np.signbit(expected[signed]))


@pytest.mark.parametrize("name", UNARY)
def test_one_operand(backend, name):
    check(backend, name, [VALUES])


@pytest.mark.parametrize("name", BINARY)
def test_every_pair(backend, name):
    check(backend, name, np.meshgrid(VALUES, VALUES))


@pytest.mark.parametrize(("name", "number"), [("POW", 0.5), ("POW", 3), ("ADD", 0.0), ("SUB", -0.0)])
def test_constants_that_have_short_cuts(backend, name, number):
    check(backend, name, [VALUES], [np.float32(number)])


@pytest.mark.parametrize("name", ["SIN", "COS"])
def test_angles_of_every_size(rng, backend, name):
    angles = rng.integers(0, 0x7F800000, 50_001, np.int32).view(F32) * rng.choice(np.float32([-1, 1]), 50_001)
    angles[:2] = 16367173 * 2.0**72, 16367173 * 2.0**73  # No float32 is closer to a multiple of pi / 2.
    check(backend, name, [angles], tolerance=1e-6)
    check(backend, name, [np.float32([1e30])], tolerance=1e-6)
