"""Generates the functions of the native interface, which `abi.py` describes."""

from __future__ import annotations

from functools import cache

from neurun.backend.cpu.llvm.assembler import assemble, module_text
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.linker import LinkedCode
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.runtime.abi import ARRAY_CALL, BYTES, CONTEXT, LOOP, MODEL, TEAM, VERSION, Status
from neurun.backend.cpu.runtime.fields import Fields
from neurun.backend.cpu.runtime.records import Region
from neurun.backend.cpu.runtime.structs import INDEX, Struct, To
from neurun.backend.cpu.runtime.teamwork import Teamwork
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import I32, U8

# What follows the heads of PyArray_Descr and PyArrayObject. NumPy's ABI fixes these, and the flags.
_DESCR = Struct(scalar_type=BYTES, kind=U8, letter=U8, byte_order=U8)
_NDARRAY = Struct(data=BYTES, rank=I32, shape=To(INDEX), strides=BYTES, base=BYTES, descr=BYTES, flags=I32)
_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400


def driver_functions(target: Target) -> list[Function]:
    """Those that Python calls. None refers to a symbol."""
    return [write(target) for write in (_initialize, _bind, _run, _worker, _release, _repeat, _run_arrays)]


def exported_driver_functions(target: Target) -> list[Function]:
    """Those that an exported model calls."""
    return [write(target) for write in (_initialize, _bind, _run, _worker, _dismiss)]


@cache
def driver_code(target: Target) -> LinkedCode:
    return assemble(module_text(driver_functions(target), target), target)


def _initialize(target: Target) -> Function:
    f = Function("initialize", target, 5, 1, gives_status=True)
    memory, description, system, pool, cancel = f.pointers
    context, model = Fields(CONTEXT, memory), Fields(MODEL, description)
    f.exit(Status.WRONG_VERSION, model.version.differs(VERSION))
    threads = pool.is_null().choose(1, f.indices[0].maximum(1).minimum(model.threads))
    context.set(model=description, system=system, pool=pool, threads=threads, times=f.null)
    context.set(cancel=context.place("own_cancel").where(cancel.is_null(), cancel), own_cancel=0)
    context.set(bindings=context.lanes.at(threads).pointer, fault=0, started=0)
    arena = memory.at(model.arena_start)
    for number in f.loop(threads):
        lane = context.lanes.at(number)
        lane.set(ticket=0, done=0)
        lane.regions.at(Region.ARENA).store_pointer(arena)
        lane.regions.at(Region.WEIGHTS).store_pointer(model.weights)
        lane.regions.at(Region.SCRATCH).store_pointer(
            arena.at(model.arena_bytes + model.scratch_bytes * number)
        )
        lane.regions.at(Region.FAULT).store_pointer(context.place("fault"))
        for port in f.each(model.port_count):
            for _ in f.when(model.ports.at(port).region > 0):
                lane.regions.at(model.ports.at(port).region).store_pointer(f.null)
    for port in f.each(model.port_count):
        context.bindings.at(port).store_pointer(f.null)
    return f


def _bind(target: Target) -> Function:
    f = Function("bind", target, 2, 1)
    context, data = f.pointers
    Fields(CONTEXT, context).bindings.at(f.indices[0]).store_pointer(data)
    return f


def _overlap(one: Pointer, size: Value, other: Pointer, other_size: Value) -> Value:
    return one.precedes(other.at(other_size)) & other.precedes(one.at(size))


def _run(target: Target) -> Function:
    f = Function("run", target, 1, gives_status=True)
    context = Fields(CONTEXT, f.pointers[0])
    model, regions = context.model, context.lanes.regions
    arena, spare = regions.at(Region.ARENA).load_pointer(), f.local(f.index, 1)

    def copy(number: Index, is_input: bool) -> None:
        port, bound = model.ports.at(number), context.bindings.at(number).load_pointer()
        used = regions.at(port.region).load_pointer().where(port.region > 0, arena.at(port.offset))
        for _ in f.when(bound.differs(f.null) & bound.differs(used)):
            f.invoke(context.system.memmove, *((used, bound) if is_input else (bound, used)), port.size)

    for number in f.each(model.port_count):
        port = model.ports.at(number)
        for _ in f.when(port.region > 0):
            home, bound = arena.at(port.offset), context.bindings.at(number).load_pointer()
            spare.store_pointer(home.where(bound.is_null(), bound))
            # An output that lies over an input is written in the arena, and copied afterwards.
            # That is, unless it is that input, updated in place.
            for source in f.each((number < model.input_count).choose(0, model.input_count)):
                read, other = context.bindings.at(source).load_pointer(), model.ports.at(source)
                is_another = other.region.differs(port.region) | read.differs(bound)
                for _ in f.when(_overlap(bound, port.size, read, other.size) & is_another):
                    spare.store_pointer(home)
            for _ in f.when(spare.load_pointer().differs(regions.at(port.region).load_pointer())):
                for lane in f.loop(context.threads):
                    context.lanes.at(lane).regions.at(port.region).store_pointer(spare.load_pointer())
    for number in f.each(model.input_count):
        copy(number, is_input=True)
    Teamwork(f, target).lead(context)
    for _ in f.when((fault := context.fault).differs(0)):
        context.set(fault=0)
        f.exit(fault)
    f.exit(Status.CANCELLED, context.cancel.load().differs(0))
    for number in f.each(model.port_count, model.input_count):
        copy(number, is_input=False)
    return f


def _worker(target: Target) -> Function:
    """A thread's whole life."""
    f = Function("worker", target, 1)
    Teamwork(f, target).serve(f.pointers[0])
    return f


def _release(target: Target) -> Function:
    f = Function("release", target, 1)
    Teamwork(f, target).wait_for_visitors(Fields(CONTEXT, f.pointers[0]))
    return f


def _dismiss(target: Target) -> Function:
    f = Function("dismiss", target, 1)
    Teamwork(f, target).dismiss(Fields(TEAM, f.pointers[0]))
    return f


def _repeat(target: Target) -> Function:
    f = Function("repeat", target, 1, 1, gives_status=True)
    loop = Fields(LOOP, f.pointers[0])

    def copy(start: Index, stop: Value) -> None:
        for each in map(loop.copies.at, f.each(stop, start)):
            f.invoke(loop.context.system.memmove, each.target, each.source, each.size)

    for _ in f.each(f.indices[0]):
        f.exit(Status.DONE, loop.condition.load().equals(0))
        copy(0, loop.before)
        status = f.invoke(loop.run, loop.context.pointer)
        f.exit(status, status.differs(0))
        copy(loop.before, loop.copy_count)
    return f


def _run_arrays(target: Target) -> Function:
    """Python takes longer to check a few arrays than a tiny model takes to run."""
    f = Function("run_arrays", target, 2, gives_status=True)
    call, arrays = Fields(ARRAY_CALL, f.pointers[0]), f.pointers[1]
    context, head = call.context, call.object_bytes

    def refuse(condition: Value) -> None:
        f.exit(Status.UNFIT_ARRAYS, condition)

    refuse(arrays.at(head).of(f.index).load().differs(call.count))
    for position in f.each(call.count):
        expected = call.expected.at(position)
        body = arrays.at(call.tuple_bytes).of(f.index).at(position).load_pointer().at(head)
        refuse(body.of(f.index).at(-1).load_pointer().differs(call.array_type))
        array = Fields(_NDARRAY, body)
        descr = Fields(_DESCR, array.descr.at(head))
        refuse(descr.scalar_type.differs(expected.scalar_type) | descr.byte_order.equals(ord(">")))
        needed = (position < call.input_count).choose(0, _WRITEABLE).cast(I32) | _CONTIGUOUS | _ALIGNED
        refuse((array.flags & needed).differs(needed) | array.rank.differs(expected.rank))
        for axis in f.each(expected.rank.cast(f.index)):
            refuse(array.shape.at(axis).load().differs(expected.shape.at(axis).load()))
        for earlier in map(call.expected.at, f.each(position, call.input_count)):
            refuse(_overlap(array.data, expected.size, earlier.data, earlier.size))
        expected.set(data=array.data)
    for each in map(call.expected.at, f.each(call.count)):
        context.bindings.at(each.port).store_pointer(each.data)
    status = f.invoke(call.run, context.pointer)
    for each in map(call.expected.at, f.each(call.count)):
        bound = context.bindings.at(each.port).load_pointer()
        for _ in f.when(status.equals(0) & bound.differs(each.data)):  # A later array took its port.
            f.invoke(context.system.memmove, each.data, bound, each.size)
    for each in map(call.expected.at, f.each(call.count)):
        context.bindings.at(each.port).store_pointer(f.null)
    f.exit(status)
    return f
