"""The benchmark models against LiteRT: float32 closely, and int8 bit for bit with its reference kernels."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.zoo import inflate
from neurun import Session
from neurun.frontend.circle import read_model, write_model
from tests.support.corpus import assert_heavy_work_ran_on, chosen_backends, random_session_inputs
from tests.support.litert import run_litert
from tests.support.models import assert_same

SKELETONS = sorted(Path(inflate.__file__).parent.glob("*.skeleton"))


def zoo_model(skeleton):
    model = read_model(bytes(inflate.inflate(skeleton)))
    graph = model.graphs[0]
    # Random weights give nearly even probabilities, which would hide an error in what comes before them.
    graph.outputs += [node.inputs[0] for node in graph.nodes[-2:] if node.op.name == "SOFTMAX"]
    return write_model(model, b"TFL3")


@pytest.mark.parametrize("backend", chosen_backends("reference cpu"))
@pytest.mark.parametrize("skeleton", SKELETONS, ids=lambda path: path.stem)
def test_model(skeleton, backend):
    data = zoo_model(skeleton)
    with Session(data, backend=backend, strict=backend != "srcn", settings={"NEURUN_CACHE": "0"}) as session:
        session.prepare()
        inputs = random_session_inputs(session, np.random.default_rng(0))
        outputs = session.run(inputs)
        assert_heavy_work_ran_on(session, backend)
    kernels, tolerance = {"f32": ("builtin", 1e-4), "dr8": ("builtin", 0.02), "int8": ("reference", 0)}[
        skeleton.stem.rpartition("_")[2]
    ]
    assert_same(outputs, run_litert(data, inputs, kernels), tolerance)
