"""Runs exported executables, on this processor or under qemu-user."""

import ctypes
import math

import numpy as np

from neurun import system
from neurun.backend.cpu.named_targets import TARGETS
from tests.support.commands import require_tool, run

_EMULATORS = {"x86_64": "qemu-x86_64", "aarch64": "qemu-aarch64", "armv7": "qemu-arm"}


def emulator(target, cpu=None):
    """The words that go before a program for this target; `cpu` is another processor to run it on."""
    architecture = system.architecture() if target == "host" else TARGETS[target].architecture
    if cpu is None and architecture == system.architecture() and not target.startswith("cortex"):
        return []
    require_tool(_EMULATORS[architecture])
    return [_EMULATORS[architecture], "-cpu", cpu or target]


def write_files(files, folder):
    for name, chunks in files.items():
        with open(folder / name, "wb") as file:
            file.writelines(chunks)
        (folder / name).chmod(0o700)


def save_executable(exported, folder):
    write_files({f"{exported.name}_run": exported.executable}, folder)
    return folder / f"{exported.name}_run"


def save_raw(prefix, arrays):
    for position, array in enumerate(arrays):
        np.asarray(array).tofile(f"{prefix}.{position}")
    return prefix


def run_exported(exported, inputs, folder, *options, threads=2):
    """The outputs of its executable."""
    program, load, dump = save_executable(exported, folder), save_raw(folder / "in", inputs), folder / "out"
    words = [*emulator(exported.target), program, "--load:raw", load, "--dump:raw", dump, *options]
    run(*words, NUM_THREADS=threads)
    outputs = [np.fromfile(f"{dump}.{at}", info.dtype) for at, info in enumerate(exported.outputs)]
    assert [each.size for each in outputs] == [math.prod(info.shape) for info in exported.outputs]
    return [each.reshape(info.shape) for each, info in zip(outputs, exported.outputs, strict=True)]


class Library:
    """Calls an exported shared library in this process."""

    def __init__(self, exported, folder):
        write_files(exported.files(), folder)
        self.exported, self._library = exported, ctypes.CDLL(str(folder / f"lib{exported.name}.so"))

    def call(self, name, *arguments):
        function = self._library[f"{self.exported.name}_{name}"]
        function.restype = ctypes.c_void_p if name.startswith("create") else ctypes.c_int
        return function(*map(ctypes.c_void_p, arguments))

    def run(self, model, inputs, signature=0, status=0):
        entry = self.exported.program.entries[signature]
        inputs = [
            np.array(each, info.dtype, order="C") for each, info in zip(inputs, entry.inputs, strict=True)
        ]
        before, outputs = (
            [each.tobytes() for each in inputs],
            [np.empty(info.shape, info.dtype) for info in entry.outputs],
        )
        pointers = [np.array([each.ctypes.data for each in side], np.uintp) for side in (inputs, outputs)]
        assert (
            self.call("run_signature", model, signature, *(each.ctypes.data for each in pointers)) == status
        )
        assert [each.tobytes() for each in inputs] == before
        return outputs
