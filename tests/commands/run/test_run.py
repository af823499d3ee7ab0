"""`nnpackage_run`, end to end."""

import csv
import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import neurun
from neurun.ir.graph import Signature
from neurun.ir.tensor import BOOL, I8, I32
from tests.support.commands import (
    SAMPLE,
    SAMPLE_EXPECTED,
    SAMPLE_INPUT,
    SAMPLES,
    custom_model,
    error_of,
    load_h5,
    negation,
    op,
    run,
    save_h5,
    save_model,
    save_package,
)
from tests.support.corpus import corpus_path
from tests.support.models import Builder, assert_same, single_op_model, tensor
from tests.support.opencl import opencl_backend

X = np.arange(6, dtype=np.float32).reshape(2, 3)
TABLE = r"""={35}
MODEL_LOAD   takes \d+\.\d{3} ms
PREPARE      takes \d+\.\d{3} ms
EXECUTE      takes (\d+\.\d{3}) ms
- MEAN     :  \1 ms
- MAX      :  \d+\.\d{3} ms
- MIN      :  \d+\.\d{3} ms
- GEOMEAN  :  \d+\.\d{3} ms
={35}
"""
GOLDENS = ("--load", SAMPLE_INPUT, "--expect", SAMPLE_EXPECTED)


@pytest.fixture
def model():
    return save_model("neg.circle", negation())


def report(path="r.json"):
    return json.loads(Path(path).read_text())


def test_the_main_job():
    shutil.make_archive("model", "zip", SAMPLE.parent, SAMPLE.name)
    shutil.move("model.zip", "model.nnpkg")

    result = run(
        *("nnpackage_run", "model.nnpkg", "--load", SAMPLE_INPUT, "--dump", "out.h5"),
        OP_BACKEND_ALLOPS="cpu",
        OP_BACKEND_Add="reference",
    )

    assert re.fullmatch(TABLE, result.stdout)
    assert re.search(r"cpu.*reference", result.stderr)
    assert_same(load_h5("out.h5"), load_h5(SAMPLE_EXPECTED), 1e-5)


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("Conv2D", "CONV_2D"),
        ("DepthwiseConv2D", "DEPTHWISE_CONV_2D"),
        ("TransposeConv", "TRANSPOSE_CONV"),
        ("Mean", "MEAN"),
        ("AvgPool2D", "AVERAGE_POOL_2D"),
        ("MaxPool2D", "MAX_POOL_2D"),
        ("InstanceNorm", "INSTANCE_NORM"),
        ("Add", "ADD"),
    ],
)
def test_each_key_moves_exactly_its_operators(key, kind):
    run("nnpackage_run", SAMPLE, *GOLDENS, "--json", "r.json", **{f"OP_BACKEND_{key}": "reference"})

    operators = report()["operators"]
    assert [each["index"] for each in operators] == list(range(9))
    assert kind in [each["op"] for each in operators]
    for each in operators:
        assert (each["backend"], each["ran"]) == ("reference" if each["op"] == kind else "cpu", True)


def test_plan_says_where_and_why():
    lines = run("nnpackage_run", SAMPLE, "--plan", OP_BACKEND_MAP="4=reference").stdout

    assert re.match(TABLE, lines)
    assert re.search(r"^ +4 +CONV_2D +reference +.*OP_BACKEND_MAP", lines, re.MULTILINE)
    assert re.search(r"^ +0 +CONV_2D +cpu ", lines, re.MULTILINE)


def test_the_table_the_lines_the_csv_and_the_json_hold_the_same_times(model):
    lines = run(
        "nnpackage_run", f"--modelfile={model}", "-r5", "-w", 2, "-v", 1, "-p", "--json", "r.json"
    ).stdout

    times = report()["execute_ms"]
    assert re.fullmatch(
        r"(?:\.\.\. warmup \d takes \S+ ms\n){2}(?:\.\.\. run \d takes \S+ ms\n){5}" + TABLE, lines
    )
    figures = [float(text) for text in re.findall(r"([\d.]+) ms", lines)]
    phases = [report()["model_load_ms"], report()["prepare_ms"]]
    summary = [np.mean(times), np.mean(times), max(times), min(times), np.exp(np.log(times).mean())]
    assert figures[2:] == pytest.approx(times + phases + summary, abs=6e-4, rel=1e-5)
    row = Path("nnpackage_run-neg.circle-cpu.csv").read_text().splitlines()[1].split(",")
    assert row[:2] + row[7:] == ["neg.circle", "cpu"] + ["0"] * 12
    assert list(map(float, row[2:7])) == pytest.approx(
        [*phases, min(times), max(times), np.mean(times)], 1e-5
    )


@pytest.mark.parametrize(
    ("words", "polled"),
    [
        ("-m {}", True),
        ("-m 1 {}", True),
        ("{} --mem_poll", True),
        ("--mem_poll=on {}", True),
        ("-m 0 {}", False),
    ],
)
def test_switches_with_and_without_a_value(model, words, polled):
    assert ("RSS" in run("nnpackage_run", *words.format(model).split()).stdout) == polled


def test_memory_figures_are_the_models_whatever_the_cache_holds(model, tmp_path):
    def figures(**environment):
        result = run("nnpackage_run", model, "-m", "--json", "r.json", **environment)
        assert result.stderr == ""
        return [row[kind] for row in report()["memory_kb"].values() for kind in ("rss", "hwm")]

    (tmp_path / "temporary").mkdir()
    run("nnpackage_run", model)
    warm = figures()

    assert min(warm) > 10_000
    assert figures(NEURUN_CACHE_DIR="empty") == pytest.approx(warm, rel=0.1)
    assert figures(NEURUN_CACHE=0, TMPDIR=tmp_path / "temporary") == pytest.approx(warm, rel=0.1)
    assert not list((tmp_path / "temporary").iterdir())


def test_polling_memory_quantises_once_and_reports_an_error_once():
    result = run("nnpackage_run", SAMPLE, "-m", "-q", "int8_wo", "--qpath", "q.circle")
    assert result.stderr.count("q.circle is generated") == 1
    assert "no signature" in error_of("nnpackage_run", SAMPLE, "-m", "--signature", "absent")


@pytest.mark.parametrize(("backend", "moved"), [("cpu", 24), ("opencl", 48)])
def test_a_profile_counts_the_bytes_whose_copying_it_times(backend, moved):
    if backend == "opencl":
        opencl_backend()
    save_model("m.circle", negation())
    result = run("nnpackage_run", "m.circle", "--profile", OP_BACKEND_ALLOPS=backend)
    assert f"Transfers: {moved} bytes in " in result.stdout


def test_device_memory():
    opencl_backend()

    result = run("nnpackage_run", SAMPLE, "-g", "--json", "r.json", OP_BACKEND_ALLOPS="acl_cl")

    assert report()["device_bytes"] >= 32 * 32 * 3 * 4
    assert f"device memory: {report()['device_bytes'] >> 10} kb" in result.stderr


def test_the_delay_is_not_in_the_time(model):
    run("nnpackage_run", model, "-r", 3, "--t", 300_000, "--json", "r.json")

    assert sum(report()["execute_ms"]) < 300


def test_version_and_help():
    assert run("nnpackage_run", "--version").stdout == f"nnpkg_run (nnfw runtime: v{neurun.__version__})\n"
    assert run("onert_run", "--version").stdout == f"onert_run (nnfw runtime: v{neurun.__version__})\n"
    assert "OP_BACKEND_ALLOPS" in run("nnpackage_run", "-h").stdout


def test_random_inputs_are_upstreams_and_drawn_once(model):
    run("nnpackage_run", model, "-r", 3, "--dump_input", "in.h5", "--dump", "out.npz", "--dump:raw", "out")
    run("nnpackage_run", model, "--seed", 2, "--fixed_input", "--dump_input:raw", "other")

    (used,) = load_h5("in.h5")
    np.testing.assert_array_equal(used[0], np.float32([1.78266037, 0.461369038, -4.97308874]))
    np.testing.assert_array_equal(np.load("out.npz")["0"], -used)
    assert Path("out.0").read_bytes() == (-used).tobytes()
    assert Path("other.0").read_bytes() != used.tobytes()


def test_random_indices_and_divisors_are_valid():
    b = Builder()
    gathered = b.add(op("GATHER"), np.int32([10, 20, 30]), b.input((50,), I32))
    save_model("m.circle", b.model(b.add(op("FLOOR_DIV"), gathered, b.input((50,), I32))))

    run("nnpackage_run", "m.circle", "--dump_input", "in.h5", "--dump", "out.h5")

    indices, divisors = load_h5("in.h5")
    assert set(indices) == {0, 1, 2}
    np.testing.assert_array_equal(load_h5("out.h5")[0], (indices + 1) * 10 // divisors)
    save_h5("in.h5", indices + 1, divisors)
    assert "GATHER" in error_of("nnpackage_run", "m.circle", "--load", "in.h5")


def test_inputs_as_people_have_them():
    b = Builder()
    kinds = [np.float32, I32, BOOL, BOOL] + [np.float32] * 8
    inputs = [b.input((2, 3), kind) for kind in kinds]
    save_model("m.circle", b.model(*inputs))
    given = [
        X.astype("f8"),
        X.astype("i8"),
        X > 2,
        (X > 2).astype("u1"),
        *((X + i).astype(">f4") for i in range(8)),
    ]
    save_h5("in.h5", *given)
    np.savez("in.npz", **{f"input{i}": given[i] for i in reversed(range(12))})

    for name in ("in.h5", "in.npz"):
        run("nnpackage_run", "m.circle", "--load", name, "--dump", "out.npz")

        assert_same(list(np.load("out.npz").values()), list(map(np.asarray, given, kinds)))
    save_h5("in.h5", given[0], given[1] + 2**40, *given[2:])
    assert "int32" in error_of("nnpackage_run", "m.circle", "--load", "in.h5")


def test_float_data_for_a_quantised_input_needs_force_float():
    x = tensor((2, 3), I8, scale=0.5, zero_point=-3)
    save_model("m.circle", single_op_model(op("ADD"), x, x))
    np.save("in.npy", X)

    assert "--force_float" in error_of("nnpackage_run", "m.circle", "--load", "in.npy")
    run("nnpackage_run", "m.circle", "--load", "in.npy", "--force_float", "--dump", "out.npy")
    assert_same([np.load("out.npy")], [2 * X])


def test_raw_inputs_must_have_the_exact_size(model):
    X.tofile("in.0")
    result = run("nnpackage_run", model, "--load:raw", "in", "--dump:raw", "out")

    assert (result.stderr, Path("out.0").read_bytes()) == ("out.0 is generated.\n", (-X).tobytes())
    X[0].tofile("in.0")
    assert "24 expected, but 12 provided" in error_of("nnpackage_run", model, "--load:raw", "in")


@pytest.mark.parametrize(
    ("words", "shape"),
    [
        (["--shape_prepare", "[0, [5, 3]]"], (5, 3)),
        (["--shape_run", "[0, [4, 3]]", "--output_sizes", "[0, 4]"], (4, 3)),
        (["--load", "in.h5"], (10, 3)),
        (["--shape_prepare", "H5", "--load", "in.h5", "--output_shape", "[0, [30]]"], (30,)),
    ],
)
def test_shapes(words, shape):
    save_model("m.circle", negation((1, 3), signature=(-1, 3)))
    save_h5("in.h5", np.ones((10, 3), np.float32))

    run("nnpackage_run", "m.circle", *words, "--dump", "out.h5")

    assert load_h5("out.h5")[0].shape == shape


def test_warm_up_leaves_variables_as_they_were():
    path = corpus_path("tflite/trained/trained_lstm.tflite")
    for name, words in {"plain": [], "warm": ["-w", 3, "-m", "--profile"], "twice": ["-r", 2]}.items():
        run("nnpackage_run", path, *words, "--dump", name)

    assert Path("plain").read_bytes() == Path("warm").read_bytes() != Path("twice").read_bytes()


def test_signature():
    b, other = Builder(), Builder()
    both = b.model(b.add(op("NEG"), b.input((2, 3))))
    both.graphs.append(other.graph(other.add(op("SQUARE"), other.input((2, 3)))))
    both.signatures["square"] = Signature(1, {"x": 0}, {"y": 0})
    save_model("m.circle", both)

    run("nnpackage_run", "m.circle", "--signature", "square", "-l", save_h5("in.h5", X), "-d", "out.h5")

    assert_same(load_h5("out.h5"), [X * X])
    assert "square" in error_of("nnpackage_run", "m.circle", "--signature", "cube")


def test_expect_exits_3_and_still_dumps(model):
    save_h5("in.h5", X)

    result = run("nnpackage_run", model, "-l", "in.h5", "--expect", "in.h5", "-d", "out.h5", status=3)

    assert "5 of 6 elements out of tolerance, the first at [0, 1]" in result.stdout
    assert_same(load_h5("out.h5"), [-X])
    run("nnpackage_run", model, "-l", "in.h5", "--expect", "in.h5", "--atol", 10)


def test_dump_tensors_holds_every_operators_output():
    run("nnpackage_run", SAMPLE, "--load", SAMPLE_INPUT, "--dump_tensors", "all.h5")

    tensors = load_h5("all.h5")
    assert len(tensors) == 9
    assert_same(tensors[7:], load_h5(SAMPLE_EXPECTED), 1e-5)
    np.testing.assert_allclose(tensors[6], tensors[5] + tensors[0], atol=1e-5)
    with h5py.File("all.h5") as file:
        assert file["name"].attrs["8"] == "@8 MEAN summary"


def test_profile_covers_every_operator():
    text = run(
        "nnpackage_run", SAMPLE, "--profile", "-r", 9, "--json", "r.json", OP_BACKEND_Mean="reference"
    ).stdout

    profile = report()["profile"]
    assert {index for kernel in profile["kernels"] for index in kernel["operators"]} == set(range(9))
    assert profile["percentiles_ms"]["p50"] == np.median(report()["execute_ms"])
    assert re.search(r"reference +MEAN$", text, re.MULTILINE)
    assert re.search(r"^ *[\d.]+ +[\d.]+ +[\d.]+ +\d+ +cpu .*@0 CONV_2D", text, re.MULTILINE)


def test_plugin():
    package = corpus_path("packages/FillFrom")

    assert "FillFrom" in error_of("nnpackage_run", package)
    run("nnpackage_run", package, "--plugin", SAMPLES / "api/fill_from_plugin.py")
    Path("broken.py").write_text("1 / 0")
    assert "ZeroDivisionError" in error_of("nnpackage_run", package, "--plugin", "broken.py")


def test_quantize_saves_runs_and_reports():
    shutil.copy(SAMPLE / "eight_ops.circle", "m.circle")

    result = run("nnpackage_run", "m.circle", "-q", "int8", "--load", SAMPLE_INPUT, "--dump", "out.h5")

    assert all(float(db) > 20 for db in re.findall(r"signal-to-noise (\S+) dB", result.stderr) or [0])
    assert_same(load_h5("out.h5"), load_h5(SAMPLE_EXPECTED), 0.1)
    run("nnpackage_run", "m.circle", "-q", "uint8", "--minmax_runs", 2, "--dump", "out.h5")
    assert load_h5("out.h5")[0].dtype == np.uint8
    run("nnpackage_run", "m_quantized_q8.circle", "--expect", "out.h5")
    assert "overwrite" in error_of(
        "nnpackage_run", "m.circle", "-q", "int8_wo", "--qpath", "m.circle", status=1
    )


def test_the_packages_config_file_is_weaker_than_the_environment():
    save_package("p", negation(), config='BACKENDS="reference"\r\n')

    for environment, backend in (({}, "reference"), ({"BACKENDS": "acl_neon"}, "cpu")):
        run("nnpackage_run", "p/", "--json", "r.json", **environment)

        assert report()["operators"][0]["backend"] == backend


@pytest.mark.parametrize(
    ("words", "environment", "status", "message"),
    [
        ("absent", {}, 1, "Cannot find: absent"),
        ("neg.circle --load absent", {}, 1, "Cannot find: absent"),
        ("", {}, 1, "no package"),
        ("neg.circle --nnpackage broken", {}, 1, "more than one"),
        ("neg.circle --lode x", {}, 1, "--load"),
        ("neg.circle -r 0", {}, 1, "--num_runs"),
        ("neg.circle --atol nan", {}, 1, "nan is not between"),
        ("neg.circle --shape_run [0,[1,", {}, 1, "--shape_run"),
        ("neg.circle --shape_run [1,[1]]", {}, 1, "has 1 input"),
        ("broken", {}, 255, "line 2"),
        ("in.h5", {}, 255, "in.h5"),
        ("custom.circle", {}, 255, "Mystery"),
        (f"{SAMPLE} --load in.h5", {}, 255, "CONV_2D"),
        ("neg.circle --load neg.circle", {}, 255, "cannot read neg.circle"),
        ("neg.circle", {"OP_BACKEND_ALLOPS": "cuda"}, 255, "cuda"),
        ("neg.circle --codegen tvn-gen", {}, 255, "NPU"),
    ],
)
def test_one_clear_error_and_an_untouched_dump(model, words, environment, status, message):
    save_model("custom.circle", custom_model("Mystery"))
    save_h5("in.h5", X)
    Path("broken/metadata").mkdir(parents=True)
    Path("broken/metadata/MANIFEST").write_text('{\n"models" []}')
    Path("out.h5").write_text("yesterday")

    assert message in error_of(
        "nnpackage_run", *words.split(), "--dump", "out.h5", status=status, **environment
    )
    assert Path("out.h5").read_text() == "yesterday"


def test_a_warm_run_imports_nothing_heavy():
    words = ("nnpackage_run", SAMPLE, "--load", SAMPLE_INPUT, "--dump", "out.h5")
    run(*words)

    imported = set(re.findall(r"\| +(\S+)$", run(*words, PYTHONPROFILEIMPORTTIME=1).stderr, re.MULTILINE))

    assert "h5py" in imported
    assert not imported & {
        "llvmlite",
        "pyopencl",
        "flatbuffers",
        "tqdm",
        "json5",
        "neurun.ops",
        "neurun.compiler",
    }


def test_hostile_names_stay_text_in_the_csv():
    name = save_model('=SUM(1,"2").circle', negation())

    run("onert_run", name, "-p", "1", BACKENDS="cpu;reference")

    with open(f"onert_run-{name}-cpu;reference.csv", newline="") as file:
        header, row = csv.reader(file)
    assert (row[:2], len(row)) == ([f"'{name}", "cpu;reference"], len(header))


def test_an_empty_value_is_unset_but_for_an_expectation(model):
    names = "load load:raw dump dump:raw dump_input:raw shape_prepare shape_run output_sizes output_shape"
    names += " quantize qpath codegen cpath signature nnpackage json html dump_input dump_tensors"
    before = set(Path().iterdir())

    result = run("nnpackage_run", model, *(word for name in names.split() for word in (f"--{name}", "")))

    assert "EXECUTE" in result.stdout
    assert set(Path().iterdir()) == before
    assert "empty" in error_of("nnpackage_run", model, "--expect", "", status=1)
    assert "no package" in error_of("nnpackage_run", "", status=1)
