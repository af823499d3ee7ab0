"""Small whole models for the runtime's tests: convolutional, looping and stateful."""

from dataclasses import replace

import numpy as np

from neurun.ir.graph import Model
from neurun.ir.tensor import BOOL, F32, I32
from neurun.ops.base.common import Padding
from neurun.ops.table import OPERATORS
from tests.support.models import Builder, tensor

SAME = {"padding": Padding.SAME, "stride_w": 1, "stride_h": 1}


class Net(Builder):
    """A builder that takes operators by name, with their options as keywords."""

    def __call__(self, name, *operands, output=None, outputs=None, infer=True, **options):
        return self.add(OPERATORS[name](**options), *operands, output=output, outputs=outputs, infer=infer)

    def like(self, *tensors):
        """Declares inputs with the types and shapes of these tensors."""
        self.inputs += [replace(each, data=None) for each in tensors]
        return self.inputs[-len(tensors) :]

    def call(self, name, *operands, like, **options):
        """Adds a control-flow operator whose outputs are like these tensors."""
        outputs = [replace(each, data=None, name="") for each in like]
        return self(name, *operands, outputs=outputs, infer=False, **options)

    def variable(self, name):
        return self("VAR_HANDLE", output=tensor((), I32, storage="resource"), infer=False, shared_name=name)

    def read(self, handle, shape, dtype=F32):
        return self("READ_VARIABLE", handle, output=tensor(shape, dtype), infer=False)

    def assign(self, handle, value):
        self("ASSIGN_VARIABLE", handle, value, outputs=0, infer=False)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(F32)


def chain(length, shape=(4,)):
    """Adds 1, `length` times."""
    net = Net()
    value = net.input(shape, name="x")
    for _ in range(length):
        value = net("ADD", value, np.float32(1))
    return net.model(value)


def eight_operators():
    """Upstream's switchable operators, with two branches that an ADD joins."""
    net, pool = Net(), {**SAME, "filter_width": 2, "filter_height": 2}
    image = net.input((1, 6, 6, 3), name="image")
    stem = net("CONV_2D", image, normal(8, 3, 3, 3), normal(8), **SAME)
    left = net("DEPTHWISE_CONV_2D", stem, normal(1, 3, 3, 8), normal(8), depth_multiplier=1, **SAME)
    left = net("MAX_POOL_2D", left, **pool)
    right = net("TRANSPOSE_CONV", [1, 6, 6, 8], normal(8, 3, 3, 8) / 8, stem, **SAME)
    right = net("AVERAGE_POOL_2D", right, **pool)
    joined = net("ADD", left, net("INSTANCE_NORM", right, normal(8), normal(8, seed=1)))
    return net.model(net("MEAN", joined, [1, 2]), joined)


def loop(net, start, limit, body):
    """Ends `net` with `while counter < limit: values = body(inner, counter, *values)`.

    Gives the final values, and the two subgraphs, which must be numbers 1 and 2 of the model.
    """
    operands = [tensor((), I32, data=np.array(0, I32)), limit, *start]
    results = net.call("WHILE", *operands, like=operands, cond_subgraph_index=1, body_subgraph_index=2)
    test, step = Net(), Net()
    counter, bound, *_ = test.like(*operands)
    condition = test.graph(test("LESS", counter, bound, output=BOOL))
    counter, bound, *values = step.like(*operands)
    following = step("ADD", counter, np.int32(1))
    return results[2:], [condition, step.graph(following, bound, *body(step, counter, *values))]


def growing_loop():
    """Takes a vector and a count, and appends the doubled first element that many times."""
    net = Net()
    vector, count = net.input((2,), signature=(-1,)), net.input((), I32)

    def body(step, _, values):
        doubled = step("MUL", step("SLICE", values, [0], [1]), np.float32(2))
        return [step("CONCATENATION", values, doubled, output=tensor(signature=(-1,)))]

    (result,), graphs = loop(net, [vector], count, body)
    return Model([net.graph(result), *graphs])


def endless_loop():
    net = Net()
    flag = net.input((), BOOL)
    (result,) = net.call("WHILE", flag, like=[flag], cond_subgraph_index=1, body_subgraph_index=1)
    inner = Net()
    return Model([net.graph(result), inner.graph(*inner.like(flag))])


def accumulator():
    """Adds its input to a resource variable that starts at [10, 20], and gives the sum."""
    net, init = Net(), Net()
    init.assign(init.variable("sum"), np.float32([10, 20]))
    step = net.input((2,))
    net("CALL_ONCE", outputs=0, infer=False, init_subgraph_index=1)
    handle = net.variable("sum")
    total = net("ADD", net.read(handle, (2,)), step)
    net.assign(handle, total)
    return Model([net.graph(total), init.graph()])
