"""TRACING_MODE and TRACE_FILEPATH: upstream's three trace files, with an entry for each kernel."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from neurun.config import Settings
from neurun.errors import ConfigError
from neurun.plan.compiled import CompiledModel
from neurun.records import KernelTiming

MAX_EVENTS = 500_000  # Later runs still count in the summary, so memory stays bounded.

_GRAPH = "#0 model $0 subg"
_THREAD = f"$0 sess, {_GRAPH}"
_ARGUMENTS = {"session": "0", "model": "0", "subgraph": "0"}
_MEMORY_COLUMNS = ("rss_min(kb)", "rss_max(kb)", "page_reclaims_min", "page_reclaims_max")


class _Span(NamedTuple):
    label: str
    backend: str
    start_ns: int
    end_ns: int
    details: dict[str, str]

    @property
    def microseconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1000


class _Statistic:
    def __init__(self) -> None:
        self.count, self.total, self.least, self.most = 0, 0.0, float("inf"), 0.0

    def add(self, value: float) -> None:
        self.count, self.total = self.count + 1, self.total + value
        self.least, self.most = min(self.least, value), max(self.most, value)

    def report(self, runtime: str) -> dict[str, object]:
        times = {"Avg_Time": self.total / self.count, "Max_Time": self.most, "Min_Time": self.least}
        return {**{key: round(value) for key, value in times.items()}, "Runtime": runtime}


class Trace:
    def __init__(self, settings: Settings) -> None:
        named = settings.get("TRACE_FILEPATH")
        self._stem = named or os.path.join(settings.workspace, "trace")
        self._summary_path = named or f"{self._stem}.json"
        folder = os.path.dirname(self._stem) or "."
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            key = "TRACE_FILEPATH" if named else "WORKSPACE_DIR"
            raise ConfigError(f"traces cannot be written in {folder!r}", f"create it, or change {key}")
        self._runs: list[list[_Span]] = []  # In each, the whole run comes first.
        self._events = 0
        self._statistics: dict[tuple[str, str], _Statistic] = defaultdict(_Statistic)

    def add(
        self, start_ns: int, end_ns: int, timeline: Sequence[KernelTiming], prepared: CompiledModel
    ) -> None:
        placement, input_shapes = prepared.placement, prepared.operand_shapes
        spans = [_Span("Graph", "runtime", start_ns, end_ns, {})]
        for kernel in timeline:
            names = [f"{index} {placement[index].op}" for index in kernel.operators]
            details = {"kernel": kernel.name, "operators": ", ".join(names)}
            for position, shape in enumerate(input_shapes.get(next(iter(kernel.operators), -1), [])):
                details[f"input_shape_{position}"] = f"shape({' '.join(map(str, shape))})"
            label = " + ".join(names) or f"{len(placement)} Permute"
            spans.append(_Span(label, kernel.backend, kernel.start_ns, kernel.end_ns, details))
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for span in spans:
            totals[span.backend, span.label] += span.microseconds
        for key, total in totals.items():
            self._statistics[key].add(total)
        if self._events < MAX_EVENTS:
            self._events += len(spans)
            self._runs.append(spans)

    def write(self) -> None:
        if not self._runs:
            return
        files = {
            self._summary_path: json.dumps(self._summary(), indent=2),
            f"{self._stem}.chrome.json": json.dumps({"traceEvents": [*self._chrome_events(), {}]}),
            f"{self._stem}.table.md": "\n".join(self._table_lines()),
        }
        for path, text in files.items():
            try:
                with open(path, "w", encoding="utf-8") as file:
                    file.write(text + "\n")
            except OSError as error:
                raise ConfigError(f"cannot write {path}: {error.strerror}") from error

    def _summary(self) -> dict[str, Any]:
        data: dict[str, dict[str, object]] = {"memory": {}}
        for (backend, label), statistic in self._statistics.items():
            name = label if backend == "runtime" else f"#0 model $0 subgraph ${label}"
            data.setdefault(backend, {})[name] = statistic.report(backend)
        return {"Execution_Data": data, "version": "3"}

    def _chrome_events(self) -> Iterator[dict[str, object]]:
        def event(
            name: str, thread: str, phase: str, time_ns: int, details: dict[str, str]
        ) -> dict[str, object]:
            stamp = str(time_ns // 1000)
            return {
                "name": name,
                "pid": "0",
                "tid": thread,
                "ph": phase,
                "ts": stamp,
                "args": _ARGUMENTS | details,
            }

        for whole, *spans in self._runs:
            yield event(_GRAPH, _THREAD, "B", whole.start_ns, {})
            for span in spans:
                yield event(f"@{span.label}", f"{_THREAD}, {span.backend}", "B", span.start_ns, span.details)
                yield event(f"@{span.label}", f"{_THREAD}, {span.backend}", "E", span.end_ns, {})
            yield event(_GRAPH, _THREAD, "E", whole.end_ns, {})

    def _table_lines(self) -> Iterator[str]:
        def row(*cells: object) -> str:
            return "| " + " | ".join(_cell(str(cell)) for cell in cells) + " |"

        def heading(*names: str) -> str:
            return f"{row(*names, *_MEMORY_COLUMNS)}\n{row(*['---'] * (len(names) + len(_MEMORY_COLUMNS)))}"

        unmeasured = [0] * len(_MEMORY_COLUMNS)
        for count, (whole, *spans) in enumerate(self._runs):
            yield f"# Session: 0, Subgraph: 0, Running count: {count}\n"
            yield heading("latency(us)")
            yield row(round(whole.microseconds), *unmeasured)
            yield "\n## Op\n"
            yield heading("Op name", "backend", "latency(us)", "latency(%)")
            for span in spans:
                share = 100 * span.microseconds / max(whole.microseconds, 1e-3)
                yield row(
                    f"@{span.label}", span.backend, round(span.microseconds), f"{share:.2f}", *unmeasured
                )
            yield ""


def _cell(text: str) -> str:
    return " ".join(text.replace("|", "\\|").split())
