"""The public test files, which are not part of the project, and helpers for running whole models."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest

from neurun import canonical_backend
from tests.support.models import random_array

SHARED = Path(os.environ.get("SHARED_DIR", Path(__file__).resolve().parents[3] / "shared"))
CORPUS = SHARED / "corpus"
HEAVY = ("CONV", "FULLY_CONNECTED", "BATCH_MATMUL", "LSTM", "POOL_2D", "SOFTMAX")


def chosen_backends(default):
    return os.environ.get("CORPUS_BACKENDS", default).split()


def corpus_path(relative=""):
    """A path in the corpus. Without the corpus the calling test is skipped; under CI it fails."""
    if not CORPUS.is_dir():
        message = f"the corpus is not at {CORPUS}; set SHARED_DIR to the folder that holds it"
        if os.environ.get("CI"):
            pytest.fail(message)
        pytest.skip(message, allow_module_level=True)
    return CORPUS / relative


def model_files(feature=""):
    """The model files that the corpus lists, relative to it: all, or those with a feature of models.tsv."""
    with corpus_path("models.tsv").open() as table:
        return [row["file"] for row in csv.DictReader(table, delimiter="\t") if feature in row["features"]]


def random_session_inputs(session, rng):
    """A valid array for each input of a prepared session."""
    arrays = []
    for info, bounds in zip(session.inputs, session.input_ranges(), strict=True):
        if bounds is None:
            arrays.append(random_array(rng, info.shape, info.dtype))
        elif info.dtype.kind == "f":
            arrays.append(np.asarray(rng.uniform(*bounds, info.shape), info.dtype))
        else:
            arrays.append(np.asarray(rng.integers(*bounds, info.shape, endpoint=True)).astype(info.dtype))
    return arrays


def assert_heavy_work_ran_on(session, backend):
    """Proves that a result is this backend's, and not that of a fallback."""
    heavy = [each for each in session.placement if each.ran and any(word in each.op for word in HEAVY)]
    if backend == "srcn":  # It leaves matrix products and quantised operators to `cpu`.
        heavy = [each for each in heavy if each.op == "CONV_2D" and is_float(session.models)]
    assert {each.backend for each in heavy} <= {canonical_backend(backend)}


def is_float(models):
    nodes = (node for model in models for graph in model.graphs for node in graph.nodes)
    return not any(node.outputs and node.output.quantization for node in nodes)
