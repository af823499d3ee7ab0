import numpy as np
import pytest

from benchmarks.wide.net import NONE, Net
from neurun.analysis.rounding import judge
from neurun.analysis.trace import Tracer
from neurun.ir.tensor import BOOL, F32, I32, I64


def problem(build, values, actual, dtype=F32, reduced=False, deep=False):
    net = Net()
    inputs = [np.array(values, dtype)]
    graph = net.model(build(net, net.input(*inputs[0].shape, dtype=dtype))).graphs[0]
    (expected,) = Tracer().run(graph, inputs)
    outputs = [np.array(actual(expected) if callable(actual) else actual, expected.dtype)]
    return judge(graph, inputs, outputs, [expected], reduced, deep).problem


def negated(net, x):
    return net.op("NEG", x, dtype=x.dtype)


def product(weights, then=lambda net, y: y):
    return lambda net, x: then(net, net.op("FULLY_CONNECTED", x, np.float32(weights), None))


def test_what_rounds_nothing_is_exact():
    assert not problem(negated, [100, 0], [-100, 0])
    assert problem(negated, [100, 0], [-100.00001, 0])
    assert problem(negated, [1e-4, 0], [0, 0])
    assert (
        problem(negated, [100, 0], [-100, 0.5])
        == "is wrong in 1 of 2 elements; at [1] it holds 0.5, not -0.0"
    )


@pytest.mark.parametrize("deep", [False, True])
def test_a_huge_element_lends_its_neighbours_no_room(deep):
    def masked(net, x):
        return net.op("ADD", net.op("MUL", x, 0.3), [0, -1e9, -1e9, -1e9])

    assert not problem(masked, [1, 1, 1, 1], [0.3000001, -1.0000001e9, -1e9, -1e9], deep=deep)
    assert "at [0]" in problem(masked, [1, 1, 1, 1], [0.301, -1e9, -1e9, -1e9], deep=deep)


def test_a_sum_answers_to_its_own_terms():
    sums, row = product([[0.5, -0.5, 0], [0, 0, 0.5], [0, 0, 0]]), [[1000.5, 1000.5, 1e-3]]

    assert not problem(sums, row, [[0.05, 5.0002e-4, 0]])
    assert "at [0, 0]" in problem(sums, row, [[0.15, 5e-4, 0]])
    assert "at [0, 1]" in problem(sums, row, [[0, 5.001e-4, 0]])
    assert "at [0, 2]" in problem(sums, row, [[0, 5e-4, 1e-20]])


def test_reduced_precision_answers_to_the_largest_sum():
    sums = product([[0.5, 0], [0, 0.5]])

    assert not problem(sums, [[100, 1]], [[50, 0.9]], reduced=True)
    assert problem(sums, [[100, 1]], [[50, 2]], reduced=True)


def test_a_sum_of_zeros_has_a_root():
    roots = product([[0.3, 0], [0, 0.3]], lambda net, y: net.op("SQRT", y))

    assert "holds nan" in problem(roots, [[0, 5]], [[np.nan, 1.5**0.5]])


def test_a_window_takes_no_room_from_a_pixel_outside_it():
    image = np.random.default_rng(0).random((1, 8, 8, 2))
    image[0, 2, 2] = 1e10

    def off_at(*place):
        errors = np.zeros((1, 8, 8, 4))
        errors[place] = 0.01
        return problem(lambda net, x: net.conv(x, 4, 3, act=NONE), image, lambda right: right + errors)

    assert "at [0, 4, 3, 1]" in off_at(0, 4, 3, 1)
    assert not off_at(0, 3, 3, 1)


def test_sums_of_whole_numbers_are_exact():
    def truncated(net, y):
        return net.op("CAST", y, dtype=I32)

    assert problem(product([[700, 3]]), [[1, 0]], [[699.9999]])
    assert problem(product([[700, 3]], truncated), [[1, 0]], [[699]])
    assert not problem(product([[7000, 3]], truncated), [[0.1, 0]], [[699]])
    assert problem(product([[7005, 3]], truncated), [[0.1, 0]], [[699]])


@pytest.mark.parametrize("deep", [False, True])
def test_a_truth_or_an_index_may_flip_only_at_a_tie(deep):
    signs = product([[0.3, -0.3]], lambda net, y: net.op("GREATER", y, 0.0, dtype=BOOL))
    best = product(np.eye(3) * 0.3, lambda net, y: net.op("ARG_MAX", y, 1, dtype=I32, output_type=2))
    pairs, scores = [[1, 1], [0, 0], [1, 0.99]], [[1, 1, 0], [1, 0.99, 0]]

    assert not problem(signs, pairs, [[True], [False], [True]], deep=deep)
    assert "at [1, 0]" in problem(signs, pairs, [[False], [True], [True]], deep=deep)
    assert "at [2, 0]" in problem(signs, pairs, [[False], [False], [False]], deep=deep)
    assert not problem(best, scores, [1, 0], deep=deep)
    assert "at [1]" in problem(best, scores, [0, 1], deep=deep)


def test_a_value_that_was_floored_does_not_move_again():
    def index(net, x):
        return net.op("CAST", net.op("FLOOR", net.op("MUL", x, 0.3)), dtype=I32)

    assert problem(index, [25], [6])


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_special_values_must_be_on_both_sides(special):
    assert not problem(negated, [special, 1], [-special, -1])
    assert problem(negated, [special, 1], [0, -1])
    assert problem(negated, [1, 1], [special, -1])
    assert problem(negated, [special, 1], [-special, -2])


def test_only_a_value_at_an_edge_may_cross_it():
    def floored(net, x):
        return net.op("FLOOR", net.op("MUL", x, 3.0))

    assert not problem(floored, [1 / 3, 0.5], [0, 1])
    assert "at [1]" in problem(floored, [1 / 3, 0.5], [1, 0])


def test_cancellation_is_rounding():
    def shifted(net, x):
        return net.op("SUB", net.op("MUL", x, 3.0), 3000.0)

    assert not problem(shifted, [1000.0, 1000.125], [0.0002, 0.375])
    assert problem(shifted, [1000.0, 1000.125], [3, 0.375])


def test_integers_are_exact():
    assert not problem(negated, [2**60, 1], [-(2**60), -1], I64)
    assert problem(negated, [2**60, 1], [1 - 2**60, -1], I64)
