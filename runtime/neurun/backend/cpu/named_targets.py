"""Targets by the names that people know them by.

The Arm cores' costs are not measured. They follow Arm's optimisation guides, and the caches and memory of the
boards that are named here.
"""

from neurun.backend.cpu.target import (
    AVX2,
    AVX512,
    NEON,
    NEON32,
    SSE,
    Caches,
    Core,
    Target,
    Transfers,
    Unrolling,
)

HOST = "host"  # The name of this processor's own.
_KIB, _MIB = 1 << 10, 1 << 20
_ARMV8_2 = frozenset({"dotprod", "fullfp16", "lse", "rdm"})
_ARM = NEON._replace(
    unrolling=Unrolling(
        k_loop_multiply_adds=96, whole_k_multiply_adds=128, epilogue_cycles=400, sliding_operations=640
    )
)


def _caches(l1_bytes: int, l1_ways: int, l2_bytes: int, l3_bytes: int) -> Caches:
    """Each use gets the share of L2 that the defaults give it of a mebibyte."""
    budgets = {
        name: size * l2_bytes // _MIB
        for name, size in Caches()._asdict().items()
        if name.startswith("l2_") or name in ("resident_bytes", "cold_bytes")
    }
    way = l1_bytes // l1_ways
    return Caches(l1_bytes, l1_ways, way, way // 8, l3_weight_bytes=l3_bytes // 2, **budgets)


def _transfers(l2: float, l3: float, memory: float) -> Transfers:
    """From bytes per cycle."""
    return Transfers(
        l2_bytes_per_cycle=l2,
        l3_bytes_per_cycle=l3,
        memory_bytes_per_cycle=memory,
        prefetched_bytes_per_cycle=0.7 * memory,
        prefetch_distance=2 * _KIB,
        copy_cycles_per_byte=1 / l2,
        spill_cycles_per_byte=1 / l3,
        scattered_spill_cycles_per_byte=2 / l3,
        reread_cycles_per_byte=(0.1 / l2, 0.25 / l3),
    )


def _core(pipes: float, loads: float, divide: float, in_order: bool = False) -> Core:
    """From the 128-bit operations and loads that issue in a cycle, and the cycles of a division."""
    return Core(
        multiply_adds_per_cycle=pipes,
        loads_per_cycle=loads,
        in_order=in_order,
        load_drag=1 if in_order else 0.12,
        operation_cycles=1 / pipes,
        divide_cycles=divide,
        sqrt_cycles=divide,
        gather_cycles=3 + 4 / loads,
        multiply_high_cycles=4 / pipes,
        transform_cycles=(3.4 / pipes, 4.8 / pipes, 6.8 / pipes),
    )


# Raspberry Pi 3 and Zero 2. It issues in order, and four cores share its L2.
CORTEX_A53 = _ARM._replace(
    schedule="cortex-a53",
    core=_core(pipes=1, loads=0.5, divide=28, in_order=True),
    caches=_caches(32 * _KIB, 4, 256 * _KIB, 512 * _KIB),
    transfers=_transfers(6, 3, 1.5),
)
# RK3566 and the little cores of RK3588. It issues in order too.
CORTEX_A55 = CORTEX_A53._replace(
    schedule="cortex-a55",
    features=_ARMV8_2,
    core=_core(pipes=1, loads=0.5, divide=20, in_order=True),
    transfers=_transfers(8, 4, 2),
)
# Raspberry Pi 4, and the large cores of RK3399.
CORTEX_A72 = _ARM._replace(
    schedule="cortex-a72",
    core=_core(pipes=1, loads=1, divide=14),
    caches=_caches(32 * _KIB, 2, 512 * _KIB, _MIB),
    transfers=_transfers(10, 5, 2.5),
)
# Raspberry Pi 5, and the large cores of RK3588. LLVM describes its pipes only for its twin in servers.
CORTEX_A76 = _ARM._replace(
    schedule="neoverse-n1",
    features=_ARMV8_2,
    core=_core(pipes=2, loads=2, divide=8),
    caches=_caches(64 * _KIB, 4, 512 * _KIB, 2 * _MIB),
    transfers=_transfers(24, 8, 4),
)
# Graviton 4, Grace, and the largest cores of phones.
NEOVERSE_V2 = _ARM._replace(
    schedule="neoverse-v2",
    features=_ARMV8_2 | {"i8mm"},
    core=_core(pipes=4, loads=3, divide=7),
    caches=_caches(64 * _KIB, 4, _MIB, 32 * _MIB),
    transfers=_transfers(32, 12, 7),
)
# Raspberry Pi 2, Allwinner H3 and i.MX 6UL. It issues in order, and multiplies one float in a cycle.
CORTEX_A7 = NEON32._replace(
    core=_core(pipes=0.25, loads=0.5, divide=56, in_order=True)._replace(multiply_add_latency=8),
    caches=_caches(32 * _KIB, 4, 128 * _KIB, 512 * _KIB),
    transfers=_transfers(4, 2, 1),
)
# The large cores of Exynos 5422 (Odroid XU4), and Tegra K1.
CORTEX_A15 = NEON32._replace(
    core=_core(pipes=1, loads=1, divide=56)._replace(multiply_add_latency=6),
    caches=_caches(32 * _KIB, 2, 512 * _KIB, 2 * _MIB),
    transfers=_transfers(8, 4, 2),
)

TARGETS: dict[str, Target] = {
    "x86-64-v2": SSE,
    "x86-64-v3": AVX2,
    "x86-64-v4": AVX512,
    "cortex-a53": CORTEX_A53,
    "cortex-a55": CORTEX_A55,
    "cortex-a72": CORTEX_A72,
    "cortex-a76": CORTEX_A76,
    "neoverse-v2": NEOVERSE_V2,
    "cortex-a7": CORTEX_A7,
    "cortex-a15": CORTEX_A15,
}
