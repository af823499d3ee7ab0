"""C structs whose layout follows a target's pointer width. `llvm/fields.py` reads them in generated code."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

INDEX = "index"  # A signed integer as wide as a pointer.
HOST_POINTER_BYTES = np.dtype(np.intp).itemsize
APART_BYTES = 128  # Two cache lines, as they are fetched.


class To(NamedTuple):
    """A pointer."""

    kind: Any


class Array(NamedTuple):
    kind: Any
    length: int


class Apart(NamedTuple):
    """A field that starts its own cache lines, because other threads write it than those before."""

    kind: Any


class Struct:
    """A field's kind is a dtype, `INDEX`, another struct, or one of the above."""

    def __init__(self, **fields: Any) -> None:
        self.fields = fields
        self._dtypes: dict[int, np.dtype] = {}

    def dtype(self, pointer_bytes: int = HOST_POINTER_BYTES) -> np.dtype:
        if pointer_bytes not in self._dtypes:
            placed, size, widest = {}, 0, 1
            for name, kind in self.fields.items():
                dtype = dtype_of(kind, pointer_bytes)
                alignment = APART_BYTES if isinstance(kind, Apart) else dtype.base.itemsize
                offset = size + -size % alignment
                placed[name], size, widest = (dtype, offset), offset + dtype.itemsize, max(widest, alignment)
            formats, offsets = zip(*placed.values(), strict=True)
            self._dtypes[pointer_bytes] = np.dtype(
                {
                    "names": [*placed],
                    "formats": formats,
                    "offsets": offsets,
                    "itemsize": size + -size % widest,
                }
            )
        return self._dtypes[pointer_bytes]

    def new(self, **values: Any) -> np.ndarray:
        """One for the host. An array stands for its address, and the caller keeps it alive."""
        record = np.zeros((), self.dtype())
        for name, value in values.items():
            record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
        return record


def dtype_of(kind: Any, pointer_bytes: int) -> np.dtype:
    match kind:
        case Apart(inner):
            return dtype_of(inner, pointer_bytes)
        case Array(inner, length):
            return np.dtype((dtype_of(inner, pointer_bytes), (length,)))
        case Struct():
            return kind.dtype(pointer_bytes)
        case np.dtype():
            return kind
    return np.dtype(f"{'u' if isinstance(kind, To) else 'i'}{pointer_bytes}")
