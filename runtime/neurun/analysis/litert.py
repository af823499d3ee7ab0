"""Holds each operator of a model against LiteRT's reference kernels, where LiteRT is installed."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from neurun.analysis.isolation import IsolatedLayers
from neurun.analysis.layer_errors import FLOAT_BOUND_DB, QUANTIZED_BOUND_DB, Disagreement, ModelComparison
from neurun.analysis.pairing import LayerPair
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
from neurun.loader import Source
from neurun.ops.base.common import is_quantized
from neurun.session import Session


def compare_with_litert(
    model: Any, samples: Iterable[Sequence[np.ndarray]], **options: Any
) -> tuple[ModelComparison, Disagreement | None]:
    """LiteRT is A, and the model on this runtime is B. Also gives the first operator that differs."""
    source = Source(model)
    with ExitStack() as stack:
        session = stack.enter_context(Session(source, **options))
        litert, tally = _LiteRT(source), ModelTally(session.outputs)
        for_shapes = stack.enter_context(ExitStack())
        watched, found = None, dict[int, Disagreement]()
        for sample in samples:
            inputs = [convert_input(array, info) for array, info in zip(sample, session.inputs, strict=True)]
            if watched is None or watched.shapes != [array.shape for array in inputs]:
                watched, isolated = Watched(session, [array.shape for array in inputs]), None
            ours, outputs = watched.run(inputs)
            theirs, expected = litert.run(watched, inputs, ours)
            if isolated is None:
                for_shapes.close()
                itself = {tensor: tensor for tensor in theirs}
                isolated = IsolatedLayers(watched.layers, itself, itself, options)
                for_shapes.enter_context(closing(isolated))
            own = isolated.run(theirs)
            with numpy_settings():
                for each, wanted, got in zip(tally.outputs, expected, outputs, strict=True):
                    each.add(wanted, got)
                for node in watched.layers.all_nodes:
                    if node.outputs and all(tensor in theirs for tensor in node.outputs):
                        _count(tally, node, theirs, ours, own)
                        if node.index <= min(found, default=node.index) and (
                            problem := _problem(session, node, theirs, ours, own)
                        ):
                            labels = node.index, node.op.name, node.output.name
                            found.setdefault(node.index, Disagreement(*labels, problem, tally.samples))
            tally.samples += 1
    if not tally.samples:
        raise InputError("there are no samples to compare the model on")
    return tally.result([], [], FLOAT_BOUND_DB), found[min(found)] if found else None


def _count(tally: ModelTally, node: Node, theirs: Values, ours: Values, own: Values) -> None:
    layer = tally.layer(LayerPair(node, node))
    for tensor in node.outputs:
        expected = dequantized(tensor, theirs[tensor])
        layer.so_far.add(expected, dequantized(tensor, ours[tensor]))
        if tensor in own:
            layer.own.add(expected, dequantized(tensor, own[tensor]))
    if layer.range:
        layer.range.add(dequantized(node.output, theirs[node.output]))


def _problem(session: Session, node: Node, theirs: Values, ours: Values, own: Values) -> str:
    if not node.op.pure:  # Random numbers are each runtime's own.
        return ""
    # We quantise floats that meet integer weights as LiteRT's default kernels do, not as these do.
    hybrid = (
        node.output.dtype.kind == "f"
        and node.inputs[0].dtype.kind == "f"
        and any(map(is_quantized, node.inputs))
    )
    alone = cut([node], node.outputs)
    if node.output in own and not hybrid and all(tensor in theirs for tensor in alone.inputs):
        inputs = [theirs[tensor] for tensor in alone.inputs]
        actual, expected = ([values[tensor] for tensor in alone.outputs] for values in (own, theirs))
        problem = judge(
            alone, inputs, actual, expected, session.settings.tuning.reduced_precision, False
        ).problem
        return problem and f"its output {problem}"
    if node.output in own:
        bound, values = QUANTIZED_BOUND_DB if hybrid else FLOAT_BOUND_DB, own
    else:  # It had our inputs, with their error.
        given = _decibels([tensor for tensor in node.inputs if tensor in theirs], theirs, ours)
        integer = all(tensor.dtype.kind != "f" for tensor in (*node.inputs, *node.outputs) if tensor.size)
        best = math.inf if integer else QUANTIZED_BOUND_DB if hybrid else FLOAT_BOUND_DB
        bound, values = min(best, given - 20), ours
    found = _decibels(node.outputs, theirs, values)
    return f"its output has a signal-to-noise ratio of {found:.1f} dB" if found < bound else ""


def _decibels(tensors: Sequence[Any], expected: Values, actual: Values) -> float:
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
            bytes(contents) for _, contents in source.contents() if format_of(contents) == schema.TFLITE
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
                if array.size:
                    interpreter.set_tensor(index, array)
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
