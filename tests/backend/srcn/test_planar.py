import numpy as np
import pytest

import neurun
from neurun.backend.srcn import SrcnBackend
from neurun.config import Tuning
from neurun.ops.elementwise.binary import Add
from neurun.ops.linear.convolution import Conv2D
from tests.backend.cpu.chains import random_chain
from tests.support.models import Builder, assert_same, random_array, random_inputs, run_reference
from tests.support.primitives import check


@pytest.mark.parametrize("seed", range(10))
def test_a_chain_is_permuted_only_at_its_ends(seed):
    rng = np.random.default_rng(seed)
    names = check(SrcnBackend(Tuning()), random_chain(rng), rng)
    assert names.count("Permute") == 2


@pytest.mark.parametrize(("layout", "permutes"), [("NCHW", 2), ("NHWC", 0)])
def test_a_constant_image_is_permuted_when_compiling(layout, permutes):
    rng, b = np.random.default_rng(0), Builder()
    x = b.add(Conv2D(stride_w=1, stride_h=1), b.input((1, 9, 21, 5)), random_array(rng, (6, 3, 3, 5)))
    model = b.model(b.add(Add(), x, random_array(rng, x.shape)))
    inputs = random_inputs(model, rng)

    session = neurun.Session(model, backend="srcn", strict=True, settings={"NCNN_LAYOUT": layout})

    assert_same(session.run(inputs), run_reference(model, inputs), 1e-5)
    (segment,) = session.segments
    assert segment.backend == "srcn"
    assert [kernel.name for kernel in segment.kernels].count("Permute") == permutes
