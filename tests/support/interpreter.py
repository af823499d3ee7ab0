"""The interpreter of primitives, with a mark on every element that they fail to write."""

import numpy as np

from neurun.ir import interpreter


def interpret(primitives, values):
    primitives = list(primitives)
    for tensor in {view.tensor for each in primitives for view in each.writes()} - values.keys():
        values[tensor] = np.full(tensor.shape, 77, tensor.dtype)
    return interpreter.interpret(primitives, values)
