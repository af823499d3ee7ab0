"""Finds the `Target` of the processor that runs this process, without importing LLVM."""

from __future__ import annotations

from neurun import system
from neurun.backend.cpu.named_targets import TARGETS
from neurun.backend.cpu.target import AVX2, AVX512, SSE, Core, Target, Transfers
from neurun.errors import ConfigError, RunError

_X86_64_V3 = system.X86_64_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_X86_64_V4 = _X86_64_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# For each, widest first: the features that it needs, and those that it can use.
_FEATURES: dict[Target, tuple[frozenset[str], set[str]]] = {
    AVX512: (_X86_64_V4, {"avx512vnni", "avx512vbmi", "amx-int8"}),
    AVX2: (_X86_64_V3, {"avxvnni"}),
    SSE: (system.X86_64_V2, set()),
}
_ZEN4_FAMILY = 25
_ARM, _QUALCOMM, _APPLE = 0x41, 0x51, 0x61
# By implementer and part: Cortex-A34, A53, A35, A55, A65, A510, A520, A320, Neoverse E1; little Kryos.
_IN_ORDER = {(_ARM, part) for part in (0xD02, 0xD03, 0xD04, 0xD05, 0xD06, 0xD46, 0xD80, 0xD8F, 0xD4A)}
_IN_ORDER |= {(_QUALCOMM, part) for part in (0x801, 0x803, 0x805)}
# Cortex-X1, X1C, X2, X3, X4, X925, Neoverse V1, V2, V3AE, V3; Oryon. So are Apple's.
_FOUR_PIPES = {(_ARM, p) for p in (0xD44, 0xD4C, 0xD48, 0xD4E, 0xD82, 0xD85, 0xD40, 0xD4F, 0xD83, 0xD84)}
_FOUR_PIPES |= {(_QUALCOMM, 0x001)}


def required_features(target: Target) -> frozenset[str]:
    """All that a processor must have to run its code."""
    return target.features.union(
        *(needed for each, (needed, _) in _FEATURES.items() if each.cpu == target.cpu)
    )


def nearest_arm_core(processor: system.Processor) -> str:
    """The named target most like its fastest core. Affinity plays no part, so that it changes no result."""
    parts, has_dot_product = processor.parts, "dotprod" in processor.features
    if processor.vendor == "Apple" or any(part in _FOUR_PIPES or part[0] == _APPLE for part in parts):
        return "neoverse-v2"
    if parts and parts <= _IN_ORDER:
        return "cortex-a55" if has_dot_product else "cortex-a53"
    return "cortex-a76" if has_dot_product else "cortex-a72"


def host_targets() -> list[Target]:
    """Those that this processor runs, widest first."""
    try:
        processor = system.processor()
    except RunError as error:
        raise ConfigError(error.message, error.hint) from error
    features = processor.features
    if system.architecture() == "aarch64":
        return [TARGETS[nearest_arm_core(processor)]._replace(features=features)]
    if "amx-int8" in features and not system.request_amx():
        features -= {"amx-int8"}
    is_zen = processor.vendor == "AuthenticAMD" and processor.family >= _ZEN4_FAMILY
    core = Core(spare_adders=is_zen, prefetches_nearest=is_zen)
    # On the mesh of Intel's servers, a core reads the shared cache hardly faster than memory.
    is_mesh = processor.vendor == "GenuineIntel" and features >= _X86_64_V4
    transfers = Transfers(l3_bytes_per_cycle=6) if is_mesh else Transfers()
    return [
        target._replace(features=features & optional, core=core, transfers=transfers)
        for target, (required, optional) in _FEATURES.items()
        if target.architecture == system.architecture() and features >= required
    ]


def host_target(isa: str = "") -> Target:
    """The widest, or the one named. A name that ends in "-base" leaves out the optional features."""
    targets = host_targets()
    choices = {each.isa: each for each in targets}
    choices |= {f"{each.isa}-base": each._replace(features=frozenset()) for each in targets if each.features}
    choices |= {
        name: named
        for name, named in TARGETS.items()
        if any(
            (named.triple, named.isa) == (t.triple, t.isa) and named.features <= t.features for t in targets
        )
    }
    if not choices:
        raise ConfigError(f"no code is generated for {system.architecture()}", "use opencl or reference")
    if isa and isa.lower() not in choices:
        raise ConfigError(
            f"NEURUN_ISA={isa} is not one that this processor runs", f"use {', '.join(choices)}"
        )
    return choices[isa.lower()] if isa else targets[0]
