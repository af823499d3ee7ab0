"""Models that grow in one direction. Each function takes the length or the width."""

from functools import partial

import numpy as np

from neurun.ir.graph import Model
from neurun.ir.tensor import BOOL, F32, I8, I32
from neurun.ops.base.common import Activation
from tests.support.models import constant, tensor
from tests.support.networks import SAME, Net, chain, loop, normal

UNITS = 8
TANH = {"fused_activation_function": Activation.TANH}


def _matrix(hybrid=False, rows=UNITS):
    values = normal(rows, UNITS) / 4
    return constant((values * 100).astype(I8), scale=0.01) if hybrid else values


def _state():
    return tensor((1, UNITS), variable=True)


def _lstm_weights(hybrid=False):
    return [*(_matrix(hybrid) for _ in range(8)), *[None] * 3, *[normal(UNITS)] * 4, None, None]


def lstm(steps, hybrid=False):
    net = Net()
    operands = [net.input((1, steps, UNITS)), *_lstm_weights(hybrid), _state(), _state()]
    return net.model(net("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, **TANH))


def bidirectional_lstm(steps):
    net, states = Net(), [_state() for _ in range(4)]
    operands = [net.input((steps, 1, UNITS)), *_lstm_weights(), *_lstm_weights(), *states, *[None] * 9]
    return net.model(net("BIDIRECTIONAL_SEQUENCE_LSTM", *operands, merge_outputs=True, **TANH))


def rnn(steps):
    net = Net()
    operands = [net.input((1, steps, UNITS)), _matrix(), _matrix(), normal(UNITS), _state()]
    return net.model(net("NEG", net("UNIDIRECTIONAL_SEQUENCE_RNN", *operands, **TANH)))


def stacked_layers(steps):
    """The steps of one layer are picked apart, joined again and transposed for the next."""
    net = Net()
    value = net.input((1, steps, UNITS))
    for _ in range(2):
        operands = [value, _matrix(), _matrix(), normal(UNITS), _state()]
        rows = net(
            "UNPACK", net("UNIDIRECTIONAL_SEQUENCE_RNN", *operands, **TANH), num=steps, axis=1, outputs=steps
        )
        value = net("TRANSPOSE", net("PACK", *rows, values_count=steps), [1, 0, 2])
    return net.model(value)


def gru(steps):
    net, weights = Net(), [_matrix(rows=3 * UNITS), normal(3 * UNITS)]
    return net.model(net("GRU", net.input((steps, 1, UNITS)), *weights, *weights, normal(1, UNITS)))


def unrolled_loop(steps):
    net, weights = Net(), constant(_matrix())
    (result,), graphs = loop(
        net,
        [net.input((1, UNITS))],
        constant(steps),
        lambda step, _, value: [step("TANH", step("FULLY_CONNECTED", value, weights, None))],
    )
    return Model([net.graph(result), *graphs])


def unrolled_cells(steps):
    """A recurrence as converters spell it: UNPACK, the cell again and again, and PACK."""
    net, weights = Net(), constant(_matrix())
    results = [net.input((1, UNITS))]
    for row in net("UNPACK", net.input((steps, 1, UNITS)), num=steps, outputs=steps):
        results.append(net("TANH", net("ADD", row, net("FULLY_CONNECTED", results[-1], weights, None))))
    return net.model(net("PACK", *results[1:], values_count=steps))


def _parts(net, count):
    return net("SPLIT", 0, net.input((count, UNITS)), num_splits=count, outputs=count)


def split(count):
    net = Net()
    return net.model(*_parts(net, count))


def concatenation(count):
    net = Net()
    return net.model(net("CONCATENATION", *[net("NEG", net.input((1, UNITS))) for _ in range(count)]))


def add_n(count):
    net = Net()
    return net.model(net("ADD_N", *_parts(net, count)))


def nested_concatenations(count):
    net = Net()
    row = whole = net.input((1, UNITS))
    for _ in range(count):
        row = net("SOFTMAX", row, beta=1.0)
        whole = net("CONCATENATION", whole, row)
    return net.model(whole)


def reshapes(count):
    net = Net()
    value = net.input((2, 6))
    for index in range(count):
        value = net("RESHAPE", value, [3, 4] if index % 2 else [2, 6])
    return net.model(value)


def repeated_work(count):
    net = Net()
    source = net.input((1, UNITS))
    return net.model(*(net("ABS", net("SOFTMAX", source, beta=1.0)) for _ in range(count)))


def padded_convolutions(count):
    net = Net()
    value = net.input((1, 6, 6, 4))
    for _ in range(count):
        padded = net("PAD", value, [[0, 0], [1, 1], [1, 1], [0, 0]])
        pooled = net("MAX_POOL_2D", padded, filter_width=3, filter_height=3, **SAME | {"padding": 1})
        value = net("CONV_2D", pooled, normal(4, 3, 3, 4), normal(4), **SAME)
    return net.model(value)


def joined_images(count):
    """Transposed and pooled parts of one tensor, which a strided convolution reads in another shape."""
    net, parts = Net(), []
    image = net.input((1, 4, 4, 15))
    for index in range(count):
        transposed = net("TRANSPOSE", net("ADD", image, np.float32(index)), [0, 2, 1, 3])
        parts.append(
            net("MAX_POOL_2D", transposed, filter_width=2, filter_height=2, **SAME)
            if index % 2
            else transposed
        )
    flat = net("RESHAPE", net("CONCATENATION", *parts), [1, count * 4, 3, 20])
    return net.model(net("CONV_2D", flat, normal(4, 1, 1, 20), normal(4), **SAME | {"stride_h": 2}))


def paddings(count):
    net = Net()
    return net.model(*(net("PAD", net.input((2, 2)), [[1, 1], [1, 1]]) for _ in range(count)))


def updates(count):
    net = Net()
    value, row = net.input((count, UNITS)), net.input((1, UNITS))
    for index in range(count):
        value = net("DYNAMIC_UPDATE_SLICE", value, row, [index, 0])
    return net.model(value)


def after_a_dynamic_shape(count):
    net = Net()
    value = net("CAST", net("WHERE", net.input((4,), BOOL), output=np.int64), output=F32)
    for _ in range(count):
        value = net("NEG", value)
    return net.model(value)


def branches(count):
    net, inner = Net(), Net()
    flag, value = net.input((), BOOL), net.input((4,), I32)
    for _ in range(count):
        (value,) = net.call("IF", flag, value, like=[value], then_subgraph_index=1, else_subgraph_index=1)
    return Model([net.graph(value), inner.graph(inner("NEG", *inner.like(value)))])


LONG_MODELS = {
    "chain": lambda length: chain(8 * length),  # Long enough to fill several kernels.
    "hybrid_lstm": partial(lstm, hybrid=True),
    **{
        make.__name__: make
        for make in (
            *(lstm, bidirectional_lstm, rnn, gru, unrolled_loop, unrolled_cells, reshapes),
            *(split, concatenation, add_n, nested_concatenations, repeated_work, padded_convolutions),
            *(stacked_layers, joined_images, paddings, updates, after_a_dynamic_shape, branches),
        )
    },
}
