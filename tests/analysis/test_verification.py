from dataclasses import replace

import numpy as np
import pytest

import neurun
from benchmarks.cases import random_samples
from benchmarks.wide.net import NONE, Net
from benchmarks.zoo import inflate
from neurun.analysis import verify
from neurun.backend.cpu import CpuBackend
from neurun.compiler.primitives.lowering import lowering_once
from neurun.ir.expr import select
from neurun.ir.primitives import Store
from neurun.ir.tensor import BOOL, I32
from neurun.ops.table import OPERATORS
from neurun.quantization import quantize
from tests.support.corpus import corpus_path
from tests.test_zoo import SKELETONS


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("NEURUN_CACHE", "0")


def plant(monkeypatch, name, change):
    """Spoils an operator's lowering, but only while `cpu` compiles."""
    lower, compile_segment = OPERATORS[name].lower, CpuBackend.compile

    def spoiled(self, node):
        *others, last = lower(self, node)
        return [
            *others,
            replace(last, stores=tuple(Store(view, change(value)) for view, value in last.stores)),
        ]

    def compile_spoiled(*arguments):
        with monkeypatch.context() as meanwhile, lowering_once():  # Not what placing lowered.
            meanwhile.setattr(OPERATORS[name], "lower", spoiled)
            return compile_segment(*arguments)

    monkeypatch.setattr(CpuBackend, "compile", compile_spoiled)


def hundred_operators():
    net = Net()
    x = net.input(1, 8, 8, 16)
    for block in range(25):
        y = net.conv(net.depthwise(x), 16, act=NONE)
        x = net.op("ADD", x, net.op("HARD_SWISH" if block == 15 else "TANH", y))
    return net.model(x)


def verdict_on(model, **options):
    return verify(model, random_samples(model, 1)[0], **options)


def test_a_healthy_model_has_nothing_to_report():
    calls = []
    verdict = verdict_on(hundred_operators(), on_piece=lambda *progress: calls.append(progress))
    assert (verdict.fault, verdict.non_finite, verdict.backends) == (None, None, ["cpu"])
    assert 0 < verdict.rounding < 5e-5
    assert calls[-1][0] == calls[-1][1] <= verdict.kernels < 100


def test_a_planted_fault_is_named_and_its_piece_reproduces_it(monkeypatch):
    plant(monkeypatch, "HARD_SWISH", lambda value: value * 1.01)
    fault = verdict_on(hundred_operators()).fault
    assert (fault.backend, fault.wrong_alone) == ("cpu", [62])
    assert {(61, "CONV_2D"), (62, "HARD_SWISH")} <= set(fault.operators)
    assert len(fault.operators) <= 8
    assert fault.kernel in str(fault) and "Operator 62 is also wrong on its own" in str(fault)

    piece, saved = fault.piece, fault.piece.to_bytes()
    assert verify(saved, piece.inputs, settings=piece.settings).fault.problem == fault.problem
    np.testing.assert_array_equal(
        neurun.Session(saved, backend="reference").run(piece.inputs), piece.expected
    )
    monkeypatch.undo()
    monkeypatch.setenv("NEURUN_CACHE", "0")
    assert verify(saved, piece.inputs, settings=piece.settings).fault is None


def masked_scores(net, x):
    return net.op("ADD", net.dense(x, 16), [0] * 15 + [-1e9])


def table_entries(net, x):
    hot = net.op("CAST", net.op("GREATER", x, 1.0, dtype=BOOL))
    table = np.arange(16 * 16, dtype=np.float32).reshape(16, 16)
    return net.op("CAST", net.op("FULLY_CONNECTED", hot, table, None), dtype=I32)


def energy(net, x):
    return net.op("FULLY_CONNECTED", net.op("RELU", net.op("SUB", x, 2.0)), np.full((4, 16), 0.3), None)


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (masked_scores, lambda value: value + 0.01),
        (table_entries, lambda value: value * 0.9999999),
        (lambda net, x: net.op("SQRT", energy(net, x)), lambda value: select(value > 0, value, -1e-9)),
        (lambda net, x: net.op("GREATER", energy(net, x), 0.0, dtype=BOOL), lambda value: value + 1e-9),
    ],
    ids=["small beside huge", "off by one", "nan", "mask"],
)
def test_an_error_far_below_the_largest_output_is_named(monkeypatch, build, change):
    net = Net()
    model = net.model(build(net, net.input(32, 16)))
    inputs = [np.random.default_rng(0).standard_normal((32, 16), np.float32)]
    assert verify(model, inputs).fault is None
    plant(monkeypatch, "FULLY_CONNECTED", change)
    fault = verify(model, inputs).fault
    assert dict(fault.operators)[fault.wrong_alone[0]] == "FULLY_CONNECTED"


@pytest.mark.parametrize("settings", [{}, {"FP16_ENABLE": "1"}])
@pytest.mark.parametrize(("bits", "block"), [(0, 0), (8, 0), (4, 32)])
def test_lower_precision_raises_no_alarm_and_hides_no_fault(monkeypatch, bits, block, settings):
    net = Net()
    x = net.input(48, 128)
    for _ in range(3):
        x = net.op("TANH", net.dense(net.layer_norm(x), 128, bits=bits, block=block))
    model = net.model(x, net.op("ARG_MAX", x, 1, dtype=I32, output_type=2))
    assert verdict_on(model, settings=settings).fault is None
    plant(monkeypatch, "FULLY_CONNECTED", lambda value: value * 1.05)
    assert "FULLY_CONNECTED" in dict(verdict_on(model, settings=settings).fault.operators).values()


def test_the_placement_decides_what_is_checked(monkeypatch):
    plant(monkeypatch, "HARD_SWISH", lambda value: value * 1.01)
    net = Net()
    model = net.model(net.op("HARD_SWISH", net.dense(net.input(1, 8), 8)))
    moved = verdict_on(model, op_backends={"HARD_SWISH": "reference"})
    assert moved.fault is None and moved.kernels
    assert verdict_on(model, backend="reference").kernels == 0


def test_one_step_in_a_quantised_kernel_is_a_fault(monkeypatch):
    net = Net()
    model = net.model(net.dense(net.pool("MAX", net.conv(net.input(1, 8, 8, 4), 8), 2, 2), 4))
    model = quantize(model, "int8", random_samples(model, 2)).model
    assert verdict_on(model).fault is None
    plant(monkeypatch, "MAX_POOL_2D", lambda value: value | 1)
    assert verdict_on(model).fault.wrong_alone == [1]


def spoil_segments(monkeypatch, condition):
    """Doubles the outputs of the segments whose operators' names meet a condition."""
    compile_segment = CpuBackend.compile

    def spoiled(self, graph, progress=None):
        if condition([node.op.name for node in graph.nodes]):
            last = graph.nodes[-1]
            inner = replace(last.output)
            doubling = replace(last, op=OPERATORS["ADD"](), inputs=[inner, inner])
            graph = replace(graph, nodes=[*graph.nodes[:-1], replace(last, outputs=[inner]), doubling])
        return compile_segment(self, graph, progress)

    monkeypatch.setattr(CpuBackend, "compile", spoiled)


def test_a_fault_that_needs_the_fusion(monkeypatch):
    spoil_segments(monkeypatch, lambda names: names[-2:] == ["FULLY_CONNECTED", "ABS"])
    net = Net()
    fault = verdict_on(net.model(net.op("ABS", net.dense(net.input(4, 16), 16)))).fault
    assert (fault.operators, fault.wrong_alone) == ([(0, "FULLY_CONNECTED"), (1, "ABS")], [])


def test_a_fault_between_pieces_is_found_by_prefixes(monkeypatch):
    spoil_segments(monkeypatch, lambda names: len(names) >= 4)
    net = Net()
    x = net.input(1, 16)
    for _ in range(7):
        x = net.dense(x, 16)
    fault = verdict_on(net.model(x)).fault
    assert (fault.operators, len(fault.piece.graph.nodes)) == ([(3, "FULLY_CONNECTED")], 4)
    assert "only after the kernels before it" in fault.problem


def test_a_piece_that_does_not_compile_is_a_fault(monkeypatch):
    spoil_segments(monkeypatch, lambda names: len(names) == 1 and names[1])
    net = Net()
    fault = verdict_on(net.model(net.dense(net.dense(net.input(1, 16), 16), 16))).fault
    assert fault.operators == [(0, "FULLY_CONNECTED")]
    assert "does not compile alone" in fault.problem


def test_the_first_value_that_is_not_finite():
    net = Net()
    model = net.model(net.op("SIN", net.op("LOG", net.op("SUB", net.input(3), 1.0))))
    verdict = verify(model, [np.float32([0, 2, 3])])
    assert verdict.fault is None
    assert verdict.non_finite[:5] == (1, "LOG", "log1_0", "NaN", 1)
    assert verdict.non_finite.piece.inputs[0].tolist() == [-1, 1, 2]
    assert verify(model, [np.float32([1, 2, 3])]).non_finite.kind == "infinity"
    assert "is in an input" in str(verify(model, [np.float32([np.nan, 2, 3])]).non_finite)


def test_an_infinite_mask_counts_only_if_it_reaches_an_output_or_makes_a_nan():
    def found(last, scores, mask):
        net = Net()
        masked = net.op("ADD", net.op("ADD", net.input(1, 3), np.float32(mask)), 1.0)
        return verify(net.model(net.op(last, masked)), [np.float32([scores])]).non_finite

    hidden = [0, -np.inf, 0]
    assert found("EXP", [1, 2, 3], hidden) is None
    assert found("EXP", hidden, [1, 2, 3]) is None
    assert found("ABS", [1, 2, 3], hidden)[:2] == (0, "ADD")
    assert found("ABS", hidden, [1, 2, 3]).operator is None
    assert found("SIN", [1, 2, 3], hidden)[:4] == (2, "SIN", "sin2_0", "NaN")


def test_a_nan_on_one_backend_only_is_a_fault(monkeypatch):
    plant(monkeypatch, "ABS", lambda value: value * np.nan)
    net = Net()
    verdict = verdict_on(net.model(net.op("ABS", net.input(3))))
    assert verdict.non_finite is None
    assert "holds nan" in verdict.fault.problem


@pytest.mark.parametrize(
    "name", ["packages/while_dynamic", "packages/two_tflites", "tflite/trained/trained_lstm.tflite"]
)
def test_control_flow_joined_models_and_state(name):
    verdict = verdict_on(corpus_path(name))
    assert verdict.fault is None and verdict.kernels


def test_a_healthy_zoo_model():
    (skeleton,) = (each for each in SKELETONS if each.stem == "mobilenet_v3_f32")
    verdict = verdict_on(bytes(inflate.inflate(skeleton)))
    assert (verdict.fault, verdict.non_finite) == (None, None)
    assert verdict.kernels > 20
