"""What the HTML pages share. They have no scripts and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Sequence

from nnpackage_run.terminal import cell_text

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
td:last-child { overflow-wrap: anywhere; }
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
.so-far { color: var(--ink); } .own { color: #e08a1e; }
svg text { font-size: 12px; fill: currentColor; opacity: .75; }
svg circle { fill: currentColor; }
svg circle:hover { stroke: currentColor; stroke-width: 5; }
svg polyline { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round; }
svg .grid { stroke: #8884; } svg .bound { stroke: #d23c3c; stroke-dasharray: 6 4; }
</style>
"""


def page(title: str, parts: Iterable[str]) -> bytes:
    return "\n".join([HEAD, tag("title", title), tag("h1", title), *parts, "</html>\n"]).encode()


def escaped(value: object) -> str:
    return html.escape(cell_text(value))


def tag(name: str, value: object, style: str = "") -> str:
    opening = f'{name} class="{style}"' if style else name
    return f"<{opening}>{escaped(value)}</{name}>"


def html_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    numeric = {column for row in rows for column, cell in enumerate(row) if isinstance(cell, int | float)}
    yield "<table>"
    for name, row in [("th", header), *(("td", row) for row in rows)]:
        cells = (tag(name, cell, "number" if column in numeric else "") for column, cell in enumerate(row))
        yield f"<tr>{''.join(cells)}</tr>"
    yield "</table>"
