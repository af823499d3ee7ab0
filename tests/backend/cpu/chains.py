"""Chains of convolutions that are large enough for the fast algorithms."""

import numpy as np

from neurun.formulas.fixed_point import Multiplier, requantize
from neurun.ir.expr import load, maximum
from neurun.ir.tensor import F32, I8, Tensor
from tests.support.models import random_array
from tests.support.primitives import convolution, pick


def random_chain(rng, dtype=F32):
    source = Tensor(
        (pick(rng, [1, 1, 2]), *rng.integers(33, 70, 2).tolist(), pick(rng, [3, 16, 24, 40])), dtype
    )
    chain = []
    for _ in range(rng.integers(2, 5)):
        groups, stride = bool(chain) and rng.random() < 0.4, pick(rng, [1, 1, 1, 2])
        taps = pick(rng, [(3, 3), (5, 5)] if groups else [(1, 1), (1, 1), (3, 3), (3, 3), (1, 7), (5, 5)])
        channels = source.shape[-1] if groups else pick(rng, [source.shape[-1], 24, 64, 100])
        shape = (*taps, channels) if groups else (*taps, source.shape[-1], channels)
        weights, size = random_array(rng, shape, dtype), np.prod(shape[:-1]) ** -0.5

        def finish(total, source=source, residual=stride == 1 and channels == source.shape[-1], size=size):
            if dtype == I8:
                return requantize(total, Multiplier.of(size / 100), -3, (-128, 127), I8)
            return total + load(source) if residual else maximum(total, 0)

        weights = weights if dtype == I8 else weights * np.float32(size)
        chain.append(
            convolution(
                source, weights, stride, groups, finish, pick(rng, [1, 1, 1, 2]) if stride == 1 else 1
            )
        )
        source = chain[-1].stores[0].view.tensor
    return chain
