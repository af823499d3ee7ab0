"""Makes a copy of a graph for given input shapes, with all that is known before the run worked out.

Shapes are inferred, constants folded, decided branches inlined, short counted loops unrolled and unused nodes
dropped. A node whose output shape depends on data gets `DynamicTensor` outputs, and all that follows from
those goes into `Deferred` nodes at the end, which are specialised in turn during the run.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from neurun.compiler.graph.blas import numpy_settings
from neurun.compiler.graph.folding import check_operands, infer_node, run_node
from neurun.compiler.graph.linked import Branch, Deferred, Loop, Nesting, all_nodes, blank, written
from neurun.compiler.graph.lists import Lists
from neurun.compiler.graph.partition import cut_apart
from neurun.compiler.graph.trip_counts import count_steps
from neurun.compiling import checkpoint
from neurun.errors import LimitError, ModelError
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import DynamicTensor, NotConstantError, Shape, Tensor
from neurun.limits import MAX_OPERATORS, check_shape

UNROLLED_NODES = 4096  # For a whole model. Past this, compiling would cost more than the loops' Python.
BLOCK_STEPS, BLOCK_NODES = 32, 768  # The most that one call of a longer loop holds.
COUNTED_LOOPS = 32  # For a whole model, which bounds the work of counting steps and compiling blocks.
FOLDED_GROWTH = 1 << 20  # In elements. A FILL or TILE that adds more stays a kernel, not a huge constant.
DEFERRED_NODES = 128  # In one part. Each may hold another, so this bounds the depth and the repeated work.


def specialize(
    graph: Graph, shapes: Sequence[Shape | np.ndarray] | None = None, at_once: bool = False
) -> Graph:
    """A graph with control flow, resources or variables must be linked first.

    An array among `shapes` makes that input a constant.
    `at_once` says that the graph runs only once, so that even impure and growing operators may fold.
    """
    given = [tensor.shape for tensor in graph.inputs] if shapes is None else shapes
    inputs = [
        Tensor.constant(shape.copy(), tensor.name, tensor.quantization)
        if isinstance(shape, np.ndarray)
        else blank(tensor, tuple(shape))
        for tensor, shape in zip(graph.inputs, given, strict=True)
    ]
    for tensor in inputs:
        check_shape(f"input {tensor.name!r}", tensor.shape, tensor.dtype.itemsize)
    with numpy_settings():
        return Specializer(Effort(at_once)).build(graph, inputs)


class Effort:
    """Shared by a graph and those nested in it, so that nesting cannot multiply the work."""

    def __init__(self, at_once: bool) -> None:
        self.at_once = at_once
        self.visited = 0
        self.unrolled = 0
        self.counted = 0


class Specializer:
    def __init__(self, effort: Effort) -> None:
        self._effort = effort
        self._nodes: list[Node] = []
        self._deferred_nodes: list[Node] = []
        self._deferred_variables: set[Tensor] = set()
        self._sizes: set[Tensor] = set()
        self._lists = Lists()

    def build(self, graph: Graph, arguments: list[Tensor]) -> Graph:
        """Constant arguments are folded in, and are not among the result's inputs."""
        outputs = self._inline(graph, arguments)
        nodes = self._nodes
        deferred = _pruned(self._deferred_nodes, outputs)
        parts = [
            deferred[start : start + DEFERRED_NODES] for start in range(0, len(deferred), DEFERRED_NODES)
        ]
        for part in cut_apart(parts, outputs):
            sizes = tuple(at for at, tensor in enumerate(part.inputs) if tensor in self._sizes)
            nodes.append(Node(Deferred(part, sizes), part.inputs, part.outputs, part.nodes[0].index))
        inputs = [tensor for tensor in arguments if tensor.data is None]
        return Graph(inputs, outputs, _pruned(nodes, outputs), graph.name)

    def _inline(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._effort.visited += len(graph.nodes) + 1
        if self._effort.visited > 4 * MAX_OPERATORS:
            raise LimitError("the model's control flow is nested too deeply to be compiled")
        values = dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            results = self._apply(node, [values.get(tensor, tensor) for tensor in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return [values.get(tensor, tensor) for tensor in graph.outputs]

    def _apply(self, model_node: Node, inputs: list[Tensor]) -> list[Tensor]:
        checkpoint()
        node = Node(model_node.op, inputs, [blank(each) for each in model_node.outputs], model_node.index)
        if isinstance(node.op, Deferred):
            return self._inline(node.op.graphs[0], inputs)
        if not isinstance(node.op, Nesting):
            check_operands(node)
            self._lists.rewrite(node)
            inputs = node.inputs
        if any(isinstance(tensor, DynamicTensor) or tensor in self._deferred_variables for tensor in inputs):
            self._deferred_variables.update(tensor for tensor in inputs if tensor.variable)
            self._deferred_nodes.append(node)
            return _made_dynamic(node)
        if isinstance(node.op, Nesting):
            if inputs[0].size != 1:
                raise ModelError(f"{node}: its condition has shape {list(inputs[0].shape)}, not one element")
            if isinstance(node.op, Branch):
                return self._branch(node, node.op.graphs)
            return self._unrolled(node.op.graphs[0], inputs) or self._rolled(node, node.op.graphs[0])
        try:
            infer_node(node)
        except NotConstantError as error:
            if node.op.compiled_per_size and not any(tensor.variable for tensor in inputs):
                self._sizes.add(error.tensor)
                self._deferred_nodes.append(node)
            else:
                self._nodes.append(node)
            return _made_dynamic(node)
        if not self._fold(node):
            self._nodes.append(node)
        return node.outputs

    def _fold(self, node: Node) -> bool:
        if any(tensor.variable for tensor in written(node)) or not (node.op.pure or self._effort.at_once):
            return False
        growth = sum(each.size for each in node.outputs) - sum(each.size for each in node.inputs)
        if all(tensor.size == 0 for tensor in node.outputs):
            results = [np.zeros(tensor.shape, tensor.dtype) for tensor in node.outputs]
        elif node.op.shapes_only:
            dummies = [np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in node.inputs]
            results = run_node(node, dummies)
        elif any(tensor.data is None for tensor in node.inputs):
            return False
        elif growth <= FOLDED_GROWTH or self._effort.at_once:
            results = run_node(node, [tensor.data for tensor in node.inputs])
        else:
            return False
        for tensor, result in zip(node.outputs, results, strict=True):
            tensor.data = result
        return True

    def _branch(self, node: Node, graphs: Sequence[Graph]) -> list[Tensor]:
        condition, *arguments = node.inputs
        if condition.data is not None:
            return self._inline(graphs[0 if condition.data.item() else 1], arguments)
        built = []
        for graph in graphs:
            inner = [
                given if given.data is not None else blank(declared, given.shape)
                for declared, given in zip(graph.inputs, arguments, strict=True)
            ]
            built.append(Specializer(self._effort).build(graph, inner))
        outputs = [
            blank(declared, first.shape, Tensor if _same_shape(first, second) else DynamicTensor)
            for declared, first, second in zip(node.outputs, built[0].outputs, built[1].outputs, strict=True)
        ]
        passed = [tensor for tensor in arguments if tensor.data is None]
        self._nodes.append(Node(Branch(*built), [condition, *passed], outputs, node.index))
        return outputs

    def _unrolled(self, step: Graph, start: list[Tensor]) -> list[Tensor] | None:
        """A loop whose count is known and whose values keep their shapes runs as straight code."""
        effort, mark, deferred = self._effort, len(self._nodes), len(self._deferred_nodes)
        deferred_variables = set(self._deferred_variables)
        values = start
        while (condition := values[0].data) is not None:
            if not condition.item():
                return values
            if effort.unrolled > UNROLLED_NODES:
                break
            effort.unrolled += len(step.nodes) + 1
            values = self._inline(step, values)
            if len(self._deferred_nodes) > deferred or not all(map(_same_shape, values, start)):
                break
        del self._nodes[mark:], self._deferred_nodes[deferred:]
        self._deferred_variables = deferred_variables
        return None

    def _rolled(self, node: Node, step: Graph) -> list[Tensor]:
        carried = [
            position
            for position, given in enumerate(node.inputs)
            if not position or given.data is None or step.outputs[position] is not step.inputs[position]
        ]
        inner = list(node.inputs)
        for position in carried:
            inner[position] = blank(step.inputs[position], node.inputs[position].shape)
        while True:
            built = Specializer(self._effort).build(step, inner)
            changing = [
                position
                for position in carried
                if not isinstance(inner[position], DynamicTensor)
                and not _same_shape(inner[position], built.outputs[position])
            ]
            if not changing:
                break
            for position in changing:
                inner[position] = blank(inner[position], kind=DynamicTensor)
        built.outputs = [built.outputs[position] for position in carried]
        inputs = [node.inputs[position] for position in carried]
        built, inputs = self._in_blocks(built, inputs)
        results = list(node.inputs)
        for position in carried:
            results[position] = blank(node.outputs[position], inner[position].shape, type(inner[position]))
        self._nodes.append(Node(Loop(built), inputs, [results[position] for position in carried], node.index))
        return results

    def _in_blocks(self, step: Graph, start: list[Tensor]) -> tuple[Graph, list[Tensor]]:
        """Makes a counted loop take many steps at once, so that they share one call and its copies.

        The steps that do not fill a block come first, so the loop's own condition still ends it.
        """
        length = min(BLOCK_STEPS, BLOCK_NODES // (len(step.nodes) + 1))
        tensors = step.inputs + [tensor for node in step.nodes for tensor in node.outputs]
        if length < 2 or any(isinstance(tensor, DynamicTensor) or tensor.variable for tensor in tensors):
            return step, start
        if self._effort.counted == COUNTED_LOOPS or any(isinstance(node.op, Nesting) for node in step.nodes):
            return step, start
        self._effort.counted += 1
        if not (count := count_steps(step, start)):
            return step, start
        length = min(range(length, length // 2, -1), key=lambda each: count % each)
        for _ in range(count % length):
            start = self._inline(step, start)
        inputs = values = [blank(tensor) for tensor in step.inputs]
        block = Specializer(self._effort)
        for _ in range(length):
            values = block._inline(step, values)
        return Graph(inputs, values, _pruned(block._nodes, values), step.name), start


def _same_shape(first: Tensor, second: Tensor) -> bool:
    return (
        first.shape == second.shape
        and not isinstance(first, DynamicTensor)
        and not isinstance(second, DynamicTensor)
    )


def _made_dynamic(node: Node) -> list[Tensor]:
    for tensor in node.outputs:
        tensor.__class__ = DynamicTensor  # In place, since the tensor may already be known by its identity.
    return node.outputs


def _loops(node: Node) -> bool:
    """A loop may never end, so it runs even if nothing reads its results."""
    return isinstance(node.op, Nesting) and any(
        isinstance(each.op, Loop) for each in all_nodes(Graph([], [], [node]))
    )


def _pruned(nodes: list[Node], outputs: list[Tensor]) -> list[Node]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(written(node)) or _loops(node):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]
