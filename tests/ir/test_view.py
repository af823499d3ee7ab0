import numpy as np
import pytest

from neurun.ir.tensor import F32, Tensor
from neurun.ir.view import View, join_axes, regrouped

DATA = np.arange(24, dtype=F32).reshape(2, 3, 4)
WHOLE = View.of(Tensor.constant(DATA))


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (WHOLE.transpose([2, 0, 1]), DATA.transpose(2, 0, 1)),
        (WHOLE.along(2, slice(1, None, 2)), DATA[..., 1::2]),
        (WHOLE.along(1, slice(None, None, -1)), DATA[:, ::-1]),
        (WHOLE.at(1, 2).insert_axis(0, 5), np.broadcast_to(DATA[:, 2], (5, 2, 4))),
        (WHOLE.split(-1, (2, 2)), DATA.reshape(2, 3, 2, 2)),
    ],
)
def test_views_address_what_numpy_does(view, expected):
    np.testing.assert_array_equal(view.array(), expected, strict=True)
    assert view.span == (expected.min(), expected.max() + 1)
    assert view.distinct == len(np.unique(expected))


def test_memory_order_puts_repeating_axes_outermost():
    assert WHOLE.transpose([2, 0, 1]).insert_axis(3, 5).memory_order() == [3, 1, 2, 0]


def test_axes_join_only_where_every_view_allows():
    wider = View.of(Tensor((2, 3, 8), F32)).along(2, slice(4))
    assert join_axes([WHOLE], range(3)) == [[0, 1, 2]]
    assert join_axes([WHOLE, wider], range(3)) == [[0, 1], [2]]
    assert regrouped(wider, [[0, 1], [], [2]]).axes == [(6, 8), (1, 0), (4, 1)]
