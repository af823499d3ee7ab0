"""How far a quantised model's outputs are from the float model's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun.errors import InputError
from neurun.records import TensorInfo
from neurun.session import Session

Sample = Sequence[np.ndarray]


class OutputError(NamedTuple):
    name: str
    signal_to_noise_db: float  # Where the float output is finite. Infinite if the two are equal there.
    largest_error: float


class Deviation(NamedTuple):
    """The arrays have a row for each sample and a column for each output."""

    names: list[str]
    judged: np.ndarray  # The outputs that a bound applies to.
    signals: np.ndarray  # Sums of squares, as are the noises.
    noises: np.ndarray
    largest: np.ndarray

    def errors(self) -> list[OutputError]:
        decibels = _decibels(self.signals.sum(0), self.noises.sum(0))
        return list(map(OutputError, self.names, decibels.tolist(), self.largest.max(0).tolist()))

    def worst_db(self, standard_errors: float = 0.0) -> float:
        """That of the worst output, less a margin for how much the samples differ among themselves."""
        signal, noise, count = self.signals.sum(0), self.noises.sum(0), len(self.signals)
        if standard_errors and count > 1:
            with np.errstate(all="ignore"):
                residuals = self.noises - self.signals * (noise / signal)
                noise = noise + standard_errors * np.nan_to_num(residuals.std(0, ddof=1)) * np.sqrt(count)
        return float(_decibels(signal, noise)[self.judged].min(initial=np.inf))


class FloatResults:
    """The float model's outputs for some samples, to hold other models against."""

    def __init__(self, session: Session, samples: Sequence[Sample]) -> None:
        session.reset()
        self.samples = samples
        self._outputs = session.outputs
        self._expected = [session.run(sample) for sample in samples]

    def deviation(self, session: Session, *more_inputs: np.ndarray) -> Deviation:
        session.reset()
        actual = (session.run([*sample, *more_inputs]) for sample in self.samples)
        return _deviation(self._outputs, zip(self._expected, actual, strict=True))


def quantization_error(
    original: Any, quantized: Any, samples: Iterable[Sample], **options: Any
) -> list[OutputError]:
    """Runs both models on float samples, and gives one entry for each output. `options` go to `Session`."""
    with Session(original, **options) as exact, Session(quantized, force_float=True, **options) as rough:
        return _deviation(exact.outputs, ((exact.run(each), rough.run(each)) for each in samples)).errors()


def _deviation(outputs: list[TensorInfo], results: Iterable[tuple[Sample, Sample]]) -> Deviation:
    rows = [list(map(_powers, expected, actual)) for expected, actual in results]
    if not rows:
        raise InputError("there are no samples to measure the error on")
    # The distance between two class numbers means nothing, so they count only where there is nothing else.
    floats = np.array([each.dtype.kind == "f" for each in outputs], bool)
    powers = np.moveaxis(np.array(rows).reshape(len(rows), -1, 3), -1, 0)
    return Deviation([each.name for each in outputs], floats | ~floats.any(), *powers)


def _powers(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float, float]:
    if expected.shape != actual.shape or expected.dtype.kind not in "biuf":
        return (1.0, 0.0, 0.0) if np.array_equal(expected, actual) else (1.0, np.inf, np.inf)
    finite = np.isfinite(expected)
    signal = expected[finite].astype(float)
    noise = np.nan_to_num(np.abs(actual[finite] - signal), nan=np.inf, posinf=np.inf)
    return np.square(signal).sum(), np.square(noise).sum(), noise.max(initial=0)


def _decibels(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(noise > 0, 10 * np.log10(signal / noise), np.inf)
