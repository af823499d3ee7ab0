"""Exported public models give a session's results. `make export` runs them all; by default a slice runs."""

import os

import numpy as np
import pytest

from neurun import Session, UnsupportedError
from neurun.export import ExportedModel, program
from tests.support.corpus import corpus_path, model_files, random_session_inputs
from tests.support.exports import run_exported
from tests.support.models import assert_same
from tests.test_zoo import SKELETONS, zoo_model

EVERYTHING = os.environ.get("EXPORT_CASES") == "all"
TARGETS = ["host", "cortex-a53", "cortex-a76", "cortex-a7"]
STRIDE = 1 if EVERYTHING else 60
CASES = [
    (name, target) for at, target in enumerate(TARGETS) for name in model_files()[7 * at % STRIDE :: STRIDE]
]
ZOO = [(skeleton, target) for target in TARGETS for skeleton in SKELETONS]


def check(model, target, folder, runs=1, tolerance=1e-4):
    """Another target sums floats in another order. Integers must be equal."""
    exported = ExportedModel(model, target=target, threads=2)
    with Session(model, threads=2, signature=exported.program.entries[0].signature or None) as session:
        inputs = random_session_inputs(session, np.random.default_rng(0))
        expected = [session.run(inputs) for _ in range(runs)][-1]
    outputs = run_exported(exported, inputs, folder, "-r", runs)
    assert_same(outputs, expected, tolerance)
    if target == "host":
        assert [each.tobytes() for each in outputs] == [each.tobytes() for each in expected]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_an_exported_model_gives_a_sessions_results(name, target, tmp_path):
    try:
        check(corpus_path(name), target, tmp_path, runs=2)
    except UnsupportedError as error:
        pytest.skip(error.message)


@pytest.mark.parametrize(
    ("skeleton", "target"),
    [each for each in ZOO if EVERYTHING or (each[0].stem, each[1]) == ("mobilenet_v2_int8", "host")],
    ids=lambda each: getattr(each, "stem", each),
)
def test_the_zoo(skeleton, target, tmp_path):
    # Where activations are quantised during the run, a last bit can become a step.
    check(zoo_model(skeleton), target, tmp_path, tolerance=0.02 if "dr8" in skeleton.stem else 1e-4)


def test_nine_tenths_of_the_corpus_are_accepted(monkeypatch):
    monkeypatch.setattr(program.Driver, "prepare", lambda *_: None)  # Compiling them is for the test above.
    names, refused = model_files(), 0
    for name in names:
        try:
            ExportedModel(corpus_path(name))
        except UnsupportedError:
            refused += 1
    assert 0 < refused <= len(names) // 10
