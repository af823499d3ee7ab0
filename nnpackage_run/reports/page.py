"""A profile and a comparison as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nnpackage_run.reports.placement import operator_list
from nnpackage_run.terminal import cell_text, counted

if TYPE_CHECKING:
    from nnpackage_run.reports.profile import Profile
    from nnpackage_run.tensors.compare import OutputComparison

MOST_SPANS = 5000  # A long loop calls kernels by the million; the page keeps the longest calls.
LATENCY_BINS = 16

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ink: #3b74c4; --faint: #8882; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.4em; overflow-wrap: anywhere; }
h2 { font-size: 1.1em; margin-top: 2em; }
h3 { font-size: 1em; margin-bottom: 0; overflow-wrap: anywhere; }
.good { color: #23924a; } .bad { color: #d23c3c; }
.note { opacity: .75; margin: .3em 0; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: 2px 8px; border-bottom: 1px solid var(--faint); }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.lanes { display: grid; grid-template-columns: max-content 1fr; gap: 4px 10px; align-items: center; }
.lane { position: relative; height: 28px; background: var(--faint); }
.lane i { position: absolute; height: 100%; min-width: 1px; background: var(--ink); }
.lane i:nth-child(even) { filter: brightness(1.35); }
.lane i.transfer { background: #e08a1e; }
.lane i:hover { background: #d23c3c; }
.axis { display: flex; justify-content: space-between; opacity: .75; }
.bars { display: flex; gap: 3px; align-items: end; font-size: 11px; text-align: center; overflow-x: auto; }
.bars div { flex: 1; max-width: 90px; }
.bars i { display: block; background: var(--ink); border-bottom: 1px solid #888; }
</style>
"""


def html_page(title: str, profile: Profile | None, comparison: OutputComparison | None) -> bytes:
    parts = [HEAD, _tag("title", title), _tag("h1", title)]
    if comparison:
        parts += _comparison(comparison)
    if profile:
        parts += _timeline(profile)
        parts += _latency(profile)
        parts += [_tag("h2", "Slowest operators"), *_table(*profile.kernel_table())]
        parts += [_tag("h2", "Time by operator type"), *_table(*profile.type_table())]
    return "\n".join([*parts, "</html>\n"]).encode()


def _text(value: object) -> str:
    return html.escape(cell_text(value))


def _tag(name: str, value: object, style: str = "") -> str:
    opening = f'{name} class="{style}"' if style else name
    return f"<{opening}>{_text(value)}</{name}>"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    numeric = {column for row in rows for column, cell in enumerate(row) if isinstance(cell, int | float)}
    yield "<table>"
    for name, row in [("th", header), *(("td", row) for row in rows)]:
        cells = (_tag(name, cell, "number" if column in numeric else "") for column, cell in enumerate(row))
        yield f"<tr>{''.join(cells)}</tr>"
    yield "</table>"


def _bars(counts: Iterable[tuple[str, int]]) -> Iterator[str]:
    counts = list(counts)
    tallest = max(count for _, count in counts) or 1
    yield '<div class="bars">'
    for label, count in counts:
        height = max(2, 110 * count // tallest) if count else 0
        yield f'<div>{f"{count:,}" if count else ""}<i style="height:{height}px"></i>{_text(label)}</div>'
    yield "</div>"


def _timeline(profile: Profile) -> Iterator[str]:
    yield _tag("h2", "Timeline by backend")
    yield _tag("p", f"One run; point at a block to see its kernel. {profile.transfer_line()}.", "note")
    length = max((timing.end_ns for timing in profile.timeline), default=0) or 1
    longest = sorted(profile.timeline, key=lambda timing: timing.start_ns - timing.end_ns)[:MOST_SPANS]
    spans = sorted(longest, key=lambda timing: timing.start_ns)
    yield '<div class="lanes">'
    for backend in dict.fromkeys(timing.backend for timing in spans):
        yield f'{_tag("b", backend)}<div class="lane">'
        for timing in (timing for timing in spans if timing.backend == backend):
            duration = timing.end_ns - timing.start_ns
            tip = f"{timing.name}, {duration / 1e6:.3f} ms {operator_list(timing.operators, profile.kinds)}"
            place = f"left:{timing.start_ns / length:.3%};width:{duration / length:.3%}"
            kind = "transfer" if timing.name == "transfer" else "kernel"
            yield f'<i class="{kind}" style="{place}" title="{_text(tip)}"></i>'
        yield "</div>"
    ticks = (_tag("span", f"{length * step / 4e6:.3f} ms") for step in range(5))
    yield f'<span></span><div class="axis">{"".join(ticks)}</div></div>'


def _latency(profile: Profile) -> Iterator[str]:
    yield _tag("h2", "Latency")
    yield _tag("p", f"{profile.latency_line()}. Each bar starts at its label.", "note")
    # One slow first run would otherwise squeeze all the others into a single bar.
    bounds = min(profile.runs), float(np.percentile(profile.runs, 98, method="higher"))
    if bounds[0] == bounds[1]:
        yield from _bars([(f"{bounds[0]:.4g}", len(profile.runs))])
        return
    counts, edges = np.histogram(np.minimum(profile.runs, bounds[1]), LATENCY_BINS, bounds)
    yield from _bars((f"{edge:.4g}", int(count)) for edge, count in zip(edges, counts, strict=False))


def _comparison(comparison: OutputComparison) -> Iterator[str]:
    differing = sum(not output.matches for output in comparison.outputs)
    yield _tag("h2", "Comparison")
    summary = f"{differing} of {counted(len(comparison.outputs), 'output')} out of tolerance"
    yield _tag("p", f"{summary}. The bars count elements by absolute error.", "note")
    if not comparison.outputs:
        yield _tag("h3", comparison.lines()[0], "bad")
    yield from (_tag("p", line, "note") for line in comparison.summary())
    for output in comparison.shown():
        verdict, *details = output.lines()
        yield _tag("h3", verdict, "good" if output.matches else "bad")
        yield from (_tag("p", line, "note") for line in details)
        if output.histogram:
            yield from _bars(output.histogram.items())
