import math

import numpy as np
import pytest

from neurun.ir.error_function import erf, erfc

EDGES = [0.0, -0.0, 1e-300, 2**-11, 26.5, 28.0, 1e300, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize(("ours", "exact"), [(erf, math.erf), (erfc, math.erfc)])
def test_it_agrees_with_the_math_module_also_in_the_tail(ours, exact):
    rng = np.random.default_rng(0)
    for values, tolerance in ((rng.uniform(-4, 4, 5000), 2e-14), (rng.uniform(4, 26, 5000), 2e-11)):
        np.testing.assert_allclose(ours(values), list(map(exact, values)), rtol=tolerance)
    found, expected = ours(np.array(EDGES)), list(map(exact, EDGES))
    np.testing.assert_allclose(found, expected, rtol=1e-13)
    assert np.signbit(found[:2]).tolist() == np.signbit(expected[:2]).tolist()
