"""`--launcher` gives what a local run gives."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest

from neurun import Session
from neurun.board import Board, BoardSession
from neurun.ir.tensor import BOOL, F32, I32
from tests.executor.test_in_place import cache_model, step
from tests.ops.vision.test_detection import detector
from tests.support.boards import assert_nothing_is_left, shell_launcher
from tests.support.commands import (
    SAMPLE,
    SAMPLE_EXPECTED,
    SAMPLE_INPUT,
    custom_model,
    endless_loop,
    error_of,
    load_h5,
    negation,
    op,
    run,
    save_h5,
    save_model,
    save_package,
)
from tests.support.exports import emulator
from tests.support.long_models import lstm
from tests.support.models import Builder, assert_same, random_inputs, single_op_model

HERE = ("--launcher", "env")


@pytest.mark.parametrize("target", ["cortex-a53", "cortex-a7"])
def test_an_emulator_is_a_launcher(target, tmp_path, scratch):
    report, board = tmp_path / "report.json", ["--target", target, "--launcher", shlex.join(emulator(target))]
    flags = ["-l", SAMPLE_INPUT, "--expect", SAMPLE_EXPECTED, "-w", 2, "-r", 5, "--profile", "--json", report]
    assert "Time by kernel" in run("nnpackage_run", SAMPLE, *board, *flags, NUM_THREADS=3).stdout
    found = json.loads(report.read_text())
    assert (len(found["warmup_ms"]), len(found["execute_ms"])) == (2, 5)
    assert (found["threads"], found["devices"]) == (3, {"cpu": target})
    kernels = found["profile"]["kernels"]
    assert {index for kernel in kernels for index in kernel["operators"]} == set(range(9))
    assert all(0 < kernel["ms"] < 60_000 for kernel in kernels if kernel["name"] == "matrix product")
    assert run("nnpkg", "test", SAMPLE, *board, NUM_THREADS=3).stdout.endswith("1 passed\n")
    assert_nothing_is_left(scratch)


def test_dumps_and_reports_are_those_of_a_local_run(tmp_path):
    found = []
    for name, board in (("local", ()), ("board", HERE)):
        dump, report = tmp_path / f"{name}.h5", tmp_path / f"{name}.json"
        run("nnpackage_run", SAMPLE, *board, "-d", dump, "--json", report, "-r", 3, "-t", 10, NUM_THREADS=2)
        keys = json.loads(report.read_text())
        found.append((load_h5(dump), [list(keys), keys["operators"], keys["segments"], keys["threads"]]))
    assert_same(found[1][0], found[0][0])
    assert found[1][1] == found[0][1]


def test_samples_may_differ_in_shape(tmp_path):
    model, samples = save_model(tmp_path / "m.circle", negation()), tmp_path / "samples"
    samples.mkdir()
    values = [np.arange(rows * 3, dtype=F32).reshape(rows, 3) + at for at, rows in enumerate([2, 2, 9, 0])]
    for at, value in enumerate(values):
        save_h5(samples / f"{at}.h5", value)
    run("nnpackage_run", model, *HERE, "-l", samples, "--dump:raw", tmp_path / "out")
    dumped = [path.read_bytes() for path in sorted(tmp_path.glob("out.*"))]
    assert dumped == [(-value).tobytes() for value in values]


def test_runs_carry_state_but_warm_ups_and_samples_do_not(tmp_path):
    model = save_model(tmp_path / "m.circle", lstm(2))
    samples = tmp_path / "samples"
    samples.mkdir()
    for seed in range(2):
        save_h5(samples / f"{seed}.h5", *random_inputs(lstm(2), np.random.default_rng(seed)))
    for name, board in (("local", ()), ("board", HERE)):
        run("nnpackage_run", model, *board, "-l", samples, "-w", 2, "-r", 3, "-d", tmp_path / f"{name}.npz")
    local, board = (list(np.load(tmp_path / f"{name}.npz").values()) for name in ("local", "board"))
    assert_same(board, local)


def test_profiling_leaves_the_state():
    model = lstm(2)
    inputs, local = random_inputs(model, np.random.default_rng(0)), Session(model)
    with BoardSession(model, Board.of("host", "env")) as session:
        for _ in range(2):
            assert session.profile(inputs)
            assert_same(session.run(inputs), local.run(inputs))


@pytest.mark.parametrize("signature", ["many", "one"])
def test_a_signature_carries_its_caches(signature):
    options = {"signature": signature, "carry": True}
    local, rows = Session(cache_model(), **options), 3 if signature == "many" else 1
    with BoardSession(cache_model(), Board.of("host", "env"), **options) as session:
        assert session.inputs == local.inputs
        for inputs in (step(1, 0, 0, rows=rows), step(2, 5, 0, rows=rows)):
            assert_same(session.run(inputs), local.run(inputs))


def test_a_detector_is_run_and_profiled():
    model = single_op_model(*detector(400, quantised=True, nms_score_threshold=0.1), outputs=[F32] * 4)
    inputs = random_inputs(model, np.random.default_rng(0))
    with BoardSession(model, Board.of("host", "env")) as session:
        (timing,) = session.profile(inputs)
        assert_same(session.run(inputs), Session(model).run(inputs))
    assert (timing.operators, timing.end_ns > timing.start_ns) == ((0,), True)


def test_a_profile_has_each_round_of_a_loop():
    loop, condition, body = endless_loop(), Builder(), Builder()
    loop.graphs[1] = condition.graph(condition.add(op("LESS"), condition.input((1,)), [5.0], output=BOOL))
    loop.graphs[2] = body.graph(body.add(op("ADD"), body.input((1,)), [1.0]))
    inputs = [np.zeros(1, F32)]
    with BoardSession(loop, Board.of("host", "env")) as session:
        timeline = session.profile(inputs)
    expected = [each[:4] for each in Session(loop).profile(inputs) if each.name != "transfer"]
    assert [each[:4] for each in timeline] == expected
    assert len(timeline) > 5
    edges = [edge for each in timeline for edge in (each.start_ns, each.end_ns)]
    assert edges == sorted(edges)


def test_tensors_may_be_larger_than_a_pipe_and_runs_more_than_a_request():
    value = np.random.default_rng(0).standard_normal(1 << 20, F32)
    with BoardSession(negation((1,)), Board.of("host", "env")) as session:
        assert len(session.run_timed([value[:1]], 10_000)[1]) == 10_000
        assert_same(session.run([value]), [-value])


def test_a_second_run_does_not_compile_but_another_model_does(tmp_path):
    def compiles(model):
        path = save_model(tmp_path / "m.circle", model)
        words = [sys.executable, "-X", "importtime", "-m", "nnpackage_run", path, *HERE]
        return "llvmlite" in run(*words, NEURUN_CACHE=1, NEURUN_CACHE_DIR=tmp_path / "cache").stderr

    assert [compiles(negation(shape)) for shape in ((2,), (2,), (3,))] == [True, False, True]


def test_a_fault_names_its_operator(tmp_path):
    b = Builder()
    model = save_model(tmp_path / "m.circle", b.model(b.add(op("GATHER"), b.input((3,)), b.input((1,), I32))))
    source = save_h5(tmp_path / "in.h5", np.zeros(3, F32), np.int32([7]))
    assert "operator 0 (GATHER): an index" in error_of("nnpackage_run", model, *HERE, "-l", source)
    run("nnpackage_run", model, *HERE)


def test_a_quantised_model_is_made_here_and_run_there(tmp_path):
    mark = tmp_path / "launched"
    flags = ["-q", "int8", "--minmax_runs", 2, "--qpath", tmp_path / "q.circle", "-d", tmp_path / "out.h5"]
    run("nnpackage_run", SAMPLE, "--launcher", shell_launcher(f'echo >> {mark}; exec "$@"'), *flags)
    assert (mark.read_text(), load_h5(tmp_path / "out.h5")[0].dtype) == ("\n", np.int8)


def test_a_suite_reports_each_case(tmp_path):
    ones = [np.ones((2, 3), F32)]
    save_package(tmp_path / "wrong", negation(), ones, ones)
    save_package(tmp_path / "custom", custom_model("Mine"), [np.ones(2, F32)], [np.ones(2, F32)])
    shutil.copytree(SAMPLE, tmp_path / "right")
    cases = json.loads(run("nnpkg", "test", tmp_path, *HERE, "--json", status=255).stdout)["cases"]
    assert [case["status"] for case in cases] == ["failed", "passed", "differs"]
    run("nnpkg", "test", tmp_path / "wrong", *HERE, "--update")
    assert_same(load_h5(tmp_path / "wrong/metadata/tc/expected.h5"), [-ones[0]])


def test_a_package_cannot_choose_a_launcher(tmp_path):
    launcher = shell_launcher(f'touch {tmp_path}/launched; exec "$@"')
    keys = ["LAUNCHER", "NEURUN_LAUNCHER", "launcher", "--launcher"]
    config = "".join(f"{key}={launcher}\n" for key in keys) + "BACKENDS=reference\n"
    package = save_package(tmp_path / "p", negation(), config=config)
    run("nnpackage_run", package)
    assert "BACKENDS in the package's config file is ignored" in run("nnpackage_run", package, *HERE).stderr
    assert not (tmp_path / "launched").exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["nnpackage_run", SAMPLE, "--target", "cortex-a53"], "give --launcher"),
        (["nnpackage_run", SAMPLE, *HERE, "--target", "z80"], "no target 'z80'; choose from host"),
        (["nnpackage_run", SAMPLE, *HERE, "-m", "-g"], "-m and -g cannot"),
        (["nnpackage_run", SAMPLE, *HERE, "--dump_tensors", "t.h5"], "--dump_tensors cannot"),
        (["nnpackage_run", SAMPLE, "--launcher", "no-such-launcher -x"], "find the launcher 'no-such-"),
        (["nnpackage_run", SAMPLE, "--launcher", " "], "find the launcher ''"),
        (["nnpackage_run", SAMPLE, "--launcher", "env 'a"], "check its quotes"),
        (["nnpkg", "test", SAMPLE, *HERE, "--backends", "cpu"], "--backends cannot"),
    ],
)
def test_what_cannot_work_is_refused(words, expected):
    assert expected in error_of(*words, status=1)


def test_settings_that_a_board_cannot_follow_are_refused():
    settings = {
        "BACKENDS": "reference",
        "OP_BACKEND_MAP": "0=srcn",
        "MINMAX_DUMP": 1,
        "OP_BACKEND_Add": "cpu",
    }
    assert ": MINMAX_DUMP, BACKENDS, OP_BACKEND_MAP;" in error_of("nnpackage_run", SAMPLE, *HERE, **settings)
