"""Quantised layers that differ only in their scales and zero points."""

import numpy as np
import pytest

import neurun
from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.host import host_targets
from neurun.ir.tensor import I8
from neurun.ops.table import OPERATORS
from tests.support.models import Builder, constant, random_array, run_reference, tensor

LAYERS = 12


@pytest.mark.skipif(not host_targets()[0].is_x86, reason="other processors keep the numbers in the code")
def test_they_share_kernels_and_keep_their_own_numbers(monkeypatch):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.input((20, 32), I8, 0.05, 3)
    for layer in range(LAYERS):
        weights = constant(random_array(rng, (32, 32), I8), scale=rng.uniform(0.001, 0.003))
        output = tensor(dtype=I8, scale=rng.uniform(0.04, 0.06), zero_point=layer + 1)
        x = builder.add(OPERATORS["FULLY_CONNECTED"](), x, weights, None, output=output)
    model, inputs = builder.model(x), [random_array(rng, (20, 32), I8)]
    written, write = [], CpuKernel.function
    monkeypatch.setattr(CpuKernel, "function", lambda *args: written.append(args[0]) or write(*args))
    (result,) = neurun.Session(model, backend="cpu", strict=True, threads=1).run(inputs)
    assert 0 < len(written) <= LAYERS // 2
    assert len(np.unique(result)) > 10
    np.testing.assert_array_equal(result, run_reference(model, inputs)[0])
