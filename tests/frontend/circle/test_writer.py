import numpy as np
import pytest

from neurun.errors import UnsupportedError
from neurun.frontend.circle import read_model, write_model, writer
from neurun.ir.graph import Graph, Model, Signature
from neurun.ir.tensor import F16, F32, I8, STRING, U8, Quantization, Tensor
from neurun.ops.movement.joining import Concatenation
from tests.support.corpus import corpus_path, model_files
from tests.support.litert import open_litert, run_litert
from tests.support.models import assert_same, random_inputs, single_op_model, tensor

BLOCKS = Quantization.of(F16.type(0.25) * np.arange(1, 5).reshape(2, 2), block=32)
NIBBLES = (np.arange(128, dtype=I8) % 15 - 8).reshape(2, 64)


@pytest.mark.parametrize(
    ("values", "storage", "quantization"),
    [
        (np.int8([-8, 7, 3]), "int4", Quantization.of([1, 2, 3], [0, 1, -1])),
        (np.uint8([15, 0, 3]), "uint4", None),
        (np.int8([-2, 1, 0, -1, 1]), "int2", None),
        (np.float32([1.5, -256]), "bfloat16", None),
        (np.array([[b"", b"a\0b"]], STRING), "", None),
        (np.array(2 + 1j, np.complex64), "", None),
        (NIBBLES, "ggml_q4_0", BLOCKS),
        (NIBBLES * 9, "ggml_q8_0", BLOCKS),
        (NIBBLES, "int4", BLOCKS),
        (NIBBLES.view(U8), "", Quantization.of([[0.1], [0.3]], [[5], [7]], block=64)),
    ],
)
def test_constants_come_back_as_they_were(values, storage, quantization):
    original = Tensor(values.shape, values.dtype, "naïve", quantization, values, storage=storage)
    (read,) = read_model(write_model(Model([Graph([], [original], [])]))).graphs[0].outputs
    assert_same([read.data], [values])
    assert (read.name, read.storage, read.quantization is None) == ("naïve", storage, quantization is None)
    if quantization:
        np.testing.assert_equal(vars(read.quantization), vars(quantization))


def test_signatures_and_unknown_dimensions():
    first, second = tensor((1, 3), signature=(-1, 3), name="a"), tensor((), name="b")
    model = Model([Graph([], [], []), Graph([first, second], [second, first], [])])
    model.signatures = {"swap": Signature(1, {"y": 1, "x": 0}, {"out": 1})}
    read = read_model(write_model(model))
    assert (read.signatures, read.graphs[1].inputs[0].signature) == (model.signatures, (-1, 3))


def test_large_constants_follow_the_flatbuffer(monkeypatch):
    model = single_op_model(Concatenation(), tensor((1,)), [1.0, 2.0, 3.0], [4.0])
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
    data = write_model(model, b"TFL3")
    assert data.endswith(np.float32(4).tobytes())
    assert run_litert(data, [np.zeros(1, F32)])[0].tolist() == [0, 1, 2, 3, 4]
    assert read_model(data).graphs[0].nodes[0].inputs[1].data.tolist() == [1, 2, 3]


def test_writing_what_was_read_loses_nothing_that_is_read():
    written = 0
    for name in model_files():
        try:
            data = write_model(read_model(corpus_path(name).read_bytes()))
        except UnsupportedError:
            continue
        assert write_model(read_model(data)) == data, name
        written += 1
    assert written == 353


@pytest.mark.parametrize(
    "name", ["kws_int8", "trained_lstm_int8", "hand_recrop", "ssd_mobilenet_v1_coco_uint8"]
)
def test_litert_runs_a_rewritten_model_as_the_original(name):
    original = corpus_path(f"tflite/trained/{name}.tflite").read_bytes()
    model = read_model(original)
    inputs = random_inputs(model, np.random.default_rng(0))
    assert_same(run_litert(model, inputs, "builtin"), run_litert(original, inputs, "builtin"))
    assert open_litert(model).get_signature_list() == open_litert(original).get_signature_list()
