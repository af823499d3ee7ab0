"""Generates the `main` of a board's executable, which answers the requests of `protocol.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.runtime import abi
from neurun.backend.cpu.runtime.fields import Fields
from neurun.backend.cpu.runtime.segment import CpuSegment
from neurun.backend.cpu.runtime.structs import INDEX
from neurun.board import protocol
from neurun.board.protocol import TensorGroup, Verb
from neurun.export import console
from neurun.export.command import Main
from neurun.export.console import FAILURE, MONOTONIC, STDIN, STDOUT, fail, transfer
from neurun.export.detection import DetectionSegment
from neurun.export.interface import Interface
from neurun.export.linux import define_libc, system_call
from neurun.export.module import POINTER, Module, Routine
from neurun.export.plans import Bytes, ContextMemory, PlanWriter
from neurun.export.program import EntryPoint, TargetProgram, all_steps
from neurun.ir.tensor import F64, I32, U8
from neurun.plan.compiled import Step

_ADLER_MODULUS = 65521
_POLLRDHUP = 0x2000
_SPAN_WORDS = 4  # Two timespecs.
_GARBLED = "the data that reached the board is garbled"


def served_interface(program: TargetProgram) -> Interface:
    interface = Interface(program, has_libc=False, writer=StampingWriter)
    for define in (define_libc, console.define_console, _define_messages, _define_watchdog):
        define(interface.module)
    Server(interface, "board").emit()
    return interface


def segment_steps(entry: EntryPoint) -> list[Step]:
    """In the order that numbers them."""
    return [step for step in all_steps(entry.compiled.plan) if step.kind == "segment"]


def stamp_words(segment: Any) -> int:
    calls = len(segment.image.tables.calls) if isinstance(segment, CpuSegment) else 0
    return _SPAN_WORDS * (1 + calls)


def _send(f: Routine, dtype: np.dtype, *values: Value | int) -> None:
    message = f.local(dtype, len(values))
    for position, value in enumerate(values):
        message.at(position).store(f.constant(value, dtype) if isinstance(value, int) else value.cast(dtype))
    f.run("send", message, len(values) * dtype.itemsize)


class StampingWriter(PlanWriter):
    """One more pointer follows the inputs': null, or room for the stamps that each segment then sends."""

    def entry(
        self, entry: EntryPoint, state: Sequence[np.ndarray], inputs: Pointer, outputs: Pointer
    ) -> None:
        self._numbers = {id(step.work): number for number, step in enumerate(segment_steps(entry), 1)}
        self._stamps = inputs.of(self.f.index).at(len(entry.inputs)).load_pointer().of(self.f.index)
        super().entry(entry, state, inputs, outputs)

    @contextmanager
    def _stamped(self, segment: Any) -> Iterator[None]:
        f, stamps, size = self.f, self._stamps, stamp_words(segment) * self.f.index.itemsize
        for _ in f.when(stamps.differs(f.null)):
            f.clear(stamps, size)
            system_call(f, "clock_gettime", MONOTONIC, stamps)
        yield
        for _ in f.when(stamps.differs(f.null)):
            system_call(f, "clock_gettime", MONOTONIC, stamps.at(_SPAN_WORDS // 2))
            _send(f, I32, self._numbers[id(segment)])
            f.run("send", stamps, size)

    def _segment(self, step: Step, operands: Sequence[Bytes], wanted: dict[int, Bytes]) -> list[Bytes]:
        context = Fields(abi.CONTEXT, self.memory.at(self.layout.segments[id(step)].context))
        times = self.f.null.where(self._stamps.is_null(), self._stamps.at(_SPAN_WORDS))
        context.set(times=times, clock=MONOTONIC)
        with self._stamped(step.work):
            return super()._segment(step, operands, wanted)

    def _detection(self, segment: DetectionSegment, operands: Sequence[Bytes]) -> list[Bytes]:
        with self._stamped(segment):
            return super()._detection(segment, operands)


def _define_messages(module: Module) -> None:
    f = module.define("adler32", I32, POINTER, INDEX)
    data, size = f.parameters
    low, high = f.variable(f.constant(1, I32)), f.variable(f.constant(0, I32))

    def add(total: Pointer, term: Value) -> None:
        summed = total.load() + term
        total.store((summed < _ADLER_MODULUS).choose(summed, summed - _ADLER_MODULUS))

    for at in f.each(size):
        add(low, data.at(at).load().cast(I32))
        add(high, low.load())
    f.give(high.load() << 16 | low.load())

    f = module.define("send", None, POINTER, INDEX)
    checksum = f.variable(f.run("adler32", *f.parameters, gives=I32))
    for data, size in (f.parameters, (checksum, protocol.CHECKSUM.size)):
        fail(f, transfer(f, "write", STDOUT, data, size) < size, FAILURE, "cannot write to standard output")

    f = module.define("receive", None, POINTER, INDEX)
    checksum = f.local(I32, 1)
    for data, size in (f.parameters, (checksum, protocol.CHECKSUM.size)):
        for _ in f.when(transfer(f, "read", STDIN, data, size) < size):
            system_call(f, "exit_group", 0)
    fail(f, f.run("adler32", *f.parameters, gives=I32).differs(checksum.load()), FAILURE, _GARBLED)


def _define_watchdog(module: Module) -> None:
    """A thread that ends the process with its input: ssh sends no signal to a run that was abandoned."""
    f = module.define("watchdog", None, POINTER)
    watched = f.local(I32, 2)  # A pollfd.
    for position, word in enumerate((STDIN, _POLLRDHUP)):
        watched.at(position).store(f.constant(word, I32))
    for _ in f.when(system_call(f, "ppoll", watched, 1, 0, 0, 0) > 0):
        system_call(f, "exit_group", 0)


class Server(Main):
    def emit(self) -> None:
        f, began = self.f, console.now(self.f)
        default = self._read_environment()
        asked = self._asked_threads()
        phases = self._create((asked > 0).choose(asked, default), began)
        groups = self._allocate_groups()
        self.times = console.allocate(f, protocol.MOST_RUNS * F64.itemsize).of(F64)
        words = max((stamp_words(step.work) for step in segment_steps(self.entry)), default=0)
        stamps = console.allocate(f, words * f.index.itemsize)
        f.run(f.libc("pthread_create"), f.null, f.null, f.symbol("watchdog"), f.null, gives=I32)

        transfer(f, "write", STDOUT, f.text(protocol.GREETING.decode()), len(protocol.GREETING))
        _send(f, F64, ContextMemory(f, self.model).handle.threads, *phases.values())
        request = f.local(U8, protocol.REQUEST.size).of(I32)
        for _ in f.forever():
            f.run("receive", request, protocol.REQUEST.size)
            verb, argument = request.load(), request.at(1).load().cast(f.index)
            for group, tensors in groups.items():
                self._move(verb, argument.equals(group), tensors)
            for _ in f.when(verb.equals(Verb.RUN) | verb.equals(Verb.PROFILE)):
                fail(f, (argument < 1) | (argument > protocol.MOST_RUNS), FAILURE, _GARBLED)
                self._run(argument, stamps.where(verb.equals(Verb.PROFILE), f.null))
            for _ in f.when(verb.equals(Verb.RESET)):
                f.run("reset", self.model)
                _send(f, I32, protocol.DONE)

    def _asked_threads(self) -> Value:
        f, count = self.f, self.f.variable(0)
        for position in f.each(self.count, 1):
            text = console.after_prefix(f, self.arguments.at(position).load_pointer(), protocol.THREADS_FLAG)
            for _ in f.when(text.differs(f.null)):
                count.store(f.run("parse_count", text, gives=INDEX))
        return count.load()

    def _allocate_groups(self) -> dict[TensorGroup, list[Bytes]]:
        inputs, self.input_pointers = self._allocate(self.entry.inputs, spare_pointers=1)
        outputs, self.output_pointers = self._allocate(self.entry.outputs)
        memory, places = ContextMemory(self.f, self.model), self.interface.layout.state
        state = [
            Bytes(memory.at(place), array.nbytes)
            for place, array in zip(places, self.interface.program.state, strict=True)
        ]
        return {TensorGroup.INPUTS: inputs, TensorGroup.OUTPUTS: outputs, TensorGroup.STATE: state}

    def _move(self, verb: Value, is_named: Value, tensors: Sequence[Bytes]) -> None:
        f = self.f
        for _ in f.when(is_named & verb.equals(Verb.WRITE)):
            for tensor in tensors:
                f.run("receive", *tensor)
            _send(f, I32, protocol.DONE)
        for _ in f.when(is_named & verb.equals(Verb.READ)):
            for tensor in tensors:
                f.run("send", *tensor)

    def _run(self, count: Index, stamps: Pointer) -> None:
        """The times are sent together, so that no run shares the board with the launcher's traffic."""
        f = self.f
        self.input_pointers.at(len(self.entry.inputs)).store_pointer(stamps)
        for end in f.once():
            for done in f.loop(count):
                status, elapsed = self._timed_run()
                self.times.at(done).store(elapsed)
                for _ in f.when(status.differs(0)):
                    _send(f, I32, status)
                f.leave(end, status.differs(0))
            _send(f, I32, protocol.DONE)
            f.run("send", self.times, count * F64.itemsize)
