"""The host's side of a run whose kernels fetch their inputs and deliver their outputs themselves.

Pinned memory mirrors the start of the arena, and has a flag for each piece. So the launch, the host's
copies and the transfers all overlap.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neurun.backend.opencl.target import LINE_BYTES, PIECE_BYTES

MAX_POLLS = 4000  # A few milliseconds. After them the driver is asked, which also knows of failures.
FETCHING_POLLS = 80  # After so many, the device has fetched the inputs.
RECLAIMED_BYTES = range(128 << 10, 768 << 10)  # Fewer gain nothing, and more do not stay in a core's cache.
_HOST_LINE_BYTES = 64
_FLAG_STEP = LINE_BYTES // 4


class HostLayout(NamedTuple):
    """In bytes. The flags follow the inputs."""

    outputs: range  # With the status.
    inputs: range
    poisoned: range  # In the arena only. Each run leaves it full of NaN for the next.

    @property
    def input_flags(self) -> int:
        return self.inputs.stop

    @property
    def output_flags(self) -> int:
        return self.input_flags + len(self.inputs[::PIECE_BYTES]) * LINE_BYTES

    @property
    def size(self) -> int:
        return self.output_flags + len(self.outputs[::PIECE_BYTES]) * LINE_BYTES


class HostPiece(NamedTuple):
    flag: int
    copies: list[tuple[int, slice, memoryview]]  # Which array, its bytes, and their place in pinned memory.


class Exchange:
    def __init__(self, layout: HostLayout, host: np.ndarray, finish: Callable[[], None]) -> None:
        self.layout, self._host, self._finish = layout, host.data, finish
        words = host[layout.input_flags :].view(np.uint32)
        self._flags, self._flags_address, self._all_flags = words.data, words.ctypes.data, words[::_FLAG_STEP]
        is_reclaimed = len(layout.inputs) in RECLAIMED_BYTES
        inputs = host[layout.inputs.start : layout.inputs.stop if is_reclaimed else 0]
        starts = range(0, len(inputs), 2 * PIECE_BYTES)
        self._input_lines = [inputs[at : at + 2 * PIECE_BYTES : _HOST_LINE_BYTES] for at in starts]

    def pieces(self, places: Sequence[range]) -> tuple[list[HostPiece], list[HostPiece]]:
        """Those of the inputs and those of the outputs, for arrays that belong in these places."""
        layout = self.layout

        def cut(span: range, flags: int) -> list[HostPiece]:
            first = (flags - layout.input_flags) // 4
            pieces = [HostPiece(first + at * _FLAG_STEP, []) for at in range(len(span[::PIECE_BYTES]))]
            for array, place in enumerate(places):
                start = place.start
                while start in span and start < place.stop:
                    at = (start - span.start) // PIECE_BYTES
                    stop = min(place.stop, span.start + (at + 1) * PIECE_BYTES)
                    part = slice(start - place.start, stop - place.start)
                    pieces[at].copies.append((array, part, self._host[start:stop]))
                    start = stop
            return pieces

        return cut(layout.inputs, layout.input_flags), cut(layout.outputs, layout.output_flags)

    def lower_flags(self) -> None:
        self._all_flags.fill(0)

    def send(self, pieces: list[HostPiece], arrays: Sequence[memoryview]) -> None:
        flags = self._flags
        for flag, copies in pieces:
            for array, part, pinned in copies:
                pinned[:] = arrays[array][part]
            flags[flag] = 1

    def receive(self, pieces: list[HostPiece], arrays: Sequence[memoryview]) -> None:
        flags = self._flags
        for flag, copies in pieces:
            if not flags[flag]:
                self._await(flag)
            for array, part, pinned in copies:
                arrays[array][part] = pinned

    def _await(self, flag: int) -> None:
        flags, address, lines = self._flags, self._flags_address, self._input_lines
        for poll in range(-FETCHING_POLLS, MAX_POLLS):
            ctypes.memmove(address, address, 0)  # A foreign call lets other threads run.
            if flags[flag]:
                return
            if 0 <= poll < len(lines):
                lines[poll] |= 0  # Takes back cache lines that the device has read, for the next run's copy.
        self._finish()
