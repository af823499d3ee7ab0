import numpy as np
import pytest

from neurun.errors import LimitError
from neurun.ir.tensor import I32, STRING, U8
from neurun.ops.features import text as ops
from tests.support.agreement import agreed
from tests.support.models import single_op_model, tensor

SEEDS = np.random.default_rng(0).random((4, 8), np.float32)


@pytest.mark.parametrize("every", [False, True])
@pytest.mark.parametrize(("size", "skip"), [(1, 0), (2, 0), (3, 2), (9, 1)])
def test_skip_gram(size, skip, every):
    op = ops.SkipGram(ngram_size=size, max_skip_size=skip, include_all_ngrams=every)
    sentence = np.array([b"The quick\tbrown  fox jumps\nover dogs"], STRING)
    agreed(op, tensor((1,), STRING), inputs=[sentence], lowers=False)


def test_too_many_skip_grams_are_refused():
    with pytest.raises(LimitError, match="n-grams"):
        single_op_model(ops.SkipGram(ngram_size=20, max_skip_size=200), np.array([b"a " * 200], STRING))


@pytest.mark.parametrize("row_bytes", [1, 4, 12, 13, 28, 29, 60, 61, 124, 125, 300])
def test_dense_projection_for_each_branch_of_the_hash(row_bytes):
    op = ops.LshProjection(type=ops.ProjectionType.DENSE)
    agreed(op, SEEDS, tensor((3, row_bytes), U8), output=I32, lowers=False)


def test_sparse_projection_with_weights():
    op = ops.LshProjection(type=ops.ProjectionType.SPARSE)
    agreed(op, SEEDS, tensor((5, 2), I32), tensor((5,)), output=I32, lowers=False)
