"""Generates the code that shares a run's tasks among a team of threads.

Each thread starts on its own share of a step, so it keeps its tiles from layer to layer, and then takes
tasks from the far end of the others' shares. A step ends when its tasks are done, not when every thread
arrives: a worker that the system has not scheduled holds nothing up. Each thread counts its finished
tasks in a cache line of its own, as all of them finish at about the same time.
"""

from __future__ import annotations

from collections.abc import Iterator

from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Pointer, Value, type_name
from neurun.backend.cpu.runtime.abi import CONTEXT, TEAM
from neurun.backend.cpu.runtime.affinity import CoreAffinity
from neurun.backend.cpu.runtime.fields import Fields
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import I32, I64, U8

SPINS_BEFORE_TAKING = 200  # Another thread's only task: it is late or absent...
SPINS_BEFORE_HELPING = 10  # ...and one of several, which it may just be too slow to reach.
SPINS_BEFORE_YIELDING = 256
SPINS_BEFORE_SLEEPING = 1500  # About half a millisecond, most of it spent yielding.
MOVES = 4  # How often a worker may change cores by itself between two sleeps.
COUNT_BITS = 11  # A ticket is the step's serial number, then the tasks taken from the front and the back.
THREADS_PER_CORE = 2  # With so many at work, a further run would gain nothing from a team.


class Teamwork:
    def __init__(self, f: Function, target: Target) -> None:
        self.f = f
        self.target = target

    def lead(self, context: Fields) -> None:
        """Does a run, with the first team that is free."""
        f, threads, total = self.f, context.threads, self.task_count(context)
        for end in f.once():
            for _ in f.when(threads > 1):
                pool, base = context.pool, context.started
                teams = (pool.cores * THREADS_PER_CORE // threads).maximum(2).minimum(pool.team_count)
                for team in map(pool.teams.at, f.each(teams)):
                    for _ in f.when(self.update("xchg", team.place("busy"), 1).equals(0)):
                        self.update("xchg", context.place("started"), base + total.cast(I64))
                        self.summon(team, context)
                        self.work(context, 0, base)
                        self.write_pointer(team.place("context"), f.null)
                        self.update("xchg", team.place("busy"), 0)
                        f.leave(end, threads > 1)
            for task in f.each(total):
                self.perform(context, 0, task, f.constant(0) < task)

    def serve(self, pointer: Pointer) -> None:
        f, team = self.f, Fields(TEAM, pointer)
        me = self.update("add", team.place("numbered"), 1) + 1
        visit, current = team.visits.at(me).place("context"), team.place("context")
        moves = self.variable(MOVES)
        for over in f.forever():
            generation = self.read(team.place("generation"))
            f.leave(over, self.read(team.place("dismissed")).differs(0))
            context = Fields(CONTEXT, self.read_pointer(current))
            # The owner frees a context only when no worker names it here.
            self.write_pointer(visit, context.pointer)
            for end in f.once():
                f.leave(end, context.pointer.is_null() | context.pointer.differs(self.read_pointer(current)))
                base = self.read(context.place("started")) - self.task_count(context).cast(I64)
                # Its latest run may be another team's, which has a worker of this number too.
                f.leave(end, context.pointer.differs(self.read_pointer(current)) | (me >= context.threads))
                CoreAffinity(f, team).make_way(me, context.threads, moves)
                self.work(context, me, base)
            self.write_pointer(visit, f.null)
            self.idle(team, generation, moves)

    def wait_for_visitors(self, context: Fields) -> None:
        f = self.f
        for _ in f.when(context.threads > 1):
            for team in map(context.pool.teams.at, f.each(context.pool.team_count)):
                for visit in map(team.visits.at, f.each(self.read(team.place("numbered")) + 1, 1)):
                    for end, _ in self.spin(team.system):
                        f.leave(end, self.read_pointer(visit.place("context")).differs(context.pointer))

    def task_count(self, context: Fields) -> Value:
        return context.model.steps.at(context.model.step_count).load()

    def summon(self, team: Fields, context: Fields) -> None:
        f, system = self.f, team.system
        for handle in map(team.handles.at, f.each(context.threads - 1, team.created)):
            error = f.invoke(system.pthread_create, handle, f.null, context.pool.worker, team.pointer)
            for _ in f.when(error.differs(0)):
                handle.store_pointer(f.null)
            team.set(created=team.created + 1)
        CoreAffinity(f, team).note_core(0)
        self.write_pointer(team.place("context"), context.pointer)
        self.wake(team)

    def dismiss(self, team: Fields) -> None:
        f = self.f
        self.update("xchg", team.place("dismissed"), 1)
        self.wake(team)
        for handle in map(team.handles.at, f.each(team.created)):
            for _ in f.when(handle.load_pointer().differs(f.null)):
                f.invoke(team.system.pthread_join, handle.load_pointer(), f.null)

    def wake(self, team: Fields) -> None:
        f, system = self.f, team.system
        self.update("add", team.place("generation"), 1)
        for _ in f.when(self.read(team.place("sleepers")) > 0):
            f.invoke(system.pthread_mutex_lock, team.place("mutex"))
            f.invoke(system.pthread_mutex_unlock, team.place("mutex"))
            f.invoke(system.pthread_cond_broadcast, team.place("condition"))

    def idle(self, team: Fields, generation: Value, moves: Pointer) -> None:
        f, system = self.f, team.system
        for end, spins in self.spin(system):
            f.leave(end, self.read(team.place("generation")).differs(generation))
            for _ in f.when(spins > SPINS_BEFORE_SLEEPING):
                f.invoke(system.pthread_mutex_lock, team.place("mutex"))
                self.update("add", team.place("sleepers"), 1)
                for _ in f.when(self.read(team.place("generation")).equals(generation)):
                    f.invoke(system.pthread_cond_wait, team.place("condition"), team.place("mutex"))
                moves.store(f.constant(MOVES))
                self.update("sub", team.place("sleepers"), 1)
                f.invoke(system.pthread_mutex_unlock, team.place("mutex"))

    def work(self, context: Fields, me: Index, base: Value) -> None:
        """One thread's part of the run whose tasks are numbered from `base`."""
        f, model = self.f, context.model
        leads = isinstance(me, int)
        finished = self.variable(0)  # Not yet reported.
        for bounds in map(model.steps.at, f.loop(model.step_count)):
            first, end = bounds.load(), bounds.at(1).load()
            for _ in f.when((end - first).equals(1) if leads else False):
                self.perform(context, me, first, first < 0)
                finished.store(finished.load() + 1)
            for _ in f.when(end - first > 1):
                if leads:
                    self.report(context, me, finished)
                else:
                    self.wait(context, base + first.cast(I64))
                self.share(context, me, base, first, end, finished)
                if leads:
                    self.wait(context, base + end.cast(I64))
        self.report(context, me, finished)

    def share(
        self, context: Fields, me: Index, base: Value, first: Value, end: Value, finished: Pointer
    ) -> None:
        f, threads = self.f, context.threads
        fresh = (base + first.cast(I64) + 1) << 2 * COUNT_BITS
        previous = self.variable(-2)
        for over in f.once():
            for turn in f.loop(threads):
                owner = (threads + me + turn) % threads
                low, high = (first + ((end - first) * n + threads - 1) // threads for n in (owner, owner + 1))
                own, ticket = owner.equals(me), context.lanes.at(owner).place("ticket")
                for empty in f.forever():
                    seen = self.read(ticket)
                    taken = (seen - fresh).maximum(0)  # An older step's ticket stands for none taken.
                    front, back = taken >> COUNT_BITS, taken & (1 << COUNT_BITS) - 1
                    f.leave(empty, front + back >= (high - low).cast(I64))
                    following = fresh + taken + own.choose(1 << COUNT_BITS, 1).cast(I64)
                    for _ in f.when(self.swap(ticket, seen, following)):
                        task = own.choose(low + front.cast(f.index), high - back.cast(f.index) - 1)
                        self.perform(context, me, task, task.equals(previous.load() + 1))
                        previous.store(task)
                        finished.store(finished.load() + 1)
                self.report(context, me, finished)
                # Taking another's task moves its data too, so it is done only if the other is really behind.
                patience = (end - first > threads).choose(SPINS_BEFORE_HELPING, SPINS_BEFORE_TAKING)
                for _ in f.loop(own.choose(patience, 1)):
                    f.leave(over, self.done(context) >= base + end.cast(I64))
                    self.pause()

    def perform(self, context: Fields, me: Index, number: Index, resuming: Value) -> None:
        f, model = self.f, context.model
        task, regions = model.tasks.at(number), context.lanes.at(me).regions
        for _ in f.when(context.cancel.load().equals(0)):
            for index in f.each(task.end_call, resuming.choose(task.resuming_call, task.first_call)):
                call = model.calls.at(index)
                ranges = call.first_row, call.end_row, call.first_column, call.end_column
                self.stamp(context, index * 4)
                f.invoke(model.code.at(call.function), model.arguments.at(call.arguments), regions, *ranges)
                self.stamp(context, index * 4 + 2)

    def stamp(self, context: Fields, place: Index) -> None:
        for _ in self.f.when(context.times.differs(self.f.null)):
            self.f.invoke(context.system.clock_gettime, context.clock, context.times.at(place))

    def report(self, context: Fields, me: Index, finished: Pointer) -> None:
        for _ in self.f.when(finished.load() > 0):
            self.update("add", context.lanes.at(me).place("done"), finished.load().cast(I64))
            finished.store(self.f.constant(0))

    def done(self, context: Fields) -> Value:
        """The tasks of all runs so far. No lane's count ever falls, so the sum is never too high."""
        total = [self.f.constant(0, I64)]
        for lane in self.f.loop(context.threads, carry=total):
            total[0] += self.read(context.lanes.at(lane).place("done"))
        return total[0]

    def wait(self, context: Fields, count: Value) -> None:
        for end, _ in self.spin(context.system):
            self.f.leave(end, self.done(context) >= count)

    def spin(self, system: Fields) -> Iterator[tuple[str, Value]]:
        """A polling loop that soon lets other processes have the core."""
        f = self.f
        spins = self.variable(0)
        for end in f.forever():
            count = spins.load()
            yield end, count
            spins.store(count + 1)
            self.pause()
            for _ in f.when(count > SPINS_BEFORE_YIELDING):
                f.invoke(system.sched_yield)

    def pause(self) -> None:
        if self.target.is_x86:
            self.f.perform("llvm.x86.sse2.pause")
        else:
            family = "aarch64" if self.target.architecture == "aarch64" else "arm"
            self.f.perform(f"llvm.{family}.isb", self.f.constant(15, I32))

    def variable(self, initial: int) -> Pointer:
        slot = self.f.local(self.f.index, 1)
        slot.store(self.f.constant(initial))
        return slot

    def read(self, place: Pointer) -> Value:
        dtype = place.dtype
        return self.f.effect(
            f"load atomic {type_name(dtype)}, {place} seq_cst, align {dtype.itemsize}", dtype
        )

    def read_pointer(self, place: Pointer) -> Pointer:
        loaded = self.f.effect(f"load atomic ptr, {place} seq_cst, align {self.f.index.itemsize}", U8)
        return Pointer(self.f, loaded.text, U8)

    def write_pointer(self, place: Pointer, pointer: Pointer) -> None:
        self.f.line(f"store atomic {pointer}, {place} seq_cst, align {self.f.index.itemsize}")

    def update(self, operation: str, place: Pointer, value: Index) -> Value:
        (operand,) = self.f.alike(value)
        return self.f.effect(f"atomicrmw {operation} {place}, {operand} seq_cst", operand.dtype)

    def swap(self, place: Pointer, expected: Value, value: Value) -> Value:
        pair = self.f.effect(f"cmpxchg {place}, {expected}, {value} seq_cst seq_cst", I64)
        return self.f.effect(f"extractvalue {{i64, i1}} {pair.text}, 0", I64).equals(expected)
