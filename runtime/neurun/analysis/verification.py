"""Holds each kernel of a placement against the reference backend.

Tensors inside a compiled segment cannot be watched. So kernels that share operators form a piece, and each
piece is compiled alone and fed the reference's values. The whole model is checked too, for faults that only
show between pieces.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun.analysis.findings import Fault, NonFinite, Verdict
from neurun.analysis.piece import Cutter, Piece, grouped, stands_alone
from neurun.analysis.rounding import Judgement, allowances, judge
from neurun.analysis.trace import Arrays, NodeRun, Tracer, count_non_finite, has_nan
from neurun.errors import CancelledError, ModelError, RunError
from neurun.executor.arrays import convert_input
from neurun.ir.graph import Graph, Model, Node
from neurun.ir.tensor import Tensor
from neurun.placement.backends import REFERENCE
from neurun.plan.backend import Progress
from neurun.session import Session

_TUNING_KEYS = ("NEURUN_ISA", "FP16_ENABLE", "NCNN_LAYOUT")
_NO_FILES = dict.fromkeys(("MINMAX_DUMP", "TRACING_MODE", "GRAPH_DOT_DUMP", "ENABLE_LOG"), "0")


class _Kernel(NamedTuple):
    name: str
    backend: str
    operators: tuple[int, ...]
    flops: int


class _Trial(NamedTuple):
    """A piece that was compiled, run and judged."""

    steps: Sequence[NodeRun]
    piece: Piece
    kernels: list[_Kernel]
    judgement: Judgement

    @property
    def wrong(self) -> bool:
        return bool(self.judgement.problem)


def verify(
    model: Any, inputs: Sequence[np.ndarray], on_piece: Progress | None = None, **options: Any
) -> Verdict:
    """`model` and `options` are as for `Session`. `on_piece` is told how many are done, and of how many."""
    with Session(model, **options) as session:
        graph, given = _specialized(session, inputs)
        trace = Tracer(record=True)
        expected = trace.run(graph, given)
        whole = _run_and_judge(session, graph, given, expected, deep=True)
        search = _Search(session, trace)
        fault = search.by_piece(on_piece)
        if not fault and whole.problem:
            fault = search.by_prefix() or Fault(
                "", ", ".join(search.backends), [], [], *_blame(graph, whole), None
            )
        non_finite = _first_non_finite(graph, given, expected, trace, search.cutter)
        return Verdict(fault, non_finite, search.checked, search.backends, search.rounding, session.notices)


def rounding_allowances(model: Any, inputs: Sequence[np.ndarray], **options: Any) -> Iterator[Arrays]:
    """How far a healthy backend may be from the reference, in each element of each output.

    Each estimate rests on one more trial than the one before. A model that rounds no float gives none.
    """
    with Session(model, backend=REFERENCE, inherit_placement=False, **options) as session:
        graph, given = _specialized(session, inputs)
        for estimate in allowances(graph, given, session.settings.tuning.reduced_precision, deep=True):
            yield estimate[: len(session.outputs)]


def _specialized(session: Session, inputs: Sequence[np.ndarray]) -> tuple[Graph, Arrays]:
    """The graph for these inputs, and its own inputs, which end with the state."""
    given = [convert_input(array, info) for array, info in zip(inputs, session.inputs, strict=True)]
    session.prepare([array.shape for array in given])
    return session.specialized(), given + [np.array(value) for value in session.save_state().values()]


def _run_and_judge(session: Session, graph: Graph, inputs: Arrays, expected: Arrays, deep: bool) -> Judgement:
    """The graph's last inputs and outputs are the session's state."""
    try:
        actual = session.run(inputs[: len(session.inputs)]) + list(session.save_state().values())
    except CancelledError:
        raise
    except RunError as error:
        return Judgement(None, f"it fails where the reference does not ({error.message})")
    return judge(graph, inputs, actual, expected, session.settings.tuning.reduced_precision, deep)


def _blame(graph: Graph, judgement: Judgement) -> tuple[str, str]:
    """The wrong tensor's name, and the problem as a clause."""
    if judgement.output is None:
        return "", judgement.problem
    name = graph.outputs[judgement.output].name
    return name, f"{name!r} {judgement.problem}"


def _kernels(session: Session) -> list[_Kernel]:
    return [
        _Kernel(kernel.name, segment.backend, kernel.operators, kernel.flops)
        for segment in session.segments
        if segment.backend != REFERENCE
        for kernel in segment.kernels
    ]


class _Search:
    def __init__(self, session: Session, trace: Tracer) -> None:
        self._threads = session.threads
        self._placed = {each.index: each.backend for each in session.placement}
        tuning = {key: value for key in _TUNING_KEYS if (value := session.settings.get(key))}
        self._steps = [
            step for step in trace.steps if step.node.index in self._placed and stands_alone(step.node)
        ]
        self._groups = grouped(self._steps, [kernel.operators for kernel in _kernels(session)])
        self.cutter = Cutter(trace, self._placed, tuning)
        self.backends = sorted({self._placed[step.node.index] for step in self._steps} - {REFERENCE})
        self.checked = 0
        self.rounding = 0.0

    def by_piece(self, on_piece: Progress | None) -> Fault | None:
        groups = [group for group in self._groups if self._placed[group[0].node.index] != REFERENCE]
        for done, group in enumerate(groups, 1):
            trial = self._try(group)
            self.checked += len(trial.kernels)
            if trial.wrong:
                return self._narrowed(trial)
            self.rounding = max(self.rounding, trial.judgement.rounding)
            if on_piece:
                on_piece(done, len(groups))
        return None

    def by_prefix(self) -> Fault | None:
        """Finds the piece that makes the model's beginning wrong, though each is right alone."""

        def prefix(last: int) -> _Trial:
            nodes = {step.node for group in self._groups[: last + 1] for step in group}
            return self._try([step for step in self._steps if step.node in nodes], deep=True)

        last = bisect_left(range(len(self._groups)), True, key=lambda last: prefix(last).wrong)
        if last == len(self._groups):
            return None
        trial, added = prefix(last), {step.node for step in self._groups[last]}
        positions = [position for position, step in enumerate(trial.steps) if step.node in added]
        return self._fault(trial, positions, [], ", but only after the kernels before it" if last else "")

    def _try(self, steps: Sequence[NodeRun], deep: bool = False) -> _Trial:
        piece = self.cutter.cut(steps)
        options: dict[str, Any] = {"threads": self._threads, "settings": _NO_FILES | piece.settings}
        with Session(Model([piece.graph]), inherit_placement=False, **options) as session:
            try:
                kernels = _kernels(session)
            except ModelError as error:
                return _Trial(
                    steps, piece, [], Judgement(None, f"it does not compile alone ({error.message})")
                )
            judgement = _run_and_judge(session, piece.graph, piece.inputs, piece.expected, deep)
            return _Trial(steps, piece, kernels, judgement)

    def _narrowed(self, trial: _Trial) -> Fault:
        """Shrinks a wrong piece to its first kernel that is wrong without the others, if there is one."""
        for operators in dict.fromkeys(kernel.operators for kernel in trial.kernels):
            if 0 < len(operators) < len(trial.steps):
                smaller = self._try([trial.steps[position] for position in sorted(operators)])
                if smaller.wrong:
                    trial = smaller
                    break
        positions = range(len(trial.steps))
        alone = [at for at in positions if len(positions) == 1 or self._try([trial.steps[at]]).wrong]
        return self._fault(trial, positions, alone)

    def _fault(self, trial: _Trial, suspects: Sequence[int], alone: Sequence[int], remark: str = "") -> Fault:
        """`suspects` and `alone` are positions in the piece."""
        nodes = [step.node for step in trial.steps]
        wanted = set(alone[:1] or suspects)
        involved = [each for each in trial.kernels if wanted.intersection(each.operators)]
        kernel = max(involved, key=lambda each: each.flops).name if involved else ""
        operators = list(dict.fromkeys((nodes[at].index, nodes[at].op.name) for at in suspects))
        tensor, problem = _blame(trial.piece.graph, trial.judgement)
        indices = list(dict.fromkeys(nodes[at].index for at in alone))
        return Fault(
            kernel, self._placed[operators[0][0]], operators, indices, tensor, problem + remark, trial.piece
        )


def _first_non_finite(
    graph: Graph, inputs: Arrays, outputs: Arrays, trace: Tracer, cutter: Cutter
) -> NonFinite | None:
    """Masks and the padding of max pools are infinite on purpose, and count only if an output is too."""
    spoiled = not trace.first_accident and any(map(count_non_finite, outputs))
    for tensor, array in zip(graph.inputs, inputs, strict=True):
        if has_nan(array) or (spoiled and count_non_finite(array)):
            return _non_finite(None, tensor, array, None)
    if not (step := trace.first_non_finite if spoiled else trace.first_accident):
        return None
    tensor, array = next(
        each for each in zip(step.node.outputs, step.outputs, strict=True) if count_non_finite(each[1])
    )
    return _non_finite(step.node, tensor, array, cutter.cut([step]) if stands_alone(step.node) else None)


def _non_finite(node: Node | None, tensor: Tensor, array: np.ndarray, piece: Piece | None) -> NonFinite:
    operator, op = (node.index, node.op.name) if node else (None, "")
    kind = "NaN" if has_nan(array) else "infinity"
    return NonFinite(operator, op, tensor.name, kind, count_non_finite(array), piece)
