import math
from fractions import Fraction

import numpy as np
import pytest

from neurun.errors import RangeFault
from neurun.formulas.fixed_point import Multiplier, requantize, requantize_once
from neurun.formulas.floating import gelu, logistic
from neurun.ir.composites import COMPOSITES, expand
from neurun.ir.evaluate import evaluate
from neurun.ir.expr import checked, constant, load, maximum, rewrite, varying_along, walk
from neurun.ir.operations import Op
from neurun.ir.tensor import F32, I8, I32, Tensor
from neurun.ir.view import View


def test_integers_wrap_and_divide_as_in_c():
    quotients = constant(np.int32([7, -7, 7, -(2**31)])) / constant(np.int32([2, 2, 0, -1]))
    assert evaluate(quotients).tolist() == [3, -3, 0, -(2**31)]
    assert evaluate(constant(np.int8([127, -128])) + 1).tolist() == [-128, -127]


def test_a_maximum_with_nan_is_its_first_operand():
    values = constant(np.float32([np.nan, 2]))
    np.testing.assert_array_equal(evaluate(maximum(values, 1)), [np.nan, 2])
    np.testing.assert_array_equal(evaluate(maximum(1, values)), [1, 2])


@pytest.mark.parametrize("index", [-1, 3])
def test_a_checked_index_must_be_in_range(index):
    assert evaluate(checked(constant(np.int32([0, 2])), 3, 7)).tolist() == [0, 2]
    with pytest.raises(RangeFault):
        evaluate(checked(constant(np.int32([0, index])), 3, 7))


def test_rewriting_keeps_shared_nodes_shared():
    x, y = load(Tensor((4,), F32)), load(Tensor((4,), F32))
    square = x * x
    first, second = rewrite([square + 1, -square], lambda expr: y if expr is x else expr)
    assert first.args[0] is second.args[0]
    assert first.args[0].args == (y, y)


def test_a_reduction_and_what_is_broadcast_do_not_vary_along_the_row():
    element = load(Tensor((3, 4), F32))
    per_row = load(View.of(Tensor((3, 1), F32)).broadcast_to((3, 4)))
    result = element - element.reduce("add") * per_row
    assert varying_along(walk([result]), [1]) == {element, result}


def test_composites_stay_whole_until_they_are_expanded():
    x, sums = load(Tensor((4,), F32)), load(Tensor((4,), I32))
    wholes = [
        logistic(x),
        gelu(x),
        requantize(sums, Multiplier.of(0.01), 3, (-128, 127), I8),
        requantize_once(sums, 0.01, 3, (-128, 127), I8),
    ]
    assert {each.op for each in wholes} == COMPOSITES
    assert not COMPOSITES & {each.op for each in walk(map(expand, wholes))}
    assert Op.ERF in {each.op for each in walk([expand(wholes[1])])}


def test_activations_mean_their_definitions():
    x = np.linspace(-6, 6, 49)
    np.testing.assert_allclose(evaluate(logistic(constant(x))), (1 + np.tanh(x / 2)) / 2, atol=1e-15)
    expected = [each * math.erfc(-each / 2**0.5) / 2 for each in x]
    np.testing.assert_allclose(evaluate(gelu(constant(x))), expected, atol=1e-14)


def away_from_zero(value):
    return int(math.copysign(math.floor(abs(value) + Fraction(1, 2)), value))


@pytest.mark.parametrize("low", [-128, 5])
@pytest.mark.parametrize("factor", [0.25, 0.0371])
def test_requantising_rounds_once_or_twice(factor, low):
    sums, multiplier = np.arange(-4000, 4000, dtype=I32), Multiplier.of(factor)
    mantissa = Fraction(int(multiplier.mantissa), 2**31)
    halves_up = [math.floor(each * mantissa + Fraction(1, 2)) for each in sums.tolist()]
    twice = [away_from_zero(Fraction(each, 2 ** -int(multiplier.exponent))) for each in halves_up]
    once = [away_from_zero(Fraction(each * factor)) for each in sums.tolist()]
    for formula, scale, expected in ((requantize, multiplier, twice), (requantize_once, factor, once)):
        actual = evaluate(formula(constant(sums), scale, 5, (low, 127), I8))
        np.testing.assert_array_equal(actual, np.clip(np.add(expected, 5), low, 127))
