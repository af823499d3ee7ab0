"""Loads a plan and runs its steps: segments, control flow, and the parts that are planned during the run."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import chain
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from neurun.compiling import compiling
from neurun.errors import ModelError, RunError
from neurun.executor.bursts import bursts_of
from neurun.executor.state import Residency
from neurun.ir.tensor import DynamicTensor, Tensor
from neurun.placement.backends import BACKENDS
from neurun.plan.backend import Control, DevicePort, Runner
from neurun.plan.capacity import Capacity, Framing, capacities, cropped, padded
from neurun.plan.compiled import Plan, Step
from neurun.records import KernelTiming

if TYPE_CHECKING:
    from neurun.ir.graph import Graph

DEFERRED_PLANS = 64  # For each deferred graph.
TRANSFER = "transfer"

Values = list[Any]
Item = TypeVar("Item")


class Recent(Generic[Item]):
    """Keeps the items that were last asked for."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.items: OrderedDict[Hashable, Item] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        if key not in self.items:
            if len(self.items) == self._capacity:
                self.items.popitem(last=False)
            self.items[key] = make()
        return self.use(key)

    def use(self, key: Hashable) -> Item:
        self.items.move_to_end(key)
        return self.items[key]


class Environment:
    """What all the steps of one context share."""

    def __init__(
        self,
        control: Control,
        plan_deferred: Callable[[Graph, Values, bool], Plan],
        pad_deferred: Callable[[Graph, Capacity], Plan | None] | None = None,
    ) -> None:
        self.control = control
        self.plan_deferred, self.pad_deferred = plan_deferred, pad_deferred
        self.timeline: list[KernelTiming] | None = None  # Kernels are timed only while this is a list.

    @contextmanager
    def timing(self) -> Iterator[list[KernelTiming]]:
        self.timeline = []
        try:
            yield self.timeline
        finally:
            self.timeline = None


class Executable:
    """Its results are borrowed: the next run may overwrite them. It never writes to its arguments."""

    def __init__(self, plan: Plan, environment: Environment) -> None:
        self.plan = plan
        self.environment = environment
        self.actions = [_ACTIONS[step.kind](step, environment) for step in plan.steps]
        updated: dict[int, int | None] = {}
        writers: dict[int, Action] = {}
        for action in self.actions:
            updated |= dict.fromkeys(action.step.outputs) | action.updated()
            writers.update(dict.fromkeys(action.step.outputs, action))
        # The results that may be arguments, or views of them. A segment has arrays of its own.
        self.passed_on = [
            at for at, slot in enumerate(plan.outputs) if not isinstance(writers.get(slot), SegmentAction)
        ]
        # For each result, the argument that it may stand for in the next run without being copied.
        reads = Counter(chain(plan.outputs, *(step.inputs for step in plan.steps)))
        olds = [(slot, updated.get(slot)) for slot in plan.outputs]
        self._continued = [
            old if old is not None and (old == slot or reads[old] == 1) else None for slot, old in olds
        ]

    def run(self, arguments: Values) -> Values:
        values = arguments + self.plan.slots[len(arguments) :]
        self._perform(values)
        return [values[slot] for slot in self.plan.outputs]

    def _perform(self, values: Values) -> None:
        for action in self.actions:
            action.perform(values)

    def kept(self, results: Values, arguments: Values, first: int = 0) -> Values:
        """The last results, made safe to pass to the next run as its `arguments` from the `first` on."""
        start = len(results) - len(arguments)
        triples = zip(results[start:], arguments, self._continued[start:], strict=True)
        return [
            result if old == slot or result is argument else result.copy()
            for slot, (result, argument, old) in enumerate(triples, first)
        ]

    def homes(self, first: int, count: int) -> dict[int, Any]:
        """By position in the state, the runners' arrays in which it is updated. See `residency`."""
        fed = {
            slot: own
            for action in self.actions
            if isinstance(action, SegmentAction)
            for slot, own in action.feeds
        }
        olds = enumerate(self._continued[len(self._continued) - count :], first)
        return {old - first: fed[old] for old, continued in olds if old == continued}

    def residency(self, first: int, count: int) -> Residency:
        """Of the state: `count` arguments from the `first` on, which the last results replace."""
        start = len(self.plan.outputs) - count
        reads, results = (
            Counter(chain(*(step.inputs for step in self.plan.steps))),
            Counter(self.plan.outputs),
        )
        # By argument, for the state that is no other result too: its next value, and what that continues.
        nexts = enumerate(zip(self.plan.outputs[start:], self._continued[start:], strict=True), first)
        own = {old: (new, continued) for old, (new, continued) in nexts if results[new] == 1}
        idle = {old for old, (new, _) in own.items() if new == old and not reads[old]}
        private = {
            old
            for old, (new, continued) in own.items()
            if continued == old and reads[old] == 1 and (new == old or not reads[new])
        }
        ports = {
            slot - first: DevicePort(action.runner, action.step.inputs.index(slot))
            for action in self.actions
            if isinstance(action, SegmentAction) and action.runner.device_bytes
            if private.issuperset(updated := action.updated().values())
            for slot in updated
        }
        return Residency(ports, [at for at in range(count) if at not in ports and at + first not in idle])

    def family(self) -> Iterator[Executable]:
        """This, and what its steps hold; of a deferred graph, the plan that ran last."""
        yield self
        for action in self.actions:
            for inner in action.nested():
                yield from inner.family()

    def only_segment(self) -> SegmentAction | None:
        """The plan's step, if it has just one and that is a segment."""
        single = self.actions[0] if len(self.actions) == 1 else None
        return single if isinstance(single, SegmentAction) else None

    @property
    def runners(self) -> list[Runner]:
        return [action.runner for action in self.actions if isinstance(action, SegmentAction)]


class Action:
    """A loaded step."""

    def __init__(self, step: Step, environment: Environment) -> None:
        self.step = step
        self.environment = environment

    def perform(self, values: Values) -> None:
        results = self.compute([values[slot] for slot in self.step.inputs])
        for slot, result in zip(self.step.outputs, results, strict=True):
            values[slot] = result

    def compute(self, arguments: Values) -> Values:
        raise NotImplementedError

    def updated(self) -> dict[int, int]:
        """For each output slot that is an input updated where it lies, that input's slot."""
        return {}

    def nested(self) -> list[Executable]:
        return []


class SegmentAction(Action):
    def __init__(self, step: Step, environment: Environment) -> None:
        super().__init__(step, environment)
        self.runner: Runner = step.work.load(environment.control)
        self.feeds = list(zip(step.inputs, self.runner.inputs, strict=True))
        self.results = list(zip(step.outputs, self.runner.outputs, strict=True))
        self._cancel = environment.control.cancel

    def perform(self, values: Values) -> None:
        timeline = self.environment.timeline
        began = 0 if timeline is None else perf_counter_ns()
        for slot, target in self.feeds:
            if (source := values[slot]) is not target:
                target[...] = source
        if timeline is None:
            self.runner.run()
        else:
            self._run_timed(timeline, began, values)
        if self._cancel.value:
            self.environment.control.check()
        for slot, result in self.results:
            values[slot] = result

    def _run_timed(self, timeline: list[KernelTiming], began: int, values: Values) -> None:
        backend, called = self.step.backend, perf_counter_ns()
        spans = self.runner.run_timed()
        returned = perf_counter_ns()
        # A device's transfers last until its first kernel starts, and from the end of its last.
        on_device = bool(spans) and BACKENDS[backend].has_own_memory
        copied = sum(target.nbytes for slot, target in self.feeds if on_device or values[slot] is not target)
        started = called + spans[0][0] if on_device else called
        timeline.append(KernelTiming(TRANSFER, backend, (), 0, began, started, copied))
        for kernel, (start, end) in zip(self.step.work.kernels, spans, strict=False):
            operators = tuple(index for index in kernel.operators if index >= 0)
            timeline.append(
                KernelTiming(kernel.name, backend, operators, kernel.flops, called + start, called + end)
            )
        if on_device:
            ended, copied = called + spans[-1][1], sum(result.nbytes for _, result in self.results)
            timeline.append(KernelTiming(TRANSFER, backend, (), 0, ended, max(ended, returned), copied))

    def updated(self) -> dict[int, int]:
        fed = {id(array): slot for slot, array in self.feeds}
        return {slot: fed[id(result)] for slot, result in self.results if id(result) in fed}


class EagerAction(Action):
    def compute(self, arguments: Values) -> Values:
        from neurun.compiler.graph.folding import run_eagerly

        node, start = self.step.work, perf_counter_ns()
        updated = [self.step.inputs.index(slot) for slot in self.step.outputs[len(node.outputs) :]]
        for position in updated:
            arguments[position] = arguments[position].copy()
        try:
            results = run_eagerly(node, arguments)
        except ModelError as error:
            raise _met_in_run(error) from error
        if self.environment.timeline is not None:
            timing = KernelTiming(node.op.name, "reference", self.step.operators, 0, start, perf_counter_ns())
            self.environment.timeline.append(timing)
        return results + [arguments[position] for position in updated]


class NestingAction(Action):
    def __init__(self, step: Step, environment: Environment) -> None:
        super().__init__(step, environment)
        self._inner = [Executable(plan, environment) for plan in step.work]

    def nested(self) -> list[Executable]:
        return self._inner


class BranchAction(NestingAction):
    def compute(self, arguments: Values) -> Values:
        return self._inner[0 if arguments[0].item() else 1].run(arguments[1:])


class LoopAction(NestingAction):
    def __init__(self, step: Step, environment: Environment) -> None:
        super().__init__(step, environment)
        (self._body,) = self._inner
        self._bursts = None
        if segment := self._body.only_segment():
            self._bursts = bursts_of(
                segment.runner, dict(segment.feeds), dict(segment.results), self._body.plan.outputs
            )

    def compute(self, arguments: Values) -> Values:
        body, check = self._body, self.environment.control.check
        if self._bursts and arguments[0].item() and self.environment.timeline is None:
            return self._bursts.run(arguments, check)
        while arguments[0].item():
            check()
            arguments = body.kept(body.run(arguments), arguments)
            if arguments[0].size != 1:
                shape = list(arguments[0].shape)
                raise RunError(f"operator {self.step.operators[0]} (WHILE): its condition has shape {shape}")
        return arguments


class ResizingAction(Action):
    """Runs a plan on arrays of other shapes than it was compiled for."""

    def __init__(self, step: Step, environment: Environment) -> None:
        super().__init__(step, environment)
        self._inner = Executable(step.work[0], environment)

    def nested(self) -> list[Executable]:
        return [self._inner]


class PaddedAction(ResizingAction):
    def __init__(self, step: Step, environment: Environment) -> None:
        super().__init__(step, environment)
        self._framing: Framing = step.work[1]
        self._shapes = self._framing.capacity.shapes

    def compute(self, arguments: Values) -> Values:
        framing = self._framing
        sizes = framing.sizes([array.shape for array in arguments])
        measures = [each.value(sizes) for each in framing.measures]
        results = self._inner.run([*map(padded, arguments, self._shapes), *measures])
        return [
            cropped(result, extents, sizes) if extents else result
            for result, extents in zip(results, framing.outputs, strict=True)
        ]


class ItemwiseAction(ResizingAction):
    def compute(self, arguments: Values) -> Values:
        batched, outputs = self.step.work[1], list[np.ndarray]()
        count = len(arguments[batched[0]])
        for item in range(count):
            parts = [each[item : item + 1] if at in batched else each for at, each in enumerate(arguments)]
            results = self._inner.run(parts)
            outputs = outputs or [np.empty((count, *each.shape), each.dtype) for each in results]
            for output, result in zip(outputs, results, strict=True):
                output[item] = result
        return [each.reshape(-1, *each.shape[2:]) for each in outputs]


class DeferredAction(Action):
    def __init__(self, step: Step, environment: Environment) -> None:
        super().__init__(step, environment)
        self._plans: Recent[Executable] = Recent(DEFERRED_PLANS)
        self._sizes: tuple[int, ...] = step.work[1]
        inputs = step.work[0].inputs
        may_pad = environment.pad_deferred and not self._sizes and not any(each.variable for each in inputs)
        self._unknown = [_open_axes(tensor) for tensor in inputs] if may_pad else []
        self._unfit: set[Capacity] = set()

    def compute(self, arguments: Values) -> Values:
        shapes = [array.shape for array in arguments]
        unknown = [
            [axis for axis in axes if axis < len(each)]
            for axes, each in zip(self._unknown, shapes, strict=False)
        ]
        for capacity in capacities(shapes, unknown, has_batch=False):
            if executable := self._padded(capacity):
                return executable.run(arguments)
        key = (*shapes, *[arguments[at].tobytes() for at in self._sizes])
        for at in self._sizes[::-1]:
            shapes[at] = arguments.pop(at)
        return self._plans.get(key, lambda: self._load(shapes)).run(arguments)

    def _padded(self, capacity: Capacity) -> Executable | None:
        environment = self.environment
        if capacity in self._plans.items:
            return self._plans.use(capacity)
        if capacity not in self._unfit and environment.pad_deferred:
            with compiling(environment.control.cancel):
                if plan := environment.pad_deferred(self.step.work[0], capacity):
                    return self._plans.get(capacity, lambda: Executable(plan, environment))
            self._unfit.add(capacity)
        return None

    def _load(self, shapes: Values) -> Executable:
        graph, _, in_loop = self.step.work
        try:
            with compiling(self.environment.control.cancel):
                return Executable(self.environment.plan_deferred(graph, shapes, in_loop), self.environment)
        except ModelError as error:
            raise _met_in_run(error) from error

    def nested(self) -> list[Executable]:
        return list(self._plans.items.values())[-1:]


def _open_axes(tensor: Tensor) -> list[int]:
    """Those whose sizes data is likely to change. A wrong guess only costs more plans."""
    if not isinstance(tensor, DynamicTensor):
        return []
    return [axis for axis, size in enumerate(tensor.signature or ()) if size == -1] or [0]


def _met_in_run(error: ModelError) -> Exception:
    """A shape that data led to is the run's fault, not the model's. Limits keep their own type."""
    return (RunError if type(error) is ModelError else type(error))(error.message, error.hint)


_ACTIONS: dict[str, type[Action]] = {
    "segment": SegmentAction,
    "eager": EagerAction,
    "branch": BranchAction,
    "loop": LoopAction,
    "deferred": DeferredAction,
    "padded": PaddedAction,
    "itemwise": ItemwiseAction,
}
