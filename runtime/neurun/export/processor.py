"""Generates the test of whether a processor runs a target's code."""

from __future__ import annotations

from neurun import system
from neurun.backend.cpu.host import required_features
from neurun.backend.cpu.llvm.values import Pointer, Value
from neurun.backend.cpu.runtime.structs import INDEX
from neurun.backend.cpu.target import Target
from neurun.export.linux import system_call
from neurun.export.module import Module, Routine
from neurun.ir.tensor import I32

_ARMV7_FEATURES = {"neon": 12, "vfp4": 16, "hwdiv-arm": 17, "d32": 19}  # Their bits in AT_HWCAP.


def baseline(target: Target) -> Target:
    """For the code around the kernels, which must get as far as refusing any processor."""
    features = target.features & {"hwdiv-arm"}  # That code divides only after the test.
    cpu = "x86-64" if target.is_x86 else "generic"
    return target._replace(cpu=cpu, features=features, vector_bytes=16, schedule="generic")


def define_supported(module: Module, target: Target) -> None:
    f = module.define("supported", I32)
    features = required_features(target)
    if target.is_x86:
        _test_x86(f, features)
    else:
        for name in sorted(features):
            is_wide = target.is_aarch64
            entry, bit = (
                system.ARM_FEATURES[name][:2] if is_wide else (system.AT_HWCAP, _ARMV7_FEATURES[name])
            )
            _require_bits(f, f.run(f.libc("getauxval"), entry, gives=INDEX), 1 << bit)
    f.exit(1)


def _require_bits(f: Routine, word: Value, bits: int) -> None:
    f.exit(0, (word & bits).differs(bits))


def _test_x86(f: Routine, features: frozenset[str]) -> None:
    registers, answers = f.local(I32, 4), dict[tuple[int, int], list[Value]]()

    def cpuid(leaf: int, subleaf: int) -> list[Value]:
        """Each is asked once, as it traps in a virtual machine."""
        if (leaf, subleaf) not in answers:
            if leaf != (first := leaf & system.EXTENDED_LEAVES):
                f.exit(0, cpuid(first, 0)[0] & 0xFFFF < leaf - first)
            answers[leaf, subleaf] = _cpuid(f, leaf, subleaf, registers)
        return answers[leaf, subleaf]

    needed_state = 0
    for leaf, subleaf, register, state, bits in system.X86_FEATURES:
        if mask := sum(1 << bit for name, bit in bits.items() if name in features):
            _require_bits(f, cpuid(leaf, subleaf)[register], mask)
            needed_state |= state
    if needed_state:
        _require_bits(f, cpuid(1, 0)[2], system.OSXSAVE)
        _require_bits(f, f.run("xgetbv", gives=I32), needed_state)
    if "amx-int8" in features:
        f.exit(0, system_call(f, *system.AMX_REQUEST).differs(0))


def _cpuid(f: Routine, leaf: int, subleaf: int, registers: Pointer) -> list[Value]:
    f.run("cpuid", leaf, subleaf, registers)
    return [registers.at(each).load() for each in range(4)]
