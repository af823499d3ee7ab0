"""Goldens that `nnpkg pack` and `nnpkg test --update` write."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from benchmarks.wide.net import Net
from neurun.ir.tensor import I32
from nnpackage_run.tensors.files import EXPECTED_FILE, INPUT_FILE, read_tensors
from tests.support.commands import error_of, negation, run, save_h5, save_model, save_package

# Makes the kernels of TANH too large by a tenth, and leaves its reference alone.
PLANTED_FAULT = """
from neurun.ir.primitives import assign
from neurun.ops.table import OPERATORS

OPERATORS["TANH"].lower = lambda self, node: [assign(node.output, self.expression(node) * 1.1)]
"""


def layers(bits, gain):
    net = Net()
    x = net.input(2048, 128)
    for _ in range(10):
        x = net.op("ADD", x, net.dense(net.layer_norm(x), 128, bits=bits))
    return net.model(net.op("MUL", net.op("TANH", x), gain))


@pytest.mark.parametrize(("bits", "gain"), [(8, 1.0), (0, 1e5)], ids=["hybrid", "large"])
def test_a_sensitive_model_passes_and_a_fault_in_it_does_not(bits, gain):
    run("nnpkg", "pack", save_model("m.circle", layers(bits, gain)), "--goldens")
    Path("fault.py").write_text(PLANTED_FAULT)

    run("nnpkg", "test", "m", "--backends", "cpu,reference", "-j", 1)
    run("nnpackage_run", "m", "--load", f"m/{INPUT_FILE}", "--dump", "out.h5")
    assert "; looks like rounding" in run("nnpkg", "diff", "out.h5", f"m/{EXPECTED_FILE}").stdout
    run("nnpkg", "diff", "out.h5", f"m/{EXPECTED_FILE}", "--atol", 1e-3, status=3)
    run("nnpkg", "test", "m", "--plugin", "fault.py", NEURUN_CACHE=0, status=3)


def test_a_model_that_the_defaults_suit_gets_no_allowance():
    net = Net()
    x = net.input(4, 16)
    save_package("p", net.model(net.dense(x, 8), net.op("ARG_MAX", x, 1, dtype=I32, output_type=2)))

    run("nnpkg", "test", "p", "--update")

    assert not read_tensors(f"p/{EXPECTED_FILE}").allowances


def test_goldens_that_are_all_nan_are_not_written():
    net = Net()
    model = net.model(net.op("SQRT", net.op("SUB", net.op("TANH", net.input(4)), 2.0)))

    assert "every expected value is NaN" in error_of(
        "nnpkg", "pack", save_model("m.circle", model), "--goldens"
    )
    assert "is NaN" in run("nnpkg", "test", save_package("p", model), "--update", status=255).stdout
    assert not os.path.exists("m") and not os.path.exists(f"p/{EXPECTED_FILE}")


@pytest.mark.parametrize("allowance", [np.ones(2), np.float32([1, np.nan, 1]), np.int8([1, 1, 1])])
def test_an_allowance_that_does_not_fit_is_refused(allowance):
    with h5py.File(save_h5("a.h5", np.float32([1, 2, 3])), "a") as file:
        file["allowance/0"] = allowance

    assert "/allowance/0 does not fit" in error_of("nnpkg", "diff", "a.h5", "a.h5")


def test_a_file_with_more_tensors_than_the_model_has_inputs_is_refused():
    x = np.ones((2, 3), np.float32)
    words = (save_model("m.circle", negation()), "--load", save_h5("in.h5", x, x))

    assert "holds 2 tensors, but the model takes 1 input" in error_of("nnpackage_run", *words)
