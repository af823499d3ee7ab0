import numpy as np
import pytest

from neurun import Session
from neurun.errors import ModelError
from neurun.frontend.circle import read_model, write_model
from neurun.ir.tensor import F32, I8, I32, I64
from neurun.ops.movement import stablehlo_indexing as ops
from neurun.ops.table import OPERATORS
from tests.support.agreement import agreed, refused
from tests.support.litert import run_litert
from tests.support.models import Builder, assert_same, random_inputs, run_reference, single_op_model, tensor
from tests.support.opencl import opencl_backend


@pytest.mark.parametrize("dtype", [F32, I8])
def test_dilate(dtype):
    agreed(ops.Dilate(), tensor((3, 1, 4), dtype), [2, 3, 1], tensor((), dtype))


@pytest.mark.parametrize("seed", range(20))
def test_pad_with_gaps_and_crops(seed):
    low, high, gaps = np.random.default_rng(seed).integers([[-2], [-2], [0]], 3, (3, 2)).tolist()
    op = ops.StablehloPad(edge_padding_low=low, edge_padding_high=high, interior_padding=gaps)
    agreed(op, tensor((5, 6)), tensor(()))


@pytest.mark.parametrize(
    ("indices", "vector", "window", "omitted", "moved", "sizes"),
    [
        ((2, 3, 2), 2, (2, 3), (0,), (1, 0), (1, 2, 2)),
        ((6,), 1, (1, 2), (0,), (0,), (1, 4, 5)),
        ((1, 3), 0, (0, 2), (1,), (1,), (3, 1, 4)),
    ],
)
def test_gather(indices, vector, window, omitted, moved, sizes):
    axes = {"offset_dims": window, "collapsed_slice_dims": omitted, "start_index_map": moved}
    op = ops.StablehloGather(index_vector_dim=vector, slice_sizes=sizes, **axes)
    agreed(op, tensor((3, 4, 5)), tensor(indices, I64))


def scatter(body_operator):
    axes = {
        "update_window_dims": (2, 3),
        "inserted_window_dims": (0,),
        "scatter_dims_to_operand_dims": (1, 0),
    }
    op = ops.StablehloScatter(index_vector_dim=2, update_computation_subgraph_index=1, **axes)
    indices = np.int32([[[0, 2], [1, 0], [2, 1]], [[0, 1], [1, 0], [0, 9]]])
    model, body = single_op_model(op, tensor((3, 4, 2)), indices, tensor((2, 3, 2, 2))), Builder()
    old, new = body.input(()), body.input(())
    model.graphs.append(body.graph(body.add(OPERATORS[body_operator](), old, new) if body_operator else new))
    return write_model(model, b"TFL3")


@pytest.mark.parametrize("body", [None, "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM"])
def test_scatter_combines_what_collides_and_drops_what_is_outside(body):
    data = scatter(body)
    model = read_model(data)
    inputs = random_inputs(model, np.random.default_rng(0))
    assert_same(run_reference(model, inputs), run_litert(data, inputs, "builtin"))


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
@pytest.mark.parametrize("places", [[2], [4, 0, 4], [1, 5, -1, 0]])
@pytest.mark.parametrize("axis", range(3))
def test_scatter_of_whole_slices_is_compiled(axis, places, backend):
    if backend == "opencl":
        opencl_backend()
    others = tuple(each for each in range(3) if each != axis)
    axes = {"inserted_window_dims": (axis,), "scatter_dims_to_operand_dims": (axis,), "index_vector_dim": 1}
    op = ops.StablehloScatter(update_window_dims=others, update_computation_subgraph_index=1, **axes)
    updates = tensor(len(places) if each == axis else 5 for each in range(3))
    model, body = single_op_model(op, tensor((5, 5, 5)), tensor((len(places), 1), I32), updates), Builder()
    body.input(())
    model.graphs.append(body.graph(body.input(())))
    inputs = random_inputs(model, np.random.default_rng(0))
    inputs[1][:, 0] = places
    session = Session(write_model(model), backend=backend, strict=True)
    assert_same(session.run(inputs), run_litert(model, inputs, "builtin"))


def test_refusals():
    with pytest.raises(ModelError, match=r"operator 0 .*its body must be"):
        read_model(scatter("SUB"))
    refused("lists of axes", ops.StablehloGather(slice_sizes=(1,)), tensor((3,)), tensor((2, 1), I32))
    refused("a padding for each axis", ops.StablehloPad(), tensor((3,)), 0.0)
