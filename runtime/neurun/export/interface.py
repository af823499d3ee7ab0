"""Generates the functions that an exported header declares."""

from __future__ import annotations

import numpy as np

from neurun.backend.cpu.llvm.linker import LinkedCode, combined
from neurun.backend.cpu.llvm.values import Pointer, Value
from neurun.backend.cpu.runtime import abi
from neurun.backend.cpu.runtime.driver import exported_driver_functions
from neurun.backend.cpu.runtime.fields import Fields
from neurun.backend.cpu.runtime.records import CACHE_LINE, PAGE
from neurun.backend.cpu.runtime.structs import INDEX
from neurun.export.linux import stubs, system_call
from neurun.export.module import POINTER, WEIGHTS, Module, Routine
from neurun.export.plans import HANDLE, ContextMemory, MemoryLayout, PlanWriter
from neurun.export.processor import baseline, define_supported
from neurun.export.program import TargetProgram
from neurun.export.storage import JoinedWeights
from neurun.ir.tensor import I32
from neurun.system import HUGE_PAGE

# The header's functions, and their names here. The driver has a `run` of its own.
PUBLIC = {
    "supported": "supported",
    "create": "create",
    "create_in": "create_in",
    "run": "run_first",
    "run_signature": "run_signature",
    "reset": "reset",
    "destroy": "destroy",
}
BAD_ARGUMENT = 1
_MADV_HUGEPAGE = 14
_AFFINITY_BYTES = 1024


class Interface:
    """More may be added to `module` before it is `linked`."""

    def __init__(self, program: TargetProgram, has_libc: bool, writer: type[PlanWriter] = PlanWriter) -> None:
        self.program, self._writer = program, writer
        self.module = module = Module(baseline(program.target), has_libc)
        self.layout = layout = MemoryLayout(program)
        self.weights = JoinedWeights([segment.image for segment in layout.segments.values()])
        module.functions += exported_driver_functions(module.target)
        define_supported(module, program.target)
        self._define_runs()
        self._define_reset()
        self._define_set_up()
        self._define_create()
        if has_libc:
            self._define_create_in()
            self._define_destroy()

    @property
    def memory_bytes(self) -> int:
        """With one thread."""
        return sum(self.layout.memory.size)

    def linked(self) -> LinkedCode:
        """All the code. It still refers to the symbols of the data."""
        kernels = [
            LinkedCode(segment.image.code, {f"kernels{number}": 0})
            for number, segment in enumerate(self.layout.segments.values())
        ]
        return combined([stubs(self.module.target, self.module.has_libc), self.module.assembled(), *kernels])

    def _define_runs(self) -> None:
        f = self.module.define("run_signature", I32, POINTER, I32, POINTER, POINTER)
        start, chosen, inputs, outputs = f.parameters
        f.exit(BAD_ARGUMENT, start.is_null())
        for number, entry in enumerate(self.program.entries):
            for _ in f.when(chosen.equals(number)):
                self._writer(ContextMemory(f, start), self.layout).entry(
                    entry, self.program.state, inputs, outputs
                )
                f.exit(abi.Status.DONE)
        f.exit(BAD_ARGUMENT)
        f = self.module.define("run_first", I32, POINTER, POINTER, POINTER)
        f.give(f.run("run_signature", f.parameters[0], f.constant(0, I32), *f.parameters[1:], gives=I32))

    def _define_reset(self) -> None:
        f = self.module.define("reset", None, POINTER)
        f.give(None, f.parameters[0].is_null())
        memory = ContextMemory(f, f.parameters[0])
        for place, array in zip(self.layout.state, self.program.state, strict=True):
            octets = np.frombuffer(array.tobytes(), np.uint8)
            if octets.size and octets.min() == octets.max():
                f.run(f.libc("memset"), memory.at(place), int(octets[0]), array.nbytes)
            else:
                f.copy(memory.at(place), f.table(array), array.nbytes)

    def _define_set_up(self) -> None:
        """Takes memory whose `HANDLE` is filled in, and a pool or null."""
        f = self.module.define("set_up", None, POINTER, POINTER)
        start, pool = f.parameters
        memory = ContextMemory(f, start)
        system = memory.at(self.layout.system)
        absent = {*abi.AFFINITY_FUNCTIONS, *(() if self.module.has_libc else ["pthread_join"])}
        Fields(abi.SYSTEM, system).set(
            **{name: f.null if name in absent else f.libc(name) for name in abi.SYSTEM.fields}
        )
        for number, segment in enumerate(self.layout.segments.values()):
            image, model = segment.image, memory.at(segment.model)
            fields = image.model_fields() | {"arguments": image.arguments_for(self.weights.offsets)}
            Fields(abi.MODEL, model).set(
                version=abi.VERSION,
                code=f.symbol(f"kernels{number}"),
                weights=f.symbol(WEIGHTS),
                **{
                    name: f.table(each) if isinstance(each, np.ndarray) else each
                    for name, each in fields.items()
                },
            )
            context = memory.at(segment.context)
            f.run("initialize", context, model, system, pool, f.null, memory.handle.threads, gives=I32)
        f.run("reset", start)

    def _define_create(self) -> None:
        """Each context has a team of its own, so that nothing outlives it."""
        f, size = self.module.define("create", POINTER, I32), self.layout.memory.size
        f.give(f.null, f.run("supported", gives=I32).equals(0))
        asked = f.parameters[0].cast(f.index)
        threads = f.replaced(asked, asked < 1, lambda: _usable_cores(f)).minimum(self.program.threads)
        alignment = HUGE_PAGE if sum(size) >= HUGE_PAGE // 2 else PAGE
        team_start = (threads * size.per_thread + size.fixed + PAGE - 1) & -PAGE
        total = (team_start + abi.TEAM.dtype(f.index.itemsize).itemsize + alignment - 1) & -alignment
        allocation = f.run(f.libc("calloc"), 1, total + alignment, gives=POINTER)
        f.give(f.null, allocation.is_null())
        start = allocation.at((0 - f.address(allocation)) & alignment - 1)
        if alignment == HUGE_PAGE:
            system_call(f, "madvise", start, total, _MADV_HUGEPAGE)
        # Zeros are an unlocked mutex and a new condition in every libc for Linux.
        team = start.at(team_start)
        Fields(HANDLE, start).set(allocation=allocation, threads=threads, team=team)
        memory = ContextMemory(f, start)
        Fields(abi.TEAM, team).set(system=memory.at(self.layout.system))
        pool = memory.at(self.layout.pool)
        Fields(abi.POOL, pool).set(worker=f.symbol("worker"), cores=threads, team_count=1, teams=team)
        f.run("set_up", start, pool)
        f.give(start)

    def _define_create_in(self) -> None:
        f = self.module.define("create_in", POINTER, POINTER, INDEX)
        start, size = f.parameters
        is_unfit = (
            start.is_null() | (f.address(start) & CACHE_LINE - 1).differs(0) | (size < self.memory_bytes)
        )
        f.give(f.null, is_unfit | f.run("supported", gives=I32).equals(0))
        Fields(HANDLE, start).set(allocation=f.null, threads=1, team=f.null)
        f.run("set_up", start, f.null)
        f.give(start)

    def _define_destroy(self) -> None:
        f = self.module.define("destroy", None, POINTER)
        f.give(None, f.parameters[0].is_null())
        handle = Fields(HANDLE, f.parameters[0])
        f.give(None, handle.allocation.is_null())
        f.run("dismiss", handle.team)
        f.run(f.libc("pthread_cond_destroy"), Fields(abi.TEAM, handle.team).place("condition"), gives=I32)
        f.run(f.libc("free"), handle.allocation)


def _usable_cores(f: Routine) -> Value:
    mask: Pointer = f.local(I32, _AFFINITY_BYTES // 4)
    count = f.variable(0)
    for word in f.each(system_call(f, "sched_getaffinity", 0, _AFFINITY_BYTES, mask) >> 2):
        count.store(count.load() + f.generic("ctpop", mask.at(word).load()).cast(f.index))
    return count.load().maximum(1)
