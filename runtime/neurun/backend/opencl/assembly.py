"""From primitives to a segment: stages, memory, launches and the programs' source."""

from __future__ import annotations

import itertools

import numpy as np

from neurun.backend.opencl.codegen import launches
from neurun.backend.opencl.codegen.kernel import Stage, TileTask
from neurun.backend.opencl.codegen.launches import COUNTER_BYTES, ROW_FIELDS
from neurun.backend.opencl.codegen.transfers import delivery_task, fetch_task, poison_task
from neurun.backend.opencl.passes.layout import Layout
from neurun.backend.opencl.passes.poison import poisoned_tensors
from neurun.backend.opencl.passes.schedule import stages_of
from neurun.backend.opencl.runtime.exchange import HostLayout
from neurun.backend.opencl.runtime.runner import Launch, OpenclSegment, Port
from neurun.backend.opencl.target import LINE_BYTES, OpenclTarget
from neurun.errors import LimitError
from neurun.ir.graph import Graph
from neurun.ir.primitives import Primitive
from neurun.ir.tensor import U32, Tensor
from neurun.ir.view import ceil_div

KERNELS_PER_PROGRAM = 16  # Each program costs the compiler's start-up; each also moves the progress bar.
MAX_AHEAD_LINES = 512  # Of the next stage's weights, that each job of this one fetches into the cache.


class Assembly:
    """A segment in all but the compiling of `sources`."""

    def __init__(self, graph: Graph, primitives: list[Primitive], target: OpenclTarget) -> None:
        self.graph = graph
        self.target = target = target._replace(
            local_bytes=target.local_bytes - (4 * launches.TABLE_WORDS + LINE_BYTES if target.chained else 0),
            # Such a run may have to be repeated, which one that updates its inputs cannot be.
            reaches_host=target.reaches_host and target.chained and not {*graph.inputs} & {*graph.outputs},
        )
        ports = {*graph.inputs, *graph.outputs}
        self.stages = list(stages_of(primitives, ports, target))
        poisoned = poisoned_tensors(primitives, self.stages, ports) if target.reaches_host else []
        self._poisoned = set(poisoned)
        self.layout = Layout(graph, self.stages, poisoned)
        self._check_size()
        self.host_layout = self._host_layout()
        before, after = self._transfers()
        stages = before + self.stages + after
        batches = list(launches.batches_of(stages))
        self._order = {task.source: at for at, task in enumerate(itertools.chain(*stages))}
        self._kernels: dict[str, int] = {}
        self._per_program = 1 if target.chained else KERNELS_PER_PROGRAM
        self._ahead = iter([(0, 0)] * len(before) + self.layout.first_used[1:])
        self.each_task: list[Launch] = []
        if target.chained:
            self.batches = [[*map(self._chain, launches.chains_of(batch))] for batch in batches]
            self.each_task = self.each_task[len(before) : len(self.each_task) - len(after)]
        else:
            self.batches = [[self._single(task) for stage in batch for task in stage] for batch in batches]

    def _host_layout(self) -> HostLayout | None:
        if not self.target.reaches_host:
            return None
        first_input = self.layout.status + LINE_BYTES
        inputs = range(first_input, self.layout.updated[0])
        return HostLayout(range(first_input), inputs, self.layout.poisoned)

    def _transfers(self) -> tuple[list[Stage], list[Stage]]:
        """The stages before the model's own, and after them."""
        if (host := self.host_layout) is None:
            return [], []
        before = [[fetch_task(host.inputs, host.input_flags, self.target)]] if host.inputs else []
        after = [[delivery_task(host.outputs, host.output_flags, self.target)]]
        return before, [*after, [poison_task(host.poisoned, self.target)]] if host.poisoned else after

    def _check_size(self) -> None:
        limit = min(self.target.buffer_bytes, 2**32 - 2**24)  # Offsets are 32-bit, and tables follow.
        for name, size in (("weights", self.layout.weight_bytes), ("tensors", self.layout.arena_bytes)):
            if size > limit:
                raise LimitError(
                    f"the {name} take {size >> 20} MiB, and one OpenCL buffer may hold {limit >> 20} MiB",
                    hint="place some of the operators on the cpu backend",
                )

    def _launch(self, source: str, groups: int, arguments: list[int]) -> Launch:
        number = self._kernels.setdefault(source, len(self._kernels))
        return Launch(number // self._per_program, f"k{number}", groups, (self.layout.status, *arguments))

    def _single(self, task: TileTask) -> Launch:
        self.each_task.append(
            self._launch(launches.single_source(task), task.tiles, self.layout.arguments(task))
        )
        return self.each_task[-1]

    def _is_fenced(self, task: TileTask) -> bool:
        return not task.writes or any(view.tensor not in self._poisoned for view in task.writes)

    def _chain(self, stages: list[Stage]) -> Launch:
        # In one order throughout, so that the chains of a long sequence are equal wherever they start.
        tasks = sorted(
            (task for stage in stages for task in stage), key=lambda task: self._order[task.source]
        )
        kinds = {task.source: task for task in tasks}
        numbers = {source: number for number, source in enumerate(kinds)}
        table: list[int] = []
        spans, jobs = [], 0
        for stage in stages:
            start, end = next(self._ahead, (0, 0))
            before, counts = jobs, [min(task.tiles, task.slots) for task in stage]
            share = min(ceil_div(end - start, LINE_BYTES * sum(counts)), MAX_AHEAD_LINES) * LINE_BYTES
            for task, count in zip(stage, counts, strict=True):
                spans.append((jobs, jobs := jobs + count))
                ahead = range(start, start := min(start + count * share, end), LINE_BYTES)
                table += [len(ROW_FIELDS) + len(task.arguments), numbers[task.source], *spans[-1], before]
                table += [task.tiles, ahead.start, len(ahead), self._is_fenced(task)]
                table += self.layout.arguments(task)
        source = launches.chain_source(list(kinds.values()), len(table))
        table_start = self.layout.add_constant(Tensor.constant(np.array(table, U32)))
        counters = self.layout.add_bytes(COUNTER_BYTES)

        def launch(first: int, end: int) -> Launch:
            groups = min(end - first, self.target.slots)
            return self._launch(source, groups, [table_start, len(table), counters, first, end])

        self.each_task += [launch(*span) for span in spans]
        return launch(0, jobs)

    @property
    def sources(self) -> list[str]:
        step, prelude = self._per_program, launches.prelude(self.target)
        kernels = [launches.named(source, f"k{number}") for source, number in self._kernels.items()]
        return ["\n".join([prelude, *kernels[at : at + step]]) for at in range(0, len(kernels), step)]

    def segment(self, binaries: list[bytes]) -> OpenclSegment:
        layout = self.layout

        def ports(tensors: list[Tensor]) -> list[Port]:
            return [Port(tensor.shape, tensor.dtype, layout.offsets[tensor]) for tensor in tensors]

        return OpenclSegment(
            kernels=[task.info for stage in self.stages for task in stage],
            binaries=binaries,
            group=self.target.group,
            batches=self.batches,
            each_task=self.each_task,
            weights=layout.weights(),
            arena_bytes=layout.arena_bytes,
            updated=layout.updated,
            status=layout.status,
            host_layout=self.host_layout,
            inputs=ports(self.graph.inputs),
            outputs=ports(self.graph.outputs),
        )
