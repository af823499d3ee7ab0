"""What the generator knows about a device."""

from __future__ import annotations

from typing import NamedTuple

LINE_BYTES = 128
PIECE_BYTES = 32 << 10  # Of inputs or outputs, handed between the host and a kernel at once.


class OpenclTarget(NamedTuple):
    group: int = 64  # Work-items in every work-group: a power of two.
    slots: int = 32  # Work-groups that it takes to fill the device.
    local_bytes: int = 16384
    buffer_bytes: int = 1 << 27  # The largest allocation.
    float64: bool = False
    exact_division: bool = False  # The compiler can round float32 division and square roots correctly.
    chained: bool = False  # A work-group that has started keeps running, so others may wait for it.
    reaches_host: bool = False  # A running chain and the host see each other's writes to pinned memory.
    ptx: bool = False  # Inline PTX for compute capability 8.0 is accepted.
    tensor_cores: bool = False
    reduced_precision: bool = False
