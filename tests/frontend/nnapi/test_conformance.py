"""Android's conformance cases: all on `reference`, and a sample on each compiled backend.

`make nnapi`, which sets NNAPI_CASES=all, runs them all everywhere.
"""

import copy
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest

import neurun
from tests.frontend.nnapi import cases

EVERY = {"reference": 1, "cpu": 7, "opencl": 97}  # The sample takes one case in so many.
LISTED = Path(__file__).with_name("skips.txt").read_text().splitlines()
SKIPS = dict(line.split(": ", 1) for line in LISTED if not line.startswith("#"))


def outcome(case, backend, source=lambda model: model):
    """The backends that ran the case's operators, or the reason why it failed."""
    try:
        with neurun.Session(source(cases.build(case)), backend=backend) as session:
            cases.check(case, session)
            return {each.backend for each in session.placement if each.ran}
    except (neurun.NeurunError, AssertionError) as error:
        return " ".join(str(error).split())[:300]


@pytest.mark.parametrize("suite", cases.SUITES)
@pytest.mark.parametrize("backend", EVERY)
def test_cases_give_their_golden_outputs(backend, suite):
    step = 1 if os.environ.get("NNAPI_CASES") == "all" else EVERY[backend]
    outcomes = {f"{suite}/{case['name']}": outcome(case, backend) for case in cases.load(suite)[::step]}
    failed = {name: reason for name, reason in outcomes.items() if isinstance(reason, str)}
    alone = sum(each == {backend} for each in outcomes.values())
    print(f"{suite} on {backend}: {len(outcomes) - len(failed)} of {len(outcomes)} pass, {alone} on it alone")
    unexpected = [f"{name}: {reason}" for name, reason in failed.items() if name not in SKIPS]
    print(*unexpected, sep="\n")
    assert not unexpected
    assert [name for name in SKIPS if name in outcomes and name not in failed] == []
    assert alone >= len(outcomes) // 2


@pytest.mark.parametrize("suite", cases.BUILT_UPSTREAM)
def test_cases_survive_saving_as_circle(suite):
    def saved(model):
        operators = {node.op.name for node in model.to_ir().graphs[0].nodes}
        return model if operators & {"BOX_WITH_NMS_LIMIT", "ROI_ALIGN"} else model.to_circle()

    outcomes = {case["name"]: outcome(case, "reference", saved) for case in cases.load(suite)}
    assert {name: reason for name, reason in outcomes.items() if isinstance(reason, str)} == {}


def test_every_skip_names_a_case_and_a_reason():
    names = {f"{suite}/{case['name']}" for suite in cases.SUITES for case in cases.load(suite)}
    assert SKIPS.keys() <= names
    assert all(SKIPS.values())


def damaged(case, rng):
    """A copy with one wrong dimension, value, type or connection."""
    case = copy.deepcopy(case)
    operation, operand = rng.choice(case["operations"]), rng.choice(case["operands"])
    odd = rng.choice([-3, -1, 0, 1, 2, 3, 7, 40])
    match rng.randrange(4):
        case 0:
            operand["dims"] = [*operand["dims"][: rng.randrange(4)], *[abs(odd)] * rng.randrange(3)]
            if operand.get("value"):
                operand["value"] = np.resize(operand["value"], operand["dims"]).ravel().tolist()
        case 1 if operand.get("value"):
            operand["value"][0] = odd
        case 2:
            operand.update(type=rng.choice(list(neurun.nnapi.OperandType)).name, scale=0.5, zero_point=0)
        case _:
            operation["inputs"][rng.randrange(len(operation["inputs"]))] = rng.randrange(
                len(case["operands"])
            )
    return case


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_fuzzed_cases_run_or_are_refused_with_our_own_errors():
    rng = random.Random(5)
    by_operation = {}
    for case in (case for suite in cases.SUITES for case in cases.load(suite)):
        if sum(math.prod(each["dims"]) for each in case["operands"]) < 2000:
            by_operation.setdefault(case["operations"][-1]["type"], []).append(case)
    refused, count = 0, int(os.environ.get("FUZZ_CASES", 1000))
    for _ in range(count):
        case = damaged(rng.choice(rng.choice(list(by_operation.values()))), rng)
        try:
            session = neurun.Session(cases.build(case), backend="reference")
            session.run([np.ones(each.shape, each.dtype) for each in session.inputs])
        except neurun.NeurunError:
            refused += 1
    assert count // 3 < refused < count
