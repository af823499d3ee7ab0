"""The native interface of a compiled segment. Python and the generated code share these definitions.

    status initialize(context, model, system, pool, cancel, threads)
    void   bind(context, data, port)
    status run(context)
    void   release(context)
    void   dismiss(team)

A model is never written, and serves any number of contexts at once. A context is `Image.context_bytes` of
the caller's memory, aligned to `CACHE_LINE`. `pool` and `cancel` may be null; with no pool, no thread starts
and only `memmove` is called. A port that is bound to null lies in the arena. Call `release` before freeing a
context that had a pool, or else `dismiss` for each of its teams, which ends their threads.

A run is a list of steps, each a list of tasks that threads share, each a list of kernel calls.
"""

from __future__ import annotations

from enum import IntEnum

from neurun.backend.cpu.runtime.records import MAX_THREADS, REGION_BITS
from neurun.backend.cpu.runtime.structs import INDEX, Apart, Array, Struct, To
from neurun.ir.tensor import I32, I64, U8
from neurun.plan import backend

VERSION = 2
BYTES = FUNCTION = To(U8)


class Status(IntEnum):
    """A negative one is the complement of the index of the first operator that failed."""

    DONE = 0
    CANCELLED = 1
    WRONG_VERSION = 2
    UNFIT_ARRAYS = backend.UNFIT_ARRAYS


CALL = Struct(
    function=INDEX,  # From the start of the code.
    arguments=INDEX,  # Where its own start in the model's.
    first_row=INDEX,
    end_row=INDEX,
    first_column=INDEX,
    end_column=INDEX,
    kernel=INDEX,  # Its place in `Segment.kernels`.
)
# A thread that has just done the task before starts at `resuming_call`.
TASK = Struct(first_call=INDEX, resuming_call=INDEX, end_call=INDEX)
# Kernels reach a port that has a region wherever it is bound. The others are copied.
# An output that updates an input shares its offset and region: bound to one buffer, they are not copied.
PORT = Struct(offset=INDEX, size=INDEX, region=INDEX)
MODEL = Struct(
    version=I32,
    threads=INDEX,  # That its tasks were cut for.
    step_count=INDEX,
    input_count=INDEX,
    port_count=INDEX,  # The outputs follow the inputs.
    arena_start=INDEX,  # In a context, after its lanes and bindings.
    arena_bytes=INDEX,
    scratch_bytes=INDEX,  # For each thread, after the arena.
    code=BYTES,
    weights=BYTES,
    steps=To(INDEX),  # Each step's first task, then the count of tasks.
    tasks=To(TASK),
    calls=To(CALL),
    arguments=To(I64),
    ports=To(PORT),
)
AFFINITY_FUNCTIONS = ("sched_getcpu", "sched_getaffinity", "sched_setaffinity")  # These may all be null.
SYSTEM = Struct(
    memmove=FUNCTION,
    clock_gettime=FUNCTION,
    sched_yield=FUNCTION,
    pthread_create=FUNCTION,
    pthread_join=FUNCTION,
    pthread_mutex_lock=FUNCTION,
    pthread_mutex_unlock=FUNCTION,
    pthread_cond_wait=FUNCTION,
    pthread_cond_broadcast=FUNCTION,
    sched_getcpu=FUNCTION,
    sched_getaffinity=FUNCTION,
    sched_setaffinity=FUNCTION,
)

# The workers that serve one run at a time.
VISIT = Struct(context=Apart(BYTES))
TEAM = Struct(
    system=To(SYSTEM),
    mutex=Apart(U8),
    condition=Apart(U8),
    busy=Apart(INDEX),
    created=INDEX,
    numbered=INDEX,
    handles=Array(BYTES, MAX_THREADS),  # Null for a worker that could not be started.
    context=Apart(BYTES),
    generation=INDEX,
    sleepers=INDEX,
    dismissed=INDEX,
    cores=Apart(Array(I32, MAX_THREADS)),  # Where each thread last ran, counting from 1.
    visits=Apart(Array(VISIT, MAX_THREADS)),  # What each worker is reading.
)
POOL = Struct(worker=FUNCTION, cores=INDEX, team_count=INDEX, teams=To(TEAM))

# One thread's part of a context. `done` counts the tasks that it has finished, in all runs.
LANE = Struct(ticket=Apart(I64), done=Apart(I64), regions=Apart(Array(BYTES, 1 << REGION_BITS)))
CONTEXT = Struct(
    model=To(MODEL),
    system=To(SYSTEM),
    pool=To(POOL),
    cancel=To(I32),
    threads=INDEX,
    bindings=To(BYTES),
    times=To(INDEX),  # Null, or room for a timespec at the start and at the end of each call.
    clock=I32,
    own_cancel=I32,  # For a caller that has no flag.
    fault=I32,
    started=I64,  # Tasks, in all the runs begun so far.
    lanes=Apart(Array(LANE, 0)),
)

COPY = Struct(target=BYTES, source=BYTES, size=INDEX)
# For `repeat`, which runs between copies while a bool holds, for at most so many rounds.
LOOP = Struct(
    run=FUNCTION, context=To(CONTEXT), condition=BYTES, copies=To(COPY), before=INDEX, copy_count=INDEX
)

# For `run_arrays`, which binds a tuple of NumPy's arrays and runs. Several outputs may name one port.
EXPECTED_ARRAY = Struct(port=INDEX, scalar_type=BYTES, rank=I32, shape=To(INDEX), size=INDEX, data=BYTES)
ARRAY_CALL = Struct(
    run=FUNCTION,
    context=To(CONTEXT),
    array_type=BYTES,
    object_bytes=INDEX,  # The size of the head of a Python object, which ends with its type.
    tuple_bytes=INDEX,  # The same for a tuple, whose items follow.
    count=INDEX,
    input_count=INDEX,
    expected=To(EXPECTED_ARRAY),
)


def header_bytes(threads: int, ports: int, pointer_bytes: int) -> int:
    """Of a context with its lanes and bindings."""
    context, lane = (each.dtype(pointer_bytes).itemsize for each in (CONTEXT, LANE))
    return context + threads * lane + ports * pointer_bytes
