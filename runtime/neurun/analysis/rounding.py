"""Tells rounding from faults, for each element on its own.

The graph runs again with an error in every float operation, in proportion to that operation's own terms.
An element may be off by a few times the furthest that this moves it. So one that cancels, or sits at the
edge of a FLOOR, a comparison or a quantisation step, gets room, and its neighbours get none.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from neurun.analysis.noise import Noise, NoisyRun, rounding_primitives
from neurun.analysis.trace import Arrays, Tracer
from neurun.compiler.graph.blas import BLAS_BUFFER_BYTES
from neurun.errors import RunError
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import Tensor
from neurun.ops.base.common import is_quantized
from neurun.system import require_room

TRIALS = 6  # Each runs twice, with opposite errors, so that a value at an edge crosses it in one.
MARGIN = 4
UNDERFLOW = 1e-36  # A device may flush subnormal terms to zero.
CANCELLED = 2e-2  # Of a tensor's largest value. Rounding past it tells of the model, not of the backend.
OUTLIER = 1e4  # Times a tensor's small elements.

# With the margin, a piece's sums get at least the 5e-5 that backends promise. A whole model gets the errors
# that they really make, since the worst case in every layer would excuse anything.
PIECE, MODEL = Noise(sums=2.5e-5, operations=5e-6), Noise(sums=4e-6, operations=1e-6)
REDUCED_PIECE, REDUCED_MODEL = PIECE._replace(products=5e-3), MODEL._replace(products=1e-3)


class Judgement(NamedTuple):
    output: int | None  # The position of the first wrong one.
    problem: str
    rounding: float = 0.0  # The largest float error, as a share of its output's largest magnitude.


def judge(
    graph: Graph, inputs: Arrays, actual: Arrays, expected: Arrays, reduced: bool, deep: bool
) -> Judgement:
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != wanted.shape:
            return Judgement(position, f"has shape {list(got.shape)}, not {list(wanted.shape)}")
    errors = list(map(_distance, actual, expected))
    wrong = [each > UNDERFLOW for each in errors]
    trials = allowances(graph, inputs, reduced, deep)
    while any(each.any() for each in wrong) and (allowed := next(trials, None)):
        wrong = [each & (error > room) for each, error, room in zip(wrong, errors, allowed, strict=True)]
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if count := np.count_nonzero(wrong[position]):
            worst = np.unravel_index(np.where(wrong[position], errors[position], -1).argmax(), wanted.shape)
            problem = (
                f"is wrong in {count:,} of {wanted.size:,} elements; "
                f"at {list(map(int, worst))} it holds {got[worst]!s}, not {wanted[worst]!s}"
            )
            return Judgement(position, problem)
    shares = map(_share_of_peak, errors, expected)
    return Judgement(None, "", max((each for each in shares if each < CANCELLED), default=0.0))


def allowances(graph: Graph, inputs: Arrays, reduced: bool, deep: bool) -> Iterator[Arrays]:
    """How far rounding can move each element of each output: a better estimate after each trial."""
    noise = (REDUCED_MODEL if deep else REDUCED_PIECE) if reduced else MODEL if deep else PIECE
    trials = _Trials(graph, inputs, noise)
    # Lowerings are held against themselves, so that a mistake in one is not taken for rounding.
    clean = trials.run(0, 0)
    if clean is None or not trials.rounds:
        return
    spreads = [np.zeros(each.shape) for each in clean]
    for seed in range(TRIALS):
        for outputs in trials.both_ways(seed):
            for position, moved in enumerate(outputs or ()):
                if moved.shape == clean[position].shape:
                    np.maximum(spreads[position], _distance(moved, clean[position]), out=spreads[position])
        yield [_allowance(*each, deep) for each in zip(graph.outputs, clean, spreads, strict=True)]


class _Trials:
    def __init__(self, graph: Graph, inputs: Arrays, noise: Noise) -> None:
        self._graph, self._inputs, self._noise = graph, inputs, noise
        self._primitives = cache(rounding_primitives)
        self._own_nodes = set(graph.nodes)  # Those inside control flow are made anew for each call.
        self._clean_operands: dict[Node, Arrays] = {}
        self.rounds = False

    def both_ways(self, seed: int) -> list[Arrays | None]:
        """On two cores, as NumPy releases the interpreter."""
        require_room(BLAS_BUFFER_BYTES)
        with ThreadPoolExecutor(1) as other_core:
            opposite = other_core.submit(self.run, seed, -1)
            return [self.run(seed, 1), opposite.result()]

    def run(self, seed: int, sign: int) -> Arrays | None:
        """None if an error moved an index out of range."""
        noisy = NoisyRun(self._noise, seed, sign)

        def run_one(node: Node, arrays: Arrays) -> Arrays:
            own = node in self._own_nodes
            if own and any(map(_is_discrete, node.outputs)):
                arrays = list(map(_exaggerated, arrays, self._clean_operands.setdefault(node, arrays)))
            primitives = self._primitives(node) if own else rounding_primitives(node)
            self.rounds |= bool(primitives)
            return noisy.run(node, primitives, arrays)

        try:
            return Tracer(run_one).run(self._graph, self._inputs)
        except RunError:
            return None


def _is_discrete(tensor: Tensor) -> bool:
    """Whether its elements are indices, counts or truths, for which near is not nearly right."""
    return tensor.dtype.kind not in "fc" and not is_quantized(tensor)


def _exaggerated(moved: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """A discrete result takes its margin on its operands."""
    if moved is clean or moved.dtype.kind != "f" or moved.shape != clean.shape:
        return moved
    return np.where(np.isfinite(moved - clean), clean + MARGIN * (moved - clean), moved)


def _allowance(tensor: Tensor, values: np.ndarray, spread: np.ndarray, deep: bool) -> np.ndarray:
    if _is_discrete(tensor):
        return spread
    if deep:  # An edge that is crossed early can move any element, also one that the trials left alone.
        spread = np.maximum(spread, _typical(values, spread))
    return np.asarray(MARGIN * spread + (0 if is_quantized(tensor) else UNDERFLOW))


def _typical(values: np.ndarray, spread: np.ndarray) -> float:
    """The median spread of the elements that moved, leaving out huge ones."""
    sizes = np.abs(values.astype(np.result_type(values, float)))
    nonzero = sizes[sizes > 0]
    limit = OUTLIER * np.quantile(nonzero, 0.01, method="lower") if nonzero.size else 0
    moved = spread[(sizes <= limit) & (spread > 0) & np.isfinite(spread)]
    return float(np.median(moved)) if moved.size else 0.0


def _share_of_peak(errors: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind not in "fc":
        return 0.0
    peak = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    return float(errors.max(initial=0, where=np.isfinite(errors))) / peak if peak else 0.0


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Zero for two NaNs or equal infinities; infinite if only one side is finite."""
    if first.dtype.kind == "O":
        return np.asarray(first != second).astype(float)
    with np.errstate(all="ignore"):
        gaps = np.asarray(np.abs(np.subtract(first, second, dtype=np.result_type(first, float))))
    if first.dtype.kind not in "fc":
        return np.maximum(gaps, first != second)  # Large int64 values can differ and be equal as floats.
    undefined = np.isnan(gaps)
    first, second = first[undefined], second[undefined]
    gaps[undefined] = np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, np.inf)
    return gaps
