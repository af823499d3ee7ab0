"""Every arithmetic operator and type on random models: LiteRT, `reference`, the lowering and the backends.

`RANDOM_MODELS=200 RANDOM_BACKENDS="cpu opencl" pytest tests/ops/test_random_models.py` searches further.
"""

import os

import numpy as np
import pytest

from neurun.frontend.circle import read_model, write_model
from neurun.ops.base.formula import Elementwise
from neurun.ops.base.operator import OPERATORS
from tests.support.arithmetic import UNLOWERED, check_backend, in_float64, tolerance
from tests.support.litert import run_litert
from tests.support.models import assert_same, run_lowered, run_reference
from tests.support.random_models import RECIPES, cases, every_recipe

COUNT = int(os.environ.get("RANDOM_MODELS", 0))
BACKENDS = os.environ.get("RANDOM_BACKENDS", "cpu srcn").split()
LOWERED = [each for each in every_recipe() if each not in UNLOWERED]

EVERYWHERE = "Erf INSTANCE_NORM RMS_NORM"
FLOAT_ONLY = f"{EVERYWHERE} SIN COS FLOOR CEIL ROUND SIGN SQUARE L2_POOL_2D NEG"  # NEG ignores the scales.
WEIGHTED = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV"
COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
CHANGE_TYPE = f"{COMPARISONS} SELECT SELECT_V2 CAST QUANTIZE".split()
LITERT_LACKS = {
    "f32": EVERYWHERE,
    "f16": "Erf EXP CEIL ELU HARD_SWISH RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ABS SIGN SQUARE SQRT RSQRT LOG "
    "L2_NORMALIZATION SUB DIV",
    "i16": "SUB DIV",
    "i32": "SQUARE RELU RELU6",
    "i64": "DIV FLOOR_DIV",
    "int8": FLOAT_ONLY,
    "uint8": f"{FLOAT_ONLY} EXP ELU ABS SQRT RSQRT LOG SQUARED_DIFFERENCE REDUCE_PROD BATCH_MATMUL",
    "int16": f"{FLOAT_ONLY} ELU HARD_SWISH RELU_N1_TO_1 RELU_0_TO_1 L2_NORMALIZATION LOG_SOFTMAX "
    "SQUARED_DIFFERENCE",
    "int8_int4": "TRANSPOSE_CONV",
    "int16_bias32": "DEPTHWISE_CONV_2D",
    "int16_int16": WEIGHTED,
    "hybrid_tensor": "DEPTHWISE_CONV_2D",
    "hybrid_block": "FULLY_CONNECTED",
    "hybrid_int4": f"{WEIGHTED} FULLY_CONNECTED",
    **dict.fromkeys(("uint16", "uint8_channel", "weights_int16", "weights_f16"), " ".join(RECIPES)),
}
"""By kind, the operators that are compared with their dequantised float64 result instead."""

# The reference kernel of the first is one channel short, and the second has none.
NOT_BY_REFERENCE_KERNELS = {"LOCAL_RESPONSE_NORMALIZATION", "STABLEHLO_AND"}


@pytest.mark.parametrize(("name", "kind"), every_recipe())
def test_reference_equals_its_oracle(name, kind):
    for case in cases(name, kind, COUNT or 6):
        model = read_model(write_model(case.model))
        outputs = run_reference(model, case.inputs)
        if name in LITERT_LACKS.get(kind, "").split():
            rounded = model.graphs[0].outputs[0].quantization is not None
            assert_same(outputs, in_float64(*case), tolerance(case, kind), steps=rounded)
            continue
        expected = run_litert(*case, "builtin" if name in NOT_BY_REFERENCE_KERNELS else "reference")
        if name == "DIV" and (quantization := model.graphs[0].outputs[0].quantization):
            # For a quotient under one step, LiteRT shifts by more than 31 bits.
            tiny = np.abs(in_float64(*case)[0].astype(int) - quantization.zero_point) <= 1
            expected = [np.where(tiny, outputs[0], expected[0])]
            assert_same(outputs, in_float64(*case), steps=1)
        assert_same(outputs, expected, tolerance(case, kind))


@pytest.mark.parametrize(("name", "kind"), LOWERED)
def test_lowering_equals_reference(name, kind):
    for case in cases(name, kind, COUNT or 4):
        assert_same(run_lowered(*case), run_reference(*case), tolerance(case, kind))


def srcn_runs(name, kind):
    """As docs/backends.md has it: image and elementwise operators, from float32 to float32."""
    if name in WEIGHTED.split():
        return kind.startswith(("f32", "hybrid", "weights"))
    if kind != "f32" or name in CHANGE_TYPE:
        return False
    on_images = name in ("chain", "MEAN", "INSTANCE_NORM") or "POOL" in name
    return on_images or issubclass(OPERATORS[name], Elementwise)


@pytest.mark.parametrize(
    ("backend", "name", "kind"),
    [(backend, *each) for backend in BACKENDS for each in LOWERED if backend != "srcn" or srcn_runs(*each)],
)
def test_backend_equals_reference(backend, name, kind):
    intricate = name == "chain" or any(part in name for part in ("CONV", "POOL", "CONNECTED", "MATMUL"))
    check_backend(backend, name, kind, COUNT or (3 if intricate else 1))
