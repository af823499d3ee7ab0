"""`nnpkg diff`, `verify`, `inspect`, `pack`, `backends` and `cache`, end to end."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from neurun.ir.tensor import I8
from tests.support.commands import (
    SAMPLE,
    SAMPLE_EXPECTED,
    SAMPLE_INPUT,
    custom_model,
    error_of,
    load_h5,
    negation,
    op,
    run,
    save_h5,
    save_model,
)
from tests.support.models import Builder, assert_same, single_op_model, tensor

X = np.arange(6, dtype=np.float32).reshape(2, 3)

# Gives ABS the kernel of NEG, and leaves its reference alone.
PLANTED_FAULT = """
from neurun.ops.table import OPERATORS
from neurun.ir.graph import Node

def lower(self, node):
    wrong = OPERATORS["NEG"]()
    return wrong.lower(Node(wrong, node.inputs, node.outputs, node.index))

OPERATORS["ABS"].lower = lower
"""


def printed_json(*words, **keywords):
    return json.loads(run("nnpkg", *words, "--json", **keywords).stdout)


def test_help_lists_every_subcommand():
    text = run("nnpkg", "--help").stdout

    assert all(
        f"  {name} " in text for name in ("diff", "test", "verify", "inspect", "pack", "backends", "cache")
    )
    assert "tset" in error_of("nnpkg", "tset", status=1)


def test_diff():
    save_h5("a.h5", X, np.int8([1, 2]))
    np.savez("b.npz", X + np.float32(1e-4), np.int8([1, 3]))

    assert "XNNPACK" in run("nnpkg", "diff", "a.h5", "b.npz", status=3).stdout
    report = printed_json("diff", "a.h5", "b.npz", "--steps", 1)
    assert [output["largest_error"] for output in report["outputs"]] == pytest.approx([1e-4, 1], rel=0.01)
    assert "Cannot find" in error_of("nnpkg", "diff", "a.h5", "c.h5", status=1)


def test_diff_names_the_outputs_of_a_golden_file():
    features, summary = load_h5(SAMPLE_EXPECTED)
    np.savez("named.npz", summary=summary, features=features)

    assert "output 1 'summary': matches" in run("nnpkg", "diff", "named.npz", SAMPLE_EXPECTED).stdout


def test_files_without_tensors_never_pass():
    assert "no tensors" in run("nnpkg", "diff", save_h5("a.h5"), save_h5("b.h5"), status=3).stdout


def test_verify_names_a_planted_fault_and_the_saved_piece_reproduces_it():
    rng, b = np.random.default_rng(0), Builder()
    x = b.input((4, 8))
    for index in range(100):
        weights = np.linalg.qr(rng.standard_normal((8, 8)))[0].astype(np.float32)
        x = b.add(op("ABS"), x) if index == 57 else b.add(op("FULLY_CONNECTED"), x, weights, None)
    save_model("m.circle", b.model(x))
    Path("fault.py").write_text(PLANTED_FAULT)
    faulty = {"NEURUN_CACHE": 0, "status": 3}

    assert "No fault in" in run("nnpkg", "verify", "m.circle").stdout
    fault = printed_json("verify", "m.circle", "--plugin", "fault.py", "--save", "piece", **faulty)["fault"]

    assert (fault["backend"], fault["wrong_alone"]) == ("cpu", [57])
    assert [57, "ABS"] in fault["operators"]
    assert sum(printed_json("inspect", "piece")["operators"].values()) <= 3
    run("nnpkg", "test", "piece", "--plugin", "fault.py", **faulty)
    assert "ABS" in run("nnpkg", "verify", "piece", "--plugin", "fault.py", **faulty).stdout
    run("nnpkg", "test", "piece")
    assert "exists" in error_of("nnpkg", "verify", "m.circle", "--save", "piece", status=1)


def test_verify_finds_the_first_nan():
    b = Builder()
    save_model("m.circle", b.model(b.add(op("ABS"), b.add(op("SQRT"), b.add(op("NEG"), b.input((2, 3)))))))

    found = printed_json("verify", "m.circle", "--load", save_h5("in.h5", X), status=3)

    assert (found["fault"], found["non_finite"]["op"], found["non_finite"]["count"]) == (None, "SQRT", 5)


def test_verify_never_passes_reference_against_itself():
    assert "nothing" in error_of("nnpkg", "verify", SAMPLE, "--backend", "reference", status=1)


def test_inspect():
    x = tensor((1, 4), I8, scale=0.5, zero_point=-3, signature=(-1, 4))
    save_model("m.circle", single_op_model(op("ADD"), x, x))

    text = run("nnpkg", "inspect", "m.circle").stdout
    described = printed_json("inspect", "m.circle")

    assert "[1, 4], declared [-1, 4]  scale 0.5, zero point -3" in text
    assert "cpu: runs every operator" in text
    assert described["inputs"][0]["quantization"] == {"scales": [0.5], "zero_points": [-3], "axis": 0}
    assert (described["outputs"][0]["dtype"], described["operators"]) == ("int8", {"ADD": 1})


def test_inspect_says_what_a_backend_cannot_run():
    save_model("m.circle", custom_model("Same"))
    Path("plugin.py").write_text("import neurun\nneurun.register_operator('Same', lambda x: x)")

    text = run("nnpkg", "inspect", "m.circle", "--plugin", "plugin.py").stdout

    assert "cpu: cannot run 1 operator\n  Same @0: " in text


def test_pack_writes_what_model2nnpkg_writes():
    save_model("net.v2.circle", negation())
    Path("a.cfg").write_text("BACKENDS=reference\n")

    assert run("nnpkg", "pack", "-o", "out", "-c", "a.cfg", "-m", "net.v2.circle").stdout == "out/net.v2\n"

    assert json.loads(Path("out/net.v2/metadata/MANIFEST").read_text()) == {
        **{"major-version": "1", "minor-version": "2", "patch-version": "0"},
        **{"configs": ["a.cfg"], "models": ["net.v2.circle"], "model-types": ["circle"]},
    }
    assert "reference" in run("nnpackage_run", "out/net.v2").stderr
    assert "--force" in error_of("nnpkg", "pack", "-o", "out", "net.v2.circle", status=1)


def test_pack_with_goldens_as_a_zip():
    run("nnpkg", "pack", SAMPLE / "eight_ops.circle", "--zip", "-p", "p", "--load", SAMPLE_INPUT)

    zipfile.ZipFile("p.nnpkg").extractall("unzipped")
    assert_same(load_h5("unzipped/metadata/tc/expected.h5"), load_h5(SAMPLE_EXPECTED), 1e-5)
    run("nnpkg", "test", "p.nnpkg")


def test_pack_connects_several_models():
    def side(new, original):
        return {"new-indices": new, "org-indices": original}

    # The original graph is t9 = t1 - (-t0), cut at t5 = -t0.
    parts = {
        "head": (negation(), [0, -1], [-1], side([0], [0]), side([1], [5])),
        "tail": (
            single_op_model(op("SUB"), tensor((2, 3)), tensor((2, 3))),
            *([-1, 0], [2], side([0, 1], [1, 5]), side([2], [9])),
        ),
    }
    for name, (model, whole_inputs, whole_outputs, inputs, outputs) in parts.items():
        save_model(f"{name}.circle", model)
        whole = {"inputs": side(whole_inputs, [0, 1]), "outputs": side(whole_outputs, [9])}
        info = {"org-model-io": whole, "new-model-io": {"inputs": inputs, "outputs": outputs}}
        Path(f"{name}.json").write_text(json.dumps(info))
    save_h5("in.h5", X, X * X)

    run("nnpkg", "pack", "head.circle", "tail.circle", "-i", "head.json", "-i", "tail.json", "-l", "in.h5")

    assert_same(load_h5("head/metadata/tc/expected.h5"), [X * X + X])
    assert "--io-info" in error_of("nnpkg", "pack", "head.circle", "tail.circle", status=1)


def test_backends_says_what_to_install(tmp_path):
    listed = {each["name"]: each for each in printed_json("backends", OCL_ICD_VENDORS=tmp_path)}

    assert listed["cpu"]["available"]
    assert "acl_neon" in listed["cpu"]["aliases"]
    assert not listed["opencl"]["available"]
    assert "install" in listed["opencl"]["problem"]


def test_cache(tmp_path):
    own = {"NEURUN_CACHE_DIR": tmp_path / "cache"}
    run("nnpackage_run", save_model("m.circle", negation()), **own)

    used = printed_json("cache", **own)

    assert used["directory"].startswith(str(tmp_path / "cache"))
    assert used["entries"] > 0 < used["bytes"]
    assert "entries: 0\n" in run("nnpkg", "cache", "clear", **own).stdout
