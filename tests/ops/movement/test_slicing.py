import numpy as np
import pytest

from neurun.errors import RangeFault
from neurun.ir.tensor import BOOL, F32, I8, I32, I64, STRING
from neurun.ops.base.operator import OperandError
from neurun.ops.movement import slicing as ops
from tests.support.agreement import agreed, refused
from tests.support.models import run_lowered, single_op_model, tensor


@pytest.mark.parametrize("dtype", [F32, I8, I64, BOOL, STRING])
def test_slice(dtype):
    agreed(ops.Slice(), tensor((4, 5, 6), dtype), [1, 0, 2], [2, -1, -1], lowers=dtype != STRING)


@pytest.mark.parametrize("index", [I32, I64])
def test_slice_with_moving_starts_is_one_kernel(index):
    agreed(ops.Slice(), tensor((4, 1, 6)), tensor((3,), index), np.array([2, 1, 3], index))


def test_slice_outside_its_operand():
    refused("outside", ops.Slice(), tensor((4,)), [3], [2])
    inputs = [np.zeros(4, F32), np.int32([3])]
    refused("outside", ops.Slice(), tensor((4,)), tensor((1,), I32), [2], inputs=inputs)
    with pytest.raises(RangeFault):
        run_lowered(single_op_model(ops.Slice(), tensor((4,)), tensor((1,), I32), [2]), inputs)


def test_strided_slice_with_random_masks():
    rng, compared = np.random.default_rng(1), 0
    for _ in range(150):
        shape = tuple(rng.integers(2, 6, rng.integers(1, 4)).tolist())
        count = len(shape)
        roles = rng.choice(["range", "shrink", "new", "ellipsis"], count, p=[0.6, 0.15, 0.15, 0.1])
        shrink, new, ellipsis = (
            int((roles == role) @ 2 ** np.arange(count)) for role in ("shrink", "new", "ellipsis")
        )
        begin, end = np.int32(rng.integers(-7, 7, (2, count)))
        strides = np.int32(np.where(roles == "range", rng.choice([-2, -1, 1, 1, 3], count), 1))
        op = ops.StridedSlice(
            begin_mask=int(rng.integers(2**count)),
            end_mask=int(rng.integers(2**count)),
            ellipsis_mask=ellipsis,
            new_axis_mask=new,
            shrink_axis_mask=shrink,
        )
        try:
            (output,) = single_op_model(op, tensor(shape), begin, end, strides).graphs[0].outputs
        except OperandError:
            continue
        agreed(op, tensor(shape), begin, end, strides, lowers=output.size > 0)
        compared += 1
    assert compared > 100


def test_strided_slice_with_offsets_or_fewer_entries_than_axes():
    agreed(ops.StridedSlice(offset=True), tensor((8, 5)), [2, 1], [4, 3], [2, 1])
    agreed(ops.StridedSlice(shrink_axis_mask=1), tensor((3, 4, 2), STRING), [-1], [0], [1], lowers=False)
    refused("stride is 0", ops.StridedSlice(), tensor((3,)), [0], [3], [0])
    refused("outside", ops.StridedSlice(shrink_axis_mask=1), tensor((3,)), [3], [4], [1])


@pytest.mark.parametrize("update", [(2, 1, 5), (1, 2, 3), (2, 4, 5), (1, 1, 1)])
@pytest.mark.parametrize("starts", [[0, 1, 1], [-3, 9, 2]])
def test_dynamic_update_slice_clamps_its_starts(update, starts):
    inputs = [np.zeros((2, 4, 5), F32), np.arange(1, 1 + np.prod(update), dtype=F32).reshape(update)]
    op = ops.DynamicUpdateSlice()
    agreed(op, tensor((2, 4, 5)), tensor(update), starts, inputs=inputs)
    agreed(op, tensor((2, 4, 5)), tensor(update), tensor((3,), I64), inputs=[*inputs, np.int64(starts)])


@pytest.mark.parametrize(("batch", "sequence"), [(0, 1), (2, 0), (1, 2)])
def test_reverse_sequence(batch, sequence):
    shape = (4, 5, 3)
    agreed(
        ops.ReverseSequence(batch_dim=batch, seq_dim=sequence), tensor(shape), tensor((shape[batch],), I64)
    )


def test_random_operands_are_valid():
    indices = [tensor((2,), I32) for _ in range(5)]
    assert agreed(ops.Slice(), tensor((4, 5)), *indices[:2], output=tensor((2, 3)), lowers=False)[0].size == 6
    (output,) = agreed(ops.StridedSlice(), tensor((4, 5)), *indices[2:], output=tensor((2, 3)), lowers=False)
    assert output.size == 6
