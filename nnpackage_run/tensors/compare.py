"""The one comparer, behind `--expect`, `nnpkg diff` and `nnpkg test`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnpackage_run.tensors.element_errors import ROUNDING_SHARE, ElementErrors, finite_peak
from nnpackage_run.tensors.files import TensorFile, key_order
from nnpackage_run.terminal import counted

if TYPE_CHECKING:
    from neurun import TensorInfo

DEFAULT_ABSOLUTE = 1e-3
DEFAULT_SHARE = 1e-2  # Of the expected tensor's largest magnitude, so that zeros never pass for 1e-4.
SHOWN_DIFFERENCES = 10
XNNPACK_NOTE = "XNNPACK, LiteRT's default, rounds differently from its reference kernels; see --steps"


class Tolerance(NamedTuple):
    atol: float | None = None
    rtol: float | None = None
    steps: int = 0
    top_k: int | None = None


@dataclass
class Difference:
    """How one output stands to its expected value. With a `problem`, they could not be compared."""

    key: str
    name: str
    matches: bool = False
    problem: str = ""
    elements: int = 0
    count: int = 0  # Elements that are out of tolerance.
    first: list[int] | None = None  # The place of the first of them.
    largest_error: float = 0.0
    largest_at: list[int] | None = None
    values_at_largest: str = ""
    cosine: float | None = None
    rounding: bool = False
    notes: list[str] = field(default_factory=list)
    histogram: dict[str, int] = field(default_factory=dict)  # Elements by the size of their error.
    sample: str = ""  # Its name, if there are several.

    def lines(self) -> list[str]:
        title = f"output {self.key}{f' {self.name!r}' if self.name else ''}"
        if self.sample:
            title = f"sample {self.sample}, {title}"
        verdict = f"{title}: {'matches' if self.matches else 'DIFFERS'}"
        if self.problem:
            details = [f"not comparable: {self.problem}"]
        elif self.largest_at is None:
            return [f"{verdict}, identical", *(f"  {note}" for note in self.notes)]
        else:
            place = f", the first at {self.first}" if self.count else ""
            cosine = "undefined" if self.cosine is None else f"{self.cosine:.9f}"
            details = [
                f"{self.count:,} of {counted(self.elements, 'element')} out of tolerance{place}",
                f"largest error {self.largest_error:.6g} at {self.largest_at}: {self.values_at_largest}",
                f"cosine similarity {cosine}; {'looks' if self.rounding else 'does not look'} like rounding",
            ]
        return [verdict, *(f"  {line}" for line in details + self.notes)]


class OutputComparison(NamedTuple):
    outputs: list[Difference]  # Of every sample.
    notes: Sequence[str] = ()

    @property
    def matches(self) -> bool:
        return bool(self.outputs) and all(output.matches for output in self.outputs)

    def lines(self) -> list[str]:
        if not self.outputs:
            return ["not comparable: there are no tensors on either side"]
        return [*(line for output in self.shown() for line in output.lines()), *self.summary()]

    def shown(self) -> list[Difference]:
        """Of several samples, the first outputs that differ, or else the one with the largest error."""
        if not any(output.sample for output in self.outputs):
            return self.outputs
        differing = [output for output in self.outputs if not output.matches]
        return differing[:SHOWN_DIFFERENCES] or [max(self.outputs, key=lambda each: each.largest_error)]

    def summary(self) -> list[str]:
        samples = {output.sample for output in self.outputs if output.sample}
        differing = {output.sample for output in self.outputs if not output.matches}
        tally = f"{len(differing):,} of {len(samples):,} samples DIFFER"
        counts = [tally if differing else f"all {len(samples):,} samples match"] if samples else []
        return [*counts, *self.notes]

    def as_json(self) -> dict[str, Any]:
        outputs = [asdict(output) for output in self.outputs]
        for output in outputs:
            if not math.isfinite(output["largest_error"]):  # JSON has no infinity.
                output["largest_error"] = None
        return {"matches": self.matches, "outputs": outputs, "notes": list(self.notes)}


def join_samples(comparisons: Sequence[OutputComparison], names: Sequence[str]) -> OutputComparison:
    if len(comparisons) == 1:
        return comparisons[0]
    pairs = zip(comparisons, names, strict=True)
    return OutputComparison([replace(output, sample=name) for each, name in pairs for output in each.outputs])


def compare_outputs(
    outputs: Sequence[np.ndarray], infos: Sequence[TensorInfo], expected: TensorFile, tolerance: Tolerance
) -> OutputComparison:
    keys = [str(position) for position in range(len(outputs))]
    names = {key: info.name for key, info in zip(keys, infos, strict=True)}
    quantised = {key for key, info in zip(keys, infos, strict=True) if info.quantization is not None}
    actual = TensorFile("the model", dict(zip(keys, outputs, strict=True)), names)
    return compare_files(actual, expected, tolerance, quantised)


def compare_files(
    actual: TensorFile, expected: TensorFile, tolerance: Tolerance, quantised: set[str] | None = None
) -> OutputComparison:
    """A file holds no scales, so unless `quantised` gives the keys, narrow integers count as quantised."""
    names = expected.names | actual.names
    if names:
        ordered = [names[key] for key in sorted(names, key=key_order)]
        actual, expected = actual.by_position(ordered), expected.by_position(ordered)
    differences, empty = [], empty_goldens(expected)
    for key in sorted(actual.arrays.keys() | expected.arrays.keys(), key=key_order):
        difference = Difference(key, names.get(key, ""))
        differences.append(difference)
        ours, theirs = actual.arrays.get(key), expected.arrays.get(key)
        if ours is None or theirs is None:
            difference.problem = f"{(actual if ours is None else expected).path} has no such tensor"
            continue
        if (name := actual.names.get(key)) and expected.names.get(key, name) != name:
            difference.problem = (
                f"{expected.path} names it {expected.names[key]!r}; "
                "are the files from one model? Those of --dump hold no names, and pair by position"
            )
            continue
        narrow = ours.dtype.kind in "iu" and ours.dtype.itemsize <= 2 and theirs.dtype.kind != "b"
        is_quantised = narrow if quantised is None else key in quantised and ours.dtype.kind in "iu"
        _compare(difference, ours, theirs, tolerance, is_quantised, expected.allowances.get(key))
        if not difference.matches and (twin := _twin(key, ours, expected)):
            difference.notes.append(f"it equals expected output {twin}: are the outputs in another order?")
    for difference in differences:
        if not difference.problem and difference.key in empty:
            difference.matches, difference.problem = False, empty[difference.key]
    return OutputComparison(differences)


def empty_goldens(expected: TensorFile) -> dict[str, str]:
    """The keys of the tensors against which a match would prove nothing, each with the reason."""
    reasons = {key: _blank(array, expected.allowances.get(key)) for key, array in expected.arrays.items()}
    if not all(reasons.values()):  # Beside others, a blank output is one of the model's right answers.
        reasons = {}
    for key, array in expected.arrays.items():
        if array.dtype.kind in "fc" and array.size and not np.isfinite(array).any():
            reasons[key] = f"every expected value is {'NaN' if np.isnan(array).all() else 'NaN or infinite'}"
    return {key: f"{reason}, so it tests nothing" for key, reason in reasons.items()}


def _blank(array: np.ndarray, allowance: np.ndarray | None) -> str:
    if not array.size:
        return "the expected tensor has no elements"
    if allowance is not None and allowance.all() and (allowance >= np.abs(array.astype(complex))).all():
        return "rounding can move every expected value by its whole size"
    return ""


def _twin(key: str, array: np.ndarray, expected: TensorFile) -> str | None:
    if array.dtype.kind not in "biuf" or len(expected.arrays) > 64:  # The search is quadratic.
        return None
    for other, candidate in expected.arrays.items():
        alike = other != key and (candidate.shape, candidate.dtype) == (array.shape, array.dtype)
        if alike and np.allclose(array, candidate, rtol=ROUNDING_SHARE):
            return other
    return None


@np.errstate(all="ignore")
def _compare(
    result: Difference,
    actual: np.ndarray,
    expected: np.ndarray,
    tolerance: Tolerance,
    quantised: bool,
    stored: np.ndarray | None,
) -> None:
    # Upstream's files store booleans as bytes.
    actual, expected = (x.view(np.uint8) if x.dtype.kind == "b" else x for x in (actual, expected))
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or actual.dtype.kind not in "iufcO":
        result.problem = (
            f"{actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
        )
        return
    shape, floating = actual.shape, actual.dtype.kind in "fc"
    ours, theirs = actual.reshape(-1), expected.reshape(-1)
    default = default_allowance(theirs) + tolerance.steps * quantised
    flat = None if stored is None else stored.reshape(-1)

    def measured(block: slice) -> np.ndarray | float:
        return 0.0 if flat is None else flat[block]

    def allowed(block: slice) -> np.ndarray | float:
        if floating and (tolerance.atol, tolerance.rtol) != (None, None):
            return (tolerance.atol or 0) + (tolerance.rtol or 0) * np.abs(theirs[block]).astype(np.float64)
        return np.maximum(default, measured(block))

    errors = ElementErrors(ours, theirs, allowed, measured)
    result.elements, result.count = ours.size, int(np.count_nonzero(errors.outside))
    result.matches = result.count == 0
    result.histogram = errors.histogram()
    if errors.shared_nans:
        result.notes.append(f"both sides have NaN in {counted(errors.shared_nans, 'place')}")
    scores = (actual.dtype.kind == "f" or quantised) and shape and ours.size
    if tolerance.top_k and scores and tolerance.top_k < shape[-1]:
        _judge_rankings(result, actual, expected, errors.outside.reshape(-1, shape[-1]), tolerance.top_k)
    if not errors.largest:
        return

    worst = errors.largest_at
    result.largest_error, result.largest_at = errors.largest, _place(worst, shape)
    result.values_at_largest = f"{ours[worst]!s}, expected {theirs[worst]!s}"
    result.first = _place(int(errors.outside.argmax()), shape) if result.count else None
    result.cosine, result.rounding = errors.cosine(), errors.look_like_rounding(quantised)
    if quantised and not result.matches and not result.problem:
        result.notes.append(XNNPACK_NOTE)


def default_allowance(expected: np.ndarray) -> float:
    if expected.dtype.kind not in "fc":
        return 0.0
    peak = finite_peak(expected)
    return min(DEFAULT_ABSOLUTE, DEFAULT_SHARE * peak) if peak else DEFAULT_ABSOLUTE


def _judge_rankings(
    result: Difference, actual: np.ndarray, expected: np.ndarray, outside: np.ndarray, k: int
) -> None:
    """A row's k best classes must be the expected ones. Classes tied for place k may trade."""
    ours, theirs = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (actual, expected))
    # NaN has no rank. Where only one side has it, or an infinity, the row is wrong whatever leads.
    invalid = (outside & ~(np.isfinite(ours) & np.isfinite(theirs))).any(axis=1)
    ours, theirs = (np.where(np.isnan(x), -np.inf, x) for x in (ours, theirs))
    level, expected_level = ((x == x[:, :1]).all(axis=1) for x in (ours, theirs))
    if expected_level.all():
        result.matches = False
        result.problem = "the expected scores are constant in every row, so --top-k tests nothing"
        return
    chosen = np.argsort(-ours, axis=1, kind="stable")[:, :k]
    chosen_scores = np.sort(np.take_along_axis(theirs, chosen, axis=1), axis=1)
    misranked = level | (chosen_scores != np.sort(theirs, axis=1)[:, -k:]).any(axis=1)
    # Any ranking fits a level row, so its values are judged instead.
    wrong = invalid | np.where(expected_level, outside.any(axis=1), misranked)
    result.matches = not wrong.any()
    result.notes.append(
        f"the top {k} classes differ in {np.count_nonzero(wrong):,} of {counted(len(wrong), 'row')}"
    )


def _place(flat: int, shape: tuple[int, ...]) -> list[int]:
    return [int(index) for index in np.unravel_index(flat, shape)]
