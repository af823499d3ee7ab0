"""Runs of primitives that each work-group takes a slice through."""

from collections import defaultdict

import numpy as np
import pytest

from neurun.backend.opencl.passes import tasks
from neurun.backend.opencl.passes.slicing import shared_axes
from neurun.ir import expr as ex
from neurun.ir.expr import accumulator, load
from neurun.ir.graph import Graph
from neurun.ir.primitives import Contraction, Reduction, Window, WindowGeometry, assign, store
from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View
from neurun.plan.backend import Control
from tests.support.interpreter import interpret
from tests.support.models import assert_same, random_array
from tests.support.opencl import edges, opencl_backend

pytestmark = pytest.mark.usefixtures("chains_without_ptx")

ONE_TAP, SAME = WindowGeometry(), WindowGeometry(3, leading_pad=1)


def fresh(*shape):
    return View.of(Tensor(shape, F32))


def fixed(rng, *shape):
    return View.of(Tensor.constant(random_array(rng, shape)))


def product(result, source, weights, bias=0):
    stores = store(result, accumulator(F32) + bias)
    return Contraction(
        result.shape, stores, source, (ONE_TAP,), F32, weights.insert_axis(len(weights.shape) - 2)
    )


@pytest.fixture
def kernels(monkeypatch, rng):
    """Checks the outputs, and gives the first word of each part of each kernel's name."""
    monkeypatch.setattr(tasks, "HANDOVER", 1e3)

    def run(primitives, outputs):
        graph = Graph(edges(primitives).inputs, [view.tensor for view in outputs], [])
        backend = opencl_backend(chained=True, slots=6, local_bytes=48 << 10)
        segment = backend.compile_primitives(graph, primitives)
        runner, values = segment.load(Control()), {}
        for tensor, array in zip(graph.inputs, runner.inputs, strict=True):
            array[...] = values[tensor] = random_array(rng, tensor.shape)
        runner.run()
        interpret(primitives, values)
        assert_same(runner.outputs, [values[tensor] for tensor in graph.outputs], 1e-5)
        return [[part.split()[0] for part in each.name.split(" + ")] for each in segment.kernels]

    return run


def test_attention_is_one_kernel(kernels):
    query, key, value, result = (fresh(32, 3, 8).transpose([1, 0, 2]) for _ in range(4))
    scores, shares = fresh(3, 32, 32), fresh(3, 32, 32)
    raised = ex.exp(load(scores) - load(scores).reduce("max"))
    primitives = [
        product(scores, query, key.transpose([0, 2, 1])),
        Reduction(scores.shape, store(shares, raised / raised.reduce("add")), (2,)),
        product(result, shares, value),
    ]
    assert kernels(primitives, [result]) == [["product", "reduction", "product"]]


def test_channels_go_from_a_product_through_a_window_to_their_mean(kernels, rng):
    wide, filtered, mean = fresh(150, 48), fresh(150, 48), fresh(1, 48)
    primitives = [
        product(wide, fresh(150, 12), fixed(rng, 12, 48), load(fixed(rng, 48))),
        Window(wide.shape, store(filtered, accumulator(F32)), wide, (SAME,), F32, weights=fixed(rng, 3, 48)),
        Reduction(wide.shape, store(mean, load(filtered).reduce("add")), (0,)),
    ]
    assert kernels(primitives, [filtered, mean]) == [["product", "depthwise", "reduction"]]


def test_what_reads_another_slice_is_not_joined(kernels):
    source, middle, result = fresh(32, 32), fresh(32, 32), fresh(32, 32)
    first = assign(middle, load(source) + 1)
    assert (
        kernels([first, assign(result, load(middle) * load(middle.transpose([1, 0])))], [result])
        == [["map"]] * 2
    )
    padded = fresh(40, 8)
    shifted = [
        assign(padded.along(0, slice(32)), fresh(32, 8)),
        assign(fresh(32, 8), padded.along(0, slice(8, 40))),
    ]
    users = defaultdict(lambda: {None})
    assert tasks.joined(shifted, users, opencl_backend(slots=4, local_bytes=48 << 10).target) is None
    assert not shared_axes([first, assign(source, load(middle) * 2)])


def test_an_infinite_weight_in_a_later_slice_keeps_a_window_apart(rng):
    weights = np.ones((3, 16), F32)
    weights[0, -1] = np.inf
    wide, result = fresh(9, 16), fresh(9, 16)
    window = Window(
        wide.shape,
        store(result, accumulator(F32)),
        wide,
        (SAME,),
        F32,
        weights=View.of(Tensor.constant(weights)),
    )
    assert not shared_axes([product(wide, fresh(9, 4), fixed(rng, 4, 16)), window])
