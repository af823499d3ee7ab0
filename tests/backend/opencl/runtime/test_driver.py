"""What a driver's state may do to a session: cached programs, and forks."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from neurun import Session
from neurun.backend.opencl.runtime.device import Device, open_device
from neurun.backend.opencl.runtime.runner import OpenclSegment
from neurun.frontend.circle import write_model
from neurun.ops.base.operator import OPERATORS
from tests.support.models import single_op_model, tensor
from tests.support.opencl import opencl_backend


@pytest.fixture
def model(tmp_path, monkeypatch):
    opencl_backend()
    monkeypatch.setenv("NEURUN_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "negate.circle"
    path.write_bytes(write_model(single_op_model(OPERATORS["NEG"](), tensor((4,)))))
    return path


def compiles(model):
    """Runs the model, and says whether that took compiling."""
    steps = []
    with Session(model, backend="opencl", strict=True, progress=lambda *done: steps.append(done)) as session:
        assert session.run([np.float32([1, 2, 3, 4])])[0].tolist() == [-1, -2, -3, -4]
    return bool(steps)


def test_a_program_built_with_other_options_is_not_reused(model, monkeypatch):
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-fast-relaxed-math")
    assert [compiles(model), compiles(model)] == [True, False]
    monkeypatch.delenv("PYOPENCL_BUILD_OPTIONS")
    assert [compiles(model), compiles(model)] == [True, False]


def test_the_versions_of_the_platform_and_the_device_tell_drivers_apart(model):
    def identity(platform, version):
        platform = SimpleNamespace(name="ARM Platform", version=platform)
        device = Device(
            SimpleNamespace(name="Mali", driver_version="3.0", version=version, platform=platform)
        )
        device.target = open_device().target
        return ascii(device.identity)

    assert len({identity(*each) for each in [("r1", "r1"), ("r1", "r1"), ("r2", "r1"), ("r1", "r2")]}) == 3


def test_a_cached_program_that_the_driver_rejects_is_built_again(model, monkeypatch):
    def rejected(segment):
        return vars(replace(segment, binaries=[b"of another driver" * 9] * len(segment.binaries)))

    with monkeypatch.context() as patch:
        patch.setattr(OpenclSegment, "__getstate__", rejected)
        assert compiles(model)
    assert [compiles(model), compiles(model)] == [True, False]


FORK = """
import os, signal, sys, weakref
import numpy as np, neurun

def attempt(action):
    try:
        print(action(), flush=True)
    except neurun.NeurunError as error:
        print(error, flush=True)

session, ones = neurun.Session(sys.argv[1], backend="opencl", strict=True), [np.ones(4, "f")]
session.run(ones), session.run(ones)
(staged,) = session._context.current.executable.runners[0].inputs  # Some drivers share it with a child.
runner = weakref.ref(session._context.current.executable.runners[0])
if not os.fork():
    signal.alarm(60)
    assert runner()  # NVIDIA's driver would free the parent's buffers with it.
    attempt(lambda: session.run([np.zeros(4, "f")]))
    assert staged.all()
    attempt(lambda: session.profile(ones))
    attempt(lambda: session.run([np.ones(5, "f")]))
    attempt(lambda: neurun.Session(sys.argv[1], backend="opencl", strict=True).run(ones))
    session.close()
    sys.exit()
print(os.wait()[1], session.run(ones)[0])
"""


def test_a_forked_child_gets_one_clear_error_and_the_parent_goes_on(model):
    result = subprocess.run([sys.executable, "-c", FORK, model], capture_output=True, text=True)
    *errors, parent = result.stdout.splitlines()
    assert parent == "0 [-1. -1. -1. -1.]", result.stderr
    assert len(errors) == 4 and all("forked" in each and "spawn" in each for each in errors), errors
