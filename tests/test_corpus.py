"""Runs every model of the public corpus, against its published outputs or else LiteRT's.

`CORPUS_BACKENDS` names the backends. `opencl` is slow to compile, and is left to `make test-opencl`.
"""

import functools
import gzip
import json

import flatbuffers
import h5py
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tflite

from neurun import ModelError, Session
from tests.support.corpus import (
    assert_heavy_work_ran_on,
    chosen_backends,
    corpus_path,
    model_files,
    random_session_inputs,
)
from tests.support.litert import invoke, open_litert
from tests.support.models import assert_same

REFUSED = {
    "packages/FillFrom/FillFrom.tflite": "unsupported operators: FillFrom",
    "tflite/trained/audio_preprocessor_int8.tflite": "unsupported operators: SignalEnergy, .*SignalWindow",
}
NO_ORACLE = {"circle/models/while_000.circle", "tflite/trained/person_detect.tflite"}
"""LiteRT refuses these. The first must run, and the second is checked by its labels."""

DISPUTED = {"fully_connected_float_weights_quantized_int8.circle", "s16_fully_connected.circle"}
"""No runtime reproduces what was published for these, so they are compared with LiteRT."""

WRONG_IN_LITERT = {
    f"tflite/litert/static_w8_a16_quantized_{name}_einsum.tflite" for name in ("attn_vec", "k", "q")
}
"""Its BATCH_MATMUL gives only zeros for weights with a scale for each channel."""

NEED_DEFAULT_KERNELS = {"tflite/trained/selfie_segmentation.tflite"}


@pytest.fixture(params=chosen_backends("reference cpu srcn"))
def backend(request):
    return request.param


@functools.cache
def published(folder):
    path = folder / "expected.jsonl.gz"
    rows = map(json.loads, gzip.decompress(path.read_bytes()).splitlines()) if path.exists() else ()
    return {row["model"]: row for row in rows if row["model"] not in DISPUTED}


def as_tflite(path):
    """LiteRT opens a circle file once it has tflite's identifier and version."""
    if path.suffix == ".tflite":
        return path.read_bytes()
    model, builder = tflite.ModelT.InitFromPackedBuf(path.read_bytes()), flatbuffers.Builder()
    model.version = 3
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def assert_close(outputs, expected):
    """The corpus's own rule for its published outputs."""
    for got, wanted in zip(outputs, expected, strict=True):
        assert got.shape == wanted.shape
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
        else:
            assert_same([got], [wanted], steps=got.dtype.itemsize <= 2)


def is_hybrid(session):
    """Whether an operator takes floats and quantised weights; LiteRT then quantises the floats too."""
    return any(
        node.op.name not in ("DEQUANTIZE", "EMBEDDING_LOOKUP")
        and any(each.dtype.kind == "f" for each in node.inputs[:2])
        and any(each.quantization for each in node.inputs)
        for graph in session.models[0].graphs
        for node in graph.nodes
    )


def assert_like_litert(session, outputs, expected):
    operators = {each.op for each in session.placement}
    if "TFLite_Detection_PostProcess" in operators:
        outputs, expected = detections(outputs), detections(expected)
    assert_same(outputs, expected, 0.02 if is_hybrid(session) else 1e-4)


def detections(outputs):
    """In an order that does not depend on how equal scores were ranked."""
    boxes, classes, scores, count = (each[0] for each in outputs)
    rows = np.column_stack([-scores, classes, boxes])[: int(count)]
    return [np.float32(sorted(rows.tolist())), count]


def exact_product(session, source):
    """For a model that reshapes, multiplies by constant weights and reshapes again."""
    (node,) = (node for node in session.models[0].graphs[0].nodes if node.op.name == "BATCH_MATMUL")
    left, right = node.inputs
    product = source.reshape(left.shape).astype(float) @ (
        right.data * right.quantization.scales.astype(float)
    )
    steps = np.rint(product * left.quantization.scale / node.output.quantization.scale)
    return steps.clip(-(2**15), 2**15 - 1).astype(np.int16).reshape(session.outputs[0].shape)


@pytest.mark.parametrize("name", [name for name in model_files() if name not in REFUSED])
def test_model(name, backend):
    path, rng = corpus_path(name), np.random.default_rng(0)
    with Session(path, backend=backend) as session:
        session.prepare()
        if case := published(path.parent).get(path.name):
            pairs = zip(filter(None, case["inputs"]), session.inputs, strict=True)
            outputs = session.run(
                [np.array(values, info.dtype).reshape(info.shape) for values, info in pairs]
            )
            pairs = zip(case["outputs"], outputs, strict=True)
            assert_close(outputs, [np.array(values, got.dtype).reshape(got.shape) for values, got in pairs])
        elif name in WRONG_IN_LITERT:
            inputs = random_session_inputs(session, rng)
            assert not invoke(open_litert(as_tflite(path)), inputs)[0].any()
            assert_same(session.run(inputs), [exact_product(session, *inputs)], steps=1)
        elif name in NO_ORACLE:
            assert all(np.isfinite(each).all() for each in session.run(random_session_inputs(session, rng)))
        else:
            oracle = open_litert(as_tflite(path), "default" if name in NEED_DEFAULT_KERNELS else "reference")
            for _ in range(2):  # The second run sees the state that the first one left.
                inputs = random_session_inputs(session, rng)
                assert_like_litert(session, session.run(inputs), invoke(oracle, inputs))
        assert_heavy_work_ran_on(session, backend)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_model(name):
    with pytest.raises(ModelError, match=REFUSED[name]):
        Session(corpus_path(name)).prepare()


def test_the_corpus_is_whole():
    assert len(model_files()) == 355


@pytest.mark.parametrize("name", model_files("multi-signature"))
def test_every_signature(name, backend):
    oracle = open_litert(corpus_path(name).read_bytes())
    for key in oracle.get_signature_list():
        with Session(corpus_path(name), backend=backend, signature=key) as session:
            session.prepare()
            inputs = random_session_inputs(session, np.random.default_rng(0))
            signature = session.models[0].signatures[key]
            expected = oracle.get_signature_runner(key)(
                **{n: inputs[at] for n, at in signature.inputs.items()}
            )
            outputs = session.run(inputs)
            assert_like_litert(
                session, [outputs[signature.outputs[each]] for each in expected], expected.values()
            )


def stored_tensors(path):
    with h5py.File(path) as file:
        arrays = [file["value"][str(index)][()] for index in range(len(file["value"]))]
    return [each.astype(each.dtype.newbyteorder("=")) for each in arrays]


@pytest.mark.parametrize(
    "name",
    [f"packages/{name}" for name in ("if_dynamic", "while_dynamic", "two_tflites")]
    + [f"tico/{name}" for name in ("instance_norm", "rms_norm", "transpose_conv")],
)
def test_package_with_a_test_case(name, backend):
    case = corpus_path(name) / "metadata/tc"
    with Session(corpus_path(name), backend=backend) as session:
        assert_close(session.run(stored_tensors(case / "input.h5")), stored_tensors(case / "expected.h5"))


@pytest.mark.parametrize(
    ("model", "sample", "convert", "label"),
    [
        ("micro_speech_quantized", "speech_yes", np.asarray, 2),
        ("micro_speech_quantized", "speech_no", np.asarray, 3),
        ("person_detect", "person_96_gray", np.asarray, 1),
        ("person_detect", "no_person_96_gray", np.asarray, 0),
        ("vww_96_float", "grace_hopper_96", lambda image: image / np.float32(255), 1),
        ("vww_96_int8", "grace_hopper_96", lambda image: (image - 128).view(np.int8), 1),
        ("mobilenet_v1_0.25_128_quant", "grace_hopper_128", np.asarray, 401),
    ],
)
def test_labelled_input(model, sample, convert, label, backend):
    with Session(corpus_path(f"tflite/trained/{model}.tflite"), backend=backend) as session:
        values = convert(np.load(corpus_path(f"inputs/{sample}.npy"))).reshape(session.inputs[0].shape)
        assert session.run([values])[0].argmax() == label


def test_the_detector_finds_a_person_and_a_tie(backend):
    path = corpus_path("tflite/trained/ssd_mobilenet_v1_coco_uint8.tflite")
    image = np.load(corpus_path("inputs/grace_hopper_300.npy")).reshape(1, 300, 300, 3)
    with Session(path, backend=backend) as session:
        outputs = session.run([image])
        assert outputs[1][0, :2].tolist() == [0, 31]
        assert_like_litert(session, outputs, invoke(open_litert(path.read_bytes()), [image]))
