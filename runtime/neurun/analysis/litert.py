"""Holds each operator of a model against LiteRT's reference kernels, where LiteRT is installed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from neurun.analysis.isolation import IsolatedLayers
from neurun.analysis.layer_errors import FLOAT_BOUND_DB, QUANTIZED_BOUND_DB, Disagreement, ModelComparison
from neurun.analysis.noise import rounding_primitives
from neurun.analysis.pairing import LayerPair, layer_name
from neurun.analysis.rounding import judge
from neurun.analysis.tally import ErrorTally, ModelTally
from neurun.analysis.trace import Arrays
from neurun.analysis.watched import Values, Watched, dequantized
from neurun.compiler.graph.blas import numpy_settings
from neurun.compiler.graph.partition import cut
from neurun.errors import ConfigError, InputError, RunError, UnsupportedError
from neurun.executor.arrays import convert_input
from neurun.frontend.circle import schema, write_model
from neurun.frontend.circle.reader import format_of
from neurun.ir.graph import Node
from neurun.ir.tensor import Tensor
from neurun.loader import Source
from neurun.ops.base.common import is_quantized
from neurun.session import Session

_PLAIN_ROUNDING_DB = 100.0  # For a float operator with no primitives, from which to work out its own.
_LOSS_DB = 20.0  # What an operator that cannot be isolated may lose from the ratio of its inputs.


def compare_with_litert(
    model: Any, samples: Iterable[Sequence[np.ndarray]], **options: Any
) -> tuple[ModelComparison, Disagreement | None]:
    """LiteRT is A, and the model on this runtime is B. Also gives the first operator that differs."""
    source = Source(model)
    with Session(source, **options) as session, closing(_Referee(session, source, options)) as referee:
        for sample in samples:
            referee.add(
                [convert_input(each, info) for each, info in zip(sample, session.inputs, strict=True)]
            )
    if not referee.tally.samples:
        raise InputError("there are no samples to compare the model on")
    return referee.tally.result([], [], FLOAT_BOUND_DB), referee.first


class _Sample(NamedTuple):
    theirs: Values
    ours: Values
    own: Values  # What our operators give for their values.


class _Referee:
    def __init__(self, session: Session, source: Source, options: dict[str, Any]) -> None:
        self._session, self._options = session, options
        self._litert = _LiteRT(source)
        self._watched: Watched | None = None
        self._isolated: IsolatedLayers | None = None
        self.tally = ModelTally(session.outputs)
        self.first: Disagreement | None = None

    def add(self, inputs: Arrays) -> None:
        shapes = [array.shape for array in inputs]
        if self._watched is None or self._watched.shapes != shapes:
            self.close()
            self._watched = Watched(self._session, shapes)
        ours, actual = self._watched.run(inputs)
        theirs, expected = self._litert.run(self._watched, inputs, ours)
        if self._isolated is None:
            itself = {tensor: tensor for tensor in theirs}
            self._isolated = IsolatedLayers(self._watched.layers, itself, itself, self._options)
        sample = _Sample(theirs, ours, self._isolated.run(theirs))
        with numpy_settings():
            for tally, wanted, got in zip(self.tally.outputs, expected, actual, strict=True):
                tally.add(wanted, got)
            for node in self._watched.layers.all_nodes:
                if outputs := [tensor for tensor in node.outputs if tensor in theirs]:
                    self._count(node, outputs, sample)
                    self._check(node, outputs, sample)
        self.tally.samples += 1

    def _count(self, node: Node, outputs: list[Tensor], sample: _Sample) -> None:
        layer = self.tally.layer(LayerPair(node, node))
        for tensor in outputs:
            expected = dequantized(tensor, sample.theirs[tensor])
            layer.so_far.add(expected, dequantized(tensor, sample.ours[tensor]))
            if tensor in sample.own:
                layer.own.add(expected, dequantized(tensor, sample.own[tensor]))
            if layer.range and tensor is node.output:
                layer.range.add(expected)

    def _check(self, node: Node, outputs: list[Tensor], sample: _Sample) -> None:
        if (
            self.first and self.first.index <= node.index
        ) or not node.op.pure:  # Each has its random numbers.
            return
        if problem := _problem(node, outputs, sample, self._session.settings.tuning.reduced_precision):
            labels = node.index, node.op.name, layer_name(node)
            self.first = Disagreement(*labels, f"its output {problem}", self.tally.samples)

    def close(self) -> None:
        if self._isolated:
            self._isolated.close()
            self._isolated = None


def _problem(node: Node, outputs: list[Tensor], sample: _Sample, reduced: bool) -> str:
    theirs, ours, own = sample
    in_float = any(tensor.dtype.kind in "fc" for tensor in outputs)
    # We quantise floats that meet integer weights as LiteRT's default kernels do, not as these do.
    hybrid = in_float and any(is_quantized(tensor) and tensor.data is not None for tensor in node.inputs)
    alone = cut([node], outputs)
    if node.output not in own:
        best = QUANTIZED_BOUND_DB if hybrid else FLOAT_BOUND_DB if in_float else math.inf
        given = _decibels([tensor for tensor in node.inputs if tensor in theirs], theirs, ours)
        found, bound = _decibels(outputs, theirs, ours), min(best, given - _LOSS_DB)
    elif hybrid:
        found, bound = _decibels(outputs, theirs, own), QUANTIZED_BOUND_DB
    elif not all(each in theirs for each in alone.inputs):
        found, bound = _decibels(outputs, theirs, own), _PLAIN_ROUNDING_DB
    elif in_float and not rounding_primitives(node) and _decibels(outputs, theirs, own) > _PLAIN_ROUNDING_DB:
        return ""
    else:
        inputs = [theirs[tensor] for tensor in alone.inputs]
        actual, expected = ([values[tensor] for tensor in outputs] for values in (own, theirs))
        return judge(alone, inputs, actual, expected, reduced, deep=False).problem
    return f"has a signal-to-noise ratio of {found:.1f} dB" if found < bound else ""


def _decibels(tensors: Sequence[Tensor], expected: Values, actual: Values) -> float:
    tally = ErrorTally()
    for tensor in tensors:
        tally.add(dequantized(tensor, expected[tensor]), dequantized(tensor, actual[tensor]))
    return tally.decibels


class _LiteRT:
    def __init__(self, source: Source) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter, OpResolverType
        except ImportError as error:
            raise ConfigError("LiteRT is not installed", "pip install ai-edge-litert") from error
        if len(source.models) > 1:
            raise UnsupportedError("LiteRT cannot run a package of several models", "give one model's file")
        # It reads a tflite file itself, so that a mistake in our reader shows.
        stored = [
            bytes(contents)
            for _, contents in source.contents()
            if format_of(bytes(contents[:8])) == schema.TFLITE
        ]
        contents = stored[0] if stored else write_model(source.models[0], schema.TFLITE)
        self._open = lambda: Interpreter(
            model_content=contents,
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )

    def run(self, watched: Watched, inputs: Arrays, ours: Values) -> tuple[Values, Arrays]:
        """Its values of our tensors, and its real outputs. A new interpreter has the initial state."""
        with _explained():
            interpreter = self._open()
            indices = [each["index"] for each in interpreter.get_input_details()]
            for index, array in zip(indices, inputs, strict=True):
                interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()
            for index, array in zip(indices, inputs, strict=True):
                if array.size:  # It would take the address of a lone string object for its text.
                    is_lone_string = array.dtype.kind == "O" and not array.ndim
                    interpreter.set_tensor(index, np.array(array.item()) if is_lone_string else array)
            interpreter.invoke()
            values = dict(zip(watched.layers.graph.inputs, inputs, strict=False))
            for operator in interpreter._get_ops_details():
                for position, index in enumerate(operator["outputs"]):
                    if (tensor := watched.places.get((operator["index"], position))) in ours:
                        values[tensor] = (
                            np.asarray(interpreter.get_tensor(index)) if ours[tensor].size else ours[tensor]
                        )
            outputs = [
                np.asarray(interpreter.get_tensor(each["index"]))
                if each["shape"].all()
                else np.empty(each["shape"])
                for each in interpreter.get_output_details()
            ]
        return values, list(map(dequantized, watched.layers.graph.outputs, outputs))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns that keeping every tensor takes memory.
            yield
    except (ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise RunError(
            f"LiteRT cannot run this model: {cause}", "nnpkg verify needs no other runtime"
        ) from error
