"""`nnpkg export`, `nnpkg targets`, and the static executable."""

import json
import re

import numpy as np
import pytest

from neurun import ConfigError, LimitError, Session, UnsupportedError
from neurun.export import ExportedModel
from neurun.ir.tensor import BOOL, F32, I32, I64
from tests.support.commands import SAMPLE, error_of, negation, op, require_tool, run, save_model
from tests.support.exports import emulator, run_exported, save_executable, save_raw
from tests.support.long_models import lstm
from tests.support.models import Builder, assert_same, random_inputs, single_op_model, tensor

FILES = ["eight_ops.h", "eight_ops_run", "libeight_ops.a", "libeight_ops.so"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return save_executable(ExportedModel(negation(), name="neg"), tmp_path_factory.mktemp("export"))


def test_the_same_command_gives_the_same_small_files_that_need_only_libc(tmp_path):
    require_tool("readelf")
    for seed in "12":
        run("nnpkg", "export", SAMPLE, "-o", tmp_path / seed / "new", PYTHONHASHSEED=seed)
    first, second = (
        {path.name: path.read_bytes() for path in (tmp_path / seed / "new").iterdir()} for seed in "12"
    )
    assert sorted(first) == FILES
    assert first == second
    executable, archive, shared = (run("readelf", "--all", tmp_path / "1/new" / name) for name in FILES[1:])
    assert not executable.stderr + archive.stderr + shared.stderr
    assert re.findall(r"NEEDED.*\[(.*)\]", shared.stdout) == ["libc.so.6"]
    assert not re.search("INTERP|DYNAMIC|RWE", executable.stdout)
    assert "EXECUTE" in run(tmp_path / "1/new/eight_ops_run").stdout


@pytest.mark.parametrize("target", ["host", "cortex-a53", "cortex-a7"])
def test_what_surrounds_a_model_is_under_50_kb(target):
    files = ExportedModel(negation(), target=target).files()
    assert max(sum(map(len, chunks)) for chunks in files.values()) < 50_000


def test_the_table_is_that_of_nnpackage_run(program):
    ours, theirs = run(program, "-w2", "--num_runs=50").stdout, run("nnpackage_run", SAMPLE).stdout
    assert re.sub(r"\d+\.\d{3}", "#", ours) == re.sub(r"\d+\.\d{3}", "#", theirs)


def test_the_figures_of_a_single_run_agree(tmp_path):
    table = run(save_executable(ExportedModel(negation((1 << 20,))), tmp_path)).stdout
    _, _, *figures = map(float, re.findall(r"\d+\.\d+", table))
    assert figures == pytest.approx([figures[0]] * 5, abs=0.0011)
    assert figures[0] > 0.01


def test_runs_carry_state_but_warm_ups_do_not(tmp_path):
    model = lstm(2)
    inputs, session = random_inputs(model, np.random.default_rng(0)), Session(model)
    expected = [session.run(inputs) for _ in range(3)][-1]
    assert_same(run_exported(ExportedModel(model), inputs, tmp_path, "-w", 2, "-r", 3), expected)


def test_made_up_inputs_are_valid(tmp_path):
    b = Builder()
    picked = b.add(op("GATHER"), b.input((3, 1000)), b.input((2000,), I32))
    model = b.model(picked, b.add(op("DIV"), b.input((2000,), I64), b.input((2000,), I64)))
    run(save_executable(ExportedModel(model), tmp_path), "--dump:raw", tmp_path / "out")
    assert 0.4 < np.fromfile(tmp_path / "out.0", F32).std() < 0.7


def test_any_byte_but_zero_loads_as_true(tmp_path):
    exported = ExportedModel(single_op_model(op("LOGICAL_NOT"), tensor((4,), BOOL)))
    assert run_exported(exported, [np.uint8([0, 1, 2, 255])], tmp_path)[0].view(np.uint8).tolist() == [
        1,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("words", "status", "problem"),
    [
        (["--runs", 3], 1, "no option '--runs'"),
        (["--help=1"], 1, "no option"),
        (["-r"], 1, "-r needs a value"),
        (["-r", 0], 1, "from 1 to"),
        (["-w", "2x"], 1, "-w is '2x'"),
        (["-r", "9" * 30], 1, "whole number"),
        (["--load:raw", "absent"], 1, "cannot read absent.0: No such file"),
        (["--load:raw", "short"], 255, "24 expected, but 20 provided; short.0 must hold float32[2, 3]"),
        (["--load:raw", "long"], 255, "24 expected, but 400000 provided"),
        (["--load:raw", "good", "--dump:raw=good"], 1, "would overwrite"),
        (["--dump:raw", "absent/out"], 1, "cannot write absent/out.0: No such file"),
        (["--dump:raw", "folder"], 255, "cannot write folder.0: Is a directory"),
    ],
)
def test_a_mistake_gets_one_error_and_leaves_nothing(program, words, status, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for prefix, size in {"short": 5, "good": 6, "long": 100_000}.items():
        save_raw(prefix, [np.ones(size, F32)])
    (tmp_path / "folder.0").mkdir()
    assert problem in error_of(program, *words, status=status)
    assert len(list(tmp_path.iterdir())) == 4


def test_help_and_num_threads(program):
    assert "--load:raw PREFIX" in run(program, "--help").stdout
    assert "NUM_THREADS is 'two'" in error_of(program, NUM_THREADS="two")
    for count in ("", -1, 1000):
        run(program, "--load:raw", "", NUM_THREADS=count)


@pytest.mark.parametrize(
    ("target", "fit", "unfit"),
    [
        ("x86-64-v2", "Nehalem", "core2duo"),
        ("x86-64-v3", "max", "Nehalem"),
        ("x86-64-v3", "max", "max,-xsave"),
        ("x86-64-v4", None, "max"),
        ("cortex-a55", "cortex-a76", "cortex-a72"),
        ("neoverse-v2", "max", "cortex-a76"),
        ("cortex-a15", "cortex-a7", "cortex-a9"),
    ],
)
def test_a_processor_without_the_features_gets_an_error(target, fit, unfit, tmp_path):
    program = save_executable(ExportedModel(SAMPLE, target=target), tmp_path)
    assert "lacks features" in run(*emulator(target, unfit), program, status=255).stderr
    if fit:
        run(*emulator(target, fit), program)


def test_shapes_and_signatures_are_chosen(tmp_path):
    path = save_model(tmp_path / "2 net.circle", negation())
    run("nnpkg", "export", path, "-o", tmp_path, "--shape_prepare", "[0, [5, 7]]", "--target", "cortex-a72")
    assert "model_2_net_input0_shape[] = {5, 7};" in (tmp_path / "model_2_net.h").read_text()
    assert "no signature 'other'" in error_of("nnpkg", "export", path, "-o", tmp_path, "--signature", "other")
    assert "no folder" in error_of("nnpkg", "export", path, "-o", path, status=1)


def test_every_operator_with_no_kernel_is_named():
    b = Builder()
    x = b.input((4,))
    places = b.add(op("WHERE"), b.add(op("LESS"), x, F32.type(0), output=BOOL), output=I64)
    remainders = [b.add(op("FLOOR_MOD"), x, F32.type(n)) for n in (2, 3)]
    model = b.model(b.add(op("NEG"), places, infer=False), *remainders)
    with pytest.raises(UnsupportedError) as refusal:
        ExportedModel(model)
    assert sorted(re.findall(r"([A-Z_]+) (@[\d @]+) \(", refusal.value.message)) == [
        ("FLOOR_MOD", "@2 @3"),
        ("NEG", "@4"),
        ("WHERE", "@1"),
    ]


def test_bad_names_targets_and_sizes_are_refused():
    for keywords in (
        {"name": "a-b"},
        {"name": "../a"},
        {"name": "a\n"},
        {"name": "pthread"},
        {"target": "m1"},
    ):
        with pytest.raises(ConfigError):
            ExportedModel(negation(), **keywords)
    for size in (2**28, 2**30):
        with pytest.raises(LimitError, match="64-bit target"):
            ExportedModel(negation((size,)), target="cortex-a7").files()


def test_targets_are_listed():
    listed = {each["name"]: each for each in json.loads(run("nnpkg", "targets", "--json").stdout)}
    assert {"host", "x86-64-v2", "cortex-a53", "cortex-a7", "cortex-a15"} <= listed.keys()
    assert "dotprod" in listed["cortex-a76"]["features"]
    assert "denormals" in run("nnpkg", "targets").stdout
