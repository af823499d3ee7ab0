"""Which backend gets each operator, and what the user is told."""

import re

import numpy as np
import pytest

from neurun import ConfigError, Session
from neurun.ir.tensor import C64
from neurun.placement.backends import BACKENDS
from tests.support.corpus import corpus_path
from tests.support.models import assert_same, tensor
from tests.support.networks import Net, chain, eight_operators, normal

KEYS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "MAX_POOL_2D": "MaxPool2D",
    "TRANSPOSE_CONV": "TransposeConv",
    "AVERAGE_POOL_2D": "AvgPool2D",
    "INSTANCE_NORM": "InstanceNorm",
    "ADD": "Add",
    "MEAN": "Mean",
}


def on_reference(**settings):
    return [
        each.op for each in Session(eight_operators(), settings=settings).placement if each.backend != "cpu"
    ]


def partly_lowered():
    """No generated backend has complex numbers."""
    net = Net()
    return net.model(net("NEG", net("REAL", net.input((3,), C64), output=np.float32)))


@pytest.fixture
def no_opencl(monkeypatch):
    monkeypatch.setitem(BACKENDS, "opencl", BACKENDS["opencl"]._replace(class_name="Missing"))


@pytest.mark.parametrize("name", KEYS)
def test_a_key_moves_exactly_its_operators(name):
    model, inputs = eight_operators(), [normal(1, 6, 6, 3)]
    session = Session(model, backend="cpu", op_backends={KEYS[name]: "reference"})
    assert [(each.op, each.reason) for each in session.placement if each.backend != "cpu"] == [
        (name, f"OP_BACKEND_{KEYS[name]}")
    ]
    assert [segment.operators for segment in session.segments if segment.backend == "reference"] == [
        (list(KEYS).index(name),)
    ]
    assert_same(session.run(inputs), Session(model, backend="reference").run(inputs), 1e-5)


def test_each_rule_beats_the_one_before():
    settings = {"BACKENDS": "reference"}
    assert len(on_reference(**settings)) == 8
    settings["OP_BACKEND_ALLOPS"] = "ACL_NEON"
    assert on_reference(**settings) == []
    settings["OP_BACKEND_Pool2D"] = "reference"
    assert on_reference(**settings) == ["MAX_POOL_2D", "AVERAGE_POOL_2D"]
    settings["OP_BACKEND_AVERAGE_POOL_2D"] = "cpu"
    assert on_reference(**settings) == ["MAX_POOL_2D"]
    settings["OP_BACKEND_MAP"] = "2=cpu;;4=reference;4=cpu"
    assert on_reference(**settings) == ["AVERAGE_POOL_2D"]


def test_spellings_may_disagree_only_across_sources(monkeypatch):
    with pytest.raises(ConfigError, match="both name CONV_2D"):
        on_reference(OP_BACKEND_Conv2D="cpu", OP_BACKEND_CONV_2D="reference")
    assert on_reference(OP_BACKEND_Conv2D="cpu", OP_BACKEND_CONV_2D="ruy") == []
    monkeypatch.setenv("OP_BACKEND_CONV_2D", "cpu")
    assert on_reference(OP_BACKEND_Conv2D="reference") == ["CONV_2D"]


def test_every_key_that_upstream_has_is_valid():
    text = corpus_path("../spec/config.md").read_text()
    keys = set(re.findall(r"=(\w+)", text[text.index("- Irregular") : text.index("- The 2019")]))
    keys |= set(re.findall(r"(\w+)=", text[text.index("- Irregular") : text.index("- The 2019")]))
    keys |= set(re.findall(r"\w+", text[text.index("CamelCase:") + 10 : text.index("- Irregular")])) - {
        "Unchanged"
    }
    keys |= set(re.findall(r"\w+", text[text.index("The rest:") + 9 : text.index("(Einsum and")]))
    families = "BinaryArithmetic Pool2D Reduce ElementwiseActivation ElementwiseBinary ElementwiseUnary"
    keys |= {*families.split(), "Comparison", "ArgMinMax", "Einsum", "MatrixBandPart", "Attention"}
    keys.add("BCQUnembedding")
    assert len(keys) > 130
    refused = []
    for key in sorted(keys):
        try:
            Session(chain(1), backend="reference", op_backends={key: "reference"})
        except ConfigError:
            refused.append(key)
    assert refused == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"OP_BACKEND_ALLOPS": "npu"}, "OP_BACKEND_ALLOPS: there is no backend 'npu'; choose from cpu"),
        ({"OP_BACKEND_Gather": "trix"}, "no backend 'trix'"),
        ({"OP_BACKEND_Add": "acl_cl"}, "OP_BACKEND_Add: .*opencl.*choose from"),
        ({"OP_BACKEND_Conv2d": "cpu"}, "names no operator; did you mean OP_BACKEND_Conv2D"),
        ({"OP_BACKEND_MAP": "0=cpu=1"}, "OP_BACKEND_MAP holds"),
        ({"OP_BACKEND_MAP": "first=cpu"}, "OP_BACKEND_MAP holds"),
        ({"BACKENDS": "trix;acl_cl"}, "no usable entry"),
        ({"BACKENDS": "cpu,reference"}, "separated by ';'"),
    ],
)
def test_a_demand_that_cannot_be_met_is_an_error(settings, message, no_opencl):
    with pytest.raises(ConfigError, match=message):
        Session(chain(1), settings=settings)


def test_unusable_preferences_are_skipped_with_one_notice(no_opencl):
    session = Session(chain(1), settings={"BACKENDS": "trix;acl_cl;reference;cpu"})
    (notice,) = session.notices
    assert re.match("BACKENDS: skipped trix .* acl_cl ", notice)
    assert session.placement[0][2:4] == ("reference", "BACKENDS")


def test_what_a_backend_lacks_falls_back_unless_strict():
    first, second = Session(partly_lowered(), backend="cpu").placement
    assert (first.backend, second.backend) == ("reference", "cpu")
    assert first.reason.startswith("not on cpu: ")
    for options in ({}, {"op_backends": {"REAL": "cpu"}}, {"op_backends": {0: "cpu"}}):
        with pytest.raises(ConfigError, match=r"cannot run operator 0 \(REAL\).*it can run on reference"):
            Session(partly_lowered(), strict=True, **options).prepare()
    Session(partly_lowered(), strict=True, op_backends={"REAL": "reference"}).prepare()


@pytest.mark.parametrize(
    ("key", "name", "operands"),
    [
        ("Range", "RANGE", [np.int32(0), np.int32(3), np.int32(1)]),
        ("TopKV2", "TOPK_V2", [normal(50)]),
        ("ElementwiseBinary", "FLOOR_MOD", [normal(4), normal(4, seed=1)]),
    ],
)
def test_a_key_that_upstreams_cpu_honours_runs_with_a_notice(key, name, operands):
    net = Net()
    inputs = [net.input(each.shape, each.dtype) for each in operands]
    if name == "TOPK_V2":
        model = net.model(*net(name, *inputs, np.int32(20), outputs=[np.float32, np.int32]))
    else:
        model = net.model(net(name, *inputs, output=tensor((1,), operands[0].dtype), infer=False))
    session = Session(model, op_backends={key: "cpu"})

    assert_same(session.run(operands), Session(model, backend="reference").run(operands))
    (notice,) = session.notices
    assert re.search(f"OP_BACKEND_{key} asks for cpu, which cannot run {name}: .* on reference$", notice)


def test_a_choice_is_answered_with_what_runs_where():
    quiet = Session(eight_operators())
    quiet.prepare()
    assert quiet.notices == []
    keys = {"Add": "reference", "Gather": "reference", 99: "cpu"}
    session = Session(eight_operators(), backend="acl_neon", op_backends=keys)
    session.prepare()
    assert session.notices == [
        "OP_BACKEND_MAP: there is no operator 99; the model has 8",
        "operators: 7 on cpu, 1 on reference; acl_neon is cpu; OP_BACKEND_Add places 1; "
        "OP_BACKEND_Gather places 0; OP_BACKEND_MAP places 0",
    ]


def test_settings_belong_to_one_session(tmp_path):
    assert len(on_reference(BACKENDS="reference")) == 8
    assert on_reference() == []
