import numpy as np

from neurun.ir import interpreter
from neurun.ir.expr import accumulator, load
from neurun.ir.interpreter import interpret
from neurun.ir.primitives import Contraction, Map, Reduction, Window, WindowGeometry, assign, store
from neurun.ir.tensor import F32, I32, Tensor
from neurun.ir.view import View
from tests.support.models import assert_same, random_array
from tests.support.primitives import GENERATORS, graph_of


def fixed(array):
    return View.of(Tensor.constant(array))


def test_a_map_loads_all_before_it_stores_any():
    a, b = Tensor((2,), I32), Tensor((2,), I32)
    values = {a: np.int32([1, 2]), b: np.int32([3, 4])}
    interpret([Map((2,), store(a, load(b)) + store(b, load(a)))], values)
    assert (values[a].tolist(), values[b].tolist()) == ([3, 4], [1, 2])


def test_a_reduction_stores_for_each_element_and_for_each_row():
    x, gaps, sums = load(fixed(np.int32([[1, 5, 2], [7, 0, 3]]))), Tensor((2, 3), I32), Tensor((2, 1), I32)
    gap = x.reduce("max") - x
    reduction = Reduction((2, 3), store(sums, gap.reduce("add")) + store(gaps, gap), (1,))
    values = interpret([reduction], {})
    assert (values[gaps].tolist(), values[sums].tolist()) == ([[4, 0, 3], [0, 7, 4]], [[7], [11]])
    assert [reduction.levels()[value] for _, value in reduction.stores] == [2, 1]
    assert [[view.tensor for view, _ in part] for part in reduction.split_stores()] == [[gaps], [sums]]


def test_an_empty_row_reduces_to_the_identity_and_an_empty_map_stores_nothing():
    empty, result = Tensor((2, 0), F32), Tensor((2, 1), F32)
    primitives = [
        Reduction((2, 0), store(result, load(empty).reduce("mul")), (1,)),
        assign(View.of(result).along(1, slice(0)), load(empty)),
    ]
    assert interpret(primitives, {empty: np.empty((2, 0), F32)})[result].tolist() == [[1], [1]]


def test_taps_outside_the_source_take_no_part():
    source, result = fixed(np.float32([[-3], [-1], [-4], [-5]])), Tensor((4, 1), F32)
    geometries = (WindowGeometry(3, leading_pad=1),)
    pool = Window((4, 1), store(result, accumulator(F32)), source, geometries, F32, "max")
    assert interpret([pool], {})[result].ravel().tolist() == [-1, -1, -1, -4]


def test_a_contraction_sums_over_taps_and_channels():
    rng = np.random.default_rng(0)
    x, weights = rng.integers(-128, 128, (7, 3), np.int8), rng.integers(-128, 128, (2, 3, 4), np.int8)
    result, geometries = Tensor((3, 4), I32), (WindowGeometry(2, stride=2, dilation=2),)
    stores = store(result, accumulator(I32))
    conv = Contraction((3, 4), stores, fixed(x), geometries, I32, fixed(weights), source_zero=9)
    centred = x.astype(I32) - 9
    expected = centred[0:5:2] @ weights[0] + centred[2::2] @ weights[1]
    np.testing.assert_array_equal(interpret([conv], {})[result], expected)


def test_slabs_change_no_result(monkeypatch):
    for generate in GENERATORS:
        for seed in range(10):
            primitives = generate(np.random.default_rng(seed))
            graph = graph_of(primitives)
            given = {
                each: random_array(np.random.default_rng(1), each.shape, each.dtype) for each in graph.inputs
            }
            results = []
            for size in (1 << 30, 50):
                monkeypatch.setattr(interpreter, "SLAB_ELEMENTS", size)
                values = interpret(primitives, {each: array.copy() for each, array in given.items()})
                results.append([values[each] for each in graph.outputs])
            assert_same(*results, tolerance=1e-6)
