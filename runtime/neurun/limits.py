"""The stated limits on a model, each set well above real use. docs/limits.md lists them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from neurun.errors import LimitError
from neurun.system import memory_limit

MAX_RANK = 16
MAX_DIMENSION = 2**31 - 1
MAX_OPERATORS = 200_000
MAX_TENSORS = 1_000_000
MAX_SUBGRAPHS = 20_000
MAX_SUBGRAPH_DEPTH = 32
MAX_GRAM_WORDS = 5_000_000  # In SKIP_GRAM's result, which can grow exponentially.


def check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise LimitError(f"{what} is {count:,}, and the limit is {limit:,}", "see docs/limits.md")


@functools.cache
def available_memory() -> int:
    return memory_limit().nbytes


def check_bytes(what: str, nbytes: int) -> None:
    """Refuses an allocation that cannot fit, before it is made."""
    if nbytes > available_memory():
        raise LimitError(
            f"{what} needs {nbytes >> 20:,} MiB, and this process can have {available_memory() >> 20:,} MiB",
            f"{memory_limit().remedy}, or use smaller shapes",
        )


def check_shape(what: str, shape: Sequence[int], itemsize: int) -> None:
    """Refuses a tensor that is past the limits on rank, dimensions or memory."""
    if len(shape) > MAX_RANK or max(shape, default=0) > MAX_DIMENSION:
        check_count(f"the rank of {what}", len(shape), MAX_RANK)
        check_count(f"a dimension of {what}", max(shape), MAX_DIMENSION)
    # An empty tensor counts as if its zeros were ones: loops and temporaries still span the other axes.
    check_bytes(what, (math.prod(shape) or math.prod(filter(None, shape))) * itemsize)
