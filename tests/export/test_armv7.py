"""32-bit Arm lacks instructions that the other targets have, and only exported code runs there."""

import math
import os

import numpy as np
import pytest

from neurun.export import ExportedModel
from neurun.ir.tensor import F16, F32, F64, I64, U64
from tests.ops.linear.test_own_terms import LAYERS, LONG_LAYERS, Trial
from tests.support.arithmetic import UNLOWERED, tolerance
from tests.support.commands import op
from tests.support.exports import run_exported
from tests.support.models import Builder, assert_same, run_reference
from tests.support.own_terms import BOUND, breach, drifting_data, drifting_weights
from tests.support.random_models import cases, every_recipe

EVERYTHING = os.environ.get("EXPORT_CASES") == "all"
TARGET = "cortex-a7"
RECIPES = [each for each in every_recipe() if each not in UNLOWERED][:: 1 if EVERYTHING else 61]


def agrees(model, inputs, folder, allowed=0.0):
    outputs = run_exported(ExportedModel(model, target=TARGET, threads=2), inputs, folder)
    assert_same(outputs, expected := run_reference(model, inputs), allowed)
    return outputs, expected


@pytest.mark.parametrize(("name", "kind"), RECIPES)
def test_an_operator_equals_reference(name, kind, tmp_path):
    for case in cases(name, kind, 1):
        agrees(*case, tmp_path, tolerance(case, kind))


def test_float16_weights_are_widened_in_registers(tmp_path):
    rng, b = np.random.default_rng(0), Builder()
    x, weights = rng.integers(-8, 8, (3, 21)).astype(F32), rng.integers(-8, 8, (8, 21)).astype(F16)
    agrees(b.model(b.add(op("FULLY_CONNECTED"), b.input(x.shape, F32), weights, output=F32)), [x], tmp_path)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_rounding_is_exact_and_keeps_the_sign_of_zero(dtype, tmp_path):
    edge = 2.0 ** np.finfo(dtype).nmant
    sizes = [
        0,
        1e-30,
        0.49999997,
        0.5,
        1,
        1.5,
        2.5,
        7.25,
        edge / 2 + 0.5,
        edge - 0.5,
        edge,
        edge + 1,
        1e30,
        np.inf,
    ]
    values, b = np.array([*sizes, *np.negative(sizes), np.nan], dtype), Builder()
    x = b.input(values.shape, dtype)
    outputs, expected = agrees(
        b.model(*(b.add(op(name), x) for name in ("FLOOR", "CEIL", "ROUND"))), [values], tmp_path
    )
    np.testing.assert_array_equal(np.signbit(outputs)[:, :-1], np.signbit(expected)[:, :-1])


def test_64_bit_integers_convert_and_divide_exactly(tmp_path):
    rng, b = np.random.default_rng(0), Builder()
    ties = [(1 << 60) + (1 << 36) + nudge for nudge in (-1, 0, 1)]  # Halfway between two float32.
    signed = np.array(
        [
            *ties,
            *np.negative(ties),
            0,
            -1,
            2**63 - 1,
            -(2**63),
            *rng.integers(-(2**63), 2**63, 90) >> rng.integers(0, 63, 90),
        ]
    )
    divisors = rng.permutation(np.where(signed == 0, 7, signed))
    inputs = [
        signed,
        signed.astype(U64),
        divisors,
        (signed >> 1).astype(F64) + 0.5,
        (signed >> 1).astype(F32),
    ]
    x, unsigned, y, double, single = (b.input(each.shape, each.dtype) for each in inputs)
    outputs = [b.add(op("CAST"), each, output=dtype) for each in (x, unsigned) for dtype in (F32, F64)]
    outputs += [b.add(op("CAST"), each, output=I64) for each in (double, single)]
    outputs += [
        b.add(op(name), x, by) for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD") for by in (y, np.int64(-7))
    ]
    agrees(b.model(*outputs), inputs, tmp_path)


def _trials():
    names = [name for name, layer in LAYERS.items() if not layer.state]
    for name in names if EVERYTHING else ["fully connected, narrow", "depthwise 3x3"]:
        yield pytest.param(lambda name=name: Trial(LAYERS[name]), id=name)
    for name in [name for name, layer in LONG_LAYERS.items() if not layer.state] if EVERYTHING else []:
        yield pytest.param(
            lambda name=name: Trial(LONG_LAYERS[name], drifting_data, drifting_weights), id=f"long {name}"
        )


@pytest.mark.parametrize("make", list(_trials()))
def test_each_element_answers_to_its_own_terms(make, tmp_path):
    trial = make()
    exported, breaches = ExportedModel(trial.file, target=TARGET, threads=2), []
    # Each product and each partial sum may be a denormal, which counts as zero.
    flushed = 2 * math.prod(trial.layer.weights[1:]) * float(np.finfo(F32).tiny) / BOUND
    for name, data in trial.data.items():
        fed = [weights for weights, _ in trial.weights.values() if trial.layer.fed]
        outputs = run_exported(exported, [data, *fed], tmp_path)
        for family, actual, truth in zip(trial.weights, outputs, trial.truths[name], strict=True):
            if found := breach(actual, truth._replace(size=truth.size + flushed * (truth.size > 0))):
                breaches.append(f"{name} data, {family} weights: {found}")
    assert not breaches, "\n".join(breaches)
