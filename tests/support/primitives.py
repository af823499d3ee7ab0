"""Seeded random primitives of every kind, and a way to run them on a backend without any operator."""

import numpy as np

from neurun.formulas.fixed_point import Multiplier, requantize, tabulated
from neurun.ir import expr as e
from neurun.ir.graph import Graph, Node
from neurun.ir.primitives import Contraction, Map, Reduction, Window, WindowGeometry, assign, store
from neurun.ir.tensor import BOOL, F32, F64, I8, I16, I32, I64, U8, Tensor
from neurun.ir.view import View
from neurun.ops.base.operator import Operator
from neurun.plan.backend import Control
from tests.support.interpreter import interpret
from tests.support.models import assert_same, random_array

SIZES = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 24, 31, 33, 48, 65, 70]


class Given(Operator):
    name = "GIVEN"

    def __init__(self, primitives):
        self.primitives = primitives

    def lower(self, node):
        return self.primitives


def graph_of(primitives):
    """What is read and never written is an input; what is written and never read, an output."""
    read = dict.fromkeys(view.tensor for each in primitives for view in each.reads())
    written = dict.fromkeys(view.tensor for each in primitives for view in each.writes())
    inputs = [tensor for tensor in read if tensor.data is None and tensor not in written]
    outputs = [tensor for tensor in written if tensor not in read]
    return Graph(inputs, outputs, [Node(Given(primitives), inputs, outputs)])


def run_runner(runner, inputs):
    for target, array in zip(runner.inputs, inputs, strict=True):
        target[...] = array
    runner.run()
    return [array.copy() for array in runner.outputs]


def check(backend, primitives, rng, run=None, inputs=None, tolerance=2e-5):
    """Compares a backend with the interpreter, and gives the names of the kernels that it ran."""
    graph = graph_of(primitives)
    inputs = inputs or [random_array(rng, tensor.shape, tensor.dtype) for tensor in graph.inputs]
    expected = interpret(primitives, dict(zip(graph.inputs, inputs, strict=True)))
    segment = backend.compile(graph)
    actual = run(segment, inputs) if run else run_runner(segment.load(Control(2)), inputs)
    assert_same(actual, [expected[tensor] for tensor in graph.outputs], tolerance)
    return [kernel.name for kernel in segment.kernels]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def constant(rng, shape, dtype=F32):
    return View.of(Tensor.constant(random_array(rng, shape, dtype)))


def scrambled(rng, shape, dtype):
    """A view of a new tensor: often plain, sometimes transposed, strided or reversed."""
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    steps = [pick(rng, [1] * 8 + [2, -1, 3]) for _ in shape]
    view = View.of(Tensor(tuple(shape[axis] * abs(steps[axis]) for axis in order), dtype))
    view = view.transpose(np.argsort(order).tolist())
    for axis, step in enumerate(steps):
        view = view.along(axis, slice(None, None, step))
    return view


def operand(rng, shape, dtype):
    return e.load(scrambled(rng, [1 if rng.random() < 0.15 else extent for extent in shape], dtype))


def random_map(rng):
    shape = tuple(pick(rng, SIZES) for _ in range(rng.integers(0, 4)))
    dtype = pick(rng, [F32, F32, F32, I8, U8, I16, I32, I64, F64])
    x, y = operand(rng, shape, dtype), operand(rng, shape, dtype)
    formulas = [x, x * y + x, e.select(x < y, abs(x), -y), e.maximum(x, y), x.equals(y) | (x > y), x / y]
    if dtype == F32:
        formulas += [e.exp(x) + e.tanh(y), e.erf(x) * e.log(abs(y)), e.floor(x * 9).cast(I16), e.sin(x)]
    elif dtype.itemsize == 1:
        formulas += [tabulated(x, random_array(rng, 256, table)) for table in (I8, F32)]
        formulas += [_requantized(rng, x.cast(I32) * y.cast(I32), shape[-1:])] * 2
    value = pick(rng, formulas)
    return [Map(shape, store(Tensor(shape, value.dtype), value))]


def random_reduction(rng):
    shape = tuple(pick(rng, SIZES) for _ in range(rng.integers(1, 4)))
    if rng.random() < 0.15:
        shape = pick(rng, [(70001,), (2, 3001, 17), (3, 40000)])
    axes = tuple(sorted(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist()))
    x = e.load(scrambled(rng, shape, pick(rng, [F32, F32, I8, BOOL])))
    rows = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    if x.dtype == F32 and rng.random() < 0.6:
        powers = e.exp(x - x.reduce("max"))
        total = powers.reduce("add")
        stores = store(Tensor(shape, F32), powers / total) + store(Tensor(rows, F32), total)
        return [Reduction(shape, stores, axes)]
    value = pick(rng, [x.reduce("max"), x.reduce("min"), (x.cast(I32) * 3).reduce("add")])
    return [Reduction(shape, store(Tensor(rows, value.dtype), value), axes)]


def _requantized(rng, total, channels):
    multiplier = Multiplier.of(rng.uniform(0.0005, 0.02, channels))
    return requantize(total, multiplier, int(rng.integers(-20, 20)), (pick(rng, [-128, 20]), 127), I8)


def _geometry(rng, largest_taps):
    geometries, inputs, outputs = [], [], []
    for _ in range(pick(rng, [1, 2, 2, 2, 3])):
        taps, dilation = int(rng.integers(1, largest_taps + 1)), pick(rng, [1, 1, 1, 2])
        geometry = WindowGeometry(
            taps, pick(rng, [1, 1, 2, 3]), dilation, int(rng.integers(0, taps)) * (dilation == 1)
        )
        count = int(rng.integers(1, 20 if len(geometries) < 2 else 3))
        after = int(rng.integers(0, taps)) * (dilation == 1)
        geometries.append(geometry)
        inputs.append(max(1, geometry.reach(count) - geometry.leading_pad - after))
        outputs.append(count)
    return tuple(geometries), inputs, outputs


def _finished(rng, shape, dtype):
    total = e.accumulator(dtype)
    if rng.random() < 0.7:
        total = total + e.load(constant(rng, shape[-1:], dtype))
    if dtype == F32:
        total = pick(rng, [total, e.maximum(total, 0) + operand(rng, shape, F32), total + e.erf(total)])
    elif dtype == I32 and rng.random() < 0.6:
        total = _requantized(rng, total, shape[-1:])
    return store(Tensor(shape, total.dtype), total)


def random_window(rng):
    geometries, inputs, outputs = _geometry(rng, 5)
    batch, channels, dtype = int(rng.integers(1, 3)), pick(rng, SIZES), pick(rng, [F32, F32, I8, U8, I16])
    source, shape = scrambled(rng, (batch, *inputs, channels), dtype), (batch, *outputs, channels)
    sums, zero = (F32, 0) if dtype == F32 else (I32, int(rng.integers(0, 100)))
    if rng.random() < 0.3:
        return [
            Window(shape, store(Tensor(shape, sums), e.accumulator(sums)), source, geometries, sums, "max")
        ]
    taps = (*(geometry.taps for geometry in geometries), channels)
    weights = pick(rng, [None, *[constant(rng, taps, F32 if dtype == F32 else I8)] * 3])
    return [
        Window(shape, _finished(rng, shape, sums), source, geometries, sums, "add", weights, source_zero=zero)
    ]


def random_contraction(rng):
    geometries, inputs, outputs = _geometry(rng, 3)
    batch, depth, channels = int(rng.integers(1, 3)), pick(rng, SIZES), pick(rng, SIZES)
    dtype = pick(rng, [F32, F32, F32, I8, I8, U8, I16])
    source, shape = scrambled(rng, (batch, *inputs, depth), dtype), (batch, *outputs, channels)
    size = (pick(rng, [1, batch]), *(geometry.taps for geometry in geometries), depth, channels)
    weights = pick(rng, [constant, constant, scrambled])(rng, size, F32 if dtype == F32 else I8)
    if dtype == U8 and weights.tensor.data is not None:
        offsets = rng.integers(-100, 100, channels).astype(I16)
        weights = View.of(Tensor.constant(weights.tensor.data + offsets))
    sums = {F32: F32, I16: pick(rng, [I32, I64])}.get(dtype, I32)
    zero = int(rng.integers(0, 100)) * (dtype.itemsize == 1)
    weights = weights.broadcast_to((batch, *size[1:]))
    return [
        Contraction(shape, _finished(rng, shape, sums), source, geometries, sums, weights, source_zero=zero)
    ]


def random_byte_product(rng):
    """Two 8-bit tensors that are both made during the run, each with a zero point."""
    batch, rows, depth, columns = int(rng.integers(1, 3)), *(pick(rng, SIZES) for _ in range(3))
    source, shape = scrambled(rng, (batch, rows, depth + 3), pick(rng, [I8, U8])), (batch, rows, columns)
    stored = scrambled(rng, (pick(rng, [1, batch]), 1, depth + 3, columns), I8)
    weights = View.laid_out(stored.shape, I16, pick(rng, [(0, 1, 2, 3), (0, 1, 3, 2)]))
    offset, zero = pick(rng, [0, -128, 127, 5]), pick(rng, [0, 127, 9])
    each = weights.broadcast_to((batch, *stored.shape[1:]))
    stores, geometries = _finished(rng, shape, I32), (WindowGeometry(),)
    product = Contraction(shape, stores, source, geometries, I32, each, None, offset, source_zero=zero)
    return [assign(weights, e.load(stored).cast(I16) - offset), product]


def random_narrow_product(rng):
    """A few rows times weights of 4 or 8 bits, with a scale for each block or without."""
    rows, blocks, channels = pick(rng, [1, 1, 2, 3, 9]), pick(rng, [1, 2, 5]), pick(rng, SIZES)
    depth, limit = blocks * pick(rng, [7, 16, 32, 128]), pick(rng, [8, 128])
    weights = View.of(Tensor.constant(rng.integers(-limit, limit, (channels, depth)).astype(I8)))
    table = constant(rng, (blocks, channels))
    dtype, sums, scales = pick(rng, [(F32, F32, table), (I8, F32, table), (I8, I32, None)])
    source, shape = View.of(Tensor((rows, depth), dtype)), (rows, channels)
    arranged = weights.transpose((1, 0)).insert_axis(0)
    return [
        Contraction(shape, _finished(rng, shape, sums), source, (WindowGeometry(),), sums, arranged, scales)
    ]


def random_matrix_product(rng):
    """Constant weights and a plain source, which take the fastest microkernels, with every kind of edge."""
    rows, depth, channels = pick(rng, SIZES), pick(rng, [*SIZES, 96, 133, 900]), pick(rng, SIZES)
    dtype = pick(rng, [F32, I8, I8, I8, U8])
    weights = random_array(rng, (1, depth, channels), F32 if dtype == F32 else I8)
    if dtype == U8:
        weights = weights + rng.integers(-100, 100, channels).astype(I16)
    elif dtype == I8 and rng.random() < 0.8:  # As converters make them.
        weights = np.maximum(weights, -127)
    sums, zero = (F32, 0) if dtype == F32 else (I32, int(rng.integers(0, 100)))
    source, shape = View.of(Tensor((rows, depth), dtype)), (rows, channels)
    by_row = store(Tensor(shape, sums), e.accumulator(sums) + e.load(constant(rng, shape, sums)))
    stores = by_row if rng.random() < 0.2 else _finished(rng, shape, sums)
    view = View.of(Tensor.constant(weights))
    return [Contraction(shape, stores, source, (WindowGeometry(),), sums, view, source_zero=zero)]


def random_attention(rng):
    """Two products and a softmax between them, under a mask that hides the later keys."""
    heads, (queries, keys, depth, channels) = pick(rng, [1, 2]), (pick(rng, SIZES[1:]) for _ in range(4))
    keys, queries = keys * pick(rng, [1, 2]), pick(rng, [1, 3, queries, queries])
    scores, shares = (View.of(Tensor((heads, queries, keys), F32)) for _ in range(2))
    seen = e.position(scores.shape, 2) <= e.position(scores.shape, 1) + int(rng.integers(keys))
    score = e.select(seen, e.accumulator(F32) / depth + operand(rng, scores.shape, F32), -np.inf)
    power = e.fast_exp(e.load(scores) - e.load(scores).reduce("max"))

    def product(source, columns, stores):
        weights = scrambled(rng, (heads, 1, source.shape[-1], columns), F32)
        return Contraction((heads, queries, columns), stores, source, (WindowGeometry(),), F32, weights)

    return [
        product(scrambled(rng, (heads, queries, depth), F32), keys, store(scores, score)),
        Reduction(scores.shape, store(shares, power / power.reduce("add")), (2,)),
        product(shares, channels, _finished(rng, (heads, queries, channels), F32)),
    ]


GENERATORS = [random_map, random_reduction, random_window, random_contraction, random_narrow_product]


def convolution(source, weights, stride=1, groups=False, finish=lambda total: total, dilation=1):
    """SAME padding. Weights are an array of (taps, taps, depth, channels), with no depth if `groups`."""
    taps = zip(weights.shape[:2], source.shape[1:3], strict=True)
    geometries = tuple(
        WindowGeometry(count, stride, dilation, (count - 1) // 2 * dilation) for count, _ in taps
    )
    shape = (source.shape[0], *(-(-extent // stride) for extent in source.shape[1:3]), weights.shape[-1])
    view, sums = View.of(Tensor.constant(weights)), F32 if source.dtype == F32 else I32
    value = finish(e.accumulator(sums))
    stores = store(Tensor(shape, value.dtype), value)
    if groups:
        return Window(shape, stores, View.of(source), geometries, sums, "add", view)
    return Contraction(shape, stores, View.of(source), geometries, sums, view.insert_axis(0, shape[0]))
