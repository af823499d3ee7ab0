"""Reads Android's conformance cases from the corpus, builds their models and checks their results."""

import gzip
import json
from functools import cache

import numpy as np

from neurun import nnapi
from tests.support.corpus import corpus_path

BUILT_UPSTREAM = ("V1_0", "V1_1", "V1_2", "Ex")
SUITES = (*BUILT_UPSTREAM, "Ex_retired", "V1_1_unused", "V1_2_unused", "V1_3")


@cache
def load(suite):
    with gzip.open(corpus_path(f"nnapi/{suite}.jsonl.gz")) as lines:
        return [json.loads(line) for line in lines]


def _array(operand, values):
    """Where a case has an empty tensor, its list holds a dummy value."""
    dtype, shape = nnapi.OperandType[operand["type"]].dtype, operand["dims"]
    return np.empty(shape, dtype) if 0 in shape else np.array(values).astype(dtype).reshape(shape)


def _given(case):
    """The positions of the inputs that the examples supply. An empty list omits an optional one."""
    return [position for position, values in enumerate(case["examples"][0]["inputs"]) if values]


def build(case):
    model = nnapi.Model()
    inputs = [case["inputs"][position] for position in _given(case)]
    for operand in case["operands"]:
        index = model.add_operand(operand["type"], operand["dims"], operand["scale"], operand["zero_point"])
        if "channel_scales" in operand:
            model.set_operand_symm_per_channel_quant_params(
                index, operand["channel_dim"], operand["channel_scales"]
            )
        if "value" in operand:
            model.set_operand_value(index, _array(operand, operand["value"]) if operand["value"] else None)
        elif index in case["inputs"] and index not in inputs:
            model.set_operand_value(index, None)
    for operation in case["operations"]:
        model.add_operation(operation["type"], operation["inputs"], operation["outputs"])
    model.identify_inputs_and_outputs(inputs, case["outputs"])
    model.finish()
    return model


def example_inputs(case, example):
    return [_array(case["operands"][case["inputs"][k]], example["inputs"][k]) for k in _given(case)]


def _tolerance(case, operand):
    """Upstream's absolute and relative tolerance."""
    if operand["type"].endswith("FLOAT16") or (operand["type"].endswith("FLOAT32") and case["relaxed"]):
        return 5 * 2**-10, 5 * 2**-10
    if operand["type"].endswith("FLOAT32"):
        return 1e-5, 5 * 2**-23
    return (0 if "QUANT" not in operand["type"] else 2 if "mobilenet" in case["name"] else 1), 0


def _check_distribution(logits, samples, tolerance):
    for row, drawn in zip(np.exp(logits.astype(float)), samples, strict=True):
        frequencies = np.bincount(drawn, minlength=len(row)) / len(drawn)
        np.testing.assert_allclose(frequencies, row / row.sum(), rtol=0, atol=tolerance)


def check_outputs(case, example, results):
    for index, values, actual in zip(case["outputs"], example["outputs"], results, strict=True):
        operand = case["operands"][index]
        assert list(actual.shape) == operand["dims"], f"shape {actual.shape} is not {operand['dims']}"
        assert actual.dtype == nnapi.OperandType[operand["type"]].dtype
        if "multinomial_tolerance" in case:
            _check_distribution(example_inputs(case, example)[0], actual, case["multinomial_tolerance"])
        elif values is not None:
            absolute, relative = _tolerance(case, operand)
            expected = _array(operand, values).astype(float)
            np.testing.assert_allclose(actual.astype(float), expected, rtol=relative, atol=absolute)


def check(case, session):
    for example in case["examples"]:
        check_outputs(case, example, session.run(example_inputs(case, example)))
