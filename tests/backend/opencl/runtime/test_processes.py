"""Compiling in other processes. A script stands in for NVIDIA's compilers."""

import os
import sys
from ctypes import c_int32

import pytest

from neurun.backend.opencl.runtime import nvidia_compiler
from neurun.backend.opencl.runtime.device import PROBE, Device
from neurun.backend.opencl.runtime.processes import Compilations
from neurun.compiling import compiling
from neurun.errors import CancelledError
from tests.support.opencl import opencl_backend

SCRIPT = """
import os, signal, sys
source = sys.stdin.read()
if source == "hang": signal.pause()
sys.stdout.write(sys.argv[1] + source)
sys.stdout.flush()
if source == "crash": os.kill(os.getpid(), signal.SIGKILL)
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's driver is for Linux")


@pytest.fixture
def script(tmp_path):
    (tmp_path / "compiler.py").write_text(SCRIPT)
    return str(tmp_path / "compiler.py")


def held():
    with open("/proc/thread-self/children") as children:
        return children.read().split(), os.listdir("/proc/self/fd")


def test_binaries_come_in_order_and_a_crash_gives_none(script):
    before = held()
    with Compilations(script, ["sm "], ["a", "crash", "b" * 200_000], 2) as binaries:
        assert list(binaries) == [b"sm a", b"", b"sm " + b"b" * 200_000]
    assert held() == before


def test_cancelling_ends_the_processes(script):
    before = held()
    with (
        pytest.raises(CancelledError),
        compiling(c_int32(1)),
        Compilations(script, [""], ["hang"] * 3, 2) as binaries,
    ):
        assert len(held()[0]) == len(before[0]) + 2
        list(binaries)
    assert held() == before


@pytest.mark.parametrize(("probed", "kernels"), [(b"ptx", "adc"), (b"other ptx", "abc")])
def test_the_driver_builds_what_the_processes_did_not_or_cannot_be_trusted_to(
    tmp_path, monkeypatch, probed, kernels
):
    backend = opencl_backend()
    device, sources = backend._device, [f"kernel void {name}(global int* x) {{ *x = 1; }}" for name in "abcd"]
    (tmp_path / "binary").write_bytes(device.build(sources[3:], backend.target)[0])
    (tmp_path / "compiler.py").write_text(
        "import sys\n"
        f"made = {{'a': b'not a binary' * 9, 'b': open({str(tmp_path / 'binary')!r}, 'rb').read()}}\n"
        f"sys.stdout.buffer.write({probed!r} if sys.argv[1] == 'ptx' else made[sys.stdin.read()[12]])"
    )
    in_driver = device._build_in_driver

    def with_known_probe(sources, *rest):
        return [(PROBE, b"ptx\0")] if sources == [PROBE] else in_driver(sources, *rest)

    monkeypatch.setattr(device, "_build_in_driver", with_known_probe)
    monkeypatch.setattr(nvidia_compiler, "__file__", str(tmp_path / "compiler.py"))
    monkeypatch.setattr(Device, "_nvidia_architecture", "sm_90")
    programs = device.load(device.build(sources[:3], backend.target))
    assert [each.kernel_names for each in programs] == list(kernels)


def test_nvidias_programs_are_kept_as_machine_code():
    backend = opencl_backend()
    if not backend.target.ptx:
        pytest.skip("the device is not NVIDIA's")
    assert (
        backend._device.build(["kernel void a(global int* x) { *x = 1; }"], backend.target)[0][:4]
        == b"\x7fELF"
    )
