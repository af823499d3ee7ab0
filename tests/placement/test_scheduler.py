"""PROFILING_MODE and USE_SCHEDULER."""

import json
from pathlib import Path

import pytest

from neurun import ConfigError, Session
from neurun.frontend.circle import write_model
from tests.support.models import assert_same
from tests.support.networks import Net, eight_operators, normal

TIMES = Path("exec_time.json")
SETTINGS = {"USE_SCHEDULER": 1, "BACKENDS": "cpu;reference"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scheduled(cpu, reference, copying=0, **options):
    """Places NEG, ABS, NEG, given the times of NEG and ABS on each backend."""
    net = Net()
    content = write_model(net.model(net("NEG", net("ABS", net("NEG", net.input((4,)))))))
    times = {
        backend: {
            name: {"0": [[32, time]]}
            for name, time in zip(("Neg", "Abs", "Permute"), (*own, copying), strict=True)
        }
        for backend, own in (("cpu", cpu), ("reference", reference))
    }
    TIMES.write_text(json.dumps(times))
    return [each.backend for each in Session(content, settings=SETTINGS, **options).placement]


def test_operators_follow_the_times_and_the_cost_of_copies():
    assert scheduled((900, 900), (100, 100)) == ["reference"] * 3
    assert scheduled((100, 9000), (9000, 100)) == ["cpu", "reference", "cpu"]
    assert scheduled((100, 9000), (9000, 100), copying=20_000) == ["cpu"] * 3


def test_a_small_gain_is_not_worth_a_cut():
    assert scheduled((1000, 1000), (5000, 800)) == ["cpu"] * 3


def test_a_demand_beats_the_times():
    assert scheduled((900, 900), (100, 100), op_backends={"ABS": "cpu"}) == ["reference", "cpu", "reference"]


def test_profiling_records_every_backend_in_upstreams_layout():
    model, inputs = eight_operators(), [normal(1, 6, 6, 3)]
    TIMES.write_text('{"cpu": {"FullyConnected": {"0": [[56, 14]]}}}')
    expected = Session(model, settings={"PROFILING_MODE": 1, "BACKENDS": "reference;cpu"}).run(inputs)
    times = json.loads(TIMES.read_text())
    assert times["cpu"]["FullyConnected"] == {"0": [[56, 14]]}
    for backend in ("cpu", "reference"):
        ((size, time),) = times[backend]["Conv2D"]["0"]
        assert size == 4 * (108 + 216 + 8 + 288) and isinstance(time, int)
    session = Session(model, settings={"USE_SCHEDULER": 1, "BACKENDS": "reference;cpu"})
    assert {each[2:4] for each in session.placement} == {("cpu", "USE_SCHEDULER")}
    assert_same(session.run(inputs), expected, 1e-5)


@pytest.mark.parametrize("text", [None, "[", '{"cpu": 3}', '{"cpu": {"Neg": {"0": [[1]]}}}'])
def test_missing_or_malformed_times_are_an_error(text):
    if text:
        TIMES.write_text(text)
    with pytest.raises(ConfigError, match="PROFILING_MODE=1"):
        Session(eight_operators(), settings=SETTINGS)
