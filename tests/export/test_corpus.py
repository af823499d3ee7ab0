"""Exported public models give a session's results. `make export` runs them all; by default a slice runs."""

import os

import numpy as np
import pytest

from neurun import Session, UnsupportedError
from neurun.export import ExportedModel, program
from tests.support.corpus import corpus_path, model_files, random_session_inputs
from tests.support.exports import run_exported
from tests.support.models import assert_same

EVERYTHING = os.environ.get("EXPORT_CASES") == "all"
TARGETS = ["host", "cortex-a53", "cortex-a76", "cortex-a7"]
STRIDE = 1 if EVERYTHING else 60
CASES = [
    (name, target) for at, target in enumerate(TARGETS) for name in model_files()[7 * at % STRIDE :: STRIDE]
]


def assert_like_the_host(outputs, expected, target):
    """Another target sums floats in another order, and NEON takes denormals for zero."""
    if target == "host":
        assert [each.tobytes() for each in outputs] == [each.tobytes() for each in expected]
    else:
        assert_same(outputs, expected, tolerance=1e-4)


@pytest.mark.parametrize(("name", "target"), CASES)
def test_an_exported_model_gives_a_sessions_results(name, target, tmp_path):
    try:
        exported = ExportedModel(corpus_path(name), target=target, threads=2)
    except UnsupportedError as error:
        pytest.skip(error.message)
    with Session(
        corpus_path(name), threads=2, signature=exported.program.entries[0].signature or None
    ) as session:
        inputs = random_session_inputs(session, np.random.default_rng(0))
        expected = [session.run(inputs) for _ in range(2)][-1]
    assert_like_the_host(run_exported(exported, inputs, tmp_path, "-r", 2), expected, target)


def test_nine_tenths_of_the_corpus_are_accepted(monkeypatch):
    monkeypatch.setattr(program.Driver, "prepare", lambda *_: None)  # Compiling them is for the test above.
    names, refused = model_files(), 0
    for name in names:
        try:
            ExportedModel(corpus_path(name))
        except UnsupportedError:
            refused += 1
    assert 0 < refused <= len(names) // 10
