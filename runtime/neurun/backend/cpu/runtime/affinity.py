"""Generates the code that keeps a team's threads on different cores.

Linux often wakes a worker on a teammate's core, and leaves it there for many runs while another is idle.
Such a worker moves itself. It is never pinned, so the system can still place it when others need the cores.
"""

from __future__ import annotations

from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.runtime.fields import Fields
from neurun.ir.tensor import I32, U8

MASK_BYTES = 128  # Of a cpu_set_t. With more cores than it holds, the system refuses it and nothing moves.


class CoreAffinity:
    """The places in `team.cores` are hints, so their accesses need no order."""

    def __init__(self, f: Function, team: Fields) -> None:
        self.f, self.team, self.system = f, team, team.system

    def _core_of(self, thread: Index) -> Value:
        return self.f.effect(f"load atomic i32, {self.team.cores.at(thread)} monotonic, align 4", I32)

    def note_core(self, me: Index) -> None:
        f = self.f
        for _ in f.when(self.system.sched_getcpu.differs(f.null)):
            core = f.invoke(self.system.sched_getcpu) + 1
            for _ in f.when(core.differs(self._core_of(me))):  # Otherwise the line stays in every cache.
                f.line(f"store atomic {core}, {self.team.cores.at(me)} monotonic, align 4")

    def make_way(self, me: Value, threads: Value, tries: Pointer) -> None:
        """Leaves a core that an earlier teammate has, for any that none has. It takes one of the `tries`."""
        f = self.f
        self.note_core(me)
        for over in f.once():
            mine = self._core_of(me)
            f.leave(over, tries.load().equals(0) | mine.equals(0))
            for other in f.loop(me):
                for _ in f.when(self._core_of(other).equals(mine)):
                    tries.store(tries.load() - 1)
                    self._move(threads)
                    self.note_core(me)
                    f.leave(over, mine.differs(0))

    def _move(self, threads: Value) -> None:
        f, system = self.f, self.system
        allowed, free = f.local(U8, MASK_BYTES), f.local(U8, MASK_BYTES)
        own = f.constant(0, I32), f.constant(MASK_BYTES)
        for _ in f.when(f.invoke(system.sched_getaffinity, *own, allowed).equals(0)):
            f.invoke(system.memmove, free, allowed, own[1])
            for thread in f.loop(threads):
                core = self._core_of(thread).cast(f.index) - 1
                for _ in f.when((core >= 0) & (core < 8 * MASK_BYTES)):
                    byte = free.at(core >> 3)
                    byte.store(byte.load() & (255 - (f.constant(1) << (core & 7))).cast(U8))
            for _ in f.when(f.invoke(system.sched_setaffinity, *own, free).equals(0)):
                f.invoke(system.sched_setaffinity, *own, allowed)
