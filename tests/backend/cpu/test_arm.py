"""Runs the aarch64 kernels and driver under qemu-user, in a program that holds a model and a context."""

import os
import shutil
import struct
import subprocess

import numpy as np
import pytest

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.runtime import abi
from neurun.backend.cpu.runtime.pool import executable, pages
from neurun.backend.cpu.target import NEON
from neurun.config import Tuning
from tests.backend.cpu.chains import random_chain
from tests.support.primitives import GENERATORS, check

QEMU = shutil.which("qemu-aarch64")
pytestmark = pytest.mark.skipif(not QEMU and not os.environ.get("CI"), reason="needs qemu-user")
PAGE = 4096


def start_code(initialize, run, context, model):
    """Calls initialize(context, model, 0, 0, 0, 0) and run(context), prints the context, and exits."""

    def load(register, place, constant):  # ldr, from the constants after the 18 words.
        return 0x58000000 | (18 - place + 2 * constant) << 5 | register

    words = [
        load(0, 0, 0),
        load(1, 1, 1),
        *(0xD2800000 | register for register in range(2, 6)),  # mov xN, 0
        load(8, 6, 2),
        0xD63F0100,  # blr x8
        load(0, 8, 0),
        load(8, 9, 3),
        0xD63F0100,  # blr x8
        0xD2800020,  # mov x0, 1
        load(1, 12, 0),
        load(2, 13, 4),
        0xD2800808,  # mov x8, 64 (write)
        0xD4000001,  # svc 0
        0xD2800BA8,  # mov x8, 93 (exit)
        0xD4000001,  # svc 0
    ]
    return struct.pack(
        "<18I5Q", *words, context.ctypes.data, model.ctypes.data, initialize, run, context.size
    )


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
def test_random_primitives(core, extras, generate, tmp_path):
    backend = CpuBackend(Tuning(), NEON._replace(features=frozenset(extras)))

    def emulate(compiled, inputs):
        # The emulator wants all addresses close together, so nothing may lie on the heap.
        image, (code, entries) = compiled.image, compiled.image.driver
        fields = image.model_fields() | {
            "code": np.frombuffer(image.code, np.uint8),
            "weights": image.weights.blob(),
        }
        fields = {
            name: value if isinstance(value, int) else executable(value.tobytes())
            for name, value in fields.items()
        }
        model, driver = executable(abi.MODEL.new(version=abi.VERSION, **fields).tobytes()), executable(code)
        context = pages(image.context_bytes(1))
        ports = [
            np.ndarray(shape, dtype, context, image.arena_start + offset)
            for (shape, dtype), offset in zip(image.port_types, image.tables.ports["offset"], strict=True)
        ]
        for port, array in zip(ports, inputs, strict=False):
            port[...] = array
        functions = [driver.ctypes.data + entries[name] for name in ("initialize", "run")]
        blocks = [each for each in fields.values() if not isinstance(each, int)]
        program = tmp_path / "program"
        program.write_bytes(
            elf(executable(start_code(*functions, context, model)), driver, model, context, *blocks)
        )
        program.chmod(0o700)
        with open(tmp_path / "memory", "w+b") as memory:
            subprocess.run([QEMU, "-cpu", core, program], stdout=memory, timeout=120)
        context[:] = np.fromfile(tmp_path / "memory", np.uint8)
        return ports[len(inputs) :]

    for seed in range(1 if generate is random_chain else 20):
        rng = np.random.default_rng(seed + 100 * len(extras))
        assert check(backend, generate(rng), rng, emulate), f"seed {seed}"
