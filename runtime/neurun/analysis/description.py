"""What a model takes, gives and holds, and what each backend cannot run. Nothing is compiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from neurun.compiler.graph.linked import Nesting, all_nodes, deferred_nodes
from neurun.compiler.primitives.lowering import lower
from neurun.config import Tuning
from neurun.ir.graph import GLUE, Model, Node
from neurun.ir.primitives import Contraction, Sliding, Window
from neurun.loader import Source
from neurun.ops.base.operator import NoLoweringError
from neurun.ops.custom import Missing
from neurun.placement.backends import REFERENCE, create_backend, list_backends
from neurun.placement.placer import refusal_of
from neurun.records import BackendInfo, TensorInfo
from neurun.session import Session

_STORED_BITS = {"int2": 2, "int4": 4, "uint4": 4, "bfloat16": 16, "ggml_q4_0": 4.5, "ggml_q8_0": 8.5}


class Refusal(NamedTuple):
    index: int  # type: ignore[assignment]
    op: str
    reason: str


class Support(NamedTuple):
    backend: str
    problem: str | None  # Why it cannot run on this machine.
    refusals: list[Refusal]


class ModelSummary(NamedTuple):
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    signatures: dict[str, dict[str, list[str]]]  # The names of each one's "inputs" and "outputs".
    operators: dict[str, int]  # How many of each kind, in the subgraphs that it reaches; commonest first.
    multiply_adds: int  # Of convolutions and matrix products, with one pass of a loop of unknown length.
    integer_multiply_adds: int
    weight_bytes: int
    backends: list[Support]


def describe(model: Any, **options: Any) -> ModelSummary:
    """`model` and `options` are as for `Session`."""
    with Session(Source(model, lenient=True), **options) as session:
        models, tuning, graph = session.models, session.settings.tuning, session.specialized()
        inputs, declared, stored = session.inputs, session.outputs, session.stored_operators()
    missing = _missing(models)
    nodes = [node for node in all_nodes(graph) if node.index != GLUE and not isinstance(node.op, Nesting)]
    products = [product for node in nodes if not node.is_dynamic for product in _products(node)]
    deferred = deferred_nodes(graph)
    placed = [node for node in nodes if node not in deferred and not isinstance(node.op, Missing)]
    kinds = Counter(node.op.name for node in stored)
    return ModelSummary(
        inputs,
        [info._replace(shape=tensor.shape) for info, tensor in zip(declared, graph.outputs, strict=False)],
        {
            name: {"inputs": list(signature.inputs), "outputs": list(signature.outputs)}
            for name, signature in models[0].signatures.items()
        },
        dict(kinds.most_common()),
        sum(each.flops for each in products) // 2,
        sum(each.flops for each in products if each.dtype.kind != "f") // 2,
        _weight_bytes(stored),
        [_support(each, tuning, placed, missing) for each in list_backends()],
    )


def _missing(models: Sequence[Model]) -> list[Refusal]:
    """Even one that nothing reads keeps the model from loading."""
    stored = (node for model in models for graph in model.graphs for node in graph.nodes)
    return [
        Refusal(node.index, node.op.name, "it is not implemented")
        for node in stored
        if isinstance(node.op, Missing)
    ]


def _products(node: Node) -> Iterator[Sliding]:
    try:
        primitives = lower(node)
    except NoLoweringError:
        return
    yield from (each for each in primitives if isinstance(each, Contraction | Window) and each.weights)


def _weight_bytes(nodes: Sequence[Node]) -> int:
    """As the files store them. Tensors that share a buffer count once."""
    sizes = {
        tensor.data.ctypes.data: tensor.size * _STORED_BITS.get(tensor.storage, 8 * tensor.dtype.itemsize) / 8
        for node in nodes
        for tensor in node.inputs
        if tensor.data is not None and tensor.size
    }
    return round(sum(sizes.values()))


def _support(info: BackendInfo, tuning: Tuning, nodes: Sequence[Node], missing: list[Refusal]) -> Support:
    if info.problem or info.name == REFERENCE:
        return Support(info.name, info.problem, [] if info.problem else missing)
    backend, refusals = create_backend(info.name, tuning), {}
    for node in nodes:
        if reason := refusal_of(backend, node):
            refusals[node.index] = Refusal(node.index, node.op.name, reason)
    return Support(info.name, None, sorted([*missing, *refusals.values()]))
