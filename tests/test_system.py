"""What is learnt of the machine, and what a user of a small or odd one is told."""

import os
import platform
import sys
import sysconfig
import tomllib

import pytest
from packaging.requirements import Requirement

from neurun import Session, system
from neurun.backend import cpu
from tests.support.commands import SAMPLE, SAMPLE_EXPECTED, SAMPLE_INPUT, error_of, require_tool, run, start
from tests.support.networks import chain

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_x86 = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64")
RUNNER = (sys.executable, os.path.join(sysconfig.get_path("scripts"), "nnpackage_run"))
CHECKED = (SAMPLE, "--load", SAMPLE_INPUT, "--expect", SAMPLE_EXPECTED, "--strict")

V1 = "4:memory:/job/step\n3:cpuset:/other\n2:cpu,cpuacct:/job/step\n0::/\n"
V1_MOUNTS = [
    ("/", "memory", "cgroup", "rw,memory"),
    ("/", "cpuset", "cgroup", "rw,cpuset"),
    ("/", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
]
V2_MOUNTS = [("/", "", "cgroup2", "rw")]
CGROUPS = {
    "version 2, in a container": ("0::/\n", V2_MOUNTS, {"memory.max": 5000, "cpu.max": "250000 100000"}),
    "version 2, limited above": (
        "0::/job/step\n",
        V2_MOUNTS,
        {
            "job/memory.max": 5000,
            "job/cpu.max": "150000 50000",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
            "other/memory.max": 1,
        },
    ),
    "version 1, nested": (
        V1,
        V1_MOUNTS,
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/job/memory.limit_in_bytes": 9000,
            "memory/job/step/memory.limit_in_bytes": 5000,
            "cpu,cpuacct/job/cpu.cfs_quota_us": 300000,
            "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/job/step/cpu.cfs_quota_us": -1,
        },
    ),
    "version 1, with a subtree mounted": (
        V1,
        [("/job", *mount[1:]) for mount in V1_MOUNTS],
        {
            "memory/step/memory.limit_in_bytes": 5000,
            "cpu,cpuacct/cpu.cfs_quota_us": 300000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_the_least_limit_of_any_enclosing_cgroup_holds(name, tmp_path, monkeypatch):
    groups, mounts, files = CGROUPS[name]
    monkeypatch.setattr(system, "_PROCESS", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(
        "".join(
            f"40 36 0:36 {root} {tmp_path}/c\\040groups/{folder} rw shared:9 - {kind} cgroup {options}\n"
            for root, folder, kind, options in mounts
        )
    )
    assert system.usable_cores() == 8
    for path, value in files.items():
        (tmp_path / "c groups" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "c groups" / path).write_text(f"{value}\n")

    assert (system.usable_cores(), system.memory_limit().nbytes) == (3, 5000)
    assert "cgroup" in system.memory_limit().remedy


@pytest.mark.parametrize(("allowed", "count"), [(range(8), 4), (range(3), 3), (range(2, 5), 1), ((8, 9), 2)])
def test_little_cores_are_used_only_where_there_are_no_others(allowed, count, tmp_path, monkeypatch):
    for number, capacity in enumerate([414] * 4 + [1002, 1002, 1024, 1024]):
        (tmp_path / f"cpu{number}").mkdir()
        (tmp_path / f"cpu{number}" / "cpu_capacity").write_text(f"{capacity}\n")
    monkeypatch.setattr(system, "_CORES", str(tmp_path))
    monkeypatch.setattr(system, "_PROCESS", str(tmp_path))
    monkeypatch.setattr(system, "architecture", lambda: "aarch64")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    assert system.usable_cores() == count


@on_x86
def test_the_processor_agrees_with_llvm():
    import llvmlite.binding as llvm

    known = {name for *_, bits in system.X86_FEATURES for name in bits}
    host = llvm.get_host_cpu_features()
    assert system.processor().features == {name for name in known if host[name]}


@on_x86
@pytest.mark.parametrize(("model", "isa"), [("Nehalem", "sse"), ("SandyBridge", "sse"), ("Haswell", "avx2")])
def test_an_emulated_processor_gets_its_own_instructions(model, isa, monkeypatch):
    require_tool("qemu-x86_64")
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It would name the real processor's kernels.
    script = "import neurun; print(neurun.describe_backend('cpu').device)"
    assert run("qemu-x86_64", "-cpu", model, sys.executable, "-c", script).stdout.endswith(f"({isa})\n")


@on_x86
def test_a_processor_below_the_baseline_gets_one_error():
    require_tool("qemu-x86_64")
    assert "below x86-64-v2: it lacks popcnt" in error_of("qemu-x86_64", "-cpu", "qemu64", *RUNNER, SAMPLE)
    script = "import neurun\ntry: neurun.Session\nexcept neurun.ConfigError as error: print(error)"
    assert "below x86-64-v2" in run("qemu-x86_64", "-cpu", "qemu64", sys.executable, "-c", script).stdout


@pytest.mark.parametrize("main", ["run_main", "nnpkg_main"])
def test_windows_gets_one_error(main):
    script = (
        "import ctypes, os, sys, threading\n"
        "sys.platform, sys.modules['resource'], sys.modules['fcntl'] = 'win32', None, None\n"
        "del os.uname, os.set_blocking, os.register_at_fork\n"
        f"from nnpackage_run.process import {main}; {main}()"
    )
    assert "WSL 2" in error_of(sys.executable, "-c", script)


@pytest.mark.parametrize(("kind", "name"), [("darwin", "Intel Macs"), ("linux", "Alpine")])
def test_a_platform_without_llvmlite_is_told_what_works(kind, name, monkeypatch):
    model = chain(1)
    Session(model, backend="reference").prepare()  # Other libraries look at the platform once.
    monkeypatch.setattr(cpu, "find_spec", lambda _: None)
    monkeypatch.setattr(system, "architecture", lambda: "x86_64")
    monkeypatch.setattr(system, "libc", object)
    monkeypatch.setattr(sys, "platform", kind)
    session = Session(model, settings={"NEURUN_ISA": ""})
    (notice,) = session.notices
    assert f"no wheel for {name}" in notice
    assert notice.endswith("opencl and reference work here")
    assert session.run([[0, 1, 2, 3]])[0].tolist() == [1, 2, 3, 4]


@on_linux
@pytest.mark.parametrize(
    ("flag", "limits"),
    [("-v", [24, 60, 90, 120, 160, 250, 320, 335, 600]), ("-d", [16, 48, 80, 120, 135, 300])],
)
def test_running_out_of_memory_is_reported_as_that_at_any_stage(flag, limits):
    statuses = []
    for megabytes in limits:
        limited = ("sh", "-c", f'ulimit {flag} {megabytes << 10}; exec "$@"', "sh")
        with start(*limited, *RUNNER, *CHECKED, NEURUN_CACHE=0, NUM_THREADS=2) as process:
            message = process.communicate()[1]
        statuses.append(process.returncode)
        expected = (
            f"error: out of memory: this process can have {megabytes} MiB; "
            f"raise `ulimit {flag}`, or use smaller shapes\n"
        )
        assert (process.returncode, message) in [(0, ""), (255, expected)]
    assert (statuses[0], statuses[-1]) == (255, 0)


@on_linux
def test_compiling_stops_before_numpy_could_lack_a_small_buffer():
    script = (
        "import re, resource, sys, neurun\n"
        "first, second = (neurun.Session(sys.argv[1], backend='reference') for _ in range(2))\n"
        "first.prepare()\n"
        "used = int(re.search(r'VmData:\\s*(\\d+)', open('/proc/self/status').read())[1]) << 10\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (used + (2 << 20),) * 2)\n"
        "try: second.prepare()\n"
        "except neurun.LimitError as error: print(error)"
    )
    assert run(sys.executable, "-c", script, SAMPLE, NEURUN_CACHE=0).stdout.startswith("out of memory")


def test_other_failures_are_not_blamed_on_memory():
    for error in (ImportError("no such module"), OSError("no such library"), RuntimeError(), ValueError()):
        assert not system.is_out_of_memory(error)


@pytest.mark.parametrize(
    ("kind", "machine", "wanted"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("darwin", "arm64", True),
        ("darwin", "x86_64", False),
        ("linux", "armv7l", False),
        ("linux", "riscv64", False),
    ],
)
def test_llvmlite_is_required_only_where_it_has_a_wheel(kind, machine, wanted):
    project = tomllib.loads((SAMPLE.parents[1] / "pyproject.toml").read_text())["project"]
    (marker,) = (each.marker for each in map(Requirement, project["dependencies"]) if each.name == "llvmlite")
    assert marker.evaluate({"sys_platform": kind, "platform_machine": machine}) == wanted
