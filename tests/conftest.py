"""Keeps the user's cache and settings out of every test, and may move `cpu` to an emulated Arm core."""

import signal
from contextlib import ExitStack

import pytest

import neurun
from benchmarks.arm.emulation import emulated
from benchmarks.arm.machine import CORES

KEPT = {"NEURUN_ISA", "NEURUN_SHARED"}  # These choose what the suite itself covers.


def pytest_addoption(parser):
    parser.addoption("--arm", choices=CORES, help="run this process's generated code on that emulated core")


def pytest_configure(config):
    # A suite that is started in the background inherits an ignored SIGINT, and so would the commands.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if core := config.getoption("arm"):
        stack = ExitStack()
        stack.enter_context(emulated(core))
        config.add_cleanup(stack.close)


@pytest.fixture(scope="session", autouse=True)
def clean_environment(tmp_path_factory):
    """One cache serves the whole run; a test that needs a cold one sets NEURUN_CACHE_DIR itself."""
    with pytest.MonkeyPatch.context() as patch:
        for key in neurun.environment_settings().keys() - KEPT:
            patch.delenv(key)
        patch.setenv("NEURUN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("neurun.plan.cache.MAX_ENTRIES", 200)  # Each write looks at them all.
        yield
