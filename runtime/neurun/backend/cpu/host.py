"""Finds the `Target` of the processor that runs this process, without importing LLVM."""

from __future__ import annotations

from neurun import system
from neurun.backend.cpu.target import AVX2, AVX512, NEON, SSE, Core, Target
from neurun.errors import ConfigError, RunError

_X86_64_V3 = system.X86_64_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_X86_64_V4 = _X86_64_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# For each, widest first: the features that it needs, and those that it can use.
_FEATURES: dict[Target, tuple[frozenset[str], set[str]]] = {
    AVX512: (_X86_64_V4, {"avx512vnni", "avx512vbmi", "amx-int8"}),
    AVX2: (_X86_64_V3, {"avxvnni"}),
    SSE: (system.X86_64_V2, set()),
    NEON: (frozenset(), {"dotprod"}),
}
_ZEN4_FAMILY = 25


def host_targets() -> list[Target]:
    """Those that this processor runs, widest first."""
    try:
        _, features, vendor, family = system.processor()
    except RunError as error:
        raise ConfigError(error.message, error.hint) from error
    if "amx-int8" in features and not system.request_amx():
        features -= {"amx-int8"}
    core = Core(spare_adders=vendor == "AuthenticAMD" and family >= _ZEN4_FAMILY)
    return [
        target._replace(features=features & optional, core=core)
        for target, (required, optional) in _FEATURES.items()
        if target.architecture == system.architecture() and features >= required
    ]


def host_target(isa: str = "") -> Target:
    """The widest, or the one named. A name that ends in "-base" leaves out the optional features."""
    targets = host_targets()
    choices = {each.isa: each for each in targets}
    choices |= {f"{each.isa}-base": each._replace(features=frozenset()) for each in targets if each.features}
    if not choices:
        raise ConfigError(f"no code is generated for {system.architecture()}", "use opencl or reference")
    if isa and isa.lower() not in choices:
        raise ConfigError(
            f"NEURUN_ISA={isa} is not one that this processor runs", f"use {', '.join(choices)}"
        )
    return choices[isa.lower()] if isa else targets[0]
