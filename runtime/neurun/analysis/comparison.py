"""Runs two models on the same samples, and measures the error of each layer of the second."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from neurun.analysis.isolation import IsolatedLayers, keeps_scale
from neurun.analysis.layer_errors import FLOAT_BOUND_DB, QUANTIZED_BOUND_DB, ModelComparison
from neurun.analysis.pairing import LayerPair, Layers, pair_layers
from neurun.analysis.tally import ModelTally
from neurun.analysis.trace import Arrays
from neurun.analysis.watched import Values, Watched, dequantized
from neurun.compiler.graph.blas import numpy_settings
from neurun.errors import InputError, ModelError
from neurun.executor.arrays import convert_input
from neurun.ir.graph import GLUE, Node
from neurun.ir.tensor import Tensor
from neurun.loader import Source
from neurun.ops.base.common import is_quantized, quantization_of
from neurun.records import TensorInfo
from neurun.session import Session


def compare(a: Any, b: Any, samples: Iterable[Sequence[np.ndarray]], **options: Any) -> ModelComparison:
    """`a`, `b` and `options` are as for `Session`. A sample has A's inputs; floats are taken as real values.

    The samples are read once, and none is kept. Each starts from the initial state.
    """
    source = Source(a)
    with Session(source, **options) as plain:
        declared = plain.inputs
    with (
        Session(source, force_float=True, **options) as first,
        Session(b, force_float=True, **options) as second,
        closing(_Comparer(first, second, options)) as comparer,
    ):
        for sample in samples:
            if len(sample) != len(declared):
                raise InputError(f"a sample has {len(sample)} inputs, but the models take {len(declared)}")
            comparer.add(list(map(_real_input, sample, declared)))
        return comparer.result()


def _real_input(array: np.ndarray, info: TensorInfo) -> np.ndarray:
    tensor = Tensor(info.shape, info.dtype, quantization=info.quantization)
    if is_quantized(tensor) and np.asarray(array).dtype.kind == "f":
        return np.asarray(array, np.float32)
    return dequantized(tensor, convert_input(array, info))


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


class _Twins:
    """Both models, paired, for one set of input shapes."""

    def __init__(self, a: Watched, b: Watched, order: list[int], options: dict[str, Any]) -> None:
        self.a, self.b = a, b
        self._inputs = list(
            zip((a.layers.graph.inputs[at] for at in order), b.layers.graph.inputs, strict=False)
        )
        self.pairs = pair_layers(a.layers, b.layers, self._inputs)
        self._options = options
        self._isolated: IsolatedLayers | None = None

    def own_values(self, values: Values) -> Values:
        """What B's layers give for A's real values."""
        if self._isolated is None:
            self._isolated = self._isolate(values)
        return self._isolated.run(values)

    def _isolate(self, watched: Values) -> IsolatedLayers:
        outputs = (each for a, b in self.pairs for each in zip(a.outputs, b.outputs, strict=True))
        partners = {b: a for a, b in (*self._inputs, *outputs) if a in watched}
        # A float layer is not to blame for the rounding of the quantised layer before it.
        restored = {
            node.output: partners[node.inputs[0]]
            for node in self.b.layers.all_nodes
            if node.op.name == "DEQUANTIZE" and node.inputs[0] in partners
        }
        return IsolatedLayers(self.b.layers, partners | restored, partners, self._options, force_float=True)

    def close(self) -> None:
        if self._isolated:
            self._isolated.close()


class _Comparer:
    def __init__(self, a: Session, b: Session, options: dict[str, Any]) -> None:
        self._a, self._b, self._options = a, b, options
        self._input_order = _order(a.inputs, b.inputs, "inputs")
        self._output_order = _order(a.outputs, b.outputs, "outputs")
        self._twins: _Twins | None = None
        self._tally = ModelTally(a.outputs)

    def add(self, inputs: Arrays) -> None:
        reordered = [inputs[at] for at in self._input_order]
        if self._twins is None or self._twins.a.shapes != [array.shape for array in inputs]:
            self.close()
            a = Watched(self._a, [array.shape for array in inputs])
            b = Watched(self._b, [array.shape for array in reordered])
            self._twins = _Twins(a, b, self._input_order, self._options)
        twins = self._twins
        ours, expected = twins.a.run(inputs)
        for tensor, array in ours.items():
            ours[tensor] = dequantized(tensor, array)
        with numpy_settings():
            pairs = self._add_error_so_far(twins, ours, expected, reordered)
            self._add_own_error(twins, ours, pairs)
        self._tally.samples += 1

    def _add_error_so_far(
        self, twins: _Twins, ours: Values, expected: Arrays, inputs: Arrays
    ) -> list[LayerPair]:
        """Gives the pairs that can be watched."""
        theirs, actual = twins.b.run(inputs)
        for at, array in zip(self._output_order, actual, strict=True):
            self._tally.outputs[at].add(expected[at], array)
        pairs = []
        for pair in twins.pairs:
            outputs = zip(pair.a.outputs, pair.b.outputs, strict=True)
            if not (watched := [(a, b) for a, b in outputs if a in ours and b in theirs]):
                continue
            pairs.append(pair)
            tally = self._tally.layer(pair)
            for a, b in watched:
                tally.so_far.add(ours[a], dequantized(b, theirs[b]))
            if tally.range and pair.a.output in ours:
                tally.range.add(ours[pair.a.output])
        return pairs

    def _add_own_error(self, twins: _Twins, ours: Values, pairs: list[LayerPair]) -> None:
        own = twins.own_values(ours)
        for pair in (pair for pair in pairs if pair.b.output in own):
            already_rounded = keeps_scale(twins.b.layers, pair.b)
            for a, b in zip(pair.a.outputs, pair.b.outputs, strict=True):
                self._tally.layer(pair).own.add(_rounded(ours[a], b) if already_rounded else ours[a], own[b])

    def result(self) -> ModelComparison:
        twins = self._twins
        if twins is None:
            raise InputError("there are no samples to compare the models on")
        nodes = (node for session in (self._a, self._b) for node in session.stored_operators())
        quantized = any(is_quantized(tensor) or tensor.storage for node in nodes for tensor in node.inputs)
        return self._tally.result(
            _unpaired(twins.a.layers, {pair.a for pair in twins.pairs}),
            _unpaired(twins.b.layers, {pair.b for pair in twins.pairs}),
            QUANTIZED_BOUND_DB if quantized else FLOAT_BOUND_DB,
        )

    def close(self) -> None:
        if self._twins:
            self._twins.close()


def _unpaired(layers: Layers, paired: set[Node]) -> list[tuple[int, str]]:
    alone = (node for node in layers.nodes if node not in paired and node.index != GLUE)
    return list(dict.fromkeys((node.index, node.op.name) for node in alone))


def _rounded(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """The nearest real values that a quantised tensor can hold."""
    return dequantized(tensor, quantization_of(tensor).quantize(values, tensor.dtype))
