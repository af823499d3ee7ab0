"""Upstream's own command lines, and our sample scripts, with the real h5diff."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import (
    SAMPLE,
    SAMPLE_EXPECTED,
    SAMPLES,
    load_h5,
    require_tool,
    run,
    save_h5,
)
from tests.support.corpus import corpus_path
from tests.support.models import assert_same

HEADER = (
    "Model,Backend,ModelLoad_Time,Prepare_Time,Execute_Time_Min,Execute_Time_Max,Execute_Time_Mean,"
    "ModelLoad_RSS,Prepare_RSS,Execute_RSS,Peak_RSS,ModelLoad_HWM,Prepare_HWM,Execute_HWM,Peak_HWM,"
    "ModelLoad_PSS,Prepare_PSS,Execute_PSS,Peak_PSS"
)
COMPARE, SMOKE = SAMPLES / "compare_backends.sh", SAMPLES / "smoke_test.sh"


@pytest.mark.parametrize("name", ["if_dynamic", "while_dynamic", "two_tflites"])
def test_upstreams_package_test(name):
    require_tool("h5diff")
    package = corpus_path(f"packages/{name}")

    run("onert_run", "--nnpackage", package, "--load", package / "metadata/tc/input.h5", "--dump", "out.h5")

    log = run("h5diff", "-d", "0.001", "-v", "out.h5", package / "metadata/tc/expected.h5", "/value").stdout
    assert "not comparable" not in log.lower()
    assert "dataset: </value/0> and </value/0>\n" in log


@pytest.mark.parametrize(("name", "backend"), [("add", "acl_neon"), ("one_op_in_tflite", "cpu")])
def test_upstreams_benchmark_and_the_fields_that_its_scripts_cut(name, backend):
    words = ("nnpackage_run", "-r", 10, "-m", 1, "-p", 1, "-g", 1, corpus_path(f"packages/{name}"))

    lines = run(*words, BACKENDS=backend).stdout.splitlines()

    header, row = Path(f"nnpackage_run-{name}-{backend}.csv").read_text().splitlines()
    fields = dict(zip(HEADER.split(","), row.split(","), strict=True))
    assert (header, fields["Model"], fields["Backend"]) == (HEADER, name, backend)
    (mean,) = (line.split()[3] for line in lines if line.startswith("- MEAN "))
    assert lines[4].split(" ")[-2] == mean
    assert float(mean) == pytest.approx(float(fields["Execute_Time_Mean"]), abs=6e-4)
    assert lines[13].split(" ")[-2] == fields["Peak_RSS"]
    for kind in ("RSS", "HWM", "PSS"):
        *phases, peak = (
            int(fields[f"{phase}_{kind}"]) for phase in ("ModelLoad", "Prepare", "Execute", "Peak")
        )
        assert 0 < min(phases) <= max(phases) == peak


def test_upstreams_profiler_line():
    package = corpus_path("packages/two_tflites")

    lines = run("nnpackage_run", "-w1", "-r1", "-m1", "-l", package / "metadata/tc/input.h5", package).stdout

    assert [lines.splitlines()[at].split()[1] for at in (4, 13)] == ["MEAN", "PEAK"]
    assert lines.splitlines()[9] == "RSS"


def test_upstreams_tracing_line():
    os.mkdir("traces")
    words = ("onert_run", "--nnpackage", corpus_path("packages/add"), "-r", 3)

    run(*words, TRACING_MODE=1, WORKSPACE_DIR="traces", BACKENDS="cpu")

    assert '"Execution_Data"' in Path("traces/trace.json").read_text()


def test_the_sample_is_what_its_script_makes():
    run(sys.executable, SAMPLES / "make_eight_ops.py", "made")

    assert_same(load_h5("made/metadata/tc/expected.h5"), load_h5(SAMPLE_EXPECTED), 1e-5)
    shutil.copytree(SAMPLE / "metadata/tc", "made/metadata/tc", dirs_exist_ok=True)
    assert "PASS" in run(SMOKE, "made").stdout


def test_the_smoke_test_can_fail():
    shutil.copytree(SAMPLE, "p")
    save_h5("p/metadata/tc/expected.h5", *(array + 0.01 for array in load_h5(SAMPLE_EXPECTED)))

    assert "PASS" not in run(SMOKE, "p", status=3).stdout


def test_the_comparing_script_passes_and_can_fail():
    require_tool("h5diff")

    assert "PASS" in run(COMPARE, SAMPLE, "cpu", "reference").stdout
    assert "differ" in run(COMPARE, SAMPLE, "cpu", "reference", TOLERANCE=1e-12, status=3).stderr
    assert "same place" in run(COMPARE, SAMPLE, "cpu", "acl_neon", status=1).stderr
    assert "PASS" not in run(COMPARE, SAMPLE, "cpu", "cuda", status=255).stdout


def test_the_comparing_script_fails_where_h5diff_cannot_compare():
    require_tool("h5diff")
    run("h5diff", save_h5("a.h5", np.zeros(2)), save_h5("b.h5", np.zeros(3)))  # It exits 0.
    Path("flatten.py").write_text(
        "import os, neurun\n"
        "if os.environ['OP_BACKEND_ALLOPS'] == 'reference':\n"
        "    run = neurun.Session.run\n"
        "    neurun.Session.run = lambda *args: [output.ravel() for output in run(*args)]\n"
    )

    log = run(COMPARE, SAMPLE, "cpu", "reference", "--plugin", "flatten.py", status=3).stdout

    assert "not comparable" in log.lower()
