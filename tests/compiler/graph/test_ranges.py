"""Valid values for random inputs."""

import numpy as np
import pytest

from neurun import RunError, Session
from neurun.ir.graph import Model
from neurun.ir.tensor import I32, I64
from tests.support.models import constant, tensor
from tests.support.networks import Net, loop, normal

TABLE = normal(7, 2)


def ranges(net, *outputs):
    """Also proves that both ends of each range run."""
    session = Session(net if isinstance(net, Model) else net.model(*outputs))
    found = session.input_ranges()
    for end in (0, 1):
        pairs = zip(session.inputs, found, strict=True)
        session.run([np.full(info.shape, limits[end] if limits else 1, info.dtype) for info, limits in pairs])
    return [limits and tuple(np.asarray(end).tolist() for end in limits) for limits in found]


def test_an_index_is_followed_through_casts_reshapes_and_offsets():
    net = Net()
    index = net("RESHAPE", net("CAST", net.input((2, 2), I64), output=I32), [4])
    index = net("ADD", net("SLICE", index, [1], [2]), np.int32(2))
    assert ranges(net, net("GATHER", TABLE, index), net.input((1,), I32)) == [(-2, 4), None]


def test_the_smallest_table_decides():
    net = Net()
    index = net.input((3,), I32)
    assert ranges(net, net("GATHER", TABLE, index), net("GATHER", TABLE[:3], index)) == [(0, 2)]


def test_sizes_axes_and_divisors():
    net = Net()
    x, rows = net.input((2, 6)), net.input((), I32)
    reshaped = net("RESHAPE", x, net("PACK", rows, np.int32(4), values_count=2), output=tensor((3, 4)))
    summed = net("SUM", x, net.input((1,), I32), output=tensor((2,)))
    divided = net("FLOOR_DIV", [8], net.input((1,), I32))
    counted = net("RANGE", np.int32(0), net.input((), I32), np.int32(1), output=tensor((5,), I32))
    _, size, axis, divisor, limit = ranges(net, reshaped, summed, divided, counted)
    assert (size, limit) == ((3, 3), (5, 5))
    assert -2 <= np.min(axis) <= np.max(axis) <= 1
    assert divisor[0] > 0


def test_an_index_is_followed_into_a_loop():
    net = Net()
    start = [net.input((), I32), constant(TABLE[0])]
    (_, row), graphs = loop(
        net, start, net.input((), I32), lambda step, _, at, __: [at, step("GATHER", TABLE, at)]
    )
    assert ranges(Model([net.graph(row), *graphs]))[0] == (0, 6)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_index_out_of_range_names_the_operator(backend):
    net = Net()
    session = Session(net.model(net("GATHER", TABLE, net("NEG", net.input((1,), I32)))), backend=backend)
    for _ in range(2):
        assert session.run([np.int32([-6])])[0].tolist() == TABLE[6:].tolist()
        with pytest.raises(RunError, match=r"operator 1 \(GATHER\)"):
            session.run([np.int32([-7])])


def test_an_empty_part_of_a_shape_asks_nothing_of_what_it_is_computed_from():
    net = Net()
    empty = net("SLICE", net.input((2,), I32), [0], net.input((1,), I32), output=tensor((0,), I32))
    shape = net("CONCATENATION", net.input((2,), I32), empty, output=tensor((2,), I32))
    model = net.model(net("RESHAPE", net.input((6,)), shape, output=tensor((2, 3))))
    assert np.array_equal(Session(model).input_ranges()[2], [[2, 3], [2, 3]])
