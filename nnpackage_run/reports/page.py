"""A profile and a comparison of outputs as one HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from nnpackage_run.reports.markup import escaped, html_table, page, tag
from nnpackage_run.reports.placement import operator_list
from nnpackage_run.terminal import counted

if TYPE_CHECKING:
    from nnpackage_run.reports.profile import Profile
    from nnpackage_run.tensors.compare import OutputComparison

MOST_SPANS = 5000  # A long loop calls kernels by the million; the page keeps the longest calls.
LATENCY_BINS = 16


def html_page(title: str, profile: Profile | None, comparison: OutputComparison | None) -> bytes:
    parts: list[str] = []
    if comparison:
        parts += _comparison(comparison)
    if profile:
        parts += _timeline(profile)
        parts += _latency(profile)
        parts += [tag("h2", "Slowest operators"), *html_table(*profile.kernel_table())]
        parts += [tag("h2", "Time by operator type"), *html_table(*profile.type_table())]
    return page(title, parts)


def _bars(counts: Iterable[tuple[str, int]]) -> Iterator[str]:
    counts = list(counts)
    tallest = max(count for _, count in counts) or 1
    yield '<div class="bars">'
    for label, count in counts:
        height = max(2, 110 * count // tallest) if count else 0
        yield f'<div>{f"{count:,}" if count else ""}<i style="height:{height}px"></i>{escaped(label)}</div>'
    yield "</div>"


def _timeline(profile: Profile) -> Iterator[str]:
    yield tag("h2", "Timeline by backend")
    yield tag("p", f"One run; point at a block to see its kernel. {profile.transfer_line()}.", "note")
    length = max((timing.end_ns for timing in profile.timeline), default=0) or 1
    longest = sorted(profile.timeline, key=lambda timing: timing.start_ns - timing.end_ns)[:MOST_SPANS]
    spans = sorted(longest, key=lambda timing: timing.start_ns)
    yield '<div class="lanes">'
    for backend in dict.fromkeys(timing.backend for timing in spans):
        yield f'{tag("b", backend)}<div class="lane">'
        for timing in (timing for timing in spans if timing.backend == backend):
            duration = timing.end_ns - timing.start_ns
            tip = f"{timing.name}, {duration / 1e6:.3f} ms {operator_list(timing.operators, profile.kinds)}"
            place = f"left:{timing.start_ns / length:.3%};width:{duration / length:.3%}"
            kind = "transfer" if timing.name == "transfer" else "kernel"
            yield f'<i class="{kind}" style="{place}" title="{escaped(tip)}"></i>'
        yield "</div>"
    ticks = (tag("span", f"{length * step / 4e6:.3f} ms") for step in range(5))
    yield f'<span></span><div class="axis">{"".join(ticks)}</div></div>'


def _latency(profile: Profile) -> Iterator[str]:
    yield tag("h2", "Latency")
    yield tag("p", f"{profile.latency_line()}. Each bar starts at its label.", "note")
    # One slow first run would otherwise squeeze all the others into a single bar.
    bounds = min(profile.runs), float(np.percentile(profile.runs, 98, method="higher"))
    if bounds[0] == bounds[1]:
        yield from _bars([(f"{bounds[0]:.4g}", len(profile.runs))])
        return
    counts, edges = np.histogram(np.minimum(profile.runs, bounds[1]), LATENCY_BINS, bounds)
    yield from _bars((f"{edge:.4g}", int(count)) for edge, count in zip(edges, counts, strict=False))


def _comparison(comparison: OutputComparison) -> Iterator[str]:
    differing = sum(not output.matches for output in comparison.outputs)
    yield tag("h2", "Comparison")
    summary = f"{differing} of {counted(len(comparison.outputs), 'output')} out of tolerance"
    yield tag("p", f"{summary}. The bars count elements by absolute error.", "note")
    if not comparison.outputs:
        yield tag("h3", comparison.lines()[0], "bad")
    yield from (tag("p", line, "note") for line in comparison.summary())
    for output in comparison.shown():
        verdict, *details = output.lines()
        yield tag("h3", verdict, "good" if output.matches else "bad")
        yield from (tag("p", line, "note") for line in details)
        if output.histogram:
            yield from _bars(output.histogram.items())
