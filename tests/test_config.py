"""Where settings come from, and how their values are read."""

import pytest

from neurun import ConfigError, usable_cores
from neurun.config import Settings


def test_the_api_beats_the_environment_which_beats_the_package(monkeypatch):
    monkeypatch.setenv("BACKENDS", "environment")
    monkeypatch.setenv("EXECUTOR", "parallel")
    monkeypatch.setenv("NUM_THREADS", "")
    settings = Settings({"BACKENDS": "api"}, {"BACKENDS": "file", "EXECUTOR": "Dataflow", "NUM_THREADS": "5"})
    assert (settings.get("BACKENDS"), settings.executor, settings.threads) == ("api", "Parallel", 5)


def test_placement_need_not_be_inherited(monkeypatch):
    monkeypatch.setenv("OP_BACKEND_Add", "srcn")
    packaged = {"OP_BACKEND_MAP": "0=cpu", "BACKENDS": "cpu", "NUM_THREADS": "3"}
    settings = Settings({"OP_BACKEND_ALLOPS": "reference"}, packaged, inherit_placement=False)
    assert settings.with_prefix("OP_BACKEND_") == [(0, "OP_BACKEND_ALLOPS", "reference")]
    assert (settings.get("BACKENDS"), settings.threads) == ("", 3)


@pytest.mark.parametrize("key", ["TRACE_FILEPATH", "WORKSPACE_DIR", "NEURUN_CACHE_DIR"])
def test_a_package_cannot_choose_paths(key):
    settings = Settings({}, {key: "elsewhere"})
    assert settings.get(key) != "elsewhere"
    assert key in settings.notices[0]


@pytest.mark.parametrize(
    ("text", "meaning"), {"0": 0, "false": 0, "Off": 0, "NO": 0, "1": 1, "yes": 1}.items()
)
def test_booleans(text, meaning):
    assert Settings({"FP16_ENABLE": text}, {}).tuning.reduced_precision == meaning


def test_older_thread_keys_count_and_minus_one_is_automatic():
    assert Settings({"RUY_THREADS": 3}, {}).threads == Settings({"XNNPACK_THREADS": 3}, {}).threads == 3
    assert Settings({"NUM_THREADS": -1, "RUY_THREADS": 999}, {}).threads == usable_cores()


@pytest.mark.parametrize(
    ("key", "text"), [("NUM_THREADS", "many"), ("NUM_THREADS", 10**6), ("EXECUTOR", "Fast")]
)
def test_bad_values_name_their_key(key, text):
    settings = Settings({key: text}, {})
    with pytest.raises(ConfigError, match=key):
        _ = settings.threads, settings.executor
