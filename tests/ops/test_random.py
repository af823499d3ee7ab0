import numpy as np
import pytest

from neurun import Session
from neurun.frontend.circle import write_model
from neurun.ir.tensor import F32, I32, I64
from neurun.ops import random as ops
from tests.support.agreement import agreed
from tests.support.litert import invoke, open_litert
from tests.support.models import assert_same, single_op_model, tensor

LOGITS = np.float32([[0, 1, -np.inf, 2], [3, -1, 0.5, 0]])


@pytest.mark.parametrize(
    ("kind", "operands", "dtype"),
    [
        (ops.RandomUniform, ([3, 5],), F32),
        (ops.RandomStandardNormal, ([3, 5],), F32),
        (ops.Multinomial, (LOGITS, 21), I32),
        (ops.Multinomial, (LOGITS, 8), I64),
    ],
)
def test_each_run_draws_what_litert_draws(kind, operands, dtype):
    model = single_op_model(kind(seed=-5, seed2=2**40 + 1), *operands, output=dtype)
    oracle = open_litert(model)
    with Session(write_model(model), backend="reference") as session:
        runs = [session.run([]) for _ in range(3)]
        for outputs in runs:
            assert_same(outputs, invoke(oracle, []), 1e-6)
        session.reset()
        assert_same(session.run([]), runs[0])
    assert not np.array_equal(runs[0][0], runs[1][0])


def test_zero_seeds_repeat_from_session_to_session():
    data = write_model(single_op_model(ops.RandomUniform(), [9], output=F32))
    assert_same(*(Session(data, backend="reference").run([]) for _ in range(2)))


def test_stateless_random_uniform_gives_the_numbers_of_onert():
    expected = np.float32([[0.8440604, 0.19204533, 0.9962232], [0.1603874, 0.27199018, 0.649346]])
    keywords = {"inputs": [np.int32([1, 2])], "expected": [expected], "tolerance": 1e-7}
    agreed(ops.StatelessRandomUniform(), [2, 3], tensor((2,), I32), output=F32, lowers=False, **keywords)
