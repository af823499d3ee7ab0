"""A comparison of two models, layer by layer, as text and as JSON."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from neurun.analysis import Disagreement, LayerError, ModelComparison
from nnpackage_run.terminal import Rough, counted, table

LISTED_LAYERS = 15
NAME_WIDTH = 48
JSON_LIMIT_DB = 999.0  # JSON has no infinity.
HEADER = ("index", "operator", "own dB", "so far dB", "clipped %", "range used %", "name")


class LayerReport(NamedTuple):
    comparison: ModelComparison
    bound_db: float | None  # None against LiteRT, where rounding decides.
    disagreement: Disagreement | None = None

    @property
    def matches(self) -> bool:
        return not (self.disagreement if self.bound_db is None else self.comparison.below(self.bound_db))

    def verdict(self) -> str:
        if found := self.disagreement:
            sample = f" on sample {found.sample}" if self.comparison.samples > 1 else ""
            return (
                f"The first operator that differs from LiteRT is {found.index} ({found.op}), {found.name!r}"
                f"{sample}: {found.problem}."
            )
        if self.bound_db is None:
            return "Every operator agrees with LiteRT."
        below, bound = self.comparison.below(self.bound_db), f"{self.bound_db:g} dB"
        layers = [each for each in below if isinstance(each, LayerError)]
        if layers:
            return (
                f"ALARM: {counted(len(layers), 'layer')} under {bound} when fed A's values. The worst is "
                f"operator {layers[0].index} ({layers[0].op}), at {layers[0].own_snr_db:.1f} dB."
            )
        if below:
            return f"ALARM: {counted(len(below), 'output')} under {bound}, though no paired layer alone is."
        return f"Every output, and every layer when fed A's values, has at least {bound}."

    def summary(self) -> Iterator[str]:
        comparison = self.comparison
        yield f"{counted(len(comparison.layers), 'layer')} paired, on {counted(comparison.samples, 'sample')}"
        for side, alone in (("A", comparison.only_in_a), ("B", comparison.only_in_b)):
            if alone:
                kinds = Counter(op for _, op in alone).most_common()
                yield f"only in {side}: {', '.join(f'{count} {op}' for op, count in kinds)}"
        for position, output in enumerate(comparison.outputs):
            error = "identical" if output.snr_db == math.inf else f"signal-to-noise {output.snr_db:.1f} dB"
            yield f"output {position} {output.name!r}: {error}"

    def lines(self) -> list[str]:
        layers = [each for each in self.comparison.worst_first() if _has_error(each)]
        listed = [*table(HEADER, rows(layers[:LISTED_LAYERS], NAME_WIDTH))] if layers else []
        if more := len(layers[LISTED_LAYERS:]):
            listed.append(f"and {more:,} more: see --json or --html")
        return [*self.summary(), *(["", *listed, ""] if listed else []), self.verdict()]

    def as_json(self) -> dict[str, Any]:
        comparison = self.comparison
        return {
            "matches": self.matches,
            "min_snr_db": self.bound_db,
            "first_difference": self.disagreement and self.disagreement._asdict(),
            "samples": comparison.samples,
            "outputs": [_finite(each._asdict()) for each in comparison.outputs],
            "layers": [_finite(each._asdict()) for each in comparison.worst_first()],
            "only_in_a": [{"index": index, "op": op} for index, op in comparison.only_in_a],
            "only_in_b": [{"index": index, "op": op} for index, op in comparison.only_in_b],
        }


def _has_error(layer: LayerError) -> bool:
    return (layer.snr_db if layer.own_snr_db is None else layer.own_snr_db) < math.inf


def rows(layers: Sequence[LayerError], name_width: int) -> list[Sequence[object]]:
    """Converters' names differ at their ends, so those are kept."""
    return [
        (
            each.index,
            each.op,
            "-" if each.own_snr_db is None else Rough(each.own_snr_db),
            Rough(each.snr_db),
            "-" if each.clipped is None else 100 * each.clipped,
            "-" if each.range_used is None else Rough(100 * each.range_used),
            each.name if len(each.name) <= name_width else f"...{each.name[3 - name_width :].lstrip('.')}",
        )
        for each in layers
    ]


def _finite(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: max(-JSON_LIMIT_DB, min(value, JSON_LIMIT_DB)) if isinstance(value, float) else value
        for key, value in fields.items()
    }
