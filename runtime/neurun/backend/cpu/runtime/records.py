"""The tables that Python fills and the native driver reads. Every field is an int64.

A run is a list of steps, each a list of tasks that threads share, each a list of kernel calls.
"""

from enum import IntEnum

CACHE_LINE = 64
PAGE = 4096
MAX_THREADS = 256
MAX_TASKS = 1024  # In one step.
LINE = 16  # Fields that different threads write lie this far apart: two cache lines, as they are fetched.


class Region(IntEnum):
    """A kernel's pointer argument is `offset << REGION_BITS | region`."""

    ARENA = 0
    WEIGHTS = 1
    SCRATCH = 2  # The calling thread's own.
    FAULT = 3  # Holds the complement of the index of the first operator that failed.
    PORTS = 4  # From here on, large inputs and outputs, which may lie in the caller's own arrays.


REGION_BITS = 4


class Call(IntEnum):
    FUNCTION = 0  # From the start of the code.
    ARGUMENTS = 1  # Where its pointers start in the table of arguments.
    FIRST_ROW = 2
    END_ROW = 3
    FIRST_COLUMN = 4
    END_COLUMN = 5
    KERNEL = 6  # Its place in `Segment.kernels`.


class Task(IntEnum):
    FIRST_CALL = 0
    RESUMING_CALL = 1  # Where to start instead, on the thread that has just done the task before.
    END_CALL = 2


class Job(IntEnum):
    CODE = 0
    STEPS = 1  # Each step's first task, then the count of tasks.
    STEP_COUNT = 2
    TASKS = 3
    CALLS = 4
    ARGUMENTS = 5
    THREADS = 6
    POOL = 7
    CANCEL = 8  # The address of an int32.
    TIMES = 9  # Null, or where to write when each call starts and ends.
    CLOCK = 10
    STARTED = 11  # Tasks in all the runs begun so far.
    FAULT = 12
    DONE = LINE  # Tasks finished, in all runs.
    WORKERS = 2 * LINE  # For each thread, a line that holds its ticket and a line that holds its regions.


class Loop(IntEnum):
    JOB = 0
    CONDITION = 1  # The address of a bool.
    ROUNDS = 2  # At most.
    END = 3  # Of the calls.
    CALLS = 4  # Those of one round: each is a function's address and three arguments.


class Pool(IntEnum):
    CREATE = 0  # The addresses of the C library's functions.
    LOCK = 1
    UNLOCK = 2
    WAIT = 3
    BROADCAST = 4
    YIELD = 5
    CLOCK_GETTIME = 6
    WORKER = 7  # The address of our own thread function.
    MUTEX = LINE
    CONDITION = 2 * LINE
    BUSY = 3 * LINE
    CREATED = 3 * LINE + 1
    NUMBERED = 3 * LINE + 2
    HANDLE = 3 * LINE + 3
    JOB = 4 * LINE
    GENERATION = 4 * LINE + 1
    SLEEPERS = 4 * LINE + 2
    VISITS = 5 * LINE  # For each worker, a line that holds the job that it is reading.
