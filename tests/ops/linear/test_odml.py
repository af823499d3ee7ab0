import numpy as np
import pytest

from neurun import RunError, Session
from neurun.ir.tensor import F32, I64
from neurun.ops.linear.odml import ScaledDotProductAttention, UpdateExternalKvCache
from tests.support.agreement import BACKEND, agreed, refused
from tests.support.litert import run_litert
from tests.support.models import random_array, random_inputs, single_op_model, tensor


def attention_operands(queries, kv_heads, mask_heads=1):
    caches = [tensor((1, 90, kv_heads, 8)) for _ in range(2)]
    return [tensor((1, queries, 4, 8)), *caches, tensor((1, mask_heads, queries, 90))]


@pytest.mark.parametrize(
    ("queries", "kv_heads", "mask_heads"), [(1, 2, 1), (20, 4, 4), (20, 2, 1), (3, 1, 1)]
)
@pytest.mark.parametrize("scale", [None, 0.25])  # XNNPACK misreads one that the file holds as a float64.
def test_attention_agrees_with_litert(queries, kv_heads, mask_heads, scale):
    op, operands = ScaledDotProductAttention(scale=scale), attention_operands(queries, kv_heads, mask_heads)
    model = single_op_model(op, *operands)
    inputs = random_inputs(model, np.random.default_rng(0))
    inputs[3][..., 50:] = -np.inf
    agreed(op, *operands, inputs=inputs, expected=run_litert(model, inputs, "default"), tolerance=1e-5)
    assert "attention" in [kernel.name for kernel in Session(model, backend="cpu").segments[0].kernels]


def test_attention_caps_its_scores():
    op, operands = ScaledDotProductAttention(scale=1.0, logit_cap=2.0), attention_operands(5, 4)
    model = single_op_model(op, *operands)
    inputs = random_inputs(model, np.random.default_rng(0))
    agreed(op, *operands, inputs=inputs, expected=run_litert(model, inputs, "default"), tolerance=1e-5)


def test_attention_refuses_heads_that_form_no_groups():
    refused("do not suit the queries", ScaledDotProductAttention(), *attention_operands(2, 3))


def update_operands(count):
    shapes = [(1, 6, 2, 5)] * 2, [(1, count, 2, 5)] * 2
    return [*map(tensor, shapes[0]), tensor((count,), I64), *map(tensor, shapes[1])]


@pytest.mark.parametrize(
    ("places", "rows"),
    [([4], {4: 0}), ([1, 2, 5], {1: 0, 2: 1, 5: 2}), ([2, 3, 0, 99], {2: 0, 3: 1}), ([1, 1], {1: 1})],
)
def test_the_cache_update_stops_where_positions_fall(places, rows):
    operands, rng = update_operands(len(places)), np.random.default_rng(0)
    inputs = [np.array(places) if each.dtype == I64 else random_array(rng, each.shape) for each in operands]
    expected = [each.copy() for each in inputs[:2]]
    for cache, new in zip(expected, inputs[3:], strict=True):
        cache[0, list(rows)] = new[0, list(rows.values())]
    agreed(UpdateExternalKvCache(), *operands, outputs=2, inputs=inputs, expected=expected)


@pytest.mark.parametrize("backend", ["reference", BACKEND])
@pytest.mark.parametrize("places", [[5, 6], [-1, 0], [0, 2**32]])
def test_a_position_outside_the_caches_is_an_error(backend, places):
    model = single_op_model(UpdateExternalKvCache(), *update_operands(2), outputs=2)
    inputs = [np.zeros(each.shape, F32) for each in model.graphs[0].inputs]
    with pytest.raises(RunError, match="update_external_kv_cache"):
        Session(model, backend=backend).run([*inputs[:2], places, *inputs[3:]])
