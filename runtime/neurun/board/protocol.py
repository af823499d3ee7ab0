"""What a board's executable and this machine say to each other, over its standard input and output.

The executable starts with `GREETING` and a `READY` message. Then it answers each `REQUEST`, until its input
ends. A message is little-endian bytes and their Adler-32, and its size is known to both sides in advance.

    WRITE, a group    a message for each tensor follows it; the answer is a `REPLY`
    READ, a group     a message for each tensor
    RUN, a count      a `REPLY`, and unless that is of a fault, each run's milliseconds as float64
    PROFILE           a `REPLY` and the stamps of each segment that runs, and then as for one `RUN`
    RESET             a `REPLY`

Stamps are timespecs: the segment's start and end, and then those of each of its kernel calls.
"""

import struct
from enum import IntEnum

GREETING = b"neurun\nboard\n"  # A terminal would change its newlines.
THREADS_FLAG = "--threads="
MOST_RUNS = 4096  # In one request.

CHECKSUM = struct.Struct("<I")
READY = struct.Struct("<3d")  # The threads, and the milliseconds of loading and of preparing.
REQUEST = struct.Struct("<2i")  # A `Verb` and its argument.
REPLY = struct.Struct("<i")  # `DONE`, a segment's number from 1, or a failed operator's index, complemented.
DONE = 0


class Verb(IntEnum):
    WRITE = 1
    READ = 2
    RUN = 3
    PROFILE = 4
    RESET = 5


class TensorGroup(IntEnum):
    INPUTS = 0
    OUTPUTS = 1
    STATE = 2
