"""A board's executable, and what this machine must know of it: plain data, which the cache keeps."""

from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.runtime.segment import Tables
from neurun.records import Placed, Range, SegmentInfo, TensorInfo


class StampedSegment(NamedTuple):
    info: SegmentInfo
    tables: Tables | None  # None if it has no kernel calls to stamp.


class BoardProgram(NamedTuple):
    executable: list[np.ndarray]  # Its bytes, in pieces.
    pointer_bytes: int
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    input_ranges: list[Range | None]
    placement: list[Placed]
    segments: list[StampedSegment]
