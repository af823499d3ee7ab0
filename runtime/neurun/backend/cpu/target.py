"""The instruction sets that code is generated for. Finding the host's does not import LLVM."""

from __future__ import annotations

from typing import NamedTuple

from neurun import system
from neurun.errors import ConfigError, RunError


class Isa(NamedTuple):
    name: str
    machine: str  # As in an LLVM triple.
    baseline: str  # LLVM's name for a processor that has just the required features.
    vector_bytes: int
    registers: int
    extras: frozenset[str] = frozenset()  # Optional features, by their LLVM names.
    spare_adders: bool = False  # Vector additions do not compete with multiply-adds.
    reduced: bool = False  # Whether float products may be formed in int16.

    @property
    def lanes(self) -> int:
        """32-bit elements in a vector."""
        return self.vector_bytes // 4

    @property
    def is_x86(self) -> bool:
        return self.machine == "x86_64"

    @property
    def has_masks(self) -> bool:
        return self.name == "avx512"

    @property
    def has_fma(self) -> bool:
        """Also whether float16 converts in hardware: the two come together."""
        return self.name != "sse"


AVX512 = Isa("avx512", "x86_64", "x86-64-v4", 64, 32)
AVX2 = Isa("avx2", "x86_64", "x86-64-v3", 32, 16)
SSE = Isa("sse", "x86_64", "x86-64-v2", 16, 16)
NEON = Isa("neon", "aarch64", "generic", 16, 32)

_X86_64_V3 = system.X86_64_V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_X86_64_V4 = _X86_64_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# For each, widest first: the features that it needs, and those that it can use.
_FEATURES: dict[Isa, tuple[frozenset[str], set[str]]] = {
    AVX512: (_X86_64_V4, {"avx512vnni", "avx512vbmi", "amx-int8"}),
    AVX2: (_X86_64_V3, {"avxvnni"}),
    SSE: (system.X86_64_V2, set()),
    NEON: (frozenset(), {"dotprod"}),
}
_ZEN4_FAMILY = 25


def host_isas() -> list[Isa]:
    """Those that this processor runs, widest first."""
    try:
        _, features, vendor, family = system.processor()
    except RunError as error:
        raise ConfigError(error.message, error.hint) from error
    if "amx-int8" in features and not system.request_amx():
        features -= {"amx-int8"}
    zen = vendor == "AuthenticAMD" and family >= _ZEN4_FAMILY
    return [
        isa._replace(extras=features & optional, spare_adders=zen)
        for isa, (required, optional) in _FEATURES.items()
        if isa.machine == system.architecture() and features >= required
    ]


def choose_isa(name: str) -> Isa:
    """The host's widest, or the one named. A name that ends in "-base" leaves out the optional features."""
    choices = {isa.name: isa for isa in host_isas()}
    choices |= {f"{key}-base": isa._replace(extras=frozenset()) for key, isa in choices.items() if isa.extras}
    if not choices:
        raise ConfigError(f"no code is generated for {system.architecture()}", "use opencl or reference")
    if name and name.lower() not in choices:
        raise ConfigError(
            f"NEURUN_ISA={name} is not one that this processor runs", f"use {', '.join(choices)}"
        )
    return choices[name.lower()] if name else next(iter(choices.values()))
