"""The logs and files that upstream's diagnostic settings ask for."""

from __future__ import annotations

import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import TYPE_CHECKING

from neurun.config import Settings
from neurun.executor.executable import Values
from neurun.executor.instance import Instance
from neurun.records import Intermediate

if TYPE_CHECKING:
    from neurun.ir.graph import Model


class Diagnostics:
    def __init__(self, settings: Settings) -> None:
        self._logging = settings.flag("ENABLE_LOG", "ONERT_LOG_ENABLE", "NEURUN_LOG_ENABLE")
        self._dot_level = settings.integer("GRAPH_DOT_DUMP")
        self._workspace = settings.workspace
        self.records_ranges = settings.flag("MINMAX_DUMP")
        self._trace = None
        self.finish: Callable[[], object] = lambda: None
        if settings.flag("TRACING_MODE") or settings.get("TRACE_FILEPATH"):
            from neurun.executor.tracing import Trace

            self._trace = Trace(settings)
            self.finish = weakref.finalize(
                self, self._trace.write
            )  # Also for a session that is never closed.
        self.watches_runs = bool(self._logging or self._trace or self.records_ranges)

    def log(self, stage: str, text: str) -> None:
        if self._logging:
            print(f"[{stage:^16}] {text}", file=sys.stderr)

    def prepared(self, instance: Instance, models: Callable[[], Sequence[Model]]) -> None:
        if self._logging:
            for each in instance.placement():
                self.log("Placement", f"@{each.index} {each.op!r} on {each.backend}: {each.reason}")
            for segment in instance.segments():
                self.log("Compiler", f"{len(segment.kernels)} kernels in a segment on {segment.backend}")
        if self._dot_level > 0:
            self._draw(instance, models())

    def _draw(self, instance: Instance, models: Sequence[Model]) -> None:
        from neurun.compiler.graph.dot import to_dot

        backends: dict[tuple[int, int], dict[int, str]] = defaultdict(dict)
        for each, origin in zip(instance.placement(), instance.prepared.origins, strict=True):
            backends[origin[:2]][origin[2]] = each.backend
        for number, model in enumerate(models):
            for index, graph in enumerate(model.graphs):
                for stage, labels in (("before", {}), ("after", backends[number, index])):
                    with open(
                        f"{stage}_lower_model-{number}-subg-{index}.dot", "w", encoding="utf-8"
                    ) as file:
                        file.write(to_dot(graph, self._dot_level > 1, labels))

    def run(self, instance: Instance, inputs: Values, out: object) -> Values:
        self.log("Execution", "Start execution")
        if self._trace:
            start = perf_counter_ns()
            with instance.executable.environment.timing() as timeline:
                results = instance.run(inputs, out)
            self._trace.add(start, perf_counter_ns(), timeline, instance.prepared)
        else:
            results = instance.run(inputs, out)
        self.log("Execution", "Execution finished")
        return results

    def record_ranges(self, inputs: Values, intermediates: Sequence[Intermediate]) -> None:
        from neurun.executor import minmax

        outputs: list[Values] = [
            [] for _ in range(max((each.operator + 1 for each in intermediates), default=0))
        ]
        for each in intermediates:
            outputs[each.operator].append(each.value)
        minmax.append_run(os.path.join(self._workspace, minmax.FILE_NAME), minmax.Ranges.of(inputs, outputs))
