"""The float results of `reference` owe nothing to the lowerings and formulas that it checks."""

import numpy as np
import pytest

from neurun.analysis.verification import rounding_allowances, verify
from neurun.formulas import floating
from neurun.ir.expr import Expr
from neurun.ops.base.common import Activation, Padding
from neurun.ops.linear import weighted_sum
from neurun.ops.recurrent.lstm_cell import LstmCell
from neurun.ops.reduction import normalization
from neurun.ops.table import OPERATORS
from neurun.ops.vision import resize
from tests.ops.recurrent.test_recurrent import BATCH, DEPTH, STEPS, TANH, lstm_model
from tests.support.agreement import agreed
from tests.support.arithmetic import UNLOWERED, tolerance
from tests.support.models import (
    assert_same,
    constant,
    random_array,
    random_inputs,
    run_lowered,
    run_reference,
    single_op_model,
    tensor,
)
from tests.support.random_models import cases, every_recipe

FLOAT_RECIPES = [
    (name, kind)
    for name, kind in every_recipe()
    if kind.startswith(("f", "hybrid", "weights")) and (name, kind) not in UNLOWERED
]
IMAGE = (2, 6, 4, 3)
WINDOW = {"stride_h": 2, "stride_w": 2, "filter_height": 3, "filter_width": 3}


def one(name, *operands, outputs=1, **options):
    """Tuples stand for inputs, and lists for the shapes of random constants."""

    def operand(rng, each):
        if isinstance(each, list):
            return constant(random_array(rng, each))
        return tensor(each) if isinstance(each, tuple) else each

    return lambda rng: single_op_model(
        OPERATORS[name](**options), *(operand(rng, each) for each in operands), outputs=outputs
    )


def lstm(kind, features):
    op = OPERATORS["UNIDIRECTIONAL_SEQUENCE_LSTM"](fused_activation_function=TANH, cell_clip=0.5)
    return lambda rng: lstm_model(rng, op, kind, features, (BATCH, STEPS, DEPTH))


RNN = [4, 5], [4, 4], [4], (2, 4)
OTHERS = {
    "lstm": lstm("float", "cifg peephole projection norm"),
    "hybrid lstm": lstm("hybrid", "peephole projection"),
    "basic lstm": one("LSTM", (2, 5), (2, 4), [16, 9], [16], (2, 4), outputs=4, kernel_type=1),
    "rnn": one("RNN", (2, 5), *RNN, fused_activation_function=TANH),
    "two-way rnn": one("BIDIRECTIONAL_SEQUENCE_RNN", (2, 3, 5), *RNN, *RNN, None, None, None, outputs=4),
    "gru": one("GRU", (3, 2, 5), [12, 5], [12], [12, 4], None, (2, 4), return_sequences=True),
    "svdf": one("SVDF", (2, 5), [6, 5], [6, 4], [3], (2, 24), outputs=2, rank=2),
    "rope": one("ROPE", (2, 3, 8), [3, 8], [3, 8]),
    "einsum": one("Einsum", (2, 3, 4), (4, 5), equation="bij,jk->kbi"),
    "batch norm": one("FusedBatchNormV3", IMAGE, [3], [3], [3], [3], is_training=True),
    "fake quant": one("FAKE_QUANT", IMAGE, min=-1.0, max=2.0, num_bits=4),
    "concatenation": one("CONCATENATION", IMAGE, IMAGE, fused_activation_function=Activation.TANH),
    "indexed pool": one("MaxPoolingWithArgmax2D", IMAGE, outputs=2, **WINDOW),
    "unpooling": one("MaxUnpooling2D", IMAGE, IMAGE, **WINDOW),
    "window": one("REDUCE_WINDOW", (6, 7), [1], *np.int64([[2, 3], [1, 2], [2, 1]]), reduce_function=1),
}


def reference_without_expressions(monkeypatch, model, inputs):
    """Every lowering and formula builds expressions, so none of them can run."""
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(Expr, "__init__", lambda *_, **__: pytest.fail("it built an expression"))
        return run_reference(model, inputs)


@pytest.mark.parametrize(("name", "kind"), FLOAT_RECIPES)
def test_arithmetic_needs_no_expression(monkeypatch, name, kind):
    for case in cases(name, kind, 2):
        from_floats = name in ("CAST", "QUANTIZE") and case.model.graphs[0].outputs[0].dtype.kind != "f"
        if not from_floats:  # Those give integers, by the one rule.
            found = reference_without_expressions(monkeypatch, *case)
            assert_same(found, run_lowered(*case), tolerance(case, kind))


@pytest.mark.parametrize("name", OTHERS)
def test_other_operators_need_no_expression(monkeypatch, rng, name):
    model = OTHERS[name](rng)
    inputs = random_inputs(model, rng)
    assert_same(reference_without_expressions(monkeypatch, model, inputs), run_lowered(model, inputs), 2e-5)


@pytest.mark.parametrize(
    ("owner", "formula", "build"),
    [
        (floating, "hard_swish", one("HARD_SWISH", IMAGE)),
        (OPERATORS["SOFTMAX"], "formula", one("SOFTMAX", IMAGE, beta=1.0)),
        (OPERATORS["MEAN"], "formula", one("MEAN", IMAGE, np.int32([1]))),
        (OPERATORS["AVERAGE_POOL_2D"], "finish", one("AVERAGE_POOL_2D", IMAGE, **WINDOW)),
        (normalization, "_mean_square", one("RMS_NORM", IMAGE, [3])),
        (resize, "_blend", one("RESIZE_BILINEAR", IMAGE, np.int32([7, 9]))),
        (weighted_sum, "_float_result", one("FULLY_CONNECTED", (2, 5), [4, 5])),
        (LstmCell, "update", lstm("float", "")),
    ],
)
def test_verify_catches_a_wrong_formula(monkeypatch, rng, owner, formula, build):
    monkeypatch.setenv("NEURUN_CACHE", "0")
    model = build(rng)
    inputs = random_inputs(model, rng)
    assert verify(model, inputs).fault is None
    right = getattr(owner, formula)
    monkeypatch.setattr(owner, formula, lambda *arguments: right(*arguments) * 1.01)
    assert verify(model, inputs).fault.backend == "cpu"


@pytest.mark.parametrize(("name", "axes"), [("SUM", [np.int32([1])]), ("CUMSUM", [np.int32(1)]), ("EXP", [])])
def test_bfloat16_results_hold_eight_bits(rng, name, axes):
    model = single_op_model(OPERATORS[name](), tensor(IMAGE), *axes, output=tensor(storage="bfloat16"))
    inputs = random_inputs(model, rng)
    (result,) = run_reference(model, inputs)
    assert not (result.view(np.uint32) & 0xFFFF).any()
    assert_same(run_lowered(model, inputs), [result])


def test_a_maximum_pool_passes_over_nan():
    op = OPERATORS["MAX_POOL_2D"](stride_h=2, stride_w=2, filter_height=2, filter_width=2)
    agreed(
        op, tensor((1, 2, 2, 2)), inputs=[np.float32([np.nan, 1, 2, 3, 1, 1, 0, np.nan]).reshape(1, 2, 2, 2)]
    )


def test_quantized_weights_do_not_count_as_whole_numbers():
    op = OPERATORS["DEPTHWISE_CONV_2D"](stride_h=1, stride_w=1, padding=Padding.VALID)
    model = single_op_model(op, tensor((1, 1, 2, 1)), constant([[[[1], [-1]]]], np.int8, 0.1))
    (room,) = next(rounding_allowances(model, [np.full((1, 1, 2, 1), 3, np.float32)]))
    assert 1e-8 < room.item() < 1e-4
