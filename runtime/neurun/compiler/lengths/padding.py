"""Specialises a graph at a capacity, with masks wherever the padding could reach a real element."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from neurun.compiler.graph.blas import numpy_settings
from neurun.compiler.graph.folding import check_operands, infer_node
from neurun.compiler.graph.linked import Branch, Deferred, Nesting, all_nodes, blank
from neurun.compiler.graph.ranges import input_ranges
from neurun.compiler.graph.specialize import Effort, Specializer
from neurun.compiler.lengths.arithmetic import follow
from neurun.compiler.lengths.extents import UnprovenError, lengths_in, prove
from neurun.compiler.lengths.sizes import powers_after
from neurun.compiler.lengths.tracker import Tracker
from neurun.compiling import checkpoint
from neurun.errors import CancelledError, NeurunError
from neurun.ir.graph import Graph, Node
from neurun.ir.tensor import ABSENT, I32, STRING, DynamicTensor, NotConstantError, Tensor
from neurun.limits import check_shape
from neurun.ops.base import movement
from neurun.ops.linear.matmul import MatrixProduct
from neurun.ops.movement.shaping import ShapeOf
from neurun.plan.capacity import Capacity, Extents, Framing, Length

SKIPPED_WEIGHTS = 4096  # A product with fewer is done sooner than its rows are tested.


class PaddedGraph(NamedTuple):
    graph: Graph  # The measures follow its own inputs.
    framing: Framing
    has_separate_items: bool  # Whether the outputs are those of each item of the batch, one after another.


def pad_graph(graph: Graph, capacity: Capacity) -> PaddedGraph | None:
    """None if the results might differ from those at the real sizes, or if the graph fails at capacity."""
    try:
        with numpy_settings():
            return _PaddingSpecializer(capacity).padded(graph)
    except CancelledError:
        raise
    except (UnprovenError, NotConstantError, NeurunError):
        return None


class _PaddingSpecializer(Specializer):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(Effort(at_once=False))
        self._capacity = capacity
        self._tracker = Tracker(capacity.lengths, self._add)

    def padded(self, graph: Graph) -> PaddedGraph:
        capacity, tracker = self._capacity, self._tracker
        inputs = [blank(tensor, shape) for tensor, shape in zip(graph.inputs, capacity.shapes, strict=True)]
        for tensor, shape in zip(inputs, capacity.inputs, strict=True):
            check_shape("an input", tensor.shape, tensor.dtype.itemsize)
            self._record(tensor, tuple((each,) if isinstance(each, Length) else () for each in shape))
        built = self.build(graph, inputs)
        # Else a shape that the real sizes would settle might be left to the run.
        prove(not any(node.is_dynamic for node in all_nodes(built)))
        built.outputs = list(map(tracker.at_run_time, built.outputs))
        built.inputs += tracker.measures
        # A range for each element would have the capacity's shape.
        ranges = zip(inputs, input_ranges(built), strict=False)
        prove(not any(np.ndim(end) for each, ends in ranges if each in tracker.extents for end in ends or ()))
        outputs = [tracker.extents.get(tensor) for tensor in built.outputs]
        framing = Framing(capacity, list(tracker.measures.values()), outputs)
        batch = capacity.batch
        separate = batch not in tracker.mixed and all(node.op.pure for node in all_nodes(built))
        separate &= all(
            batch and each and each[0][:1] == (batch,) and lengths_in(each).count(batch) == 1
            for each in outputs
        )
        return PaddedGraph(built, framing, separate)

    def _record(self, tensor: Tensor, extents: Extents) -> None:
        if any(extents):
            prove(tensor.dtype != STRING and not tensor.variable)
            prove(tensor.quantization is None or tensor.quantization.per_tensor)
            self._tracker.extents[tensor] = extents

    def _add(self, node: Node) -> None:
        check_operands(node)
        infer_node(node)
        if not self._fold(node):
            self._nodes.append(node)

    def _apply(self, model_node: Node, inputs: list[Tensor]) -> list[Tensor]:
        tracker, op = self._tracker, model_node.op
        has_sizes = any(each in tracker.powers for each in inputs)
        has_lengths = any(each in tracker.extents for each in inputs)
        is_decided = isinstance(op, Branch) and inputs[0].data is not None and inputs[0] not in tracker.powers
        if not (has_sizes or has_lengths) or is_decided or isinstance(op, Deferred):
            return super()._apply(model_node, inputs)
        checkpoint()
        prove(not isinstance(op, Nesting) and not any(isinstance(each, DynamicTensor) for each in inputs))
        node = Node(op, inputs, [blank(each) for each in model_node.outputs], model_node.index)
        check_operands(node)
        if op.shapes_only:
            return self._shape(node)
        if not has_lengths and all(each.data is not None for each in inputs) and self._follow_sizes(node):
            return node.outputs
        node.inputs = [
            each if at == op.shape_input else tracker.at_run_time(each) for at, each in enumerate(inputs)
        ]
        if not has_lengths and not any(each in tracker.powers for each in node.inputs):
            return super()._apply(model_node, node.inputs)
        infer_node(node)
        prove(all(each.size for each in node.inputs + node.outputs if each is not ABSENT))
        for tensor, extents in zip(node.outputs, follow(op, node, tracker), strict=True):
            self._record(tensor, extents)
        if not self._fold(node):
            self._nodes.append(node)
        return [self._skippable(node)] if isinstance(op, MatrixProduct) else node.outputs

    def _shape(self, node: Node) -> list[Tensor]:
        tracker, source = self._tracker, node.inputs[0]
        self._add(node)
        if isinstance(node.op, ShapeOf) and source in tracker.extents:
            counts = [[factors.count(each) for each in tracker.lengths] for factors in tracker.of(source)]
            tracker.powers[node.output] = np.array(counts, I32)
        return node.outputs

    def _follow_sizes(self, node: Node) -> bool:
        infer_node(node)
        found = powers_after(node, self._tracker.powers, len(self._tracker.lengths))
        if found is None:
            return False
        prove(self._fold(node))
        for tensor, powers in zip(node.outputs, found, strict=True):
            if (powers := powers * (tensor.value != 0)[..., None]).any():
                self._tracker.powers[tensor] = powers
        return True

    def _skippable(self, product: Node) -> Tensor:
        """A kernel does not compute the rows of a product that a mask discards."""
        weights, result = product.inputs[1], product.output
        if weights.data is None or weights.size < SKIPPED_WEIGHTS:
            return result
        return self._tracker.masked(result, movement.blank(result), range(result.rank - 1))
