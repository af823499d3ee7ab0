"""Random graphs that move and combine elements. The compiler folds most of these moves into views."""

import numpy as np
import pytest

from neurun import Session, canonical_backend
from neurun.ir.tensor import F32, I8, I32
from neurun.ops.movement.padding import MirrorMode
from neurun.ops.table import OPERATORS
from tests.support.agreement import BACKEND
from tests.support.litert import run_litert
from tests.support.models import Builder, assert_same, random_array, random_inputs

SIZES = (1, 2, 3, 5, 8, 15, 16, 17, 33)
MOST_ELEMENTS = 20_000


class Chain(Builder):
    """Each `step_` method applies one kind of operator to `x`, with random valid operands."""

    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def op(self, name, *operands, outputs=None, **options):
        return self.add(OPERATORS[name](**options), *operands, outputs=outputs)

    def axis(self, x):
        return int(self.rng.integers(x.rank))

    def step_transpose(self, x):
        return self.op("TRANSPOSE", x, np.int32(self.rng.permutation(x.rank)))

    def step_reshape(self, x):
        shape, rest = [], x.size
        for _ in range(self.rng.integers(4)):
            shape.append(int(self.rng.choice([size for size in range(1, 34) if rest % size == 0])))
            rest //= shape[-1]
        return self.op("RESHAPE", x, np.int32(self.rng.permutation([*shape, rest])))

    def step_strided_slice(self, x):
        begin = np.int32(self.rng.integers(x.shape) // 2)
        strides = np.int32(self.rng.choice([1, 1, 1, 2, -1], x.rank))
        begin = np.where(strides < 0, -1 - begin, begin)
        return self.op("STRIDED_SLICE", x, begin, begin, strides, end_mask=2**x.rank - 1)

    def step_pad(self, x):
        return self.op("PAD", x, self.rng.integers(0, 3, (x.rank, 2), I32))

    def step_mirror_pad(self, x):
        margins = self.rng.integers(0, np.minimum(x.shape, 3)[:, None], (x.rank, 2), I32)
        return self.op("MIRROR_PAD", x, margins, mode=MirrorMode(self.rng.integers(2)))

    def step_concatenation(self, x):
        return self.op("CONCATENATION", x, self.step_elementwise(x), x, axis=self.axis(x))

    def step_split(self, x):
        axis = self.axis(x)
        if x.shape[axis] == 1:
            return x
        lengths = [int(self.rng.integers(1, x.shape[axis])), -1]
        return self.op("SPLIT_V", x, lengths, axis, outputs=2, num_splits=2)[self.rng.integers(2)]

    def step_pack(self, x):
        return (
            x if x.rank > 3 else self.op("PACK", self.step_reverse(x), x, values_count=2, axis=self.axis(x))
        )

    def step_reverse(self, x):
        return self.op("REVERSE_V2", x, [self.axis(x)])

    def step_tile(self, x):
        return self.op("TILE", x, self.rng.integers(1, 3, x.rank, I32))

    def step_gather(self, x):
        axis, count = self.axis(x), self.rng.choice(SIZES)
        fixed = self.rng.integers(0, x.shape[axis], count, I32)
        return self.op(
            "GATHER", x, fixed if self.rng.integers(2) else self.input((int(count),), I32), axis=axis
        )

    def step_update(self, x):
        update = self.input(self.rng.integers(1, np.add(x.shape, 1)).tolist(), x.dtype)
        return self.op("DYNAMIC_UPDATE_SLICE", x, update, self.input((x.rank,), I32))

    def step_elementwise(self, x):
        """With an earlier value of the same shape, or a constant that broadcasts."""
        earlier = [node.output for node in self.nodes if node.output.shape == x.shape]
        constant = random_array(self.rng, np.where(self.rng.integers(2, size=x.rank), x.shape, 1), x.dtype)
        other = earlier[0] if earlier and self.rng.integers(2) else constant
        return self.op("MAXIMUM" if x.dtype == I8 else "SUB", x, other)

    def step_reduce(self, x):
        return (
            self.op("SUB", x, self.op("REDUCE_MAX", x, [self.axis(x)], keep_dims=True))
            if x.dtype != I8
            else x
        )


STEPS = [step for name, step in vars(Chain).items() if name.startswith("step_")]


def random_model(rng):
    chain = Chain(rng)
    x = chain.input(rng.choice(SIZES, rng.integers(1, 4)).tolist(), (F32, I8, I32)[rng.integers(3)])
    x, outputs = Chain.step_transpose(chain, x), []
    for _ in range(rng.integers(2, 9)):
        x = (
            STEPS[rng.integers(len(STEPS))](chain, x)
            if x.size < MOST_ELEMENTS
            else chain.step_strided_slice(x)
        )
        outputs += [x] * (rng.random() < 0.15)
    return chain.model(*dict.fromkeys([*outputs, x]))


@pytest.mark.parametrize("seed", range(80))
def test_a_random_chain_equals_litert(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng)
    inputs = random_inputs(model, rng)
    expected = run_litert(model, inputs)
    for backend in ("reference", BACKEND):
        with Session(model, backend=backend, strict=True) as session:
            assert_same(session.run(inputs), expected)
            assert {each.backend for each in session.placement if each.ran} == {canonical_backend(backend)}
