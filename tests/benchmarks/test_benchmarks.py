import re
import sys

import numpy as np
import pytest

from benchmarks.cases import Case, random_samples
from benchmarks.contenders import LITERT, NEURUN, Contender
from benchmarks.race import Pace, race
from benchmarks.wide.files import recipes, write_models
from neurun import Session
from neurun.frontend.circle.schema import TFLITE
from neurun.frontend.circle.writer import write_model
from tests.support.commands import SAMPLES, needs_arm_machine, require_tool, run
from tests.support.language import language_model
from tests.support.lengths import PADDED, of_sequence
from tests.support.litert import run_litert
from tests.support.models import assert_same

RECIPES = dict(recipes())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return list(write_models(tmp_path_factory.mktemp("wide"), "conv_1x1_small"))


@pytest.mark.parametrize(
    ("mode", "row"),
    [
        ("f32", r"(\| [\d.]+ ){2}(\| [\d.]+x ){2}\| \d+% \|  \|"),
        ("startup", r"(\| [\d.]+ ){3}\| [\d.]+x (\| \d+ ){2}\|"),
        ("crowd", r"\| neurun (\| [\d.]+ ){2}\| [\d.]+x \|"),
        ("sharing", r"(\| [\d.]+ ){2}\| [\d.]+x \|"),
        ("scaling", r"\| neurun \| [\d.]+ \(1.00x\) \|"),
    ],
)
def test_modes(models, mode, row, monkeypatch):
    monkeypatch.chdir(SAMPLES.parent)
    brief = ["--peer", "litert", "-t", "1", "--rounds", "1", "--seconds", "0.002"]
    printed = run(sys.executable, "-m", "benchmarks", models[0], "--mode", mode, *brief).stdout
    assert re.search(r"\| conv_1x1_small " + row, printed), printed


@needs_arm_machine
def test_arm_mode(models, monkeypatch):
    require_tool("llvm-mca-19")
    monkeypatch.chdir(SAMPLES.parent)
    printed = run(
        sys.executable, "-m", "benchmarks", models[0], "--mode", "arm", "--core", "cortex-a76"
    ).stdout
    cells = re.search(r"\| conv_1x1_small " + r"\| ([\d.]+)x? " * 6, printed)
    least = 10 * 10 * 16 * 32 / 8 / 1e6  # It does eight multiply-adds in a cycle.
    assert least < float(cells[1]) < 10 * least and least < float(cells[2]) < 10 * least, printed


def test_language_mode(tmp_path, monkeypatch):
    monkeypatch.chdir(SAMPLES.parent)
    (tmp_path / "tiny.tflite").write_bytes(language_model())
    brief = ["-t", "1", "--rounds", "1", "--seconds", "0.002"]
    printed = run(sys.executable, "-m", "benchmarks", tmp_path, "--mode", "language", *brief).stdout
    assert re.search(r"\| tiny (\| [\d.]+[x%]? ){12}\|", printed), printed


def test_lengths_mode(tmp_path, monkeypatch):
    monkeypatch.chdir(SAMPLES.parent)
    (tmp_path / "tiny.tflite").write_bytes(write_model(of_sequence(PADDED["sum"]), TFLITE))
    brief = ["-t", "1", "--rounds", "1"]
    printed = run(sys.executable, "-m", "benchmarks", tmp_path, "--mode", "lengths", *brief).stdout
    assert re.search(r"\| tiny \| 200 (\| [\d.]+x? ){5}\|", printed), printed


def test_no_time_is_given_for_wrong_outputs_or_a_failure(models, tmp_path):
    case, pace = Case(models[0], tmp_path / "inputs.npz"), Pace(1, 0.002)
    result = race(case, {"ours": (NEURUN, 1), "absent": (Contender("x", "absent"), 1)}, pace)
    assert list(result.seconds) == ["ours"]
    assert result.notes["absent"].startswith("fails (KeyError")
    case.expected = [case.expected[0] * 1.01]
    result = race(case, {"peer": (LITERT, 1)}, pace)
    assert not result.seconds
    assert result.notes["peer"].startswith("differs")


def test_quantised_outputs_may_round_differently_but_not_be_wrong(models, tmp_path):
    case = Case(models[1], tmp_path / "inputs.npz")
    (expected,) = case.expected
    assert not case.mismatch([expected ^ 1])
    assert case.mismatch([np.roll(expected, 1)])
    assert case.mismatch([expected[0]])


@pytest.mark.parametrize("name", [name for name in RECIPES if "_small" in name])
def test_generated_operators_match_litert(name):
    data = RECIPES[name].to_bytes()
    (inputs,) = random_samples(data, 1)
    kernels = "reference" if name.endswith("int8") else "builtin"
    tolerance = 0.02 if name.endswith("dr8") else 5e-5
    actual = Session(data, backend="reference").run(inputs)
    assert_same(actual, run_litert(data, inputs, kernels), tolerance, steps="softmax" in name)
