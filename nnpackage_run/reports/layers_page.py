"""A comparison of two models as a page, with the error plotted along the network."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnpackage_run.reports.layers import HEADER, LayerReport, rows
from nnpackage_run.reports.markup import escaped, html_table, page, tag

WIDTH, HEIGHT = 1100, 340
LEFT, RIGHT, TOP, BOTTOM = 56, 1084, 14, 296  # The plot's edges.
HIGHEST_DB, LOWEST_DB = 160, -40
NAME_WIDTH = 60
TICKS = 10


def layers_page(title: str, report: LayerReport) -> bytes:
    parts = [tag("h3", report.verdict(), "good" if report.matches else "bad")]
    parts += (tag("p", line, "note") for line in report.summary())
    if report.comparison.layers:
        parts += [tag("h2", "Signal to noise along the network"), _LEGEND, *_plot(report)]
        parts += [tag("h2", "Layers, worst first")]
        parts += html_table(HEADER, rows(report.comparison.worst_first(), NAME_WIDTH))
    return page(title, parts)


_LEGEND = (
    '<p class="note"><b class="so-far">&#9473;</b> so far, with the layers before it &emsp;'
    '<b class="own">&#9679;</b> its own, when fed A\'s values &emsp;'
    "Lower is worse; the top edge stands for all that is better. Point at a dot to see its layer.</p>"
)


def _plot(report: LayerReport) -> Iterator[str]:
    layers, bound = report.comparison.layers, report.bound_db
    low, high = _scale(report)

    def x(position: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (position + 0.5) / len(layers), 1)

    def y(decibels: float) -> float:
        return round(TOP + (BOTTOM - TOP) * (high - min(max(decibels, low), high)) / (high - low), 1)

    def level(decibels: float, style: str) -> str:
        return f'<path class="{style}" d="M{LEFT} {y(decibels)}H{RIGHT}"/>'

    yield f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Signal to noise of each layer">'
    for decibels in range(low, high + 1, 10):
        yield level(decibels, "grid")
        yield f'<text x="{LEFT - 6}" y="{y(decibels) + 4}" text-anchor="end">{decibels} dB</text>'
    for position in range(0, len(layers), math.ceil(len(layers) / TICKS)):
        index = layers[position].index
        yield f'<text x="{x(position)}" y="{BOTTOM + 18}" text-anchor="middle">{index}</text>'
    yield f'<text x="{(LEFT + RIGHT) // 2}" y="{HEIGHT - 6}" text-anchor="middle">operator</text>'
    if bound is not None:
        yield level(bound, "bound")
    points = " ".join(f"{x(position)},{y(layer.snr_db)}" for position, layer in enumerate(layers))
    yield f'<polyline class="so-far" points="{points}"/>'
    blamed = {report.disagreement.index} if report.disagreement else set()
    for position, layer in enumerate(layers):
        if (own := layer.own_snr_db) is not None:
            style = "bad" if layer.index in blamed or (bound is not None and own < bound) else "own"
            tip = f"{layer.index} {layer.op}: own {own:.1f} dB, so far {layer.snr_db:.1f} dB. {layer.name}"
            place = (
                f'cx="{x(position)}" cy="{y(own)}" r="{4 if len(layers) < 150 or style == "bad" else 2.5}"'
            )
            yield f'<circle class="{style}" {place}><title>{escaped(tip)}</title></circle>'
    yield "</svg>"


def _scale(report: LayerReport) -> tuple[int, int]:
    """The lowest and highest level. Nearly exact layers must not squeeze the rest."""
    ratios = [each for layer in report.comparison.layers for each in (layer.snr_db, layer.own_snr_db)]
    finite = [each for each in (*ratios, report.bound_db) if each is not None and math.isfinite(each)]
    least = min(max(min(finite, default=0), LOWEST_DB), HIGHEST_DB)
    most = min(max(finite, default=HIGHEST_DB), least + 70, HIGHEST_DB)
    low = 10 * math.floor((least - 1) / 10)
    return low, max(10 * math.ceil((most + 1) / 10), low + 20)
