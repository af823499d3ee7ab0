import math

import numpy as np
import pytest

from nnpackage_run.tensors.random_stream import BLOCK, RandomStream

f32 = np.float32


class Upstream:
    """The stream as libstdc++ makes it, one draw at a time."""

    def __init__(self):
        self.state, self.saved = 1, []

    def draw(self):
        self.state = self.state * 48271 % 2147483647
        return self.state - 1

    def normal(self):
        while not self.saved:
            x, y = (2 * min(f32(self.draw()) / f32(2**31), np.nextafter(f32(1), f32(0))) - 1 for _ in "xy")
            if 0 < (r := x * x + y * y) <= 1:
                m = np.sqrt(-2 * f32(math.log(r)) / r)
                self.saved = [x * m * 2, y * m * 2]
        return self.saved.pop()

    def integer(self):
        while (value := self.draw() // 21474836) > 99:
            pass
        return value


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (
            "float32",
            [1.78266037, 0.461369038, -4.97308874, 0.730218887, 1.78068221, -1.73374617, 0.251544118],
        ),
        ("uint8", [172, 139, 0, 146, 172, 83, 133, 83]),
        ("int8", [44, 11, -128, 18, 44, -45, 5, -45]),
        ("int32", [0, 8, 60, 89, 96, 18, 51, 39]),
        ("int64", [0, 8, 60, 89, 96, 18, 51, 39]),
        ("bool", [0, 0, 1, 1, 1, 0, 1, 0]),
    ],
)
def test_first_values(dtype, expected):
    values = RandomStream().tensor((len(expected),), np.dtype(dtype))

    np.testing.assert_array_equal(values, np.array(expected, dtype), strict=True)


def test_one_stream_runs_through_all_inputs_and_across_blocks():
    ours, theirs = RandomStream(), Upstream()
    for count, dtype in [
        (3, f32),
        (5, np.int32),
        (0, f32),
        (1, f32),
        (BLOCK + 7, f32),
        (9, np.int32),
        (2, f32),
    ]:
        expected = [theirs.normal() if dtype is f32 else theirs.integer() for _ in range(count)]

        np.testing.assert_array_equal(ours.tensor((count,), np.dtype(dtype)), np.array(expected, dtype))


def test_int16_uses_its_range():
    assert RandomStream().tensor((1000,), np.dtype("int16")).std() == pytest.approx(13107, rel=0.1)


def test_each_seed_has_its_own_stream():
    assert len({RandomStream(seed).normal(4).tobytes() for seed in (0, 1, 2, -5, 2**40)}) == 5


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64", "uint16", "uint64", "object"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_any_type_and_shape(dtype, shape):
    values = RandomStream().tensor(shape, np.dtype(dtype))

    assert (values.shape, values.dtype) == (shape, np.dtype(dtype))
