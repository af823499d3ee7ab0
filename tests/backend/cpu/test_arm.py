"""Runs the aarch64 kernels and driver under qemu-user, in an executable that holds a runner's own memory."""

import os
import shutil
import struct
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.runtime import segment
from neurun.backend.cpu.runtime.pool import executable, pages
from neurun.backend.cpu.runtime.records import Job
from neurun.backend.cpu.target import NEON
from neurun.config import Tuning
from neurun.plan.backend import Control
from tests.backend.cpu.chains import random_chain
from tests.support.primitives import GENERATORS, check

QEMU = shutil.which("qemu-aarch64")
pytestmark = pytest.mark.skipif(not QEMU and not os.environ.get("CI"), reason="needs qemu-user")
PAGE = 4096


def start_code(run, job, memory):
    """Calls run(job), writes the memory to standard output, and exits."""
    words = [
        0x58000000 | 12 << 5 | 0,  # ldr x0, job
        0x58000000 | 13 << 5 | 1,  # ldr x1, run
        0xD63F0020,  # blr x1
        0xD2800020,  # mov x0, 1
        0x58000000 | 12 << 5 | 1,  # ldr x1, memory
        0x58000000 | 13 << 5 | 2,  # ldr x2, length
        0xD2800808,  # mov x8, 64 (write)
        0xD4000001,  # svc 0
        0xD2800000,  # mov x0, 0
        0xD2800BA8,  # mov x8, 93 (exit)
        0xD4000001,  # svc 0
        0,
    ]
    return struct.pack("<12I4Q", *words, job, run, memory.ctypes.data, memory.size)


def elf(*arrays):
    """An executable that has each array at its present address, and starts with the first."""
    blocks = sorted(
        (each.ctypes.data, each.tobytes() + bytes(-each.nbytes % PAGE)) for each in arrays if each.size
    )
    header = b"\x7fELF\2\1\1".ljust(16, b"\0")
    header += struct.pack(
        "<HHIQQQIHHHHHH", 2, 183, 1, arrays[0].ctypes.data, 64, 0, 0, 64, 56, len(blocks), 0, 0, 0
    )
    offset = PAGE
    for address, data in blocks:
        header += struct.pack("<IIQQQQQQ", 1, 7, offset, address, address, len(data), len(data), PAGE)
        offset += len(data)
    return header.ljust(PAGE, b"\0") + b"".join(data for _, data in blocks)


@pytest.mark.parametrize("generate", [*GENERATORS, random_chain])
@pytest.mark.parametrize(("core", "extras"), [("cortex-a53", ()), ("cortex-a76", ("dotprod",))])
def test_random_primitives(core, extras, generate, tmp_path, monkeypatch):
    backend = CpuBackend(Tuning(), NEON._replace(features=frozenset(extras)))
    monkeypatch.setattr(
        segment, "thread_pool", lambda *_: SimpleNamespace(address=0, run=None, release=slice)
    )

    def emulate(compiled, inputs):
        # The emulator wants all addresses close together, so nothing may lie on the heap.
        image = compiled.image
        runner, driver, cancel = compiled.load(Control()), executable(image.driver[0]), pages(4)
        tables = [executable(table.tobytes()) for table in runner._tables]
        runner._job[[Job.STEPS, Job.TASKS, Job.CALLS, Job.ARGUMENTS]] = [each.ctypes.data for each in tables]
        runner._job[Job.CANCEL] = cancel.ctypes.data
        for target, array in zip(runner.inputs, inputs, strict=True):
            target[...] = array
        start = executable(
            start_code(driver.ctypes.data + image.driver[1], runner._job.ctypes.data, runner._memory)
        )
        program = tmp_path / "program"
        program.write_bytes(
            elf(
                start,
                driver,
                cancel,
                runner._code,
                runner._memory,
                runner._job,
                *image.weights.blocks,
                *tables,
            )
        )
        program.chmod(0o700)
        with open(tmp_path / "memory", "w+b") as memory:
            subprocess.run([QEMU, "-cpu", core, program], stdout=memory, check=True, timeout=120)
        runner._memory[:] = np.fromfile(tmp_path / "memory", np.uint8)
        return runner.outputs

    for seed in range(1 if generate is random_chain else 20):
        rng = np.random.default_rng(seed + 100 * len(extras))
        assert check(backend, generate(rng), rng, emulate), f"seed {seed}"
