from unittest import mock

import numpy as np
import pytest

from neurun import InputError, LimitError, NeurunError, RunError, Session, system
from neurun.backend.cpu.codegen.gemm.kernel import GemmKernel
from neurun.backend.cpu.codegen.gemm.masking import row_mask
from neurun.compiler.lengths.padding import _PaddingSpecializer
from neurun.frontend.circle.writer import write_model
from neurun.ir.tensor import BOOL, F32, I32, I64
from neurun.plan.capacity import capacity_of
from tests.support import lengths
from tests.support.lengths import EXACT, PADDED, OpenBuilder, classifier, encoder, of_sequence
from tests.support.models import assert_same
from tests.support.opencl import opencl_backend


class Counting(Session):
    """Counts the segments that it compiles."""

    def __init__(self, model, **options):
        self.compiled = 0
        super().__init__(model, progress=self._count, **options)

    def _count(self, done, total):
        self.compiled += done == total


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(F32)


def words(*shape):
    return np.random.default_rng(shape).integers(1, lengths.WORDS + 1, shape, I32)


def hold(session, model, inputs, tolerance=2e-5):
    expected = Session(model, backend="reference").run(inputs)
    assert_same(session.run(inputs), expected, tolerance)
    assert [each.shape for each in session.outputs] == [each.shape for each in expected]
    assert [each.shape for each in session.inputs] == [each.shape for each in inputs]


def test_capacities_waste_little():
    for size in range(2, 5000):
        assert size <= capacity_of(size) < size * (2 if size <= 128 else 1.5)


def test_encoder_at_every_length():
    model = encoder()
    session = Counting(model, strict=True)
    for length in [*range(2, 35), 47, 48, 49, 63, 64, 65, 128, 129, 512]:
        hold(session, model, [words(1, length)])
    assert session.compiled == 5
    for shape in [(1, 1), (1, lengths.POSITIONS), (3, 5), (4, 31), (3, 3)]:
        hold(session, model, [words(*shape)])


@pytest.mark.parametrize("name", PADDED)
def test_padding_never_shows(name):
    model = of_sequence(PADDED[name])
    session = Counting(model, strict=True)
    for length in (31, 2, 32, 15, 16, 17):
        hold(session, model, [floats(1, length, 6)])
    assert session.compiled == 1


@pytest.mark.parametrize("name", EXACT)
def test_what_cannot_be_padded_is_compiled_for_its_size(name):
    model = of_sequence(EXACT[name])
    session = Session(model)
    for length in (5, 32, 40):
        hold(session, model, [floats(1, length, 6)])


@pytest.mark.parametrize("name", ["sum", "heads in rows", "length as data"])
def test_empty_single_and_very_long(name):
    model = of_sequence(PADDED[name])
    session = Session(model)
    for length in (0, 1, 100_001):
        hold(session, model, [floats(1, length, 6)])


@pytest.mark.parametrize("seed", range(24))
def test_random_chains(seed):
    model = lengths.random_chain(seed)
    session, oracle = Session(model), Session(model, backend="reference")
    for shape in [(3, 5), (4, 32), (3, 3)]:
        inputs = [floats(*shape, 4)]
        try:
            expected = oracle.run(inputs)
        except NeurunError as error:
            with pytest.raises(type(error)):
                session.run(inputs)
        else:
            np.testing.assert_allclose(session.run(inputs)[0], expected[0], 1e-3, 1e-3, strict=True)


def test_bytes_depend_on_neither_history_nor_threads_nor_cache(tmp_path):
    model, settings = write_model(encoder(256)), {"NEURUN_CACHE": 1, "NEURUN_CACHE_DIR": tmp_path}
    used = Counting(model, threads=1, settings=settings)
    used.run([words(1, 32)])
    with pytest.raises(RunError, match="GATHER"):
        used.run([words(1, 30) + lengths.WORDS])
    warm = Counting(model, threads=1, settings=settings)
    sessions = [used, warm, Session(model, threads=2, settings={"NEURUN_CACHE": 0})]
    for length in (13, 29, 3):
        first, *others = (session.run([words(1, length)]) for session in sessions)
        for other in others:
            assert_same(other, first)
    assert (used.compiled, warm.compiled) == (1, 0)


@pytest.mark.parametrize(
    "model", [encoder(), of_sequence(PADDED["quantised"]), of_sequence(PADDED["hybrid"])]
)
def test_products_with_weights_skip_the_padding(model, monkeypatch):
    masks = []

    def emit(kernel, frame, emit=GemmKernel.emit):
        masks.extend([row_mask(kernel.primitive)] if kernel.shared_bytes else [])
        emit(kernel, frame)

    monkeypatch.setattr(GemmKernel, "emit", emit)
    session = Session(model)
    session.prepare([(1, 9, *session.inputs[0].shape[2:])])
    assert masks and all(masks)


def test_an_earlier_nan_does_not_linger():
    model = of_sequence(PADDED["gram"])
    session = Session(model)
    assert np.isnan(session.run([np.full((1, 32, 6), np.nan, F32)])[0]).all()
    hold(session, model, [floats(1, 7, 6)])


def test_a_heavy_batch_runs_item_by_item():
    model = classifier()
    session, images = Counting(model, strict=True), floats(9, 32, 32, 32)
    singles = np.concatenate([session.run([image[None]])[0] for image in images])
    for batch in (2, 3, 9):
        hold(session, model, [images[:batch]])
        assert_same(session.run([images[:batch]]), [singles[:batch]])
    assert session.compiled == 1


def test_a_light_batch_is_padded():
    model = classifier(8, 4)
    session = Counting(model, strict=True)
    for batch in (5, 8, 7):
        hold(session, model, [floats(batch, 8, 8, 4)])
    assert session.compiled == 1


def test_items_that_meet_are_not_run_apart():
    net = OpenBuilder()
    x = net("CONV_2D", net.open(-1, 32, 32, 32), net.weights(32, 3, 3, 32), None, stride_w=1, stride_h=1)
    model = net.model(net("SUB", x, net("MEAN", x, [0])))
    hold(Session(model), model, [floats(3, 32, 32, 32)])


@pytest.mark.parametrize("length", [20, 33])
def test_sizes_that_a_model_cannot_take_are_still_refused(length):
    for body in (
        lambda net, x, n: net("ADD", x, net.weights(32, 6)),
        lambda net, x, n: net("RESHAPE", x, [32, 6]),
    ):
        with pytest.raises(InputError):
            Session(of_sequence(body)).run([floats(1, length, 6)])
    with pytest.raises(NeurunError, match="GATHER"):
        Session(encoder()).run([words(1, lengths.POSITIONS + length)])


def test_the_rest_of_a_session_works_at_a_capacity():
    model, ids = encoder(), words(1, 9)
    session = Session(model)
    session.prepare([ids.shape])
    assert [each.shape for each in session.outputs] == [(1, 9, 64), (1, 64)]
    assert session.input_ranges() == [(1, lengths.WORDS)]
    assert {each.backend for each in session.placement if each.ran} == {"cpu"}
    assert any(each.flops for each in session.profile([ids]))
    out = [np.empty(each.shape, F32) for each in session.outputs]
    session.run([ids], out)
    assert_same(out, session.run([ids]))
    assert_same([session.intermediates([ids])[-1].value], out[1:], 2e-5)


def test_on_opencl():
    opencl_backend()
    model = encoder(8, 2)
    session = Session(model, backend="opencl", strict=True)
    for length in (32, 7):
        hold(session, model, [words(1, length)])
        assert {each.backend for each in session.placement if each.ran} == {"opencl"}


@pytest.mark.parametrize("executor", ["Dataflow", "Parallel"])
def test_across_backends(executor):
    model = encoder(8, 2)
    session = Session(model, op_backends={"SOFTMAX": "reference"}, settings={"EXECUTOR": executor})
    hold(session, model, [words(3, 7)])
    assert {each.op for each in session.placement if each.backend == "reference"} == {"SOFTMAX"}


def test_a_passing_lack_of_memory_is_not_remembered_as_a_reason_not_to_pad(tmp_path, monkeypatch):
    model = write_model(of_sequence(PADDED["sum"]))
    settings, padded = {"NEURUN_CACHE": 1, "NEURUN_CACHE_DIR": tmp_path}, _PaddingSpecializer.padded

    def with_no_room(*arguments):
        with mock.patch.object(system, "private_memory", side_effect=MemoryError):
            return padded(*arguments)

    with monkeypatch.context() as patch, pytest.raises(LimitError, match="out of memory"):
        patch.setattr(system, "_ulimits", lambda: [system.MemoryLimit(1 << 40, "raise it")])
        patch.setattr(_PaddingSpecializer, "padded", with_no_room)
        Session(model, settings=settings).run([floats(1, 3, 6)])
    session = Counting(model, settings=settings)
    for length in (3, 4):
        session.run([floats(1, length, 6)])
    assert session.compiled == 1


def test_exact_shapes_can_be_asked_for():
    session = Counting(of_sequence(PADDED["sum"]), settings={"NEURUN_EXACT_SHAPES": 1})
    for length in (3, 4):
        session.run([floats(1, length, 6)])
    assert session.compiled == 2


def test_shapes_that_depend_on_data_stay_on_generated_code(tmp_path):
    net = OpenBuilder()
    scores, rows = net.input([80]), net.input([80, 6])
    chosen = net("GATHER_ND", rows, net("WHERE", net("GREATER", scores, 0.0, output=BOOL), output=I64))
    mapped = net("FULLY_CONNECTED", chosen, net.weights(8, 6), None)
    model = write_model(net.model(mapped, net("SUM", net("EXP", mapped), [0])))
    settings = {"NEURUN_CACHE": 1, "NEURUN_CACHE_DIR": tmp_path}
    sessions = [Counting(model, settings=settings) for _ in range(3)]
    for session in sessions:
        for count in (7, 0, 1, 32, 33, 20, 64):
            inputs = [np.where(np.arange(80) < count, 1, -1).astype(F32), floats(80, 6)]
            assert_same(session.run(inputs), Session(model, backend="reference").run(inputs), 2e-5)
        assert [each.op for each in session.placement if each.backend != "cpu"] == ["WHERE"]
    assert [each.compiled for each in sessions] == [3, 0, 0]
