"""Runs primitives in NumPy: their meaning, against which lowerings, passes and backends are checked."""

import numpy as np

from neurun.ir.evaluate import evaluate
from neurun.ir.interpreter import accumulate, terms_of
from neurun.ir.primitives import Sliding


def interpret(primitives, values):
    """Adds every tensor that the primitives write to `values`, a dict of arrays by tensor."""
    for primitive in primitives:
        accumulated = accumulate_widely(primitive, values) if isinstance(primitive, Sliding) else None
        axes = getattr(primitive, "axes", ())
        results = [evaluate(value, values, axes, accumulated).copy() for _, value in primitive.stores]
        for (view, _), result in zip(primitive.stores, results, strict=True):
            if view.tensor not in values:
                values[view.tensor] = np.full(view.tensor.shape, 77, view.dtype)
            view.array(values[view.tensor])[...] = result
    return values


def accumulate_widely(primitive, values):
    return accumulate(primitive, *terms_of(primitive, values, np.dtype(np.float64)))
