"""Checks that every way of running one operator gives the same answer."""

import os

import numpy as np
import pytest

from neurun import Session
from neurun.frontend.circle import read_model, write_model
from neurun.ops.base.operator import OperandError
from tests.support.litert import run_litert
from tests.support.models import assert_same, random_inputs, run_lowered, run_reference, single_op_model

BACKEND = os.environ.get("GENERATED_BACKEND", "cpu")  # Or opencl.


def agreed(op, *operands, inputs=None, expected=None, lowers=True, tolerance=0.0, **keywords):
    """Gives the outputs of a model of one operator, on which LiteRT, `reference` and `cpu` agree.

    `expected` stands in for LiteRT where it has no kernel. Inputs are random unless given.
    """
    model = read_model(write_model(single_op_model(op, *operands, **keywords)))
    inputs = random_inputs(model, np.random.default_rng(0)) if inputs is None else inputs
    outputs = run_reference(model, inputs)
    assert_same(outputs, run_litert(model, inputs) if expected is None else expected, tolerance)
    if lowers:
        assert_same(run_lowered(model, inputs), outputs, tolerance)
        with Session(model, backend=BACKEND, strict=True) as session:
            assert_same(session.run(inputs), outputs, tolerance)
    return outputs


def refused(problem, op, *operands, inputs=None, **keywords):
    """The operands are refused when shapes are inferred or, given inputs, when the operator runs."""
    with pytest.raises(OperandError, match=problem):
        model = single_op_model(op, *operands, **keywords)
        if inputs is not None:
            run_reference(model, inputs)
