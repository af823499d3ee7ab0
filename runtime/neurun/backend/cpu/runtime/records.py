"""The sizes that the compiler and the driver agree on, and how a kernel's arguments are coded."""

from enum import IntEnum

CACHE_LINE = 64
PAGE = 4096
MAX_THREADS = 256
MAX_TASKS = 1024  # In one step.


class Region(IntEnum):
    """A kernel's pointer argument is the int64 `offset << REGION_BITS | region`."""

    ARENA = 0
    WEIGHTS = 1
    SCRATCH = 2  # The calling thread's own.
    FAULT = 3  # An int32: the complement of the index of the first operator that failed.
    PORTS = 4  # From here on, large inputs and outputs, which may lie in the caller's own arrays.


REGION_BITS = 8
