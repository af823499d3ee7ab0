"""Quantises a whole model, and checks the result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from neurun.errors import AccuracyError, ConfigError, InputError, UnsupportedError
from neurun.frontend.circle import write_model
from neurun.ir.graph import Graph, Model
from neurun.ir.tensor import F32
from neurun.loader import Source
from neurun.quantization.calibration import assumed, measured, recorded
from neurun.quantization.constants import with_plain_constants
from neurun.quantization.mixing import Mixed, Mixer
from neurun.quantization.report import Deviation, FloatResults, OutputError, Sample
from neurun.quantization.rules import is_real
from neurun.quantization.saving import IDENTIFIERS, formats_for
from neurun.quantization.schemes import Scheme, scheme_named
from neurun.quantization.search import MixSearch
from neurun.quantization.selection import selected
from neurun.quantization.sensitivity import harms
from neurun.quantization.weights import in_upstream_form, weights_of
from neurun.session import Session

FLOOR_DB = 10.0
CHECKED_SAMPLES, RANKING_SAMPLES = 16, 3  # Of those that calibrate.
HOLD_OUT_EVERY, MOST_HELD_OUT = 4, 64
NAMED_LAYERS, NAME_LENGTH = 5, 48


@dataclass(frozen=True)
class Quantized:
    model: Model
    left_in_float: list[tuple[int, str]]  # The source's operators that were not quantised: index and type.
    mix: dict[int, str]  # The scheme of each of the others.
    errors: list[OutputError]  # Empty if there were no samples.
    held_out: int  # How many samples `errors` were measured on, if those did not calibrate.
    formats: Sequence[str]  # Those that it can be saved in, the default first.
    weights_only: bool

    def to_bytes(self, format: str | None = None) -> bytes:
        """The contents of a "circle" or "tflite" file."""
        format, model = format or self.formats[0], self.model
        if format not in self.formats:
            raise ConfigError(
                f"this model cannot be saved as {format!r}",
                "tflite needs a tflite source and a scheme that LiteRT runs, so choose circle",
            )
        if self.weights_only and format == "circle":
            model = replace(model, graphs=list(map(in_upstream_form, model.graphs)))
        return write_model(model, IDENTIFIERS[format])


def quantize(
    model: Any,
    scheme: str | Scheme,
    samples: Iterable[Sample] | None = None,
    *,
    keep_float: Iterable[int | str] | int | str = (),
    min_snr: float | None = None,
    **options: Any,
) -> Quantized:
    """`model` and `options` are as for `Session`. A sample is a list with an array for each input.

    With no samples, a full scheme takes its ranges from the `minmax.bin` that MINMAX_DUMP wrote.
    docs/quantization.md describes `keep_float` and `min_snr`.
    """
    scheme, source = scheme_named(scheme), Source(model)
    if min_snr is not None and not min_snr < math.inf:
        raise ConfigError(f"{min_snr} is not a bound in decibels", "give a number such as 20")
    searches = min_snr is not None and min_snr > -math.inf
    if searches and samples is None:
        raise ConfigError("--min_snr needs real samples to measure on", "give them with --load")
    with Session(source, **options) as session:
        if len(session.models) > 1:
            raise UnsupportedError("the package joins several models", "quantise each model file on its own")
        (stored,) = session.models
        plain = replace(stored, graphs=[with_plain_constants(graph) for graph in stored.graphs])
        _require_float(plain.graphs)
        entry = stored.signatures[options["signature"]].graph if options.get("signature") else 0
        kept, split = selected(plain.graphs, entry, keep_float), _SampleSplit(searches)
        if samples is not None:
            calibration = measured(session, stored.graphs[entry], plain.graphs[entry], split(samples), scheme)
        elif scheme.activations:
            calibration = recorded(session, stored.graphs[entry])
        else:
            calibration = assumed(plain.graphs[entry], scheme)
        mixer = Mixer(plain, entry, scheme, calibration, kept, options)
        mixed, deviation = _checked_mix(mixer, session, split, min_snr)
    nodes = [node for node in mixer.graph.nodes if node not in mixed.applied]
    left = [
        node
        for node in nodes
        if (any(map(is_real, node.inputs + node.outputs)) if scheme.activations else weights_of(node))
    ]
    return Quantized(
        mixed.model,
        [(node.index, node.op.name) for node in left],
        dict(sorted((node.index, each.name) for node, each in mixed.applied.items())),
        deviation.errors() if deviation else [],
        len(split.held_out),
        formats_for(scheme, source.head),
        weights_only=not (scheme.activations or scheme.dynamic),
    )


class _SampleSplit:
    """Passes on the samples that calibrate, and keeps a bounded number of each kind."""

    def __init__(self, holds_out: bool) -> None:
        self._holds_out = holds_out
        self.calibrating: list[Sample] = []
        self.held_out: list[Sample] = []

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for number, sample in enumerate(samples):
            # Copies, since a generator may fill the same arrays again.
            if self._holds_out and number % HOLD_OUT_EVERY == 1 and len(self.held_out) < MOST_HELD_OUT:
                self.held_out.append(deepcopy(sample))
                continue
            if len(self.calibrating) < CHECKED_SAMPLES:
                self.calibrating.append(deepcopy(sample))
            yield sample


def _checked_mix(
    mixer: Mixer, session: Session, split: _SampleSplit, min_snr: float | None
) -> tuple[Mixed, Deviation | None]:
    mix = mixer.uniform(mixer.scheme)
    if not split.calibrating:
        return mixer.build(mix), None
    ranking = FloatResults(session, split.calibrating[:RANKING_SAMPLES])
    if min_snr is not None and min_snr > -math.inf:
        if not split.held_out and min_snr > FLOOR_DB:
            raise InputError(
                "--min_snr needs samples to check on, and the only one calibrates", "give a few dozen"
            )
        checks = [FloatResults(session, each) for each in (split.held_out, split.calibrating) if each]
        search = MixSearch(mixer, min_snr, ranking, checks)
        mix = search.find()
        return mixer.build(mix), search.deviations(mix)[0]
    mixed = mixer.build(mix)
    with mixer.open(mixed.model) as quantized:
        deviation = FloatResults(session, split.calibrating).deviation(quantized)
    if min_snr is None and deviation.worst_db() < FLOOR_DB:
        raise _too_noisy(mixer, deviation, ranking)
    return mixed, deviation


def _too_noisy(mixer: Mixer, deviation: Deviation, ranking: FloatResults) -> AccuracyError:
    found = harms(mixer, mixer.uniform(mixer.scheme), ranking)
    worst = [(harm.nodes[0], harm.snr_db) for harm in found if len(harm.nodes) == 1][:NAMED_LAYERS]
    layers = ", ".join(f"{node} {_shortened(node.output.name)!r} at {snr:.1f} dB" for node, snr in worst)
    other = f", or --quantize {mixer.scheme.fallback}" if mixer.scheme.fallback else ""
    return AccuracyError(
        f"{mixer.scheme.name} leaves a signal-to-noise ratio of {deviation.worst_db():.1f} dB, under "
        f"{FLOOR_DB:g}, so the model is not saved. The worst layers, each quantised alone, are {layers}",
        f"give --min_snr 20 to find a mix, or --keep_float {','.join(str(node.index) for node, _ in worst)}"
        f"{other}; --min_snr=-inf accepts the model as it is",
    )


def _shortened(name: str) -> str:
    """Converters put the whole path of modules first."""
    return name if len(name) <= NAME_LENGTH else f"...{name[-NAME_LENGTH:]}"


def _require_float(graphs: Sequence[Graph]) -> None:
    remedy = "quantise the float32 model that it was made from"
    operands = [
        (node, each) for graph in graphs for node in graph.nodes for each in node.inputs + node.outputs
    ]
    for node, each in operands:
        if each.quantization:
            raise UnsupportedError(f"the model is already quantised: {node} has the operand {each}", remedy)
    if not any(each.dtype == F32 and each.size for _, each in operands):
        raise UnsupportedError("the model has no float32 operator to quantise", remedy)
