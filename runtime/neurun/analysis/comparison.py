"""Runs two models on the same samples, and measures the error of each layer of the second."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from neurun.analysis.isolation import isolate, keeps_scale
from neurun.analysis.pairing import LayerPair, Layers, pair_layers
from neurun.analysis.tally import ErrorTally, RangeTally
from neurun.analysis.trace import Arrays
from neurun.compiler.graph.blas import numpy_settings
from neurun.errors import InputError, ModelError
from neurun.executor.arrays import convert_input
from neurun.ir.graph import GLUE, Model
from neurun.ir.tensor import Tensor
from neurun.loader import Source
from neurun.ops.base.arrays import real_values
from neurun.ops.base.common import is_quantized, quantization_of
from neurun.records import TensorInfo
from neurun.session import Session

_OWN_OPTIONS = ("backend", "threads", "settings", "progress")  # Those that suit B's isolated layers.


class LayerError(NamedTuple):
    """Ratios are in decibels: infinite where there is no error, and minus infinity for a NaN."""

    index: int  # type: ignore[assignment]  # In A, as in `Session.placement`.
    op: str
    name: str
    index_b: int
    snr_db: float  # With the error of all the layers before it.
    own_snr_db: float | None  # Fed A's values. None if it needs state, control flow or a dynamic shape.
    clipped: float | None  # The share of A's values that B's output cannot hold. None unless quantised.
    range_used: float | None  # The share of that output's range that A's values span.


class OutputSnr(NamedTuple):
    name: str
    snr_db: float


class ModelComparison(NamedTuple):
    layers: list[LayerError]  # In the order in which B runs them.
    outputs: list[OutputSnr]
    samples: int
    only_in_a: list[tuple[int, str]]  # The index and the kind of each operator that has no partner.
    only_in_b: list[tuple[int, str]]

    def worst_first(self) -> list[LayerError]:
        return sorted(self.layers, key=lambda each: math.inf if each.own_snr_db is None else each.own_snr_db)


def compare(a: Any, b: Any, samples: Iterable[Sequence[np.ndarray]], **options: Any) -> ModelComparison:
    """`a`, `b` and `options` are as for `Session`. A sample has A's inputs; floats are taken as real values.

    The samples are read once, and none is kept. Each starts from the initial state.
    """
    with ExitStack() as stack:
        source = Source(a)
        with Session(source, **options) as plain:
            declared = plain.inputs
        sessions = [stack.enter_context(Session(each, force_float=True, **options)) for each in (source, b)]
        comparer = _Comparer(*sessions, {key: options[key] for key in _OWN_OPTIONS if key in options})
        stack.callback(comparer.close)
        for sample in samples:
            if len(sample) != len(declared):
                raise InputError(f"a sample has {len(sample)} inputs, but the models take {len(declared)}")
            comparer.add([_real_input(array, info) for array, info in zip(sample, declared, strict=True)])
        return comparer.result()


def _real_input(array: np.ndarray, info: TensorInfo) -> np.ndarray:
    tensor = Tensor(info.shape, info.dtype, quantization=info.quantization)
    if not is_quantized(tensor):
        return convert_input(array, info)
    array = np.asarray(array)
    return array if array.dtype.kind == "f" else real_values(tensor, convert_input(array, info))


def _order(ours: Sequence[TensorInfo], theirs: Sequence[TensorInfo], kind: str) -> list[int]:
    """For each of B's inputs or outputs, the position of A's: by name if both have the same names."""
    if len(ours) != len(theirs):
        raise ModelError(
            f"the models differ in their number of {kind}: {len(ours)} and {len(theirs)}",
            "compare two forms of one model",
        )
    positions = {info.name: position for position, info in enumerate(ours)}
    if len(positions) == len(ours) and positions.keys() == {info.name for info in theirs}:
        return [positions[info.name] for info in theirs]
    return list(range(len(ours)))


class _Side:
    """One model, for one set of input shapes."""

    def __init__(self, session: Session, inputs: Arrays) -> None:
        session.prepare([array.shape for array in inputs])
        self.layers = Layers(session.specialized())
        self._session = session
        self._places = {
            (node.index, position): tensor
            for node in self.layers.all_nodes
            for position, tensor in enumerate(node.outputs)
        }
        glue = {node.output: node.inputs[0] for node in self.layers.all_nodes if node.index == GLUE}
        self._outputs = [glue.get(each, each) for each in self.layers.graph.outputs[: len(session.outputs)]]

    def run(self, inputs: Arrays) -> tuple[dict[Tensor, np.ndarray], Arrays]:
        """The stored value of each tensor that can be watched, and the real outputs."""
        values = dict(zip(self.layers.graph.inputs, inputs, strict=False))
        for each in self._session.intermediates(inputs):
            if tensor := self._places.get((each.operator, each.position)):
                values[tensor] = each.value
        if all(tensor in values for tensor in self._outputs):
            return values, [_real(tensor, values[tensor]) for tensor in self._outputs]
        outputs = self._session.run(inputs)
        self._session.reset()
        return values, outputs


def _real(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    return real_values(tensor, array) if is_quantized(tensor) or array.dtype.kind == "f" else array


class _LayerTally:
    def __init__(self, pair: LayerPair) -> None:
        self._labels = pair.a.index, pair.a.op.name, pair.a.output.name, pair.b.index
        self.so_far, self.own, self.range = ErrorTally(), ErrorTally(), RangeTally.of(pair.b.output)

    def result(self) -> LayerError:
        own = self.own.decibels if self.own.measured else None
        fit = (self.range.clipped, self.range.used) if self.range else (None, None)
        return LayerError(*self._labels, self.so_far.decibels, own, *fit)


class _Twins:
    """Both models and B's isolated layers, for one set of input shapes."""

    def __init__(
        self, a: Session, b: Session, inputs: Arrays, order: list[int], options: dict[str, Any]
    ) -> None:
        self.shapes = [array.shape for array in inputs]
        self.a, self.b = _Side(a, inputs), _Side(b, [inputs[at] for at in order])
        given = zip(
            (self.a.layers.graph.inputs[at] for at in order), self.b.layers.graph.inputs, strict=False
        )
        self._inputs = list(given)
        self.pairs = [
            pair for pair in pair_layers(self.a.layers, self.b.layers, self._inputs) if pair.a.outputs
        ]
        self._options = options
        self._own: Session | None = None

    def own_outputs(self, values: dict[Tensor, np.ndarray]) -> dict[Tensor, np.ndarray]:
        """What B's layers give for A's real values."""
        if self._own is None:
            partners = {theirs: ours for ours, theirs in self._inputs}
            for a, b in self.pairs:
                partners.update(each for each in zip(b.outputs, a.outputs, strict=True) if each[1] in values)
            self._isolated = isolate(self.b.layers, partners, partners)
            self._own = Session(Model([self._isolated.graph]), force_float=True, **self._options)
        _, fed, results = self._isolated
        return dict(zip(results, self._own.run([values[tensor] for tensor in fed]), strict=True))

    def close(self) -> None:
        if self._own:
            self._own.close()


class _Comparer:
    def __init__(self, a: Session, b: Session, options: dict[str, Any]) -> None:
        self._a, self._b, self._options = a, b, options
        self._input_order = _order(a.inputs, b.inputs, "inputs")
        self._output_order = _order(a.outputs, b.outputs, "outputs")
        self._twins: _Twins | None = None
        self._layers: dict[tuple[int, int], _LayerTally] = {}
        self._outputs = [ErrorTally() for _ in a.outputs]
        self._samples = 0

    def add(self, inputs: Arrays) -> None:
        if self._twins is None or self._twins.shapes != [array.shape for array in inputs]:
            self.close()
            self._twins = _Twins(self._a, self._b, inputs, self._input_order, self._options)
        twins = self._twins
        stored, expected = twins.a.run(inputs)
        ours = {tensor: _real(tensor, stored.pop(tensor)) for tensor in list(stored)}
        theirs, actual = twins.b.run([inputs[at] for at in self._input_order])
        with numpy_settings():
            for at, array in zip(self._output_order, actual, strict=True):
                self._outputs[at].add(expected[at], array)
            watched = [pair for pair in twins.pairs if pair.a.output in ours and pair.b.output in theirs]
            for pair in watched:
                tally = self._tally(pair)
                for a, b in zip(pair.a.outputs, pair.b.outputs, strict=True):
                    tally.so_far.add(ours[a], _real(b, theirs.pop(b)))
                if tally.range:
                    tally.range.add(ours[pair.a.output])
        own = twins.own_outputs(ours)
        with numpy_settings():
            for pair in (pair for pair in watched if pair.b.output in own):
                rounded = keeps_scale(twins.b.layers, pair.b)
                for a, b in zip(pair.a.outputs, pair.b.outputs, strict=True):
                    self._tally(pair).own.add(_rounded(ours[a], b) if rounded else ours[a], own[b])
        self._samples += 1

    def _tally(self, pair: LayerPair) -> _LayerTally:
        if (key := (pair.a.index, pair.b.index)) not in self._layers:
            self._layers[key] = _LayerTally(pair)
        return self._layers[key]

    def result(self) -> ModelComparison:
        if self._twins is None:
            raise InputError("there are no samples to compare the models on")
        twins = self._twins
        outputs = [
            OutputSnr(info.name, tally.decibels)
            for info, tally in zip(self._a.outputs, self._outputs, strict=True)
        ]
        alone = []
        for side, layers in enumerate((twins.a.layers, twins.b.layers)):
            paired = {pair[side] for pair in twins.pairs}
            unpaired = (node for node in layers.nodes if node not in paired and node.index != GLUE)
            alone.append(list(dict.fromkeys((node.index, node.op.name) for node in unpaired)))
        return ModelComparison(
            [each.result() for each in self._layers.values()], outputs, self._samples, *alone
        )

    def close(self) -> None:
        if self._twins:
            self._twins.close()


def _rounded(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """The nearest real values that a quantised tensor can hold."""
    return real_values(tensor, quantization_of(tensor).quantize(values, tensor.dtype))
