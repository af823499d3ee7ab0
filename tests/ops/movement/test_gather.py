import numpy as np
import pytest

from neurun.errors import RangeFault
from neurun.ir.tensor import BOOL, F16, F32, I8, I16, I32, I64, STRING, U8, Quantization, Tensor
from neurun.ops.movement import gather as ops
from tests.support.agreement import agreed, refused
from tests.support.models import constant, random_array, run_lowered, single_op_model, tensor

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("index", [I16, I32, I64])
@pytest.mark.parametrize(
    ("axis", "shared", "indices"),
    [
        (0, 0, ()),
        (1, 0, (2, 5)),
        (-1, 0, (7,)),
        (1, 1, (3, 2)),
        (3, 1, (3, 2, 2)),
        (2, -1, (3, 4, 6)),
        (3, 2, (3, 4)),
    ],
)
def test_gather(axis, shared, indices, index):
    agreed(ops.Gather(axis=axis, batch_dims=shared), tensor((3, 4, 5, 2)), tensor(indices, index))


@pytest.mark.parametrize("dtype", [F16, I8, I64, BOOL, STRING])
def test_gather_types_at_constant_indices(dtype):
    for indices in ([3, 0, 3], 2):
        agreed(ops.Gather(), tensor((5,), dtype), indices, lowers=dtype != STRING)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("index", [-1, 4, 2**32])
def test_an_index_outside_the_table_is_an_error(rows, index):
    inputs = [np.zeros((rows, 2), F32), np.int64([index])]
    for op in (ops.Gather(), ops.GatherNd()):
        refused(f"index {index} is outside", op, tensor((rows, 2)), tensor((1,), I64), inputs=inputs)
        with pytest.raises(RangeFault):
            run_lowered(single_op_model(op, tensor((rows, 2)), tensor((1,), I64)), inputs)


@pytest.mark.parametrize("indices", [(1,), (3,), (4, 2), (2, 3, 1)])
def test_gather_nd(indices):
    agreed(ops.GatherNd(), tensor((3, 4, 5)), tensor(indices, I32))


@pytest.mark.parametrize("scale", [0.3, np.linspace(0.1, 2, 6)])
@pytest.mark.parametrize(("dtype", "storage"), [(I8, ""), (U8, ""), (I8, "int4")])
def test_embedding_lookup_dequantises(scale, dtype, storage):
    table = constant(random_array(RNG, (6, 2, 4), dtype) >> (4 if storage else 0), scale=scale)
    table.storage = storage
    agreed(ops.EmbeddingLookup(), tensor((9,), I32), table, output=F32)


def test_embedding_lookup_copies():
    agreed(ops.EmbeddingLookup(), tensor((9,), I32), tensor((6, 3)))
    agreed(ops.EmbeddingLookup(), tensor((9,), I32), tensor((6, 3), I8, 0.5))


def blocked_table(storage):
    values, scales = random_array(RNG, (5, 64), I8) >> 4, RNG.uniform(0.1, 1, (5, 2)).astype(F16)
    table = Tensor((5, 64), I8, "table", Quantization.of(scales, block=32), values, storage=storage)
    return table, values * scales.astype(F32).repeat(32, 1)


def test_embedding_lookup_in_blocks():
    agreed(ops.EmbeddingLookup(), tensor((3,), I32), blocked_table("int4")[0], output=F32)


@pytest.mark.parametrize("axis", [0, 1])
def test_gather_from_a_ggml_table(axis):
    (table, real), indices = blocked_table("ggml_q4_0"), np.int32([[4, 0], [1, 1]])
    keywords = {"inputs": [indices], "expected": [real.take(indices, axis)], "lowers": axis == 0}
    agreed(ops.Gather(axis=axis), table, tensor((2, 2), I32), output=F32, **keywords)


@pytest.mark.parametrize(
    "rows", [np.float32([[1, 2], [3, 4], [5, 6]]), np.array([b"a", b"bc", b"d"], STRING)]
)
def test_hashtable_lookup(rows):
    operands = tensor((4,), I32), [-11, 0, 1234], rows
    agreed(
        ops.HashtableLookup(),
        *operands,
        outputs=[None, U8],
        inputs=[np.int32([1234, -292, -11, 0])],
        lowers=False,
    )


@pytest.mark.parametrize("combiner", list(ops.Combiner))
def test_embedding_lookup_sparse(combiner):
    operands = tensor((3,), I32), [[0, 0], [2, 0], [2, 1]], [3, 2], [1.0, 2.0, 4.0], tensor((4, 3, 2))
    agreed(ops.EmbeddingLookupSparse(combiner=combiner), *operands, lowers=False, tolerance=1e-6)


def test_refusals():
    refused("integers", ops.Gather(), tensor((3,)), tensor((2,)))
    refused("do not share", ops.Gather(axis=1, batch_dims=1), tensor((3, 2)), tensor((2, 1), I32))
    refused("cannot index", ops.GatherNd(), tensor((3,)), tensor((2,), I32))
