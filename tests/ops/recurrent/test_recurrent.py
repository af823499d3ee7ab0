"""Recurrent operators against LiteRT, over several runs so that their state is checked too."""

import itertools

import numpy as np
import pytest

from neurun import ModelError, Session
from neurun.frontend.circle import write_model
from neurun.ir.tensor import F32, I8, I16, I32, U8
from neurun.ops.base.operator import OperandError
from neurun.ops.recurrent.lstm import (
    BidirectionalSequenceLstm,
    KernelType,
    Lstm,
    UnidirectionalSequenceLstm,
)
from neurun.ops.recurrent.rnn import BidirectionalSequenceRnn, Gru, Rnn, Svdf, UnidirectionalSequenceRnn
from tests.support.agreement import BACKEND
from tests.support.litert import invoke, open_litert
from tests.support.models import assert_same, constant, random_array, random_inputs, single_op_model, tensor

BATCH, STEPS, DEPTH, UNITS = 2, 3, 5, 17
TANH, RELU = 4, 1
FEATURES = ("cifg", "peephole", "projection", "norm")
COMBINATIONS = [" ".join(c) for n in range(5) for c in itertools.combinations(FEATURES, n)]
TOLERANCE = {"float": 2e-5, "hybrid": 0.02, "integer": 0}


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def assert_matches_litert(model, rng, kind="float"):
    oracle = open_litert(model)
    runs = [random_inputs(model, rng) for _ in range(3)]
    expected = [invoke(oracle, inputs) for inputs in runs]
    assert len(np.unique(expected[-1][0])) > 5
    for backend in ("reference", "cpu"):
        session = Session(write_model(model), backend=backend, strict=True)
        for inputs, wanted in zip(runs, expected, strict=True):
            assert_same(session.run(inputs), wanted, TOLERANCE[kind])
        assert {each.backend for each in session.placement} == {backend}


def weights(rng, kind, *shape, dtype=I8):
    if kind == "float":
        return constant(rng.uniform(-0.4, 0.4, shape), F32)
    limit = np.iinfo(dtype if kind == "integer" else I8).max
    values = rng.integers(-limit, limit, shape).astype(dtype if kind == "integer" else I8)
    return constant(values, scale=rng.uniform(0.2, 0.4) / limit)


def bias(rng, kind, size):
    return (
        constant(rng.integers(-9000, 9000, size), I32, 1e-4)
        if kind == "integer"
        else weights(rng, "float", size)
    )


def source(kind, *shape):
    return tensor(shape, I8, 0.02, -9) if kind == "integer" else tensor(shape)


def lstm_operands(rng, kind, features, diagonal=False):
    """The 17 weights, the 2 states and the 4 layer norm weights of one direction."""
    width = 6 if "projection" in features else UNITS

    def gates(make, count=4, wanted=True):
        made = [make() if wanted else None for _ in range(count)]
        return [None, *made[1:]] if "cifg" in features else made

    parameters = [
        *gates(lambda: weights(rng, kind, UNITS, DEPTH)),
        *gates(lambda: weights(rng, kind, *([UNITS] if diagonal else [UNITS, width]))),
        *gates(lambda: weights(rng, kind, UNITS, dtype=I16), 3, "peephole" in features),
        *gates(lambda: bias(rng, kind, UNITS)),
        *([weights(rng, kind, width, UNITS), bias(rng, kind, width)] if width != UNITS else [None, None]),
    ]
    types = [(I8, 0.008, 5), (I16, 2**-13)] if kind == "integer" else [(), ()]
    states = [tensor((BATCH, n), *t, variable=True) for n, t in zip((width, UNITS), types, strict=True)]
    norm_kind = "integer" if kind == "integer" else "float"
    return parameters, states, gates(lambda: weights(rng, norm_kind, UNITS, dtype=I16), 4, "norm" in features)


def lstm_model(rng, op, kind, features, shape):
    parameters, states, norms = lstm_operands(rng, kind, features, op.diagonal_recurrent_tensors)
    output = tensor((), states[0].dtype)
    output.quantization = states[0].quantization
    if kind == "integer":
        hidden = tensor((0,), I8, 0.006, -11) if "projection" in features else tensor((0,), I8, 0.008, 5)
        op.intermediates = (*(tensor((0,), I16, 2e-4 * k) for k in range(1, 5)), hidden)
    return single_op_model(op, source(kind, *shape), *parameters, *states, *norms, output=output)


@pytest.mark.parametrize("features", COMBINATIONS)
@pytest.mark.parametrize("kind", ["float", "integer"])
def test_sequence_lstm(rng, kind, features):
    variation = COMBINATIONS.index(features)
    time_major, clip = bool(variation % 2), 0.5 * (variation % 3 == 0)
    op = UnidirectionalSequenceLstm(
        fused_activation_function=TANH, time_major=time_major, cell_clip=clip, proj_clip=clip / 2
    )
    shape = (STEPS, BATCH, DEPTH) if time_major else (BATCH, STEPS, DEPTH)
    assert_matches_litert(lstm_model(rng, op, kind, features, shape), rng, kind)


@pytest.mark.parametrize("features", ["", "cifg peephole", "projection norm"])
@pytest.mark.parametrize("kind", TOLERANCE)
def test_one_step_lstm(rng, kind, features):
    activation = RELU if kind == "float" else TANH
    op = Lstm(fused_activation_function=activation, asymmetric_quantize_inputs=bool(features))
    assert_matches_litert(lstm_model(rng, op, kind, features, (BATCH, DEPTH)), rng, kind)


def test_diagonal_recurrent_weights(rng):
    op = UnidirectionalSequenceLstm(fused_activation_function=TANH, diagonal_recurrent_tensors=True)
    assert_matches_litert(lstm_model(rng, op, "float", "", (BATCH, STEPS, DEPTH)), rng)


# LiteRT is no oracle for two forms, where it disagrees with its own other layout: a batch-major LSTM with
# merged outputs, and a time-major hybrid RNN with auxiliary weights.
BIDIRECTIONAL = [
    ("float", "", False, False),
    ("float", "weighted", True, True),
    ("float", "own", True, True),
    ("hybrid", "weighted", False, False),
]


@pytest.mark.parametrize(("kind", "auxiliary", "time_major", "merge"), BIDIRECTIONAL)
def test_bidirectional_lstm(rng, kind, auxiliary, time_major, merge):
    (forward, first, _), (backward, second, _) = (
        lstm_operands(rng, kind, f) for f in ("peephole projection", "projection")
    )
    shape = (STEPS, BATCH, DEPTH) if time_major else (BATCH, STEPS, DEPTH)
    extra = [weights(rng, kind, UNITS, DEPTH) if auxiliary == "weighted" else None for _ in range(8)]
    op = BidirectionalSequenceLstm(fused_activation_function=TANH, time_major=time_major, merge_outputs=merge)
    operands = [
        tensor(shape),
        *forward,
        *backward,
        *first,
        *second,
        tensor(shape) if auxiliary else None,
        *extra,
    ]
    assert_matches_litert(single_op_model(op, *operands, outputs=2 - merge), rng, kind)


@pytest.mark.parametrize("dtype", [F32, U8])
def test_basic_lstm(rng, dtype):
    shape = (4 * UNITS, DEPTH + UNITS)
    if dtype == F32:
        narrow = wide = gates = ()
        parameters = [weights(rng, "float", *shape), bias(rng, "float", shape[0])]
    else:
        narrow, wide, gates = (U8, 2**-7, 128), (I16, 2**-11), (I16, 2**-12)
        matrix = constant(random_array(rng, shape, U8), scale=0.008, zero_point=120)
        parameters = [matrix, constant(rng.integers(-9000, 9000, shape[0]), I32, 0.008 / 128)]
    model = single_op_model(
        Lstm(kernel_type=KernelType.BASIC, fused_activation_function=TANH),
        tensor((BATCH, DEPTH), *narrow),
        tensor((BATCH, UNITS), *narrow),
        *parameters,
        tensor((BATCH, UNITS), *wide),
        outputs=[tensor((), *each) for each in (narrow, wide, narrow, gates)],
    )
    del model.graphs[0].outputs[2:]  # LiteRT reuses the work areas.
    assert_matches_litert(model, rng, "float" if dtype == F32 else "integer")


def test_merged_outputs_are_the_two_directions_side_by_side(rng):
    (forward, first, _), (backward, second, _) = (
        lstm_operands(rng, "float", f) for f in ("cifg", "projection")
    )
    operands = [tensor((BATCH, STEPS, DEPTH)), *forward, *backward, *first, *second, *[None] * 9]
    apart, merged = (
        single_op_model(
            BidirectionalSequenceLstm(time_major=False, merge_outputs=merge), *operands, outputs=2 - merge
        )
        for merge in (False, True)
    )
    inputs = random_inputs(apart, rng)
    expected = np.concatenate(Session(apart, backend="reference").run(inputs), 2)
    assert_same(Session(merged, backend="cpu", strict=True).run(inputs), [expected], 1e-5)


def rnn_operands(rng, kind):
    matrices = [weights(rng, kind, UNITS, depth) for depth in (DEPTH, UNITS)]
    return [*matrices, bias(rng, kind, UNITS), tensor((BATCH, UNITS), variable=True)]


@pytest.mark.parametrize("kind", ["float", "hybrid"])
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (Rnn(fused_activation_function=RELU), (BATCH, DEPTH)),
        (UnidirectionalSequenceRnn(fused_activation_function=TANH), (BATCH, STEPS, DEPTH)),
        (UnidirectionalSequenceRnn(time_major=True), (STEPS, BATCH, DEPTH)),
    ],
)
def test_rnn(rng, kind, op, shape):
    assert_matches_litert(single_op_model(op, tensor(shape), *rnn_operands(rng, kind)), rng, kind)


@pytest.mark.parametrize(("kind", "auxiliary", "time_major", "merge"), BIDIRECTIONAL)
def test_bidirectional_rnn(rng, kind, auxiliary, time_major, merge):
    shape = (STEPS, BATCH, DEPTH) if time_major else (BATCH, STEPS, DEPTH)
    extra = [weights(rng, kind, UNITS, DEPTH) if auxiliary == "weighted" else None for _ in range(2)]
    op = BidirectionalSequenceRnn(fused_activation_function=RELU, time_major=time_major, merge_outputs=merge)
    directions = rnn_operands(rng, kind) + rnn_operands(rng, kind)
    operands = [tensor(shape), *directions, tensor(shape) if auxiliary else None, *extra]
    assert_matches_litert(single_op_model(op, *operands, outputs=2 - merge), rng, kind)


@pytest.mark.parametrize(("rank", "memory", "biased"), [(1, 2, True), (3, 1, False), (2, 9, True)])
@pytest.mark.parametrize("kind", TOLERANCE)
def test_svdf(rng, kind, rank, memory, biased):
    filters, integer = UNITS * rank, kind == "integer"
    model = single_op_model(
        Svdf(rank=rank, fused_activation_function=RELU, asymmetric_quantize_inputs=biased),
        source(kind, BATCH, DEPTH),
        weights(rng, kind, filters, DEPTH),
        weights(rng, kind, filters, memory, dtype=I16),
        bias(rng, kind, UNITS) if biased else None,
        tensor((BATCH, filters * memory), *([I16, 1e-3] if integer else []), variable=True),
        output=tensor((), I8, 0.004, 3) if integer else None,
    )
    assert_matches_litert(model, rng, kind)


@pytest.mark.parametrize("backend", ["reference", BACKEND])
@pytest.mark.parametrize(("input_first", "every_step"), [(True, False), (False, False), (False, True)])
def test_gru_follows_its_equations_whichever_matrix_comes_first(rng, backend, input_first, every_step):
    shapes = [(STEPS, BATCH, DEPTH), (3 * UNITS, DEPTH), (3 * UNITS,), (3 * UNITS, UNITS), (3 * UNITS,)]
    x, wx, bx, wh, bh, h = (random_array(rng, shape) / 2 for shape in [*shapes, (BATCH, UNITS)])
    parameters = (wx, bx, wh, bh) if input_first else (wh, bh, wx, bx)
    model = single_op_model(Gru(return_sequences=every_step), tensor(x.shape), *parameters, h)
    history = []
    for step in x:
        a, b = np.split(step @ wx.T + bx, 3, 1), np.split(h @ wh.T + bh, 3, 1)
        update, reset = (1 / (1 + np.exp(-a[k] - b[k])) for k in range(2))
        h = update * h + (1 - update) * np.tanh(a[2] + reset * b[2])
        history.append(h)
    expected = np.stack(history if every_step else history[-1:])
    assert_same(Session(write_model(model), backend=backend, strict=True).run([x]), [expected], 1e-5)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_empty_sequence_leaves_the_state_alone(rng, backend):
    model = single_op_model(
        UnidirectionalSequenceRnn(), tensor((BATCH, STEPS, DEPTH)), *rnn_operands(rng, "float")
    )
    plain, paused = (Session(write_model(model), backend=backend) for _ in range(2))
    inputs = random_inputs(model, rng)
    assert_same(plain.run(inputs), paused.run(inputs))
    assert paused.run([inputs[0][:, :0]])[0].shape == (BATCH, 0, UNITS)
    assert_same(plain.run(inputs), paused.run(inputs))


@pytest.mark.parametrize("position", range(1, 24))
@pytest.mark.parametrize("kind", ["float", "integer"])
def test_every_lstm_operand_is_checked(rng, kind, position):
    model = lstm_model(rng, Lstm(), kind, "peephole projection norm", (BATCH, DEPTH))
    (node,) = model.graphs[0].nodes
    operand = node.inputs[position]
    operand.shape, operand.data = (*operand.shape[:-1], operand.shape[-1] + 1), None
    with pytest.raises(OperandError, match="must be"):
        node.op.infer(node)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_integer_cell_state_may_be_finer_than_litert_computes(rng, backend):
    model = lstm_model(rng, Lstm(), "integer", "", (BATCH, DEPTH))
    (node,) = model.graphs[0].nodes
    node.op.cell_clip = 0.24
    inputs = random_inputs(model, rng)
    node.inputs[19].quantization = tensor((), I16, 2**-15).quantization
    expected = invoke(open_litert(model, "builtin"), inputs)
    node.inputs[19].quantization = tensor((), I16, 2**-17).quantization
    assert np.ptp(expected[0].astype(int)) > 10
    assert_same(Session(model, backend=backend).run(inputs), expected, steps=1)


def test_an_integer_cell_state_needs_a_power_of_two_scale(rng):
    model = lstm_model(rng, Lstm(), "integer", "", (BATCH, DEPTH))
    model.graphs[0].nodes[0].inputs[19].quantization = tensor((), I16, 3e-4).quantization
    with pytest.raises(ModelError, match=r"LSTM.*power of two"):
        Session(model).prepare()
