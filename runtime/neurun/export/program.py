"""Compiles a model's entry points for a target, and refuses what exported code cannot run."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.target import Target
from neurun.compiler.driver import Driver
from neurun.compiler.graph.carry import Carry
from neurun.compiler.graph.linked import Deferred, Nesting, all_nodes
from neurun.compiler.planner import Planner, peak_bytes
from neurun.config import Tuning
from neurun.errors import ConfigError, LimitError, ModelError, UnsupportedError
from neurun.executor import arrays
from neurun.export.detection import DetectionBackend
from neurun.ir.graph import Graph
from neurun.ir.tensor import Shape
from neurun.loader import Source
from neurun.ops.vision.detection import DetectionPostProcess
from neurun.placement.placer import Placer, refusal_of
from neurun.placement.requests import Requests
from neurun.plan.backend import Progress
from neurun.plan.cache import Cache
from neurun.plan.compiled import CompiledModel, Description, Plan, Step
from neurun.plan.weights import WeightStore
from neurun.records import TensorInfo

SHOWN_INDICES = 8


class EntryPoint(NamedTuple):
    signature: str  # Empty if the model does not name it.
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    compiled: CompiledModel


class TargetProgram(NamedTuple):
    target: Target
    entries: list[EntryPoint]
    state: list[np.ndarray]  # Initial values. The entry points share it.
    threads: int  # The most that a context may have. Small segments use fewer.


def all_steps(plan: Plan) -> Iterator[Step]:
    for step in plan.steps:
        yield step
        if step.kind in ("branch", "loop"):
            for inner in step.work:
                yield from all_steps(inner)


def check_addressable(target: Target, nbytes: int) -> None:
    """Offsets are signed."""
    if nbytes >= (limit := 1 << 8 * target.pointer_bytes - 1):
        raise LimitError(
            f"the model needs {nbytes >> 20:,} MiB, and this target reaches {limit >> 20:,}",
            "choose a 64-bit target",
        )


def compile_program(
    source: Source,
    target: Target,
    tuning: Tuning,
    signatures: Sequence[str | None],
    shapes: Sequence[Any] | Mapping[Any, Any],
    force_float: bool,
    carry: Carry,
    progress: Progress | None,
) -> TargetProgram:
    """`shapes` are for the first entry point. None stands for the default one."""
    cpu, detection = CpuBackend(tuning, target), DetectionBackend(tuning)
    placer = Placer(
        Requests((cpu.name, detection.name), False, "", (), {}, False), {b.name: b for b in (cpu, detection)}
    )
    keys = dict.fromkeys(signatures) or _every_signature(source)
    if len(source.models) > 1 and any(signatures):
        raise ConfigError("a package of several models has no signatures", "its MANIFEST names its inputs")
    # It has no folder and a key of its own, so that no other compile's packs can change the files.
    store = WeightStore(Cache(None), os.urandom(16), source.buffers())
    drivers = [Driver(source.models, source.package, key, force_float, carry) for key in keys]
    descriptions = [driver.describe(placer) for driver in drivers]
    with store:
        graphs = [
            _specialized(driver, description, {} if position else shapes)
            for position, (driver, description) in enumerate(zip(drivers, descriptions, strict=True))
        ]
        _refuse_unfit(dict(zip(keys, graphs, strict=True)), len(descriptions[0].state), placer)
        check_addressable(target, max(map(peak_bytes, graphs)))
        entries = []
        for key, driver, description, graph in zip(keys, drivers, descriptions, graphs, strict=True):
            store.any_shape = not driver.is_only_shape([tensor.shape for tensor in graph.inputs])
            inputs, outputs = (
                [info._replace(shape=tensor.shape) for info, tensor in zip(infos, tensors, strict=False)]
                for infos, tensors in (
                    (description.inputs, graph.inputs),
                    (description.outputs, graph.outputs),
                )
            )
            entries.append(
                EntryPoint(
                    key or "", inputs, outputs, driver.prepare(graph, Planner(placer, False, progress))
                )
            )
    state = list(descriptions[0].state.values())
    return TargetProgram(cpu.target, entries, state, cpu.tuning.threads)


def _every_signature(source: Source) -> dict[Any, None]:
    """The default entry point comes first."""
    named = source.models[0].signatures if len(source.models) == 1 else {}
    default = next((key for key, signature in named.items() if signature.graph == 0), None)
    return dict.fromkeys([default, *named])


def _specialized(driver: Driver, description: Description, given: Sequence[Any] | Mapping[Any, Any]) -> Graph:
    declared = description.inputs
    shapes: list[Shape] = [
        info.shape if shape is None else arrays.checked_shape(shape, info)
        for shape, info in zip(
            arrays.in_order(given, declared, description.input_positions), declared, strict=True
        )
    ]
    try:
        return driver.specialized([*shapes, *(array.shape for array in description.state.values())])
    except ModelError as error:
        if type(error) is not ModelError or shapes == [info.shape for info in declared]:
            raise
        raise arrays.shape_error(shapes, declared, error.message) from error


def _refuse_unfit(graphs: Mapping[Any, Graph], states: int, placer: Placer) -> None:
    problems = []
    for key, graph in graphs.items():
        found = [*_unfit_operators(graph, placer), *_unfit_tensors(graph, states)]
        problems += [f"in signature {key!r}, {each}" if len(graphs) > 1 else each for each in found]
    if problems:
        hint = "choose other signatures, or " if len(graphs) > 1 else ""
        raise UnsupportedError(
            f"the model cannot be exported: {'; '.join(problems)}",
            f"{hint}cut those parts off the model and do them in your program",
        )


def _unfit_operators(graph: Graph, placer: Placer) -> Iterator[str]:
    deferred = {
        node
        for each in all_nodes(graph)
        if isinstance(each.op, Deferred)
        for node in all_nodes(each.op.graphs[0])
    }
    alike: dict[tuple[str, str], dict[int, None]] = defaultdict(dict)
    for node in all_nodes(graph):
        why: str | None
        if node in deferred:
            why = "its shapes depend on data"
        elif isinstance(node.op, Nesting):
            why = (
                "its shapes depend on data" if node.is_dynamic and not isinstance(node.op, Deferred) else None
            )
        else:
            backend = DetectionBackend if isinstance(node.op, DetectionPostProcess) else CpuBackend
            why = refusal_of(placer.backends[backend.name], node)
        if why:
            alike[node.op.name, why][node.index] = None
    for (name, why), indices in alike.items():
        shown = [f"@{index}" for index in indices if index >= 0][:SHOWN_INDICES]
        more = [f"and {len(indices) - len(shown)} more"] if len(indices) > SHOWN_INDICES else []
        yield f"{' '.join([name, *shown, *more])} ({why})"


def _unfit_tensors(graph: Graph, states: int) -> Iterator[str]:
    for tensor in dict.fromkeys(graph.inputs + graph.outputs):
        if tensor.dtype.hasobject:
            yield f"{tensor.name!r} holds strings"
    for before, after in list(zip(graph.inputs[::-1], graph.outputs[::-1], strict=False))[:states]:
        if before.shape != after.shape:
            yield f"the variable {before.name!r} changes its shape"
