"""Generates the code that follows a plan: its segments in turn, IF and WHILE, and the state between runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.llvm.values import Pointer
from neurun.backend.cpu.runtime import abi
from neurun.backend.cpu.runtime.fields import Fields
from neurun.backend.cpu.runtime.records import PAGE
from neurun.backend.cpu.runtime.segment import CpuSegment, Image
from neurun.backend.cpu.runtime.structs import INDEX, Struct
from neurun.export.detection import DetectionSegment, Detector
from neurun.export.module import Routine
from neurun.export.program import EntryPoint, TargetProgram, all_steps
from neurun.export.storage import Extent, MemoryPlan
from neurun.ir.tensor import I32
from neurun.plan.compiled import Plan, Step

# What the pointer that C programs hold points to. The rest of their memory follows.
HANDLE = Struct(allocation=abi.BYTES, threads=INDEX, team=abi.BYTES)


class PlacedSegment(NamedTuple):
    step: Step
    model: Extent  # Its `abi.MODEL`, which is filled in when the memory is.
    context: Extent

    @property
    def image(self) -> Image:
        return self.step.work.image

    def port(self, number: int) -> Extent:
        """Where it lies while nothing is bound to it."""
        return self.context.plus(self.image.arena_start + int(self.image.tables.ports["offset"][number]))


class MemoryLayout:
    """Writing a plan's code reserves more, so `memory.size` is final only after that."""

    def __init__(self, program: TargetProgram) -> None:
        self.memory, width = MemoryPlan(), program.target.pointer_bytes
        _, self.system, self.pool = (
            self.memory.reserve(s.dtype(width).itemsize) for s in (HANDLE, abi.SYSTEM, abi.POOL)
        )
        steps = [
            step
            for entry in program.entries
            for step in all_steps(entry.compiled.plan)
            if isinstance(step.work, CpuSegment)
        ]
        models = [self.memory.reserve(abi.MODEL.dtype(width).itemsize) for _ in steps]
        self.segments: dict[int, PlacedSegment] = {}  # By the `id` of the step.
        for step, model in zip(steps, models, strict=True):
            image = step.work.image
            context = self.memory.reserve(image.context_bytes(0), image.scratch_bytes, PAGE)
            self.segments[id(step)] = PlacedSegment(step, model, context)
        # A variable that a segment updates in place lies in the room that its arena has for it anyway.
        homes = {
            position: self.segments[id(step)].port(port)
            for entry in program.entries
            for position, step, port in _updates(entry.compiled.plan, len(entry.inputs), len(entry.outputs))
        }
        self.state = [
            homes.get(at) or self.memory.reserve(array.nbytes) for at, array in enumerate(program.state)
        ]


def _updates(plan: Plan, first_input: int, first_output: int) -> Iterator[tuple[int, Step, int]]:
    """Of the values that a plan passes on to its next run, those that one segment updates and nothing else
    needs as they were: the position among them, the step and its input port."""
    reads = Counter(chain(plan.outputs, *(step.inputs for step in plan.steps)))
    writes = Counter(chain(*(step.outputs for step in plan.steps)))
    for step in plan.steps:
        for output, port in step.work.image.updated.items() if isinstance(step.work, CpuSegment) else ():
            old, new = step.inputs[port], step.outputs[output]
            position = old - first_input
            is_passed_on = position >= 0 and plan.outputs[first_output + position :][:1] == (new,)
            if is_passed_on and writes[new] == 1 and (old == new or reads[old] == 1):
                yield position, step, port


class ContextMemory:
    """One context's, in a function that is being written."""

    def __init__(self, f: Routine, start: Pointer) -> None:
        self.f, self.start, self.handle = f, start, Fields(HANDLE, start)
        self._threads = self.handle.threads

    def at(self, place: Extent) -> Pointer:
        start = self.start.at(self._threads * place.per_thread) if place.per_thread else self.start
        return start.at(place.fixed)


class Bytes(NamedTuple):
    """Where a slot's value lies."""

    pointer: Pointer
    size: int


def byte_size(shape: Sequence[int], dtype: np.dtype) -> int:
    return int(np.prod(shape, dtype=np.int64)) * dtype.itemsize


class PlanWriter:
    def __init__(self, memory: ContextMemory, layout: MemoryLayout) -> None:
        self.f, self.memory, self.layout = memory.f, memory, layout

    def entry(
        self, entry: EntryPoint, state: Sequence[np.ndarray], inputs: Pointer, outputs: Pointer
    ) -> None:
        """`inputs` and `outputs` are the caller's arrays of pointers."""
        given, wanted = (
            [
                Bytes(pointers.of(self.f.index).at(at).load_pointer(), byte_size(info.shape, info.dtype))
                for at, info in enumerate(infos)
            ]
            for pointers, infos in ((inputs, entry.inputs), (outputs, entry.outputs))
        )
        kept = [
            Bytes(self.memory.at(at), array.nbytes)
            for at, array in zip(self.layout.state, state, strict=True)
        ]
        plan = entry.compiled.plan
        places = dict(zip(plan.outputs, wanted, strict=False))
        places |= {
            plan.outputs[len(wanted) + at]: kept[at] for at, *_ in _updates(plan, len(given), len(wanted))
        }
        self._assign(wanted + kept, self._plan(plan, given + kept, places))

    def _plan(self, plan: Plan, arguments: Sequence[Bytes], wanted: dict[int, Bytes]) -> list[Bytes]:
        """A segment writes each slot of `wanted` there. No other argument is written."""
        values = {slot: self._constant(array) for slot, array in enumerate(plan.slots) if array is not None}
        values.update(enumerate(arguments))
        for step in plan.steps:
            operands = [values[slot] for slot in step.inputs]
            if step.kind == "branch":
                results = self._branch(step.work, operands)
            elif step.kind == "loop":
                results = self._loop(step.work[0], operands)
            elif isinstance(step.work, DetectionSegment):
                results = self._detection(step.work, operands)
            else:
                results = self._segment(step, operands, wanted)
            values.update(zip(step.outputs, results, strict=True))
        return [values[slot] for slot in plan.outputs]

    def _constant(self, array: np.ndarray) -> Bytes:
        return Bytes(self.f.table(array), array.nbytes)

    def _reserve(self, size: int) -> Bytes:
        return Bytes(self.memory.at(self.layout.memory.reserve(size)), size)

    def _assign(self, targets: Sequence[Bytes], sources: Sequence[Bytes]) -> None:
        """All at once, as in a swap."""
        moves = [
            (target, source) for target, source in zip(targets, sources, strict=True) if target != source
        ]
        overwritten = {target for target, _ in moves}
        spares = {source: self._reserve(source.size) for _, source in moves if source in overwritten}
        for source, spare in spares.items():
            self.f.copy(spare.pointer, *source)
        for target, source in moves:
            self.f.copy(target.pointer, *spares.get(source, source))

    def _segment(self, step: Step, operands: Sequence[Bytes], wanted: dict[int, Bytes]) -> list[Bytes]:
        f, segment = self.f, self.layout.segments[id(step)]
        context, sizes = self.memory.at(segment.context), segment.image.tables.ports["size"].tolist()
        results = [
            wanted.get(slot) or Bytes(self.memory.at(segment.port(port)), sizes[port])
            for port, slot in enumerate(step.outputs, len(operands))
        ]
        for port, value in enumerate([*operands, *results]):
            if port < len(operands) or step.outputs[port - len(operands)] in wanted:
                f.run("bind", context, value.pointer, port)
        status = f.run("run", context, gives=I32)
        f.exit(status, status.differs(0))
        return results

    def _detection(self, segment: DetectionSegment, operands: Sequence[Bytes]) -> list[Bytes]:
        values = dict(zip(segment.graph.inputs, operands, strict=True))
        for node in segment.graph.nodes:
            values |= {tensor: self._constant(tensor.value) for tensor in node.inputs if tensor not in values}
            values |= {tensor: self._reserve(tensor.nbytes) for tensor in node.outputs}
            pointers = [values[tensor].pointer for tensor in node.inputs + node.outputs]
            Detector(self.f, node, pointers, lambda size: self._reserve(size).pointer).emit()
        return [values[tensor] for tensor in segment.graph.outputs]

    def _branch(self, plans: Sequence[Plan], operands: Sequence[Bytes]) -> list[Bytes]:
        places: list[tuple[Extent, int]] = []
        for holds in self.f.branches(operands[0].pointer.load().differs(0), []):
            results = self._plan(plans[not holds], operands[1:], {})
            places = places or [(self.layout.memory.reserve(each.size), each.size) for each in results]
            self._assign([Bytes(self.memory.at(at), size) for at, size in places], results)
        return [Bytes(self.memory.at(at), size) for at, size in places]

    def _loop(self, body: Plan, operands: Sequence[Bytes]) -> list[Bytes]:
        written = {slot for step in body.steps for slot in step.outputs}
        carried = [
            value if body.outputs[slot] == slot and slot not in written else self._reserve(value.size)
            for slot, value in enumerate(operands)
        ]
        self._assign(carried, operands)
        for end in self.f.forever():
            self.f.leave(end, carried[0].pointer.load().equals(0))
            places = {body.outputs[at]: carried[at] for at, *_ in _updates(body, 0, 0)}
            self._assign(carried, self._plan(body, carried, places))
        return carried
