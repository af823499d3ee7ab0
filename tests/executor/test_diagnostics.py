"""Traces, drawings and logs."""

import json
from pathlib import Path

import pytest

from neurun import ConfigError, Session
from neurun.executor import minmax
from neurun.frontend.circle import write_model
from tests.support.models import assert_same, tensor
from tests.support.networks import Net, chain, eight_operators, normal


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("work").mkdir()


def run_twice(**settings):
    with Session(
        write_model(eight_operators()), op_backends={"ADD": "reference"}, settings=settings
    ) as session:
        for _ in range(2):
            session.run([normal(1, 6, 6, 3)])


@pytest.mark.parametrize(
    ("settings", "summary", "stem"),
    [
        ({"TRACING_MODE": 1}, "trace.json", "trace"),
        ({"TRACING_MODE": 1, "WORKSPACE_DIR": "work"}, "work/trace.json", "work/trace"),
        ({"TRACE_FILEPATH": "work/t"}, "work/t", "work/t"),
    ],
)
def test_tracing_writes_upstreams_three_files(settings, summary, stem):
    run_twice(**settings)
    *events, last = json.loads(Path(f"{stem}.chrome.json").read_text())["traceEvents"]
    assert last == {}
    assert [each["ph"] for each in events if each["name"] == "#0 model $0 subg"] == ["B", "E"] * 2
    begin, end = [each for each in events if each["name"] == "@6 ADD"][:2]
    assert (begin["tid"], begin["args"]["input_shape_1"]) == (
        "$0 sess, #0 model $0 subg, reference",
        "shape(1 6 6 8)",
    )
    assert int(events[0]["ts"]) <= int(begin["ts"]) <= int(end["ts"]) <= int(events[-1]["ts"])
    data = json.loads(Path(summary).read_text())["Execution_Data"]
    added, whole = data["reference"]["#0 model $0 subgraph $6 ADD"], data["runtime"]["Graph"]
    assert 0 < added["Min_Time"] <= added["Avg_Time"] <= added["Max_Time"] <= whole["Max_Time"]
    assert Path(f"{stem}.table.md").read_text().count("| @6 ADD | reference |") == 2


def test_a_trace_that_cannot_be_written_is_refused_before_the_run():
    with pytest.raises(ConfigError, match="WORKSPACE_DIR"):
        Session(chain(1), settings={"TRACING_MODE": 1, "WORKSPACE_DIR": "missing"})


def test_nothing_is_written_or_printed_by_default(capfd):
    run_twice()
    assert [str(each) for each in Path().rglob("*")] == ["work"]
    assert capfd.readouterr() == ("", "")


def test_the_graph_is_drawn_also_from_a_warm_cache():
    operands = []
    for level in (1, 2):
        run_twice(GRAPH_DOT_DUMP=level)
        before, after = (
            Path(f"{stage}_lower_model-0-subg-0.dot").read_text() for stage in ("before", "after")
        )
        assert 'operation6 [label="6 : ADD" shape=rect]' in before
        assert r'operation6 [label="6 : ADD\n[reference]" shape=rect]' in after
        operands.append((after.count("doublecircle"), after.count("ellipse")))
    assert operands == [(3, 6), (3, 15)]


def test_names_stay_text_in_a_drawing():
    model = chain(1)
    model.graphs[0].inputs[0].name = 'a"]; b [x="\\\n'
    Session(model, settings={"GRAPH_DOT_DUMP": 1}).prepare()
    assert r'"0 : a\"]; b [x=\"\\?\nfloat32[4]"' in Path("after_lower_model-0-subg-0.dot").read_text()


@pytest.mark.parametrize("key", ["ENABLE_LOG", "ONERT_LOG_ENABLE", "NEURUN_LOG_ENABLE"])
def test_the_log_goes_to_stderr(key, capfd, monkeypatch):
    monkeypatch.setenv(key, "1")
    run_twice()
    out, err = capfd.readouterr()
    assert (out, err.count("Start execution"), err.count("Placement")) == ("", 2, 8)


def test_each_run_appends_its_ranges():
    run_twice(MINMAX_DUMP=1, WORKSPACE_DIR="work")
    runs, image = minmax.read_runs("work/minmax.bin"), normal(1, 6, 6, 3)
    assert [len(each.operators) for each in runs] == [8, 8]
    assert runs[0].inputs.tolist() == [[image.min(), image.max()]]


def test_a_profile_neither_moves_nor_changes_state_that_is_updated_in_place():
    net = Net()
    state = tensor((1, 8), variable=True)
    weights = normal(8, 2), normal(8, 8, seed=1), normal(8, seed=2)
    model = net.model(net("RNN", net.input((1, 2)), *weights, state))
    profiled, plain, inputs = Session(model), Session(model), [normal(1, 2)]
    assert_same(profiled.run(inputs), plain.run(inputs))

    for _ in range(2):
        assert sum(each.nbytes for each in profiled.profile(inputs)) == inputs[0].nbytes
    assert_same(profiled.run(inputs), plain.run(inputs))
