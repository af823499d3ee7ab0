"""The primitive passes: what each merges, and that the values stay the same."""

import numpy as np
import pytest

from neurun.compiler.memory import plan_arena
from neurun.compiler.primitives.pipeline import primitives_of
from neurun.compiler.primitives.reindex import NotAffineError, follow
from neurun.ir.graph import Graph
from neurun.ir.operations import Op
from neurun.ir.primitives import Contraction, Map, Reduction, Window
from neurun.ir.tensor import F32, I8, Tensor
from neurun.ir.view import View
from neurun.ops.base.common import Activation, Padding
from neurun.ops.table import OPERATORS
from tests.support.interpreter import interpret
from tests.support.models import (
    Builder,
    assert_same,
    constant,
    random_array,
    random_inputs,
    run_reference,
    tensor,
)
from tests.support.primitives import scrambled

RNG = np.random.default_rng(0)


def op(name, **options):
    return OPERATORS[name](**options)


def conv(b, x, taps=1, stride=1, channels=4, padding=Padding.SAME):
    weights = random_array(RNG, (channels, taps, taps, x.shape[-1]))
    return b.add(op("CONV_2D", stride_w=stride, stride_h=stride, padding=padding), x, weights)


def fused(b, *outputs):
    model = b.model(*outputs)
    graph, inputs = model.graphs[0], random_inputs(model, RNG)
    primitives = primitives_of(graph)
    values = interpret(primitives, dict(zip(graph.inputs, inputs, strict=True)))
    assert_same([values[each] for each in outputs], run_reference(model, inputs), 1e-5)
    return primitives


def kinds(primitives):
    return [type(each) for each in primitives]


def test_transposes_cancel_across_elementwise_operators():
    b = Builder()
    first = b.add(op("TRANSPOSE"), conv(b, b.input((1, 5, 6, 3))), [0, 3, 1, 2])
    planar = b.add(op("RELU"), first)
    second = conv(b, b.add(op("TRANSPOSE"), planar, [0, 2, 3, 1]))
    total = b.add(op("ADD"), b.add(op("TRANSPOSE"), second, [0, 3, 1, 2]), planar)
    primitives = fused(b, conv(b, b.add(op("TRANSPOSE"), total, [0, 2, 3, 1])))
    assert kinds(primitives) == [Contraction] * 3
    assert set().union(*(each.operators for each in primitives)) == set(range(len(b.nodes)))


def test_a_spelled_out_layer_norm_is_one_kernel():
    b = Builder()
    x = b.input((2, 7, 24))
    mean = b.add(op("MEAN", keep_dims=True), x, [-1])
    variance = b.add(op("MEAN", keep_dims=True), b.add(op("SQUARED_DIFFERENCE"), x, mean), [-1])
    gain = b.add(op("MUL"), b.add(op("RSQRT"), variance), random_array(RNG, 24))
    result = b.add(op("SUB"), b.add(op("MUL"), x, gain), b.add(op("MUL"), mean, gain))
    assert kinds(fused(b, result)) == [Reduction]


def test_a_layer_norm_whose_shift_reads_its_scale_is_one_kernel_with_the_quantising_of_its_rows():
    b = Builder()
    x = b.input((2, 7, 24))
    mean = b.add(op("MEAN", keep_dims=True), x, [-1])
    variance = b.add(op("MEAN", keep_dims=True), b.add(op("SQUARED_DIFFERENCE"), x, mean), [-1])
    gain = b.add(op("RSQRT"), variance)
    shift = b.add(op("NEG"), b.add(op("MUL"), mean, gain))
    normal = b.add(op("ADD"), b.add(op("MUL"), x, gain), shift)
    result = b.add(op("FULLY_CONNECTED"), normal, constant(random_array(RNG, (8, 24), I8), scale=0.01))
    assert kinds(fused(b, result)) == [Reduction, Contraction]


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [((36, 6), 1, 1), ((36, 6), 0, 2), ((6, 6, 6), 1, 2), ((18, 12), 1, 2), ((72, 3), 1, 2)],
)
def test_a_reduction_joins_a_softmax_only_over_the_same_rows(shape, axis, kernels):
    b = Builder()
    shares = b.add(op("RESHAPE"), b.add(op("SOFTMAX", beta=1.0), b.input((4, 9, 6))), list(shape))
    assert kinds(fused(b, b.add(op("REDUCE_MAX"), shares, [axis]))) == [Reduction] * kernels


def test_convolutions_write_into_a_concatenation():
    b = Builder()
    x = b.input((1, 5, 5, 3))
    assert kinds(fused(b, b.add(op("CONCATENATION", axis=3), conv(b, x), conv(b, x, 3)))) == [Contraction] * 2


def test_the_concatenations_of_a_dense_block_share_one_tensor():
    b = Builder()
    parts = [conv(b, b.input((1, 5, 5, 3)))]
    for _ in range(4):
        parts.append(conv(b, b.add(op("CONCATENATION", axis=3), *parts)))
    assert kinds(fused(b, b.add(op("CONCATENATION", axis=3), *parts))) == [Contraction] * 5


@pytest.mark.parametrize("earlier", [{"axis": 0}, {"axis": 1, "fused_activation_function": Activation.RELU}])
def test_a_concatenation_extends_only_one_of_its_kind(earlier):
    b = Builder()
    parts = [b.input((3, 4)) for _ in range(3)]
    fused(b, b.add(op("CONCATENATION", **earlier), *parts[:2]), b.add(op("CONCATENATION", axis=1), *parts))


def test_zero_padding_joins_a_convolution_but_not_a_maximum():
    b = Builder()
    padded = b.add(op("PAD"), b.input((1, 6, 6, 3)), [[0, 0], [1, 2], [2, 0], [0, 0]])
    assert kinds(fused(b, conv(b, padded, 3, 2, padding=Padding.VALID))) == [Contraction]
    b.nodes.pop()
    pool = op("MAX_POOL_2D", stride_w=1, stride_h=1, filter_width=2, filter_height=2, padding=Padding.VALID)
    assert set(kinds(fused(b, b.add(pool, padded)))) == {Map, Window}


@pytest.mark.parametrize("kind", [(F32,), (I8, 0.5, -100)])
def test_a_pool_over_wide_padding_keeps_only_the_taps_that_meet_its_source(kind):
    b = Builder()
    padded = b.add(op("PAD"), b.input((1, 4, 5, 3), *kind), [[0, 0], [0, 26], [20, 5], [0, 0]])
    sizes = {"stride_w": 2, "stride_h": 30, "filter_width": 28, "filter_height": 30}
    (pool,) = fused(b, b.add(op("AVERAGE_POOL_2D", **sizes, padding=Padding.VALID), padded))
    assert pool.taps == (4, 7)


def test_a_tensor_that_is_also_an_output_is_still_written():
    b = Builder()
    inner = conv(b, b.input((1, 4, 4, 3)))
    assert kinds(fused(b, inner, b.add(op("RELU"), inner))) == [Contraction, Map]


@pytest.mark.parametrize(("other_stride", "side"), [(2, 5), (1, 9)])
def test_only_the_pixels_that_are_read_are_computed(other_stride, side):
    b = Builder()
    shared = conv(b, b.input((1, 9, 9, 3)), 3)
    first, *_ = fused(b, conv(b, shared, 1, 2), conv(b, shared, 1, other_stride))
    assert first.shape == (1, side, side, 4)


def test_a_quantised_silu_is_one_table():
    b = Builder()
    x = b.input((3, 200), I8, scale=0.05, zero_point=4)
    gate = b.add(op("LOGISTIC"), x, output=tensor((), I8, 1 / 256, -128))
    (silu,) = fused(b, b.add(op("MUL"), x, gate, output=tensor((), I8, 0.03, -110)))
    assert Op.MUL not in [expr.op for expr in silu.expressions()]


def test_one_input_of_two_hybrid_products_is_quantised_once():
    b = Builder()
    x = b.input((5, 32))
    results = [
        b.add(op("FULLY_CONNECTED"), x, constant(random_array(RNG, (8, 32), I8), scale=0.01)) for _ in "ab"
    ]
    assert kinds(fused(b, *results)) == [Reduction, Contraction, Contraction]


def addresses(view):
    return view.array(np.arange(view.tensor.size))


def test_following_a_view_agrees_with_the_addresses():
    followed = 0
    for seed in range(400):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(1, 5, 3).tolist())
        inner, view = scrambled(rng, shape, F32), scrambled(rng, shape, F32)
        whole = View.of(inner.tensor, rng.permutation(inner.tensor.shape))
        outer = (inner if seed % 2 else whole).transpose(rng.permutation(3)).along(0, slice(None, None, -2))
        try:
            result = follow(outer, inner, view)
        except NotAffineError:
            assert not seed % 2
            continue
        partner = dict(zip(addresses(inner).flat, addresses(view).flat, strict=True))
        assert addresses(result).ravel().tolist() == [partner[each] for each in addresses(outer).flat]
        followed += 1
    assert followed > 200


@pytest.mark.parametrize("spare", [0, 1 << 30])
def test_tensors_that_live_together_never_share_memory(spare):
    rng = np.random.default_rng(1)
    tensors = [Tensor((int(size),), F32) for size in rng.choice([10, 100, 110, 900], 200)]
    steps = [[tensors[max(0, n - int(rng.integers(1, 6)))], tensors[n]] for n in range(1, 200)]
    offsets, size = plan_arena(Graph(tensors[:1], tensors[-1:], []), steps, spare=spare)
    for moment in range(len(steps)):
        live = set().union(*steps[: moment + 1]) & set().union(*steps[moment:])
        edges = [
            edge
            for each in sorted(live, key=offsets.get)
            for edge in (offsets[each], offsets[each] + each.nbytes)
        ]
        assert edges == sorted(edges) and edges[-1] <= size
    assert size < sum(each.nbytes for each in tensors) / 5
