"""Joins a package's models and their subgraphs into one graph that has no side effects.

Calls are inlined, and IF and WHILE hold their graphs. Resource variables, hash tables and variable tensors
become state: values that enter after the graph's own inputs and leave after its own outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from neurun.compiler.graph.carry import Carry, attach_carried, carried_pairs, named_ports
from neurun.compiler.graph.inline import Linker, Origin, Scope
from neurun.compiler.graph.linked import blank, same_quantization, zeros_of
from neurun.compiler.graph.specialize import specialize
from neurun.errors import ConfigError, ModelError, UnsupportedError
from neurun.ir.graph import GLUE, Graph, Model, Node
from neurun.ir.tensor import F16, F32, Tensor
from neurun.ops.base.common import is_quantized
from neurun.ops.table import OPERATORS

if TYPE_CHECKING:
    from neurun.frontend.package import Package


class Linked(NamedTuple):
    graph: Graph
    state: dict[str, np.ndarray]  # Initial values, in the order of the graph's last inputs and outputs.
    operators: list[tuple[Node, Origin]]  # The models' own nodes, by `Node.index` in `graph`.
    intermediates: list[tuple[int, int, Tensor]]  # Operator, position and value, for the entry graphs.
    carried: tuple[set[int], set[int]]  # The positions of the inputs and the outputs that became state.


def link(
    models: Sequence[Model],
    package: Package | None = None,
    signature: str | None = None,
    force_float: bool = False,
    carry: Carry = False,
) -> Linked:
    """`package` says how several models are connected."""
    entries = [_entry(model, signature) for model in models]
    linker = Linker(models)
    shared = _shared_state(linker) if len(models) == 1 else {}
    for position, entry in enumerate(entries):
        linker.first_index(position, entry)
    scope = Scope(linker)
    graphs = [model.graphs[entry] for model, entry in zip(models, entries, strict=True)]

    if package and len(models) > 1:
        sources = [(triple.model, triple.position) for triple in package.inputs]
        results = [(triple.model, triple.position) for triple in package.outputs]
        edges = {(edge.target.model, edge.target.position): edge.source for edge in package.edges}
    else:
        sources = [(0, position) for position in range(len(graphs[0].inputs))]
        results = [(0, position) for position in range(len(graphs[0].outputs))]
        edges = {}
    fed = {source: blank(_pick(graphs[source[0]].inputs, *source, "input")) for source in sources}
    if force_float:
        fed = {source: _as_float(tensor) for source, tensor in fed.items()}
    for model, position in edges:
        _pick(graphs[model].inputs, model, position, "input")

    made: list[list[Tensor]] = []
    for model, graph in enumerate(graphs):
        arguments = []
        for position, declared in enumerate(graph.inputs):
            if edge := edges.get((model, position)):
                value = _pick(made[edge.model], edge.model, edge.position, "output")
            elif (model, position) in fed:
                value = fed[model, position]
            else:
                raise ModelError(
                    f"nothing feeds input {model}:0:{position} ({declared.name!r})",
                    'list it in the MANIFEST\'s "pkg-inputs" or "model-connect"',
                )
            arguments.append(_converted(scope, value, declared))
        made.append(scope.inline(model, entries[model], arguments))

    outputs = [_pick(made[model], model, position, "output") for model, position in results]
    if force_float:
        outputs = [_converted(scope, tensor, _as_float(tensor)) for tensor in outputs]
    graph = Graph(list(fed.values()), outputs, scope.nodes, graphs[0].name)
    state: dict[str, np.ndarray] = {}
    carried: tuple[set[int], set[int]] = set(), set()
    if carry:
        state, carried = _carry(graph, models, entry_outputs(models, package, signature), entries[0], carry)
    own = _attach_state(graph, scope, shared, _initial_values(linker))
    if clashing := state.keys() & own.keys():
        raise ConfigError(f"cannot carry {min(clashing)!r}", "a variable of the model has that name")
    return Linked(graph, state | own, linker.operators, linker.intermediates, carried)


def _carry(
    graph: Graph, models: Sequence[Model], declared: list[Tensor], entry: int, carry: Carry
) -> tuple[dict[str, np.ndarray], tuple[set[int], set[int]]]:
    only = models[0] if len(models) == 1 else None
    own = named_ports(Graph(graph.inputs, declared, []), only, entry)._replace(graph=graph)
    entries = [named_ports(only.graphs[each], only, each) for each in _entries(only)] if only else [own]
    pairs = carried_pairs(carry, entries)
    inputs = {own.inputs[name] for name in pairs.values() if name in own.inputs}
    outputs = {own.outputs[name] for name in pairs if name in own.outputs}
    return attach_carried(own, entries, pairs), (inputs, outputs)


def _entries(model: Model) -> list[int]:
    return sorted({0, *(signature.graph for signature in model.signatures.values())})


def entry_outputs(models: Sequence[Model], package: Package | None, signature: str | None) -> list[Tensor]:
    """The outputs as the models declare them; linking may put another tensor in an output's place."""
    if package and len(models) > 1:
        return [models[each.model].graphs[0].outputs[each.position] for each in package.outputs]
    return models[0].graphs[_entry(models[0], signature)].outputs


def _entry(model: Model, signature: str | None) -> int:
    if signature is None:
        return 0
    if signature not in model.signatures:
        names = ", ".join(map(repr, model.signatures))
        raise ConfigError(
            f"the model has no signature {signature!r}", f"choose from {names}" if names else "it has none"
        )
    return model.signatures[signature].graph


def _pick(tensors: Sequence[Tensor], model: int, position: int, kind: str) -> Tensor:
    if position >= len(tensors):
        raise ModelError(f"the MANIFEST names {kind} {model}:0:{position}, but that model has {len(tensors)}")
    return tensors[position]


def _as_float(tensor: Tensor) -> Tensor:
    if tensor.dtype != F16 and not is_quantized(tensor):
        return tensor
    return Tensor(tensor.shape, F32, tensor.name, signature=tensor.signature)


def _converted(scope: Scope, value: Tensor, wanted: Tensor) -> Tensor:
    """The same real numbers, in the type and quantisation that are wanted."""

    def through(name: str, source: Tensor, like: Tensor) -> Tensor:
        scope.nodes.append(Node(OPERATORS[name](), [source], [blank(like, source.shape)], GLUE))
        return scope.nodes[-1].output

    both_quantized = is_quantized(value) and is_quantized(wanted)
    if value.dtype == wanted.dtype and (not both_quantized or same_quantization(value, wanted)):
        return value
    real = Tensor(value.shape, F32, value.name)
    if is_quantized(value):
        value = through("DEQUANTIZE", value, real)
    step = real if is_quantized(wanted) else wanted
    if value.dtype != step.dtype:
        value = through("CAST", value, step)
    return through("QUANTIZE", value, wanted) if is_quantized(wanted) else value


def _shared_state(linker: Linker) -> dict[str, Tensor]:
    """What any of several signatures writes. Each of them carries it all, so that they can pass it on."""
    (model,) = linker.models
    entries = _entries(model)
    nodes = (node for graph in model.graphs for node in graph.nodes)
    if len(entries) == 1 or not any(map(_touches_state, nodes)):
        return {}
    scope = Scope(linker.survey())
    for entry in entries:
        scope.inline(0, entry, [blank(tensor) for tensor in model.graphs[entry].inputs])
    return {
        key: tensor
        for key, tensor in scope.state.items()
        if tensor.variable or tensor is not scope.state_inputs.get(key)
    }


def _touches_state(node: Node) -> bool:
    return node.op.resource or any(each.variable for each in node.inputs)


def _initial_values(linker: Linker) -> dict[str, np.ndarray]:
    """Runs the graphs of the CALL_ONCE operators."""
    scope = Scope(linker)
    for model, graph in linker.initializers:  # The list may grow meanwhile.
        scope.inline(model, graph, [], caller="CALL_ONCE")
    for key, tensor in scope.state_inputs.items():
        if tensor.variable:
            raise UnsupportedError(f"a CALL_ONCE subgraph uses the variable tensor {key!r}")
        tensor.data = zeros_of(tensor)
    results = specialize(Graph([], list(scope.state.values()), scope.nodes), at_once=True).outputs
    if any(tensor.data is None for tensor in results):
        raise UnsupportedError("a CALL_ONCE subgraph does not reduce to constants")
    stored = {key: tensor.data for key, tensor in linker.variables.items() if tensor.data is not None}
    return stored | {key: tensor.value for key, tensor in zip(scope.state, results, strict=True)}


def _attach_state(
    graph: Graph, scope: Scope, shared: dict[str, Tensor], initial: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    state = {}
    for key, tensor in ({key: blank(like) for key, like in shared.items()} | scope.state_inputs).items():
        last = scope.state.get(key, tensor)
        value = initial[key] if key in initial else zeros_of(tensor)
        if not value.dtype == tensor.dtype == last.dtype:
            raise ModelError(f"{key!r} is read as {tensor.dtype}, but is given a value of another type")
        tensor.shape = value.shape
        if last is tensor and not tensor.variable and key not in shared:
            tensor.data = value  # Nothing writes it, so it can be folded and packed like any weight.
        else:
            graph.inputs.append(tensor)
            graph.outputs.append(last)
            state[key] = value
    return state
