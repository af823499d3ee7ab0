"""Rows that nothing reads are not computed."""

import numpy as np
import pytest

from neurun.compiler.primitives.pipeline import primitives_of
from neurun.errors import RunError
from neurun.ir.primitives import Contraction
from neurun.ir.tensor import I8, I32
from neurun.ops.table import OPERATORS
from tests.support.arithmetic import run_on
from tests.support.models import Builder, assert_same, constant, random_array, random_inputs, run_reference

TOKENS, WIDTH = 12, 16
RNG = np.random.default_rng(0)


def encoder_layer(b, batch, hybrid):
    def add(name, *operands, **options):
        return b.add(OPERATORS[name](**options), *operands)

    def dense(x):
        shape = (WIDTH, WIDTH)
        weights = constant(random_array(RNG, shape, I8), scale=0.003) if hybrid else random_array(RNG, shape)
        return add("FULLY_CONNECTED", x, weights, keep_num_dims=True)

    x = b.input((batch, TOKENS, WIDTH))
    keys, values, queries = dense(x), dense(x), dense(x)
    shares = add("SOFTMAX", add("BATCH_MATMUL", queries, keys, adj_y=True), beta=0.05)
    x = add("ADD", x, dense(add("BATCH_MATMUL", shares, values)))
    return dense(add("SUB", x, add("MEAN", x, [-1], keep_dims=True)))


def tokens(b, x, start, stop, step):
    bounds = [0, start, 0], [x.shape[0], stop, WIDTH], [1, step, 1]
    return b.add(OPERATORS["STRIDED_SLICE"](), x, *bounds)


def rows_of_products(model):
    products = [each for each in primitives_of(model.graphs[0]) if isinstance(each, Contraction)]
    return [np.prod(each.shape[:-1]) for each in products]


@pytest.mark.parametrize(
    ("batch", "hybrid", "slices", "rows"),
    [
        (1, True, [(0, 1, 1)], 1),
        (3, False, [(TOKENS - 1, TOKENS, 1)], 3),
        (1, False, [(2, 3, 1), (8, 4, -3)], 3),
        (1, False, [(1, TOKENS, 1)], TOKENS),
    ],
)
def test_only_keys_and_values_need_the_unread_tokens(batch, hybrid, slices, rows):
    b = Builder()
    x = encoder_layer(b, batch, hybrid)
    model = b.model(*(tokens(b, x, *each) for each in slices))
    assert rows_of_products(model) == [batch * TOKENS] * 2 + [rows] * 5
    inputs = random_inputs(model, RNG)
    assert_same(run_on("cpu", model, inputs), run_reference(model, inputs), 1e-5)


def test_an_output_keeps_all_its_rows():
    b = Builder()
    x = encoder_layer(b, 1, False)
    assert rows_of_products(b.model(x, tokens(b, x, 0, 1, 1))) == [TOKENS] * 7


def test_a_bad_index_in_an_unread_row_is_still_an_error():
    b = Builder()
    embedded = b.add(OPERATORS["GATHER"](axis=0), random_array(RNG, (5, WIDTH)), b.input((1, TOKENS), I32))
    x = b.add(OPERATORS["FULLY_CONNECTED"](keep_num_dims=True), embedded, random_array(RNG, (WIDTH, WIDTH)))
    with pytest.raises(RunError, match="out of range"):
        run_on("cpu", b.model(tokens(b, x, 0, 1, 1)), [np.int32([[0] * (TOKENS - 1) + [5]])])
