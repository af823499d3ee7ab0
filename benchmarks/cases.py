"""A model under test: its inputs, the outputs that every runtime must give, and its work."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import neurun
from benchmarks.contenders import LITERT, NEURUN, Worker, WorkerError
from benchmarks.worker import Arrays
from neurun import analysis
from nnpackage_run.tensors.inputs import random_inputs
from nnpackage_run.tensors.random_stream import RandomStream

# Root-mean-square error, as a share of the output's. Runtimes round quantised values in different ways.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 0.1
QUANTIZED_STEPS = 2  # Always allowed, since an output may hold little but its zero point.


def random_samples(model: Any, count: int) -> list[Arrays]:
    stream = RandomStream()
    with neurun.Session(model, backend="reference") as session:
        session.prepare()
        return [random_inputs(session, stream) for _ in range(count)]


class Case:
    def __init__(self, path: Path, inputs_file: Path) -> None:
        self.path = path
        self.name = path.stem
        self.description = analysis.describe(path)
        graphs = [graph for model in neurun.Session(path).models for graph in model.graphs]
        self._quantized = any(
            each.quantization for graph in graphs for node in graph.nodes for each in node.inputs
        )
        (self.inputs,) = random_samples(path, 1)
        self.inputs_file = inputs_file
        np.savez(inputs_file, *self.inputs)

    def _outputs(self, runtime: Any) -> Arrays:
        with Worker(runtime, self.path, self.inputs_file, 1) as worker:
            return worker.ready()

    @cached_property
    def _exact(self) -> Arrays:
        return self._outputs(NEURUN.under(OP_BACKEND_ALLOPS="reference"))

    @cached_property
    def expected(self) -> Arrays:
        """LiteRT's outputs, or our reference backend's where LiteRT cannot run the model."""
        try:
            return self._outputs(LITERT)
        except WorkerError:
            return self._exact

    def mismatch(self, outputs: Sequence[np.ndarray], reduced_precision: bool = False) -> str:
        """What is wrong with a runtime's outputs; empty if nothing is."""
        problem = self._difference(outputs, self.expected, reduced_precision or self._quantized)
        # XNNPACK rounds unlike TFLite's reference kernels, which is enough to reorder detections.
        return problem and (
            problem if not self._quantized or self._difference(outputs, self._exact, False) else ""
        )

    def difference(self, outputs: Sequence[np.ndarray], wanted: Arrays) -> str:
        """The same, against another runtime's outputs for other inputs."""
        return self._difference(outputs, wanted, self._quantized)

    def _difference(self, outputs: Sequence[np.ndarray], wanted: Arrays, rough: bool) -> str:
        if [(each.shape, each.dtype.name) for each in outputs] != [(e.shape, e.dtype.name) for e in wanted]:
            return "differs (in its outputs' shapes or types)"
        for info, actual, expected in zip(self.description.outputs, outputs, wanted, strict=True):
            known = ~np.isnan(expected) & (actual != expected)
            noise = actual[known].astype(float) - expected[known]
            if info.quantization and np.abs(noise).max(initial=0) <= QUANTIZED_STEPS:
                continue
            zero = info.quantization.zero_point if info.quantization else 0
            signal = np.linalg.norm(expected[np.isfinite(expected)].astype(float) - zero)
            if not np.linalg.norm(noise) <= signal * (QUANTIZED_TOLERANCE if rough else FLOAT_TOLERANCE):
                return f"differs (by up to {np.abs(noise).max():.3g} in {info.name!r})"
        return ""
