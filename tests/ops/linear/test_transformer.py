import numpy as np
import pytest

from neurun import RunError, Session
from neurun.ir.tensor import F32, I64
from neurun.ops.base.operator import OperandError
from neurun.ops.linear.transformer import Attention, Rope
from tests.support.agreement import BACKEND
from tests.support.models import assert_same, random_array, single_op_model, tensor

LENGTH, HEADS, DEPTH = 5, 3, 6
WIDTH = HEADS * DEPTH


def transposed(values, angles):
    """Rotary embedding as a product of complex numbers, whose parts are the two halves of the last axis."""
    real, imaginary = np.split(values, 2, -1)
    product = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.concatenate([product.real, product.imag], -1)


def tables(angles):
    return [np.tile(function(angles), 2).astype(F32) for function in (np.sin, np.cos)]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("mode", [0, 1])
def test_rope_turns_each_position_by_its_own_angles(backend, mode):
    rng = np.random.default_rng(1)
    x, angles = random_array(rng, (2, HEADS, LENGTH, 34)), random_array(rng, (1, 1, LENGTH, 17))
    order = np.arange(34).reshape(2, 17).T.ravel() if mode else np.arange(34)
    model = single_op_model(Rope(mode=mode), tensor(x.shape), *(each[..., order] for each in tables(angles)))
    actual = Session(model, backend=backend, strict=True).run([x[..., order]])
    assert_same(actual, [transposed(x, angles).astype(F32)[..., order]], 1e-6)


def test_rope_refuses_a_table_of_another_length():
    with pytest.raises(OperandError, match="does not broadcast"):
        single_op_model(Rope(), tensor((1, 1, 4, 8)), tensor((3, 8)), tensor((3, 8)))


def attention_model(weights, variable, cached=LENGTH):
    rows = [tensor((1, 1, size)) for size in (DEPTH, DEPTH, LENGTH)]
    caches = [tensor((1, cached, HEADS, DEPTH), variable=variable) for _ in range(2)]
    return single_op_model(Attention(), tensor((1, 1, WIDTH)), *weights, *rows, *caches, tensor((1,), I64))


@pytest.mark.parametrize("backend", ["reference", BACKEND])
@pytest.mark.parametrize(
    ("variable", "cached"), [(True, LENGTH), (False, LENGTH), (True, 2 * LENGTH), (True, LENGTH - 2)]
)
def test_decoding_step_by_step_equals_causal_attention(backend, variable, cached):
    rng = np.random.default_rng(2)
    weights = [random_array(rng, (WIDTH, WIDTH)) / 4 for _ in range(4)]
    tokens, angles = random_array(rng, (LENGTH, WIDTH)), random_array(rng, (LENGTH, 1, DEPTH // 2))
    queries, keys, values = ((tokens @ each.T).reshape(LENGTH, HEADS, DEPTH) for each in weights[:3])
    queries, keys = transposed(queries, angles), transposed(keys, angles)
    masks = np.triu(np.full((LENGTH, LENGTH), -np.inf, F32), 1)
    shares = np.exp(np.einsum("qhd,khd->hqk", queries, keys) / np.sqrt(DEPTH) + masks)
    mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(2, keepdims=True), values)
    expected = (mixed.reshape(LENGTH, WIDTH) @ weights[3].T).astype(F32)

    session = Session(attention_model(weights, variable, cached), backend=backend, strict=True)
    for step in range(min(LENGTH, cached)):
        sin, cos = tables(angles[step, None])
        earlier = (np.arange(LENGTH) < step)[None, :, None, None]
        caches = [] if variable else [(each * earlier).astype(F32) for each in (keys, values)]
        actual = session.run([tokens[None, None, step], cos, sin, masks[None, None, step], *caches, [step]])
        assert_same(actual, [expected[None, None, step]], 1e-5)
        assert not any(cache[0, step].any() for cache in caches)
    assert ("attention" in [kernel.name for kernel in session.segments[0].kernels]) == (backend == "cpu")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(("position", "cached"), [(-1, LENGTH), (3, 3), (LENGTH, 9), (2**32, LENGTH)])
def test_a_position_outside_the_caches_or_the_mask_is_an_error(backend, position, cached):
    session = Session(attention_model([np.eye(WIDTH, dtype=F32)] * 4, True, cached), backend=backend)
    inputs = [np.zeros(each.shape, each.dtype) for each in session.inputs]
    with pytest.raises(RunError, match="ATTENTION"):
        session.run([*inputs[:-1], [position]])
