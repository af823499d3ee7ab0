"""Copies subgraphs into the graph that calls them, following resource handles and state on the way."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neurun.compiler.graph.folding import check_operands
from neurun.compiler.graph.linked import Branch, Identity, Loop, blank, same_quantization, zeros_of
from neurun.errors import ModelError, UnsupportedError
from neurun.ir.graph import GLUE, Graph, Model, Node
from neurun.ir.tensor import BOOL, I32, I64, STRING, Tensor
from neurun.limits import MAX_OPERATORS, MAX_SUBGRAPH_DEPTH, check_count
from neurun.ops import control, resources

_TABLE_TYPES = {2: I32, 4: I64, 5: STRING}  # By the schema's TensorType.
_TABLE_OPERATORS: dict[type, type[resources.Resource]] = {
    resources.HashtableFind: resources.LinkedFind,
    resources.HashtableImport: resources.LinkedImport,
    resources.HashtableSize: resources.LinkedSize,
}

Origin = tuple[int, int, int]
"""An operator's model, subgraph and position."""

Resource = tuple[tuple[str, Tensor | None], ...]
"""The state behind a handle: each part's key, and its type if the handle fixes that."""


class Linker:
    """What all the scopes of one linked graph share."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self.operators: list[tuple[Node, Origin]] = []
        self.intermediates: list[tuple[int, int, Tensor]] = []
        self.initializers: list[tuple[int, int]] = []  # Model and subgraph.
        self.variables: dict[str, Tensor] = {}  # The file's variable tensors, by key.
        self.resources: dict[Tensor, Resource] = {}
        self.callers: list[tuple[int, int]] = []
        self.copied = 0
        self._first_indices: dict[tuple[int, int], int] = {}
        self._variable_keys: dict[tuple[int, Tensor], str] = {}
        self._inlined_sizes: dict[tuple[int, int], int] = {}

    def survey(self) -> Linker:
        """A linker that finds state for this one, and leaves its numbering of operators alone."""
        other = Linker(self.models)
        other.initializers, other.variables = self.initializers, self.variables
        other._variable_keys = self._variable_keys
        return other

    def first_index(self, model: int, graph: int) -> int:
        """Operators are numbered through all graphs, in the order in which the graphs are first met."""
        if (model, graph) not in self._first_indices:
            self._first_indices[model, graph] = len(self.operators)
            listed = sorted(_numbered(self.models[model].graphs[graph]), key=lambda pair: pair[0])
            self.operators += [(node, (model, graph, position)) for position, node in listed]
        return self._first_indices[model, graph]

    def inlined_size(self, model: int, graph: int, depth: int = 0) -> int:
        """Counts operators without copying them. An unsound call adds none, and is refused later."""
        graphs, sizes = self.models[model].graphs, self._inlined_sizes
        if (model, graph) not in sizes and 0 <= graph < len(graphs) and depth <= MAX_SUBGRAPH_DEPTH:
            sizes[model, graph] = 0
            callees = (callee for node in graphs[graph].nodes for callee in _callees(node))
            called = sum(self.inlined_size(model, callee, depth + 1) for callee in callees)
            sizes[model, graph] = len(graphs[graph].nodes) + called
        return sizes.get((model, graph), 0)

    def key(self, model: int, name: str) -> str:
        return f"{model}:{name}" if len(self.models) > 1 else name

    def variable_key(self, model: int, tensor: Tensor) -> str:
        key = self.key(model, f"tensor {len(self._variable_keys)} {tensor.name}")
        key = self._variable_keys.setdefault((model, tensor), key)
        self.variables[key] = tensor
        return key


class Scope:
    """A graph being built: the entry graph, a branch or a loop's step."""

    def __init__(self, linker: Linker) -> None:
        self._linker = linker
        self.nodes: list[Node] = []
        self.state: dict[str, Tensor] = {}  # The latest value under each key that is read or written.
        self.state_inputs: dict[str, Tensor] = {}  # For the keys that are read before they are written.

    def inline(self, model: int, index: int, arguments: Sequence[Tensor], caller: str = "") -> list[Tensor]:
        linker = self._linker
        graph = self._enter(model, index, caller)
        what = f"{caller}: subgraph {index}'s inputs"
        values = dict(zip(graph.inputs, self._bound(arguments, graph.inputs, what), strict=True))

        def value(tensor: Tensor) -> Tensor:
            if tensor in values:
                return values[tensor]
            if tensor.variable:
                return self._read(linker.variable_key(model, tensor), tensor)
            if tensor.data is not None:
                return tensor
            if tensor.size:
                raise ModelError(f"tensor {tensor} of subgraph {index} is read before it has a value")
            return Tensor.constant(np.zeros(tensor.shape, tensor.dtype), tensor.name, tensor.quantization)

        first = linker.first_index(model, index)
        for position, stored in _numbered(graph):
            number = first + position
            inputs = [value(tensor) for tensor in stored.inputs]
            node = Node(stored.op, inputs, [blank(tensor) for tensor in stored.outputs], number)
            if node.op.control_flow or node.op.resource:
                check_operands(node)
                results = self._bound(self._expand(model, node), stored.outputs, f"{node}: its outputs")
            else:
                self.nodes.append(node)
                results = node.outputs
            values.update(zip(stored.outputs, results, strict=True))
            if not caller:
                visible = (each for each in enumerate(results) if each[1] not in linker.resources)
                linker.intermediates += [(number, place, tensor) for place, tensor in visible]
        linker.callers.pop()
        return [value(tensor) for tensor in graph.outputs]

    def _enter(self, model: int, index: int, caller: str) -> Graph:
        linker = self._linker
        graphs = linker.models[model].graphs
        if not 0 <= index < len(graphs):
            raise ModelError(f"{caller} names subgraph {index}, but the model has {len(graphs)}")
        if (model, index) in linker.callers:
            raise ModelError(f"{caller} makes subgraph {index} call itself")
        check_count("the depth of subgraphs", len(linker.callers), MAX_SUBGRAPH_DEPTH)
        linker.callers.append((model, index))
        total = linker.copied + linker.inlined_size(model, index)
        check_count("the number of operators once calls are inlined", total, MAX_OPERATORS)
        linker.copied += len(graphs[index].nodes)
        return graphs[index]

    def _bound(self, values: Sequence[Tensor], declared: Sequence[Tensor], what: str) -> list[Tensor]:
        """Values cross into and out of a subgraph as bytes, and take the labels of the other side."""
        if len(values) != len(declared):
            raise ModelError(f"{what} number {len(declared)}, but {len(values)} values arrive")
        bound = list(values)
        for position, (value, wanted) in enumerate(zip(values, declared, strict=True)):
            if value in self._linker.resources:
                continue
            if value.dtype != wanted.dtype:
                raise ModelError(f"{what} include {wanted}, but a {value.dtype} value arrives for it")
            if not same_quantization(value, wanted) or wanted.variable > value.variable:
                bound[position] = blank(wanted, value.shape)
                self.nodes.append(Node(Identity(), [value], [bound[position]], GLUE))
        return bound

    def _read(self, key: str, like: Tensor) -> Tensor:
        if key not in self.state:
            self.state[key] = self._state_input(key, like)
        return self.state[key]

    def _fresh(self, key: str, like: Tensor) -> Tensor:
        start = self._linker.variables[key].data
        value = Tensor.constant(zeros_of(like) if start is None else start, like.name, like.quantization)
        self.nodes.append(Node(Identity(), [value], [blank(like)], GLUE))
        return self.nodes[-1].output

    def _state_input(self, key: str, like: Tensor) -> Tensor:
        return self.state_inputs.setdefault(key, blank(like))

    def _handle(self, resource: Resource) -> list[Tensor]:
        handle = Tensor.constant(np.zeros((), I32), "handle")
        self._linker.resources[handle] = resource
        return [handle]

    def _resource(self, node: Node, parts: int) -> Resource:
        resource = self._linker.resources.get(node.inputs[0], ())
        if len(resource) != parts:
            raise UnsupportedError(f"{node}: its handle does not lead back to one variable or table")
        return resource

    def _expand(self, model: int, node: Node) -> list[Tensor]:
        linker = self._linker
        match op := node.op:
            case control.Call() | control.Composite():
                return self.inline(model, _callees(node)[0], node.inputs, str(node))
            case control.If():
                return self._branch(model, node)
            case control.While():
                return self._loop(model, node, op)
            case control.CallOnce():
                if (model, op.init_subgraph_index) not in linker.initializers:
                    linker.initializers.append((model, op.init_subgraph_index))
                return []
            case resources.VarHandle():
                return self._handle(((linker.key(model, f"variable {op.container}/{op.shared_name}"), None),))
            case resources.ReadVariable():
                return [self._read(self._resource(node, 1)[0][0], node.output)]
            case resources.AssignVariable():
                self.state[self._resource(node, 1)[0][0]] = node.inputs[1]
                return []
            case resources.Hashtable():
                if not {op.key_dtype, op.value_dtype} <= _TABLE_TYPES.keys():
                    raise UnsupportedError(f"{node}: keys and values must be int32, int64 or strings")
                name = linker.key(model, f"table {op.table_id}")
                parts = {f"{name} keys": op.key_dtype, f"{name} values": op.value_dtype}
                return self._handle(
                    tuple((key, Tensor((0,), _TABLE_TYPES[parts[key]], key)) for key in parts)
                )
        return self._use_table(node)

    def _use_table(self, node: Node) -> list[Tensor]:
        table = {key: self._read(key, like) for key, like in self._resource(node, 2) if like}
        outputs = node.outputs
        if isinstance(node.op, resources.HashtableImport):
            outputs = [blank(part) for part in table.values()]
            self.state.update(zip(table, outputs, strict=True))
        linked = _TABLE_OPERATORS[type(node.op)]()
        self.nodes.append(Node(linked, [*table.values(), *node.inputs[1:]], outputs, node.index))
        return node.outputs

    def _parameters(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """A nested graph's inputs, each standing for the same resource as its argument does."""
        parameters = [blank(tensor) for tensor in arguments]
        for parameter, argument in zip(parameters, arguments, strict=True):
            parameter.variable = False
            if argument in self._linker.resources:
                self._linker.resources[parameter] = self._linker.resources[argument]
        return parameters

    def _branch(self, model: int, node: Node) -> list[Tensor]:
        condition, *arguments = node.inputs
        _check_condition(node, [condition])
        scopes, graphs = [Scope(self._linker), Scope(self._linker)], []
        for scope, index in zip(scopes, _callees(node), strict=True):
            inputs = self._parameters(arguments)
            results = scope.inline(model, index, inputs, str(node))
            outputs = scope._bound(results, node.outputs, f"{node}: its outputs")
            graphs.append(Graph(inputs, outputs, scope.nodes))
        return self._nest(Node(Branch(*graphs), node.inputs, node.outputs, node.index), graphs, scopes)

    def _loop(self, model: int, node: Node, op: control.While) -> list[Tensor]:
        """The test runs once before the loop, and then after the body, so that a step is one graph."""

        def tested(scope: Scope, values: list[Tensor]) -> list[Tensor]:
            results = scope.inline(model, op.cond_subgraph_index, values, str(node))
            _check_condition(node, results)
            return results + values

        start = tested(self, self._bound(node.inputs, node.outputs, f"{node}: its outputs"))
        scope, inputs = Scope(self._linker), self._parameters(start)
        results = scope.inline(model, op.body_subgraph_index, inputs[1:], str(node))
        outputs = tested(scope, scope._bound(results, node.outputs, f"{node}: its outputs"))
        step = Graph(inputs, outputs, scope.nodes)
        return self._nest(
            Node(Loop(step), start, [blank(start[0]), *node.outputs], node.index), [step], [scope]
        )[1:]

    def _nest(self, node: Node, graphs: list[Graph], scopes: list[Scope]) -> list[Tensor]:
        """Adds a `Nesting` node, with the state that its graphs touch passed in and out as values."""
        touched = {key: tensor for scope in scopes for key, tensor in scope.state.items()}
        own = len(node.outputs)
        # As in LiteRT, a subgraph's variable tensors start afresh each time that its IF or WHILE is reached.
        local = self._linker.variables
        state = [(self._fresh if key in local else self._read)(key, like) for key, like in touched.items()]
        node.inputs = node.inputs + state
        node.outputs = node.outputs + [blank(tensor) for tensor in state]
        for graph, scope in zip(graphs, scopes, strict=True):
            entering = [scope._state_input(key, like) for key, like in zip(touched, state, strict=True)]
            leaving = [scope.state.get(key, tensor) for key, tensor in zip(touched, entering, strict=True)]
            graph.inputs += entering
            graph.outputs += leaving
            if any(
                len({each.dtype for each in same}) > 1 for same in zip(state, entering, leaving, strict=True)
            ):
                raise ModelError(f"{node}: a variable changes its type")
        self.nodes.append(node)
        results = [
            node.outputs[at] if kept is None else kept for at, kept in enumerate(_unchanged(node, graphs))
        ]
        for position, result in enumerate(results):
            handles = self._linker.resources
            if result not in handles and any(graph.outputs[position] in handles for graph in graphs):
                raise UnsupportedError(f"{node} chooses a resource handle during the run")
        self.state.update(pair for pair in zip(touched, results[own:], strict=True) if pair[0] not in local)
        return results[:own]


def _callees(node: Node) -> list[int]:
    """The subgraphs that take the node's place, each as often as it is copied."""
    match op := node.op:
        case control.Call():
            return [op.subgraph]
        case control.Composite():
            return [op.decomposition_subgraph_index]
        case control.If():
            return [op.then_subgraph_index, op.else_subgraph_index]
        case control.While():
            return [op.cond_subgraph_index, op.body_subgraph_index, op.cond_subgraph_index]
    return []


def _unchanged(node: Node, graphs: list[Graph]) -> list[Tensor | None]:
    """For each output of a branch or a loop, the input that is sure to come out there as it went in."""
    if isinstance(node.op, Loop):
        triples = zip(node.inputs, graphs[0].inputs, graphs[0].outputs, strict=True)
        return [given if after is before and not after.variable else None for given, before, after in triples]
    passed = []
    for graph in graphs:
        arguments = dict(zip(graph.inputs, node.inputs[1:], strict=True))
        passed.append([None if tensor.variable else arguments.get(tensor) for tensor in graph.outputs])
    return [first if first is second else None for first, second in zip(*passed, strict=True)]


def _numbered(graph: Graph) -> list[tuple[int, Node]]:
    """Each node with its position in the file, which need not be its turn to run."""
    positions = [node.index for node in graph.nodes]
    if sorted(positions) != list(range(len(positions))):  # A graph that was built in memory.
        return list(enumerate(graph.nodes))
    return list(zip(positions, graph.nodes, strict=True))


def _check_condition(node: Node, values: Sequence[Tensor]) -> None:
    if [tensor.dtype for tensor in values] != [BOOL]:
        raise ModelError(f"{node}: its condition must be one bool tensor")
