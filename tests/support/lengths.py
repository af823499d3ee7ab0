"""Models with unknown dimensions, spelt as converters spell them."""

import numpy as np

from neurun.ir.tensor import BOOL, F32, I8, I32
from neurun.ops.table import OPERATORS
from tests.support.models import Builder, constant, tensor

POSITIONS, WORDS = 700, 50


class OpenBuilder(Builder):
    """Operators go by name, and their shapes are left to the runtime."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def open(self, *signature, dtype=F32, **fields):
        return self.input([max(1, each) for each in signature], dtype, signature=signature, **fields)

    def __call__(self, name, *operands, output=None, outputs=None, **options):
        return self.add(OPERATORS[name](**options), *operands, output=output, outputs=outputs, infer=False)

    def weights(self, *shape):
        return (self.rng.standard_normal(shape) / shape[-1] ** 0.5).astype(F32)

    def size(self, source, axis):
        return self("GATHER", self("SHAPE", source, output=I32, out_type=2), axis)

    def shape(self, *sizes):
        return self("PACK", *sizes, values_count=len(sizes))

    def dense(self, source, inputs, outputs):
        """Keras flattens the leading axes, and restores them afterwards."""
        leading = self.size(source, [0, 1])
        rows = self("RESHAPE", source, self.shape(self("REDUCE_PROD", leading, [0]), inputs))
        result = self("FULLY_CONNECTED", rows, self.weights(outputs, inputs), None)
        result = self("RESHAPE", result, self("CONCATENATION", leading, [outputs]))
        return self("ADD", result, self.weights(outputs))


def encoder(width=64, heads=4):
    """Ids of [batch, length] give each token's vector and their mean."""
    net = OpenBuilder()
    ids = net.open(-1, -1, dtype=I32)
    batch, length = net.size(ids, 0), net.size(ids, 1)
    places = net("GATHER", net.weights(POSITIONS, width), net("RANGE", 0, length, 1))
    x = net("ADD", net("GATHER", net.weights(WORDS, width), net("SUB", ids, 1)), places)
    split = net.shape(batch, -1, heads, width // heads)
    q, k, v = (
        net("TRANSPOSE", net("RESHAPE", net.dense(x, width, width), split), [0, 2, 1, 3]) for _ in "qkv"
    )
    shares = net("SOFTMAX", net("BATCH_MATMUL", q, k, adj_y=True), beta=8.0)
    mixed = net("TRANSPOSE", net("BATCH_MATMUL", shares, v), [0, 2, 1, 3])
    x = net("ADD", x, net("RESHAPE", mixed, net.shape(batch, length, width)))
    x = net("L2_NORMALIZATION", net.dense(net("GELU", net.dense(x, width, 2 * width)), 2 * width, width))
    return net.model(x, net("MEAN", x, [1]))


def classifier(side=32, channels=32):
    net = OpenBuilder()
    x = net.open(-1, side, side, channels)
    x = net("CONV_2D", x, net.weights(channels, 3, 3, channels), None, stride_w=1, stride_h=1)
    x = net("MAX_POOL_2D", x, stride_w=2, stride_h=2, filter_width=2, filter_height=2)
    x = net("RESHAPE", net("MEAN", x, [1, 2]), [-1, channels])
    return net.model(net("SOFTMAX", net("FULLY_CONNECTED", x, net.weights(10, channels), None), beta=1.0))


def of_sequence(body, width=6):
    """A model on floats of [1, length, width]. `body` takes the builder, the input and its length."""
    net = OpenBuilder()
    x = net.open(1, -1, width)
    outputs = body(net, x, net.size(x, 1))
    return net.model(*(outputs if isinstance(outputs, list) else [outputs]))


def _quantised(net, x, n):
    x = net("QUANTIZE", x, output=tensor((), I8, 0.03, 5))
    weights = constant(net.rng.integers(-99, 99, (700, 6)), I8, 0.01)
    y = net("FULLY_CONNECTED", x, weights, None, output=tensor((), I8, 0.05, -3), keep_num_dims=True)
    return [y, net("REDUCE_MAX", y, [1]), net("SUM", y, [1], output=tensor((), I8, 0.9, 2))]


def _hybrid(net, x, n):
    weights = constant(net.rng.integers(-99, 99, (700, 6)), I8, 0.01)
    return net("FULLY_CONNECTED", x, weights, None)


def _causal(net, x, n):
    ones = net("FILL", net.shape(n, n), 1.0)
    scores = net("MUL", net("BATCH_MATMUL", x, x, adj_y=True), net("MatrixBandPart", ones, -1, 0))
    return net("LOG_SOFTMAX", scores)


def _counts(net, x, n):
    counts = net("CAST", net("ADD", net("ABS", x), 1.0), output=I32)
    positive = net("SELECT_V2", net("EQUAL", x, 0.0, output=BOOL), 0, counts)
    return [net("FLOOR_DIV", 100, positive), net("POW", 2, net("SUB", positive, 1))]


def _segment_products(net, x, n):
    shape = net("SHAPE", x, output=I32, out_type=2)
    wide = net("BROADCAST_TO", x, net("BROADCAST_ARGS", shape, [2, 1, 1]))
    return [wide, net("RESHAPE", x, net("UNSORTED_SEGMENT_PROD", shape, [0, 0, 1], 2))]


def _window(net, x, n):
    y = net("EXPAND_DIMS", net("ADD", x, 1.0), 1)
    return net("CONV_2D", y, net.weights(8, 1, 4, 6), None, stride_w=1, stride_h=1)


# Zeros become infinite, NaN or out of range in many of these, so any padding that showed would be seen.
PADDED = {
    "sum": lambda net, x, n: net("SUM", net("DIV", x, x), [1]),
    "mean": lambda net, x, n: net("MEAN", net("LOG", net("ABS", x)), [1, 2], keep_dims=True),
    "extremes": lambda net, x, n: [
        net("REDUCE_MIN", net("ABS", x), [1]),
        net("REDUCE_MAX", net("DIV", 1.0, x), 1),
    ],
    "product": lambda net, x, n: net("REDUCE_PROD", net("SIGN", x), [1]),
    "all": lambda net, x, n: net("REDUCE_ALL", net("NOT_EQUAL", x, 0.0, output=BOOL), [1]),
    "gram": lambda net, x, n: net("BATCH_MATMUL", net("DIV", x, x), net("LOG", net("ABS", x)), adj_x=True),
    "einsum": lambda net, x, n: net("Einsum", net("DIV", x, x), x, equation="bnd,bne->de"),
    "running sums": lambda net, x, n: net("CUMSUM", net("DIV", x, x), 1, reverse=True),
    "length as data": lambda net, x, n: [net("MUL", x, net("CAST", net("SUB", n, 3), output=F32)), n],
    "heads in rows": lambda net, x, n: net("RESHAPE", net("TRANSPOSE", x, [0, 2, 1]), [-1]),
    "flat softmax": lambda net, x, n: net("SOFTMAX", net("RESHAPE", x, [1, -1]), beta=1.0),
    "table": lambda net, x, n: net(
        "ADD", x, net("SLICE", net.weights(POSITIONS, 6), [2, 0], net.shape(n, -1))
    ),
    "strided table": lambda net, x, n: net(
        "ADD", x, net("STRIDED_SLICE", net.weights(POSITIONS, 6), [0], net.shape(n), [1])
    ),
    "tiled": lambda net, x, n: net("TILE", net("SUM", x, [1]), net.shape(n, 2)),
    "broadcast": lambda net, x, n: net("BROADCAST_TO", x, net.shape(n, n, 6)),
    "joined": lambda net, x, n: [
        *net("SPLIT", 2, net("CONCATENATION", x, net("EXP", x), axis=-1), outputs=3, num_splits=3),
        *net("UNPACK", net("PACK", x, net("NEG", x), axis=2, values_count=2), outputs=6, num=6, axis=3),
        net("PAD", x, [[1, 0], [0, 0], [2, 1]]),
    ],
    "labels": lambda net, x, n: net("ONE_HOT", net("ARG_MAX", x, 2, output=I32), 6, 1.0, 0.0, axis=1),
    "last": lambda net, x, n: net("STRIDED_SLICE", x, [0, -1], [1, 0], [1, 1], shrink_axis_mask=2),
    "segment products": _segment_products,
    "causal": _causal,
    "checked integers": _counts,
    "window": _window,
    "quantised": _quantised,
    "hybrid": _hybrid,
}
# At capacity, each of these would read, count or place something else.
EXACT = {
    "but first": lambda net, x, n: net("SLICE", x, [0, 1, 0], [-1, -1, -1]),
    "first 32": lambda net, x, n: net("STRIDED_SLICE", x, [0, 0], [1, 32], [1, 1]),
    "reversed": lambda net, x, n: net("REVERSE_V2", x, [1]),
    "appended": lambda net, x, n: net("CONCATENATION", x, x, axis=1),
    "bordered": lambda net, x, n: net("PAD", x, [[0, 0], [0, 1], [0, 0]]),
    "regrouped": lambda net, x, n: net("RESHAPE", x, [2, -1]),
    "swapped": lambda net, x, n: net("RESHAPE", x, net.shape(6, n)),
    "countdown": lambda net, x, n: net("RANGE", n, 0, -1),
    "one more": lambda net, x, n: net("FILL", net.shape(net("ADD", n, 1)), 1.0),
    "place of greatest": lambda net, x, n: net("ARG_MAX", net("NEG", net("ABS", x)), 1, output=I32),
    "norm along": lambda net, x, n: net("L2_NORMALIZATION", net("TRANSPOSE", net("EXP", x), [0, 2, 1])),
}


def random_chain(seed):
    """A few operators on [batch, length, 4], drawn with no regard to whether they can be padded."""
    net, rng = OpenBuilder(), np.random.default_rng(seed)
    x, rank = net.open(-1, -1, 4), 3

    def axis():
        return int(rng.integers(rank))

    def sizes():
        return [net.size(x, each) for each in range(rank)]

    def merged():
        first, second, *rest = sizes()
        return net("RESHAPE", x, net.shape(net("MUL", first, second) if rng.integers(2) else -1, *rest))

    def sliced():
        begin, end = rng.choice([0, 0, 0, 1, -1], rank), rng.choice([1, 2, -1, 32], rank)
        masks = {
            "begin_mask": int(rng.integers(1 << rank)),
            "end_mask": (1 << rank) - 1 ^ int(rng.integers(4)),
        }
        return net("STRIDED_SLICE", x, begin.tolist(), end.tolist(), [1] * rank, **masks)

    # The change of rank, the least rank, and the operators.
    steps = [
        (0, 1, lambda: net("TRANSPOSE", x, rng.permutation(rank).tolist())),
        (0, 1, lambda: net("SOFTMAX", x, beta=1.0)),
        (0, 1, lambda: net("SUB", x, net("MEAN", x, [axis()], keep_dims=True))),
        (0, 1, lambda: net("COS", net("CUMSUM", x, axis(), reverse=bool(rng.integers(2))))),
        (0, 1, lambda: net("RESHAPE", x, net.shape(*(sizes()[each] for each in rng.permutation(rank))))),
        (0, 1, lambda: net("CONCATENATION", x, net("COS", x), axis=axis())),
        (0, 1, lambda: net("DIV", x, net("CAST", net.size(x, axis()), output=F32))),
        (0, 1, lambda: net("ADD", x, net("CAST", net("RANGE", 0, sizes()[-1], 1), output=F32))),
        (0, 1, lambda: net("GATHER", x, [0, int(rng.integers(2))], axis=axis())),
        (0, 1, sliced),
        (0, 2, lambda: net("BATCH_MATMUL", net("COS", x), net("COS", x), adj_x=True)),
        (1, 1, lambda: net("PACK", x, net("COS", x), values_count=2, axis=axis())),
        (-1, 2, lambda: net("REDUCE_MIN", net("COS", x), [axis()])),
        (-1, 2, merged),
    ]
    for _ in range(3):
        possible = [each for each in steps if rank >= each[1]]
        change, _, step = possible[rng.integers(len(possible))]
        x, rank = step(), rank + change
    return net.model(x)
