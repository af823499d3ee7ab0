"""Generates the native code that runs a plan's tables on a pool of threads.

Each thread starts on its own share of a step, so it keeps its tiles from layer to layer, and then takes
tasks from the far end of the others' shares. A step ends when its tasks are done, not when every thread
arrives: a worker that the system has not scheduled holds nothing up.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from neurun.backend.cpu.llvm.assembler import assemble, module_text
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.linker import LinkedCode
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.runtime.records import LINE, Call, Job, Loop, Pool, Task
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import BOOL, I32, I64, U8

SPINS_BEFORE_TAKING = 200
SPINS_BEFORE_YIELDING = 256
SPINS_BEFORE_SLEEPING = 1500  # About half a millisecond, most of it spent yielding.
COUNT_BITS = 11  # A ticket is the step's serial number, then the tasks taken from the front and the back.


@cache
def driver_code(target: Target) -> LinkedCode:
    """Defines `run(job)`, `repeat(loop)`, and `worker(pool)`, which is a thread's whole life."""
    functions = [_Driver("run", target).run(), _Driver("worker", target).worker(), _repeat()]
    return assemble(module_text(functions, target), target)


def _repeat() -> Function:
    f = Function("repeat", 1)
    loop = f.pointer(f.parameters[0])
    job = f.pointer(loop.at(Loop.JOB).load())
    for end in f.forever():
        for _ in f.loop(loop.at(Loop.ROUNDS).load()):
            f.leave(end, f.pointer(loop.at(Loop.CONDITION).load(), U8).load().equals(0))
            f.leave(end, job.at(Job.FAULT).load().differs(0))
            f.leave(end, f.pointer(job.at(Job.CANCEL).load(), I32).load().differs(0))
            for call in f.loop(loop.at(Loop.END).load(), Loop.CALLS.value, 4):
                f.invoke(*(loop.at(call).at(field).load() for field in range(4)))
        f.leave(end, f.constant(True, BOOL))
    return f


class _Driver:
    def __init__(self, name: str, target: Target) -> None:
        self.f = Function(name, 1)
        self.target = target

    def run(self) -> Function:
        f = self.f
        job = f.pointer(f.parameters[0])
        pool = f.pointer(job.at(Job.POOL).load())
        threads = job.at(Job.THREADS).load()
        base = job.at(Job.STARTED).load()
        total = self.table(job, Job.STEPS).at(job.at(Job.STEP_COUNT).load()).load()
        for end in f.forever():
            for _ in f.when(threads > 1):
                for _ in f.when(self.update("xchg", pool.at(Pool.BUSY), 1).equals(0)):
                    self.write(job.at(Job.STARTED), base + total)
                    self.summon(pool, job, threads)
                    self.work(pool, job, 0, base)
                    self.write(pool.at(Pool.JOB), 0)
                    self.write(pool.at(Pool.BUSY), 0)
                    f.leave(end, threads > 1)
            # One thread is wanted, or another session has the pool.
            for task in f.loop(total):
                self.perform(pool, job, 0, task, f.constant(0) < task)
            f.leave(end, total > 0)
        return f

    def worker(self) -> Function:
        f = self.f
        pool = f.pointer(f.parameters[0])
        me = self.update("add", pool.at(Pool.NUMBERED), 1) + 1
        visit = pool.at(Pool.VISITS).at(me * LINE)
        for _ in f.forever():
            generation = self.read(pool.at(Pool.GENERATION))
            address = self.read(pool.at(Pool.JOB))
            # The owner frees a job only when no worker names it here.
            self.write(visit, address)
            for _ in f.when(address.differs(0) & address.equals(self.read(pool.at(Pool.JOB)))):
                job = f.pointer(address)
                for _ in f.when(me < job.at(Job.THREADS).load()):
                    total = self.table(job, Job.STEPS).at(job.at(Job.STEP_COUNT).load()).load()
                    self.work(pool, job, me, self.read(job.at(Job.STARTED)) - total)
            self.write(visit, 0)
            self.idle(pool, generation)
        return f

    def summon(self, pool: Pointer, job: Pointer, threads: Value) -> None:
        f = self.f
        created = pool.at(Pool.CREATED).load()
        for _ in f.when(created < threads - 1):
            for _ in f.loop(threads - 1, created):
                handle, entry = f.address(pool.at(Pool.HANDLE)), pool.at(Pool.WORKER).load()
                f.invoke(pool.at(Pool.CREATE).load(), handle, 0, entry, f.address(pool))
            pool.at(Pool.CREATED).store(threads - 1)
        self.write(pool.at(Pool.JOB), f.address(job))
        self.update("add", pool.at(Pool.GENERATION), 1)
        for _ in f.when(self.read(pool.at(Pool.SLEEPERS)) > 0):
            self.library(pool, Pool.LOCK, Pool.MUTEX)
            self.library(pool, Pool.UNLOCK, Pool.MUTEX)
            self.library(pool, Pool.BROADCAST, Pool.CONDITION)

    def idle(self, pool: Pointer, generation: Value) -> None:
        f = self.f
        for end, spins in self.spin(pool):
            f.leave(end, self.read(pool.at(Pool.GENERATION)).differs(generation))
            for _ in f.when(spins > SPINS_BEFORE_SLEEPING):
                self.library(pool, Pool.LOCK, Pool.MUTEX)
                self.update("add", pool.at(Pool.SLEEPERS), 1)
                for _ in f.when(self.read(pool.at(Pool.GENERATION)).equals(generation)):
                    self.library(pool, Pool.WAIT, Pool.CONDITION, Pool.MUTEX)
                self.update("sub", pool.at(Pool.SLEEPERS), 1)
                self.library(pool, Pool.UNLOCK, Pool.MUTEX)

    def work(self, pool: Pointer, job: Pointer, me: Index, base: Value) -> None:
        """One thread's part of the run whose tasks are numbered from `base`."""
        f = self.f
        leads = isinstance(me, int)
        finished = self.variable(0)  # Not yet reported.
        for step in f.loop(job.at(Job.STEP_COUNT).load()):
            bounds = self.table(job, Job.STEPS).at(step)
            first, end = bounds.load(), bounds.at(1).load()
            for _ in f.when((end - first).equals(1) if leads else False):
                self.perform(pool, job, me, first, first < 0)
                finished.store(finished.load() + 1)
            for _ in f.when(end - first > 1):
                if leads:
                    self.report(job, finished)
                else:
                    self.wait(pool, job, base + first)
                self.share(pool, job, me, base, first, end, finished)
                if leads:
                    self.wait(pool, job, base + end)
        self.report(job, finished)

    def share(
        self, pool: Pointer, job: Pointer, me: Index, base: Value, first: Value, end: Value, finished: Pointer
    ) -> None:
        f = self.f
        threads = job.at(Job.THREADS).load()
        fresh = (base + first + 1) << 2 * COUNT_BITS
        previous = self.variable(-2)
        for over in f.forever():
            for turn in f.loop(threads):
                owner = (threads + me + turn) % threads
                low, high = (first + (end - first) * n // threads for n in (owner, owner + 1))
                own = owner.equals(me)
                ticket = job.at(Job.WORKERS).at(owner * (2 * LINE))
                for empty in f.forever():
                    seen = self.read(ticket)
                    taken = (seen - fresh).maximum(0)  # An older step's ticket stands for none taken.
                    front, back = taken >> COUNT_BITS, taken & (1 << COUNT_BITS) - 1
                    f.leave(empty, front + back >= high - low)
                    for _ in f.when(self.swap(ticket, seen, fresh + taken + own.choose(1 << COUNT_BITS, 1))):
                        task = own.choose(low + front, high - back - 1)
                        self.perform(pool, job, me, task, task.equals(previous.load() + 1))
                        previous.store(task)
                        finished.store(finished.load() + 1)
                self.report(job, finished)
                # Taking another's task moves its data too, so it is done only if the other is really behind.
                for _ in f.loop(own.choose(SPINS_BEFORE_TAKING, 1)):
                    f.leave(over, self.read(job.at(Job.DONE)) >= base + end)
                    self.pause()
            f.leave(over, threads > 0)

    def perform(self, pool: Pointer, job: Pointer, me: Index, task: Index, resuming: Value) -> None:
        f = self.f
        entry = self.table(job, Job.TASKS).at(task * len(Task))
        start = resuming.choose(entry.at(Task.RESUMING_CALL).load(), entry.at(Task.FIRST_CALL).load())
        regions = f.address(job.at(Job.WORKERS + LINE).at(me * (2 * LINE)))
        end, going_on = (
            entry.at(Task.END_CALL).load(),
            f.pointer(job.at(Job.CANCEL).load(), I32).load().equals(0),
        )
        for _ in f.when(going_on & (start < end)):
            for index in f.loop(end, start):
                call = self.table(job, Job.CALLS).at(index * len(Call))
                pointers = self.table(job, Job.ARGUMENTS).at(call.at(Call.ARGUMENTS).load())
                ranges = [call.at(field).load() for field in range(Call.FIRST_ROW, Call.END_COLUMN + 1)]
                self.stamp(pool, job, index * 4)
                f.invoke(
                    job.at(Job.CODE).load() + call.at(Call.FUNCTION).load(),
                    f.address(pointers),
                    regions,
                    *ranges,
                )
                self.stamp(pool, job, index * 4 + 2)

    def stamp(self, pool: Pointer, job: Pointer, place: Index) -> None:
        f = self.f
        times = job.at(Job.TIMES).load()
        for _ in f.when(times.differs(0)):
            timespec = f.address(f.pointer(times).at(place))
            f.invoke(pool.at(Pool.CLOCK_GETTIME).load(), job.at(Job.CLOCK).load(), timespec)

    def report(self, job: Pointer, finished: Pointer) -> None:
        for _ in self.f.when(finished.load() > 0):
            self.update("add", job.at(Job.DONE), finished.load())
            finished.store(self.f.constant(0))

    def wait(self, pool: Pointer, job: Pointer, count: Value) -> None:
        for end, _ in self.spin(pool):
            self.f.leave(end, self.read(job.at(Job.DONE)) >= count)

    def spin(self, pool: Pointer) -> Iterator[tuple[str, Value]]:
        """A polling loop that soon lets other processes have the core."""
        f = self.f
        spins = self.variable(0)
        for end in f.forever():
            count = spins.load()
            yield end, count
            spins.store(count + 1)
            self.pause()
            for _ in f.when(count > SPINS_BEFORE_YIELDING):
                self.library(pool, Pool.YIELD)

    def pause(self) -> None:
        if self.target.is_x86:
            self.f.perform("llvm.x86.sse2.pause")
        else:
            self.f.perform("llvm.aarch64.isb", self.f.constant(15, I32))

    def table(self, job: Pointer, field: Job) -> Pointer:
        return self.f.pointer(job.at(field).load())

    def library(self, pool: Pointer, function: Pool, *objects: Pool) -> None:
        self.f.invoke(pool.at(function).load(), *(self.f.address(pool.at(field)) for field in objects))

    def variable(self, initial: int) -> Pointer:
        slot = self.f.local(I64, 1)
        slot.store(self.f.constant(initial))
        return slot

    def read(self, place: Pointer) -> Value:
        return self.f.effect(f"load atomic i64, {place} seq_cst, align 8", I64)

    def write(self, place: Pointer, value: Index) -> None:
        self.update("xchg", place, value)

    def update(self, operation: str, place: Pointer, value: Index) -> Value:
        return self.f.effect(f"atomicrmw {operation} {place}, {self.f.alike(value)[0]} seq_cst", I64)

    def swap(self, place: Pointer, expected: Value, value: Value) -> Value:
        pair = self.f.effect(f"cmpxchg {place}, {expected}, {value} seq_cst seq_cst", I64)
        return self.f.effect(f"extractvalue {{i64, i1}} {pair.text}, 0", I64).equals(expected)
