import json
from pathlib import Path

import numpy as np
import pytest

from neurun.ir.tensor import F32, I8
from tests.support.commands import error_of, op, run, save_model
from tests.support.models import Builder, tensor

HOSTILE = '</title><script>alert("x")</script>'


def network(factor=2.0, quantized=False):
    b = Builder()
    x = b.input((1, 64))
    if quantized:
        x = b.add(op("QUANTIZE"), x, output=tensor((), I8, scale=0.06))
        x = b.add(op("DEQUANTIZE"), x, output=F32)
    x = b.add(op("ABS"), x, output=tensor(name="first"))
    x = b.add(op("MUL"), x, [factor], output=tensor(name=HOSTILE))
    return b.model(b.add(op("NEG"), x, output=tensor(name="last")))


@pytest.fixture(autouse=True)
def models(in_scratch_folder):
    save_model("a.circle", network())
    save_model("twin.circle", network(quantized=True))
    save_model("spoiled.circle", network(3.0, quantized=True))


def test_a_spoiled_layer_leads_the_json_and_the_page():
    result = run("nnpkg", "compare", "a.circle", "spoiled.circle", "--json", "--html", "p.html", status=3)

    worst, *_, best = json.loads(result.stdout)["layers"]
    assert (worst["index"], worst["index_b"], worst["op"], worst["name"]) == (1, 3, "MUL", HOSTILE)
    assert worst["own_snr_db"] == pytest.approx(20 * np.log10(2))
    assert best["own_snr_db"] == 999 and best["snr_db"] < 7
    page = Path("p.html").read_text()
    assert "<script" not in page
    assert (page.count("<circle"), page.count('<circle class="bad"')) == (3, 1)


def test_a_healthy_twin_passes_unless_the_bound_is_raised():
    Path("in").mkdir()
    for seed in range(3):
        np.save(f"in/{seed}.npy", np.random.default_rng(seed).standard_normal((1, 64)))
    command = "nnpkg", "compare", "a.circle", "twin.circle", "--load", "in"

    assert "3 layers paired, on 3 samples" in run(*command).stdout
    assert "The worst is operator 0 (ABS)" in run(*command, "--min_snr", "50", status=3).stdout


def test_against_litert():
    assert "agrees with LiteRT" in run("nnpkg", "compare", "twin.circle", "--against", "litert").stdout


def test_usage():
    assert "either a second model" in error_of("nnpkg", "compare", "a.circle", status=1)
    overwriting = "nnpkg", "compare", "a.circle", "twin.circle", "--html", "twin.circle"
    assert "would overwrite" in error_of(*overwriting, status=1)


@pytest.mark.parametrize("suffix", ["h5", "npz"])
def test_diff_pairs_the_tensor_dumps_of_twins_by_name(suffix):
    for name in ("a", "twin"):
        run("nnpackage_run", f"{name}.circle", "--dump_tensors", f"{name}.{suffix}")

    result = run("nnpkg", "diff", f"twin.{suffix}", f"a.{suffix}", "--atol", "0.1", "--json", status=3)

    report = json.loads(result.stdout)
    verdicts = {each["name"].split()[1]: each["matches"] for each in report["outputs"]}
    assert verdicts == {"ABS": True, "MUL": True, "NEG": True, "QUANTIZE": False, "DEQUANTIZE": False}
    assert "nnpkg compare" in report["notes"][0]
