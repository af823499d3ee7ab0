"""What code is generated for: an instruction set, and a model of the core that runs it.

Times are in cycles, and the defaults were measured on Zen 5. Costs choose among algorithms, so another model
may round floats differently, within the same bounds.
"""

from typing import NamedTuple


class Core(NamedTuple):
    """How fast instructions issue, a vector at a time."""

    multiply_adds_per_cycle: float = 2
    multiply_add_latency: float = 4
    loads_per_cycle: float = 2
    in_order: bool = False  # An instruction that waits holds up all later ones.
    spare_adders: bool = False  # Vector additions do not compete with multiply-adds...
    paired_multiply_adds_per_cycle: float = 2.9  # ...so that paired products reach this.
    prefetches_nearest: bool = False  # Weights come sooner if fetched into the first-level cache.
    latency_margins: tuple[float, float] = (1.05, 1.2)  # What plain and paired sums wait, over the latency.
    load_drag: float = 0.12  # The share of loads' time that arithmetic does not hide.
    operation_cycles: float = 0.4  # Of those that are not listed here.
    divide_cycles: float = 3.0
    sqrt_cycles: float = 5.0
    gather_cycles: float = 8.0
    multiply_high_cycles: float = 1.5
    table_operations: int = 6  # Fewer take no longer than looking bytes up.
    scaling_cycles: float = 3.0  # To scale a row for a paired or rounded product.
    scaling_worth: float = 0.95  # The share of the plain time that those must get below...
    winograd_worth: float = 0.9  # ...and that Winograd must.
    transform_cycles: tuple[float, float, float] = (1.4, 1.9, 2.6)  # Winograd's, along no, one and two axes.
    amx_row_cycles: float = 1.7  # To load a row of a tile register.


class Overheads(NamedTuple):
    """The cycles that it takes to start each of these, whatever its size."""

    call: float = 60
    map_unit: float = 300  # So much work in a unit hides finding its place.
    rewrite: float = 20_000  # A smaller GEMM is not worth the further kernels of a faster form.
    tile: float = 8
    tile_variant: float = 400  # Each further tile shape takes time to compile, and instruction cache.
    reduced_row: float = 25
    scaled_row: float = 22
    amx_tile: float = 150
    amx_call: float = 1000


class Caches(NamedTuple):
    """One core's caches. Each use has its own budget, as it competes with different data."""

    l1_bytes: int = 32 << 10
    l1_ways: int = 8  # So many rows that lie a multiple of a way apart can stay in it.
    l1_way_bytes: int = 4096
    l1_aliasing_bytes: int = 512  # Pixels this far apart share an eighth of it, or less.
    l2_chain_bytes: int = 720 << 10  # For the windows and weights of a depth-first chain.
    l2_window_bytes: int = 240 << 10  # What those windows aim for.
    l2_panel_bytes: int = 640 << 10  # For a panel of weights.
    l2_block_bytes: int = 800 << 10  # For a block of K: of some rows, and of two panels.
    l2_row_block_bytes: int = 480 << 10  # For activations, while weights pass over them.
    l2_stencil_bytes: int = 96 << 10  # For the rows under a depthwise or pooling window.
    l2_winograd_bytes: int = 1 << 20  # For transformed weights, or else for transformed tiles.
    l3_weight_bytes: int = 16 << 20  # Fewer weights than this stay from run to run.
    resident_bytes: int = 96 << 10  # A smaller tensor stays in cache without depth-first tiling.
    cold_bytes: int = 512 << 10  # A larger one has probably left it.


class Transfers(NamedTuple):
    """How fast one core moves data."""

    l2_bytes_per_cycle: float = 36
    l3_bytes_per_cycle: float = 16
    memory_bytes_per_cycle: float = 7  # For a kernel that waits for them.
    prefetched_bytes_per_cycle: float = 5  # What it can draw from memory without waiting.
    few_rows: int = 4  # A GEMM with no more waits for its weights, which the hardware prefetches best.
    refill_drag: float = 0.1  # The share of time that overlapping does not hide: for a panel from L2,
    fetch_drag: float = 0.2  # for prefetched weights,
    winograd_fetch_drag: float = 0.3  # and for transformed ones from memory.
    prefetch_distance: int = 12 << 10  # In bytes.
    prefetch_lines: int = 2  # Ahead of the one in use, within a long pixel.
    prefetched_weight_bytes: int = 16 << 10  # Fewer are not worth prefetching.
    narrowed_weights: int = 1 << 16  # So many floats are worth storing as float16.
    copy_cycles_per_byte: float = 1 / 32
    spill_cycles_per_byte: float = 1 / 24  # To write a tensor out to L3 and read it back.
    scattered_spill_cycles_per_byte: float = 1 / 12  # The same in many streams, as Winograd's tiles are.
    reread_cycles_per_byte: tuple[float, float] = (1 / 400, 1 / 60)  # Prefetched weights, from L2 and L3.


class Threading(NamedTuple):
    """What it costs for cores to work together."""

    barrier_cycles: float = 2500  # For two threads. Each doubling of them adds half as much.
    migration_cycles_per_byte: float = 0.25  # Cores may have no cache in common.
    straying_share: float = 0.12  # Of a tensor that is divided by rows, the part that still migrates.
    segment_cycles: float = 60  # To start writing a piece of a row, which no hardware prefetcher foresees.
    tasks_per_thread: int = 4
    short_task_cycles: int = 12_000  # Work below this is not cut further for the sake of balance.
    long_task_cycles: int = 4_000_000  # A millisecond: how soon a cancelled run stops.
    parallel_gemm_cycles: float = 30_000  # A GEMM of this size is likely to be divided among threads...
    parallel_weights: int = 1 << 15  # ...and so is one with this many weights, by its panels.


class Unrolling(NamedTuple):
    """Where writing code out stops paying for its size and the time to compile it."""

    tile_rows: int = 16
    k_loop_bodies: int = 4  # In one round of the K loop...
    k_loop_multiply_adds: int = 12  # ...if they have no more than so many.
    whole_k_multiply_adds: int = 64  # With no more, a K extent needs no loop.
    stencil_taps: int = 9
    stencil_sums: int = 16
    sliding_operations: int = 0  # If not 0, a window slides along a strip of so many, in place of a tile.
    byte_stencil_sums: int = 14
    epilogue_cycles: float = 150  # A longer epilogue loops over the tile's rows.
    map_cycles: float = 40  # A longer expression keeps the core busy with one vector at a time...
    reduction_cycles: float = 12  # ...and so does such a pass over a row, with its sum.


class Target(NamedTuple):
    isa: str  # The vector instructions, as NEURUN_ISA names them.
    triple: str  # ELF on every system, since only our own linker reads it.
    cpu: str  # LLVM's name for the processor whose instructions may be used...
    vector_bytes: int
    registers: int
    features: frozenset[str] = frozenset()  # ...and for any further ones.
    schedule: str = "generic"  # LLVM's name for the core that instructions are chosen and ordered for.
    pointer_bytes: int = 8
    core: Core = Core()
    overheads: Overheads = Overheads()
    caches: Caches = Caches()
    transfers: Transfers = Transfers()
    threading: Threading = Threading()
    unrolling: Unrolling = Unrolling()
    reduced: bool = False  # Whether float products may be formed in 16 bits.
    any_shape: bool = False  # Whether the packing of weights must not depend on the activations' shapes.

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_armv7(self) -> bool:
        return self.architecture == "armv7"

    @property
    def lanes(self) -> int:
        """32-bit elements in a vector."""
        return self.vector_bytes // 4

    @property
    def is_x86(self) -> bool:
        return self.isa != "neon"

    @property
    def is_aarch64(self) -> bool:
        return self.architecture == "aarch64"

    @property
    def has_masks(self) -> bool:
        return self.isa == "avx512"

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a multiply-add can take one operand from a lane of a register."""
        return not self.is_x86

    @property
    def reloads_addends(self) -> bool:
        """A multiply-add overwrites its addend. A copy would take an arithmetic pipe; a load does not."""
        return self.is_aarch64 and self.core.loads_per_cycle >= 2

    @property
    def rounds_to_words(self) -> bool:
        """Whether float products may be formed in int16..."""
        return self.reduced and self.is_x86

    @property
    def computes_halves(self) -> bool:
        """...or in float16."""
        return self.reduced and "fullfp16" in self.features

    @property
    def has_fma(self) -> bool:
        """Also whether float16 converts in hardware: the two come together."""
        return self.isa != "sse"


AVX512 = Target("avx512", "x86_64-unknown-linux-gnu", "x86-64-v4", 64, 32)
AVX2 = Target("avx2", "x86_64-unknown-linux-gnu", "x86-64-v3", 32, 16)
SSE = Target("sse", "x86_64-unknown-linux-gnu", "x86-64-v2", 16, 16)
NEON = Target("neon", "aarch64-unknown-linux-gnu", "generic", 16, 32)
NEON32 = Target(
    "neon",
    "armv7-unknown-linux-gnueabihf",
    "generic",
    16,
    16,
    frozenset({"d32", "hwdiv-arm", "neon", "vfp4"}),
    pointer_bytes=4,
)
